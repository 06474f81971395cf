"""Vectors in Arrow columns."""

from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.operands import clear_rows_with_nulls
from simsearch.vectors.base import COPY_BYTES, Block, RaggedBlock, Vectors, VectorType

_NUMBERS = ["float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_ELEMENTS = {getattr(pa, name)().id: np.dtype(name) for name in _NUMBERS} | {pa.null().id: np.dtype(np.float32)}
_LISTS = (pa.FixedSizeListType, pa.ListType, pa.LargeListType)
# Chunks under this size cost more to visit one by one than to copy together.
_SMALL_CHUNK_BYTES = 256 << 10


class ArrowData(Protocol):
    """Anything that exports an Arrow stream: a table, a reader or a column."""

    def __arrow_c_stream__(self) -> object: ...


def is_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")


def as_chunked(column: Any) -> pa.ChunkedArray:
    """Import anything that exports one Arrow column, without copying."""
    if isinstance(column, pa.ChunkedArray):
        return column
    return pa.chunked_array([column] if isinstance(column, pa.Array) else column)


def no_vectors(name: str, found: object) -> SchemaError:
    return SchemaError(f"{name} should hold vectors (an Array or List of floats or integers); found {found}")


def vector_type(name: str, arrow_type: pa.DataType) -> VectorType:
    if isinstance(arrow_type, pa.FixedShapeTensorType) and len(arrow_type.shape) > 1:
        raise no_vectors(name, f"tensors of shape {tuple(arrow_type.shape)}")
    storage = arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type
    if pa.types.is_null(storage):
        return VectorType(name, np.dtype(np.float32), None)
    if not isinstance(storage, _LISTS) or storage.value_type.id not in _ELEMENTS:
        raise no_vectors(name, arrow_type)
    width = storage.list_size if isinstance(storage, pa.FixedSizeListType) else None
    return VectorType(name, _ELEMENTS[storage.value_type.id], width)


def bits(array: pa.Array, buffer: int) -> Array:
    """Unpack an array's stretch of one of its bitmaps."""
    first_byte, first_bit = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first_byte)
    return np.unpackbits(bitmap, count=first_bit + len(array), bitorder="little")[first_bit:].view(bool)


def valid_rows(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    return np.zeros(len(array), bool) if pa.types.is_null(array.type) else bits(array, 0)


def numbers_of(array: pa.Array) -> Array:
    """View a flat array's numbers. What lies under a null is arbitrary."""
    dtype = _ELEMENTS[array.type.id]
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def contiguous(piece: pa.ChunkedArray) -> pa.Array:
    array = piece.chunk(0) if piece.num_chunks == 1 else piece.combine_chunks()
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _is_fragmented(chunk_count: int, size: float) -> bool:
    return chunk_count > 1 and size < chunk_count * _SMALL_CHUNK_BYTES


class ArrowVectors(Vectors):
    def __init__(self, name: str, column: Any, known_type: VectorType | None = None) -> None:
        self.column = as_chunked(column)
        self.type = known_type or vector_type(name, self.column.type)
        self.rows, self.shape = len(self.column), (len(self.column),)
        if self.type.width is None:
            self.row_bytes = max(1, self.column.nbytes // max(1, self.rows))
        else:
            self.row_bytes = max(1, self.type.width * self.type.dtype.itemsize)
        chunk_count = self.column.num_chunks
        self.copies = _is_fragmented(chunk_count, self.rows * self.row_bytes)
        self._only_chunk = contiguous(self.column) if chunk_count == 1 else None

    @cached_property
    def _chunk_ends(self) -> list[int]:
        return list(accumulate(map(len, self.column.chunks)))

    def edges(self) -> list[int]:
        return [] if self._only_chunk is not None or self.copies else self._chunk_ends

    def first_width(self) -> int | None:
        if self.type.width is not None:
            return self.type.width
        step = max(1, COPY_BYTES // self.row_bytes)
        for start in range(0, self.rows, step):
            block = self.block(start, min(start + step, self.rows))
            widths = block.widths if block.valid is None else block.widths[block.valid]
            if len(widths):
                return int(widths[0])
        return None

    def block(self, start: int, stop: int) -> Block | RaggedBlock:
        rows, array, width = stop - start, self._only_chunk, self.type.width
        if array is None:
            array = contiguous(self.column.slice(start, rows))
        elif rows < self.rows:
            array = array.slice(start, rows)
        if array.null_count == rows or not len(elements := array.values) or pa.types.is_null(elements.type):
            return Block(np.zeros((rows, 0), self.type.dtype), np.zeros(rows, bool))

        values, valid = numbers_of(elements), valid_rows(array)  # `values` ignores the array's slice
        if width is None:
            offsets = array.offsets.to_numpy().astype(np.int64, copy=False)
        elif elements.null_count:
            offsets = np.arange(array.offset, array.offset + rows + 1) * width
        else:
            return Block(values[array.offset * width : (array.offset + rows) * width].reshape(rows, width), valid)

        starts, widths = offsets[:-1], offsets[1:] - offsets[:-1]
        valid = widths > 0 if valid is None else valid & (widths > 0)
        if elements.null_count:
            bitmap = frozen(np.frombuffer(elements.buffers()[0], np.uint8))
            clear_rows_with_nulls(valid, bitmap, starts + elements.offset, widths)
        if (widths != widths[0]).any():
            return RaggedBlock(values, starts, widths, valid)
        return Block(values[offsets[0] : offsets[-1]].reshape(rows, widths[0]), None if valid.all() else valid)


class _FragmentedSeries(Vectors):
    """A Polars column of many small chunks. Polars joins them in less time than it takes to export each."""

    copies = True

    def __init__(self, series: pl.Series, known_type: VectorType) -> None:
        self._series, self.type, self.rows, self.shape = series, known_type, len(series), series.shape
        self.row_bytes = max(1, int(series.estimated_size()) // max(1, self.rows))

    def block(self, start: int, stop: int) -> Block | RaggedBlock:
        return ArrowVectors(self.type.name, self._series[start:stop].rechunk(), self.type).block(0, stop - start)


def batch_vectors(column: Any, known_type: VectorType) -> Vectors:
    """Read one batch of a column whose type has been checked."""
    if isinstance(column, pl.Series) and _is_fragmented(column.n_chunks(), column.estimated_size()):
        return _FragmentedSeries(column, known_type)
    return ArrowVectors(known_type.name, column, known_type)
