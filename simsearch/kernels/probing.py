"""Searches inverted lists by need.

A query ranks the lists, and scans the best panels of the nearest few for a first cut-off. Its rule then names the other
lists and panels that it needs. Those are scanned list by list, for all the queries of a block together, so that a list
is read from memory once. A query that needs very many takes them over several rounds, since its cut-off may yet rise.
"""

from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.list_scan import (
    PLANNED,
    TOGETHER,
    VISIT,
    ZERO,
    Block,
    Coded,
    choose_panels,
    find_nearness,
    new_block,
    prepare,
    scan,
    set_visit,
)
from simsearch.kernels.lookup import PANEL_SLOTS, score_panel
from simsearch.kernels.picking import GROUP, bar_for, copy_between, extremes, pad, sort_heap
from simsearch.kernels.selection import MOST_ROWS, score_of
from simsearch.kernels.shortlist import Scoring, Shortlists, set_cutoff, settle
from simsearch.kernels.summaries import first_row_panel
from simsearch.kernels.visits import Rules

# The columns of a rule, which says how far to probe; see `search.reach`.
FROM_CUTOFF, LEAST_LISTS, BELOW_NEAREST, BELOW_CUTOFF, PANEL_BELOW_NEAREST, PANEL_BELOW_CUTOFF = range(6)
USUAL_NEAREST, USUAL_CUTOFF, WIDENING, DEEP_PANEL_GAP = range(6, 10)
_PANEL_WIDENING = 2.0  # the gap to a summary grows by this many times the shortfall
_FIRST_LISTS, _FIRST_SHARE = 2, 8  # the first round takes so many lists, and an eighth of the least
_FIRST_PANELS = 9  # and of those so many panels, and half of k
_GROWTH = 6  # a later round may multiply the lists by about this much
_SAMPLED = 4  # one list in this many is enough to tell how far that reaches
_USUAL_VISITS = 128  # per query: the room for one round
_LOWEST, _HIGHEST = np.float32(-np.inf), np.float32(np.inf)


class _Plan(NamedTuple):
    rules: Array
    margin: Any
    every_list: Array  # their numbers
    visits: Array  # of a round, query by query
    ordered: Array  # the same, list by list
    starts: Array
    firsts: Array  # one group's first visits
    coming: Array  # the panels that those will scan


def scratch_sizes(count: int, k: int, coded: Coded) -> tuple[int, int, int]:
    """Return the bytes of a block's tables, shortlists and visits, which `probe` takes as one array."""
    room = min(256 + 12 * k, 8192) // GROUP * GROUP + 2 * GROUP
    visits = min(count + TOGETHER, PLANNED) * coded.weights.shape[1] + _USUAL_VISITS * count
    return count * 8 * coded.flips.shape[1] + CACHE_LINE, 8 * count * room, 2 * visits * VISIT.itemsize


@helper
def _shortfall(query: Any, rule: Array) -> Any:
    """Return how far a query's nearest list or cut-off lies under what is usual."""
    return max(0.0, rule[USUAL_NEAREST] - query.nearest, rule[USUAL_CUTOFF] - query.least)


@helper
def _needed_nearness(query: Any, rule: Array) -> Any:
    needed = min(query.nearest - rule[BELOW_NEAREST], query.least - rule[BELOW_CUTOFF])
    return np.float32(min(query.sure, needed - rule[WIDENING] * _shortfall(query, rule)))


@helper
def _needed_summary(query: Any, rule: Array) -> Any:
    gap = min(rule[PANEL_BELOW_CUTOFF] + _PANEL_WIDENING * _shortfall(query, rule), rule[DEEP_PANEL_GAP])
    return min(query.nearest - rule[PANEL_BELOW_NEAREST], query.least - gap)


@helper
def _add_visits(visits: Array, block: Block, taken: Any, number: int, turn: int, bar: Any, margin: Any) -> int:
    """Add visits to the near lists that reach the bar, and that the query has not probed. Count them."""
    query = block.queries[number]
    near = block.nearness[turn % PLANNED][: query.near], block.near_lists[turn % PLANNED]
    count = copy_between(taken, near, bar, query.reached)
    for entry in range(count):
        set_visit(visits[entry], block, number, turn, taken[1][entry], margin)
    query.reached, query.probed = min(bar, query.reached), query.probed + count
    return count


@helper
def _rank_lists(block: Block, plan: _Plan, query: Any, turn: int, k: int) -> Any:
    """Keep the lists that this round may reach. Return the nearness of those to visit first, for a cut-off."""
    nearness, lists = block.nearness[turn % PLANNED], len(plan.every_list)
    least_lists = int(plan.rules[query.rule, LEAST_LISTS])
    most = _GROWTH * max(query.probed, least_lists) if k else lists
    sample = nearness[: -(-lists // (_SAMPLED * GROUP)) * GROUP]
    query.farthest = bar_for(sample, _LOWEST, -(-most * len(sample) // lists))
    everything = nearness[:lists], plan.every_list
    count = copy_between((nearness, block.near_lists[turn % PLANNED]), everything, query.farthest, _HIGHEST)
    query.near = pad(nearness, count)
    if query.probed:
        return _HIGHEST
    near = nearness[: query.near]
    query.nearest, query.sure = extremes(near)[1], bar_for(near, query.farthest, least_lists)
    return bar_for(near, query.sure, _FIRST_LISTS + least_lists // _FIRST_SHARE) if k else _HIGHEST


@helper
def _pick_first_panels(coming: Array, block: Block, coded: Coded, visits: Array, k: int) -> int:
    """Set the bar for one query's first visits. Note the panels that reach it, as far as they fit, and count them."""
    query, chosen = block.queries[visits[0].query], (block.chosen_scores, block.chosen.panels)
    query.panel_bar = _LOWEST
    every = chosen[0][: pad(chosen[0], choose_panels(block, coded, visits)[1])], chosen[1]
    query.panel_bar = bar_for(every[0], _LOWEST, _FIRST_PANELS + k // 2)
    count = min(copy_between(chosen, every, query.panel_bar, _HIGHEST), len(coming))
    for entry in range(count):
        coming[entry] = chosen[1][entry]
    return count


@helper
def _plan_round(
    block: Block, coded: Coded, scoring: Scoring, held: Shortlists, active: Array, plan: _Plan
) -> tuple[int, int]:
    """Plan for as many `active` queries as there is room for. Return how many those are, and how many visits.

    Queries go in groups. A group's first panels arrive from memory while the next group scores the centroids.
    """
    done = ranked = planned = first_count = coming = ZERO
    while True:
        has_room = planned + (ranked - done + TOGETHER) * len(plan.every_list) <= len(plan.visits)
        end, firsts = min(ranked + TOGETHER * has_room, len(active)), plan.firsts[:first_count]
        if end == done:
            return done, planned
        find_nearness(block, coded, active, ranked, end, plan.coming[:coming])
        for turn in range(done, ranked):
            number, query = active[turn], block.queries[active[turn]]
            if len(firsts) and firsts[0].query == number:
                scan(block, coded, scoring, firsts[: query.probed], held)
                settle(scoring, query, number, held, held.uppers.shape[1] // 2)
                for visit in firsts[: query.probed]:  # their other panels are still to come
                    visit.scanned = query.panel_bar
                    plan.visits[planned], planned = visit, planned + 1
                firsts = firsts[query.probed :]
            rule = plan.rules[query.rule]
            query.panel_bar = _needed_summary(query, rule)
            bar = max(query.farthest, _needed_nearness(query, rule))
            planned += _add_visits(plan.visits[planned:], block, scoring.taken, number, turn, bar, plan.margin)

        done, ranked, first_count, coming = ranked, end, ZERO, ZERO
        for turn in range(done, ranked):
            number, firsts = active[turn], plan.firsts[first_count:]
            bar = _rank_lists(block, plan, block.queries[number], turn, scoring.k)
            count = _add_visits(firsts, block, scoring.taken, number, turn, bar, plan.margin)
            if count:
                coming += _pick_first_panels(plan.coming[coming:], block, coded, firsts[:count], scoring.k)
                first_count += count


@helper
def _sort_by_list(ordered: Array, visits: Array, starts: Array) -> None:
    for number in range(len(starts)):
        starts[number] = 0
    for visit in visits:
        starts[visit.list + 1] += 1
    for number in range(1, len(starts)):
        starts[number] += starts[number - 1]
    for visit in visits:
        ordered[starts[visit.list]] = visit
        starts[visit.list] += 1


@helper
def _search(block: Block, coded: Coded, scoring: Scoring, held: Shortlists, active: Array, plan: _Plan) -> None:
    """Search for the `active` queries, whose tables and cut-offs are ready."""
    while len(active):
        done, planned = _plan_round(block, coded, scoring, held, active, plan)
        _sort_by_list(plan.ordered, plan.visits[:planned], plan.starts)
        scan(block, coded, scoring, plan.ordered[:planned], held)
        left = 0
        for place, number in enumerate(active):
            query, is_unfinished = block.queries[number], True
            if place < done:
                settle(scoring, query, number, held, ZERO)
                has_lists_left = query.probed < len(coded.first_panels) - 1
                is_unfinished = has_lists_left and _needed_nearness(query, plan.rules[query.rule]) < query.reached
            active[left] = number
            left += is_unfinished
        active = active[:left]


@helper
def _start(active: Array, block: Block, coded: Coded, given: tuple[Array, Array, Array], reach: Array) -> int:
    """Make each defined query ready, note it in `active`, and count them."""
    (matrix, defined, cutoffs), count = given, 0
    for number in range(len(matrix)):
        query = block.queries[number]
        query.hits, query.probed, query.rule, query.reached = 0, 0, 0, np.inf
        if defined[number]:
            prepare(block, coded, matrix, number)
            set_cutoff(query, cutoffs[number])
            while query.rule + 1 < len(reach) and reach[query.rule + 1, FROM_CUTOFF] <= query.least:
                query.rule += 1
            active[count], count = number, count + 1
    return count


@helper
def _finish(hit_score: Array, block: Block, scoring: Scoring) -> int:
    """Turn the keys into rows and scores, and count them."""
    keys, k, count = scoring.keys, scoring.k, int(scoring.total[0])
    for number in range(len(block.queries) if k else 0):
        heap = keys[number * k : number * k + block.queries[number].hits]
        sort_heap(heap, len(heap))
        for key in heap:
            keys[count], scoring.owners[count], count = key, number, count + 1
    for place in range(min(count, len(keys))):
        hit_score[place], keys[place] = score_of(~(keys[place] >> 32)), keys[place] & (MOST_ROWS - 1)
    return count


@allocating_kernel
def fill_nearness(
    nearness: Array, lengths: Array, summaries: Array, queries: Array, lists: Array, panels: Array, coded: Coded
) -> None:
    """Give each query's nearness to each list as a search finds it, and its length.

    `lists` and `panels` name some panels for each query. `summaries` gets the scores of their summaries.
    """
    table_bytes = np.empty(len(queries) * 8 * coded.flips.shape[1] + CACHE_LINE, np.uint8)
    block, numbers = new_block(len(queries), table_bytes, coded), np.arange(len(queries))
    for number in range(len(queries)):
        query, turn = block.queries[number], number % PLANNED
        prepare(block, coded, queries, number)
        find_nearness(block, coded, numbers, number, number + 1, block.chosen.panels[:0])
        lengths[number] = query.length
        for place in range(nearness.shape[1]):
            nearness[number, place] = block.nearness[turn, place]
        for place, chosen in enumerate(lists[number]):
            slot = panels[number, place] - first_row_panel(coded.first_panels, chosen)
            panel = coded.first_panels[chosen] + slot // PANEL_SLOTS
            factors = query.along_mean, block.alongs[turn, chosen], query.step, query.zero
            score_panel(block.values[0], block.tables, coded.panels, (number, panel, panel), factors)
            summaries[number, place] = block.values[0, slot % PANEL_SLOTS]


@allocating_kernel
def probe(
    hit_query: Array,
    hit_row: Array,
    hit_score: Array,
    given: tuple[Array, Array, Array],
    k: int,
    rules: Rules,
    scratch: Array,
    sizes: tuple[int, int, int],
    coded: Coded,
    live: Array,
    stored: tuple[Array, Array, bool],
    reach: Array,
    margin: float,
) -> int:
    """Fill in the hits of a block of (queries, defined, cutoffs), and count them.

    Under a `k`, there must be room for k a query, and they come sorted. With a `k` of 0 they do not, and a count past
    the room means that the search was given up. `stored` is (matrix, checksums, cosine). A row is scored if its
    estimate is within `margin` standard errors of the cut-off.
    """
    count, lists = len(given[0]), coded.weights.shape[1]
    block, visits = new_block(count, scratch, coded), scratch[sizes[0] + sizes[1] :].view(VISIT).reshape(2, -1)
    halves = scratch[sizes[0] : sizes[0] + sizes[1]].view(np.float32).reshape(2, count, -1)
    held = Shortlists(halves[0], halves[1].view(np.int32), np.zeros(count, np.int64))
    plan = _Plan(
        reach,
        np.float32(margin),
        np.arange(lists, dtype=np.int32),
        visits[0],
        visits[1],
        np.empty(lists + 1, np.uint32),
        np.empty(min(count, TOGETHER) * lists, VISIT),
        np.empty(len(coded.planes), np.int32),
    )
    room = max(held.uppers.shape[1], lists + GROUP)
    taken, found = (np.empty(room, np.float32), np.empty(room, np.int32)), (hit_row, hit_query, np.zeros(1, np.int64))
    matrix, checksums, cosine = stored
    scoring = Scoring(given[0], matrix, checksums, cosine, coded.slot_rows, rules, live, k, *found, taken)
    active = np.empty(count, np.int64)
    _search(block, coded, scoring, held, active[: _start(active, block, coded, given, reach)], plan)
    return _finish(hit_score, block, scoring)
