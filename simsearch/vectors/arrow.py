"""Vectors in Arrow columns, and results back into Arrow."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.validity import clear_rows_with_nulls
from simsearch.vectors.base import COPY_BYTES, Block, RaggedBlock, Vectors, VectorType

_NUMBERS = ["float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
_ELEMENTS = {getattr(pa, name)().id: np.dtype(name) for name in _NUMBERS} | {pa.null().id: np.dtype(np.float32)}
_LISTS = (pa.FixedSizeListType, pa.ListType, pa.LargeListType)
# Chunks under this size cost more to visit one by one than to copy together.
_SMALL_CHUNK_BYTES = COPY_BYTES // 4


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


def valid_rows(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    if pa.types.is_null(array.type):
        return np.zeros(len(array), bool)
    first_byte, first_bit = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[0], np.uint8, offset=first_byte)
    return np.unpackbits(bitmap, count=first_bit + len(array), bitorder="little")[first_bit:].view(bool)


def _contiguous(piece: pa.ChunkedArray) -> pa.Array:
    array = piece.chunk(0) if piece.num_chunks == 1 else pa.concat_arrays(piece.chunks)
    return array.storage if isinstance(array, pa.ExtensionArray) else array


class ArrowVectors(Vectors):
    def __init__(self, name: str, column: Any) -> None:
        self.column = as_chunked(column)
        self.type = vector_type(name, self.column.type)
        self.rows = len(self.column)
        self.row_bytes = (self.type.width or self._mean_width()) * self.type.dtype.itemsize
        chunk_count = self.column.num_chunks
        self._small_chunks = chunk_count > 1 and self.rows * self.row_bytes < chunk_count * _SMALL_CHUNK_BYTES
        self.copies = self._small_chunks or (self.type.width is None and self.column.null_count > 0)

    def _mean_width(self) -> int:
        return max(1, self.column.nbytes // (self.type.dtype.itemsize * max(1, self.rows)))

    @cached_property
    def _chunk_ends(self) -> list[int]:
        ends: list[int] = np.cumsum([len(chunk) for chunk in self.column.chunks]).tolist()
        return ends

    def edges(self) -> list[int]:
        return [] if self.column.num_chunks < 2 or self._small_chunks else self._chunk_ends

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
        array, rows = _contiguous(self.column.slice(start, stop - start)), stop - start
        if array.null_count == rows or not len(elements := array.values) or pa.types.is_null(elements.type):
            return Block(np.zeros((rows, 0), self.type.dtype), np.zeros(rows, bool))

        # `values` ignores the array's slice, and may be a slice itself.
        bitmap, numbers = elements.buffers()
        values = np.frombuffer(numbers, self.type.dtype, len(elements), elements.offset * self.type.dtype.itemsize)
        valid, width = valid_rows(array), self.type.width
        if width is None:
            offsets = array.offsets.to_numpy().astype(np.int64, copy=False)
        elif elements.null_count:
            offsets = np.arange(array.offset, array.offset + rows + 1) * width
        else:
            return Block(values[array.offset * width : (array.offset + rows) * width].reshape(rows, width), valid)

        starts, widths = offsets[:-1], offsets[1:] - offsets[:-1]
        valid = widths > 0 if valid is None else valid & (widths > 0)
        if elements.null_count:
            clear_rows_with_nulls(valid, frozen(np.frombuffer(bitmap, np.uint8)), starts + elements.offset, widths)
        return _block_of_lists(RaggedBlock(values, starts, widths, valid), valid)


def _block_of_lists(lists: RaggedBlock, valid: Array) -> Block | RaggedBlock:
    """Return a view where the rows are evenly spaced, else a copy if the valid ones share a width."""
    rows, example = len(valid), int(valid.argmax())
    if not valid[example]:
        return Block(np.zeros((rows, 0), lists.values.dtype), valid)
    width = int(lists.widths[example])
    differs = lists.widths != width
    if not differs.any():
        matrix = lists.values[lists.starts[0] : lists.starts[0] + rows * width].reshape(rows, width)
        return Block(matrix, None if valid.all() else valid)
    if (differs & valid).any():
        return lists
    return Block(lists.take(np.where(valid, np.arange(rows), example)), valid)


def _bitmap(missing: Array) -> pa.Buffer | None:
    return pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None


def scores_to_arrow(scores: Array) -> pa.Array:
    """Wrap float scores without copying them. NaN becomes null."""
    arrow_type = pa.from_numpy_dtype(scores.dtype)
    return pa.Array.from_buffers(arrow_type, len(scores), [_bitmap(np.isnan(scores)), pa.py_buffer(scores)])
