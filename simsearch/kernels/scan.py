"""The int8 screen: walks visits with the tile, and gives exact scores to the few rows that pass it."""

import math
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.quantise import ERROR, NORM, TERMS, code_queries
from simsearch.kernels.selection import rescore, sort_key
from simsearch.kernels.tile import (
    NARROW_QUERIES,
    PANEL_ROWS,
    TILE_ROWS,
    WIDE_QUERIES,
    lowest_bit,
    narrow_tile,
    wide_tile,
)
from simsearch.kernels.visits import (
    FIRST_MEMBER,
    FIRST_SLOT,
    MOST_MEMBERS,
    STOP_MEMBER,
    STOP_SLOT,
    Rules,
    admits,
    ceiling_of,
)

QUERY, ROW = UPPER, LOWER = range(2)  # the columns of the candidates' pairs, and of their bounds
_BUDGET_WORDS = 50_000_000  # tile calls times words, between looks at Ctrl-C: about a fifth of a second
_MOST_CANDIDATES = 1 << 20


@helper
def _clear_heaps(heaps: Array, k: int) -> None:
    """Make min-heaps of k values, padded with infinity to a full tree."""
    for heap in range(len(heaps)):
        for place in range(heaps.shape[1]):
            heaps[heap, place] = -math.inf if place < k else math.inf


@helper
def _replace_least(heaps: Array, heap: int, value: float) -> None:
    """Put `value` in place of a heap's top. Going down the whole tree is quicker than guessing wrong where to stop."""
    place, size = 0, 1
    while size < heaps.shape[1]:
        left, right = heaps[heap, 2 * place + 1], heaps[heap, 2 * place + 2]
        least = right if right < left else left
        heaps[heap, place], value = least if least < value else value, least if least > value else value
        place, size = 2 * place + 1 + (right < left), 2 * size + 1
    heaps[heap, place] = value


@helper
def _panels(slot: int, stop_slot: int) -> int:
    return max(1, (min(stop_slot - slot, TILE_ROWS) + PANEL_ROWS - 1) // PANEL_ROWS)


@helper
def _collect(
    found: tuple[Array, Array],
    resume: tuple[int, int],
    walk: tuple[Array, Array, Array],
    rules: Rules,
    packed: Array,
    queries: Array,
    cutoffs: Array,
    lowers: Array,
    centre_slack: float,
    uppers: Array,
    masks: Array,
) -> tuple[int, tuple[int, int]]:
    """Collect the rows whose upper bound reaches their query's cut-off. Return the count, and where to go on from.

    `lowers` holds each query's k best lower bounds so far. The least of them is a cut-off that costs no exact score,
    so exact scores can wait until the cut-offs are final, when few candidates still reach them.
    """
    (pairs, bounds), (visits, members, order) = found, walk
    count, words = 0, packed.shape[1]
    budget = _BUDGET_WORDS // words
    for number in range(resume[0], len(visits)):
        first_member, stop_member = visits[number, FIRST_MEMBER], visits[number, STOP_MEMBER]
        first_slot, stop_slot = visits[number, FIRST_SLOT], visits[number, STOP_SLOT]
        calls = (stop_member - first_member + WIDE_QUERIES - 1) // WIDE_QUERIES
        start = max(first_slot - first_slot % PANEL_ROWS, resume[1] if number == resume[0] else 0)
        for slot in range(start, stop_slot, TILE_ROWS):
            if budget <= 0 or count + (stop_member - first_member) * TILE_ROWS > len(pairs):
                return count, (number, slot)
            budget -= calls
            inside = -1 << max(first_slot - slot, 0)
            if stop_slot - slot < TILE_ROWS:
                inside &= (1 << (stop_slot - slot)) - 1

            next_slot, next_stop = slot + TILE_ROWS, stop_slot
            if next_slot >= stop_slot and number + 1 < len(visits):
                next_slot = visits[number + 1, FIRST_SLOT] // PANEL_ROWS * PANEL_ROWS
                next_stop = visits[number + 1, STOP_SLOT]
            # Between them, the calls prefetch the next tile.
            ahead = (next_slot - slot) * words
            stride = (_panels(next_slot, next_stop) * PANEL_ROWS + calls - 1) // calls

            member, panel, panels = first_member, slot // PANEL_ROWS, _panels(slot, stop_slot)
            while member < stop_member:
                tile = packed, panel, panels, queries, members, member, stop_member, cutoffs, uppers, masks
                if stop_member - member > 2 * NARROW_QUERIES:
                    passing, taken = wide_tile(*tile, inside, ahead, stride), WIDE_QUERIES
                else:
                    passing, taken = narrow_tile(*tile, inside, ahead, stride), NARROW_QUERIES
                passing &= (1 << min(taken, stop_member - member)) - 1
                while passing:
                    offset = lowest_bit(passing)
                    passing &= passing - 1
                    mask, query = masks[offset], members[member + offset]
                    u, cutoff, ceiling = queries[query], cutoffs[query], ceiling_of(rules, query)
                    while mask:
                        lane = lowest_bit(mask)
                        mask &= mask - 1
                        upper, row, v = (
                            uppers[offset, lane],
                            order[slot + lane],
                            packed[panel + (lane >> 4), :, lane & 15],
                        )
                        doubt = u[ERROR] * v[NORM] + (u[NORM] + u[ERROR]) * v[ERROR] + centre_slack
                        lower: Any = np.float32(upper - 2 * doubt)
                        if lower > ceiling or not admits(rules, query, row):
                            continue
                        pairs[count, QUERY], pairs[count, ROW] = query, row
                        bounds[count, UPPER], bounds[count, LOWER] = upper, lower
                        count += 1
                        if lower > lowers[query, 0] and upper <= ceiling:
                            _replace_least(lowers, query, lower)
                            cutoffs[query] = max(cutoff, lowers[query, 0])
                member += taken
                ahead += stride * (words - TERMS)
    return count, (len(visits), 0)


@helper
def _move_round(hits: tuple[Array, ...], count: int, pairs: Array, bounds: Array, lowers: Array, first: bool) -> int:
    """Append to `hits` the candidates with the k best lower bounds, or else the others, and return the new count."""
    query, row, upper = hits
    for place in range(len(pairs)):
        query[count], row[count], upper[count] = pairs[place, QUERY], pairs[place, ROW], bounds[place, UPPER]
        count += (bounds[place, LOWER] >= lowers[pairs[place, QUERY], 0]) == first
    return count


@helper
def _raise_cutoffs(cutoffs: Array, k: int, query: Array, score: Array, counts: Array, least: Array) -> None:
    """Raise the cut-off of each query that has k of these hits to the worst of them."""
    for number in range(len(cutoffs)):
        counts[number], least[number] = 0, math.inf
    for place in range(len(query)):
        counts[query[place]] += 1
        least[query[place]] = min(least[query[place]], score[place])
    for number in range(len(cutoffs)):
        if counts[number] >= k:
            cutoffs[number] = least[number]


def capacity(query_count: int, k: int) -> int:
    """Return how many hits `screen` should have room for: the usual number of candidates, and one more tile's."""
    return min(2048 + query_count * (256 + 12 * k), _MOST_CANDIDATES) + min(query_count, MOST_MEMBERS) * TILE_ROWS


@allocating_kernel
def screen(
    query: Array,
    row: Array,
    score: Array,
    resume: tuple[int, int],
    visits: Array,
    members: Array,
    order: Array,
    rules: Rules,
    packed: Array,
    centre: Array,
    levels: float,
    queries: Array,
    matrix: Array,
    cosine: bool,
    cutoffs: Array,
    k: int,
) -> tuple[int, tuple[int, int]]:
    """Fill in hits with exact scores, unsorted. Return the count, and where to go on from. A `k` of 0 is no limit."""
    query_count, heap_size = len(queries), 1
    while heap_size < k:
        heap_size = 2 * heap_size + 1
    coded, lowers = np.empty((query_count, packed.shape[1]), np.float32), np.empty((query_count, heap_size), np.float32)
    centre_slack = code_queries(coded, queries, centre, levels)
    _clear_heaps(lowers, k)
    pairs, bounds = np.empty((len(row) - 1, 2), np.int32), np.empty((len(row) - 1, 2), np.float32)
    uppers, masks = np.empty((WIDE_QUERIES, TILE_ROWS), np.float32), np.empty(WIDE_QUERIES, np.int64)
    count, resume = _collect(
        (pairs, bounds),
        resume,
        (visits, members, order),
        rules,
        packed,
        coded,
        cutoffs,
        lowers,
        centre_slack,
        uppers,
        masks,
    )

    # Bounds are far wider than the true errors, so the first round's exact scores rule out most of the second.
    kept = 0
    for round_number in range(2):
        stop = _move_round((query, row, score), kept, pairs[:count], bounds, lowers, round_number == 0)
        kept += rescore(query[kept:stop], row[kept:stop], score[kept:stop], queries, matrix, cosine, cutoffs, rules)
        if k and round_number == 0:
            counts, least = np.empty(query_count, np.int64), np.empty(query_count, np.float32)
            _raise_cutoffs(cutoffs, k, query[:kept], score, counts, least)
    return kept, resume


@allocating_kernel
def rank_slots(keys: Array, packed: Array, centre: Array, levels: float, queries: Array) -> None:
    """Give each query a sort key for every slot, from the upper bounds alone."""
    coded, cutoffs = np.empty((len(keys), packed.shape[1]), np.float32), np.empty(len(keys), np.float32)
    code_queries(coded, queries, centre, levels)
    members = np.empty(len(keys), np.int64)
    for member in range(len(keys)):
        members[member], cutoffs[member] = member, 0.0
    uppers, masks = np.empty((WIDE_QUERIES, TILE_ROWS), np.float32), np.empty(WIDE_QUERIES, np.int64)
    _fill_keys(keys, packed, coded, members, cutoffs, uppers, masks)


@helper
def _fill_keys(
    keys: Array, packed: Array, queries: Array, members: Array, cutoffs: Array, uppers: Array, masks: Array
) -> None:
    for slot in range(0, keys.shape[1], TILE_ROWS):
        member, panel, panels = 0, slot // PANEL_ROWS, _panels(slot, keys.shape[1])
        while member < len(keys):
            tile = packed, panel, panels, queries, members, member, len(keys), cutoffs, uppers, masks
            taken = WIDE_QUERIES if len(keys) - member > NARROW_QUERIES else NARROW_QUERIES
            wide_tile(*tile, 0, 0, 0) if taken == WIDE_QUERIES else narrow_tile(*tile, 0, 0, 0)
            for offset in range(min(taken, len(keys) - member)):
                out = keys[member + offset, slot : slot + TILE_ROWS]
                for lane in range(len(out)):
                    out[lane] = sort_key(uppers[offset, lane], slot + lane)
            member += taken
