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
from simsearch.search.hits import Hits
from simsearch.search.lists import DEPTH, SAMPLE_QUERIES, Evidence, ListedCorpus, Lists
from simsearch.search.router import Router
from simsearch.search.rows import Rows
from simsearch.search.run import search

FEWEST_ROWS = 20_000  # fewer distinct rows are searched exactly
_ROWS_PER_LIST = (16, 16, 24, 32, 48, 64)  # in each round of k-means but the last, which takes all rows
# A neighbour this much nearer than the corpus's spread is a near-copy of the query, which an unseen query may not have.
_NEAR_COPY = 0.03


def check_recall(recall: float) -> float:
    if not 0 < finite_number("recall", recall) <= 1:
        raise OptionError(f"recall must be above 0 and at most 1; found {recall!r}")
    return float(recall)


def list_count(rows: int) -> int:
    return 64 * round(2.5 * math.sqrt(rows) / 64)


def train(rows: Rows, recall: float, sample: Rows | None) -> Corpus:
    """Return a corpus with inverted lists that reach `recall`, or an exact one where lists would not help."""
    if check_recall(recall) == 1 or len(rows) < FEWEST_ROWS:
        return Corpus(rows)
    # Copies would crowd both the clustering and the measured neighbours, and are found together anyway.
    firsts = first_copies(rows.matrix)
    is_distinct = rows.defined & (firsts == np.arange(len(rows)))
    distinct = np.flatnonzero(is_distinct).astype(np.int32)
    if len(distinct) < FEWEST_ROWS:
        return Corpus(rows)

    count, shuffled = list_count(len(distinct)), np.random.default_rng(0).permutation(distinct)
    held_out, others = shuffled[:SAMPLE_QUERIES], shuffled[SAMPLE_QUERIES:]
    rounds = [*(np.sort(others[: count * size]) for size in _ROWS_PER_LIST), np.sort(others)]
    with progress("Building inverted lists", sum(map(len, rounds)) * 1.3) as advance:
        groups = np.full(len(rows), -1, np.int32)
        router, groups[rounds[-1]] = _cluster(rows.matrix, rounds, count, advance)
        groups[held_out] = _assign(router, rows.matrix, held_out, advance)
        corpus = ListedCorpus(rows, groups[firsts], Lists(router.centroids, Evidence(*Hits.empty()), recall, len(rows)))
        if sample is None:
            evidence = _measure(corpus, router, rows.take(held_out), is_distinct, held_out)
        else:
            evidence = _measure(corpus, router, sample, is_distinct, None)
    corpus.lists = Lists(router.centroids, evidence, recall, len(rows))
    return corpus if corpus.lists.probes(1, None) else Corpus(rows)


def _assign(router: Router, matrix: Array, rows: Array, advance: Callable[[float], None]) -> Array:
    def assign(span: tuple[int, int]) -> Array:
        nearest = router.nearest(frozen(matrix.take(rows[slice(*span)], axis=0)), 1)[:, 0]
        advance(len(nearest))
        return nearest

    return np.concatenate(parallel.run(assign, parallel.spans(len(rows), 1024)))


def _router(matrix: Array, rows: Array, labels: Array, count: int, random: np.random.Generator) -> Router:
    """Return the direction of each list's mean. An empty list starts again from a random row."""

    def add(span: tuple[int, int]) -> Array:
        sums = np.zeros((count, matrix.shape[1]))
        add_rows(sums, matrix, rows[slice(*span)], labels[slice(*span)])
        return sums

    half = len(rows) // 2  # fixed, so that the sums do not depend on the threads
    sums = np.add(*parallel.run(add, [(0, half), (half, len(rows))]))
    empty = np.bincount(labels, minlength=count) == 0
    sums[empty] = matrix[random.choice(rows, np.count_nonzero(empty))]
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return Router(np.divide(sums, lengths, out=sums, where=lengths > 0).astype(np.float32))


def _cluster(matrix: Array, rounds: list[Array], count: int, advance: Callable[[float], None]) -> tuple[Router, Array]:
    """Spherical k-means, with a round for each set of rows. Return the last round's lists too."""
    random = np.random.default_rng(0)
    labels = np.arange(count)
    router = _router(matrix, random.choice(rounds[0], count, replace=False), labels, count, random)
    for rows in rounds:
        labels = _assign(router, matrix, rows, advance)
        router = _router(matrix, rows, labels, count, random)
    return router, labels


def _measure(corpus: Corpus, router: Router, queries: Rows, is_distinct: Array, own_rows: Array | None) -> Evidence:
    """Search exactly, and note how many probes each true neighbour needs."""
    depth = DEPTH if own_rows is None else DEPTH + 32
    allowed = None if is_distinct.all() else is_distinct
    hits = search(corpus, queries, k=depth, allowed=allowed, skip=own_rows, exact=True)
    if own_rows is not None and queries.metric == "cosine":
        spread = 1 - float(np.square(queries.matrix.mean(axis=0, dtype=np.float64)).sum())
        hits = hits.take(1 - hits.score > _NEAR_COPY * spread)
    hits = hits.take(hits.ranks() <= DEPTH)
    needed = router.probes_to_reach(queries.matrix, hits.query, corpus.groups()[hits.row])
    return Evidence(hits.query.astype(np.int32), hits.score, needed)
