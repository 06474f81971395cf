"""Refuses an output that would be read back as more of the input, which repeats rows with every run."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from simsearch.errors import OptionError
from simsearch.tables import store
from simsearch.tables.paths import is_hidden, matches_glob
from simsearch.tables.store import PathLike, is_url

SCANNED_PATH = "_simsearch_path"  # notes the path as it was given, on a lazy frame or on the function that feeds one


def _parts(name: PathLike) -> list[str]:
    return (store.absolute(name) if is_url(name) else Path(name).expanduser().resolve().as_posix()).split("/")


def check_outside(out: PathLike, path: PathLike) -> None:
    ours, theirs, whole = _parts(out), _parts(path), store.absolute(path)
    if store.is_folder(whole):
        is_inside = ours[: len(theirs)] == theirs and not any(map(is_hidden, ours[len(theirs) :]))
    else:
        is_inside = not store.info(whole).is_file and matches_glob(ours, theirs)
    if is_inside:
        raise OptionError(f"{out} lies within the input {path}, so the next run would read it too; write it elsewhere")


def _scans(query: pl.LazyFrame) -> Iterator[Any]:
    """Yield the leaves of a query's plan, through the interface that Polars keeps for other engines."""
    plan = query._ldf.visit()
    waiting = [plan.get_node()]
    while waiting:
        plan.set_node(waiting.pop())
        waiting += (inputs := plan.get_inputs())
        if not inputs:
            with suppress(NotImplementedError):  # a kind of source that Polars cannot describe
                yield plan.view_current_node()


def check_query(out: PathLike, query: pl.LazyFrame) -> None:
    """Polars' plans list files, not the folder or glob they came from. So a first run passes, and the next stops."""
    marked: list[object] = [query]
    for scan in _scans(query):
        if len(files := getattr(scan, "paths", ())) > 1 and any(
            _parts(file) == _parts(out) for file in files if Path(file).name == Path(out).name
        ):
            raise OptionError(f"{out} is one of the files that the input reads; move it away, and write elsewhere")
        marked += [getattr(option, "io_source", None) for option in getattr(scan, "options", ())]
    for each in marked:
        if (path := getattr(each, SCANNED_PATH, None)) is not None:
            check_outside(out, path)
