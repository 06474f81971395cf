"""Inverted lists, and the measurements that say how many of them a search must probe."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus, Slots
from simsearch.search.hits import ranks_of
from simsearch.search.router import Router
from simsearch.search.rows import Rows

SAMPLE_QUERIES = 2000
DEPTH = 128  # neighbours measured per sample query: k = 100, with a fifth of the rows removed
_STANDARD_ERRORS = 2.5
_MOST_PROBED_SHARE = 0.5  # past this, an exact scan is as fast


class Evidence(NamedTuple):
    """True hits of sample queries, in a search's order, each with the number of probes that finds it."""

    query: Array
    score: Array
    needed: Array

    def take(self, which: Array) -> "Evidence":
        return Evidence(self.query[which], self.score[which], self.needed[which])

    def recalls(self, probes: int) -> tuple[Array, Array]:
        """Return the recall and the number of true hits, for each query that has any."""
        true = np.bincount(self.query)
        return np.bincount(self.query, self.needed <= probes)[true > 0] / true[true > 0], true[true > 0]

    def probes_for(self, recall: float) -> int | None:
        """Return the fewest probes whose mean recall clears the target by a margin; None if the sample is too small."""

        def enough(probes: int) -> bool:
            recalls, true = self.recalls(probes)
            over_hits = (recalls * true).sum() / true.sum()
            recalls = np.append(recalls, 0.0)  # one imagined failure keeps a small, lucky sample from passing
            margin = _STANDARD_ERRORS * recalls.std() / math.sqrt(len(recalls))
            return bool(min(recalls.mean(), over_hits) - margin >= recall)

        most = int(self.needed.max(initial=0))
        return bisect_left(range(most + 1), True, lo=1, key=enough) if most and enough(most) else None


class Lists:
    def __init__(self, centroids: Array, evidence: Evidence, recall: float, trained_rows: int) -> None:
        self.centroids, self.evidence, self.recall = centroids, evidence, recall
        self.trained_rows = trained_rows  # how many rows there were when the evidence was gathered
        self.router = Router(centroids)
        self.probes = lru_cache(maxsize=64)(self._probes)

    def __reduce__(self) -> tuple[object, ...]:
        return Lists, (self.centroids, self.evidence, self.recall, self.trained_rows)

    @property
    def nbytes(self) -> int:
        return int(self.centroids.nbytes * 5 // 4 + sum(array.nbytes for array in self.evidence))

    def worthwhile(self, probes: int | None) -> int | None:
        return probes if probes is not None and probes <= _MOST_PROBED_SHARE * len(self.centroids) else None

    def _probes(self, k: int | None, threshold: float | None) -> int | None:
        """Return the probes that a search needs; None if it goes deeper than was measured, or should be exact."""
        evidence, ranks = self.evidence, ranks_of(self.evidence.query)
        if not len(ranks):
            return None
        wanted = ranks <= min(k or DEPTH, DEPTH)
        if threshold is not None:
            # Where few queries reach the threshold, lower it until enough do: farther rows are harder to find.
            best_scores = np.sort(evidence.score[ranks == 1])[::-1]
            enough_queries = max(500, int(8 / (1 - self.recall)))
            wanted &= evidence.score >= min(threshold, float(best_scores[:enough_queries][-1]))
        if k is None or k > DEPTH:
            cut_short = np.count_nonzero(wanted & (ranks == ranks.max()))
            if cut_short > np.count_nonzero(ranks == 1) * (1 - self.recall):
                return None
        return self.worthwhile(evidence.take(wanted).probes_for(self.recall))

    def measured_recall(self, k: int) -> float:
        probes = self.probes(k, None)
        if probes is None:
            return 1.0
        return float(self.evidence.take(ranks_of(self.evidence.query) <= k).recalls(probes)[0].mean())


class ListedCorpus(Corpus):
    """A corpus whose groups are inverted lists, of which a search may visit only the nearest."""

    def __init__(self, rows: Rows, groups: Array | Slots, lists: Lists) -> None:
        super().__init__(rows, groups)
        self.lists = lists

    def __reduce__(self) -> tuple[object, ...]:
        return ListedCorpus, (self.rows, Slots(self.order, self.bounds), self.lists)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.lists.nbytes


def lists_of(corpus: Corpus) -> Lists | None:
    return corpus.lists if isinstance(corpus, ListedCorpus) else None
