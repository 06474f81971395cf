"""Building inverted lists for a recall target."""

import math
from collections.abc import Callable

import numpy as np

from simsearch import parallel
from simsearch.errors import OptionError
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.storing import add_rows
from simsearch.options import finite_number
from simsearch.progress import progress
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.lists import DEPTH, SAMPLE_QUERIES, Evidence, Lists
from simsearch.search.router import Router
from simsearch.search.rows import Rows
from simsearch.search.run import search

FEWEST_ROWS = 20_000  # fewer distinct rows are searched exactly
_ROUNDS, _TRAINING_ROWS_PER_LIST = 10, 64
# A neighbour this much nearer than the corpus's spread is a near-copy of the query, which an unseen query may not have.
_NEAR_COPY = 0.03


def check_recall(recall: float) -> float:
    if not 0 < finite_number("recall", recall) <= 1:
        raise OptionError(f"recall must be above 0 and at most 1; found {recall!r}")
    return float(recall)


def list_count(rows: int) -> int:
    return 64 * round(2.5 * math.sqrt(rows) / 64)


def train(rows: Rows, recall: float, sample: Rows | None) -> Corpus:
    if check_recall(recall) == 1 or len(rows) < FEWEST_ROWS:
        return Corpus(rows)
    # Copies would crowd both the clustering and the measured neighbours, and are found together anyway.
    firsts = first_copies(rows.matrix)
    is_distinct = rows.defined & (firsts == np.arange(len(rows)))
    distinct = np.flatnonzero(is_distinct).astype(np.int32)
    if len(distinct) < FEWEST_ROWS:
        return Corpus(rows)

    random = np.random.default_rng(0)
    count, shuffled = list_count(len(distinct)), random.permutation(distinct)
    held_out = shuffled[:SAMPLE_QUERIES]
    training = np.sort(shuffled[SAMPLE_QUERIES:][: count * _TRAINING_ROWS_PER_LIST])
    with progress("Building inverted lists", (_ROUNDS * len(training) + len(distinct)) * 1.2) as advance:
        router = _cluster(rows.matrix, training, count, random, advance)
        groups = np.full(len(rows), -1, np.int32)
        groups[distinct] = _assign(router, rows.matrix, distinct, advance)
        corpus = Corpus(rows, groups[firsts], group_count=count)
        if sample is None:
            evidence = _measure(corpus, router, rows.take(held_out), is_distinct, held_out)
        else:
            evidence = _measure(corpus, router, sample, is_distinct, None)
    corpus.lists = Lists(router.centroids, evidence, recall, len(rows))
    return corpus if corpus.lists.probes(1, None) else Corpus(rows)


def _assign(router: Router, matrix: Array, rows: Array, advance: Callable[[float], None]) -> Array:
    def assign(span: tuple[int, int]) -> Array:
        nearest = router.nearest(matrix, 1, rows[slice(*span)])[:, 0]
        advance(len(nearest))
        return nearest

    return np.concatenate(parallel.run(assign, parallel.spans(len(rows), 8192)))


def _cluster(
    matrix: Array, rows: Array, count: int, random: np.random.Generator, advance: Callable[[float], None]
) -> Router:
    """Spherical k-means. A list that ends up empty starts again from a random row."""
    sums = np.zeros((count, matrix.shape[1]))
    for remaining in range(_ROUNDS, -1, -1):
        empty = ~sums.any(axis=1)
        sums[empty] = matrix[random.choice(rows, np.count_nonzero(empty), replace=False)]
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        router = Router(np.divide(sums, lengths, out=np.zeros_like(sums), where=lengths > 0).astype(np.float32))
        if remaining:
            sums[:] = 0
            add_rows(sums, frozen(matrix), rows, _assign(router, matrix, rows, advance))
    return router


def _measure(corpus: Corpus, router: Router, queries: Rows, is_distinct: Array, own_rows: Array | None) -> Evidence:
    """Search exactly, and note how many probes each true neighbour needs."""
    depth = DEPTH if own_rows is None else DEPTH + 32
    hits = search(corpus, queries, k=depth, allowed=is_distinct, skip=own_rows, exact=True)
    if own_rows is not None and queries.metric == "cosine":
        spread = 1 - float(np.square(queries.matrix.mean(axis=0, dtype=np.float64)).sum())
        hits = hits.take(1 - hits.score > _NEAR_COPY * spread)
    hits = hits.take(hits.ranks() <= DEPTH)
    needed = router.probes_to_reach(queries.matrix, hits.query, corpus.groups()[hits.row])
    return Evidence(hits.query.astype(np.int32), hits.score, needed)
