"""`.sim.parse()`: a column of exported vectors as a column of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch import parallel
from simsearch.errors import LimitError, SchemaError, SimsearchError, require_choice
from simsearch.expr.exported import SPARK_DENSE, Numbers, check_width, excerpt, has_spark_fields, read_cell, read_spark
from simsearch.expr.plan import BatchFunction, elementwise
from simsearch.kernels.decimals import powers_of_ten, read_plain_cells
from simsearch.kernels.jit import Array, frozen
from simsearch.options import whole_number
from simsearch.tables.inputs import holds_vectors

MOST_CELL_BYTES = 4 << 20
_BLOCK_BYTES = 3 << 20


def is_spark_vector(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Struct) and has_spark_fields([field.name for field in dtype.fields])


def _lists(rows: Sequence[Numbers | Array | None]) -> pl.Series:
    arrays = [None if row is None else pa.array(row, pa.float64()) for row in rows]
    return pl.Series(pa.array(arrays, pa.large_list(pa.float64())))


@dataclass(frozen=True)
class _Batch:
    """A column's cells, with the row number of each for error messages."""

    cells: pl.Series
    rows: pl.Series

    def error(self, position: int, cause: SimsearchError) -> SimsearchError:
        cell = self.cells[position]
        shown = f" in {excerpt(cell)}" if isinstance(cell, str) else ""
        row = f" at row {self.rows[position]}" if len(self.rows) == len(self.cells) else ""
        return type(cause)(f"column {self.cells.name!r}{row}: cannot read a vector{shown}: {cause}")

    def patch(self, vectors: pl.Series, positions: Array) -> pl.Series:
        """Return `vectors`, with the cells at these positions read one at a time."""
        if not len(positions):
            return vectors
        read = []
        for position, cell in zip(positions.tolist(), self.cells.gather(positions).to_list(), strict=True):
            parallel.checkpoint()
            try:
                read.append(None if cell is None else read_cell(cell) if isinstance(cell, str) else read_spark(cell))
            except SimsearchError as cause:
                raise self.error(position, cause) from None
        order = np.arange(len(vectors))
        order[positions] = len(vectors) + np.arange(len(positions))
        return pl.concat([vectors, _lists(read)]).gather(order)


def _plain_cells(texts: pl.Series) -> pl.Series:
    """Return the vectors of the cells that the kernel can read, and empty lists for the others."""
    cells = texts.to_arrow(compat_level=pl.CompatLevel.oldest())
    _validity, cell_offsets, characters = cells.buffers()
    text = frozen(np.frombuffer(characters or b"", np.uint8))
    starts = frozen(np.frombuffer(cell_offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1])
    # Arrow's pool reuses memory, where NumPy's fresh pages would cost a third of the time.
    numbers, offsets = pa.allocate_buffer(8 * (len(text) // 2 + 1), resizable=True), np.empty(len(starts), np.int64)
    read_plain_cells(text, starts, powers_of_ten(), np.frombuffer(numbers, np.float64), offsets)
    numbers.resize(8 * offsets[-1], shrink_to_fit=True)
    values = pa.Array.from_buffers(pa.float64(), offsets[-1], [None, numbers])
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values))


def _read_text_block(batch: _Batch) -> pl.Series:
    vectors = _plain_cells(batch.cells)
    return batch.patch(vectors, np.flatnonzero(((vectors.list.len() == 0) | batch.cells.is_null()).to_numpy()))


def _read_text(batch: _Batch) -> pl.Series:
    sizes = batch.cells.str.len_bytes().fill_null(0).to_numpy()
    if (large := sizes > MOST_CELL_BYTES).any():
        raise batch.error(int(large.argmax()), LimitError(f"the cell is over the limit of {MOST_CELL_BYTES >> 20} MiB"))
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BLOCK_BYTES)) + 1
    edges = pairwise([0, *cuts.tolist(), len(sizes)])
    blocks = [_Batch(batch.cells[start:stop], batch.rows[start:stop]) for start, stop in edges]
    return pl.concat(parallel.run(_read_text_block, blocks), rechunk=False)


def _read_structs(batch: _Batch) -> pl.Series:
    kinds, values = batch.cells.struct.field("type"), batch.cells.struct.field("values")
    if not holds_vectors(values.dtype) or not kinds.dtype.is_integer():
        return batch.patch(_lists([None] * len(values)), np.arange(len(values)))
    dense = (kinds == SPARK_DENSE).fill_null(False) & values.is_not_null() & batch.cells.is_not_null()
    return batch.patch(values.cast(pl.List(pl.Float64)), np.flatnonzero(~dense.to_numpy()))


@dataclass(frozen=True)
class _Parser:
    dtype: pl.DataType
    width: int | None

    @property
    def result(self) -> pl.DataType:
        return pl.List(self.dtype) if self.width is None else pl.Array(self.dtype, self.width)

    def __call__(self, columns: Sequence[pl.Series]) -> pl.Series:
        cells, rows = columns
        if cells.is_empty():
            return pl.Series(cells.name, dtype=self.result)
        if isinstance(cells.dtype, pl.BaseExtension):
            cells = cells.ext.storage()
        if cells.dtype == pl.List(pl.String):
            cells = ("[" + cells.list.eval(pl.element().fill_null("null")).list.join(",") + "]").alias(cells.name)
        if _holds_numbers(cells.dtype):
            batch, vectors = _Batch(cells, rows), cells.cast(pl.List(self.dtype))
        elif is_spark_vector(cells.dtype):
            vectors = _read_structs(batch := _Batch(cells, rows))
        else:
            vectors = _read_text(batch := _Batch(cells.cast(pl.String), rows))
        widths = vectors.list.len().fill_null(0).to_numpy()
        widest = int(widths.argmax())
        try:
            check_width(widths[widest])
        except LimitError as cause:
            raise batch.error(widest, cause) from None
        if self.width is not None:
            if (wrong := (widths != self.width) & (widths > 0)).any():
                first = int(wrong.argmax())
                raise batch.error(first, SchemaError(f"expected width {self.width}; found {widths[first]}"))
            vectors = pl.select(pl.when(pl.Series(widths > 0)).then(vectors)).to_series()
        return vectors.cast(self.result).alias(columns[0].name)


def _holds_numbers(dtype: pl.DataType) -> bool:
    """Lists of decimals, which a database's NUMERIC[] becomes, are vectors only once they are converted."""
    return holds_vectors(dtype) or (isinstance(dtype, pl.List | pl.Array) and dtype.inner in (pl.Decimal, pl.Null))


def can_parse(dtype: pl.DataType) -> bool:
    texts = (pl.String, pl.Categorical, pl.Enum, pl.Null, pl.List(pl.String))
    return _holds_numbers(dtype) or is_spark_vector(dtype) or dtype in texts


@dataclass(frozen=True)
class _ParsePlanner:
    dtype: pl.DataType | None
    width: int | None

    def __call__(self, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        name, given = inputs[0]
        if not can_parse(given):
            raise SchemaError(f"column {name!r} should hold vectors, as text, lists or Spark structs; found {given}")
        if holds_vectors(given) and self.dtype is None and self.width is None:
            return _unchanged, given
        parser = _Parser(self.dtype or pl.Float64(), self.width)
        return parser, parser.result


def _unchanged(columns: Sequence[pl.Series]) -> pl.Series:
    return columns[0]


def parse_series(cells: pl.Series, first_row: int = 0) -> pl.Series:
    return _Parser(pl.Float64(), None)([cells, pl.Series(np.arange(first_row, first_row + len(cells)))])


def parse(cells: Any, *, dtype: Any = None, width: int | None = None) -> pl.Expr:
    if dtype is not None:
        require_choice("dtype", dtype, (pl.Float32, pl.Float64))
    if width is not None:
        width = whole_number("width", width)
    column = pl.col(cells) if isinstance(cells, str) else cells if isinstance(cells, pl.Expr) else pl.lit(cells)
    rows = column.is_null().cum_count() - 1
    return elementwise([column, rows], _ParsePlanner(dtype, width))
