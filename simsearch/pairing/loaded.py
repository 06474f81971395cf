"""Rows in memory with their `by` keys, and one search between two such sets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.pairing import distance
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.lists import SAMPLE_QUERIES
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.search.training import train
from simsearch.tables.keys import Groups

# Fewer queries than this are scanned exactly in less time than inverted lists take to build.
LEAST_QUERIES_FOR_LISTS = 20_000


@dataclass(eq=False)
class Loaded:
    rows: Rows
    keys: pl.DataFrame | None = None  # the `by` columns, named by position
    by_distance: bool = False  # search by Euclidean distance, not by the rows' metric
    _corpora: dict[float, Corpus] = field(default_factory=dict, init=False)  # by recall

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Array) -> "Loaded":
        """Return some rows, given in increasing order."""
        if len(rows) == len(self):
            return self
        run = slice(rows[0], rows[-1] + 1) if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else rows
        return Loaded(self.rows.take(run), None if self.keys is None else self.keys[rows], self.by_distance)

    def only(self, chosen: Array) -> "Loaded":
        """Return the same rows, of which only the `chosen` can match. Unlike `take`, this copies no vector."""
        return Loaded(Rows(self.rows.matrix, self.rows.defined & chosen, self.rows.metric), self.keys, self.by_distance)

    @cached_property
    def _numbering(self) -> Groups | None:
        return None if self.keys is None else Groups(self.keys)

    def _groups_of(self, keys: pl.DataFrame | None) -> Array | None:
        return None if keys is None or self._numbering is None else self._numbering.of(keys)

    @cached_property
    def groups(self) -> Array | None:
        return self._groups_of(self.keys)

    def originals(self, threshold: float) -> Array:
        """Return, for each row, the first with the same vector and key; or -1 if it can match nothing."""
        matchable = self.rows.defined & (np.float32(max(threshold, 0)) <= 1)  # no copy reaches a threshold past 1
        if self.groups is not None:
            matchable &= self.groups >= 0
        return np.where(matchable, first_copies(self.rows.matrix, self.groups), -1)

    def _as_searched(self, rows: Rows, *, as_queries: bool) -> Rows:
        if not self.by_distance:
            return rows
        return distance.extended(rows, distance.scale_for(self.rows), as_queries=as_queries)

    def search(self, queries: "Loaded", *, recall: float = 1.0, **options: Any) -> Hits:
        """Search these rows, each query within its own key. The options are those of `search.run.search`."""
        if not len(self) or not len(queries):
            return Hits.empty()
        if self.keys is not None or (recall not in self._corpora and len(queries) < LEAST_QUERIES_FOR_LISTS):
            recall = 1.0
        rows = self._as_searched(queries.rows, as_queries=True)
        if recall not in self._corpora:
            own = self._as_searched(self.rows, as_queries=False)
            if recall == 1:
                self._corpora[recall] = Corpus(own, groups=self.groups)
            else:
                drawn = np.random.default_rng(0).permutation(np.flatnonzero(rows.defined))[:SAMPLE_QUERIES]
                self._corpora[recall] = train(own, recall, None if rows is own else rows.take(drawn))
        groups = self.groups if queries is self else self._groups_of(queries.keys)
        return search(self._corpora[recall], rows, groups=groups, **options)
