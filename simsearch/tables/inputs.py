"""The one way to open whatever a user gives as a table."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from simsearch.errors import Option, OptionError, SchemaError, require_columns
from simsearch.options import DEFAULT_MEMORY, byte_count
from simsearch.tables import store
from simsearch.tables.blocks import UNNAMED, FrameTable, Table, frame_of, gathered
from simsearch.tables.parquet import ParquetTable, frame_from_arrow
from simsearch.tables.read import open_path
from simsearch.tables.source import Source
from simsearch.tables.store import PathLike
from simsearch.tables.write import write_scratch
from simsearch.vectors.arrays import ArrayVectors, as_vectors
from simsearch.vectors.arrow import ArrowData, ArrowVectors, as_chunked, is_arrow

_HELD_SHARE = 8  # of the memory budget: rows held outside a search, such as those waiting to be spilled


class ArrowArray(Protocol):
    def __arrow_c_array__(self, *args: Any, **kwargs: Any) -> object: ...


class Matrix(Protocol):
    def __array__(self) -> Any: ...


class ArrowDataset(Protocol):
    def scanner(self) -> Any: ...


class HuggingFaceDataset(Protocol):
    def with_format(self, type: str) -> Any: ...


# A frame, a lazy frame, a path, whatever exports Arrow (such as pandas and DuckDB), a dataset, or bare vectors.
TableLike: TypeAlias = (
    pl.DataFrame | pl.LazyFrame | PathLike | ArrowData | ArrowArray | ArrowDataset | HuggingFaceDataset
    | Matrix | Sequence[Any] | Source | Table
)  # fmt: skip


def _bare_vectors(name: str, data: Any) -> ArrowVectors | ArrayVectors:
    if type(data).__module__.startswith("scipy.sparse"):
        raise SchemaError(f"{name} should be dense; found a SciPy sparse matrix. Pass its .toarray()")
    if isinstance(data, Mapping) or not (is_arrow(data) or hasattr(data, "__getitem__") or hasattr(data, "__array__")):
        raise SchemaError(f"{name} should be a table, a path or a matrix; found {type(data).__name__}")
    vectors = as_vectors(name, data)
    if isinstance(vectors, ArrayVectors) and len(vectors.shape) > 1:
        raise SchemaError(f"{name} should be a matrix or one vector; found {len(vectors.shape) + 1} dimensions")
    if isinstance(vectors, ArrayVectors) and vectors.type.constant and not vectors.type.width:
        return ArrowVectors(name, pa.nulls(0))  # [] is no vectors, not one empty vector
    return vectors


def _open(data: Any, name: str) -> Source | ArrowVectors | ArrayVectors:
    if isinstance(data, np.ndarray):
        return _bare_vectors(name, data)
    if isinstance(data, pl.DataFrame):
        return Source(FrameTable(data))
    if isinstance(data, str | os.PathLike):
        return open_path(data)
    if isinstance(data, Source | Table | pl.LazyFrame):
        return data.copy() if isinstance(data, Source) else Source(data)
    if hasattr(data, "scanner"):
        return Source(pl.scan_pyarrow_dataset(data))
    if hasattr(data, "with_format") and hasattr(data, "num_rows") and not isinstance(data, Mapping):
        data = data.with_format("arrow")[:]  # in the order that a shuffle or a filter left
    index: Any = getattr(data, "index", None)
    if hasattr(data, "columns") and type(index).__name__ == "RangeIndex" and index.name not in (None, *data.columns):
        data = data.reset_index()  # pandas would export any other index, but not this one
    if is_arrow(data):
        try:
            data = as_chunked(data)
        except (
            pa.ArrowException,
            ValueError,
            OverflowError,
        ) as error:  # such as a pandas column of both numbers and text
            raise SchemaError(
                f"each column of {name} should have one type and its own name: {'; '.join(map(str, error.args))}"
            ) from None
        if pa.types.is_struct(data.type):
            return Source(FrameTable(frame_from_arrow(pa.Table.from_struct_array(data))))
    return _bare_vectors(name, data)


def open_source(data: TableLike, on: str | None = None) -> Source:
    """Open any table without reading it. Bare vectors become a column, which is called `on` or else "vector"."""
    opened = _open(data, "the input")
    if isinstance(opened, Source):
        return opened
    values = opened.block(0, opened.rows).matrix if isinstance(opened, ArrayVectors) else opened.column
    column = pl.Series(UNNAMED, values).alias(on if isinstance(on, str) else UNNAMED)
    return Source(FrameTable((column.cast(pl.List(pl.Float32)) if column.dtype == pl.Null else column).to_frame()))


def _with_vectors(data: TableLike, vectors: Sequence[str] | None) -> Source:
    source = open_source(data, vectors[0] if vectors else None)
    if vectors is None and not source.used:
        source.find_vectors()
    for name in vectors or ():
        source.vectors(name)
    return source


def read_frame(
    data: TableLike, columns: Sequence[str] | None = None, *, vectors: Sequence[str] | None = ()
) -> pl.DataFrame:
    """Read these columns of any table whole, or all. `vectors` names those to convert; with None they are found."""
    source = _with_vectors(data, vectors)
    require_columns(columns or (), source.schema)
    return source.frame(columns)


class _Spilled(ParquetTable):
    """Is known by its contents, since its files are written anew by each attempt."""

    digest: str

    def fingerprint(self) -> str:
        return self.digest


def spill(frames: Iterable[pl.DataFrame], folder: str, memory: int, *, resumable: bool = False) -> Table:
    """Write one or more frames to a folder, a file each. Only a `resumable` table has a fingerprint that tells."""
    paths, digest = list[str](), xxhash.xxh3_128()
    store.remove_folder(folder)
    for frame in frames:
        paths.append(f"{folder}/{len(paths)}.parquet")
        write_scratch(frame, paths[-1], memory // 64)
        if resumable:
            digest.update(FrameTable(frame).fingerprint().encode())
    table = _Spilled(paths, visit_bytes=memory // _HELD_SHARE)
    table.digest = digest.hexdigest()
    return table


def open_table(
    data: TableLike,
    vectors: Sequence[str] | None = (),
    *,
    memory: int | str = DEFAULT_MEMORY,
    scratch: Callable[[], str] | None = None,
    resumable: bool = False,
) -> Table:
    """Open any table for reading by block. `vectors` names the columns to convert; with None they are found.

    A frame stays where it is, and so does Parquet with nothing to convert. Anything else is read once, since a query
    may be slow or change its order. If that passes an eighth of `memory`, it is copied to a folder of its own, which
    `scratch` is then called to name and the caller removes. Without `scratch` it stays in memory.
    """
    source, budget = _with_vectors(data, vectors), byte_count(memory)
    if isinstance(table := source.origin, Table) and not source.conversions:
        if isinstance(table, ParquetTable) and source.path is not None:
            table.visit_bytes = budget // _HELD_SHARE
        return table
    if isinstance(table, FrameTable) or scratch is None:
        return FrameTable(source.frame())
    batches = gathered(source.batches(), budget // _HELD_SHARE)
    first, second = next(batches), next(batches, None)
    if second is None:
        return FrameTable(first)
    return spill(chain([first, second], batches), scratch(), budget, resumable=resumable)


class Input(NamedTuple):
    vectors: ArrowVectors | ArrayVectors
    on: str | None  # None if there was no table, only vectors
    others: pl.DataFrame | None


def read_input(
    data: TableLike,
    on: str | None,
    *,
    name: str,
    preferred: str | None = None,
    like: Mapping[str, pl.DataType] | None = None,
    keys: Sequence[str] = (),
    numbered: bool = True,
) -> Input:
    """Read any table whole, as its vectors and everything else. Bare vectors are not copied.

    `like` has the types of the columns that its own will meet, and `keys` names its `by` keys. `numbered` says whether
    row numbers serve as ids.
    """
    source = _open(data, name)
    if not isinstance(source, Source):
        if on is not None:
            raise OptionError(Option("on"), f" names the column {on!r}, but {name} came without a table")
        return Input(source, None, None)
    on, source.numbered = source.vectors(on, preferred=preferred), numbered
    spelling = {source.like(ours, dtype): ours for ours, dtype in like.items()} if like and source.kind else {}
    source.keys(keys)
    frame = source.frame()
    others = frame_of(column.alias(spelling.get(column.name, column.name)) for column in frame if column.name != on)
    return Input(ArrowVectors(f"column {on!r}", frame[on]), on, others)
