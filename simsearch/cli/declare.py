"""Options that commands share, and the decorator that gives them to a command."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import typer
from typer import Argument, Option

File: TypeAlias = Annotated[
    str, Argument(metavar="FILE", help="A file, folder or glob; - is JSON Lines on standard input.")
]
On: TypeAlias = Annotated[
    str | None, Option(metavar="COLUMN", help="The vectors. Not needed if only one column holds any.")
]
Id: TypeAlias = Annotated[str | None, Option("--id", metavar="COLUMN", help="The ids; row numbers by default.")]
A: TypeAlias = Annotated[
    str | None, Option("--a", metavar="COLUMN", help="The first vectors. Not needed if just two columns hold any.")
]
K: TypeAlias = Annotated[int | None, Option("-k", "--k", metavar="N", help="The most matches for each row.")]
Threshold: TypeAlias = Annotated[float | None, Option(metavar="SCORE", help="The least score of a match, inclusive.")]
By: TypeAlias = Annotated[list[str] | None, Option(metavar="COLUMNS", help="Compare only rows with equal keys.")]
Where: TypeAlias = Annotated[
    str | None, Option(metavar="SQL", help="Match only the index's rows that pass, such as \"brand = 'Acme'\".")
]
Recall: TypeAlias = Annotated[
    float, Option(metavar="SHARE", help="Below 1, search faster and find about this share of the matches.")
]
NewScore: TypeAlias = Annotated[str, Option("--score", metavar="NAME", help="What to call the score column.")]
Score: TypeAlias = Annotated[str, Option("--score", metavar="COLUMN", help="The scores.")]
Label: TypeAlias = Annotated[
    str,
    Option("--label", metavar="COLUMN", help="The labels: 1, true or yes; 0, -1, false or no; or empty."),
]
Measure: TypeAlias = Annotated[
    str | None,
    Option(metavar="NAME", help="cosine by default; dot, euclidean, manhattan, or a file that fit saved."),
]
MaxPairs: TypeAlias = Annotated[int | None, Option(metavar="N", help="Refuse a result with more pairs than this.")]
Seed: TypeAlias = Annotated[int, Option(metavar="N", help="The same seed gives the same result.")]


def column_option(help: str) -> Any:
    return Option(metavar="COLUMN", help=help)


def columns_option(help: str) -> Any:
    return Option(metavar="COLUMNS", help=help)


def out_option(help: str) -> Any:
    return Option("-o", "--out", metavar="PATH", help=help)


def _shared(name: str, kind: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def _file_option(name: str, kind: Any, metavar: str, help: str) -> inspect.Parameter:
    return _shared(name, kind | None, Option(metavar=metavar, help=help, rich_help_panel="Reading and running"))


TABLE = [
    _shared("out", str | None, out_option("Write .parquet, .arrow, .jsonl, .csv, .tsv or .xlsx, in place of printing."))
]
READING = [
    _file_option("encoding", str, "NAME", "A text file's encoding, such as cp1252 or utf-16; UTF-8 by default."),
    _file_option("skip_rows", int, "N", "Lines above a CSV file's header, if they are not found unaided."),
    _file_option("packed", str, "FORM", "How vectors are encoded: float32, float16, bfloat16, bits, offset or plain."),
    _shared(
        "verbose",
        bool | None,
        Option(
            "--verbose/--quiet",
            "-v/-q",
            help="Show progress and the summary even in a pipe, or never.",
            rich_help_panel="Reading and running",
        ),
    ),
]
MEMORY = _file_option("memory", str, "SIZE", "The memory budget, such as 500MB or 4GB.")
JOB = [
    *TABLE,
    *READING,
    MEMORY,
    _file_option("work_dir", str, "PATH", "Where finished parts are kept, so that a stopped job can resume."),
    _file_option("scheduler", str, "ADDRESS", "Run on this Dask cluster, whose workers see the same paths."),
]

Command: TypeAlias = Callable[..., None]


def command(
    group: typer.Typer, example: str, shared: list[inspect.Parameter], name: str | None = None
) -> Callable[[Command], Command]:
    """Declare a command whose first parameter is a `Run`, made from the `shared` options."""

    def declare(function: Command) -> Command:
        own = list(inspect.signature(function).parameters.values())[1:]
        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
        parameters = [context, *own, *shared]

        def invoke(context: typer.Context, **given: Any) -> None:
            from simsearch.cli.run import Run  # here, so that --help loads nothing heavy

            settings = {option.name: value for option in shared if (value := given.pop(option.name)) is not None}
            options = (option for option in context.command.params if option.param_type_name == "option")
            flags = {str(option.name): [option.opts[0], *option.secondary_opts] for option in options}
            with Run(flags, prints_table=TABLE[0] in shared, **settings) as run:
                function(run, **given)

        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {option.name: option.annotation for option in parameters}
        help = inspect.getdoc(function)
        group.command(name or function.__name__, help=help, epilog=f"Example: simsearch {example}")(invoke)
        return function

    return declare


def given(**options: Any) -> dict[str, Any]:
    """Leave out the options that were not given, so that the library's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}
