"""An index seen as a table, so that it can stand wherever a table can. It is read a block at a time, never whole."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from simsearch.index.files import is_saved
from simsearch.index.index import Index
from simsearch.index.snapshot import ROW_NUMBER
from simsearch.kernels.jit import Array
from simsearch.search.driver import InMemory
from simsearch.tables.blocks import Block, Table, frame_of

ROW = "row"  # the row number, which stands in for the columns of a table that has only its vectors
_BLOCK_BYTES = 16 << 20


def as_index(data: object) -> Index | None:
    """Return the index that `data` is, or is the path of."""
    if isinstance(data, str | os.PathLike) and is_saved(data):
        return Index.load(data, mmap=True)
    return data if isinstance(data, Index) else None


@dataclass(frozen=True, eq=False)
class _IndexBlock(Block):
    table: "IndexTable"

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        return self.table.take(np.arange(self.start, self.stop), columns)


class IndexTable(Table):
    """The rows that pass `where`, with the kept columns and then the stored vectors, as they are now."""

    in_memory = False

    def __init__(self, index: Index, where: pl.Expr | None = None) -> None:
        self._snapshot = snapshot = index.snapshot
        self.metric, self.id, self.on = index.metric, index.id, snapshot.vector_name
        self._passing = snapshot.passing(where)
        self._positions = snapshot.live_positions if any(snapshot.removed) else None  # None if every row is there
        if self._passing is not None:
            self._positions = np.flatnonzero(self._passing)
        self._columns = snapshot.table
        if self.id is None:
            is_bare = self._columns.width == 1
            self._columns = self._columns.rename({ROW_NUMBER: ROW}) if is_bare else self._columns.drop(ROW_NUMBER)
        vectors = pl.Array(pl.Float32, snapshot.width) if snapshot.width else pl.List(pl.Float32)
        self.schema = pl.Schema({**self._columns.schema, self.on: vectors})
        self.rows = len(snapshot) if self._positions is None else len(self._positions)
        self.row_bytes = 4 * snapshot.width + int(self._columns.estimated_size()) // max(1, self._columns.height)
        self._block_rows = _BLOCK_BYTES // max(1, self.row_bytes) + 1

    def segments(self, keys: Sequence[str], *, exact: bool) -> list[InMemory]:
        """Return the segments as they were built, to search where they lie, with this table's row numbers."""
        parts = self._snapshot.parts(keys, self._passing, exact=exact)
        if self._positions is None:
            return parts
        is_there = np.zeros(self._columns.height, bool)
        is_there[self._positions] = True
        numbers = np.cumsum(is_there) - 1  # a row that is left out repeats the number before it, and is never found
        return [part._replace(numbers=numbers[part.numbers]) for part in parts]

    def rows_of(self, ids: pl.Series) -> Array:
        """Return the row of each id, or -1. The table must not be filtered."""
        positions = self._snapshot.positions_of(ids)
        if self._positions is None:
            return positions
        return np.where(positions < 0, -1, np.searchsorted(self._positions, positions))

    def ids(self) -> pl.Series:
        """Return the index's own ids, which may be row numbers with gaps."""
        ids = self._snapshot.ids
        return ids if self._positions is None else ids[self._positions]

    def _at(self, rows: Array, columns: Sequence[str]) -> pl.DataFrame:
        positions = rows if self._positions is None else self._positions[rows]
        return frame_of(
            self._vectors(positions) if name == self.on else self._columns[name][positions] for name in columns
        )

    def _vectors(self, positions: Array) -> pl.Series:
        return self._snapshot.as_column(self._snapshot.rows_at(positions))

    def visit(self, rows: Array, columns: Sequence[str]) -> Iterator[tuple[Array, pl.DataFrame, Array]]:
        if self.on not in columns:
            yield np.arange(len(rows)), self._at(rows, columns), np.arange(len(rows))
            return
        order = np.argsort(rows, kind="stable")
        for start in range(0, len(order), self._block_rows):
            places = np.sort(order[start : start + self._block_rows])
            distinct, own = np.unique(rows[places], return_inverse=True)
            yield places, self._at(distinct, columns), own

    def blocks(self, most_rows: int) -> Iterator[Block]:
        step = min(most_rows, self._block_rows)
        return (_IndexBlock(start, min(start + step, self.rows), self) for start in range(0, self.rows or 1, step))

    def batches(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return (block.read(columns) for block in self.blocks(self._block_rows))

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._at(np.arange(self.rows), columns)

    def fingerprint(self) -> str:
        return "an index"  # no finished part depends on it: what is found in an index is searched for again

    def check_unchanged(self) -> None:
        pass
