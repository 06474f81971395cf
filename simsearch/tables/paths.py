"""Which files a path stands for, and what kind they are."""

import errno
import glob
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import unquote

import polars as pl

from simsearch.errors import OptionError

PathLike: TypeAlias = str | os.PathLike[str]
Kind: TypeAlias = Literal["parquet", "ipc", "jsonl", "csv", "tsv", "npy", "fvecs"]

KINDS: dict[str, Kind] = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".ipc", ".feather", ".arrows"], "ipc"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".npy": "npy",
    ".fvecs": "fvecs",
}
TEXT_KINDS = ("jsonl", "csv", "tsv")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


class Source(NamedTuple):
    kind: Kind
    files: list[str]  # in reading order; a URL is left for Polars to expand
    folder: Path | None = None  # if a folder was named, whose `key=value` subfolders then become columns


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def compression_of(path: PathLike) -> str | None:
    return COMPRESSIONS.get(PurePath(path).suffix.lower())


def kind_of(path: PathLike) -> Kind | None:
    name = PurePath(path)
    if compression_of(name):
        kind = KINDS.get(PurePath(name.stem).suffix.lower())
        return kind if kind in TEXT_KINDS else None
    return KINDS.get(name.suffix.lower())


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def _matching(pattern: Path) -> list[str]:
    """Expand a glob. Its wildcards pass over what a writer leaves, such as _temporary/ and _SUCCESS."""

    def is_litter(match: str) -> bool:
        parts = PurePath(match).parts[: -1 if kind_of(match) else None]
        return any(is_hidden(part) and part not in pattern.parts for part in parts)

    return sorted(match for match in glob.glob(str(pattern), recursive=True) if not is_litter(match))


def _tables_in(folder: Path) -> list[str]:
    """List a dataset's files, without the hidden ones and markers that writers leave beside them."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        inside = Path(parent).resolve()  # a link back up would repeat the rows
        folders[:] = [
            name for name in folders if not is_hidden(name) and not inside.is_relative_to((inside / name).resolve())
        ]
        found += [os.path.join(parent, name) for name in names if not is_hidden(name) and kind_of(name)]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def locate(path: PathLike) -> Source:
    """Expand a file, folder or glob. Files are read in the order of their names."""
    given = os.fspath(path)
    if is_url(given):
        kind = kind_of(given.partition("?")[0]) or "parquet"
        if kind not in ("parquet", "ipc"):
            raise OptionError(f"{given}: only Parquet and Arrow IPC are read from a URL; download the file first")
        return Source(kind, [given])

    local = Path(given).expanduser()
    matches = [str(local)] if local.exists() else _matching(local)
    if not given or not matches:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
    nested = (_tables_in(Path(match)) if os.path.isdir(match) else [match] for match in matches)
    files = list(dict.fromkeys(file for group in nested for file in group))
    kinds = {kind_of(file): file for file in files}
    if not kinds or None in kinds:
        what = f"{kinds[None]}: the file ending does not say what this is" if kinds else f"{given} holds no tables"
        raise OptionError(f"{what}; the known endings are {', '.join(KINDS)}")
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        pattern = local / f"*{PurePath(first).suffix}" if local.is_dir() else f"*{PurePath(first).suffix}"
        raise OptionError(f"{given} mixes kinds of file ({first}, {second}); choose one with a glob like '{pattern}'")
    return Source(next(kind for kind in kinds if kind), files, local if local.is_dir() else None)


def partition_values(files: Sequence[str], folder: PathLike | None) -> pl.DataFrame:
    """Return a row per file, and a column per `key=value` folder below `folder`.

    A column holds integers if that changes no value, and text otherwise: "007" stays as it is.
    """
    if folder is None:
        return pl.DataFrame()
    splits = [[part.partition("=") for part in PurePath(file).parent.relative_to(folder).parts] for file in files]
    found = [{key: unquote(text) for key, sign, text in parts if sign} for parts in splits]
    columns = []
    for key in dict.fromkeys(key for own in found for key in own):
        texts = pl.Series(key, [own.get(key) for own in found], pl.String).replace("__HIVE_DEFAULT_PARTITION__", None)
        numbers = texts.cast(pl.Int64, strict=False)
        columns.append(numbers if numbers.cast(pl.String).equals(texts) else texts)
    return pl.DataFrame(columns)
