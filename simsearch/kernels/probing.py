"""Searches inverted lists by need.

A query ranks the lists, and scans the nearest few for a first cut-off. Its rule then names the other lists that it
needs. Those are scanned list by list, for all the queries of a block together, so that a list is read from memory once.
A query that needs very many takes them over several rounds, since its cut-off may yet rise.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper, subroutine
from simsearch.kernels.lookup import FRACTION_BITS, PANEL_SLOTS, scan_panels
from simsearch.kernels.picking import GROUP, bar_for, copy_between, extremes, pad, sort_heap
from simsearch.kernels.rowwise import products
from simsearch.kernels.selection import MOST_ROWS, score_of
from simsearch.kernels.shortlist import QUERY, Scoring, Shortlists, set_cutoff, settle
from simsearch.kernels.signs import ERROR, Basis, fill_tables, rotate
from simsearch.kernels.visits import Rules

# The columns of a rule, which says how far to probe; see `search.reach`.
FROM_CUTOFF, LEAST_LISTS, BELOW_NEAREST, BELOW_CUTOFF, USUAL_NEAREST, USUAL_CUTOFF, WIDENING = range(7)
PLANES = 3  # the bits of a centroid's numbers, for ranking the lists
_TOGETHER = 4  # queries that share the unpacking of a panel
_FIRST_SHARE, _GROWTH = 8, 6  # the first round takes an eighth of the least lists; a later one may multiply them
_ZERO: Any = np.int64(0)  # for a literal 0, Numba would compile the callee again
_VISIT = np.dtype([("list", np.int32), ("query", np.int32), ("along", np.float32)])


class Coded(NamedTuple):
    """The lists; see `search.sign_codes`."""

    mean: Array
    flips: Array
    planes: Array  # panels; a centroid's rotated direction is the sum of its slot in each plane
    weights: Array  # two rows: its part along the mean and along that direction, times its list's longest row
    panels: Array
    bounds: Array  # each list's first panel, then the end
    slot_rows: Array


class _Block(NamedTuple):
    queries: Array  # of `QUERY`
    tables: Array
    work: Array
    brief: Shortlists  # a few long ones, for the centroids' planes and then for the first round
    nearness: Array  # of one query to each list
    alongs: Array  # that query along each centroid's direction
    every_list: Array  # their numbers
    near_lists: Array  # the numbers of that query's nearer lists, once `nearness` is cut down to those


@helper
def _prepare(block: _Block, coded: Coded, matrix: Array, number: int) -> None:
    query = block.queries[number]
    query.length, query.along_mean = rotate(block.work, matrix, number, Basis(coded.mean, coded.flips))
    query.squares = products(block.work, 0, block.work, 0, 1.0, 1.0)[0]
    query.step, query.zero = fill_tables(block.tables[number], block.work)


@helper
def _plane_member(block: _Block, numbers: Array, place: int) -> tuple[Any, ...]:
    query, nothing = block.queries[numbers[place]], np.float32(0)
    block.brief.counts[place] = 0
    return numbers[place], place, nothing, nothing, query.step, query.zero


@helper
def _scan_planes(block: _Block, coded: Coded, numbers: Array) -> None:
    """Scan the centroids for up to `_TOGETHER` queries."""
    (values, slots, counts), span = block.brief, (0, len(coded.planes), 6 << FRACTION_BITS, 1 << FRACTION_BITS)
    if len(numbers) == _TOGETHER:
        first, second = _plane_member(block, numbers, 0), _plane_member(block, numbers, 1)
        members = first, second, _plane_member(block, numbers, 2), _plane_member(block, numbers, 3)
        scan_panels(values, slots, counts, coded.planes, span, block.tables, members)
        return
    for place in range(len(numbers)):
        scan_panels(values, slots, counts, coded.planes, span, block.tables, (_plane_member(block, numbers, place),))


@helper
def _find_nearness(block: _Block, coded: Coded, place: int, along_mean: Any) -> None:
    alongs, nearness, count = block.alongs, block.nearness, len(block.alongs)
    planes, (of_mean, of_direction) = block.brief.uppers[place], (coded.weights[0], coded.weights[1])
    first, second, third = planes[:count], planes[count:], planes[2 * count :]
    for number in range(count):
        alongs[number] = first[number] + second[number] + third[number]
    for number in range(count):
        nearness[number] = of_mean[number] * along_mean + of_direction[number] * alongs[number]


@helper
def _member(block: _Block, visit: Any, shift: int, margin: Any) -> tuple[Any, ...]:
    number, query = np.int64(visit.query), block.queries[visit.query]
    rest = max(query.squares - visit.along * visit.along, np.float32(0))
    # Rounding the tables blurs a row's own sum, and through the centroid's sum it blurs the query's part along that.
    error = math.sqrt(
        np.float32(ERROR**2) * rest + np.float32(block.tables.shape[1] * 8 / 12) * query.step * query.step
    )
    return number, number - shift, query.along_mean, visit.along, query.step, query.zero + margin * error, query.least


@subroutine
def _scan(
    block: _Block, coded: Coded, scoring: Scoring, visits: Array, held: Shortlists, shift: int, margin: Any
) -> None:
    """Make these visits, which are in order of list. A query's shortlist is the one at its number less `shift`."""
    (uppers, slots, counts), room, bounds = held, held.uppers.shape[1] - GROUP, coded.bounds
    first = following = ahead = stride = 0
    while first < len(visits):
        panel, end = bounds[visits[first].list], bounds[visits[first].list + 1]
        if first == following:
            while following < len(visits) and visits[following].list == visits[first].list:
                following += 1
            # Between them, the passes over this list prefetch the next.
            coming, passes = visits[min(following, len(visits) - 1)].list, divmod(following - first, _TOGETHER)
            ahead, size = bounds[coming] << FRACTION_BITS, (bounds[coming + 1] - bounds[coming]) << FRACTION_BITS
            stride = size // max(1, (passes[0] + passes[1]) * (end - panel))
        own = visits[first : first + (_TOGETHER if following - first >= _TOGETHER else 1)]
        first += len(own)
        while panel < end:
            stop = end
            for visit in own:
                number: Any = np.int64(visit.query)
                if counts[number - shift] + PANEL_SLOTS > room:
                    settle(scoring, block.queries[number], number, held, number - shift, _ZERO)
                stop = min(stop, panel + (room - counts[number - shift]) // PANEL_SLOTS)
            span, lead = (panel, stop, ahead, stride), _member(block, own[0], shift, margin)
            if len(own) == 1:
                scan_panels(uppers, slots, counts, coded.panels, span, block.tables, (lead,))
            else:
                second, third = _member(block, own[1], shift, margin), _member(block, own[2], shift, margin)
                members = lead, second, third, _member(block, own[3], shift, margin)
                scan_panels(uppers, slots, counts, coded.panels, span, block.tables, members)
            panel, ahead = stop, ahead + (stop - panel) * stride


@helper
def _needed_nearness(query: Any, reach: Array) -> Any:
    rule = reach[query.rule]
    unusual = max(0.0, rule[USUAL_NEAREST] - query.nearest, rule[USUAL_CUTOFF] - query.least)
    needed = min(query.nearest - rule[BELOW_NEAREST], query.least - rule[BELOW_CUTOFF]) - rule[WIDENING] * unusual
    return np.float32(min(query.sure, needed))


@helper
def _add_visits(visits: Array, block: _Block, scoring: Scoring, near: Array, number: int, bar: Any) -> int:
    """Add visits to the near lists that reach the bar, and that the query has not probed. Count them."""
    query = block.queries[number]
    count = copy_between(scoring.taken, (near, block.near_lists), bar, query.reached)
    for place in range(count):
        visit, chosen = visits[place], scoring.taken[1][place]
        visit.list, visit.query, visit.along = chosen, number, block.alongs[chosen]
    query.reached, query.probed = min(bar, query.reached), query.probed + count
    return count


@helper
def _plan(
    visits: Array, block: _Block, coded: Coded, scoring: Scoring, held: Shortlists, who: tuple[int, int], reach: Any
) -> int:
    """Add a query's visits for the next round, and count them. `who` is its number, and its place in `block.brief`."""
    (number, place), (rules, margin), lowest = who, reach, np.float32(-np.inf)
    query, lists = block.queries[number], len(block.every_list)
    least_lists = int(rules[query.rule, LEAST_LISTS])
    _find_nearness(block, coded, place, query.along_mean)
    everything = block.nearness[:lists], block.every_list
    farthest = bar_for(everything[0], lowest, _GROWTH * max(query.probed, least_lists) if scoring.k else lists)
    count = copy_between((block.nearness, block.near_lists), everything, farthest, np.float32(np.inf))
    near = block.nearness[: pad(block.nearness, count)]

    if not query.probed:
        query.nearest, query.sure = extremes(near)[1], bar_for(near, farthest, least_lists)
    if not query.probed and scoring.k:
        brief, bar = block.brief, bar_for(near, query.sure, 1 + least_lists // _FIRST_SHARE)
        brief.counts[place], count = 0, _add_visits(visits, block, scoring, near, number, bar)
        _scan(block, coded, scoring, visits[:count], brief, number - place, margin)
        settle(scoring, query, number, brief, place, held.uppers.shape[1] // 2)
        held.counts[number] = brief.counts[place]
        for entry in range(held.counts[number]):
            held.uppers[number, entry], held.slots[number, entry] = (
                brief.uppers[place, entry],
                brief.slots[place, entry],
            )
    return _add_visits(visits, block, scoring, near, number, max(farthest, _needed_nearness(query, rules)))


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
def _search(
    block: _Block,
    coded: Coded,
    scoring: Scoring,
    held: Shortlists,
    active: Array,
    planning: tuple[Array, Array, Array],
    reach: tuple[Array, Any],
) -> None:
    """Search for the `active` queries, whose tables and cut-offs are ready. `reach` is (rules, margin)."""
    visits, ordered, starts = planning
    while len(active):
        done = planned = 0
        while done < len(active) and planned + _TOGETHER * len(block.every_list) <= len(visits):
            numbers = active[done : done + _TOGETHER]
            done += len(numbers)
            _scan_planes(block, coded, numbers)
            for place, number in enumerate(numbers):
                planned += _plan(visits[planned:], block, coded, scoring, held, (number, place), reach)

        if done > 1:
            _sort_by_list(ordered, visits[:planned], starts)
        _scan(block, coded, scoring, (ordered if done > 1 else visits)[:planned], held, _ZERO, reach[1])
        left = 0
        for place, number in enumerate(active):
            query, is_unfinished = block.queries[number], True
            if place < done:
                settle(scoring, query, number, held, number, _ZERO)
                has_lists_left = query.probed < len(coded.bounds) - 1
                is_unfinished = has_lists_left and _needed_nearness(query, reach[0]) < query.reached
            active[left] = number
            left += is_unfinished
        active = active[:left]


@helper
def _start(active: Array, block: _Block, coded: Coded, given: tuple[Array, Array, Array], reach: Array) -> int:
    """Make each defined query ready, note it in `active`, and count them."""
    (matrix, defined, cutoffs), count = given, 0
    for number in range(len(matrix)):
        query = block.queries[number]
        query.hits, query.probed, query.rule, query.reached = 0, 0, 0, np.inf
        if defined[number]:
            _prepare(block, coded, matrix, number)
            set_cutoff(query, cutoffs[number])
            while query.rule + 1 < len(reach) and reach[query.rule + 1, FROM_CUTOFF] <= query.least:
                query.rule += 1
            active[count], count = number, count + 1
    return count


@helper
def _finish(hit_score: Array, block: _Block, scoring: Scoring) -> int:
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
def _new_shortlists(count: int, room: int) -> Shortlists:
    shape = count, -(-room // GROUP) * GROUP + GROUP
    return Shortlists(np.empty(shape, np.float32), np.empty(shape, np.int32), np.zeros(count, np.int64))


@allocating_kernel
def _new_block(count: int, coded: Coded, room: int) -> _Block:
    bits, lists = 2 * coded.flips.shape[1], coded.weights.shape[1]
    storage = np.empty(count * 4 * bits + 64, np.uint8)
    tables = storage[-np.int64(storage.ctypes.data) & 63 :][: count * 4 * bits]  # from the start of a cache line
    return _Block(
        np.empty(count, QUERY),
        tables.reshape(count, bits // 4, 16),
        np.empty((2, bits), np.float32),
        _new_shortlists(min(count, _TOGETHER), max(PLANES * lists, room)),
        np.empty(lists + GROUP, np.float32),
        np.empty(lists, np.float32),
        np.arange(lists, dtype=np.int32),
        np.empty(lists + GROUP, np.int32),
    )


@allocating_kernel
def fill_nearness(nearness: Array, lengths: Array, queries: Array, coded: Coded) -> None:
    """Give each query's nearness to each list as a search finds it, and the query's length."""
    block, numbers = _new_block(len(queries), coded, _ZERO), np.arange(len(queries))
    for number in range(len(queries)):
        _prepare(block, coded, queries, number)
        _scan_planes(block, coded, numbers[number : number + 1])
        _find_nearness(block, coded, 0, block.queries[number].along_mean)
        lengths[number] = block.queries[number].length
        for place in range(nearness.shape[1]):
            nearness[number, place] = block.nearness[place]


@allocating_kernel
def probe(
    hit_query: Array,
    hit_row: Array,
    hit_score: Array,
    given: tuple[Array, Array, Array],
    k: int,
    rules: Rules,
    live: Array,
    stored: tuple[Array, Array, bool],
    coded: Coded,
    reach: Array,
    margin: float,
) -> int:
    """Fill in the hits of a block of (queries, defined, cutoffs), and count them.

    Under a `k`, there must be room for k a query, and they come sorted. With a `k` of 0 they do not, and a count past
    the room means that the search was given up. `stored` is (matrix, checksums, cosine). A row is scored if its
    estimate is within `margin` standard errors of the cut-off.
    """
    count, lists, room = len(given[0]), coded.weights.shape[1], min(256 + 12 * k, 8192)
    block, held = _new_block(count, coded, 8 * room), _new_shortlists(count, room)
    taken = np.empty(block.brief.uppers.shape[1], np.float32), np.empty(block.brief.uppers.shape[1], np.int32)
    matrix, checksums, cosine = stored
    found = hit_row, hit_query, np.zeros(1, np.int64)
    scoring = Scoring(given[0], matrix, checksums, cosine, coded.slot_rows, rules, live, k, *found, taken)
    active, most_visits = np.empty(count, np.int64), _TOGETHER * lists + 128 * (count - 1)
    visits, ordered = np.empty(most_visits, _VISIT), np.empty(most_visits, _VISIT)
    planning = visits, ordered, np.empty(lists + 1, np.int32)
    active = active[: _start(active, block, coded, given, reach)]
    _search(block, coded, scoring, held, active, planning, (reach, np.float32(margin)))
    return _finish(hit_score, block, scoring)
