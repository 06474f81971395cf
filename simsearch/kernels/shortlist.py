"""The rows that a scan of sign codes holds for each query, until they get exact scores.

Estimates are for the query scaled to unit length, so its length changes nothing but the exact scores.
"""

from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.checksums import require_intact
from simsearch.kernels.jit import Array, helper, subroutine
from simsearch.kernels.lanes import LANES, add_product, full, load, total
from simsearch.kernels.picking import bar_for, copy_between, keep_best, pad
from simsearch.kernels.selection import exact_score, fetch_now, fetch_soon, score_of, sort_key
from simsearch.kernels.visits import Rules, admits, ceiling_of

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
        ("nearest", np.float32),  # the nearness of its first list
        ("sure", np.float32),  # it probes every list that is this near, whatever it finds
        ("reached", np.float32),  # it has probed every list that is this near
        ("farthest", np.float32),  # this round takes no list that is less near
        ("near", np.int32),  # how many are that near, in whole groups
        ("panel_bar", np.float32),  # this round scans the panels whose summaries score this much
        ("probed", np.int32),
        ("rule", np.int32),
        ("hits", np.int32),
    ]
)


class Shortlists(NamedTuple):
    """A row for each query. The rows are `picking.GROUP` longer than may be used."""

    uppers: Array  # an estimate plus its margin of error
    slots: Array
    counts: Array


class Scoring(NamedTuple):
    queries: Array
    matrix: Array
    checksums: Array
    cosine: bool
    slot_rows: Array
    rules: Rules
    live: Array
    k: int  # 0 for no limit
    keys: Array  # sort keys: under k, a heap for each query; otherwise all the hits, as they are found
    owners: Array  # without k, the query of each key
    total: Array  # without k, one number: how many keys there are, or more if they did not fit
    taken: tuple[Array, Array]  # scratch, as long as any shortlist


@helper
def set_cutoff(query: Any, cutoff: float) -> None:
    scaled = cutoff / query.length
    query.cutoff, query.least = cutoff, scaled * (1 - 1e-6 if scaled > 0 else 1 + 1e-6)  # covers float32 arithmetic


@helper
def _admit(scoring: Scoring, number: int, slots: Array) -> int:
    """Turn slots into rows in place, less those that the query may not match, and count them."""
    for place in range(len(slots)):
        slots[place] = scoring.slot_rows[np.uint32(slots[place])]
    count = 0
    for row in slots:
        slots[count] = row
        count += admits(scoring.rules, number, row) and (len(scoring.live) == 0 or scoring.live[row])
    return count


@helper
def _add_products(x: Any, sums: tuple[Any, Any], matrix: Array, rows: tuple[Any, Any], start: int) -> tuple[Any, Any]:
    """Add to a row's x·y and y·y, and ask for the same stretch of a coming row."""
    fetch_now(matrix, rows[1] * matrix.shape[1] + start)
    y = load(matrix, rows[0], start)
    return add_product(x, y, sums[0]), add_product(y, y, sums[1])


@helper
def _with_coming(rows: Array, place: int) -> tuple[Any, Any]:
    """Return a row, and the one that is scored four places later. The last stands in for any past the end."""
    return np.int64(rows[min(place, len(rows) - 1)]), np.int64(rows[min(place + 4, len(rows) - 1)])


@helper
def _fill_exact(scores: Array, scoring: Scoring, number: int, rows: Array) -> None:
    """Score four rows at a time, since one alone would mostly wait for memory. `scores` has room for three more."""
    queries, matrix = scoring.queries, scoring.matrix
    for row in rows:  # so that all their pages are looked up at once
        fetch_soon(matrix, np.int64(row) * matrix.shape[1])
    for first in range(0, len(rows), 4):
        a, b = _with_coming(rows, first), _with_coming(rows, first + 1)
        c, d = _with_coming(rows, first + 2), _with_coming(rows, first + 3)
        squares = full(0.0)
        of_a = of_b = of_c = of_d = squares, squares
        for start in range(0, matrix.shape[1], LANES):
            x = load(queries, number, start)
            squares = add_product(x, x, squares)
            of_a, of_b = _add_products(x, of_a, matrix, a, start), _add_products(x, of_b, matrix, b, start)
            of_c, of_d = _add_products(x, of_c, matrix, c, start), _add_products(x, of_d, matrix, d, start)
        for place, (xy, yy) in enumerate((of_a, of_b, of_c, of_d)):
            scores[first + place] = exact_score(total(xy), total(squares), total(yy), scoring.cosine)


@helper
def _score(scoring: Scoring, query: Any, number: int, rows: Array) -> None:
    k, scores = scoring.k, scoring.taken[0]
    heap, ceiling = scoring.keys[number * k : (number + 1) * k], ceiling_of(scoring.rules, number)
    _fill_exact(scores, scoring, number, rows)
    for place in range(len(rows)):
        row: Any = np.int64(rows[place])
        require_intact(scoring.matrix, scoring.checksums, row)
        score = scores[place]
        if not query.cutoff <= score <= ceiling:
            continue
        if k:
            query.hits = keep_best(heap, query.hits, sort_key(score, row))
            continue
        if scoring.total[0] < len(scoring.keys):
            scoring.keys[scoring.total[0]], scoring.owners[scoring.total[0]] = sort_key(score, row), number
        else:
            query.least = np.inf  # the search has to start again with more room
        scoring.total[0] += 1
    if k and query.hits == k:
        set_cutoff(query, score_of(~(heap[0] >> 32)))


@subroutine
def settle(scoring: Scoring, query: Any, number: int, held: Shortlists, most_left: int) -> None:
    """Score a query's likeliest rows, which rule out most others, until it has k hits and few enough rows are left."""
    uppers, slots, count = held.uppers[number], held.slots[number], held.counts[number]
    wanted = scoring.k + scoring.k // 5 + 2 if scoring.k else count
    while count > most_left or (count and query.hits < scoring.k):
        shortlist = uppers[: pad(uppers, count)], slots
        bar = bar_for(shortlist[0], query.least, wanted)
        taken = scoring.taken[1][: copy_between(scoring.taken, shortlist, bar, np.float32(np.inf))]
        _score(scoring, query, number, taken[: _admit(scoring, number, taken)])
        count, wanted = copy_between((uppers, slots), shortlist, query.least, bar), 2 * wanted
    held.counts[number] = count
