"""Dedupe in order: a row is a duplicate when it reaches the threshold against an earlier row that was kept.

A large group of duplicates never costs a pair for each two of its rows, so memory grows with the rows.
"""

import itertools
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simsearch.errors import LimitError
from simsearch.kernels.jit import Array
from simsearch.pairing.partitioned import Partition, PartitionedSearch, each_pair_once, later_first
from simsearch.pairing.table_search import TableSearch
from simsearch.progress import progress
from simsearch.search.copies import first_copies, first_few
from simsearch.search.driver import ResultLimit, Wanted, row_numbers
from simsearch.search.hits import Hits, concatenate, merge
from simsearch.search.keyed_rows import KeyedRows

_PAIRS_PER_ROW, _LEAST_PAIRS = 8, 4096  # rows with more pairs than this are split, and taken in turns


class Partners(NamedTuple):
    """For each row, the row it duplicates and their closeness; -1 and -inf for a row that is kept."""

    row: Array
    closeness: Array

    @classmethod
    def none(cls, count: int) -> "Partners":
        return cls(np.full(count, -1, np.int64), np.full(count, -np.inf, np.float32))

    def record(self, hits: Hits, first_row: int = 0) -> None:
        self.row[hits.query + first_row], self.closeness[hits.query + first_row] = hits.row, hits.score


def few_pairs(rows: int) -> int:
    return max(_LEAST_PAIRS, _PAIRS_PER_ROW * rows)


def best_kept(pairs: Hits, may_keep: Array) -> Hits:
    """Go through each row's pairs with earlier rows in order, and return its best with a row that was kept."""
    flags = bytearray(may_keep)
    for later, earlier in zip(pairs.query.tolist(), pairs.row.tolist(), strict=True):
        if flags[earlier]:
            flags[later] = False
    pairs = pairs.take(np.frombuffer(flags, bool)[pairs.row])
    return pairs.take(pairs.ranks() == 1)


def partners_within(earlier: KeyedRows, later: KeyedRows, may_keep: Array, threshold: float) -> Hits:
    """Return the duplicates among some rows, each with its best partner. The rows are given as either operand."""
    count = len(later)
    if not may_keep.any():
        return Hits.empty()
    try:
        allowed = None if may_keep.all() else may_keep
        options = {"allowed": allowed, "before": np.arange(count), "max_hits": few_pairs(count)}
        return best_kept(earlier.search(later, threshold=threshold, **options), may_keep)
    except LimitError:
        pass

    # Once the first half is settled, a large group costs the second half one comparison per row.
    first, second = np.split(np.arange(count), [count // 2])
    in_first = partners_within(earlier.take(first), later.take(first), may_keep[first], threshold)
    is_kept = may_keep.copy()
    is_kept[in_first.query] = False
    kept = np.flatnonzero(is_kept[first])
    across = earlier.take(kept).search_some(later, second, k=1, threshold=threshold)
    is_kept[across.query] = False
    rest = partners_within(earlier.take(second), later.take(second), is_kept[second], threshold)
    found = [in_first, across._replace(row=kept[across.row]), Hits(second[rest.query], second[rest.row], rest.score)]
    return merge(found, count, 1)


def _settle_block(
    copies_match: bool, earlier: KeyedRows, later: KeyedRows, *, may_keep: Array, threshold: float, **unused: Any
) -> Hits:
    if copies_match and later.rows.width:  # of equal rows, only the first that may be kept can be anyone's partner
        may_keep = first_few(first_copies(later.rows.matrix, later.groups), 1, may_keep)
    return partners_within(earlier, later, may_keep, threshold)


def partners_in_order(search: PartitionedSearch, threshold: float, may_keep: Array, limit: ResultLimit) -> Partners:
    """Give each row its best partner among the earlier kept rows. A row that may not be kept gets one too."""
    partition = search.partition(Wanted(None, threshold, "earlier"))
    if partition is None:
        return _block_by_block(search, threshold, may_keep)
    partners = Partners.none(len(may_keep))
    partners.record(best_kept(_deciding_pairs(partition, threshold, may_keep, limit), may_keep))
    partition.close()
    return partners


def _block_by_block(search: TableSearch, threshold: float, may_keep: Array) -> Partners:
    """Go in waves: compare a block with the earlier blocks' kept rows in parallel, then settle it in order."""
    partners, is_kept, no_limit = Partners.none(len(may_keep)), may_keep.copy(), ResultLimit(None)
    comparison = search.comparison
    copies_match = comparison.metric == "cosine" and comparison.symmetric and bool(np.float32(threshold) <= 1)
    comparing = Wanted(1, threshold, per_row={"allowed": is_kept})
    settling = Wanted(1, threshold, per_query={"may_keep": is_kept}, method=partial(_settle_block, copies_match))
    with progress("Deduplicating", len(may_keep) * (len(may_keep) + len(search.blocks[0])) / 2) as advance:
        for number, block in enumerate(search.blocks):
            own, *earlier = search.partners(number, "earlier")
            earlier, found = [part for part in earlier if is_kept[part.numbers].any()], []
            for parts, wanted, stage in ((earlier, comparing, "compare"), ([own], settling, "settle")):
                plan = [(block, parts)] if parts else []
                for _block, hits in search.run(plan, wanted, no_limit, f"{stage}-{number}", advance):
                    is_kept[row_numbers(block, hits.query)] = False
                    found.append(hits)
            partners.record(merge(found, len(block), 1), block.start)
    return partners


def _few_pairs_only(corpus: KeyedRows, queries: KeyedRows, **options: Any) -> Hits:
    return corpus.search(queries, **options | {"max_hits": few_pairs(len(queries) + len(corpus))})


def _of_asking_queries(corpus: KeyedRows, queries: KeyedRows, **options: Any) -> Hits:
    return corpus.search_some(queries, np.flatnonzero(options["floors"] < np.inf), **options)


def _followers(corpus: KeyedRows, queries: KeyedRows, *, allowed: Array, threshold: float, **unused: Any) -> Hits:
    """Return the allowed rows of one part that repeat another of them. The rest are likely to be kept."""
    chosen = np.flatnonzero(allowed)
    rows = corpus.take(chosen)
    hits = partners_within(rows, rows, np.ones(len(chosen), bool), threshold)
    return Hits(chosen[hits.query], chosen[hits.row], hits.score)


def _deciding_pairs(partition: Partition, threshold: float, may_keep: Array, limit: ResultLimit) -> Hits:
    """Return enough of the pairs that meet in a cell to decide every row as all of them would, later row first.

    All the pairs of every kept row are enough. So if there are too many, pick the rows that are likely to be kept, find
    only their pairs, and repeat for any other row that these leave kept.
    """
    count, no_limit = len(may_keep), ResultLimit(None)

    def pairs(wanted: Wanted, limit: ResultLimit, stage: str) -> list[Hits]:
        return [later_first(hits) for hits in partition.hits(wanted._replace(scope="others"), limit, stage)]

    with suppress(LimitError):
        found = pairs(Wanted(None, threshold, method=_few_pairs_only), ResultLimit(few_pairs(count)), "all")
        return each_pair_once(concatenate(found), count)

    known, is_kept = Hits.empty(), may_keep
    is_hidden = np.ones(count, bool)  # the rows whose pairs are not all known yet
    for round in itertools.count():
        if not (is_picked := is_hidden & is_kept).any():
            break
        picking = Wanted(None, threshold, per_row={"allowed": is_picked.copy()}, method=_followers)
        for hits in partition.hits(picking, no_limit, f"pick-{round}", own_part_only=True):
            is_picked[hits.query] = False
        found, others = [known], is_hidden & ~is_picked
        for way, (asking, allowed) in enumerate([(is_hidden, is_picked), (is_picked, others)]):
            floors = np.where(asking, -np.inf, np.inf).astype(np.float32)
            wanted = Wanted(
                None, threshold, per_query={"floors": floors}, per_row={"allowed": allowed}, method=_of_asking_queries
            )
            found += pairs(wanted, limit, f"pairs-{round}-{way}")
        known, is_hidden, is_kept = each_pair_once(concatenate(found), count), others, may_keep.copy()
        is_kept[best_kept(known, may_keep).query] = False
    return known
