"""Results, handed to Arrow without copying."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.kernels.jit import Array

_POOLED_BYTES = 64 << 10


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an empty array. A large one comes from Arrow's pool, which reuses pages that NumPy would fault in anew."""
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < _POOLED_BYTES else np.ndarray(shape, dtype, pa.allocate_buffer(size))


def _bitmap(missing: Array) -> pa.Buffer | None:
    return pa.py_buffer(np.packbits(~missing, bitorder="little")) if np.count_nonzero(missing) else None


def _numbers(values: Array, bitmap: pa.Buffer | None = None) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [bitmap, pa.py_buffer(values)])


def scores_to_arrow(scores: Array) -> pa.Array:
    """NaN becomes null."""
    has_nan = math.isnan(scores.max(initial=0.0))  # quicker than making a mask
    return _numbers(scores, _bitmap(np.isnan(scores)) if has_nan else None)


def matrix_to_arrow(matrix: Array, *, undefined_together: bool) -> pa.Array:
    """A row that is all NaN becomes null, and so does any other NaN, unless the caller knows that there is none."""
    missing: Any
    if undefined_together and matrix.size:
        elements, missing = _numbers(matrix), np.isnan(matrix[:, 0])
    else:
        elements = scores_to_arrow(matrix.reshape(-1))
        missing = np.isnan(matrix).all(axis=1) if elements.null_count else np.full(len(matrix), not matrix.size)
    arrow_type = pa.list_(elements.type, matrix.shape[1])
    return pa.Array.from_buffers(arrow_type, len(matrix), [_bitmap(missing)], children=[elements])


def lists_to_arrow(values: Array, offsets: Array) -> pa.Array:
    """An empty row becomes null."""
    elements, buffers = _numbers(values), [_bitmap(offsets[1:] == offsets[:-1]), pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(elements.type), len(offsets) - 1, buffers, children=[elements])
