"""Exact scores for candidates, and the choice of each query's best."""

import math
from typing import Any

import numpy as np
from numba.core import types

from simsearch.kernels import lanes
from simsearch.kernels.checksums import require_intact
from simsearch.kernels.jit import Array, helper, instruction, kernel
from simsearch.kernels.rowwise import products
from simsearch.kernels.visits import Rules, ceiling_of

MOST_ROWS = 1 << 32  # a row number shares a 64-bit sort key with its score
SHORT_RUN = 48  # longer runs of keys sort faster in NumPy
_LOOK_AHEAD, _CACHED_NUMBERS = 8, 1 << 17  # the rows of a smaller corpus need no fetching
Compared = tuple[Array, Array, Array, bool]  # the queries, the rows, their checksums, and whether to score by cosine


def _fetcher(level: int) -> Any:
    def fetch(typing: Any, array: Any, element: Any) -> Any:
        """Ask for the cache line of a C-contiguous array's n-th element. It reads nothing, so may lie past the end."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data = context.make_array(array)(context, builder, arguments[0]).data
            lanes.prefetch(builder, builder.gep(data, [arguments[1]]), level=level)

        return types.void(array, types.int64), generate

    return instruction(fetch)


fetch_now, fetch_soon = _fetcher(1), _fetcher(2)  # into the first level of the cache, or the second


@helper
def fetch_row(matrix: Array, row: int) -> None:
    """Ask for a whole row. So many requests for the second level of the cache would often be dropped."""
    start, width = np.int64(row) * matrix.shape[1], matrix.shape[1]
    for element in range(0, width, lanes.CACHE_LINE // matrix.itemsize):
        fetch_now(matrix, start + element)
    fetch_now(matrix, start + width - 1)  # a row need not start on a cache line


@helper
def exact_score(vectors: Compared, query: int, row: int) -> Any:
    """Return a hit's score. The sums of float32 rows cannot leave float64's range."""
    queries, matrix, checksums, cosine = vectors
    require_intact(matrix, checksums, row)
    xy, xx, yy = products(queries, query, matrix, row, 1.0, 1.0)
    return np.float32(xy / math.sqrt(xx * yy) if cosine else xy) + np.float32(0.0)  # -0.0 must tie with 0.0


@helper
def _monotone(bits: int) -> int:
    """Map a float32's bits to an integer that rises with the float, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@helper
def ordinal(score: float) -> int:
    """Return a float32's place among all float32 numbers."""
    return _monotone(np.int64(np.float32(score).view(np.int32)))  # type: ignore[arg-type]


@helper
def score_of(place: int) -> float:
    return np.int32(_monotone(place)).view(np.float32)  # type: ignore[return-value]


@helper
def sort_key(score: float, row: int) -> int:
    """Return a key that sorts by best score, then by row."""
    return (~ordinal(score) << 32) | row


@kernel
def rescore(query: Array, row: Array, score: Array, vectors: Compared, cutoffs: Array, rules: Rules) -> int:
    """Replace upper bounds with exact scores. Move those from cut-off to ceiling to the front, and count them."""
    (queries, matrix), count = vectors[:2], 0
    for place in range(len(row)):
        query[count], row[count] = query[place], row[place]
        count += score[place] >= cutoffs[query[place]]

    kept, fetched = 0, count if matrix.size > _CACHED_NUMBERS else 0
    for place in range(-_LOOK_AHEAD, count):
        coming = place + _LOOK_AHEAD
        if coming < fetched:
            fetch_row(matrix, row[coming])
            fetch_row(queries, query[coming])
        if place < 0:
            continue
        i, j = query[place], row[place]
        exact = exact_score(vectors, i, j)
        query[kept], row[kept], score[kept] = i, j, exact
        kept += (exact >= cutoffs[i]) & (exact <= ceiling_of(rules, i))
    return kept


@kernel
def group_keys(keys: Array, ends: Array, query: Array, row: Array, score: Array, k: int) -> int:
    """Gather each query's sort keys into a run, and sort the best k of each short run. Return the number of long runs.

    `ends` starts as zeros, one longer than the queries; query q's run is then `keys[ends[q]:ends[q + 1]]`.
    """
    for place in range(len(query)):
        ends[query[place] + 1] += 1
    total = 0
    for number in range(1, len(ends)):
        ends[number], total = total, total + ends[number]
    for place in range(len(query)):
        keys[ends[query[place] + 1]] = sort_key(score[place], row[place])
        ends[query[place] + 1] += 1

    long_runs = 0
    for number in range(len(ends) - 1):
        run = keys[ends[number] : ends[number + 1]]
        if len(run) > SHORT_RUN:
            long_runs += 1
            continue
        for place in range(1, len(run)):
            key, hole = run[place], min(place, k)
            while hole > 0 and run[hole - 1] > key:
                run[hole] = run[hole - 1]
                hole -= 1
            run[hole] = key
    return long_runs


@kernel
def take_best(query: Array, row: Array, score: Array, keys: Array, ends: Array, k: int) -> int:
    """Unpack the first k keys of each sorted run, and count them."""
    count = 0
    for number in range(len(ends) - 1):
        for place in range(ends[number], min(ends[number + 1], ends[number] + k)):
            key = keys[place]
            query[count], row[count], score[count] = number, key & (MOST_ROWS - 1), score_of(~(key >> 32))
            count += 1
    return count


@kernel
def rank_hits(ranks: Array, query: Array) -> None:
    for place in range(len(query)):
        ranks[place] = ranks[place - 1] + 1 if place and query[place] == query[place - 1] else 1
