"""Which rows repeat which: in order, against the earlier rows that were kept; or as connected components.

Neither holds a pair for each two rows of a large group of duplicates, so memory grows with the rows.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simsearch.errors import LimitError
from simsearch.kernels.jit import Array
from simsearch.pairing.sides import closeness_between
from simsearch.pairing.table_search import TableSearch
from simsearch.progress import progress
from simsearch.search.copies import first_copies
from simsearch.search.driver import ResultLimit, Wanted, row_numbers
from simsearch.search.hits import Hits, best, merge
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
    in_first, is_kept = (
        partners_within(earlier.take(first), later.take(first), may_keep[first], threshold),
        may_keep.copy(),
    )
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
    if copies_match and later.rows.width:
        may_keep = may_keep & (first_copies(later.rows.matrix, later.groups) == np.arange(len(later)))
    return partners_within(earlier, later, may_keep, threshold)


def partners_in_order(search: TableSearch, threshold: float, may_keep: Array) -> Partners:
    """Go in waves: compare a block with the earlier blocks' kept rows in parallel, then settle it in order.

    A row that may not be kept still gets a partner, if it has one.
    """
    partners, is_kept, no_limit = Partners.none(len(may_keep)), may_keep.copy(), ResultLimit(None)
    copies_match = search.comparison.metric == "cosine" and bool(np.float32(threshold) <= 1)
    comparing = Wanted(1, threshold, per_row={"allowed": is_kept})
    settling = Wanted(1, threshold, per_query={"may_keep": is_kept}, method=partial(_settle_block, copies_match))
    with progress("Deduplicating", len(may_keep) * (len(may_keep) + len(search.blocks[0])) / 2) as advance:
        for number, block in enumerate(search.blocks):
            own, *earlier = search.partners(number, "earlier")
            earlier, found = [part for part in earlier if is_kept[part.numbers].any()], []
            for parts, wanted, stage in ((earlier, comparing, "compare"), ([own], settling, "settle")):
                for _block, hits in search.run(
                    [(block, parts)] if parts else [], wanted, no_limit, f"{stage}-{number}", advance
                ):
                    is_kept[row_numbers(block, hits.query)] = False
                    found.append(hits)
            partners.record(merge(found, len(block), 1), block.start)
    return partners


class Components:
    """Rows joined into groups, each of which is known by its first row."""

    def __init__(self, count: int) -> None:
        self._parents = np.arange(count)

    def firsts(self, rows: Array) -> Array:
        roots = self._parents[rows]
        while not np.array_equal(above := self._parents[roots], roots):
            roots = self._parents[rows] = above
        return roots

    def link(self, a: Array, b: Array) -> None:
        """Join the group of each a with that of its b."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        if len(a):
            roots, nodes = np.unique(self.firsts(np.concatenate([a, b])), return_inverse=True)
            links = coo_array((np.ones(len(a), bool), (nodes[: len(a)], nodes[len(a) :])), shape=(len(roots),) * 2)
            labels = connected_components(links, directed=False)[1]
            self._parents[roots] = roots[np.unique(labels, return_index=True)[1]][labels]


def _fewest_links(corpus: KeyedRows, queries: KeyedRows, *, symmetric: bool, **options: Any) -> Hits:
    """Return about one pair per row, which together connect the same rows as all the matching pairs would."""
    options["max_hits"] = few_pairs(len(queries) + len(corpus))
    try:
        return corpus.search(queries, **options)
    except LimitError:
        if symmetric:  # a link counts from either end, so the first query of a large group can link all of it
            options.pop("before", None)

    rows, groups = np.arange(len(corpus)), Components(len(corpus) + len(queries))  # the rows, then the queries

    def link(chosen: Array, allowed: Array, **more: Any) -> None:
        if len(chosen) and allowed.any():
            hits = corpus.search_some(queries, chosen, allowed=allowed, **options | more)
            groups.link(hits.row, hits.query + len(rows))

    pending = [(np.arange(len(queries)), np.ones(len(rows), bool), False)]
    while pending:
        chosen, allowed, after_a_crowd = pending.pop()
        if after_a_crowd:  # one link into the largest group is enough, and its first rows nearly always give it
            firsts = groups.firsts(rows)
            first = np.bincount(firsts[allowed]).argmax()
            crowd, allowed = allowed & (firsts == first), allowed & (firsts != first)
            link(chosen, crowd & (np.cumsum(crowd) <= _PAIRS_PER_ROW), k=1)
            link(chosen[groups.firsts(chosen + len(rows)) != first], crowd, k=1)
        try:
            link(chosen, allowed)
        except LimitError:
            few = max(1, len(chosen) // 16)
            pending += [(chosen[few:], allowed, True), (chosen[:few], allowed, False)]

    # Each query links to its group's first row, and each other row to one of the group's queries.
    of_rows, of_queries = np.split(groups.firsts(np.arange(len(rows) + len(queries))), [len(rows)])
    linked, members = np.flatnonzero(of_queries < len(rows)), np.flatnonzero(of_rows != rows)
    query_of = np.empty(len(rows), np.int64)
    query_of[of_queries[linked]] = linked
    ends = np.concatenate([linked, query_of[of_rows[members]]]), np.concatenate([of_queries[linked], members])
    return best(Hits(*ends, np.zeros(len(ends[0]), np.float32)), len(queries), None)


def partners_by_component(search: TableSearch, threshold: float, recall: float) -> Partners:
    """Point each row to the first of its component. Their own score may be under the threshold."""
    side, comparison = search.queries, search.comparison
    groups, partners = Components(side.table.rows), Partners.none(side.table.rows)
    wanted = Wanted(None, threshold, "earlier", method=partial(_fewest_links, symmetric=comparison.symmetric))
    for block, hits in search.matches(wanted, ResultLimit(None), recall):
        groups.link(hits.query + block.start, hits.row)
    firsts = groups.firsts(everyone := np.arange(side.table.rows))
    members = np.flatnonzero(firsts != everyone)
    partners.record(
        Hits(members, firsts[members], closeness_between(search.job, comparison, side, firsts[members], side, members))
    )
    return partners
