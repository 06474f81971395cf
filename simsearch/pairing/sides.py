"""One table of a job: its vectors and `by` keys, and reading them a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import TypeAlias, TypeVar, cast

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import DataError, Option, OptionError, SchemaError, require_columns
from simsearch.expr.plan import arrow_type
from simsearch.index.as_table import IndexTable, as_index
from simsearch.index.index import Index
from simsearch.jobs.job import Job
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.search.comparison import FIRST, SECOND, Comparison
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.rows import Rows, read_rows, squared_lengths
from simsearch.tables.blocks import Block, Columns, Table, column_list
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.keys import check_ids, common_type, require_plain
from simsearch.tables.source import Source
from simsearch.vectors.arrow import ArrowVectors, vector_type
from simsearch.vectors.base import VectorType

Data: TypeAlias = TableLike | Index
Value = TypeVar("Value")

_PROBED_ROWS = 1024
_LEAST_TASK_ROWS = 2048  # a table is not cut finer just to give more workers something to do
_HIT_BYTES = 96  # a hit, with the copies made while merging
_CELL_BYTES = 12  # between a number and a view of a text
_UNIT_TOLERANCE = 0.01  # unit vectors that were rounded to 16 bits are within this


@dataclass(frozen=True)
class Reading:
    """How a table's columns become the rows of one operand of a measure."""

    on: str
    keys: tuple[str, ...]
    width: int | None
    comparison: Comparison
    operand: int
    cells: Callable[[Rows], Array] | None = None  # gives each row's cells, in a partitioned job

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([self.on, *self.keys]))

    def rows(self, column: pl.Series, first_row: int = 0) -> Rows:
        return self.comparison.read(ArrowVectors(f"column {self.on!r}", column), self.operand, self.width, first_row)

    def keyed_rows(self, frame: pl.DataFrame, first_row: int) -> KeyedRows:
        keys = pl.DataFrame({str(at): frame[name] for at, name in enumerate(self.keys)}) if self.keys else None
        rows = self.rows(frame[self.on], first_row)
        return KeyedRows(rows, keys, self.comparison.arranger(self.operand), self.cells and self.cells(rows))


class LastLoaded:
    """Holds the part that was loaded last, which the next step often wants too. It does not travel to workers."""

    entry: tuple[object, KeyedRows] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LastLoaded, ()

    def get(self, part: object, read: Callable[[], KeyedRows]) -> KeyedRows:
        entry = self.entry
        if entry is None or entry[0] is not part:
            entry = self.entry = None  # frees it before the next is read
            entry = self.entry = part, read()
        return entry[1]


@dataclass(frozen=True, eq=False)
class VectorBlock:
    """A block of a table, as a part for the search driver."""

    block: Block
    reading: Reading
    last_loaded: LastLoaded = field(repr=False)
    options = MappingProxyType[str, object]({})

    @property
    def start(self) -> int:
        return self.block.start

    @property
    def numbers(self) -> slice:
        return slice(self.block.start, self.block.stop)

    def __len__(self) -> int:
        return len(self.block)

    def load(self) -> KeyedRows:
        return self.last_loaded.get(
            self.block, partial(self.block.apply, self.reading.columns, self.reading.keyed_rows)
        )


@dataclass(frozen=True, eq=False)
class Side:
    name: str  # as messages call it, with a space after: "the left "
    table: Table
    on: str
    keys: tuple[str, ...]
    type: VectorType  # its width is None if the column holds no vector, and its type does not say

    @property
    def index(self) -> IndexTable | None:
        return self.table if isinstance(self.table, IndexTable) else None

    def reading(self, comparison: Comparison, operand: int) -> Reading:
        return Reading(self.on, self.keys, self.type.width, comparison, operand)

    def _read(self, reading: Reading, frame: pl.DataFrame) -> KeyedRows:
        """Convert some rows that were picked from the table."""
        try:
            return reading.keyed_rows(frame, 0)
        except (SchemaError, DataError):
            for block in self.table.blocks(16 * _PROBED_ROWS):  # the error should name the row where the user has it
                block.apply(reading.columns, reading.keyed_rows)
            raise

    def take(self, rows: Array, comparison: Comparison, operand: int) -> KeyedRows:
        reading = self.reading(comparison, operand)
        shares = np.array_split(rows, parallel.thread_count() if self.table.in_memory else 1)  # Polars gathers on one
        frames = parallel.run(partial(self.table.take, columns=reading.columns), shares)
        return self._read(reading, pl.concat(frames, rechunk=False))

    def sample(self, size: int, seed: int, comparison: Comparison, operand: int) -> tuple[Array, KeyedRows]:
        """Draw rows from the whole table, and return their numbers and vectors in random order."""
        rows = np.random.default_rng(seed).choice(self.table.rows, min(size, self.table.rows), replace=False)
        return rows, self.take(rows, comparison, operand)

    def visit(self, job: Job, rows: Array, comparison: Comparison, operand: int) -> Iterator[tuple[Array, Rows, Array]]:
        """Read some rows within the job's memory. Yield places in `rows`, vectors, and which vector each place has."""
        reading = replace(self.reading(comparison, operand), keys=())
        step = max(1, job.memory // 16 // comparison.row_bytes(self.type, operand))
        for places, frame, own in self.table.visit(rows, [self.on]) if len(rows) else []:
            distinct, which = np.unique(own, return_inverse=True)
            for start in range(0, len(distinct), step):
                chosen = slice(None) if len(distinct) <= step else which // step == start // step
                vectors = self._read(reading, frame[distinct[start : start + step]]).rows
                yield places[chosen], vectors, which[chosen] - start

    def blocks(
        self, job: Job, comparison: Comparison, operand: int, hits_per_row: int = 1, least_blocks: int = 1
    ) -> list[VectorBlock]:
        """Cut the table so that two blocks and their hits fit the job's memory."""
        stored_bytes = (self.type.width or 1) * self.type.dtype.itemsize
        read_bytes = 0 if self.table.in_memory else 2 * stored_bytes  # encoded and decoded
        other_bytes = max(0, self.table.row_bytes - stored_bytes)
        row_bytes = read_bytes + 3 * comparison.row_bytes(self.type, operand) + hits_per_row * _HIT_BYTES + other_bytes
        most_rows = min(job.memory // row_bytes, max(_LEAST_TASK_ROWS, -(-self.table.rows // least_blocks)))
        reading, last_loaded = self.reading(comparison, operand), LastLoaded()
        return [VectorBlock(block, reading, last_loaded) for block in job.cut(self.table, most_rows)]

    def gathered_bytes(self, columns: list[str]) -> int:
        """Estimate what one row of these columns takes in a result. Text is shared with the table, not copied."""
        vector_bytes = (self.type.width or 0) * self.type.dtype.itemsize
        has_lists = any(self.table.schema[name].is_nested() for name in columns if name != self.on)
        others = max(0, self.table.row_bytes - vector_bytes) if has_lists else _CELL_BYTES * len(columns)
        return others + vector_bytes * (self.on in columns)

    def read_ids(self, id: str | None) -> pl.Series | None:
        """Return the checked ids; None where they are row numbers. An index has ids of its own."""
        if id is None:
            return None if self.index is None else self.index.ids()
        require_columns([id], self.table.schema)
        ids = self.table.read([id]).to_series().rechunk()
        check_ids(ids)
        return ids


def per_side(option: str, both: Value, left: Value, right: Value) -> tuple[Value, Value]:
    if both is not None and left is not None and right is not None:
        raise OptionError(
            Option(option), " has no effect beside both ", Option(f"left_{option}"), " and ", Option(f"right_{option}")
        )
    return both if left is None else left, both if right is None else right


def ids_at(ids: pl.Series | None, rows: Array | pl.Series) -> pl.Series:
    return pl.Series(rows, dtype=pl.Int64) if ids is None else ids.alias("").gather(rows).alias(ids.name)


def _first_width(table: Table, on: str) -> int | None:
    blocks = table.blocks(max(1, table.rows) if table.in_memory else _PROBED_ROWS)
    widths = (ArrowVectors(f"column {on!r}", block.read([on]).to_series()).first_width() for block in blocks)
    return next(filter(None, widths), None)


def source_of(data: Data, on: str | None, where: pl.Expr | None = None) -> Source:
    """Open a table or an index without reading it. `on` is what to call bare vectors."""
    if (index := as_index(data)) is not None:
        return Source(IndexTable(index, where))
    if where is not None:
        raise OptionError(Option("where"), " applies to an Index on the right; filter a table before joining it")
    return open_source(cast(TableLike, data), on)


def open_side(
    job: Job, data: Data, on: str | None, by: Columns = None, *, name: str = "", preferred: str | None = None
) -> Side:
    """Open a table, or an index. `preferred` is the column to take if `on` is not given and the table has it."""
    source = source_of(data, on)
    on = source.origin.on if isinstance(source.origin, IndexTable) else source.vectors(on, preferred=preferred)
    keys, name = column_list("by", by), f"the {name} " if name else ""
    source.keys(keys)
    table = job.open(source)
    require_columns(keys, table.schema)
    for key in keys:
        require_plain(key, table.schema[key])
    found = vector_type(f"column {on!r}", arrow_type(on, table.schema[on]))
    job.reads(table, on, keys)
    return Side(
        name, table, on, tuple(keys), VectorType(name + found.name, found.dtype, found.width or _first_width(table, on))
    )


def compare(job: Job, measure: Measure, first: Side, second: Side, *, screened: bool = True) -> Comparison:
    """Check that the measure and the keys fit both sides, and return how to search them."""
    measure.check_widths([first.type, second.type])
    for ours, theirs in zip(first.keys, second.keys, strict=True):
        our_name, their_name = f"{first.name}column {ours!r}", f"{second.name}column {theirs!r}"
        common_type(our_name, first.table.schema[ours], their_name, second.table.schema[theirs])
    comparison = Comparison(measure, first.type.width or second.type.width or 1, screened)
    if comparison.form is None or not comparison.form.ignores_length:
        for side, other in ((first, second), (second, first)):
            if side.index is not None and side.index.metric == "cosine":
                _require_unit_lengths(measure, other)
    job.depends_on(measure)
    return comparison


def closeness_between(
    job: Job, comparison: Comparison, first: Side, first_rows: Array, second: Side, second_rows: Array
) -> Array:
    """Return what a search would give for these pairs of rows, or NaN where one is undefined."""
    closeness = np.full(len(first_rows), np.nan, np.float32)
    for places, ours, our_rows in first.visit(job, first_rows, comparison, FIRST):
        for inner, theirs, their_rows in second.visit(job, second_rows[places], comparison, SECOND):
            if (defined := ours.defined[our_rows[inner]] & theirs.defined[their_rows]).any():
                inner, their_rows = inner[defined], their_rows[defined]
                closeness[places[inner]] = comparison.closeness(ours, our_rows[inner], theirs, their_rows)
    return closeness


def _require_unit_lengths(measure: Measure, side: Side) -> None:
    """A cosine index has dropped its vectors' lengths. That is harmless only if the other side shows them to be 1."""
    problem = f"{type(measure).__name__} depends on the vectors' lengths, which a cosine index does not keep"
    remedy = "use a table, or an index built with metric='dot'"
    if side.index is not None and side.index.metric == "cosine":
        raise OptionError(f"{problem}; {remedy}")
    for block in side.table.blocks(16 * _PROBED_ROWS):
        rows = read_rows(ArrowVectors(side.type.name, block.read([side.on]).to_series()), "dot")
        lengths = np.sqrt(squared_lengths(rows.matrix))
        if (abs(lengths[lengths > 0] - 1) > _UNIT_TOLERANCE).any():
            raise OptionError(f"{problem}, and those of {side.type.name} are not 1; {remedy}")
