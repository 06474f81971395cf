"""Plans a round of a search of inverted lists: which lists each query visits, and which of their panels it scans.

A query ranks the lists, and scans the best panels of the nearest few for a first cut-off. Its rule then names the other
lists and panels that it needs. A query that needs very many takes them over several rounds, since its cut-off may rise.
"""

from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import ZERO, Array, helper
from simsearch.kernels.list_scan import (
    PLANNED,
    TOGETHER,
    Block,
    Coded,
    address_of,
    choose_panels,
    find_nearness,
    scan,
    set_visit,
)
from simsearch.kernels.lookup import PLANES
from simsearch.kernels.picking import GROUP, bar_for, copy_between, extremes, pad
from simsearch.kernels.shortlist import Scoring, Shortlists, queue_rows, score_queued, settle
from simsearch.kernels.summaries import first_row_panel

# The columns of a rule, which says how far to probe; see `search.reach`.
FROM_CUTOFF, LEAST_LISTS, BELOW_NEAREST, BELOW_CUTOFF, PANEL_BELOW_MIDDLE, PANEL_BELOW_CUTOFF = range(6)
USUAL_NEAREST, USUAL_CUTOFF, FEW_NEW = range(6, 9)
WIDENING, MIDDLE_WIDENING = 0.7, 0.4  # the gaps grow by these shares of a query's shortfall
_FIRST_LISTS, _FIRST_SHARE = 3, 16  # the first round takes so many lists, and a sixteenth of the least
_FIRST_PANELS = 7  # and of those so many panels, and half of k
_GROWTH = 6  # a later round may multiply the lists by about this much
_SAMPLED = 4  # one list in this many is enough to tell how far that reaches
_LOWEST, _HIGHEST = np.float32(-np.inf), np.float32(np.inf)


class Plan(NamedTuple):
    rules: Array
    margin: Any
    every_list: Array  # their numbers
    visits: Array  # of a round, query by query
    ordered: Array  # the same, list by list
    starts: Array
    coming: Array  # for `find_nearness`: the addresses of what is soon to be read


@helper
def _shortfall(query: Any, rule: Array) -> Any:
    return max(0.0, rule[USUAL_NEAREST] - query.nearest, rule[USUAL_CUTOFF] - query.least)


@helper
def _needed_nearness(query: Any, rule: Array, shortfall: Any) -> Any:
    needed = min(query.nearest - rule[BELOW_NEAREST], query.least - rule[BELOW_CUTOFF])
    return np.float32(min(query.sure, needed - WIDENING * shortfall))


@helper
def _needed_summary(query: Any, rules: Array, shortfall: Any) -> Any:
    # The last rule has the highest cut-off that was measured. Past that, a hit's summary may not rise with its score.
    rule, middle = rules[query.rule], (query.nearest + min(query.least, rules[-1, FROM_CUTOFF])) / 2
    by_middle = middle - rule[PANEL_BELOW_MIDDLE] - MIDDLE_WIDENING * shortfall
    return min(by_middle, query.least - rule[PANEL_BELOW_CUTOFF] - WIDENING * shortfall)


@helper
def has_lists_left(query: Any, coded: Coded, plan: Plan) -> bool:
    rule = plan.rules[query.rule]
    is_fruitful = query.new_hits + 0.5 > rule[FEW_NEW] * query.hits  # with the half, a small k never stops early
    is_needed: bool = _needed_nearness(query, rule, _shortfall(query, rule) if is_fruitful else 0.0) < query.reached
    return is_needed and query.probed < len(coded.first_panels) - 1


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
def _rank_lists(block: Block, plan: Plan, query: Any, turn: int, k: int) -> Any:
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
    return bar_for(near, query.sure, _FIRST_LISTS + least_lists // _FIRST_SHARE)


@helper
def _expect(plan: Plan, count: int, address: int) -> int:
    """Note an address to fetch, if there is room, and return their count."""
    plan.coming[count] = address
    return min(count + 1, len(plan.coming) - PLANES)


@helper
def _expect_summaries(plan: Plan, coming: int, coded: Coded, visits: Array) -> int:
    for visit in visits:
        for panel in range(coded.first_panels[visit.list], first_row_panel(coded.first_panels, visit.list)):
            coming = _expect(plan, coming, address_of(coded.panels, panel))
    return coming


@helper
def _expect_rows(plan: Plan, coded: Coded, scoring: Scoring) -> int:
    """Start the addresses anew with the queued rows, each of which is at most two panels long."""
    matrix, coming = scoring.vectors[1], ZERO
    beyond = matrix.strides[0] - coded.panels.shape[1]
    for row in scoring.taken[1][: scoring.queued[0]]:
        coming = _expect(plan, coming, address_of(matrix, row))
        if beyond > 0:
            coming = _expect(plan, coming, address_of(matrix, row) + beyond)
    return int(coming)


@helper
def _pick_first_panels(plan: Plan, coming: int, block: Block, coded: Coded, visits: Array, k: int) -> int:
    """Set the bar for some queries' first visits, and expect the panels that reach it."""
    chosen = block.chosen_scores, block.chosen.panels
    while len(visits):
        query = block.queries[visits[0].query]
        query.panel_bar = _LOWEST
        every = chosen[0][: pad(chosen[0], choose_panels(block, coded, visits[: query.probed])[1])], chosen[1]
        if query.least == _LOWEST:  # under a threshold it takes them all, or an odd row might not find its own copy
            query.panel_bar = bar_for(every[0], _LOWEST, _FIRST_PANELS + k // 2)
        for panel in chosen[1][: copy_between(chosen, every, query.panel_bar, _HIGHEST)]:
            coming = _expect(plan, coming, address_of(coded.panels, panel))
        visits = visits[query.probed :]
    return coming


@helper
def plan_round(
    block: Block, coded: Coded, scoring: Scoring, held: Shortlists, active: Array, plan: Plan
) -> tuple[int, int]:
    """Plan for as many `active` queries as there is room for. Return how many those are, and how many visits.

    Queries go in groups through four stages: rank the lists, pick the first panels, scan those, and score their best
    rows. What a group reads at its next stage arrives from memory while a new group scores the centroids.
    """
    ranked = picked = scanned = done = ZERO  # the queries that are past each stage
    to_pick = to_scan = plan.visits[:0]
    planned, coming, most_left = ZERO, ZERO, held.uppers.shape[1] // 2
    while True:
        has_room = planned + (ranked - done + TOGETHER) * len(plan.every_list) <= len(plan.visits)
        end = min(ranked + TOGETHER * has_room, len(active))
        if end == done:
            return done, planned
        if end > ranked:
            find_nearness(block, coded, active, ranked, end, plan.coming[: coming + PLANES])

        if scanned > done:
            score_queued(scoring, block.queries)
            settle(scoring, block.queries, active[done:scanned], held, most_left)
        for turn in range(done, scanned):
            query = block.queries[active[turn]]
            rule = plan.rules[query.rule]
            query.panel_bar, query.new_hits = _needed_summary(query, plan.rules, _shortfall(query, rule)), 0
            bar = max(query.farthest, _needed_nearness(query, rule, _shortfall(query, rule)))
            planned += _add_visits(plan.visits[planned:], block, scoring.taken, active[turn], turn, bar, plan.margin)

        first = planned
        for turn in range(ranked, end):
            bar = _rank_lists(block, plan, block.queries[active[turn]], turn, scoring.k)
            planned += _add_visits(plan.visits[planned:], block, scoring.taken, active[turn], turn, bar, plan.margin)

        if len(to_scan):  # this comes after all other use of `scoring.taken`, where the queue stays until the next step
            scan(block, coded, scoring, to_scan, held)
            queue_rows(scoring, block.queries, active[scanned:picked], held, most_left, ZERO)
        for visit in to_scan:  # their other panels are still to come
            visit.scanned = block.queries[visit.query].panel_bar

        coming = _pick_first_panels(plan, _expect_rows(plan, coded, scoring), block, coded, to_pick, scoring.k)
        to_pick, to_scan = plan.visits[first:planned], to_pick
        coming = _expect_summaries(plan, coming, coded, to_pick)
        ranked, picked, scanned, done = end, ranked, picked, scanned
