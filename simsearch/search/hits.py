"""A search's result, and the one merge that blocks, threads, segments and shards all use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simsearch.errors import LimitError, Option
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.selection import MOST_ROWS, SHORT_RUN, group_keys, rank_hits, take_best


class Hits(NamedTuple):
    """Matches, sorted by query, then best score, then row."""

    query: Array  # int64
    row: Array  # int64
    score: Array  # float32

    @classmethod
    def empty(cls, count: int = 0) -> "Hits":
        return cls(np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.float32))

    def take(self, which: Array | slice) -> "Hits":
        return Hits(self.query[which], self.row[which], self.score[which])

    def ranks(self) -> Array:
        return ranks_of(self.query)

    def kth_scores(self, query_count: int, k: int | None) -> Array:
        """Return the score that a further row must reach to be among each query's best k."""
        scores = np.full(query_count, -np.inf, np.float32)
        if k is not None:
            kth = np.flatnonzero(self.ranks() == k)
            scores[self.query[kth]] = self.score[kth]
        return scores


def ranks_of(query: Array) -> Array:
    """Return each hit's place among its query's, from 1."""
    ranks = np.empty(len(query), np.uint32)
    rank_hits(ranks, frozen(np.ascontiguousarray(query, np.int64)))
    return ranks


def concatenate(parts: Sequence[Hits]) -> Hits:
    if len(parts) < 2:
        return parts[0] if parts else Hits.empty()
    return Hits(*map(np.concatenate, zip(*parts, strict=True)))


def best(hits: Hits, query_count: int, k: int | None) -> Hits:
    """Sort hits that are in any order, and keep each query's best k."""
    count = len(hits.row)
    k = count if k is None else min(k, count)
    keys, ends = np.empty(count, np.int64), np.zeros(query_count + 1, np.int64)
    if group_keys(keys, ends, *hits, k):
        long_runs = np.flatnonzero(ends[1:] - ends[:-1] > SHORT_RUN)
        for start, stop in zip(ends[long_runs].tolist(), ends[long_runs + 1].tolist(), strict=True):
            keys[start:stop].sort()
    result = Hits.empty(min(count, k * query_count))
    return result.take(slice(take_best(*result, keys, ends, k)))


def merge(parts: Sequence[Hits], query_count: int, k: int | None) -> Hits:
    """Combine the same queries' hits among different rows."""
    hits = concatenate(parts)
    if len(hits.row) and hits.row.max() >= MOST_ROWS:
        raise LimitError(f"a search takes at most {MOST_ROWS:,} rows; split the corpus, or use ", Option("by="))
    return best(hits, query_count, k)


def require_few_hits(count: int, max_hits: int | None) -> None:
    if max_hits is not None and count > max_hits:
        raise LimitError(
            f"the search finds more than {max_hits:,} hits; raise the threshold, give a smaller k, or raise ",
            Option("max_hits"),
        )
