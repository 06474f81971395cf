"""Whatever a user gives as a table, opened for reading by block."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import polars as pl
import xxhash

from simsearch.errors import OptionError, StorageError
from simsearch.jobs.job import Job
from simsearch.jobs.output import write_scratch
from simsearch.tables import store
from simsearch.tables.blocks import FrameTable, Table, gathered
from simsearch.tables.inputs import UNNAMED, as_frame, holds_vectors
from simsearch.tables.parquet import ParquetTable
from simsearch.tables.paths import PathLike, is_hidden, is_url, kind_of, locate
from simsearch.tables.read import scan

_HELD_SHARE = 8  # of the memory budget: rows held outside a search, such as those waiting to be spilled


def _matches(parts: list[str], patterns: list[str]) -> bool:
    if not patterns or not parts:
        return not patterns and not parts
    if patterns[0] == "**":
        return _matches(parts, patterns[1:]) or _matches(parts[1:], patterns)
    return fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _remote_files(url: str) -> tuple[list[str], str | None]:
    if store.info(url).is_file:
        return [url], None
    glob = re.fullmatch(r"([^*?\[]*)/(.*[*?\[].*)", url)
    root, pattern = glob.groups() if glob else (url, "**/*")
    files = [
        f"{root}/{name}"
        for name in store.files_under(root)
        if _matches(name.split("/"), pattern.split("/"))
        and kind_of(name) == "parquet"
        and not any(map(is_hidden, name.split("/")))
    ]
    if not files:
        raise StorageError(f"found no Parquet file at {url}")
    return files, None if glob else root


def _parquet_files(path: PathLike) -> tuple[list[str], str | None]:
    """Return the files, if the path names Parquet, and the folder whose subfolders may give columns."""
    source = locate(path)
    if source.kind != "parquet" or os.fspath(path).startswith(("http://", "https://", "hf://")):
        return [], None
    if is_url(path):
        return _remote_files(store.absolute(path))
    return list(map(store.absolute, source.files)), None if source.folder is None else store.absolute(source.folder)


def _scanned_path(query: pl.LazyFrame) -> str | None:
    """Return the path if the query is exactly `pl.scan_parquet(path)`.

    Polars offers no way to ask, so the path is picked out of the plan, and the guess is checked by making it again.
    """
    if not query.explain(optimized=False).startswith("Parquet SCAN"):
        return None
    plan = query.serialize()
    found = re.search(rb"\xa5inner(?:[\xa0-\xbf]|\xd9.|\xda..)(.*?)\xb1unified_scan_args", plan, re.DOTALL)
    path = found[1].decode(errors="replace") if found else ""
    return path if path and pl.scan_parquet(path).serialize() == plan else None


def _as_files(job: Job, query: pl.LazyFrame) -> Table | None:
    """Return the files behind a plain scan, which can be read within a budget where a streaming query cannot."""
    if (path := _scanned_path(query)) is None:
        return None
    try:
        files, root = _parquet_files(path)
    except OptionError:  # the endings do not say Parquet, but the user did
        return None
    if not files:
        return None
    table = ParquetTable(files, visit_bytes=job.memory // _HELD_SHARE, root=root)
    if len(files) > 1:
        column = "".join(table.schema) + "_"
        listed = pl.scan_parquet(path, include_file_paths=column).select(pl.nth(-1).unique(maintain_order=True))
        theirs = [store.absolute(file) for file in listed.collect().to_series()]
        if theirs != [file for file in files if file in set(theirs)]:
            return None
    return table if table.schema == query.collect_schema() else None


class _Spilled(ParquetTable):
    """Is known by its contents, since its files are written anew by each attempt."""

    digest: str

    def fingerprint(self) -> str:
        return self.digest


def spill(job: Job, frames: Iterable[pl.DataFrame], name: str) -> Table:
    """Write one or more frames to the job's folder, a file each."""
    folder, paths, digest = f"{job.folder}/{name}", list[str](), xxhash.xxh3_128()
    store.remove_folder(folder)
    for frame in frames:
        paths.append(f"{folder}/{len(paths)}.parquet")
        write_scratch(frame, paths[-1], job.memory // 64)
        if job.durable:
            digest.update(FrameTable(frame).fingerprint().encode())
    table = _Spilled(paths, visit_bytes=job.memory // _HELD_SHARE)
    table.digest = digest.hexdigest()
    return table


def _run_once(job: Job, query: pl.LazyFrame, name: str) -> Table:
    """A query may be slow, or give its rows in another order next time, so it is never run twice."""
    most_bytes = job.memory // _HELD_SHARE
    chunks = query.collect_batches(chunk_size=max(16, most_bytes >> 15))  # of one size, so that every run cuts alike
    batches = gathered(chain([query.collect_schema().to_frame()], chunks), most_bytes)
    first, second = next(batches), next(batches, None)
    return FrameTable(first) if second is None else spill(job, chain([first, second], batches), name)


def open_table(job: Job, data: Any, vectors: Sequence[str] | None) -> Table:
    """Open any table, or bare vectors. `vectors` names the columns that must hold vectors, if they are known.

    Parquet is read in place, unless those columns have to be converted from text or from Spark's structs.
    """
    if isinstance(data, Table):
        return data
    if not isinstance(data, str | os.PathLike | pl.LazyFrame):
        return FrameTable(as_frame(data, vectors[0] if vectors else UNNAMED))
    name = f"input-{job.input_count}"
    if isinstance(data, pl.LazyFrame):
        return _as_files(job, data) or _run_once(job, data, name)
    files, root = _parquet_files(data)
    if files:
        table = ParquetTable(files, visit_bytes=job.memory // _HELD_SHARE, root=root)
        ready = [column for column, dtype in table.schema.items() if holds_vectors(dtype)]
        if ready if vectors is None else set(vectors) <= set(ready):
            return table
    return _run_once(job, scan(data, vectors=vectors), name)
