"""The rows that have passed the tile, until they get exact scores.

Candidates are (pairs, bounds, lowers, held, cutoffs, k); `kth_best_bounds` describes the third and fourth. Exact scores
wait until the cut-offs are final, when few candidates still reach them.
"""

import math
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array, helper
from simsearch.kernels.kth_best_bounds import add, most_held, thin
from simsearch.kernels.masks import bit_count, lanes_reaching, lowest_bit
from simsearch.kernels.quantise import ERROR, NORM
from simsearch.kernels.tile import PANEL_ROWS
from simsearch.kernels.visits import Rules, admits, ceiling_of

Candidates = tuple[Array, Array, Array, Array, Array, int]
QUERY, ROW = UPPER, LOWER = range(2)  # the columns of the pairs, and of the bounds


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
    coded: tuple[Array, Array, float],
    rules: Rules,
    order: Array,
    query: int,
    slot: int,
    uppers: Array,
    left: int,
) -> int:
    """Append the rows of one query's tile that the mask `left` names, and return the new count."""
    (pairs, bounds, all_lowers, all_held, cutoffs, k), (packed, queries, centre_slack) = candidates, coded
    u, lowers, held, ceiling = queries[query], all_lowers[query], all_held[query], ceiling_of(rules, query)
    while left:
        # While the cut-off is low, most of a tile passes. Its best rows go first, and rule out the others.
        mask = _best_lanes(uppers, left, k) if 0 < 2 * k < bit_count(left) - 2 else left
        left &= ~mask
        while mask:
            lane = lowest_bit(mask)
            mask &= mask - 1
            panel, place = (slot + lane) // PANEL_ROWS, lane % PANEL_ROWS
            doubt = u[ERROR] * packed[panel, NORM, place] + (u[NORM] + u[ERROR]) * packed[panel, ERROR, place]
            upper, row = uppers[lane], order[slot + lane]
            lower: Any = np.float32(upper - 2 * (doubt + centre_slack))
            if lower > ceiling or not admits(rules, query, row):
                continue
            pairs[count, QUERY], pairs[count, ROW] = query, row
            bounds[count, UPPER], bounds[count, LOWER] = upper, lower
            count += 1
            if upper <= ceiling:
                held = add(lowers, held, k, lower)
        if held > most_held(k):
            held = thin(lowers, held, k)
        if k:
            cutoffs[query] = max(cutoffs[query], lowers[0])
        left &= lanes_reaching(uppers, cutoffs[query])
    all_held[query] = held
    return count


@helper
def settle_cutoffs(candidates: Candidates) -> None:
    _pairs, _bounds, lowers, held, cutoffs, k = candidates
    for query in range(len(cutoffs)):
        if held[query] > k + 1:
            thin(lowers[query], held[query], k)
            cutoffs[query] = max(cutoffs[query], lowers[query, 0])


@helper
def move_round(query: Array, row: Array, upper: Array, candidates: Candidates, count: int, first: bool) -> int:
    """Copy out, and count, the candidates with the k best lower bounds, or else the others that can still be hits."""
    pairs, bounds, lowers, _held, cutoffs, _k = candidates
    moved = 0
    for place in range(count):
        number = pairs[place, QUERY]
        query[moved], row[moved], upper[moved] = number, pairs[place, ROW], bounds[place, UPPER]
        moved += ((bounds[place, LOWER] >= lowers[number, 0]) == first) & (bounds[place, UPPER] >= cutoffs[number])
    return moved


@helper
def raise_cutoffs(cutoffs: Array, k: int, query: Array, score: Array, tallies: Array) -> None:
    """Raise the cut-off of each query that has k of these hits to the worst of them."""
    counts, worst = tallies[:, 0], tallies[:, 1]
    for number in range(len(cutoffs)):
        counts[number], worst[number] = 0, math.inf
    for place in range(len(query)):
        counts[query[place]] += 1
        worst[query[place]] = min(worst[query[place]], score[place])
    for number in range(len(cutoffs)):
        if counts[number] >= k:
            cutoffs[number] = worst[number]
