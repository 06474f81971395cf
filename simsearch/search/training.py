"""Building inverted lists for a recall target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.errors import Option, OptionError
from simsearch.kernels.jit import Array
from simsearch.kernels.quantise import HUGE
from simsearch.kernels.storing import move_rows
from simsearch.options import finite_number
from simsearch.progress import progress
from simsearch.search.driver import ResultLimit, Wanted, search_all
from simsearch.search.hits import Hits, concatenate
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.kmeans import directions, kmeans, nearest_centroids
from simsearch.search.lists import ListedCorpus, Lists
from simsearch.search.reach import MOST_HITS, THINNING, Evidence, fit_rules, surely_reached
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.search.sign_codes import code_lists

SAMPLE_QUERIES = 2000
FEWEST_ROWS = 20_000  # fewer rows are searched exactly
_ROWS_PER_LIST, _FEWEST_ROWS_PER_LIST = 64, 12  # in the sample that is clustered
_SAMPLE_BYTES, _SAMPLE_SHARE = 256 << 20, 0.02  # it may take either
# A neighbour this much nearer than the corpus's spread is a near-copy of the query, which an unseen query may not have.
_NEAR_COPY = 0.03
_LISTS_SHARE = 0.85  # of the hits that may be missed, those that may lie in lists and panels that are not scanned
_MOST_LOOSENING = 1.8  # rules may be fitted for this many times the misses, if real searches still reach the target
_AT_CUTOFF_MISSES = 2.0  # the codes may lose a row just at the cut-off this many times as often; few hits lie there
_BLOCK_BYTES, _COPIED_BLOCK_BYTES = 96 << 20, 32 << 20  # rows from a file are copied


def check_recall(recall: float) -> float:
    if not 0 < finite_number("recall", recall) <= 1:
        raise OptionError(Option("recall"), f" must be above 0 and at most 1; found {recall!r}")
    return float(recall)


def list_count(rows: int) -> int:
    return 64 * round(1.25 * math.sqrt(rows) / 64)


def train_lists(rows: Rows, recall: float, sample: Rows | None, memory: int | None = None) -> Lists | None:
    """Return inverted lists that reach `recall`, or None where the search should be exact. `memory` is a budget."""
    if check_recall(recall) == 1 or len(rows) - rows.undefined < FEWEST_ROWS:
        return None
    shuffled = _shuffled(rows)
    count = list_count(len(shuffled))
    size = min(count * _ROWS_PER_LIST, int(max(_SAMPLE_BYTES / (4 * rows.width), _SAMPLE_SHARE * len(rows))))
    if memory is not None:  # clustering holds the sample up to three times over
        size = min(size, max(count * _FEWEST_ROWS_PER_LIST, memory // (3 * 4 * rows.width)))
    with progress("Building inverted lists", 2 * size + len(rows)) as advance:
        clustered = _directions(rows.take(shuffled[SAMPLE_QUERIES:][:size]))
        clustered = clustered.take(clustered.defined) if clustered.undefined else clustered
        centroids = kmeans(clustered, count, rounds=1, advance=lambda share: advance(2 * size * share))
        del clustered
        if not len(centroids):
            return None
        centroids, lists = _assign(rows, centroids, shuffled[:SAMPLE_QUERIES], advance)
    return lists_around(rows, centroids, lists, recall, sample, memory)


def _directions(rows: Rows) -> Rows:
    return rows if rows.metric == "cosine" else directions(rows.matrix)


def _spans(rows: Rows) -> list[tuple[int, int]]:
    block_bytes = _COPIED_BLOCK_BYTES if len(rows.checksums) else _BLOCK_BYTES
    return parallel.spans(len(rows), max(1, block_bytes // (4 * rows.width)))


def _assign(rows: Rows, centroids: Array, held_out: Array, advance: Callable[[float], None]) -> tuple[Array, Array]:
    """Put each row in its nearest list. Return the directions of the lists' means, and each row's list or -1."""
    lists, sums = np.where(rows.defined, np.int32(0), np.int32(-1)), centroids.astype(np.float64)
    for start, stop in _spans(rows):
        block = _directions(rows.take(slice(start, stop)))
        nearest = nearest_centroids(centroids, block)
        lists[start + nearest.query] = nearest.row
        counted = nearest.take(~np.isin(start + nearest.query, held_out))
        move_rows(sums, block.matrix, counted.query, np.full(len(counted.row), -1), counted.row)
        advance(stop - start)
    return directions(sums).matrix, lists


def _shuffled(rows: Rows) -> Array:
    """Return the defined rows in a fixed random order. The first are held out of the clustering, to measure with."""
    return np.random.default_rng(0).permutation(np.flatnonzero(rows.defined).astype(np.int32))


def lists_around(
    rows: Rows, centroids: Array, lists: Array, recall: float, sample: Rows | None, memory: int | None = None
) -> Lists | None:
    """Given each row's list, code the rows and measure how far a search must probe."""
    with progress("Coding rows and measuring recall", 3 * len(rows) + 2 * len(rows) // THINNING) as advance:
        arrays = code_lists(rows, centroids, lists, advance)
        if not np.nanmax(np.abs(arrays["weights"])) < HUGE:  # such rows' estimates could overflow
            return None
        shuffled = _shuffled(rows)
        held_out = shuffled[:SAMPLE_QUERIES].astype(np.int64)
        queries, own_rows = (rows.take(held_out), held_out) if sample is None else (sample, None)
        spans = _spans(rows)
        true = _true_hits([_Block(rows, slice(*span), advance) for span in spans], queries, own_rows)
        few = np.array_split(np.sort(shuffled[::-THINNING]), -(-len(spans) // THINNING))
        thinned = _true_hits([_Block(rows, numbers, advance) for numbers in few], queries, own_rows)
    told = [hits if sample is not None else _without_near_copies(hits, queries) for hits in (true, thinned)]
    shallow, deep = (_evidence(Lists(arrays), queries, hits) for hits in told)
    if not (len(shallow.score) and len(deep.score)):
        return None

    counts, tenth = np.bincount(true.query, minlength=len(queries)).clip(max=10), true.kth_scores(len(queries), 10)

    def recalls_with(settings: dict[str, Array]) -> Array:
        hits = _best_ten(ListedCorpus(rows, Lists(arrays | settings)), queries, own_rows, memory)
        found = np.bincount(hits.query, hits.score >= tenth[hits.query], len(queries))
        recalls: Array = found[counts > 0] / counts[counts > 0]
        return recalls

    settings = _calibrate(partial(fit_rules, shallow, deep, list_count=len(centroids)), recalls_with, recall)
    return None if settings is None else Lists(arrays | settings)


def _calibrate(
    fit: Callable[[float], dict[str, Array]], recalls_with: Callable[[dict[str, Array]], Array], recall: float
) -> dict[str, Array] | None:
    """Return rules and a margin that reach `recall` in real searches, which the evidence alone cannot promise."""
    # Unlike queries can miss a third more hits than the sample does, so a low target, which saves little, is raised.
    allowed = misses = min(1 - recall, 0.025 + 0.4 * (1 - recall))
    for _ in range(6):
        margin = -NormalDist().inv_cdf(_AT_CUTOFF_MISSES * min(misses, 0.1))
        settings = fit(1 - _LISTS_SHARE * misses) | {"margin": np.array(margin)}
        recalls = recalls_with(settings)
        if surely_reached(recalls) >= recall or recalls.min() == 1:
            break
        misses *= 0.7
    # A search chooses its lists before its cut-off is final, and so may probe well past what the rules need. A far
    # larger surplus is that of easy queries, and is kept for those that are not.
    safe, risky = misses, _MOST_LOOSENING * misses
    for _ in range(5 if 1 - surely_reached(recalls) > 0.4 * misses else 0):
        tried = (safe + risky) / 2
        looser = settings | {"depth_rules": fit(1 - _LISTS_SHARE * tried)["depth_rules"]}
        if surely_reached(looser_recalls := recalls_with(looser)) >= 1 - allowed:
            settings, recalls, safe = looser, looser_recalls, tried
        else:
            risky = tried
    return settings | {"measured_recall": np.array(recalls.mean())} if recalls.mean() >= recall else None


def _best_ten(corpus: ListedCorpus, queries: Rows, own_rows: Array | None, memory: int | None) -> Hits:
    """Each row that is read from a file may map 2 MB around it, so a large file is searched one query at a time."""
    is_large_file = len(corpus.rows.checksums) and corpus.rows.unchecked.nbytes > (memory or 2 * _SAMPLE_BYTES) // 2
    step, found = 1 if is_large_file else len(queries), []
    for start in range(0, len(queries), step):
        some = slice(start, start + step)
        hits = search(corpus, queries.take(some), k=10, skip=None if own_rows is None else own_rows[some])
        found.append(hits._replace(query=hits.query + start))
        corpus.rows.release()
    return concatenate(found)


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


def _evidence(lists: Lists, queries: Rows, true: Hits) -> Evidence:
    """Note where each true hit's list stands among its query's lists."""
    true = true.take((true.ranks() <= MOST_HITS) & np.isfinite(true.score))
    numbers, starts, counts = np.unique(true.query, return_index=True, return_counts=True)
    evidence = Evidence(*(np.full((len(numbers), width), np.nan, np.float32) for width in [MOST_HITS] * 4 + [1]))
    slots = lists.slots_of(true.row)

    def fill(span: tuple[int, int]) -> None:
        own, depths = slice(*span), np.arange(MOST_HITS)
        hits = starts[own, None] + np.minimum(depths, counts[own, None] - 1)  # the last stands in for any missing
        found = lists.nearness(queries.take(numbers[own]).matrix, slots[hits])
        found.of_lists.sort()
        by_query = zip(found.of_lists, found.of_own_lists, strict=True)
        places = np.array([len(ordered) - ordered.searchsorted(needed) for ordered, needed in by_query])
        columns = true.score[hits] / found.lengths[:, None], found.of_own_lists, places, found.of_summaries
        for column, values in zip(evidence, columns, strict=False):
            column[own] = np.where(depths < counts[own, None], values, np.nan)
        evidence.nearest[own] = found.of_lists[:, -1:]

    parallel.run(fill, parallel.spans(len(numbers), 128))
    return evidence
