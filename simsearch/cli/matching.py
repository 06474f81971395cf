"""`match`, `review`, `assign`, `groups` and `evaluate`."""

import logging
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import typer
from typer import Argument, Option

import simsearch as ss
from simsearch.cli.declare import (
    READING,
    TABLE,
    By,
    File,
    Id,
    Recall,
    Score,
    Seed,
    column_option,
    columns_option,
    command,
    given,
    out_option,
)
from simsearch.cli.messages import counted
from simsearch.errors import OptionError

if TYPE_CHECKING:
    from simsearch.cli.run import Run

commands = typer.Typer()


def _side(help: str, metavar: str = "COLUMNS") -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="If the two sides' names differ")


Left: TypeAlias = Annotated[str, Argument(metavar="LEFT", help="A table of records.")]
Right: TypeAlias = Annotated[
    str | None, Argument(metavar="RIGHT", help="Another one. Leave it out to find the duplicates within LEFT.")
]
Fields: TypeAlias = Annotated[
    list[str] | None, columns_option("The fields to compare: text, numbers, dates, categories or vectors.")
]
Relations: TypeAlias = Literal["1:1", "m:1", "1:m", "m:m"]
Relation: TypeAlias = Annotated[
    Relations | None,
    Option(case_sensitive=False, metavar="KIND", help="1:1 if a record has one partner at most; m:1, 1:m or m:m."),
]
Model: TypeAlias = Annotated[str | None, Option(metavar="PATH", help="Start from a model that --save wrote.")]
Save: TypeAlias = Annotated[str | None, Option(metavar="PATH", help="Save the model, to match other records with.")]
LeftOn: TypeAlias = Annotated[list[str] | None, _side("The left table's fields.")]
RightOn: TypeAlias = Annotated[list[str] | None, _side("The right table's fields, in the same order.")]
LeftId: TypeAlias = Annotated[str | None, _side("The left table's ids.", "COLUMN")]
RightId: TypeAlias = Annotated[str | None, _side("The right table's ids.", "COLUMN")]
LeftBy: TypeAlias = Annotated[list[str] | None, _side("The left table's keys.")]
RightBy: TypeAlias = Annotated[list[str] | None, _side("The right table's keys.")]

FirstId: TypeAlias = Annotated[str | None, column_option("A pair's first id; id_a, or join's id, by default.")]
SecondId: TypeAlias = Annotated[str | None, column_option("Its second id.")]
SameTable: TypeAlias = Annotated[
    bool | None,
    Option("--same-table/--two-tables", help="Whether both ids name rows of one table; by default, worked out."),
]


def _matcher(run: "Run", left: str, right: str | None, answers: list[str], **options: Any) -> "ss.Matcher":
    """Make the matcher, and teach it the answers, a file at a time."""
    from simsearch.tables.sheets import ENCODING

    tables = [run.read(path) for path in (left, right) if path is not None]
    # --encoding and --skip-rows describe the tables. A sheet is in the form that we wrote it in.
    sheets = [run.read(path, encoding=ENCODING, skip_rows=None, packed=None) for path in answers]
    run.check_not_an_input(run.out)
    run.check_not_an_input(options.pop("save", None))
    for name in ("on", "by"):
        for option, side in (
            (name, -1 if options.get(f"left_{name}") else 0),
            (f"left_{name}", 0),
            (f"right_{name}", -1),
        ):
            options[option] = run.columns(options.get(option), tables[side].schema)
    matcher = ss.Matcher(tables[0], tables[1] if right is not None else None, **given(**options))
    for sheet in sheets:
        with sheet.blamed():
            matcher.learn(sheet)
        if not sheet.frame([sheet.column("label")]).to_series().count():
            logging.getLogger("simsearch").warning("%s holds no answers; they belong in its column 'label'", sheet.name)
    return matcher


@command(commands, "match left.csv right.csv --on title,price --id sku --ask 50 -o ask.xlsx", TABLE + READING)
def match(
    run: "Run",
    left: Left,
    right: Right = None,
    on: Fields = None,
    id: Id = None,
    relation: Relation = None,
    by: By = None,
    answers: Annotated[
        list[str] | None, Option(metavar="FILE", help="An answered sheet. Repeat it for each, the latest last.")
    ] = None,
    ask: Annotated[
        int | None, Option(min=1, metavar="N", help="In place of matches, give a sheet of N questions.")
    ] = None,
    audit: Annotated[
        int | None, Option(min=1, metavar="N", help="Give a sheet of N matches to check, drawn at random.")
    ] = None,
    precision: Annotated[
        float | None, Option(metavar="SHARE", help="Give every candidate, labelled to this audited precision.")
    ] = None,
    model: Model = None,
    save: Save = None,
    recall: Recall = 1.0,
    seed: Seed = 0,
    left_on: LeftOn = None,
    right_on: RightOn = None,
    left_id: LeftId = None,
    right_id: RightId = None,
    left_by: LeftBy = None,
    right_by: RightBy = None,
) -> None:
    """Find the records that are the same thing, in two tables or in one, and learn from answered sheets."""
    from simsearch.tables.sheets import as_sheet, check_unanswered, shortened

    if len(given(ask=ask, audit=audit, precision=precision)) > 1:
        raise OptionError("give only one of --ask, --audit and --precision")
    check_unanswered(run.out)
    run.check_distinct(run.out, save)
    options = given(on=on, left_on=left_on, right_on=right_on, by=by, left_by=left_by, right_by=right_by, save=save)
    options |= given(
        id=id, left_id=left_id, right_id=right_id, relation=relation, model=model, recall=recall, seed=seed
    )
    matcher = _matcher(run, left, right, answers or [], **options)
    if ask or audit:
        run.deliver_sheet(shortened(as_sheet(matcher.ask(ask) if ask else matcher.audit(audit or 0))))
    else:
        run.deliver(matcher.matches() if precision is None else matcher.pairs(precision))
    if save is not None:
        matcher.save(save)
    if run.out is not None:
        run.report(str(matcher.report).splitlines())


@command(commands, "review left.csv right.csv --on title,price --id sku --answers answers.csv", READING)
def review(
    run: "Run",
    left: Annotated[str, Argument(metavar="LEFT", help="A table of records; or without --on, a table of pairs.")],
    answers: Annotated[
        list[str], Option(metavar="FILE", help="Where answers are kept. If it is repeated, new ones go to the last.")
    ],
    right: Right = None,
    on: Fields = None,
    id: Id = None,
    relation: Relation = None,
    by: By = None,
    audit: Annotated[int | None, Option(metavar="N", help="How many matches the audit checks; 150 by default.")] = None,
    port: Annotated[int, Option(metavar="N", help="The port on 127.0.0.1; 0 takes any free one.")] = 0,
    out: Annotated[str | None, out_option("Write the matches here when the review ends.")] = None,
    score: Annotated[str | None, Option("--score", metavar="COLUMN", help="The scores, in a table of pairs.")] = None,
    model: Model = None,
    save: Save = None,
    recall: Recall = 1.0,
    seed: Seed = 0,
    left_on: LeftOn = None,
    right_on: RightOn = None,
    left_id: LeftId = None,
    right_id: RightId = None,
    left_by: LeftBy = None,
    right_by: RightBy = None,
) -> None:
    """Answer the matcher's questions in a browser, or label a table of pairs there for calibrate."""
    from simsearch.review.server import require_server
    from simsearch.tables.sheets import check_unanswered
    from simsearch.tables.write import check_output

    require_server()
    *earlier, kept = answers
    run.out = out
    for path in filter(None, (kept, out)):
        check_output(path)
    check_unanswered(out)
    run.check_distinct(kept, out, save)
    options = given(on=on, left_on=left_on, right_on=right_on, by=by, left_by=left_by, right_by=right_by, save=save)
    options |= given(id=id, left_id=left_id, right_id=right_id, relation=relation, model=model)
    if right is None and not (on or model):
        if earlier or audit or run.out or options:
            raise OptionError("to match records, name their fields with --on; a table of pairs takes one --answers")
        answered = ss.review_pairs(run.read(left), kept, port=port, seed=seed, **given(score=score))
        return run.finish(f"{counted(len(answered), 'answer')} in {kept}")
    if score is not None:
        raise OptionError("--score is for a table of pairs, which takes no --on")
    matcher = _matcher(run, left, right, earlier, recall=recall, seed=seed, **options)
    run.check_not_an_input(kept)
    matcher.review(kept, port=port, **given(audit=audit))
    if run.out is not None:
        run.deliver(matcher.matches())
    if save is not None:
        matcher.save(save)
    run.report(str(matcher.report).splitlines())


@command(commands, "assign candidates.parquet --threshold 0.8 -o partners.parquet", TABLE + READING)
def assign(
    run: "Run",
    file: File,
    relation: Annotated[
        Relations,
        Option(case_sensitive=False, metavar="KIND", help="1:1 limits both sides, m:1 the left, 1:m the right."),
    ] = "1:1",
    threshold: Annotated[float | None, Option(metavar="SCORE", help="The worst score to keep.")] = None,
    score: Score = "score",
    higher_is_closer: Annotated[
        bool, Option("--higher-is-closer/--lower-is-closer", help="The second is for distances.")
    ] = True,
    left_id: FirstId = None,
    right_id: SecondId = None,
    same_table: SameTable = None,
) -> None:
    """Keep at most one partner for each row, of scored pairs."""
    options = given(threshold=threshold, score=score, left_id=left_id, right_id=right_id, same_table=same_table)
    run.deliver(ss.assign(run.read(file), relation, higher_is_closer=higher_is_closer, **options))


@command(commands, "groups matches.parquet --records people.csv --id person -o groups.csv", TABLE + READING)
def groups(
    run: "Run",
    file: File,
    threshold: Annotated[float, Option(metavar="SCORE", help="The least mean score of two groups that merge.")] = 0.5,
    records: Annotated[
        str | None, Option(metavar="FILE", help="Every record, so that one without a pair gets a group too.")
    ] = None,
    id: Annotated[str, Option("--id", metavar="COLUMN", help="The ids in --records.")] = "id",
    source: Annotated[str | None, column_option("In --records: a group holds one record from each source.")] = None,
    previous: Annotated[str | None, Option(metavar="FILE", help="An earlier result, whose numbers are kept.")] = None,
    score: Score = "score",
    left_id: FirstId = None,
    right_id: SecondId = None,
    same_table: SameTable = None,
) -> None:
    """Gather the records that are the same thing into groups, from scored pairs."""
    pairs = run.read(file)
    options = given(records=records and run.read(records), previous=previous and run.read(previous))
    options |= given(id=id, source=source, score=score, left_id=left_id, right_id=right_id, same_table=same_table)
    run.deliver(ss.groups(pairs, threshold, **options))


@command(commands, "evaluate matches.parquet gold.csv --missed missed.csv", READING)
def evaluate(
    run: "Run",
    found: Annotated[str, Argument(metavar="FOUND", help="The pairs, or the groups, that were found.")],
    gold: Annotated[str, Argument(metavar="GOLD", help="The true ones.")],
    k: Annotated[int | None, Option("-k", "--k", metavar="N", help="Count only pairs of this rank or better.")] = None,
    missed: Annotated[str | None, Option(metavar="PATH", help="Write the true pairs that were not found.")] = None,
    false_matches: Annotated[str | None, Option(metavar="PATH", help="Write the found pairs that are false.")] = None,
    left_id: FirstId = None,
    right_id: SecondId = None,
    same_table: SameTable = None,
) -> None:
    """Compare found pairs with the true ones: precision, recall and F1, and with ranks recall@k, MRR and nDCG."""
    from simsearch.tables.write import check_output, write

    tables, lists = (run.read(found), run.read(gold)), given(missed=missed, false_matches=false_matches)
    run.check_distinct(missed, false_matches)
    for path in lists.values():
        check_output(path)
        run.check_not_an_input(path)
    result = ss.evaluate(*tables, k=k, left_id=left_id, right_id=right_id, same_table=same_table)
    for name, path in lists.items():
        write([getattr(result, name)], path)
    run.report(str(result).splitlines())
