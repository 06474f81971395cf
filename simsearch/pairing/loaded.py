"""Rows in memory with their `by` keys, and one search between two such sets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from simsearch.index.keys import Groups
from simsearch.kernels.jit import Array
from simsearch.pairing import distance
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.lists import SAMPLE_QUERIES
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.search.training import train

# Fewer queries than this are scanned exactly in less time than inverted lists take to build.
LEAST_QUERIES_FOR_LISTS = 20_000


@dataclass(eq=False)
class Loaded:
    rows: Rows
    keys: pl.DataFrame | None = None  # the `by` columns, named by position
    by_distance: bool = False  # whether the rows are `distance.as_corpus`
    _corpora: dict[float, Corpus] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Array) -> "Loaded":
        """Return some rows, given in increasing order."""
        if len(rows) == len(self):
            return self
        run = slice(rows[0], rows[-1] + 1) if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else rows
        return Loaded(self.rows.take(run), None if self.keys is None else self.keys[rows], self.by_distance)

    @cached_property
    def _numbering(self) -> Groups | None:
        return None if self.keys is None else Groups(self.keys)

    def _groups_of(self, keys: pl.DataFrame | None) -> Array | None:
        return None if keys is None or self._numbering is None else self._numbering.of(keys)

    @cached_property
    def groups(self) -> Array | None:
        return self._groups_of(self.keys)

    def first_copies(self) -> Array:
        """Return, for each row, the first with the same vector and key; or -1 if it can match nothing."""
        matchable = self.rows.defined if self.groups is None else self.rows.defined & (self.groups >= 0)
        return np.where(matchable, first_copies(self.rows.matrix, self.groups), -1)

    def search(self, queries: "Loaded", *, recall: float = 1.0, **options: Any) -> Hits:
        """Search these rows, each query within its own key. The options are those of `search.run.search`."""
        if not len(self) or not len(queries):
            return Hits.empty()
        if self.keys is not None or (recall not in self._corpora and len(queries) < LEAST_QUERIES_FOR_LISTS):
            recall = 1.0
        rows = distance.as_queries(queries.rows) if self.by_distance else queries.rows
        if recall == 1 and recall not in self._corpora:
            self._corpora[recall] = Corpus(self.rows, groups=self.groups)
        elif recall not in self._corpora:
            drawn = np.random.default_rng(0).permutation(np.flatnonzero(rows.defined))[:SAMPLE_QUERIES]
            sample = None if rows is self.rows else rows.take(drawn)
            self._corpora[recall] = train(self.rows, recall, sample)
        groups = self.groups if queries is self else self._groups_of(queries.keys)
        return search(self._corpora[recall], rows, groups=groups, **options)
