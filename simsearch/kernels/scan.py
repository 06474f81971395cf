"""Walks the visits of a search, and collects the candidates that need an exact score.

A visit pairs some queries with a stretch of the corpus. `order` maps a slot of that stretch to its row. `rules` is
(allowed, skip, before), each empty when unused; `found` is (query, row, upper bound). A walk stops when `found` could
overflow or its budget is spent, and resumes from `state`.
"""

import math

from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.quantise import ERROR, NORM, TERMS
from simsearch.kernels.selection import sort_key
from simsearch.kernels.tile import (
    NARROW_QUERIES,
    PANEL_ROWS,
    TILE_ROWS,
    WIDE_QUERIES,
    lowest_bit,
    narrow_tile,
    wide_tile,
)

FIRST_MEMBER, STOP_MEMBER, FIRST_SLOT, STOP_SLOT = range(4)  # a visit's columns
VISIT, SLOT, COUNT = range(3)  # the state
MOST_MEMBERS = 768  # their codes stay in the second-level cache while a visit lasts

Triple = tuple[Array, Array, Array]


@kernel
def plan_visits(visits: Array, members: Array, counts: Array, lists: Array, bounds: Array) -> int:
    """Turn the lists that each query should visit (-1 for none) into visits, and return how many.

    Every query's first list comes before the others, since that is where its cut-off rises most.
    """
    visit_count = member_count = 0
    for first_rank, stop_rank in ((0, 1), (1, lists.shape[1])):
        if first_rank == stop_rank:
            break
        for number in range(len(counts)):
            counts[number] = 0
        for query in range(len(lists)):
            for rank in range(first_rank, stop_rank):
                if lists[query, rank] >= 0:
                    counts[lists[query, rank]] += 1
        for number in range(len(counts)):
            stop = member_count + counts[number]
            counts[number] = member_count
            while member_count < stop:
                visit, taken = visits[visit_count], min(stop - member_count, MOST_MEMBERS)
                visit[FIRST_MEMBER], visit[STOP_MEMBER] = member_count, member_count + taken
                visit[FIRST_SLOT], visit[STOP_SLOT] = bounds[number], bounds[number + 1]
                member_count += taken
                visit_count += 1
        for query in range(len(lists)):
            for rank in range(first_rank, stop_rank):
                if lists[query, rank] >= 0:
                    members[counts[lists[query, rank]]] = query
                    counts[lists[query, rank]] += 1
    return visit_count


@kernel
def trim_visits(visits: Array, members: Array, order: Array, before: Array) -> None:
    """End each visit at the last row that one of its queries may match. Its rows must be ascending."""
    for visit in visits:
        limit = 0
        for member in range(visit[FIRST_MEMBER], visit[STOP_MEMBER]):
            limit = max(limit, before[members[member]])
        low, high = visit[FIRST_SLOT], visit[STOP_SLOT]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if order[middle] < limit else (low, middle)
        visit[STOP_SLOT] = low


@helper
def admits(rules: Triple, query: int, row: int) -> bool:
    allowed, skip, before = rules
    return bool(
        (len(allowed) == 0 or allowed[row])
        and (len(skip) == 0 or row != skip[query])
        and (len(before) == 0 or row < before[query])
    )


@kernel
def reject_candidates(scores: Array, rows: Array, queries: Array, rules: Triple) -> None:
    """Set to NaN the scores of rows that the rules leave out."""
    for place in range(len(queries)):
        for rank in range(rows.shape[1]):
            if not admits(rules, queries[place], rows[place, rank]):
                scores[place, rank] = math.nan


@kernel
def every_pair(found: Triple, state: Array, visits: Array, members: Array, order: Array, rules: Triple) -> None:
    """Collect without a screen, for visits too small to repay one."""
    found_query, found_row, found_upper = found
    count = state[COUNT]
    for number in range(state[VISIT], len(visits)):
        visit = visits[number]
        for slot in range(max(visit[FIRST_SLOT], state[SLOT]), visit[STOP_SLOT]):
            if count + visit[STOP_MEMBER] - visit[FIRST_MEMBER] > len(found_row):
                state[VISIT], state[SLOT], state[COUNT] = number, slot, count
                return
            for member in range(visit[FIRST_MEMBER], visit[STOP_MEMBER]):
                if admits(rules, members[member], order[slot]):
                    found_query[count], found_row[count], found_upper[count] = members[member], order[slot], math.inf
                    count += 1
        state[SLOT] = 0
    state[VISIT], state[COUNT] = len(visits), count


@helper
def replace_least(heaps: Array, heap: int, value: float) -> None:
    """Put `value` in place of the top of a min-heap, whose last element is a sentinel of infinity."""
    place = 0
    while 2 * place + 2 < heaps.shape[1]:
        child = 2 * place + 1 + (heaps[heap, 2 * place + 2] < heaps[heap, 2 * place + 1])
        if heaps[heap, child] >= value:
            break
        heaps[heap, place] = heaps[heap, child]
        place = child
    heaps[heap, place] = value


@kernel
def screen(
    found: Triple,
    state: Array,
    visits: Array,
    members: Array,
    order: Array,
    rules: Triple,
    packed: Array,
    queries: Array,
    cutoffs: Array,
    lowers: Array,
    centre_slack: float,
    budget: int,
    uppers: Array,
    masks: Array,
) -> None:
    """Collect the rows whose upper bound reaches their query's cut-off.

    `lowers` holds each query's k best lower bounds so far. The least of them is a cut-off that costs no exact score,
    so exact scores can wait until the cut-offs are final, when few candidates still reach them.
    """
    found_query, found_row, found_upper = found
    count, words = state[COUNT], packed.shape[1]
    for number in range(state[VISIT], len(visits)):
        visit = visits[number]
        first_member, stop_member = visit[FIRST_MEMBER], visit[STOP_MEMBER]
        first_slot, stop_slot = visit[FIRST_SLOT], visit[STOP_SLOT]
        calls = (stop_member - first_member + WIDE_QUERIES - 1) // WIDE_QUERIES
        stride = (TILE_ROWS + calls - 1) // calls  # between them, the calls prefetch the next tile
        for slot in range(max(first_slot - first_slot % PANEL_ROWS, state[SLOT]), stop_slot, TILE_ROWS):
            if budget <= 0 or count + (stop_member - first_member) * TILE_ROWS > len(found_row):
                state[VISIT], state[SLOT], state[COUNT] = number, slot, count
                return
            budget -= calls
            inside = -1 << max(first_slot - slot, 0)
            if stop_slot - slot < TILE_ROWS:
                inside &= (1 << (stop_slot - slot)) - 1
            next_slot = slot + TILE_ROWS
            if next_slot >= stop_slot and number + 1 < len(visits):
                next_slot = visits[number + 1, FIRST_SLOT] // PANEL_ROWS * PANEL_ROWS
            ahead = (next_slot - slot) * words

            member = first_member
            while member < stop_member:
                panel, taken = slot // PANEL_ROWS, WIDE_QUERIES
                if stop_member - member > 2 * NARROW_QUERIES:
                    passed = wide_tile(
                        packed, panel, queries, members, member, stop_member, cutoffs, uppers, masks, ahead, stride
                    )
                else:
                    passed = narrow_tile(
                        packed, panel, queries, members, member, stop_member, cutoffs, uppers, masks, ahead, stride
                    )
                    taken = NARROW_QUERIES
                for offset in range(min(taken, stop_member - member) if passed & inside else 0):
                    mask, query = masks[offset] & inside, members[member + offset]
                    while mask:
                        lane = lowest_bit(mask)
                        mask &= mask - 1
                        upper, row = uppers[offset, lane], order[slot + lane]
                        if upper < cutoffs[query] or not admits(rules, query, row):
                            continue
                        found_query[count], found_row[count], found_upper[count] = query, row, upper
                        count += 1
                        if lowers.shape[1] > 1:
                            v, u = packed[panel + (lane >> 4), :, lane & 15], queries[query]
                            doubt = u[ERROR] * v[NORM] + (u[NORM] + u[ERROR]) * v[ERROR] + centre_slack
                            if upper - 2 * doubt > lowers[query, 0]:
                                replace_least(lowers, query, upper - 2 * doubt)
                                cutoffs[query] = max(cutoffs[query], lowers[query, 0])
                member += taken
                ahead += stride * (words - TERMS)
        state[SLOT] = 0
    state[VISIT], state[COUNT] = len(visits), count


@kernel
def likeliest_first(found: Triple, queries: Array, cutoffs: Array) -> int:
    """Move about k candidates of each query to the front, and count them. Their exact scores rule out most others."""
    query, row, upper = found
    count = 0
    for place in range(len(row)):
        u = queries[query[place]]
        # The k-th upper bound lies about 4 e |u| above the cut-off. A poor guess costs only time.
        is_likely = upper[place] >= cutoffs[query[place]] + 3 * u[ERROR] * u[NORM]
        other = count if is_likely else place
        query[other], query[place] = query[place], query[other]
        row[other], row[place] = row[place], row[other]
        upper[other], upper[place] = upper[place], upper[other]
        count += is_likely
    return count


@kernel
def rank_slots(
    keys: Array, packed: Array, queries: Array, members: Array, cutoffs: Array, uppers: Array, masks: Array
) -> None:
    """Give each query a sort key for every slot, from the upper bounds alone."""
    for slot in range(0, keys.shape[1], TILE_ROWS):
        panel, member = slot // PANEL_ROWS, 0
        while member < len(keys):
            taken = WIDE_QUERIES if len(keys) - member > NARROW_QUERIES else NARROW_QUERIES
            if taken == WIDE_QUERIES:
                wide_tile(packed, panel, queries, members, member, len(keys), cutoffs, uppers, masks, 0, 0)
            else:
                narrow_tile(packed, panel, queries, members, member, len(keys), cutoffs, uppers, masks, 0, 0)
            for offset in range(min(taken, len(keys) - member)):
                out = keys[member + offset, slot : slot + TILE_ROWS]
                for lane in range(len(out)):
                    out[lane] = sort_key(uppers[offset, lane], slot + lane)
            member += taken
