"""Scans inverted lists' codes: the centroids, then the summaries of the lists that a query visits, then their rows.

Each loop goes over the panels of several visits, so that it has no branch that is hard to predict.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import ZERO, Array, allocating_kernel, helper, int64, subroutine
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.lookup import PANEL_SLOTS, PLANES, score_panel, score_planes
from simsearch.kernels.masks import lanes_reaching
from simsearch.kernels.picking import GROUP, append_between
from simsearch.kernels.rowwise import products
from simsearch.kernels.selection import fetch_now, fetch_row, fetch_soon
from simsearch.kernels.shortlist import QUERY, Scoring, Shortlists, settle
from simsearch.kernels.signs import ERROR, Basis, fill_tables, rotate
from simsearch.kernels.summaries import first_row_panel

TOGETHER = 4  # the queries of a group; see `planning`
PLANNED = 4 * TOGETHER  # queries whose nearness is held: a group, and the three before it
_VISITS_AT_ONCE, _PANELS_AT_ONCE, _PANELS_AHEAD = 16, 32, 4
_FRACTION_BITS = 16  # of a prefetch's pace

VISIT = np.dtype(
    [
        ("list", np.uint32),
        ("query", np.uint32),
        ("along", np.float32),  # the query along the list's centroid
        ("zero", np.float32),  # that of the query's tables, plus the margin of error
        ("scanned", np.float32),  # panels whose summaries score this much were scanned before
    ]
)
# A visit that is being made, with the numbers that `score_panel` takes.
_VISITOR = np.dtype(
    [("query", np.uint32), *((name, np.float32) for name in ("along_mean", "along", "step", "zero", "least"))]
)


class Coded(NamedTuple):
    """The lists; see `search.sign_codes`."""

    mean: Array
    flips: Array
    planes: Array  # panels; a centroid's rotated direction is the sum of its slot in each plane
    weights: Array  # two rows: its part along the mean and along that direction, times its list's longest row
    panels: Array
    first_panels: Array  # of each list, then the end
    slot_rows: Array


class Work(NamedTuple):
    """Panels to score."""

    panels: Array
    owners: Array  # the place of each one's visit among the visitors
    fetched: Array  # a panel to prefetch meanwhile


class Block(NamedTuple):
    """Queries that are searched together, and their scratch."""

    queries: Array  # of `QUERY`
    tables: Array
    rotated: Array
    # These have `PLANNED` rows, which queries take in turn.
    alongs: Array  # the query along each centroid's direction
    nearness: Array  # to each list; later only to the nearer ones
    near_lists: Array  # the numbers of those
    # These serve the visits that are being made.
    visitors: Array
    summaries: Work
    chosen: Work
    chosen_scores: Array  # of those panels' summaries
    values: Array  # a row for each panel that was just scored
    overfull: Array  # one number: a query whose shortlist has no room left


@allocating_kernel
def _new_work(room: int) -> Work:
    return Work(np.empty(room, np.int32), np.empty(room, np.uint32), np.empty(room, np.int32))


@allocating_kernel
def _from_a_cache_line(array: Array) -> Array:
    return array[-np.int64(array.ctypes.data) % CACHE_LINE // array.itemsize :]


@allocating_kernel
def new_block(count: int, table_bytes: Array, coded: Coded) -> Block:
    """`table_bytes` has four for each bit of each query, and a cache line to spare."""
    bits, shape, longest = 2 * coded.flips.shape[1], (min(count, PLANNED), coded.weights.shape[1] + GROUP), 0
    for number in range(1, len(coded.first_panels)):
        longest = max(longest, coded.first_panels[number] - coded.first_panels[number - 1])
    room = (longest // GROUP + 2 + _VISITS_AT_ONCE) * GROUP
    return Block(
        np.empty(count, QUERY),
        _from_a_cache_line(table_bytes)[: count * 4 * bits].view(np.int64).reshape(count, bits // 2),
        np.empty((2, bits), np.float32),
        np.empty(shape, np.float32),
        np.empty(shape, np.float32),
        np.empty(shape, np.int32),
        np.empty(_VISITS_AT_ONCE, _VISITOR),
        _new_work(room // PANEL_SLOTS),
        _new_work(room),
        np.empty(room, np.float32),
        _from_a_cache_line(np.empty(room + PANEL_SLOTS, np.float32))[:room].reshape(-1, PANEL_SLOTS),
        np.empty(1, np.int64),
    )


@helper
def prepare(block: Block, coded: Coded, matrix: Array, number: int) -> None:
    query = block.queries[number]
    fetch_row(matrix, number + 1)
    fetch_row(block.tables, number)
    query.length, query.along_mean = rotate(block.rotated, matrix, number, Basis(coded.mean, coded.flips))
    query.squares = products(block.rotated, 0, block.rotated, 0, 1.0, 1.0)[0]
    query.step, query.zero = fill_tables(block.tables[number], block.rotated)


@helper
def _member(block: Block, active: Array, turn: int) -> tuple[Any, ...]:
    query = block.queries[active[turn]]
    return active[turn], turn % PLANNED, query.step, query.zero


@helper
def address_of(matrix: Array, row: int) -> int:
    return int64(matrix.ctypes.data) + int64(row) * matrix.strides[0]


@helper
def _scan_planes(block: Block, coded: Coded, members: tuple[Any, ...], coming: Array) -> None:
    count = len(coded.planes) // PLANES
    pace = (min(max(len(coming) - PLANES, 0), len(coded.planes)) << _FRACTION_BITS) // count
    for panel in range(count):
        fetched = coming[np.uint32(panel * pace >> _FRACTION_BITS) :]
        score_planes(block.alongs, block.tables, coded.planes, panel, members, fetched)


@subroutine
def find_nearness(block: Block, coded: Coded, active: Array, first: int, end: int, coming: Array) -> None:
    """Score the centroids for up to `TOGETHER` of the `active` queries, two at a time.

    The centroids stay in the cache, so this is the time to fetch a panel's worth from each of the `coming` addresses.
    Those end with `PLANES` spare ones.
    """
    share = (len(coming) - PLANES) // max(1, (end - first) // 2)
    for turn in range(first, end - 1, 2):
        pair = _member(block, active, turn), _member(block, active, turn + 1)
        _scan_planes(block, coded, pair, coming[: share + PLANES])
        coming = coming[share:]
    if (end - first) % 2:
        _scan_planes(block, coded, (_member(block, active, end - 1),), coming)
    for turn in range(first, end):
        alongs, nearness = block.alongs[turn % PLANNED], block.nearness[turn % PLANNED]
        along_mean, of_mean, of_direction = block.queries[active[turn]].along_mean, coded.weights[0], coded.weights[1]
        for number in range(len(of_mean)):
            nearness[number] = of_mean[number] * along_mean + of_direction[number] * alongs[number]


@helper
def set_visit(visit: Any, block: Block, number: int, turn: int, chosen: int, margin: Any) -> None:
    query, along = block.queries[number], block.alongs[turn % PLANNED, np.uint32(chosen)]
    # Rounding the tables blurs a row's own sum, and through the centroid's sum it blurs the query's part along that.
    blur = np.float32(block.tables.shape[1] * 4 / 12) * query.step * query.step
    error = math.sqrt(np.float32(ERROR**2) * max(query.squares - along * along, np.float32(0)) + blur)
    visit.list, visit.query, visit.along = chosen, number, along
    visit.zero, visit.scanned = query.zero + margin * error, np.inf


@subroutine
def _score_panels(
    values: Array, tables: Array, panels: Array, visitors: Array, work: Work, first: int, end: int
) -> None:
    for entry in range(np.uint64(first), np.uint64(end)):
        visitor = visitors[work.owners[entry]]
        numbers = visitor.query, work.panels[entry], work.fetched[entry]
        factors = visitor.along_mean, visitor.along, visitor.step, visitor.zero
        score_panel(values[entry - np.uint64(first)], tables, panels, numbers, factors)


@helper
def _plan_fetching(work: Work, count: int, first: int, stop: int) -> None:
    """Many queries together read nearly all the panels from `first` to `stop` next. A few read just their own."""
    if 0 < 2 * (stop - first) < count:
        pace = ((stop - first) << _FRACTION_BITS) // count
        for entry in range(count):
            work.fetched[entry] = first + (entry * pace >> _FRACTION_BITS)
    else:
        coming = work.panels[_PANELS_AHEAD:]
        for entry in range(count):
            work.fetched[entry] = coming[entry] if entry + _PANELS_AHEAD < count else 0


@helper
def choose_panels(block: Block, coded: Coded, visits: Array) -> tuple[int, int]:
    """Score the summaries for as many visits as there is room for, and choose the panels that reach their query's bar.

    Return how many visits those are, and how many panels.
    """
    summaries, chosen, done, count, read = block.summaries, block.chosen, ZERO, ZERO, ZERO
    for visit in visits[:_VISITS_AT_ONCE]:
        first, end = coded.first_panels[visit.list], first_row_panel(coded.first_panels, visit.list)
        if (read + end - first) * PANEL_SLOTS + GROUP > len(chosen.panels):
            break
        query, visitor = block.queries[visit.query], block.visitors[done]
        visitor.query, visitor.along_mean, visitor.along = visit.query, query.along_mean, visit.along
        visitor.step, visitor.zero, visitor.least = query.step, query.zero, query.least
        for panel in range(first, end):
            summaries.panels[np.uint64(read)], summaries.owners[np.uint64(read)], read = panel, done, read + 1
        done += 1
    _plan_fetching(summaries, read, 0, 0)
    _score_panels(block.values, block.tables, coded.panels, block.visitors, summaries, ZERO, read)

    for entry in range(read):
        owner, owners = summaries.owners[entry], chosen.owners[np.uint64(count) :]
        for lane in range(PANEL_SLOTS):
            owners[lane] = owner
        visit, out = visits[owner], (block.chosen_scores, chosen.panels)
        skipped = PANEL_SLOTS * (summaries.panels[entry] - coded.first_panels[visit.list])
        panel, bar = first_row_panel(coded.first_panels, visit.list) + skipped, block.queries[visit.query].panel_bar
        count += append_between(out, count, block.values[entry], panel, bar, visit.scanned)
        block.visitors[owner].zero = visit.zero  # rows get the margin of error
    return done, count


@helper
def _fetch_queries(block: Block, held: Shortlists, visits: Array) -> None:
    size = block.tables.shape[1]
    for visit in visits:
        end = visit.query * held.uppers.shape[1] + held.counts[visit.query]
        fetch_now(block.queries, visit.query)
        for place in (end, end + PANEL_SLOTS - 1):
            fetch_now(held.uppers, place)
            fetch_now(held.slots, place)
        for word in range(0, size, CACHE_LINE // 8):
            fetch_soon(block.tables, visit.query * size + word)


@helper
def _hold_rows(block: Block, scoring: Scoring, held: Shortlists, first: int, end: int) -> None:
    """Add the rows of some chosen panels, just scored, to their queries' shortlists. Most panels have none to add."""
    panels, owners = block.chosen.panels[first:end], block.chosen.owners[first:end]
    entries = block.summaries.owners  # which is free until the next visits
    flat, count, room = block.values.reshape(-1), 0, held.uppers.shape[1] - GROUP - PANEL_SLOTS
    for entry in range(len(panels)):
        entries[np.uint64(count)] = entry
        reaching = lanes_reaching(flat[np.uint64(entry * PANEL_SLOTS) :], block.visitors[owners[entry]].least)
        count += reaching & (1 << PANEL_SLOTS) - 1 != 0
    for entry in entries[:count]:
        number, values, slot = block.visitors[owners[entry]].query, block.values[entry], panels[entry] * PANEL_SLOTS
        query, shortlist = block.queries[number], (held.uppers[number], held.slots[number])
        held.counts[number] += append_between(shortlist, held.counts[number], values, slot, query.least, np.inf)
        if held.counts[number] > room:
            block.overfull[0] = number
            settle(scoring, block.queries, block.overfull, held, ZERO)


@subroutine
def scan(block: Block, coded: Coded, scoring: Scoring, visits: Array, held: Shortlists) -> None:
    """Make these visits, which are in order of list, and hold the rows that may reach their query's cut-off."""
    fetched, chosen = ZERO, block.chosen
    while len(visits):
        done, count = choose_panels(block, coded, visits)
        ahead = coded.first_panels[visits[min(done + 2 * _VISITS_AT_ONCE, len(visits) - 1)].list + 1]
        _plan_fetching(chosen, count, fetched, ahead)
        fetched, visits = ahead, visits[done:]
        for first in range(0, count, _PANELS_AT_ONCE):
            end = min(first + _PANELS_AT_ONCE, count)
            _score_panels(block.values, block.tables, coded.panels, block.visitors, chosen, first, end)
            _fetch_queries(block, held, visits[_VISITS_AT_ONCE * first // count : _VISITS_AT_ONCE * end // count])
            _hold_rows(block, scoring, held, first, end)
