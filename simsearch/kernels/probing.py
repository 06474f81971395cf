"""Searches inverted lists by need, for a block of queries.

The visits that `planning` names are made list by list, for all the queries together, so that a list is read from memory
once.
"""

import numpy as np

from simsearch.kernels.jit import ZERO, Array, allocating_kernel, helper
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.list_scan import (
    PLANNED,
    TOGETHER,
    VISIT,
    Block,
    Coded,
    address_of,
    find_nearness,
    new_block,
    prepare,
    scan,
)
from simsearch.kernels.lookup import PANEL_SLOTS, PLANES, score_panel
from simsearch.kernels.picking import GROUP, sort_kept
from simsearch.kernels.planning import FROM_CUTOFF, Plan, has_lists_left, plan_round
from simsearch.kernels.selection import MOST_ROWS, score_of
from simsearch.kernels.shortlist import MOST_QUEUED, Scoring, Shortlists, set_cutoff, settle
from simsearch.kernels.summaries import first_row_panel
from simsearch.kernels.visits import Rules

_USUAL_VISITS = 128  # per query: the room for one round


@helper
def _table_bytes(count: int, coded: Coded) -> int:
    size: int = count * 8 * coded.flips.shape[1] + CACHE_LINE
    return size


def scratch_sizes(count: int, k: int, coded: Coded) -> tuple[int, int, int]:
    """Return the bytes of a block's tables, shortlists and visits, which `probe` takes as one array."""
    room = min(256 + 12 * k, 8192) // GROUP * GROUP + 2 * GROUP
    visits = min(count + TOGETHER, PLANNED) * coded.weights.shape[1] + _USUAL_VISITS * count
    return _table_bytes(count, coded), 8 * count * room, 2 * visits * VISIT.itemsize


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
def _search(block: Block, coded: Coded, scoring: Scoring, held: Shortlists, active: Array, plan: Plan) -> None:
    """Search for the `active` queries, whose tables and cut-offs are ready."""
    while len(active):
        done, planned = plan_round(block, coded, scoring, held, active, plan)
        _sort_by_list(plan.ordered, plan.visits[:planned], plan.starts)
        scan(block, coded, scoring, plan.ordered[:planned], held)
        settle(scoring, block.queries, active[:done], held, ZERO)
        left = 0
        for place, number in enumerate(active):
            active[left] = number
            left += place >= done or has_lists_left(block.queries[number], coded, plan)
        active = active[:left]


@helper
def _start(active: Array, block: Block, coded: Coded, given: tuple[Array, Array, Array], reach: Array) -> int:
    """Make each defined query ready, note it in `active`, and count them."""
    (matrix, defined, cutoffs), count = given, 0
    for number in range(len(matrix)):
        query = block.queries[number]
        query.hits, query.probed, query.rule, query.reached, query.taken = 0, 0, 0, np.inf, np.inf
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
        sort_kept(heap, len(heap) == k)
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
    table_bytes = np.empty(_table_bytes(len(queries), coded), np.uint8)
    block, numbers = new_block(len(queries), table_bytes, coded), np.arange(len(queries))
    nothing_coming = np.full(PLANES, address_of(coded.planes, 0))
    for number in range(len(queries)):
        query, turn = block.queries[number], number % PLANNED
        prepare(block, coded, queries, number)
        find_nearness(block, coded, numbers, number, number + 1, nothing_coming)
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
    plan = Plan(
        reach,
        np.float32(margin),
        np.arange(lists, dtype=np.int32),
        visits[0],
        visits[1],
        np.empty(lists + 1, np.uint32),
        np.full(TOGETHER // 2 * len(coded.planes) + PLANES, address_of(coded.planes, 0)),
    )
    room = max(held.uppers.shape[1] + MOST_QUEUED, lists + GROUP)
    taken, found = (np.empty(room, np.float32), np.empty(room, np.int32)), (hit_row, hit_query, np.zeros(1, np.int64))
    queue = taken, np.empty(room, np.int32), np.zeros(1, np.int64)
    scoring = Scoring((given[0], *stored), coded.slot_rows, rules, live, k, *found, *queue)
    active = np.empty(count, np.int64)
    _search(block, coded, scoring, held, active[: _start(active, block, coded, given, reach)], plan)
    return _finish(hit_score, block, scoring)
