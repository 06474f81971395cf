"""Vectors as other tools export them: text cells and Spark ML's struct."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch import parallel
from simsearch.errors import DataError, LimitError, SchemaError, SimsearchError, require_choice
from simsearch.expr.plan import BatchFunction, elementwise
from simsearch.kernels.decimals import powers_of_ten, read_plain_cells
from simsearch.kernels.jit import Array, frozen
from simsearch.options import whole_number

MOST_WIDTH = 65_536
MOST_CELL_BYTES = 4 << 20
_BLOCK_BYTES = 1 << 20
_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE, _SPARK_DENSE = 0, 1

_MISSING = {"", "null", "none", "nan", "na", "n/a", "<na>", "\\n"}
_FLAGS = re.ASCII | re.DOTALL | re.IGNORECASE
_NUMBER = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf(?:inity)?|nan)", _FLAGS)
_DRESSED_NUMBER = re.compile(r"""np\.(?:float|u?int)\d++\((.*)\)|"(.*)"|'(.*)'""", _FLAGS)
_CALL = re.compile(r"(?:np\.|numpy\.)?(?:array|tensor|densevector)\((\[.*\])(?:,\s*+\w++=[^][]*)?\)", _FLAGS)
_POSTGRES_BOUNDS = re.compile(r"\[-?\d++:-?\d++\]=(\{.*\})", _FLAGS)
_SPARK_SPARSE_TEXT = re.compile(r"\(\s*+(\d{1,18}),\s*+\[([^][]*+)\],\s*+\[([^][]*+)\]\s*+\)", _FLAGS)
_PGVECTOR_SPARSE = re.compile(r"\{([^{}]*+)\}/(\d{1,18})", _FLAGS)

Numbers = list[float | None]


def is_spark_vector(dtype: pl.DataType) -> bool:
    if not isinstance(dtype, pl.Struct):
        return False
    return {"type", "values"} <= {field.name for field in dtype.fields} <= _SPARK_FIELDS


def is_vector(dtype: pl.DataType) -> bool:
    storage = dtype.ext_storage() if isinstance(dtype, pl.BaseExtension) else dtype
    return isinstance(storage, pl.List | pl.Array) and storage.inner.is_numeric()


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 44 else f"{text[:24]}…{text[-16:]}")


def _check_width(width: int) -> None:
    if width > MOST_WIDTH:
        raise LimitError(f"it has {width:,} numbers, and the limit is {MOST_WIDTH:,}")


def _number(token: str) -> float | None:
    token = token.strip()
    if dressed := _DRESSED_NUMBER.fullmatch(token):
        token = dressed[dressed.lastindex or 0]
    if _NUMBER.fullmatch(token):
        return float(token)
    if token.lower() in ("null", "none"):
        return None
    raise DataError(f"{excerpt(token)} is not a number" if token else "a number is missing")


def _numbers(body: str) -> Numbers:
    tokens = body.rstrip().removesuffix(",").split(",") if "," in body else body.split()
    _check_width(len(tokens))
    return [_number(token) for token in tokens]


def _densify(size: Any, indices: Any, values: Any, first_index: int = 0) -> Array:
    if not isinstance(size, int) or size < 0 or not isinstance(indices, list) or not isinstance(values, list):
        raise DataError("a sparse vector needs a size, indices and values")
    _check_width(size)
    allowed = range(first_index, first_index + size)
    if not all(isinstance(index, int | float) and index % 1 == 0 and int(index) in allowed for index in indices):
        raise DataError(f"a sparse vector of size {size} has an index outside it")
    if len(indices) != len(values) or len(set(indices)) != len(indices):
        raise DataError("a sparse vector needs one value for each index, and no index twice")
    dense = np.zeros(size)
    dense[np.array(indices, np.int64) - first_index] = np.array(values, np.float64)
    return dense


def _read_spark(vector: Mapping[str, Any]) -> Numbers | Array | None:
    kind, values = vector.get("type"), vector.get("values")
    if kind is None and values is None:
        return None
    if not isinstance(values, list) or not all(value is None or type(value) in (int, float) for value in values):
        raise DataError("a Spark vector's values should be numbers")
    if kind == _SPARK_SPARSE:
        return _densify(vector.get("size"), vector.get("indices"), values)
    if kind != _SPARK_DENSE:
        raise DataError(f"a Spark vector's type should be 0 (sparse) or 1 (dense), not {kind!r}")
    return values


def _read_json_object(cell: str) -> Numbers | Array | None:
    try:
        vector = json.loads(cell, parse_int=lambda digits: int(digits) if len(digits) < 19 else float(digits))
    except (ValueError, RecursionError):
        vector = {}
    if not {"type", "values"} <= vector.keys() <= _SPARK_FIELDS:
        raise DataError("it is neither a list of numbers nor a Spark vector")
    return _read_spark(vector)


def read_cell(text: str) -> Numbers | Array | None:
    """Read a cell in any accepted form. This defines the forms; the kernel is a shortcut for the commonest."""
    cell = text.strip()
    if cell.lower() in _MISSING:
        return None
    if "..." in cell or "…" in cell:
        raise DataError("the export dropped the numbers at '...'; export it again with .tolist(), or as Parquet")
    if sparse := _SPARK_SPARSE_TEXT.fullmatch(cell):
        return _densify(int(sparse[1]), _numbers(sparse[2]), _numbers(sparse[3]))
    if sparse := _PGVECTOR_SPARSE.fullmatch(cell):
        entries = [entry.partition(":") for entry in sparse[1].split(",")] if sparse[1].strip() else []
        indices, values = ([_number(entry[part]) for entry in entries] for part in (0, 2))
        return _densify(int(sparse[2]), indices, values, first_index=1)
    if cell.startswith('{"') and ":" in cell:
        return _read_json_object(cell)
    if wrapped := _CALL.fullmatch(cell) or _POSTGRES_BOUNDS.fullmatch(cell):
        cell = wrapped[1]
    if cell[0] not in "[{(":
        raise DataError("it should be numbers in brackets, like [0.1, 0.2]")
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        raise DataError("it does not end with the closing bracket; was it cut short?")
    body = cell[1:-1].strip()
    if body[:1] + body[-1:] == cell[0] + cell[-1]:  # a matrix of one row
        body = body[1:-1]
    if "[" in body or "{" in body:
        raise DataError("it holds lists within a list, not one vector")
    return _numbers(body)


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
                read.append(None if cell is None else read_cell(cell) if isinstance(cell, str) else _read_spark(cell))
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
    numbers, offsets = np.empty(len(text) // 2 + 1), np.empty(len(starts), np.int64)
    read_plain_cells(text, starts, powers_of_ten(), numbers, offsets)
    numbers.resize(offsets[-1], refcheck=False)
    return pl.Series(pa.LargeListArray.from_arrays(offsets, numbers))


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
    if not is_vector(values.dtype) or not kinds.dtype.is_integer():
        return batch.patch(_lists([None] * len(values)), np.arange(len(values)))
    dense = (kinds == _SPARK_DENSE).fill_null(False) & values.is_not_null() & batch.cells.is_not_null()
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
        if is_vector(cells.dtype):
            batch, vectors = _Batch(cells, rows), cells.cast(pl.List(self.dtype))
        elif is_spark_vector(cells.dtype):
            vectors = _read_structs(batch := _Batch(cells, rows))
        else:
            if isinstance(cells.dtype, pl.List):
                cells = (
                    "[" + cells.cast(pl.List(pl.String)).list.eval(pl.element().fill_null("null")).list.join(",") + "]"
                )
            vectors = _read_text(batch := _Batch(cells.cast(pl.String).alias(columns[0].name), rows))
        widths = vectors.list.len().fill_null(0).to_numpy()
        widest = int(widths.argmax())
        try:
            _check_width(widths[widest])
        except LimitError as cause:
            raise batch.error(widest, cause) from None
        if self.width is not None:
            if (wrong := (widths != self.width) & (widths > 0)).any():
                first = int(wrong.argmax())
                raise batch.error(first, SchemaError(f"expected width {self.width}; found {widths[first]}"))
            vectors = pl.select(pl.when(pl.Series(widths > 0)).then(vectors)).to_series()
        return vectors.cast(self.result).alias(columns[0].name)


def can_parse(dtype: pl.DataType) -> bool:
    texts = (pl.String, pl.Categorical, pl.Enum, pl.Null, pl.List(pl.String), pl.List(pl.Null))
    return is_vector(dtype) or is_spark_vector(dtype) or dtype in texts


@dataclass(frozen=True)
class _ParsePlanner:
    dtype: pl.DataType | None
    width: int | None

    def __call__(self, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        name, given = inputs[0]
        if not can_parse(given):
            raise SchemaError(f"column {name!r} should hold vectors, as text, lists or Spark structs; found {given}")
        if is_vector(given) and self.dtype is None and self.width is None:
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
