"""Top-k under a ceiling, where so many rows lie above it that asking the search for all of them would cost more."""

import math
from collections.abc import Callable

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.selection import rescore
from simsearch.kernels.visits import as_rules
from simsearch.search.hits import Hits, best, concatenate

MOST_QUERIES_AT_ONCE = 256


def exact_scores(queries: Array, query_rows: Array, matrix: Array, rows: Array) -> Array:
    """Return the cosine that a search reports for each of these pairs."""
    scores, no_cutoffs = np.ones(len(rows), np.float32), np.full(len(queries), -np.inf, np.float32)
    if len(rows):
        pairs = query_rows.astype(np.int64), rows.astype(np.int64)
        rescore(*pairs, scores, frozen(queries), frozen(matrix), True, no_cutoffs, as_rules())
    return scores


def search_band(
    queries: Array,
    matrix: Array,
    k: int,
    floors: Array,
    ceilings: Array,
    allowed: Callable[[int, Array], Array],
    most_bytes: int,
) -> Hits:
    """Return each unit query's best `k` rows from its floor to its ceiling. `allowed(query, rows)` is a filter."""
    # How far a float32 product of unit vectors, summed in any order, can be from the reported score.
    slack = np.float32((matrix.shape[1] + 8) * 2.0**-23)

    def candidates(query: int, scores: Array, least: np.float32) -> tuple[Array, np.float32]:
        """Return the rows that may be among the best, and the score that any other would need."""
        rows = np.flatnonzero((scores >= least) & (scores <= ceilings[query] + slack))
        rows = rows[allowed(query, rows)]
        close = scores[rows]
        certain = close[close <= ceilings[query] - slack]
        if len(certain) >= k:
            least = max(least, np.partition(certain, -k)[-k] - 2 * slack)
        return rows[close >= least], least

    at_once = max(1, min(most_bytes // (4 * len(matrix)), MOST_QUERIES_AT_ONCE, len(queries)))
    products, parts = np.empty((at_once, len(matrix)), np.float32), []
    preview = math.isqrt(k * len(matrix))  # rows whose k-th best rules out most of the rest
    for start, stop in parallel.spans(len(queries), at_once):
        np.matmul(queries[start:stop], matrix.T, out=products[: stop - start])
        found = []
        for query, scores in zip(range(start, stop), products, strict=False):
            least = candidates(query, scores[:preview], floors[query] - slack)[1]
            found.append(candidates(query, scores, least)[0])
        owners, rows = np.repeat(np.arange(start, stop), list(map(len, found))), np.concatenate(found)
        scores = exact_scores(queries, owners, matrix, rows)
        hits = Hits(owners - start, rows, scores).take((scores >= floors[owners]) & (scores <= ceilings[owners]))
        hits = best(hits, stop - start, k)
        parts.append(hits._replace(query=hits.query + start))
    return concatenate(parts)
