"""Rows in memory with their `by` keys, and one search between two such sets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.lists import SAMPLE_QUERIES
from simsearch.search.rows import Rows
from simsearch.search.run import search

# Fewer queries than this are scanned exactly in less time than inverted lists take to build.
LEAST_QUERIES_FOR_LISTS = 20_000


def common_type(left: pl.DataType, right: pl.DataType) -> pl.DataType:
    """Return a type that holds the values of two that `check_comparable` accepts."""
    if left == right or pl.Null in (left, right):
        return right if left == pl.Null else left
    if left.is_integer():
        return pl.Int128() if {left, right} & {pl.UInt64(), pl.Int128()} else pl.Int64()
    return pl.Float64() if left.is_float() else pl.String()


@dataclass(eq=False)
class Loaded:
    rows: Rows
    keys: pl.DataFrame | None = None  # the `by` columns, named by position
    _corpora: dict[float, Corpus] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def load(self) -> "Loaded":
        return self

    def take(self, rows: Array) -> "Loaded":
        """Return some rows, given in increasing order."""
        if len(rows) == len(self):
            return self
        run = slice(rows[0], rows[-1] + 1) if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else rows
        return Loaded(self.rows.take(run), None if self.keys is None else self.keys[rows])

    @cached_property
    def _numbered_keys(self) -> pl.DataFrame:
        assert self.keys is not None
        return self.keys.unique(maintain_order=True).with_row_index("group")

    @cached_property
    def _key_range(self) -> tuple[int, int] | None:
        """Return the bounds of a single key whose integers are close enough together to number the groups."""
        if self.keys is None or self.keys.width > 1 or not (key := self.keys.to_series()).dtype.is_integer():
            return None
        low, high = cast(tuple[int, int], (key.min(), key.max()))
        return (low, high) if key.count() and high - low < 2 * len(key) and abs(low) < 2**62 else None

    def _groups_of(self, keys: pl.DataFrame | None) -> Array | None:
        """Return the group here of each row of `keys`, or -1. As in a join, a null key equals nothing."""
        if keys is None:
            return None
        if self._key_range is not None:
            low, high = self._key_range
            values = keys.to_series().cast(pl.Int64, strict=False).fill_null(low - 1).to_numpy()
            return np.asarray(np.clip(values, low - 1, high + 1) - low)  # one past the last group is an empty one
        known = self._numbered_keys
        if common := {
            name: common_type(dtype, known.schema[name])
            for name, dtype in keys.schema.items()
            if dtype != known.schema[name]
        }:
            keys, known = (frame.cast(pl.Schema(common)) for frame in (keys, known))
        joined = keys.lazy().join(known.lazy(), on=keys.columns, how="left", maintain_order="left")
        return (
            joined.select(pl.col("group").cast(pl.Int64).fill_null(-1)).collect(engine="in-memory")["group"].to_numpy()
        )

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
        if recall == 1 and recall not in self._corpora:
            self._corpora[recall] = Corpus(self.rows, groups=self.groups)
        elif recall not in self._corpora:
            drawn = np.random.default_rng(0).permutation(np.flatnonzero(queries.rows.defined))[:SAMPLE_QUERIES]
            sample = None if queries is self else queries.rows.take(drawn)
            self._corpora[recall] = Corpus.for_recall(self.rows, recall, sample)
        groups = self.groups if queries is self else self._groups_of(queries.keys)
        return search(self._corpora[recall], queries.rows, groups=groups, **options)
