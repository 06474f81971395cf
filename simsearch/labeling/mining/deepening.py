"""Top-k under a rule that the search does not know, by asking it for ever more hits."""

from collections.abc import Callable

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.search.hits import Hits, best, concatenate

_GROWTH = 5  # of k, from one round to the next
_HIT_BYTES = 400  # of the memory budget, most of which the blocks of vectors take


def best_eligible(
    search: Callable[[Array, int], Hits],
    eligible: Callable[[Hits], Array],
    pending: Array,
    *,
    depth: int,
    spare: int,
    memory: int,
) -> Hits:
    """Return the best `depth` eligible hits of each of the `pending` queries.

    `search(queries, k)` numbers its hits' queries by their places. It is first asked for `spare` more than `depth`.
    """
    query_count, k, found = pending.max(initial=0) + 1, depth + spare, []
    while len(pending):
        short = []
        for start, stop in parallel.spans(len(pending), max(1, memory // _HIT_BYTES // k)):
            queries = pending[start:stop]
            hits = search(queries, k)
            is_short = np.bincount(hits.query, minlength=len(queries)) == k
            hits = hits.take(eligible(hits._replace(query=queries[hits.query])))
            is_short &= np.bincount(hits.query, minlength=len(queries)) < depth
            hits = hits.take(~is_short[hits.query] & (hits.ranks() <= depth))
            found.append(hits._replace(query=queries[hits.query]))
            short.append(queries[is_short])
        pending, k = np.concatenate(short), k * _GROWTH
    return best(concatenate(found), query_count, None)
