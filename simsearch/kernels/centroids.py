"""Means of groups of rows that lie anywhere in memory.

A row is given as an Arrow binary view: four int32, which are its length in bytes, its first four bytes, the number of
its buffer and its offset there. A row of at most 12 bytes is held in the view itself, after the length.
"""

import math
from typing import Any

from numba.core import types

from simsearch.kernels import emit
from simsearch.kernels.jit import Array, helper, instruction, kernel
from simsearch.kernels.lanes import AHEAD_BYTES, CACHE_LINE, LANES, add_product, full, load, prefetch, store
from simsearch.kernels.rowwise import peak

_MOST_INLINE = 12
_SHRINK = 2.0**-64  # no sum of numbers scaled by this overflows


@instruction
def _row_at(typing: Any, address: Any, width: Any, like: Any) -> Any:
    """Return the memory at an address as a matrix of one row, of the same type as `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit.one_row(
            context, builder, like, builder.inttoptr(arguments[0], emit.BYTE.as_pointer()), arguments[1]
        )

    return like(types.int64, types.int64, like), generate


@instruction
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        prefetch(builder, builder.inttoptr(arguments[0], emit.BYTE.as_pointer()))

    return types.void(types.int64), generate


@kernel
def make_views(views: Array, view_bytes: Array, data: Array, starts: Array, lengths: Array, buffer: int) -> None:
    """Fill `views`, which are also given as bytes, for stretches of `data`."""
    for row in range(len(views)):
        start, length = starts[row], lengths[row]
        _prefetch(data.ctypes.data + starts[min(row + 32, len(views) - 1)])
        views[row, 0], views[row, 1], views[row, 2], views[row, 3] = length, 0, 0, 0
        for byte in range(length if length <= _MOST_INLINE else 4):
            view_bytes[row, 4 + byte] = data[start + byte]
        if length > _MOST_INLINE:
            views[row, 2], views[row, 3] = buffer, start


@helper
def _address(views: Array, buffers: Array, row: int) -> Any:
    if views[row, 0] > _MOST_INLINE:
        return buffers[views[row, 2]] + views[row, 3]
    return int(views.ctypes.data) + 16 * row + 4


@helper
def _add_rows(sums: Array, views: Array, buffers: Array, first: int, stop: int, like: Array, careful: bool) -> int:
    """Sum the rows that are not empty, and count them. If careful, shrink them, and leave out those not finite."""
    count, width, scale = 0, sums.shape[1], full(_SHRINK if careful else 1.0)
    rows_ahead = 1 + AHEAD_BYTES // max(width * like.itemsize, 256)
    sums[0, :] = 0.0
    for row in range(first, stop):
        x = _row_at(_address(views, buffers, row), width, like)
        if views[row, 0] and not (careful and math.isnan(peak(x, 0))):
            count += 1
            later = _address(views, buffers, min(row + rows_ahead, len(views) - 1))
            _prefetch(later + width * like.itemsize - 1)  # a row that starts inside a cache line reaches into one more
            for start in range(0, width, LANES):
                for byte in range(0, LANES * like.itemsize, CACHE_LINE):
                    _prefetch(later + start * like.itemsize + byte)
                store(sums, 0, start, add_product(load(x, 0, start), scale, load(sums, 0, start)))
    return count


@kernel
def means(out: Array, counts: Array, groups: Array, views: Array, buffers: Array, like: Array, scratch: Array) -> None:
    """Write each group's mean into the one row of `out`, and count the defined rows that went into it.

    A group is its first view, the view after its last, its width, and its place in `out`. Its views are empty or of
    that width. `buffers` holds addresses, `like` has the rows' type, and `scratch` is float64 room for any row.
    """
    for group in range(len(groups)):
        first, stop, width, place = groups[group, 0], groups[group, 1], groups[group, 2], groups[group, 3]
        sums = _row_at(scratch.ctypes.data, width, scratch)
        for careful in (False, True):
            counts[group] = _add_rows(sums, views, buffers, first, stop, like, careful)
            if not math.isnan(peak(sums, 0)):
                break
        mean = _row_at(out.ctypes.data + place * out.itemsize, width, out)
        for start in range(0, width, LANES):
            store(mean, 0, start, load(sums, 0, start) / full(counts[group] * (_SHRINK if careful else 1.0)))
