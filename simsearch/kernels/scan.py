"""The int8 screen: walks visits with the tile, and collects the few rows that pass it.

It goes a stretch of rows at a time. Where the corpus has leading codes, a query reads those first, only as deep as its
cut-off needs, and then reads the whole codes of the panels that they could not rule out.
"""

from typing import Any, NamedTuple

from simsearch.kernels.candidates import Candidates, clear, take_lanes
from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.masks import lowest_bit
from simsearch.kernels.quantise import BIAS, DEPTH_SUM, DEPTH_TERMS, REACH, SCALE, TERMS
from simsearch.kernels.selection import fetch_soon
from simsearch.kernels.tile import (
    NARROW_QUERIES,
    PANEL_QUERIES,
    PANEL_ROWS,
    TILE_PANELS,
    TILE_SLOTS,
    WIDE_QUERIES,
    fine_tile,
    narrow_leading_tile,
    narrow_tile,
    panel_tile,
    panels_from,
    wide_leading_tile,
    wide_tile,
)
from simsearch.kernels.visits import FIRST_MEMBER, FIRST_SLOT, STOP_MEMBER, STOP_SLOT, Rules

STRETCH_PANELS = 64
_STRETCH_SLOTS = STRETCH_PANELS * PANEL_ROWS
_FEW_QUERIES, _EARLY_LEVELS = 2 * NARROW_QUERIES, 2
_EACH_QUERY = 0x111111  # the first of each query's four bits in what a leading tile returns
_BUDGET_WORDS = 50_000_000  # tile calls times words, between looks at Ctrl-C: about a fifth of a second
# The share of panels that should pass the leading codes, for each share of the dimensions read. Reading deeper would
# cost more than it saves. At the greatest depth the only alternative is to read everything, so more may pass.
_PASSING, _PASSING_AT_MOST = 0.2, 0.3
_ADJUSTMENT, _MOST_ADJUSTMENT, _LEAST_MARGIN = 0.02, 1.3, 1.0


class Shortcut(NamedTuple):
    """The leading codes of the rows and of the queries, and how deep each query reads them."""

    packed: Array
    queries: Array
    depths: Array  # in words, for each level
    usual_reaches: Array  # of the rows, for each level
    deviations: Array  # about how much each query's scores vary
    # A query reads to the first level at which its reach times the usual one is this many deviations under its bar.
    # Each stretch adjusts it by how many panels passed. It decides the speed alone, never the answer.
    margins: Array
    levels: Array
    passed: Array  # for each query, how many panels of this stretch
    alive: Array  # the panels of this stretch that some query still passes
    waiting: Array  # for each panel of this stretch, how many queries; they are its row of the queues
    results: Array  # for each call of the tile in which anything passed: its first member, and its bits


@helper
def _terms_of(depths: Array, level: int) -> int:
    return int(TERMS + depths[-1] + DEPTH_TERMS * level)


@helper
def _choose_levels(shortcut: Shortcut, bars: Array, members: Array, queues: Array) -> tuple[int, int]:
    """Queue the members that read whole codes in row 0, and the others, by level, in row 1. Count both."""
    deepest, reach = len(shortcut.depths), TERMS + shortcut.depths[-1] + REACH
    whole = leading = in_use = 0
    for query in members:
        level, room = 0, bars[query] - shortcut.margins[query] * shortcut.deviations[query]
        for each in range(deepest):  # reaches fall with depth, or nearly
            level += shortcut.queries[query, reach + DEPTH_TERMS * each] * shortcut.usual_reaches[each] > room
        shortcut.levels[query], shortcut.passed[query] = level if room == room else -1, 0
        queues[0, whole] = query
        whole += level == deepest
        in_use |= 1 << level
    for level in range(deepest):
        for query in members[: len(members) * (in_use >> level & 1)]:
            queues[1, leading] = query
            leading += shortcut.levels[query] == level
    return whole, leading


@helper
def _fetch_levels(shortcut: Shortcut, panel: int, first: int, last: int) -> None:
    """Ask for what a panel adds from one level to another."""
    packed, depths = shortcut.packed, shortcut.depths
    start = panel * packed.shape[1] * PANEL_ROWS
    for word in range(TERMS + depths[first - 1] if first else TERMS, TERMS + depths[last]):
        fetch_soon(packed, start + word * PANEL_ROWS)
    for word in SCALE, BIAS, _terms_of(depths, last) + DEPTH_SUM, _terms_of(depths, last) + REACH:
        fetch_soon(packed, start + word * PANEL_ROWS)


@helper
def _read_tile(shortcut: Shortcut, bars: Array, members: Array, first: int, panels: int, level: int) -> int:
    """Read the panels from `alive[first]`, at `level` or else at each query's own. Fill in `results`, and count them.

    No branch between the calls depends on what passed, since one that is mispredicted would idle the multipliers.
    """
    depths, alive, count = shortcut.depths, shortcut.alive, len(members)
    member = calls = 0
    while member < count:
        is_wide = count - member > _FEW_QUERIES
        taken = min(WIDE_QUERIES if is_wide else NARROW_QUERIES, count - member)
        read = shortcut.levels[members[member + taken - 1]] if level < 0 else level
        operands = shortcut.packed, first, panels, shortcut.queries, members, member, count, bars
        options = depths[read], _terms_of(depths, read), alive
        bits = wide_leading_tile(operands, *options) if is_wide else narrow_leading_tile(operands, *options)
        bits &= ((1 << panels) - 1) * _EACH_QUERY & (1 << TILE_PANELS * taken) - 1
        shortcut.results[calls, 0], shortcut.results[calls, 1] = member, bits
        member, calls = member + taken, calls + (bits != 0)
    return calls


@helper
def _read_leading(shortcut: Shortcut, bars: Array, queues: Array, count: int, first_panel: int, panels: int) -> None:
    """Queue each of the `count` queries for the panels that it passes, which have the rows from 2.

    Many queries are bound by the multipliers, so each reads once, to its own level. A few are bound by memory, so they
    start early and go on a level at a time, in the panels that are still alive.
    """
    members, alive, waiting, results = queues[1, :count], shortcut.alive, shortcut.waiting, shortcut.results
    for place in range(STRETCH_PANELS):
        alive[place], waiting[place] = first_panel + place, 0
    is_few, usual = count <= _FEW_QUERIES, shortcut.levels[members[count - 1]]
    shallowest, deepest = (max(usual - _EARLY_LEVELS, 0), len(shortcut.depths) - 1) if is_few else (usual, usual)
    for level in range(shallowest, deepest + 1):
        kept = 0
        for first in range(0, panels, TILE_PANELS):
            for ahead in range(2 * TILE_PANELS, 3 * TILE_PANELS if level == shallowest else 0):
                _fetch_levels(shortcut, first_panel + first + ahead, 0, level)
            tile_panels, any_passed = min(TILE_PANELS, panels - first), 0
            for call in range(_read_tile(shortcut, bars, members, first, tile_panels, level if is_few else -1)):
                member, bits = results[call, 0], results[call, 1]
                any_passed |= bits | bits >> TILE_PANELS
                while bits and level in (usual, deepest):
                    bit = lowest_bit(bits)
                    bits &= bits - 1
                    query, place = members[member + (bit >> 2)], alive[first + (bit & 3)] - first_panel
                    shortcut.passed[query] += level == usual
                    queues[2 + place, waiting[place]] = query
                    waiting[place] += level == deepest
            any_passed &= (1 << TILE_PANELS) - 1
            while any_passed and level < deepest:
                alive[kept] = alive[first + lowest_bit(any_passed)]
                _fetch_levels(shortcut, alive[kept], level + 1, level + 1)
                any_passed, kept = any_passed & any_passed - 1, kept + 1
        panels = kept


@helper
def _adjust_margins(shortcut: Shortcut, members: Array, panels: int, words: int) -> None:
    for query in members:
        level = shortcut.levels[query]
        wanted = _PASSING * shortcut.depths[level] / words if level < len(shortcut.depths) - 1 else _PASSING_AT_MOST
        excess = (shortcut.passed[query] / wanted - panels) / STRETCH_PANELS
        margin = shortcut.margins[query] * min(1 + _ADJUSTMENT * excess, _MOST_ADJUSTMENT)
        shortcut.margins[query] = max(margin, _LEAST_MARGIN)


@helper
def _next_waiting(waiting: Array, place: int) -> int:
    """Return the next panel of the stretch for which a query waits."""
    place += 1
    while place < STRETCH_PANELS and not waiting[place]:
        place += 1
    return place


@helper
def _rows_inside(slot: int, first_slot: int, stop_slot: int) -> int:
    """Return a bit for each row of the tile at `slot` that lies between the two."""
    inside = -1 << max(first_slot - slot, 0)
    return inside & (1 << stop_slot - slot) - 1 if stop_slot - slot < TILE_SLOTS else inside


@kernel
def collect(
    candidates: Candidates,
    resume: tuple[int, int],
    walk: tuple[Array, Array, Array],
    rules: Rules,
    codes: tuple[Array, Array, Array],
    scratch: tuple[Array, Array, Array],
    shortcut: Any,
    fine: Any,
) -> tuple[int, tuple[int, int]]:
    """Collect the rows whose upper bound reaches their query's cut-off. Return the count, and where to go on from.

    `walk` is (visits, members, order), and `codes` is (the rows' packed codes, the queries' codes, their bases).
    `shortcut` and `fine` are None unless they apply, so that no search waits for code that it does not run to compile.
    """
    (visits, all_members, order), (packed, queries, bases), (queues, uppers, masks) = walk, codes, scratch
    count, words, bars = 0, packed.shape[1], candidates.bars
    budget = _BUDGET_WORDS // words
    clear(candidates, bases)
    for number in range(resume[0], len(visits)):
        members = all_members[visits[number, FIRST_MEMBER] : visits[number, STOP_MEMBER]]
        first_slot, stop_slot = visits[number, FIRST_SLOT], visits[number, STOP_SLOT]
        begin = max(first_slot - first_slot % PANEL_ROWS, resume[1] if number == resume[0] else 0)
        for start in range(begin, stop_slot, _STRETCH_SLOTS):
            stop, whole, leading = min(start + _STRETCH_SLOTS, stop_slot), 0, 0
            if shortcut is None:
                for query in members:
                    queues[0, whole] = query
                    whole += bars[query] == bars[query]
            else:
                whole, leading = _choose_levels(shortcut, bars, members, queues)
                stretch_panels = (stop - start + PANEL_ROWS - 1) // PANEL_ROWS
                if leading:
                    _read_leading(shortcut, bars, queues, leading, start // PANEL_ROWS, stretch_panels)
                _adjust_margins(shortcut, members, stretch_panels, words)
            if whole + leading == 0:
                break

            for tile_slot in range(start, stop, TILE_SLOTS):
                if budget <= 0 or count + len(members) * TILE_SLOTS >= len(candidates.pairs):
                    return count, (number, tile_slot)
                budget -= 1 + (whole + leading // 4) // WIDE_QUERIES
                # Part 0 is the whole tile, and each other part one of its panels.
                for part in range(1 + TILE_PANELS if leading else 1):
                    slot, queue, queued = tile_slot, 0, whole
                    next_slot, next_stop, step = slot + TILE_SLOTS, stop_slot, WIDE_QUERIES
                    if shortcut is not None and part:
                        slot += (part - 1) * PANEL_ROWS
                        place = (slot - start) // PANEL_ROWS
                        queue, queued, step = 2 + place, shortcut.waiting[place], PANEL_QUERIES
                        if queued:
                            next_slot = next_stop = start + _next_waiting(shortcut.waiting, place) * PANEL_ROWS
                    elif next_slot >= stop_slot and number + 1 < len(visits):
                        next_slot = visits[number + 1, FIRST_SLOT] // PANEL_ROWS * PANEL_ROWS
                        next_stop = visits[number + 1, STOP_SLOT]
                    if not queued:
                        continue

                    # Between them, the calls prefetch what is read next.
                    calls, ahead = (queued + step - 1) // step, (next_slot - slot) * words
                    stride = (panels_from(next_slot, next_stop) * PANEL_ROWS + calls - 1) // calls
                    inside = _rows_inside(slot, first_slot, stop)
                    member, panel, panels = 0, slot // PANEL_ROWS, panels_from(slot, stop)
                    while member < queued:
                        operands, taken = (packed, panel, panels, queries, queues[queue], member, queued, bars), step
                        if fine is not None:
                            passing = fine_tile(operands, uppers, masks, inside, ahead, stride)
                        elif shortcut is not None and part:
                            passing = panel_tile(operands, uppers, masks, inside, ahead, stride)
                        elif queued - member > _FEW_QUERIES:
                            passing = wide_tile(operands, uppers, masks, inside, ahead, stride)
                        else:
                            passing, taken = narrow_tile(operands, uppers, masks, inside, ahead, stride), NARROW_QUERIES
                        passing &= (1 << min(taken, queued - member)) - 1
                        while passing:
                            offset = lowest_bit(passing)
                            passing &= passing - 1
                            query, mask = queues[queue, member + offset], masks[offset]
                            count = take_lanes(
                                candidates, count, codes, rules, order, query, slot, uppers[offset], mask
                            )
                        member += taken
                        ahead += stride * (words - TERMS)
    return count, (len(visits), 0)
