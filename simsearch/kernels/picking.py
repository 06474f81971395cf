"""Picking the largest of many float32 numbers without sorting them, and keeping the best of some sort keys.

The numbers come in whole groups of `GROUP`. NaN stands for one that is missing.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit
from simsearch.kernels.emit import INT32, INT64
from simsearch.kernels.jit import Array, helper, instruction, subroutine
from simsearch.kernels.lanes import LANES, full, larger, largest, load
from simsearch.kernels.masks import bit_count, lanes_reaching

GROUP = 64
_FLOATS, _LABELS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)


@helper
def pad(numbers: Array, count: int) -> int:
    """Fill out the last group of the first `count` numbers, and return its end. There must be room for a group more."""
    following = numbers[count:]
    for place in range(GROUP):
        following[place] = np.nan
    return -(-count // GROUP) * GROUP


@helper
def extremes(numbers: Array) -> tuple[float, float]:
    matrix = numbers.reshape(1, len(numbers))
    top = bottom = full(-math.inf)
    for start in range(0, len(numbers), LANES):
        some = load(matrix, 0, start)
        top, bottom = larger(some, top), larger(full(0.0) - some, bottom)
    return -largest(bottom), largest(top)


@helper
def _count_reaching(numbers: Array, bar: Any) -> int:
    count = 0
    for start in range(0, len(numbers), GROUP):
        count += bit_count(lanes_reaching(numbers[start:], bar))
    return count


@subroutine
def bar_for(numbers: Array, least: Any, wanted: int) -> Any:
    """Return a bar that `wanted` numbers reach, or a few more; but never one under `least`."""
    most = wanted + wanted // 4
    if _count_reaching(numbers, least) <= most:
        return least
    bottom, top = extremes(numbers)
    low, high = np.float32(max(bottom, least)), np.float32(top)
    for _ in range(16):
        middle = np.float32(0.5) * (low + high)
        count = _count_reaching(numbers, middle)
        if wanted <= count <= most:
            return middle
        low, high = (middle, high) if count > most else (low, middle)
    return low


@instruction
def append_between(typing: Any, out: Any, count: Any, numbers: Any, labels: Any, low: Any, high: Any) -> Any:
    """Of the first `LANES` numbers, add those from `low` to just under `high` to the `count` in `out`. Count them.

    `out` is (numbers, int32 labels), with room for all. `labels` is an array, or the first of consecutive ones.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def address(array_type: Any, array: Any, place: Any) -> Any:
            return emit.address(context, builder, array_type, array, [place], INT64(LANES))

        values = emit.load(builder, address(numbers, arguments[2], INT64(0)), _FLOATS)
        if isinstance(labels, types.Array):
            own_labels = emit.load(builder, address(labels, arguments[3], INT64(0)), _LABELS)
        else:
            first = emit.splat(builder, builder.trunc(arguments[3], INT32), LANES)
            own_labels = builder.add(first, _LABELS(list(range(LANES))))
        lows, highs = (emit.splat(builder, limit, LANES) for limit in arguments[4:])
        mask = builder.and_(builder.fcmp_ordered(">=", values, lows), builder.fcmp_ordered("<", values, highs))
        bits = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), INT64)
        # With an instruction for it, storing nothing costs less than a branch that is hard to predict.
        is_due = cgutils.true_bit if "avx512f" in cpu.features() else builder.icmp_unsigned("!=", bits, INT64(0))
        with builder.if_then(is_due):
            for vector, kind, target in zip(
                (values, own_labels), out, cgutils.unpack_tuple(builder, arguments[0]), strict=True
            ):
                name = f"llvm.experimental.vector.compress.{emit.vector_suffix(vector.type)}"
                packed = emit.call(builder, name, vector.type, [vector, mask, vector.type(ir.Undefined)])
                emit.store(builder, packed, address(kind, target, arguments[1]))
        return builder.ctpop(bits)

    return types.int64(out, types.int64, numbers, labels, types.float32, types.float32), generate


@subroutine
def copy_between(out: tuple[Array, Array], given: tuple[Array, Array], low: Any, high: Any) -> int:
    """Copy the (numbers, int32 labels) from `low` to just under `high`, and count them. It works in place too."""
    count = 0
    for start in range(0, len(given[0]), LANES):
        count += append_between(out, count, given[0][start:], given[1][start:], low, high)
    return count


@helper
def _sink(heap: Array, size: int, hole: Any, key: int) -> None:
    """Put a key at this place of a heap whose first is its largest, or under it. No branch here depends on a key."""
    levels, last, hole = size, np.uint64(size - 1), np.uint64(hole)
    while levels > 1:
        left = hole + hole + np.uint64(1)
        child, other = min(left, last), min(left + np.uint64(1), last)
        child += np.uint64(heap[other] > heap[child])
        heap[hole] = larger_key = max(heap[child], key) if left <= last else key
        hole += (child - hole) * np.uint64(larger_key > key)
        levels >>= 1
    heap[hole] = key


@helper
def _make_heap(keys: Array) -> None:
    for hole in range(len(keys) // 2 - 1, -1, -1):
        _sink(keys, len(keys), hole, keys[hole])


@helper
def keep_best(keys: Array, size: int, key: int) -> int:
    """Offer a key to some that are the smallest so far, and return their count. Once full, the first is the largest."""
    if size == len(keys):
        _sink(keys, size, 0, min(key, keys[0]))
        return size
    keys[size] = key
    if size + 1 == len(keys):
        _make_heap(keys)
    return size + 1


@helper
def sort_kept(keys: Array, is_full: bool) -> None:
    if not is_full:
        _make_heap(keys)
    for last in range(len(keys) - 1, 0, -1):
        key, keys[last] = keys[last], keys[0]
        _sink(keys, last, 0, key)
