"""Dedupe by connected components: rows that a chain of matches joins are one group. Memory grows with the rows."""

from functools import partial
from typing import Any

import numpy as np

from simsearch.errors import LimitError
from simsearch.kernels.jit import Array
from simsearch.pairing.duplicates import Partners, few_pairs
from simsearch.pairing.sides import closeness_between
from simsearch.pairing.table_search import TableSearch
from simsearch.search.driver import ResultLimit, Wanted
from simsearch.search.hits import Hits, best
from simsearch.search.keyed_rows import KeyedRows

_FIRST_ROWS = 8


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
            link(chosen, crowd & (np.cumsum(crowd) <= _FIRST_ROWS), k=1)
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


def partners_by_component(search: TableSearch, threshold: float) -> Partners:
    """Point each row to the first of its component. Their own score may be under the threshold."""
    side, comparison = search.queries, search.comparison
    groups, partners = Components(side.table.rows), Partners.none(side.table.rows)
    wanted = Wanted(None, threshold, "earlier", method=partial(_fewest_links, symmetric=comparison.symmetric))
    for block, hits in search.matches(wanted, ResultLimit(None)):
        groups.link(hits.query + block.start, hits.row)
    firsts = groups.firsts(everyone := np.arange(side.table.rows))
    members = np.flatnonzero(firsts != everyone)
    closeness = closeness_between(search.job, comparison, side, firsts[members], side, members)
    partners.record(Hits(members, firsts[members], closeness))
    return partners
