"""The rows that a scan of sign codes holds for each query, until they get exact scores.

Estimates are for the query scaled to unit length, so its length changes nothing but the exact scores.
"""

from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import ZERO, Array, helper, int64, subroutine
from simsearch.kernels.picking import bar_for, copy_between, keep_best, pad
from simsearch.kernels.selection import Compared, exact_score, fetch_now, fetch_row, score_of, sort_key
from simsearch.kernels.visits import Rules, admits, ceiling_of

MOST_QUEUED = 256  # rows that wait for exact scores
_QUERIES_AT_ONCE, _ROWS_AHEAD = 16, 4

# What is known of a query while it is searched.
QUERY = np.dtype(
    [
        ("length", np.float64),
        ("along_mean", np.float32),
        ("squares", np.float32),  # of what is not along the mean
        ("step", np.float32),  # of its tables
        ("zero", np.float32),
        ("cutoff", np.float32),  # the least score that can still be in its result
        ("least", np.float32),  # the same, at unit length
        ("taken", np.float32),  # the rows of its shortlist that reach this are being scored
        ("nearest", np.float32),  # the nearness of its first list
        ("sure", np.float32),  # it probes every list that is this near, whatever it finds
        ("reached", np.float32),  # it has probed every list that is this near
        ("farthest", np.float32),  # this round takes no list that is less near
        ("near", np.int32),  # how many are that near, in whole groups
        ("panel_bar", np.float32),  # this round scans the panels whose summaries score this much
        ("probed", np.int32),
        ("rule", np.int32),
        ("hits", np.int32),
        ("new_hits", np.int32),  # how many this round has found
    ]
)


class Shortlists(NamedTuple):
    """A row for each query. The rows are `picking.GROUP` longer than may be used."""

    uppers: Array  # an estimate plus its margin of error
    slots: Array
    counts: Array


class Scoring(NamedTuple):
    vectors: Compared
    slot_rows: Array
    rules: Rules
    live: Array
    k: int  # 0 for no limit
    keys: Array  # sort keys: under k, a heap for each query; otherwise all the hits, as they are found
    owners: Array  # without k, the query of each key
    total: Array  # without k, one number: how many keys there are, or more if they did not fit
    taken: tuple[Array, Array]  # scratch for (numbers, labels), with room for `MOST_QUEUED` and any shortlist
    takers: Array  # the query of each label that is queued there
    queued: Array  # one number: how many those are


@helper
def set_cutoff(query: Any, cutoff: float) -> None:
    scaled = cutoff / query.length
    query.cutoff, query.least = cutoff, scaled * (1 - 1e-6 if scaled > 0 else 1 + 1e-6)  # covers float32 arithmetic


@helper
def _offer(scoring: Scoring, query: Any, number: int, key: int) -> None:
    k = scoring.k
    if k:
        heap = scoring.keys[number * k : (number + 1) * k]
        query.hits, query.new_hits = keep_best(heap, query.hits, key), query.new_hits + 1
        if query.hits == k:
            set_cutoff(query, score_of(~(heap[0] >> 32)))
        return
    if scoring.total[0] < len(scoring.keys):
        scoring.keys[scoring.total[0]], scoring.owners[scoring.total[0]] = key, number
    else:
        query.least = np.inf  # the search has to start again with more room
    scoring.total[0] += 1


@subroutine
def score_queued(scoring: Scoring, queries: Array) -> None:
    (scores, rows), takers, count = scoring.taken, scoring.takers, scoring.queued[0]
    for place in range(-_ROWS_AHEAD, count + 1):
        if place + _ROWS_AHEAD < count:
            fetch_row(scoring.vectors[1], rows[place + _ROWS_AHEAD])
        if 0 <= place < count:
            scores[place] = exact_score(scoring.vectors, int64(takers[place]), int64(rows[place]))
        if place > 0:  # one row behind, so that these branches need not wait for the sums
            number, score = int64(takers[place - 1]), scores[place - 1]
            if queries[number].cutoff <= score <= ceiling_of(scoring.rules, number):
                _offer(scoring, queries[number], number, sort_key(score, int64(rows[place - 1])))
    scoring.queued[0] = 0


@subroutine
def _admit(scoring: Scoring, taken: int) -> None:
    """Turn the slots that were taken into queued rows, less those that their queries may not match."""
    rows, takers, matrix, count = scoring.taken[1], scoring.takers, scoring.vectors[1], 0
    for place in range(taken):
        rows[place] = scoring.slot_rows[np.uint32(rows[place])]
    for place in range(taken):
        row, number = rows[place], takers[place]
        rows[count], takers[count] = row, number
        count += admits(scoring.rules, number, row) and (len(scoring.live) == 0 or scoring.live[row])
    for row in rows[:count]:  # so that all their pages are looked up at once
        fetch_now(matrix, int64(row) * matrix.shape[1])
    scoring.queued[0] = count


@helper
def _take(scoring: Scoring, query: Any, number: int, held: Shortlists, limits: tuple[int, int], start: int) -> int:
    """Drop the rows that were scored or ruled out. If too many are left, take the likeliest. Return where they end."""
    uppers, slots, count = held.uppers[number], held.slots[number], held.counts[number]
    most_left, turn = limits
    if query.taken < np.inf:
        count = copy_between((uppers, slots), (uppers[: pad(uppers, count)], slots), query.least, query.taken)
        held.counts[number], query.taken = count, np.inf
    if count <= most_left and not (count and query.hits < scoring.k):
        return start
    shortlist, free = (uppers[: pad(uppers, count)], slots), (scoring.taken[0], scoring.taken[1][start:])
    k = scoring.k
    wanted = (k + k // 5 + 2 if query.hits < k else k // 2 + 2) << turn if k else count
    query.taken = bar_for(shortlist[0], query.least, wanted)
    end = start + copy_between(free, shortlist, query.taken, np.float32(np.inf))
    for place in range(start, end):
        scoring.takers[place] = number
        fetch_now(scoring.slot_rows, int64(scoring.taken[1][place]))
    fetch_row(scoring.vectors[0], number)
    return end


@subroutine
def queue_rows(scoring: Scoring, queries: Array, numbers: Array, held: Shortlists, most_left: int, turn: int) -> bool:
    """Queue the likeliest rows of those queries that are not settled, twice as many in each turn. Say if any is not."""
    taken, is_open = ZERO, False
    for number in numbers:
        if taken > MOST_QUEUED:
            _admit(scoring, taken)
            score_queued(scoring, queries)
            taken = ZERO
        taken = _take(scoring, queries[number], number, held, (most_left, turn), taken)
        is_open |= queries[number].taken < np.inf
    _admit(scoring, taken)
    return is_open


@subroutine
def settle(scoring: Scoring, queries: Array, numbers: Array, held: Shortlists, most_left: int) -> None:
    """Score some queries' likeliest rows, which rule out most others, until each has k hits and few enough rows left.

    Several queries' rows are queued together, since one query's alone would mostly wait for memory.
    """
    for first in range(0, len(numbers), _QUERIES_AT_ONCE):
        turn = ZERO
        while queue_rows(scoring, queries, numbers[first : first + _QUERIES_AT_ONCE], held, most_left, turn):
            score_queued(scoring, queries)
            turn += 1
