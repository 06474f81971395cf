"""Which files a path stands for, and what kind they are."""

import errno
import glob
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import unquote

import polars as pl
import pyarrow.parquet as pq

from simsearch.errors import OptionError, StorageError
from simsearch.tables import store
from simsearch.tables.store import PathLike, is_url

Kind: TypeAlias = Literal[
    "parquet", "ipc", "json", "csv", "tsv", "xlsx", "vec", "npy", "npz", "safetensors", "vecs", "bin"
]

KINDS: dict[str, Kind] = {
    **dict.fromkeys([".parquet", ".pq", ".parq"], "parquet"),
    **dict.fromkeys([".arrow", ".ipc", ".feather", ".arrows"], "ipc"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".vec": "vec",
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    **dict.fromkeys([".fvecs", ".bvecs"], "vecs"),
    **dict.fromkeys([".fbin", ".i8bin", ".u8bin"], "bin"),
}
_TEXT_KINDS = ("json", "csv", "tsv", "vec")
_PARQUET_CODECS = (".gzip", ".gz", ".snappy", ".zstd", ".zst", ".lz4", ".br", ".brotli")  # which apply inside the file
_CHECKSUMS = (".crc", ".md5", ".sha1", ".sha256")

# Folders that keep old files beside live ones: what marks each, what it is, and what reads it.
_MANAGED = {
    "_delta_log": ("a Delta table", "pl.scan_delta"),
    ".hoodie": ("a Hudi table", "Hudi's own reader"),
    "_spark_metadata": ("the output of a Spark stream", "Spark"),
    "metadata/*.metadata.json": ("an Iceberg table", "pl.scan_iceberg"),
    "snapshot/snapshot-*": ("a Paimon table", "Paimon's own reader"),
    "_versions/*.manifest": ("a Lance dataset", "lance.dataset"),
}
_MANAGED_FILES = {"*/ducklake-*.parquet": "DuckLake", "*/delete_delta_[0-9]*/*": "Hive"}


class Dataset(NamedTuple):
    kind: Kind
    files: list[str]  # in reading order
    folder: str | None = None  # if a folder was named, whose `key=value` subfolders then become columns


def kind_of(path: PathLike) -> Kind | None:
    name = PurePath(os.fspath(path).lower())
    inner = KINDS.get(PurePath(name.stem).suffix)
    if (inner in _TEXT_KINDS and name.suffix in store.COMPRESSIONS) or (
        inner == "parquet" and name.suffix in _PARQUET_CODECS
    ):
        return inner
    return KINDS.get(name.suffix)


def _is_parquet(file: str) -> bool:
    """Hive, Trino and Athena give their files no ending."""
    with store.open_file(file) as stream:
        return bool(stream.read(4) == b"PAR1")


def is_hidden(name: str) -> bool:
    """Writers leave markers under such names, and a stopped job leaves its parts."""
    return (name.startswith((".", "_", "~$")) and "=" not in name) or name.endswith(".parts")


def _by_number(path: str) -> list[str | tuple[int, str]]:
    """Sort part_2 before part_10."""
    return [(int(part), part) if place % 2 else part for place, part in enumerate(re.split("([0-9]+)", path))]


def matches_glob(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    if not patterns or not parts:
        return not patterns  # what lies in a folder that matches is taken too
    if patterns[0] == "**":
        return matches_glob(parts, patterns[1:]) or matches_glob(parts[1:], patterns)
    return fnmatchcase(parts[0], patterns[0]) and matches_glob(parts[1:], patterns[1:])


def _walk(folder: str) -> Iterator[str]:
    """Yield the files at any depth, without the hidden ones and markers that writers leave."""
    if is_url(folder):
        names = store.files_under(folder)
        yield from (f"{folder}/{name}" for name in names if not any(map(is_hidden, name.split("/"))))
        return
    inside = Path(folder).resolve()
    for entry in Path(folder).iterdir():
        leads_back_up = entry.is_symlink() and inside.is_relative_to(entry.resolve())  # and would repeat the rows
        if not is_hidden(entry.name) and not leads_back_up:
            yield from _walk(entry.as_posix()) if entry.is_dir() else [entry.as_posix()]


def _expand(pattern: str) -> Iterator[str]:
    """Expand a glob. Its wildcards pass over what a writer leaves, such as _temporary/ and _SUCCESS."""
    if is_url(pattern):
        root = re.split(r"/[^/]*[*?\[]", pattern)[0]
        yield from (file for file in _walk(root) if matches_glob(file.split("/"), pattern.split("/")))
        return
    for match in map(Path, glob.glob(pattern, recursive=True)):
        parts = match.parts[: -1 if kind_of(match) else None]
        if not any(is_hidden(part) and part not in PurePath(pattern).parts for part in parts):
            yield from _walk(match.as_posix()) if match.is_dir() else [match.as_posix()]


def _has(folder: str, marker: str) -> bool:
    name, _, pattern = marker.partition("/")
    with suppress(OSError):  # the folder above the input may be closed to this user
        if store.is_folder(inside := f"{folder}/{name}"):
            return not pattern or any(fnmatchcase(file, pattern) for file in store.files_under(inside))
    return False


def _refuse_managed(given: str, files: Sequence[str]) -> None:
    def above(path: str) -> str:
        """Return the nearest folder above that is no partition, but nothing above a bucket."""
        parent = path.rpartition("/")[0]
        return path if parent.endswith(":/") else above(parent) if "=" in parent.rpartition("/")[2] else parent

    nearest = set(map(above, files))
    for folder in nearest | set(map(above, nearest)):
        for marker, (what, reader) in _MANAGED.items():
            if _has(folder, marker):
                raise StorageError(f"{given} is in {what}, whose files may hold deleted rows; read it with {reader}")
    if any(store.info(f"{folder}/simsearch-index.json").is_file for folder in nearest):
        raise StorageError(f"{given} is in an index, whose files may hold removed rows; read it with Index.load")
    for pattern, owner in _MANAGED_FILES.items():
        if any(fnmatchcase(file, pattern) for file in files):
            raise StorageError(
                f"{given} is in a {owner} table, whose files may hold deleted rows; export it with {owner}"
            )


def _stale(folder: str) -> set[str]:
    """Return the files that a folder's own list leaves out: that of Hugging Face, or of Databricks."""
    names = {entry.name for entry in Path(folder).iterdir()}
    stale = set[str]()
    with store.reading(folder, "a dataset with a readable list of files"):
        if {"state.json", "dataset_info.json"} <= names:
            state = json.loads(Path(folder, "state.json").read_bytes())
            stale = names - {entry["filename"] for entry in state.get("_data_files", [])}
        for name in names:
            if name.startswith("_committed_") and "vacuum" not in name:
                stale |= set(json.loads(Path(folder, name).read_bytes() or "{}").get("removed", []))
    return {f"{folder}/{name}" for name in stale}


def _check_summary(folder: str, files: Sequence[str]) -> None:
    """Dask and PyArrow list a dataset's files in _metadata. Any other may be old, or may have been added since."""

    def footer_of(path: str) -> pq.FileMetaData:
        with store.reading(path, "Parquet"), store.open_file(path) as file:
            return pq.read_metadata(file)

    if store.info(summary := f"{folder}/_metadata").is_file:
        footer = footer_of(summary)
        listed = {f"{folder}/{footer.row_group(at).column(0).file_path}" for at in range(footer.num_row_groups)}
        odd = [*(listed - {*files}), *(file for file in files if file not in listed and footer_of(file).num_rows)]
        if listed and odd:
            raise StorageError(f"{summary} disagrees with the folder about {odd[0]}; delete whichever is out of date")


def _part_kind(file: str) -> Kind | None:
    """Return the kind of a file among others; None for one that is no part of the table, such as a README."""
    name = PurePath(file.lower())
    if kind_of(file) or name.suffix in _CHECKSUMS or not store.info(file).size:
        return kind_of(file)
    is_parquet = _is_parquet(file)
    if is_parquet and not any(suffix in KINDS for suffix in name.suffixes) and name.suffix not in (".tmp", ".bak"):
        return "parquet"
    is_numbered = not name.suffix and any(map(str.isdigit, name.name))
    if is_parquet or is_numbered or any(suffix in KINDS for suffix in name.suffixes):
        raise OptionError(f"{file} may be a part of the table, but its ending does not say; rename it, or move it away")
    return None


def locate(path: PathLike) -> Dataset:
    """Expand a file, folder or glob, on a disk or in an object store."""
    given, whole = os.fspath(path), store.absolute(path)
    known = f"the known endings are {', '.join(KINDS)}"
    if store.info(whole).is_file:
        if (kind := kind_of(whole) or ("parquet" if _is_parquet(whole) else None)) is None:
            raise OptionError(f"{given}: the file ending does not say what this is; {known}")
        return Dataset(kind, [whole])

    folder = whole if given and store.is_folder(whole) else None
    found = _walk(whole) if folder else _expand(whole if is_url(whole) else os.path.expanduser(given))
    files = sorted(set(map(store.absolute, found)), key=_by_number)
    if not files and not folder:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
    _refuse_managed(given, files)
    stale = set[str]().union(*map(_stale, {os.path.dirname(file) for file in files if not is_url(file)}))
    kinds = {file: kind for file in files if file not in stale and (kind := _part_kind(file))}
    examples = {kind: file for file, kind in kinds.items()}
    if not kinds:
        raise OptionError(f"{given} holds no tables; {known}")
    if len(examples) > 1:
        first, second, *_ = examples.values()
        depth = "**/" if any(os.path.dirname(file) != folder for file in kinds) else ""
        choice = f"{given.rstrip('/')}/{depth}" * bool(folder) + f"*{PurePath(first).suffix}"
        raise OptionError(f"{given} mixes kinds of file ({first}, {second}); choose one with a glob like '{choice}'")
    if folder is not None and "parquet" in examples:
        _check_summary(folder, list(kinds))
    return Dataset(next(iter(examples)), list(kinds), folder)


def partition_values(files: Sequence[str], folder: PathLike | None, stored: Collection[str]) -> pl.DataFrame:
    """Return a row per file, and a column per `key=value` folder below `folder` that the files do not store.

    A column holds integers if that changes no value, and text otherwise: "007" stays as it is.
    """
    if folder is None:
        return pl.DataFrame()
    splits = [[part.partition("=") for part in PurePath(file).parent.relative_to(folder).parts] for file in files]
    found = [{key: unquote(text) for key, sign, text in parts if sign and key not in stored} for parts in splits]
    columns = []
    for key in dict.fromkeys(key for own in found for key in own):
        texts = pl.Series(key, [own.get(key) for own in found], pl.String).replace("__HIVE_DEFAULT_PARTITION__", None)
        numbers = texts.cast(pl.Int64, strict=False)
        columns.append(numbers if numbers.cast(pl.String).equals(texts) else texts)
    return pl.DataFrame(columns)
