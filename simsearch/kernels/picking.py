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
def _sink(heap: Array, size: int, key: int) -> None:
    """Put a key in place of the heap's first."""
    hole = 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= key:
            break
        heap[hole], hole = heap[child], child
    heap[hole] = key


@helper
def keep_best(heap: Array, size: int, key: int) -> int:
    """Offer a key to a heap of the smallest, whose first is its largest. Return the new size."""
    if size == len(heap):
        if key < heap[0]:
            _sink(heap, size, key)
        return size
    hole = size
    while hole and heap[(hole - 1) >> 1] < key:
        heap[hole], hole = heap[(hole - 1) >> 1], (hole - 1) >> 1
    heap[hole] = key
    return size + 1


@helper
def sort_heap(heap: Array, size: int) -> None:
    for last in range(size - 1, 0, -1):
        key, heap[last] = heap[last], heap[0]
        _sink(heap, last, key)
