"""Building inverted lists for a recall target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.errors import Option, OptionError
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.quantise import HUGE
from simsearch.kernels.storing import add_rows
from simsearch.options import finite_number
from simsearch.progress import progress
from simsearch.search.driver import ResultLimit, Wanted, search_all
from simsearch.search.hits import Hits
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.lists import ListedCorpus, Lists
from simsearch.search.reach import MOST_HITS, THINNING, Evidence, fit_rules, surely_reached
from simsearch.search.router import Router
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.search.sign_codes import code_lists

SAMPLE_QUERIES = 2000
FEWEST_ROWS = 20_000  # fewer rows are searched exactly
_ROWS_PER_LIST = (16, 16, 24, 32, 48, 64)  # in each round of k-means but the last, which takes all rows
# A neighbour this much nearer than the corpus's spread is a near-copy of the query, which an unseen query may not have.
_NEAR_COPY = 0.03
_CODES_SHARE = 0.15  # of the hits that may be missed, those expected to be lost to the codes and not to unprobed lists
_BLOCK_BYTES = 64 << 20


def check_recall(recall: float) -> float:
    if not 0 < finite_number("recall", recall) <= 1:
        raise OptionError(Option("recall"), f" must be above 0 and at most 1; found {recall!r}")
    return float(recall)


def list_count(rows: int) -> int:
    return 64 * round(2.5 * math.sqrt(rows) / 64)


def train_lists(rows: Rows, recall: float, sample: Rows | None) -> Lists | None:
    """Return inverted lists that reach `recall`, or None where the search should be exact."""
    if check_recall(recall) == 1 or len(rows) - rows.undefined < FEWEST_ROWS:
        return None
    shuffled = _shuffled(rows)
    count, held_out, others = list_count(len(shuffled)), shuffled[:SAMPLE_QUERIES], shuffled[SAMPLE_QUERIES:]
    rounds = [*(np.sort(others[: count * size]) for size in _ROWS_PER_LIST), np.sort(others)]
    with progress("Building inverted lists", sum(map(len, rounds))) as advance:
        lists = np.full(len(rows), -1, np.int32)
        router, lists[rounds[-1]] = _cluster(rows.matrix, rounds, count, advance)
        lists[held_out] = _assign(router, rows.matrix, held_out, advance)
    return lists_around(rows, router.centroids, lists, recall, sample)


def _shuffled(rows: Rows) -> Array:
    """Return the defined rows in a fixed random order. The first are held out of the clustering, to measure with."""
    return np.random.default_rng(0).permutation(np.flatnonzero(rows.defined).astype(np.int32))


def lists_around(rows: Rows, centroids: Array, lists: Array, recall: float, sample: Rows | None) -> Lists | None:
    """Given each row's list, code the rows and measure how far a search must probe."""
    with progress("Coding rows and measuring recall", 3 * len(rows) + 2 * len(rows) // THINNING) as advance:
        arrays = code_lists(rows, centroids, lists, advance)
        if not np.nanmax(np.abs(arrays["weights"])) < HUGE:  # such rows' estimates could overflow
            return None
        shuffled = _shuffled(rows)
        own_rows = shuffled[:SAMPLE_QUERIES].astype(np.int64) if sample is None else None
        queries = sample if own_rows is None else rows.take(own_rows)
        spans = parallel.spans(len(rows), max(1, _BLOCK_BYTES // (4 * rows.width)))
        true = _true_hits([_Block(rows, slice(*span), advance) for span in spans], queries, own_rows)
        few = np.array_split(np.sort(shuffled[::-THINNING]), -(-len(spans) // THINNING))
        thinned = _true_hits([_Block(rows, numbers, advance) for numbers in few], queries, own_rows)
    told = [hits if sample is not None else _without_near_copies(hits, queries) for hits in (true, thinned)]
    evidence = [_evidence(Lists(arrays), lists, queries, hits) for hits in told]
    if not all(len(part.score) for part in evidence):
        return None

    # The codes' share of the misses depends on the data, so search for real, and aim higher if that falls short.
    counts, tenth = np.bincount(true.query, minlength=len(queries)).clip(max=10), true.kth_scores(len(queries), 10)
    for misses in (1 - recall) * 0.7 ** np.arange(6):
        arrays |= fit_rules(*evidence, 1 - (1 - _CODES_SHARE) * misses, len(centroids))
        arrays["margin"] = np.array(max(1.0, -NormalDist().inv_cdf(0.8 * misses)))
        hits = search(ListedCorpus(rows, Lists(arrays)), queries, k=10, skip=own_rows)
        recalls = (
            np.bincount(hits.query, hits.score >= tenth[hits.query], len(queries))[counts > 0] / counts[counts > 0]
        )
        if surely_reached(recalls) >= recall or recalls.min() == 1:
            break
    if recalls.mean() < recall:
        return None
    return Lists(arrays | {"measured_recall": np.array(recalls.mean())})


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


@dataclass
class _Block:
    """A part for the exact search that is read when its turn comes, so that its int8 codes are soon dropped."""

    rows: Rows
    numbers: slice | Array
    advance: Callable[[float], None]
    options: dict[str, Any] = field(default_factory=dict)

    def load(self) -> KeyedRows:
        block = self.rows.take(self.numbers)
        self.advance(2 * len(block))
        return KeyedRows(block)


def _true_hits(blocks: list[_Block], queries: Rows, own_rows: Array | None) -> Hits:
    wanted = Wanted(k=MOST_HITS + 12, skip=own_rows)  # with room for some near-copies
    return search_all(KeyedRows(queries), blocks, wanted, ResultLimit(None))


def _without_near_copies(hits: Hits, queries: Rows) -> Hits:
    if queries.metric != "cosine" or not len(queries):
        return hits
    spread = 1 - float(np.square(queries.matrix.mean(axis=0, dtype=np.float64)).sum())
    return hits.take(1 - hits.score > _NEAR_COPY * spread)


def _evidence(lists: Lists, lists_of_rows: Array, queries: Rows, true: Hits) -> Evidence:
    """Note where each true hit's list stands among its query's lists."""
    true = true.take((true.ranks() <= MOST_HITS) & np.isfinite(true.score))
    numbers, starts, counts = np.unique(true.query, return_index=True, return_counts=True)
    evidence = Evidence(*(np.full((len(numbers), width), np.nan, np.float32) for width in [MOST_HITS] * 3 + [1]))
    owners, depths = np.repeat(np.arange(len(numbers)), counts), true.ranks() - 1

    def fill(span: tuple[int, int]) -> None:
        first, stop = span
        nearness, lengths = lists.nearness(queries.take(numbers[first:stop]).matrix)
        hits = slice(starts[first], starts[stop - 1] + counts[stop - 1])
        own, places = owners[hits] - first, (owners[hits], depths[hits])
        evidence.score[places] = true.score[hits] / lengths[own]
        evidence.nearness[places] = nearness[own, lists_of_rows[true.row[hits]]]
        nearness.sort()
        evidence.nearest[first:stop] = nearness[:, -1:]
        for place, ordered in enumerate(nearness, first):
            needed = evidence.nearness[place, : counts[place]]
            evidence.place[place, : len(needed)] = len(ordered) - ordered.searchsorted(needed)

    parallel.run(fill, parallel.spans(len(numbers), 128))
    return evidence
