"""The rows that have passed the tile, and the cut-offs that their bounds give at no cost in exact scores.

A query's cut-off is its k-th best lower bound so far. Exact scores wait until the cut-offs are final, when few
candidates still reach them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.masks import bit_count, lanes_reaching, lowest_bit
from simsearch.kernels.quantise import BIAS, ERROR, HIGH_BASE, LARGEST, LOW_BASE, NORM, SLACK
from simsearch.kernels.selection import Compared, ordinal, rescore, score_of
from simsearch.kernels.tile import PANEL_ROWS, TILE_SLOTS
from simsearch.kernels.visits import Rules, admits, ceiling_of

QUERY, ROW = UPPER, LOWER = range(2)  # the columns of the pairs, and of the bounds
_SMALL_K = 48


class Candidates(NamedTuple):
    pairs: Array
    bounds: Array
    # Each query's row starts with its k-th best lower bound. For a small k the better ones follow in ascending order,
    # and then infinity. For a larger k they follow in any order, and are thinned out now and then.
    lowers: Array
    held: Array  # how much of each row of `lowers` is in use
    cutoffs: Array
    bars: Array  # the cut-offs as the tile takes them; NaN once no further row can be a hit
    k: int  # 0 for no limit
    ascending: bool  # whether each query meets its rows in order, so that a later row loses a tie


def room_for(capacity: int, cutoffs: Array, k: int, ascending: bool) -> Candidates:
    # A row is thinned past one and a half times k. By then one tile may have added its bounds; `_thin` pads by another.
    length = k + 1 if k <= _SMALL_K else k + k // 2 + 2 * TILE_SLOTS + 2
    pairs, bounds = np.empty((capacity, 2), np.int32), np.empty((capacity, 2), np.float32)
    lowers, held = np.empty((len(cutoffs), length), np.float32), np.empty(len(cutoffs), np.int64)
    return Candidates(pairs, bounds, lowers, held, cutoffs, np.empty_like(cutoffs), k, ascending)


@helper
def _bar(cutoff: float, bases: Array, query: int) -> float:
    """Return the least that a row must add to the query's base for their sum to round to `cutoff`."""
    below = score_of(ordinal(cutoff) - 1) if cutoff > -math.inf else cutoff
    bar = (np.float64(below) + np.float64(cutoff)) / 2 - bases[query, HIGH_BASE]
    return np.float32(bar if cutoff <= bases[query, LARGEST] else math.nan)  # type: ignore[return-value]


@helper
def clear(candidates: Candidates, bases: Array) -> None:
    k = candidates.k
    for query in range(len(bases)):
        for place in range(k + 1 if k <= _SMALL_K else 1):
            candidates.lowers[query, place] = -math.inf if place < k else math.inf
        candidates.held[query], candidates.bars[query] = 1, _bar(candidates.cutoffs[query], bases, query)


@helper
def _add(lowers: Array, held: int, k: int, lower: float) -> int:
    """Take in a bound, and return the new `held`. NaN changes nothing. No branch depends on the bound."""
    if k > _SMALL_K:
        lowers[held] = lower
        return held + int(lower > lowers[0])
    for place in range(k):
        larger, following = lower if lower > lowers[place] else lowers[place], lowers[place + 1]
        lowers[place] = following if following < larger else larger
    return held


@helper
def _thin(lowers: Array, held: int, k: int) -> int:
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


@helper
def _best_lanes(uppers: Array, mask: int, k: int) -> int:
    """Narrow a mask to its best k lanes, or a few more, by quickselect."""
    undecided = mask
    while undecided and bit_count(mask) > k + 1:
        above = mask & lanes_reaching(uppers, uppers[lowest_bit(undecided)])
        is_enough = bit_count(above) >= k
        mask = above if is_enough else mask
        undecided &= (above if is_enough else ~above) & (undecided - 1)
    return mask


@helper
def take_lanes(
    candidates: Candidates,
    count: int,
    codes: tuple[Array, Array, Array],
    rules: Rules,
    order: Array,
    query: int,
    slot: int,
    uppers: Array,
    left: int,
) -> int:
    """Append the rows of one query's tile that the mask `left` names, and return the new count."""
    (pairs, bounds, all_lowers, all_held, cutoffs, bars, k, ascending), (packed, queries, bases) = candidates, codes
    lowers, held, ceiling, largest = all_lowers[query], all_held[query], ceiling_of(rules, query), bases[query, LARGEST]
    error, norm = queries[query, ERROR], queries[query, NORM]
    low_base, high_base = bases[query, LOW_BASE], bases[query, HIGH_BASE]
    while left:
        # While the cut-off is low, most of a tile passes. Its best rows go first, and rule out the others.
        mask = _best_lanes(uppers, left, k) if 0 < 2 * k < bit_count(left) - 2 else left
        left &= ~mask
        while mask:
            lane = lowest_bit(mask)
            mask &= mask - 1
            row, panel, place = order[slot + lane], (slot + lane) // PANEL_ROWS, lane % PANEL_ROWS
            doubt = error * packed[panel, NORM, place] + (norm + error) * packed[panel, ERROR, place]
            doubt += SLACK * abs(packed[panel, BIAS, place])
            # Rounding keeps order, so these bound the score as reported. Where they meet, they are that score.
            upper = np.float32(min(high_base + uppers[lane], largest))
            lower: Any = np.float32(max(0.0 - largest, low_base + uppers[lane] - 2 * doubt))
            if lower > ceiling or not admits(rules, query, row):
                continue
            pairs[count, QUERY], pairs[count, ROW] = query, row
            bounds[count, UPPER], bounds[count, LOWER] = upper, lower
            count += 1
            if upper <= ceiling:
                held = _add(lowers, held, k, lower)
        if held > k + k // 2 + 1:
            held = _thin(lowers, held, k)
        if k and lowers[0] >= cutoffs[query]:
            cutoffs[query] = lowers[0]
            if left:
                left &= lanes_reaching(uppers, _bar(lowers[0], bases, query))
    if k:
        bars[query] = _bar(score_of(max(ordinal(lowers[0]) + ascending, ordinal(cutoffs[query]))), bases, query)
    all_held[query] = held
    return count


@helper
def _raise_cutoffs(candidates: Candidates, query: Array, score: Array) -> None:
    """Raise the cut-off of each query that has k of these hits to the worst of them. The scan is over."""
    counts, worst = candidates.held, candidates.bars
    for number in range(len(counts)):
        counts[number], worst[number] = 0, math.inf
    for place in range(len(query)):
        counts[query[place]] += 1
        worst[query[place]] = min(worst[query[place]], score[place])
    for number in range(len(counts)):
        if counts[number] >= candidates.k:
            candidates.cutoffs[number] = worst[number]


@kernel
def score_candidates(
    query: Array, row: Array, score: Array, candidates: Candidates, count: int, vectors: Compared, rules: Rules
) -> tuple[int, int]:
    """Fill in the hits among the first `count` candidates. Return how many there are, and how many were scored.

    Bounds are far wider than the true errors. So those with the k best lower bounds go first, and rule out most others.
    """
    pairs, bounds, lowers, held, cutoffs, _bars, k, _ascending = candidates
    for number in range(len(cutoffs)):
        if held[number] > k + 1:
            _thin(lowers[number], held[number], k)
            cutoffs[number] = max(cutoffs[number], lowers[number, 0])
    kept = scored = 0
    for is_first in True, False:
        stop, waiting = kept, 0
        for place in range(count):
            number, its_row, upper = pairs[place, QUERY], pairs[place, ROW], bounds[place, UPPER]
            may_be_hit = upper >= cutoffs[number]
            goes_now = (bounds[place, LOWER] >= lowers[number, 0]) | (not is_first)
            query[stop], row[stop], score[stop] = number, its_row, upper
            pairs[waiting, QUERY], pairs[waiting, ROW], bounds[waiting, UPPER] = number, its_row, upper
            stop, waiting = stop + (may_be_hit & goes_now), waiting + (may_be_hit & (not goes_now))
        count = waiting
        scored += stop - kept
        kept += rescore(query[kept:stop], row[kept:stop], score[kept:stop], vectors, cutoffs, rules)
        if k and is_first:
            _raise_cutoffs(candidates, query[:kept], score)
    return kept, scored
