"""Each query's k-th best lower bound so far: a cut-off that costs no exact score.

A query's row starts with that bound. For a small k the better ones follow in ascending order, and then infinity. For a
larger k they follow in any order, and are thinned out now and then; `held` is how much of the row is in use.
"""

import math

from simsearch.kernels.jit import Array, helper
from simsearch.kernels.masks import bit_count, lanes_reaching
from simsearch.kernels.selection import ordinal, score_of
from simsearch.kernels.tile import TILE_SLOTS

SMALL_K = 48


@helper
def most_held(k: int) -> int:
    """Return how much of a row may be in use before it is thinned."""
    return k + k // 2 + 1


@helper
def row_length(k: int) -> int:
    """Past `most_held`, one tile may add its bounds, and `thin` then pads by another."""
    return k + 1 if k <= SMALL_K else most_held(k) + 2 * TILE_SLOTS + 1


@helper
def clear(lowers: Array, k: int) -> None:
    for place in range(k + 1 if k <= SMALL_K else 1):
        lowers[place] = -math.inf if place < k else math.inf


@helper
def add(lowers: Array, held: int, k: int, lower: float) -> int:
    """Take in a bound, and return the new `held`. NaN changes nothing. No branch depends on the bound."""
    if k > SMALL_K:
        lowers[held] = lower
        return held + int(lower > lowers[0])
    for place in range(k):
        larger, following = lower if lower > lowers[place] else lowers[place], lowers[place + 1]
        lowers[place] = following if following < larger else larger
    return held


@helper
def thin(lowers: Array, held: int, k: int) -> int:
    """Raise the first bound to about the k-th best, by bisection. Keep only better ones, and return the new `held`."""
    for place in range(held, held + TILE_SLOTS):
        lowers[place] = -math.inf
    low, high, count = ordinal(lowers[0]), ordinal(math.inf), held
    while count > k + k // 64 and high - low > 1:
        middle, reaching = (low + high) >> 1, 0
        for start in range(0, held, TILE_SLOTS):
            reaching += bit_count(lanes_reaching(lowers[start:], score_of(middle)))
        low, high, count = (middle, high, reaching) if reaching >= k else (low, middle, count)
    lowers[0], kept = score_of(low), 1
    for place in range(1, held):
        lowers[kept] = lowers[place]
        kept += lowers[place] > lowers[0]
    return kept
