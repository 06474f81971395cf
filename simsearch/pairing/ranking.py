"""What counts as a match: the options that `join` and `pairs` share, re-ranking by a measure, and mutual matches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import LimitError, OptionError
from simsearch.jobs.job import Job
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.learned import Projection
from simsearch.measures.plain import Cosine, Dot, Euclidean, Manhattan
from simsearch.options import finite_number, whole_number
from simsearch.pairing.limit import PairLimit
from simsearch.pairing.matching import Scope, Wanted, matches
from simsearch.pairing.sides import Side, VectorBlock
from simsearch.search.hits import Hits, best
from simsearch.search.run import cosine_threshold
from simsearch.search.training import check_recall
from simsearch.vectors.arrow import ArrowVectors

LEAST_CANDIDATES, CANDIDATES_PER_MATCH = 100, 10
_SPARE_CANDIDATES = 16
_RESCORED_BYTES = 1 << 20


@dataclass(frozen=True)
class Ranking:
    k: int | None
    threshold: float | None
    recall: float
    mutual: bool
    metric: str  # of the search
    reranker: Measure | None
    candidates: int | None  # as the user gave it

    @classmethod
    def checked(
        cls,
        k: int | None,
        threshold: float | None,
        recall: float,
        mutual: bool,
        measure: Measure | None,
        candidates: int | None,
    ) -> "Ranking":
        if measure is not None and (
            not isinstance(measure, Measure)
            or len(measure.vector_operands) != 2
            or measure.labelled
            or measure.score_shape
        ):
            raise OptionError(f"measure should give one score for two vectors, as Cosine() does; found {measure!r}")
        is_dot = measure == Dot()
        reranker = None if is_dot or isinstance(measure, Cosine | Projection) else measure
        k = whole_number("k", k) if k is not None else 1 if mutual else None
        if candidates is not None:
            if reranker is None:
                raise OptionError("candidates applies only to a measure that re-ranks; this one is searched directly")
            candidates = whole_number("candidates", candidates, least=k or 1)
        if threshold is not None:
            is_cosine = reranker is None and not is_dot
            threshold = cosine_threshold(threshold) if is_cosine else finite_number("threshold", threshold)
        is_distance = isinstance(measure, Euclidean | Manhattan)
        metric = "distance" if is_distance else "dot" if isinstance(measure, Dot) else "cosine"
        return cls(k, threshold, check_recall(recall), bool(mutual), metric, reranker, candidates)

    @property
    def depth(self) -> int | None:
        """Return how many hits the search keeps for each row."""
        if self.reranker is None:
            return self.k
        if self.k and isinstance(self.reranker, Euclidean):  # the search has its order already, but for rounding
            return self.candidates or 2 * self.k + _SPARE_CANDIDATES
        return self.candidates or max(LEAST_CANDIDATES, CANDIDATES_PER_MATCH * (self.k or 0))

    def signed(self, scores: Array) -> Array:
        """Turn a measure's scores into those that hits hold, where the highest is always the best; or back."""
        return scores if self.reranker is None or self.reranker.higher_is_closer else -scores


def _matrix(side: Side, frame: pl.DataFrame) -> Array:
    vectors = ArrowVectors(f"column {side.on!r}", frame.to_series())
    return vectors.block_of_width(0, vectors.rows, side.reading.width).matrix


def _rescored(measure: Measure, left: Side, block: VectorBlock, right: Side, hits: Hits, swapped: Array) -> Array:
    """Return the measure of each hit: of the query and the row, or the other way round where `swapped`."""
    scores = np.empty(len(hits.query), np.float32)
    queries = _matrix(left, block.block.read([left.on]))

    def fill(corpus: Array, places: Array, rows: Array, span: tuple[int, int]) -> None:
        at = places[slice(*span)]
        a, b = queries.take(hits.query[at], axis=0), corpus.take(rows[slice(*span)], axis=0)
        for operands, chosen in (((a, b), ~swapped[at]), ((b, a), swapped[at])):
            if chosen.any():
                with np.errstate(over="ignore"):
                    scores[at[chosen]] = measure(*(operands if chosen.all() else (m[chosen] for m in operands)))

    for places, part, rows in right.table.visit(hits.row, [right.on]):
        spans = parallel.spans(len(places), max(1, _RESCORED_BYTES // queries[0].nbytes))
        parallel.run(partial(fill, _matrix(right, part), places, rows), spans)
    return scores


def _reranked(ranking: Ranking, hits: Hits, scores: Array, corpus_rows: int) -> Hits:
    scores = ranking.signed(scores)
    with np.errstate(over="ignore"):
        least = -np.inf if ranking.threshold is None else ranking.signed(np.array(ranking.threshold, np.float32))
    passing = scores >= least
    query, row, scores = hits.query[passing], hits.row[passing], scores[passing]
    cut_short = ranking.k is None and ranking.candidates is None and corpus_rows > LEAST_CANDIDATES
    if cut_short and np.bincount(query, minlength=1).max() == LEAST_CANDIDATES:
        raise LimitError(
            f"all {LEAST_CANDIDATES} candidates of a row reach the threshold, so it may have more matches; "
            "set candidates to the number to re-rank for each row, or set k"
        )
    return best(Hits(query, row, scores), int(hits.query[-1]) + 1, ranking.k)


def ranked_matches(
    job: Job, left: Side, right: Side, ranking: Ranking, limit: PairLimit, scope: Scope = "any", backward: bool = False
) -> Iterator[tuple[VectorBlock, Hits]]:
    """Like `matches`, under a ranking but for its `mutual`. Scores are `ranking.signed`."""
    job.depends_on(replace(ranking, reranker=None), ranking.depth, ranking.reranker is None, scope)
    stage = "backward" if backward else "search"
    depth = None if ranking.depth is None else max(1, min(ranking.depth, right.table.rows))
    if ranking.reranker is None:
        yield from matches(job, left, right, Wanted(depth, ranking.threshold, ranking.recall, scope), limit, stage)
        return
    for block, hits in matches(job, left, right, Wanted(depth, None, ranking.recall, scope), None, stage):
        if len(hits.query):
            # Within one table the earlier row is the first operand, whichever of the two found the other.
            swapped = np.full(len(hits.row), backward) if scope == "any" else hits.row < hits.query + block.start
            scores = _rescored(ranking.reranker, left, block, right, hits, swapped)
            hits = _reranked(ranking, hits, scores, right.table.rows - (scope != "any"))
        limit.add(len(hits.query))
        yield block, hits


def mutual_matches(
    job: Job, left: Side, right: Side, ranking: Ranking, limit: PairLimit
) -> Iterator[tuple[VectorBlock, Hits]]:
    """Keep those of the `ranked_matches` that are no worse than the last of the right row's own best."""
    last_scores = np.full(right.table.rows, np.inf, np.float32)
    last_rows = np.full(right.table.rows, -1, np.int64)
    for block, hits in ranked_matches(job, right, left, ranking, PairLimit(None), backward=True):
        last = hits.take(np.diff(hits.query, append=-1) != 0)
        last_scores[last.query + block.start], last_rows[last.query + block.start] = last.score, last.row
    for block, hits in ranked_matches(job, left, right, ranking, PairLimit(None)):
        bar, is_early_enough = last_scores[hits.row], hits.query + block.start <= last_rows[hits.row]
        mutual = hits.take((hits.score > bar) | ((hits.score == bar) & is_early_enough))
        limit.add(len(mutual.query))
        yield block, mutual
