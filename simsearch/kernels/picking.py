"""Picking the largest of many float32 numbers without sorting them, and keeping the best of some sort keys.

The numbers come in whole groups of `GROUP`. NaN stands for one that is missing, or already taken.
"""

import math
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array, helper
from simsearch.kernels.lanes import LANES, full, larger, largest, load
from simsearch.kernels.masks import bit_count, lanes_reaching, lowest_bit

GROUP = 64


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


@helper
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


@helper
def take_reaching(places: Array, numbers: Array, bar: Any) -> int:
    """Note the places of the numbers that reach the bar, and count them. They become NaN."""
    count = 0
    for start in range(0, len(numbers), GROUP):
        mask = lanes_reaching(numbers[start:], bar)
        while mask:
            places[count] = start + lowest_bit(mask)
            numbers[places[count]] = np.nan
            mask, count = mask & (mask - 1), count + 1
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
