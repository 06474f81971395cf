"""Searches inverted lists, one query at a time: rank the lists, scan the nearest, score a few rows, and go on by need.

Everything but an exact score is worked out for the query scaled to unit length, so its length changes nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.checksums import require_intact
from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.lookup import PANEL_SLOTS, scan_panel
from simsearch.kernels.picking import GROUP, bar_for, extremes, keep_best, sort_heap, take_reaching
from simsearch.kernels.rowwise import cosine_of, dot_of, products
from simsearch.kernels.selection import MOST_ROWS, fetch_soon, score_of, sort_key
from simsearch.kernels.signs import ERROR, Basis, fill_tables, rotate
from simsearch.kernels.visits import Rules, admits, ceiling_of

# The columns of a rule, which says how far to probe; see `search.reach`.
FROM_CUTOFF, LEAST_LISTS, BELOW_NEAREST, BELOW_CUTOFF, USUAL_NEAREST, USUAL_CUTOFF, WIDENING = range(7)
PLANES = 3  # the bits of a centroid's numbers, for ranking the lists
_HELD_PANELS = 1024
_PANELS_AHEAD, _ROWS_AHEAD = 4, 6
_BUDGET_BYTES = 2 << 30  # of codes and rows read, between looks at Ctrl-C


class Centroids(NamedTuple):
    planes: Array  # panels; a centroid's rotated direction is the sum of its slot in each plane
    weights: Array  # two rows: its part along the mean and along that direction, times its list's longest row


class _Query(NamedTuple):
    length: float
    along_mean: float
    squares: float  # of what is not along the mean
    step: float
    zero: float


class _Scratch(NamedTuple):
    work: Array
    tables: Array
    planes: Array
    alongs: Array  # the query along each centroid's direction
    nearness: Array  # its score with each centroid; NaN once the list is taken
    lists: Array
    uppers: Array  # the held panels' estimates, plus their margin of error; NaN once the row is taken
    held_panels: Array
    places: Array
    rows: Array


@helper
def _route(scratch: _Scratch, queries: Array, number: int, basis: Basis, centroids: Centroids) -> _Query:
    """Make the query's tables, and find how near it is to each list."""
    length, along_mean = rotate(scratch.work, queries, number, basis)
    step, zero = fill_tables(scratch.tables, scratch.work)
    factors = np.float32(0), np.float32(0), np.float32(step), np.float32(zero)
    for panel in range(len(centroids.planes)):
        ahead = panel + _PANELS_AHEAD
        scan_panel(scratch.planes, panel * PANEL_SLOTS, centroids.planes, panel, ahead, scratch.tables, factors, 0.0)
    alongs, nearness, count = scratch.alongs, scratch.nearness, len(scratch.alongs)
    for place in range(count):
        alongs[place] = scratch.planes[place]
    for plane in range(1, PLANES):
        parts = scratch.planes[plane * count :]
        for place in range(count):
            alongs[place] += parts[place]
    of_mean, of_direction = centroids.weights[0], centroids.weights[1]
    for place in range(count):
        nearness[place] = of_mean[place] * np.float32(along_mean) + of_direction[place] * alongs[place]
    return _Query(length, along_mean, products(scratch.work, 0, scratch.work, 0, 1.0, 1.0)[0], step, zero)


@helper
def _scan(
    scratch: _Scratch,
    query: _Query,
    coded: tuple[Array, Array, Array],
    resume: tuple[int, int],
    list_count: int,
    least: Any,
    margin: float,
) -> tuple[int, tuple[int, int]]:
    """Hold the panels of `scratch.lists` in which a row may reach `least`. Return their count, and where to go on."""
    (panels, bounds, _slot_rows), lists, held = coded, scratch.lists, 0
    # Rounding the tables blurs a row's own sum, and through the centroid's sum it blurs the query's part along that.
    rounding = query.step**2 * len(scratch.tables) / 12 * 8
    for place in range(resume[0], list_count):
        along, stop = scratch.alongs[lists[place]], bounds[lists[place] + 1]
        error = math.sqrt(ERROR**2 * max(query.squares - along**2, 0.0) + rounding)
        factors = np.float32(query.along_mean), along, np.float32(query.step), np.float32(query.zero + margin * error)
        jump = bounds[lists[min(place + 1, list_count - 1)]] - stop
        for panel in range(resume[1] if place == resume[0] and resume[1] else bounds[lists[place]], stop):
            if held == _HELD_PANELS:
                return held, (place, panel)
            ahead = panel + _PANELS_AHEAD + (jump if panel + _PANELS_AHEAD >= stop else 0)
            scratch.held_panels[held] = panel
            held += scan_panel(scratch.uppers, held * PANEL_SLOTS, panels, panel, ahead, scratch.tables, factors, least)
    return held, (list_count, 0)


@helper
def _admitted(scratch: _Scratch, count: int, slot_rows: Array, rules: Rules, live: Array, number: int) -> int:
    """Put the rows of the taken places in `scratch.rows`, less those that the query may not match, and count them."""
    for taken in range(count):
        place = scratch.places[taken]
        scratch.rows[taken] = slot_rows[scratch.held_panels[place // PANEL_SLOTS] * PANEL_SLOTS + place % PANEL_SLOTS]
    kept = 0
    for row in scratch.rows[:count]:
        scratch.rows[kept] = row
        kept += admits(rules, number, row) and (len(live) == 0 or live[row])
    return kept


@helper
def _score(
    heap: Array,
    size: int,
    rows: Array,
    queries: Array,
    number: int,
    stored: tuple[Array, Array, bool],
    limits: tuple[Any, float],
) -> int:
    """Score these rows exactly, keep the best of those within the limits in the heap, and return its size."""
    (matrix, checksums, cosine), width = stored, queries.shape[1]
    for place in range(-_ROWS_AHEAD, len(rows)):
        if place + _ROWS_AHEAD < len(rows):
            for element in range(0, width + 15, 16):
                fetch_soon(matrix, rows[place + _ROWS_AHEAD] * width + element)
        if place >= 0:
            row = np.int64(rows[place])
            require_intact(matrix, checksums, row)
            exact = cosine_of(queries, number, matrix, row) if cosine else dot_of(queries, number, matrix, row, 1.0)
            score = np.float32(exact) + np.float32(0.0)  # -0.0 must tie with 0.0
            if limits[0] <= score <= limits[1]:
                size = keep_best(heap, size, sort_key(score, row))
    return size


@helper
def _least_nearness(rule: Array, nearest: float, cutoff: float) -> Any:
    unusual = max(0.0, rule[USUAL_NEAREST] - nearest, rule[USUAL_CUTOFF] - cutoff)
    return np.float32(min(nearest - rule[BELOW_NEAREST], cutoff - rule[BELOW_CUTOFF]) - rule[WIDENING] * unusual)


@helper
def _scaled(cutoff: float, query: _Query) -> Any:
    """Return a cut-off for the query at unit length, lowered to cover float32 arithmetic."""
    scaled = cutoff / query.length
    return np.float32(scaled * (1 - 1e-6 if scaled > 0 else 1 + 1e-6))


@helper
def _search(
    heap: Array,
    is_capped: bool,
    scratch: _Scratch,
    query: _Query,
    queries: Array,
    number: int,
    cutoff: Any,
    coded: tuple[Array, Array, Array],
    stored: tuple[Array, Array, bool],
    rules: Rules,
    live: Array,
    reach: Array,
    margin: float,
) -> tuple[int, int]:
    """Fill the heap with one query's best rows. Return their count, and about how many bytes were read.

    Unless `is_capped`, the heap is only the room there is, and the search gives up once it is full.
    """
    least, rule = _scaled(cutoff, query), 0
    while rule + 1 < len(reach) and reach[rule + 1, FROM_CUTOFF] <= least:
        rule += 1
    nearest = extremes(scratch.nearness)[1]
    size = probed = read = 0
    wanted_lists, least_nearness = int(reach[rule, LEAST_LISTS]), np.float32(-np.inf)
    while True:
        list_count = take_reaching(
            scratch.lists, scratch.nearness, bar_for(scratch.nearness, least_nearness, wanted_lists)
        )
        if not list_count:
            return size, read + probed * coded[0].size // len(scratch.nearness)
        resume = 0, 0
        while resume[0] < list_count:
            held, resume = _scan(scratch, query, coded, resume, list_count, least, margin)
            uppers = scratch.uppers[: -(-held * PANEL_SLOTS // GROUP) * GROUP]
            for place in range(held * PANEL_SLOTS, len(uppers)):
                uppers[place] = np.nan
            # The likeliest rows go first, since their scores rule out most of the others.
            wanted_rows, is_last = 2 * len(heap) if is_capped else len(uppers), not held
            while not is_last:
                bar = bar_for(uppers, least, wanted_rows)
                is_last, wanted_rows = bar <= least, 3 * wanted_rows
                count = _admitted(scratch, take_reaching(scratch.places, uppers, bar), coded[2], rules, live, number)
                limits = cutoff, ceiling_of(rules, number)
                size = _score(heap, size, scratch.rows[:count], queries, number, stored, limits)
                read += count * 4 * queries.shape[1]
                if size == len(heap):
                    if not is_capped:
                        return size, read
                    cutoff = score_of(~(heap[0] >> 32))
                    least = _scaled(cutoff, query)
        probed += list_count
        wanted_lists, least_nearness = 3 * probed, _least_nearness(reach[rule], nearest, least)


@allocating_kernel
def _new_scratch(bits: int, lists: int) -> _Scratch:
    slots = _HELD_PANELS * PANEL_SLOTS
    count = 4 * bits + 4 * (2 * bits + (PLANES + 2) * lists + slots)
    storage = np.empty(count + 64, np.uint8)
    storage = storage[-np.int64(storage.ctypes.data) & 63 :][:count]  # from the start of a cache line
    floats, numbers = storage[4 * bits :].view(np.float32), np.empty(lists + _HELD_PANELS + 2 * slots, np.int32)
    work, floats = floats[: 2 * bits].reshape(2, bits), floats[2 * bits :]
    return _Scratch(
        work,
        storage[: 4 * bits].reshape(bits // 4, 16),
        floats[: PLANES * lists],
        floats[PLANES * lists : (PLANES + 1) * lists],
        floats[(PLANES + 1) * lists : (PLANES + 2) * lists],
        numbers[:lists],
        floats[(PLANES + 2) * lists :],
        numbers[lists : lists + _HELD_PANELS],
        numbers[lists + _HELD_PANELS : lists + _HELD_PANELS + slots],
        numbers[lists + _HELD_PANELS + slots :],
    )


@allocating_kernel
def fill_nearness(nearness: Array, lengths: Array, queries: Array, basis: Basis, centroids: Centroids) -> None:
    """Give each query's nearness to each list as a search finds it, and the query's length."""
    scratch = _new_scratch(2 * basis.flips.shape[1], nearness.shape[1])
    for number in range(len(queries)):
        lengths[number] = _route(scratch, queries, number, basis, centroids).length
        for place in range(nearness.shape[1]):
            nearness[number, place] = scratch.nearness[place]


@allocating_kernel
def probe(
    hit_query: Array,
    hit_row: Array,
    hit_score: Array,
    first: int,
    stop: int,
    queries: Array,
    defined: Array,
    cutoffs: Array,
    k: int,
    rules: Rules,
    live: Array,
    stored: tuple[Array, Array, bool],
    basis: Basis,
    centroids: Centroids,
    coded: tuple[Array, Array, Array],
    reach: Array,
    margin: float,
) -> tuple[int, int]:
    """Fill in the sorted hits of queries from `first`, while there is room. Return their count, and the next query.

    A `k` of 0 is no limit. `stored` is (matrix, checksums, cosine), and `coded` is (panels, each list's first panel and
    then the end, each slot's row). A row is scored if its estimate is within `margin` standard errors of the cut-off.
    """
    scratch = _new_scratch(2 * basis.flips.shape[1], centroids.weights.shape[1])
    count = read = 0
    for number in range(first, stop):
        room = len(hit_row) - count
        if read > _BUDGET_BYTES or not room:
            return count, number
        if not defined[number]:
            continue
        is_capped = 0 < k <= room
        heap = hit_row[count : count + (k if is_capped else room)]
        query = _route(scratch, queries, number, basis, centroids)
        size, bytes_read = _search(
            heap, is_capped, scratch, query, queries, number, cutoffs[number], coded, stored, rules, live, reach, margin
        )
        if size == room and not is_capped:
            return count, number
        sort_heap(heap, size)
        for place in range(count, count + size):
            key = hit_row[place]
            hit_query[place], hit_row[place], hit_score[place] = number, key & (MOST_ROWS - 1), score_of(~(key >> 32))
        count, read = count + size, read + bytes_read
    return count, stop
