"""The int8 screen: walks visits with the tile, and gives exact scores to the few rows that pass it."""

import numpy as np

from simsearch.kernels.candidates import Candidates, move_round, raise_cutoffs, settle_cutoffs, take_lanes
from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.kth_best_bounds import clear, row_length
from simsearch.kernels.masks import lowest_bit
from simsearch.kernels.quantise import FINE_LEVELS, TERMS, code_queries
from simsearch.kernels.selection import rescore
from simsearch.kernels.tile import (
    NARROW_QUERIES,
    PANEL_ROWS,
    TILE_SLOTS,
    WIDE_QUERIES,
    fine_tile,
    narrow_tile,
    panels_from,
    wide_tile,
)
from simsearch.kernels.visits import FIRST_MEMBER, FIRST_SLOT, MOST_MEMBERS, STOP_MEMBER, STOP_SLOT, Rules

_BUDGET_WORDS = 50_000_000  # tile calls times words, between looks at Ctrl-C: about a fifth of a second
_MOST_CANDIDATES = 1 << 20


def capacity(query_count: int, k: int) -> int:
    """Return how many hits `screen` should have room for: the usual number of candidates, and one more tile's."""
    return min(2048 + query_count * (256 + 12 * k), _MOST_CANDIDATES) + min(query_count, MOST_MEMBERS) * TILE_SLOTS


@helper
def _collect(
    candidates: Candidates,
    resume: tuple[int, int],
    walk: tuple[Array, Array, Array],
    rules: Rules,
    coded: tuple[Array, Array, float],
    is_fine: bool,
    uppers: Array,
    masks: Array,
) -> tuple[int, tuple[int, int]]:
    """Collect the rows whose upper bound reaches their query's cut-off. Return the count, and where to go on from."""
    (pairs, _, _, _, cutoffs, _), (visits, members, order), (packed, queries, _slack) = candidates, walk, coded
    count, words = 0, packed.shape[1]
    budget = _BUDGET_WORDS // words
    for number in range(resume[0], len(visits)):
        first_member, stop_member = visits[number, FIRST_MEMBER], visits[number, STOP_MEMBER]
        first_slot, stop_slot = visits[number, FIRST_SLOT], visits[number, STOP_SLOT]
        calls = (stop_member - first_member + WIDE_QUERIES - 1) // WIDE_QUERIES
        start = max(first_slot - first_slot % PANEL_ROWS, resume[1] if number == resume[0] else 0)
        for slot in range(start, stop_slot, TILE_SLOTS):
            if budget <= 0 or count + (stop_member - first_member) * TILE_SLOTS > len(pairs):
                return count, (number, slot)
            budget -= calls
            inside = -1 << max(first_slot - slot, 0)
            if stop_slot - slot < TILE_SLOTS:
                inside &= (1 << (stop_slot - slot)) - 1

            # Between them, the calls prefetch the next tile.
            next_slot, next_stop = slot + TILE_SLOTS, stop_slot
            if next_slot >= stop_slot and number + 1 < len(visits):
                next_slot = visits[number + 1, FIRST_SLOT] // PANEL_ROWS * PANEL_ROWS
                next_stop = visits[number + 1, STOP_SLOT]
            ahead = (next_slot - slot) * words
            stride = (panels_from(next_slot, next_stop) * PANEL_ROWS + calls - 1) // calls

            member, panel, panels = first_member, slot // PANEL_ROWS, panels_from(slot, stop_slot)
            while member < stop_member:
                tile = packed, panel, panels, queries, members, member, stop_member, cutoffs, uppers, masks
                if is_fine:
                    passing, taken = fine_tile(*tile, inside, ahead, stride), WIDE_QUERIES
                elif stop_member - member > 2 * NARROW_QUERIES:
                    passing, taken = wide_tile(*tile, inside, ahead, stride), WIDE_QUERIES
                else:
                    passing, taken = narrow_tile(*tile, inside, ahead, stride), NARROW_QUERIES
                passing &= (1 << min(taken, stop_member - member)) - 1
                while passing:
                    offset = lowest_bit(passing)
                    passing &= passing - 1
                    query, mask = members[member + offset], masks[offset]
                    count = take_lanes(candidates, count, coded, rules, order, query, slot, uppers[offset], mask)
                member += taken
                ahead += stride * (words - TERMS)
    return count, (len(visits), 0)


@allocating_kernel
def screen(
    query: Array,
    row: Array,
    score: Array,
    resume: tuple[int, int],
    walk: tuple[Array, Array, Array],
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
    """Fill in hits with exact scores, unsorted. Return the count, and where to go on from.

    `walk` is (visits, members, order). A `k` of 0 is no limit.
    """
    coded = np.empty((len(queries), packed.shape[1]), np.float32)
    centre_slack = code_queries(coded, queries, centre, levels)
    lowers, held = np.empty((len(queries), row_length(k)), np.float32), np.empty(len(queries), np.int64)
    for number in range(len(queries)):
        clear(lowers[number], k)
        held[number] = 1
    pairs, bounds = np.empty((len(row) - 1, 2), np.int32), np.empty((len(row) - 1, 2), np.float32)
    candidates = pairs, bounds, lowers, held, cutoffs, k
    uppers, masks = np.empty((WIDE_QUERIES, TILE_SLOTS), np.float32), np.empty(WIDE_QUERIES, np.int64)
    count, resume = _collect(
        candidates, resume, walk, rules, (packed, coded, centre_slack), levels == FINE_LEVELS, uppers, masks
    )
    settle_cutoffs(candidates)

    # Bounds are far wider than the true errors, so the first round's exact scores rule out most of the second.
    kept = 0
    for round_number in range(2):
        stop = kept + move_round(query[kept:], row[kept:], score[kept:], candidates, count, round_number == 0)
        kept += rescore(query[kept:stop], row[kept:stop], score[kept:stop], queries, matrix, cosine, cutoffs, rules)
        if k and round_number == 0:
            raise_cutoffs(cutoffs, k, query[:kept], score, np.empty((len(queries), 2), np.float32))
    return kept, resume
