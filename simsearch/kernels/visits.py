"""Visits: which queries meet which rows.

A visit pairs a stretch of `members`, which are query numbers, with a stretch of the corpus's slots. `order` maps a slot
to its row. `rules` is (allowed, skip, after, before, ceilings), each empty when unused. A walk over visits stops before
its buffer could overflow, and returns the visit and slot to go on from.
"""

import math

import numpy as np

from simsearch.kernels.jit import Array, frozen, helper, kernel

FIRST_MEMBER, STOP_MEMBER, FIRST_SLOT, STOP_SLOT = range(4)  # a visit's columns
MOST_MEMBERS = 768  # their codes stay in the second-level cache while a visit lasts

Rules = tuple[Array, Array, Array, Array, Array]
ALLOWED, SKIP, AFTER, BEFORE, CEILINGS = range(5)
_NO_FLAGS, _NO_ROWS, _NO_SCORES = (frozen(np.empty(0, dtype)) for dtype in (bool, np.int64, np.float32))


def as_rules(
    allowed: Array | None = None,
    skip: Array | None = None,
    after: Array | None = None,
    before: Array | None = None,
    ceilings: Array | None = None,
) -> Rules:
    return (
        _NO_FLAGS if allowed is None else frozen(allowed),
        _NO_ROWS if skip is None else frozen(np.ascontiguousarray(skip, np.int64)),
        _NO_ROWS if after is None else frozen(np.ascontiguousarray(after, np.int64)),
        _NO_ROWS if before is None else frozen(np.ascontiguousarray(before, np.int64)),
        _NO_SCORES if ceilings is None else frozen(np.ascontiguousarray(ceilings, np.float32)),
    )


@helper
def _group_to_visit(defined: Array, groups: Array, group_count: int, query: int, rank: int) -> int:
    group = groups[query, rank] if len(groups) else 0
    return group if defined[query] and group < group_count else -1


@kernel
def _fill_visits(visits: Array, members: Array, counts: Array, defined: Array, groups: Array, bounds: Array) -> int:
    for query in range(len(defined)):
        for rank in range(groups.shape[1]):
            group = _group_to_visit(defined, groups, len(counts), query, rank)
            if group >= 0:
                counts[group] += 1
    visit_count = member_count = 0
    for group in range(len(counts)):
        stop, counts[group] = member_count + counts[group], member_count
        while member_count < stop:
            visits[visit_count, FIRST_MEMBER] = member_count
            visits[visit_count, STOP_MEMBER] = member_count = min(stop, member_count + MOST_MEMBERS)
            visits[visit_count, FIRST_SLOT] = bounds[group]
            visits[visit_count, STOP_SLOT] = bounds[group + 1 if len(groups) else -1]
            visit_count += 1
    for query in range(len(defined)):
        for rank in range(groups.shape[1]):
            group = _group_to_visit(defined, groups, len(counts), query, rank)
            if group >= 0:
                members[counts[group]] = query
                counts[group] += 1
    return visit_count


def plan_visits(defined: Array, groups: Array, bounds: Array) -> tuple[Array, Array]:
    """Return visits and members that take each defined query to its row of `groups`; everywhere if there are none."""
    group_count, most = (len(bounds) - 1, groups.size) if len(groups) else (1, len(defined))
    members, counts = np.empty(most, np.int64), np.zeros(group_count, np.int64)
    visits = np.empty((min(most, group_count + most // MOST_MEMBERS), 4), np.int64)
    return visits[: _fill_visits(visits, members, counts, defined, groups, bounds)], members


@helper
def _first_slot_from(order: Array, low: int, high: int, row: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if order[middle] < row else (low, middle)
    return low


@kernel
def trim_visits(visits: Array, members: Array, order: Array, rules: Rules) -> None:
    """Cut each visit down to the rows that one of its queries may match. Its rows must be ascending."""
    after, before = rules[AFTER], rules[BEFORE]
    for visit in visits:
        first_row, stop_row = 1 << 62, 0
        for member in range(visit[FIRST_MEMBER], visit[STOP_MEMBER]):
            first_row = min(first_row, after[members[member]] + 1 if len(after) else 0)
            stop_row = max(stop_row, before[members[member]] if len(before) else 1 << 62)
        visit[FIRST_SLOT] = _first_slot_from(order, visit[FIRST_SLOT], visit[STOP_SLOT], first_row)
        visit[STOP_SLOT] = _first_slot_from(order, visit[FIRST_SLOT], visit[STOP_SLOT], stop_row)


@helper
def ceiling_of(rules: Rules, query: int) -> float:
    return rules[CEILINGS][query] if len(rules[CEILINGS]) else math.inf


@helper
def admits(rules: Rules, query: int, row: int) -> bool:
    allowed, skip, after, before, _ceilings = rules
    return bool(
        (len(allowed) == 0 or allowed[row])
        and (len(skip) == 0 or row != skip[query])
        and (len(after) == 0 or row > after[query])
        and (len(before) == 0 or row < before[query])
    )


@kernel
def reject_candidates(scores: Array, rows: Array, queries: Array, rules: Rules) -> None:
    """Set to NaN the scores of rows that the rules leave out."""
    for place in range(len(queries)):
        for rank in range(rows.shape[1]):
            if not admits(rules, queries[place], rows[place, rank]):
                scores[place, rank] = math.nan


@kernel
def every_pair(
    query: Array,
    row: Array,
    upper: Array,
    resume: tuple[int, int],
    visits: Array,
    members: Array,
    order: Array,
    rules: Rules,
) -> tuple[int, tuple[int, int]]:
    """Collect without a screen, for visits too small to repay one. Return the count, and where to go on from."""
    count = 0
    for number in range(resume[0], len(visits)):
        visit = visits[number]
        for slot in range(max(visit[FIRST_SLOT], resume[1] if number == resume[0] else 0), visit[STOP_SLOT]):
            if count + visit[STOP_MEMBER] - visit[FIRST_MEMBER] > len(row):
                return count, (number, slot)
            for member in range(visit[FIRST_MEMBER], visit[STOP_MEMBER]):
                if admits(rules, members[member], order[slot]):
                    query[count], row[count], upper[count] = members[member], order[slot], math.inf
                    count += 1
    return count, (len(visits), 0)
