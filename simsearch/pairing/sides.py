"""A table whose vectors are read a block at a time, ready to be searched."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.expr.plan import arrow_type
from simsearch.jobs.job import Job
from simsearch.jobs.sources import open_table
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure, evaluate
from simsearch.measures.learned import Projection
from simsearch.pairing import distance
from simsearch.pairing.loaded import Loaded
from simsearch.search.rows import Rows, read_rows, report_undefined
from simsearch.tables.blocks import Block, Columns, Table, column_list
from simsearch.tables.inputs import check_ids, vector_column
from simsearch.tables.keys import common_type, require_plain
from simsearch.vectors.arrays import ArrayVectors
from simsearch.vectors.arrow import ArrowVectors, vector_type
from simsearch.vectors.base import Vectors

_PROBED_ROWS = 1024
_HIT_BYTES = 96  # a hit, with the copies made while merging
_MOST_RESERVED_HITS = 4096


@dataclass(frozen=True)
class Reading:
    """How columns become rows to search."""

    on: str
    keys: tuple[str, ...]
    width: int
    metric: str  # "cosine", "dot" or "distance"
    projection: Projection | None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([self.on, *self.keys]))

    def rows(self, column: pl.Series, first_row: int = 0) -> Rows:
        name = f"column {self.on!r}"
        vectors: Vectors = ArrowVectors(name, column)
        if self.metric == "distance":
            rows = read_rows(vectors, metric="dot", width=self.width, first_row=first_row)
            distance.require_short(name, rows)
            return rows
        if self.projection is None:
            return read_rows(vectors, metric=self.metric, width=self.width, first_row=first_row)
        mapping = self.projection.project
        projected = evaluate(mapping, [vectors], mapping.result_dtype([vectors.type]), first_row=first_row)
        return read_rows(ArrayVectors(name, projected), metric=self.metric)

    def load(self, frame: pl.DataFrame, first_row: int) -> Loaded:
        keys = pl.DataFrame({str(at): frame[name] for at, name in enumerate(self.keys)}) if self.keys else None
        return Loaded(self.rows(frame[self.on], first_row), keys, self.metric == "distance")


class _Latest:
    """Holds the block that was loaded last, which the next task often wants too. It does not travel to workers."""

    entry: tuple[Block, Loaded] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Latest, ()


@dataclass(frozen=True, eq=False)
class VectorBlock:
    block: Block
    reading: Reading
    latest: _Latest = field(repr=False)

    @property
    def start(self) -> int:
        return self.block.start

    @property
    def stop(self) -> int:
        return self.block.stop

    def __len__(self) -> int:
        return len(self.block)

    def load(self) -> Loaded:
        entry = self.latest.entry
        if entry is None or entry[0] is not self.block:
            entry = self.latest.entry = None  # frees it before the next is read
            entry = self.latest.entry = self.block, self.block.apply(self.reading.columns, self.reading.load)
        return entry[1]


@dataclass(eq=False)
class Side:
    name: str
    table: Table
    reading: Reading
    blocks: list[VectorBlock]
    width: int | None  # of the column; None if it holds no vector, and its type does not say
    undefined: dict[int, int]  # by the first row of each block that has been searched

    @property
    def on(self) -> str:
        return self.reading.on

    def twin(self) -> "Side":
        """Return this side again, to be searched against itself without the two evicting each other's block."""
        latest = _Latest()
        return replace(self, blocks=[replace(block, latest=latest) for block in self.blocks])

    def again(self, data: Any, on: str | None) -> Any:
        """Return what to open for another side with the same `data`.

        A stream can be read only once, while a file's text cells were read as vectors only in this side's column.
        """
        return data if isinstance(data, str | os.PathLike) and on not in (None, self.on) else self.table

    def take(self, rows: Array) -> Rows:
        return self.reading.rows(self.table.take(rows, [self.on]).to_series())

    def report_undefined(self) -> None:
        count = self.table.rows if self.width is None else sum(self.undefined.values())
        if count:
            report_undefined(f"{self.name}column {self.on!r}", count)

    @cached_property
    def key_ranges(self) -> list[tuple[Any, Any]] | None:
        """Return the least and greatest first key of each block, if keys can be compared."""
        keys = self.reading.keys
        if not keys or not ((dtype := self.table.schema[keys[0]]).is_integer() or dtype in (pl.String, pl.Date)):
            return None
        columns = (block.block.read(keys[:1]).to_series() for block in self.blocks)
        return [(column.min(), column.max()) for column in columns]


def _first_width(table: Table, on: str) -> int | None:
    name = f"column {on!r}"
    if table.in_memory:
        return ArrowVectors(name, table.read([on]).to_series()).first_width() or None
    widths = (ArrowVectors(name, block.read([on]).to_series()).first_width() for block in table.blocks(_PROBED_ROWS))
    return next(filter(None, widths), None)


def open_side(
    job: Job,
    data: Any,
    on: str | None,
    *,
    preferred: str | None = None,
    measure: Measure | None = None,
    metric: str = "cosine",
    by: Columns = None,
    name: str = "",
    hits_per_row: int | None = None,
    whole: bool = False,
) -> Side:
    """Open a table, and cut it into blocks so that two of them and their hits fit the job's memory.

    Only a `Projection` changes how vectors are read. `whole` leaves a frame that is in memory as one block.
    """
    table = open_table(job, data, None if on is None else [on])
    on = vector_column(table.schema, on, preferred)
    keys = column_list("by", by)
    require_columns(keys, table.schema)
    for key in keys:
        require_plain(key, table.schema[key])
    column_type = vector_type(f"column {on!r}", arrow_type(on, table.schema[on]))
    width = column_type.width or _first_width(table, on)
    projection = measure if isinstance(measure, Projection) else None
    if projection is not None:
        projection.check_widths([column_type._replace(width=width)] * 2)
    reading = Reading(on, tuple(keys), width or 1, metric, projection)

    vector_bytes = reading.width * column_type.dtype.itemsize
    stored_bytes = 0 if table.in_memory else 2 * vector_bytes  # encoded and decoded
    searched_width = reading.width if projection is None else projection.weight.shape[1]
    searched_bytes = 4 * searched_width * (3 if projection is None and metric != "distance" else 4)
    hit_bytes = min(hits_per_row or 1, _MOST_RESERVED_HITS) * _HIT_BYTES + max(0, table.row_bytes - vector_bytes)
    most_rows = table.rows if whole and table.in_memory else job.memory // (stored_bytes + searched_bytes + hit_bytes)
    job.depends_on(on, keys, metric, None if projection is None else projection.state_dict())
    latest = _Latest()
    blocks = [VectorBlock(block, reading, latest) for block in job.cut(table, most_rows)]
    return Side(f"the {name} " if name else "", table, reading, blocks, width, {})


def check_sides(left: Side, right: Side) -> None:
    """Raise `SchemaError` unless the two sides can be compared."""
    if left.width and right.width and left.width != right.width:
        raise SchemaError(
            f"both sides need vectors of one width; {left.name}column {left.on!r} has {left.width} "
            f"and {right.name}column {right.on!r} has {right.width}"
        )
    check_keys(left, right.name, right.reading.keys, right.table.schema)


def check_keys(left: Side, right_name: str, right_keys: Sequence[str], right: pl.Schema) -> None:
    for ours, theirs in zip(left.reading.keys, right_keys, strict=True):
        our_name, their_name = f"{left.name}column {ours!r}", f"{right_name}column {theirs!r}"
        common_type(our_name, left.table.schema[ours], their_name, right[theirs])


def read_ids(table: Table, id: str | None) -> pl.Series | None:
    """Return the checked ids; None where they are row numbers."""
    if id is None:
        return None
    require_columns([id], table.schema)
    ids = table.read([id]).to_series().rechunk()
    check_ids(ids)
    return ids


def ids_at(ids: pl.Series | None, rows: Array | pl.Series) -> pl.Series:
    return pl.Series(rows, dtype=pl.Int64) if ids is None else ids.gather(rows)
