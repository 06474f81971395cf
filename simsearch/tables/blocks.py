"""A table as a run of blocks, each of which can be read on its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from simsearch.errors import Option, OptionError
from simsearch.kernels.jit import Array

Result = TypeVar("Result")

Columns = str | Sequence[str] | None

UNNAMED = "vector"  # what a column of vectors is called when they came without a table
_HASHED_ROWS = 1 << 14


def column_list(option: str, names: Columns) -> list[str]:
    listed = [] if names is None else list(names) if isinstance(names, list | tuple) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise OptionError(Option(option), f" should be a column name or a list of them; found {names!r}")
    return [str(name) for name in listed]


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """The rows of a table from `start` to `stop`. It can be pickled."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @abstractmethod
    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return these columns."""

    def apply(self, columns: Sequence[str], work: Callable[[pl.DataFrame, int], Result]) -> Result:
        """Return `work(columns, first row)`. If it refuses the data, the error names the file."""
        return work(self.read(columns), self.start)


class Table(ABC):
    schema: pl.Schema
    rows: int
    in_memory: bool
    row_bytes: int  # all the columns, on average

    @abstractmethod
    def blocks(self, most_rows: int) -> Iterator[Block]:
        """Cut the table into blocks. An empty table is one empty block."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return what changes when the contents do."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `StorageError` if the contents changed since the table was opened."""

    @abstractmethod
    def visit(self, rows: Array, columns: Sequence[str]) -> Iterator[tuple[Array, pl.DataFrame, Array]]:
        """Yield, for each part of the table that holds some of `rows`: their places, the part, and their rows in it."""

    def take(self, rows: Array, columns: Sequence[str]) -> pl.DataFrame:
        """Return the given rows, in the given order."""
        if not columns or not len(rows):
            return pl.DataFrame(schema={name: self.schema[name] for name in columns})
        places, frames = zip(*((at, part[own]) for at, part, own in self.visit(rows, columns)), strict=True)
        if len(frames) == 1:
            return pl.DataFrame(frames[0])
        order = np.empty(len(rows), np.int64)
        order[np.concatenate(places)] = np.arange(len(rows))
        return pl.DataFrame(pl.concat(frames)[order])

    def batches(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield these columns from the first row to the last, in at least one frame."""
        return (block.read(columns) for block in self.blocks(max(1, self.rows)))

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return whole columns."""
        first, *others = self.batches(columns)
        return pl.concat([first, *others]) if others else first

    def head(self, rows: int) -> pl.DataFrame:
        """Return some of the first rows, and at most this many."""
        return next(self.blocks(rows)).read(self.schema.names())

    def lazy(self) -> pl.LazyFrame | None:
        """Return Polars' own scan of the table, if there is one that gives the same rows."""
        return None


def frame_of(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Keep every name as it is. From a list, Polars would rename a blank one."""
    return pl.DataFrame({column.name: column for column in columns})


def project(frame: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Select by name. `select` would read a name such as "*" or "^a$" as a pattern."""
    return frame_of(map(frame.get_column, columns))


def gathered(frames: Iterable[pl.DataFrame], most_bytes: int) -> Iterator[pl.DataFrame]:
    """Join one or more frames with their neighbours, or cut them, to about a size."""

    def pieces(frame: pl.DataFrame) -> Iterable[pl.DataFrame]:
        if (size := frame.estimated_size()) <= most_bytes or frame.is_empty():
            return [frame]
        return frame.iter_slices(max(16, int(len(frame) * most_bytes / size)))

    held: list[pl.DataFrame] = []
    size = 0.0
    for frame in chain.from_iterable(map(pieces, frames)):
        if size and size + frame.estimated_size() > most_bytes:
            yield pl.concat(held)
            held, size = [], 0
        held.append(frame)
        size += frame.estimated_size()
    yield pl.concat(held)


def with_gaps(values: Array, missing: Array) -> pl.Series:
    """Return the values, with null where they are `missing`."""
    return pl.Series(pa.array(values, mask=missing))


@dataclass(frozen=True, eq=False)
class FrameBlock(Block):
    frame: pl.DataFrame

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        return project(self.frame, columns)


class FrameTable(Table):
    in_memory = True

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame, self.schema, self.rows = frame, frame.schema, frame.height
        self.row_bytes = int(frame.estimated_size()) // max(1, self.rows)

    def blocks(self, most_rows: int) -> Iterator[Block]:
        count = max(1, -(-self.rows // most_rows))
        for number in range(count):
            start, stop = self.rows * number // count, self.rows * (number + 1) // count
            yield FrameBlock(start, stop, self.frame.slice(start, stop - start))

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(repr(self.schema).encode())
        for part in self.frame.iter_slices(_HASHED_ROWS):
            digest.update(part.hash_rows().to_numpy().tobytes())
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        pass

    def visit(self, rows: Array, columns: Sequence[str]) -> Iterator[tuple[Array, pl.DataFrame, Array]]:
        yield np.arange(len(rows)), self.read(columns), rows

    def batches(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        yield self.frame if self.frame.columns == list(columns) else project(self.frame, columns)

    def head(self, rows: int) -> pl.DataFrame:
        return self.frame.head(rows)

    def lazy(self) -> pl.LazyFrame:
        return self.frame.lazy()
