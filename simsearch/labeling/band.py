"""Top-k under a ceiling, where so many rows lie above it that asking the search for all of them would cost more."""

from collections.abc import Callable

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.selection import rescore
from simsearch.search.hits import Hits, best, concatenate

MOST_QUERIES_AT_ONCE = 128


def exact_scores(queries: Array, query_rows: Array, matrix: Array, rows: Array) -> Array:
    """Return the cosine that a search reports for each of these pairs."""
    scores, no_cutoffs = np.ones(len(rows), np.float32), np.full(len(queries), -np.inf, np.float32)
    if len(rows):
        pairs = query_rows.astype(np.int64), rows.astype(np.int64)
        rescore(*pairs, scores, frozen(queries), frozen(matrix), True, no_cutoffs)
    return scores


def search_band(
    queries: Array,
    matrix: Array,
    k: int,
    floors: Array,
    ceilings: Array,
    allowed: Callable[[int], Array],
    most_bytes: int,
) -> Hits:
    """Return each unit query's best `k` rows with a score from its floor to its ceiling, among `allowed(query)`."""
    # How far a float32 product of unit vectors, summed in any order, can be from the reported score.
    slack = np.float32((matrix.shape[1] + 8) * 2.0**-23)

    def candidates(query: int, scores: Array) -> Array:
        in_band = allowed(query) & (scores <= ceilings[query] + slack) & (scores >= floors[query] - slack)
        certain = scores[in_band & (scores <= ceilings[query] - slack)]
        if len(certain) > k:
            certain.partition(-k)
            in_band &= scores >= certain[-k] - 2 * slack
        return np.flatnonzero(in_band)

    def scan(span: tuple[int, int]) -> Hits:
        start, stop = span
        found = [candidates(query, scores) for query, scores in enumerate(queries[start:stop] @ matrix.T, start)]
        owners, rows = np.repeat(np.arange(start, stop), list(map(len, found))), np.concatenate(found)
        scores = exact_scores(queries, owners, matrix, rows)
        hits = Hits(owners - start, rows, scores).take((scores >= floors[owners]) & (scores <= ceilings[owners]))
        hits = best(hits, stop - start, k)
        return hits._replace(query=hits.query + start)

    at_once = most_bytes // (4 * len(matrix) * parallel.thread_count())
    return concatenate(parallel.run(scan, parallel.spans(len(queries), max(1, min(at_once, MOST_QUERIES_AT_ONCE)))))
