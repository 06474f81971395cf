"""The list of commands, and how a run ends."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from simsearch.cli import indexing, labeling, matching, pairing, scoring
from simsearch.cli.messages import describe, say

MISTAKE, USAGE = 1, 2
INTERRUPTED, CLOSED_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.add_typer(scoring.commands)
app.add_typer(indexing.commands)
app.add_typer(pairing.commands)
app.add_typer(matching.commands)
app.add_typer(labeling.commands)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"simsearch {version('simsearch')}")
        raise typer.Exit


@app.callback(epilog="Example: simsearch join left.parquet right.parquet --on emb -k 5 -o matches.parquet")
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Score, search, pair and label embedding columns in files.

    Reads Parquet, Arrow IPC, JSON, CSV, TSV, .xlsx and matrices such as .npy, as a file, a folder or a glob.
    """


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    arguments = [*arguments, "--help"] if list(arguments) in ([], ["index"]) else list(arguments)
    command = typer.main.get_command(app)
    try:
        with command.make_context("simsearch", arguments) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        say("simsearch: interrupted")
        return INTERRUPTED
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:
        return CLOSED_PIPE
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", "simsearch")
        say(f"simsearch: {' '.join(error.format_message().split())} See '{path} --help'.")
        return USAGE
    except BaseException as error:  # a panic in Polars is no Exception
        if os.environ.get("SIMSEARCH_TRACEBACK"):
            raise
        say(f"simsearch: {describe(error)}")
        return MISTAKE
    return 0


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # unwinds, so no part file stays
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that has only ASCII
    gc.set_threshold(100_000)  # loading Numba makes many objects and no garbage
    status = execute(sys.argv[1:])
    if status:
        # Polars may still be reading ahead on other threads, which would abort an orderly exit of the interpreter.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # nor is there a point in collecting them on the way out
    sys.exit(0)
