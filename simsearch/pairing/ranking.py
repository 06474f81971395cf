"""What counts as a match in `join` and `pairs`: the best k or a threshold, mutual or not, and re-ranked or not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from simsearch.errors import Option, OptionError
from simsearch.jobs.job import Job, JobOptions
from simsearch.measures.base import Measure
from simsearch.measures.plain import Cosine, Dot
from simsearch.options import whole_number
from simsearch.pairing.partitioned import PartitionedSearch
from simsearch.pairing.sides import Side, VectorBlock, closeness_between, compare
from simsearch.pairing.symmetric import best_among_others
from simsearch.pairing.table_search import Matches, TableSearch
from simsearch.search.comparison import FIRST, SECOND, Comparison, check_measure
from simsearch.search.driver import ResultLimit, Scope, Wanted
from simsearch.search.hits import Hits, best, merge
from simsearch.search.training import check_recall
from simsearch.tables.blocks import Columns

_MOST_EXPECTED_HITS = 4096  # per row, where a threshold may leave far fewer than k


class RankingOptions(JobOptions, total=False):
    k: int | None
    threshold: float | None
    by: Columns
    mutual: bool
    measure: Measure | None
    candidates: int | None
    recall: float
    score: str
    max_pairs: int | None


@dataclass(frozen=True)
class Ranking:
    k: int | None
    threshold: float | None
    mutual: bool
    measure: Measure
    candidates: int | None
    recall: float

    @classmethod
    def checked(
        cls,
        k: int | None,
        threshold: float | None,
        mutual: bool,
        measure: object,
        candidates: int | None,
        recall: float,
    ) -> Self:
        k = whole_number("k", k) if k is not None else 1 if mutual else None
        candidates = None if candidates is None else whole_number("candidates", candidates, least=k or 1)
        return cls(k, threshold, bool(mutual), check_measure(measure), candidates, check_recall(recall))


class RankedSearch:
    """The left rows' matches among the right ones; or, if the two sides are one, among the other rows."""

    def __init__(self, job: Job, ranking: Ranking, left: Side, right: Side) -> None:
        self._job, self._ranking, self._left, self._right = job, ranking, left, right
        # The two differ under `candidates`: one finds the shortlist, and the other gives the reported scores.
        self._searched = self.comparison = compare(job, ranking.measure, left, right)
        if ranking.candidates is not None and (self.comparison.is_cosine or ranking.measure == Dot()):
            raise OptionError(
                Option("candidates"), " re-ranks the nearest rows by another measure; this one finds them itself"
            )
        if (ranking.candidates or 0) >= max(left.table.rows, right.table.rows):
            self._ranking = ranking = replace(ranking, candidates=None)  # every row is a candidate
        if ranking.candidates is not None:
            self._searched = compare(job, ranking.measure.shortlist_measure() or Cosine(), left, right)
            self.comparison = Comparison(ranking.measure, left.type.width or 1, screened=False)
        self._threshold = None if ranking.threshold is None else self.comparison.threshold(ranking.threshold)
        self._k = None if ranking.k is None or ranking.k >= max(left.table.rows, right.table.rows) else ranking.k
        job.depends_on(ranking.k, ranking.threshold, ranking.candidates, ranking.recall, ranking.mutual)
        # Within one table a row is the second operand of those before it.
        self._forward = self._search(left, right, SECOND if left is right else FIRST, "search")

    def _search(self, queries: Side, corpus: Side, operand: int, name: str) -> TableSearch:
        ranking = self._ranking
        hits_per_row = ranking.candidates or ranking.k or 1
        if ranking.threshold is not None and not ranking.mutual and ranking.candidates is None:
            hits_per_row = min(hits_per_row, _MOST_EXPECTED_HITS)  # the result's limit bounds the memory
        # A mutual pair has to be found from both its ends.
        recall = (1 + ranking.recall) / 2 if ranking.mutual else ranking.recall
        return PartitionedSearch(
            self._job, self._searched, queries, corpus, recall, operand=operand, hits_per_row=hits_per_row, name=name
        )

    def report_undefined(self) -> None:
        self._forward.report_undefined()

    def _one_way(self, search: TableSearch, limit: ResultLimit, scope: Scope = "any") -> Matches:
        candidates = self._ranking.candidates
        wanted = Wanted(self._k, self._threshold, scope) if candidates is None else Wanted(candidates, None, scope)
        if scope == "others" and self._searched.metric in ("cosine", "dot"):
            wanted = wanted._replace(method=best_among_others)
        if candidates is None:
            yield from search.matches(wanted, limit)
            return
        for block, hits in search.matches(wanted, ResultLimit(None)):
            hits = self._reranked(search, block, hits)
            limit.add(len(hits.row))
            yield block, hits

    def _refuse_early(self, limit: ResultLimit, least_pairs: Callable[[int, int, int], int]) -> None:
        """With k alone, no search is needed to know `least_pairs(k, defined left rows, defined right rows)`."""
        search, k = self._forward, self._k or max(self._left.table.rows, self._right.table.rows)
        if self._threshold is not None or self._left.keys or self.comparison.form is None or limit.left is None:
            return
        if least_pairs(k, self._left.table.rows, self._right.table.rows) > limit.left:
            sides = search.blocks, search.corpus_blocks
            defined = (sum(len(block) - block.load().rows.undefined for block in blocks) for blocks in sides)
            limit.require_room(least_pairs(k, *defined))

    def _reranked(self, search: TableSearch, block: VectorBlock, hits: Hits) -> Hits:
        closeness, own_rows = np.empty(len(hits.row), np.float32), hits.query + block.start
        goes_first = np.full(len(own_rows), search.operand == FIRST)
        if self._left is self._right:  # the earlier row is the first operand
            goes_first = own_rows < hits.row
        for chosen, first, second in ((goes_first, own_rows, hits.row), (~goes_first, hits.row, own_rows)):
            pairs = self._left, first[chosen], self._right, second[chosen]
            closeness[chosen] = closeness_between(self._job, self.comparison, *pairs)
        passes = closeness >= np.float64(-np.inf if self._threshold is None else self._threshold)
        return best(hits._replace(score=closeness).take(passes), len(block), self._k)

    def across(self, limit: ResultLimit) -> Matches:
        """Yield the matches between two tables."""
        if not self._ranking.mutual:
            self._refuse_early(limit, lambda k, left, right: left * min(k, right))
            yield from self._one_way(self._forward, limit)
            return
        # In any matrix, k times k entries are among the best k of both their row and their column.
        self._refuse_early(limit, lambda k, left, right: min(k, left) * min(k, right))
        # A match is mutual if it is no worse than the last of the right row's own best.
        last_scores = np.full(self._right.table.rows, np.inf, np.float32)
        last_rows = np.full(self._right.table.rows, -1, np.int64)
        for block, hits in self._one_way(self._search(self._right, self._left, SECOND, "backward"), ResultLimit(None)):
            last = hits.take(np.diff(hits.query, append=-1) != 0)
            last_scores[last.query + block.start], last_rows[last.query + block.start] = last.score, last.row
        for block, hits in self._one_way(self._forward, ResultLimit(None)):
            bar, is_early_enough = last_scores[hits.row], hits.query + block.start <= last_rows[hits.row]
            mutual = hits.take((hits.score > bar) | ((hits.score == bar) & is_early_enough))
            limit.add(len(mutual.row))
            yield block, mutual

    def earlier(self, limit: ResultLimit) -> Matches:
        """Yield each row's matches among the rows before it."""
        return self._one_way(self._forward, limit, "earlier")

    def others(self, limit: ResultLimit) -> Matches:
        """Yield each row's matches among all the other rows. Under `mutual`, the caller picks and counts the pairs."""
        if self._ranking.mutual:
            self._refuse_early(limit, lambda k, rows, _same: min(k, rows - 1) ** 2)
            limit = ResultLimit(None)
        self._refuse_early(limit, lambda k, rows, _same: rows * min(k, rows - 1))
        if self._searched.symmetric:
            yield from self._one_way(self._forward, limit, "others")
            return
        later = self._one_way(self._search(self._left, self._left, FIRST, "later"), ResultLimit(None), "later")
        for (block, before), (_same, after) in zip(self.earlier(ResultLimit(None)), later, strict=True):
            hits = merge([before, after], len(block), self._k)
            limit.add(len(hits.row))
            yield block, hits
