"""A column of vectors in any exported form, as a column of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch import parallel
from simsearch.errors import DataError, LimitError, Option, SchemaError, SimsearchError, require_choice
from simsearch.kernels.jit import Array
from simsearch.tables.exported import (
    DECIMAL_COMMAS,
    MISSING,
    SPARK_DENSE,
    Numbers,
    check_width,
    excerpt,
    has_spark_fields,
    read_cell,
    read_spark,
)

Packed: TypeAlias = Literal["float32", "float16", "bfloat16", "bits", "offset", "plain"]
PACKINGS = get_args(Packed)
PACKED_CHOICES = Option("packed="), f" ({', '.join(PACKINGS[:-1])} or {PACKINGS[-1]})"

MOST_CELL_BYTES = 4 << 20
_BLOCK_BYTES = 1 << 20
_TEXTS = (pl.String, pl.Categorical, pl.Enum, pl.Null, pl.List(pl.String))


def storage_type(dtype: pl.DataType) -> pl.DataType:
    return dtype.ext_storage() if isinstance(dtype, pl.BaseExtension) else dtype  # type: ignore[return-value]


def holds_vectors(dtype: pl.DataType) -> bool:
    dtype = storage_type(dtype)
    return isinstance(dtype, pl.Array | pl.List) and (dtype.inner.is_float() or dtype.inner.is_integer())


def holds_numbers(dtype: pl.DataType) -> bool:
    """Lists of decimals, which a database's NUMERIC[] becomes, are vectors only once they are converted."""
    return holds_vectors(dtype) or (isinstance(dtype, pl.List | pl.Array) and dtype.inner in (pl.Decimal, pl.Null))


def is_spark_vector(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Struct) and has_spark_fields([field.name for field in dtype.fields])


def check_packed(packed: Packed | None) -> None:
    if packed is not None:
        require_choice("packed", packed, PACKINGS)


@dataclass(frozen=True)
class _Cells:
    """A column's cells, with the row number of each for error messages."""

    name: str  # kept apart, since Polars takes some names for patterns
    values: pl.Series
    rows: pl.Series

    def error(self, position: int, cause: SimsearchError) -> SimsearchError:
        cell = self.values[position]
        shown = f" in {excerpt(cell)}" if isinstance(cell, str) else ""
        row = f" at row {self.rows[position]}" if len(self.rows) == len(self.values) else ""
        return cause.prefixed(f"column {self.name!r}{row}: cannot read a vector{shown}: ")

    def refuse(self, wrong: pl.Series, cause: SimsearchError) -> None:
        if wrong.any():
            raise self.error(wrong.arg_true()[0], cause)

    def patch(self, vectors: pl.Series, positions: Array) -> pl.Series:
        """Return `vectors`, with the cells at these positions read one at a time."""
        if not len(positions):
            return vectors
        read = []
        for position, cell in zip(positions.tolist(), self.values.gather(positions).to_list(), strict=True):
            parallel.checkpoint()
            try:
                read.append(None if cell is None else read_cell(cell) if isinstance(cell, str) else read_spark(cell))
            except SimsearchError as cause:
                raise self.error(position, cause) from None
        order = np.arange(len(vectors))
        order[positions] = len(vectors) + np.arange(len(positions))
        return pl.concat([vectors, _lists(read)]).gather(order)


def _lists(rows: Sequence[Numbers | Array | None]) -> pl.Series:
    arrays = [None if row is None else pa.array(row, pa.float64()) for row in rows]
    return pl.Series(pa.array(arrays, pa.large_list(pa.float64())))


def _read_text_block(cells: _Cells) -> pl.Series:
    """Polars reads the cells that are plain numbers in brackets. The others are left to `read_cell`."""
    texts = cells.values.str.strip_chars()
    body, first = texts.str.slice(1).str.head(-1), next(iter(texts.drop_nulls()), "")
    if "np." in first:
        body = body.str.replace_all(r"(^| )np\.float[0-9]+\(([^(), ]*)\)(,|$)", "$1$2$3")
    tokens = body.str.split(", " if ", " in first else ",") if "," in first else body.str.extract_all(r"\S+")
    vectors = tokens.cast(pl.List(pl.Float64), strict=False)
    is_plain = (texts.str.head(1) + texts.str.tail(1)).is_in(["[]", "{}", "()"])
    is_plain &= vectors.list.drop_nulls().list.len() == tokens.list.len()
    if not (has_point := texts.str.contains(".", literal=True)).all():
        is_plain &= has_point | ~texts.str.contains(DECIMAL_COMMAS)
    return cells.patch(vectors, np.flatnonzero(~is_plain.fill_null(False).to_numpy()))


def _read_text(cells: _Cells) -> pl.Series:
    sizes = cells.values.str.len_bytes().fill_null(0)
    cells.refuse(sizes > MOST_CELL_BYTES, LimitError(f"the cell is over the limit of {MOST_CELL_BYTES >> 20} MiB"))
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes.to_numpy()) // _BLOCK_BYTES)) + 1
    edges = pairwise([0, *cuts.tolist(), len(sizes)])
    blocks = [_Cells(cells.name, cells.values[start:stop], cells.rows[start:stop]) for start, stop in edges]
    return pl.concat(parallel.run(_read_text_block, blocks), rechunk=False)


def _read_structs(cells: _Cells) -> pl.Series:
    kinds, values = cells.values.struct.field("type"), cells.values.struct.field("values")
    if not holds_vectors(values.dtype) or not kinds.dtype.is_integer():
        return cells.patch(_lists([None] * len(values)), np.arange(len(values)))
    dense = (kinds == SPARK_DENSE).fill_null(False) & values.is_not_null() & cells.values.is_not_null()
    return cells.patch(values.cast(pl.List(pl.Float64)), np.flatnonzero(~dense.to_numpy()))


def _or_null(values: pl.Series, keep: pl.Series) -> pl.Series:
    return values.zip_with(keep.fill_null(False), values.clear(len(values)))


def _read_codes(cells: _Cells, packed: Packed) -> pl.Series:
    """Return the integers that encode each vector: a list's own, or the bytes of a blob or of base64."""
    values = cells.values
    if values.dtype == pl.String:
        texts = values.str.strip_chars()
        texts = _or_null(texts, ~texts.str.head(8).str.to_lowercase().is_in(MISSING))
        if texts.str.contains(r"^[\[{(]").any():
            return _read_text(cells)
        if packed == "bits" and texts.str.contains("^[01]+$").all():  # as Postgres writes a bit string
            return texts.str.split("").cast(pl.List(pl.UInt8)).cast(pl.List(pl.Boolean))
        values = texts.str.decode("base64", strict=False)
        cells.refuse(values.is_null() & texts.is_not_null(), DataError("it is neither base64 nor numbers in brackets"))
    return values.cast(pl.List(pl.UInt8) if values.dtype == pl.Binary else pl.List(values.dtype.inner))  # type: ignore[attr-defined]


def _unpack(cells: _Cells, packed: Packed) -> pl.Series:
    codes = _read_codes(cells, packed)
    if packed == "plain":
        return codes
    lengths = codes.list.len().fill_null(0).cast(pl.Int64)
    flat = codes.filter(lengths > 0).explode()
    if flat.dtype == pl.Boolean:
        return codes.list.eval(pl.element().cast(pl.Int8) * 2 - 1)
    numbers = flat.to_numpy()
    least, most = (numbers.min(), numbers.max()) if len(numbers) else (0, 0)
    # Bytes are told by their type. JSON and CSV have none, but no float's bits make so small a number.
    are_bytes = numbers.itemsize == 1 or (numbers.itemsize == 8 and least >= -128 and 0 < most <= 255)
    size = 1 if are_bytes or packed in ("bits", "offset") else 4 if packed == "float32" else 2
    is_signed = flat.dtype == pl.Int8 or least < 0
    low = -(256**size // 2) if is_signed and packed != "offset" else 0
    if not (fits := (numbers >= low) & (numbers <= low + 256**size - 1) & (numbers == numbers.round())).all():
        cause = DataError(Option(f"packed={packed!r}"), f" takes whole numbers from {low} to {low + 256**size - 1}")
        raise cells.error(int(np.searchsorted(lengths.cum_sum(), fits.argmin(), side="right")), cause)
    words = numbers.astype(np.int64 if flat.dtype.is_float() else numbers.dtype, copy=False).astype(f"<u{size}")
    if packed == "bits":  # sentence-transformers' signed form is each byte minus 128
        values, lengths = np.unpackbits(words ^ 128 if is_signed else words).view(np.int8) * 2 - 1, lengths * 8
    elif packed == "offset":
        values = (words ^ 128).view(np.int8)
    else:
        step = (4 if packed == "float32" else 2) // size
        cells.refuse(lengths % step != 0, DataError(f"its length is no multiple of the {step} bytes of a {packed}"))
        values, lengths = words.view({"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}[packed]), lengths // step
        values = (values.astype("<u4") << 16).view("<f4") if packed == "bfloat16" else values.astype(np.float32)
    offsets = np.append(0, lengths.cum_sum())
    return pl.Series(pa.LargeListArray.from_arrays(offsets, values, mask=codes.is_null().to_arrow()))


@dataclass(frozen=True)
class Parser:
    """Converts a column. The arguments are those of `.sim.parse()`."""

    dtype: pl.DataType | None = None
    width: int | None = None
    packed: Packed | None = None

    def result(self, name: str, given: pl.DataType) -> pl.DataType:
        """Return the type that a column is converted to, or refuse the column."""
        stored = storage_type(given)
        if stored == pl.Binary and self.packed is None:
            raise SchemaError(f"column {name!r} holds bytes; say how they encode a vector with ", *PACKED_CHOICES)
        if not (
            holds_numbers(stored) or stored in (*_TEXTS, pl.Binary) or (is_spark_vector(stored) and not self.packed)
        ):
            raise SchemaError(f"column {name!r} should hold vectors, as lists of numbers or as text; found {given}")
        if holds_vectors(given) and self == Parser():
            return given
        usual = pl.Float64 if self.packed is None else pl.Int8 if self.packed in ("bits", "offset") else pl.Float32
        return pl.List(self.dtype or usual) if self.width is None else pl.Array(self.dtype or usual, self.width)

    def __call__(self, values: pl.Series, rows: pl.Series | int = 0) -> pl.Series:
        """`rows` has each cell's row number, or the first."""
        name, result = values.name, self.result(values.name, values.dtype)
        if result == values.dtype and self.packed is None:
            return values
        if values.null_count() == len(values):
            return pl.Series(name, dtype=result).clear(len(values))
        values = values.alias("").ext.storage() if isinstance(values.dtype, pl.BaseExtension) else values.alias("")
        if values.dtype == pl.List(pl.String):
            values = "[" + values.list.eval(pl.element().fill_null("null")).list.join(", ") + "]"
        values = values.cast(pl.String) if values.dtype in _TEXTS else values
        cells = _Cells(name, values, pl.Series(np.arange(len(values)) + rows) if isinstance(rows, int) else rows)
        if self.packed is not None:
            vectors = _unpack(cells, self.packed)
        elif holds_numbers(values.dtype):
            vectors = values.cast(pl.List(self.dtype or pl.Float64))
        else:
            vectors = _read_text(cells) if values.dtype == pl.String else _read_structs(cells)
        widths = vectors.list.len().fill_null(0).to_numpy()
        try:
            check_width(widths.max())
        except LimitError as cause:
            raise cells.error(int(widths.argmax()), cause) from None
        if self.width is not None:
            if (wrong := (widths != self.width) & (widths > 0)).any():
                first = int(wrong.argmax())
                raise cells.error(first, SchemaError(f"expected width {self.width}; found {widths[first]}"))
            vectors = _or_null(vectors, pl.Series(widths > 0))
        return vectors.cast(result).alias(name)
