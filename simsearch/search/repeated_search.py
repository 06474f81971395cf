"""Searching more than once: deeper, under a rule that the search does not know; or in pieces, to bound the memory."""

from collections.abc import Callable, Iterator

import numpy as np

from simsearch import parallel
from simsearch.errors import LimitError
from simsearch.kernels.jit import Array
from simsearch.search.hits import Hits, best, concatenate

MOST_HITS_AT_ONCE = 1 << 21
_GROWTH = 5  # of k, from one round to the next


def best_surviving(
    search: Callable[[Array, int], Hits],
    survivors: Callable[[Hits], Hits],
    pending: Array,
    *,
    k: int,
    first_depth: int,
    least_needed: Callable[[Array, Array], Array] | None = None,
    most_hits: int = MOST_HITS_AT_ONCE,
) -> Hits:
    """Return the best `k` surviving hits of each of the `pending` queries, which must be ascending.

    `search(queries, depth)` finds the best hits of some of them, and `survivors` drops those that break the rule. It
    may also score them anew and sort them again. `least_needed(queries, new scores)` then says which searched score
    a row needs in order to reach a new one.
    """
    query_count, depth, found = int(pending.max(initial=0)) + 1, first_depth, []
    while len(pending):
        unsettled = []
        for start, stop in parallel.spans(len(pending), max(1, most_hits // depth)):
            hits = search(pending[start:stop], depth)
            last = hits.take(hits.ranks() == depth)  # a query with fewer hits has seen every row
            hits = survivors(hits)
            ranks = hits.ranks()
            kth = hits.take(ranks == k)
            is_open = ~np.isin(last.query, kth.query)
            if least_needed is not None:
                scores = kth.score[np.searchsorted(kth.query, last.query[~is_open])]
                is_open[~is_open] = last.score[~is_open] >= least_needed(last.query[~is_open], scores)
            unsettled.append(last.query[is_open])
            found.append(hits.take((ranks <= k) & ~np.isin(hits.query, unsettled[-1])))
        pending, depth = np.concatenate(unsettled), depth * _GROWTH
    return best(concatenate(found), query_count, None)


def in_pieces(search: Callable[[Array, int | None], Hits], queries: Array) -> Iterator[Hits]:
    """Yield `search(some queries, max_hits)` for all the queries in order, in pieces that have few enough hits."""
    step = len(queries)
    while len(queries):
        try:
            hits = search(queries[:step], MOST_HITS_AT_ONCE if step > 1 else None)
        except LimitError:
            if step == 1:
                raise
            step = -(-step // 8)
        else:
            yield hits
            queries = queries[step:]
            step *= 2 if 4 * len(hits.row) < MOST_HITS_AT_ONCE else 1
