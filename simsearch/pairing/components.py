"""Dedupe by connected components: rows joined by a chain of matches are one group."""

import numpy as np

from simsearch.jobs.job import Job
from simsearch.kernels.jit import Array
from simsearch.pairing.greedy import Partners
from simsearch.pairing.limit import PairLimit
from simsearch.pairing.matching import Wanted, matches
from simsearch.pairing.sides import Side
from simsearch.search.corpus import Corpus
from simsearch.search.run import search


def _roots(parents: Array, rows: Array) -> Array:
    roots = parents[rows]
    while not np.array_equal(above := parents[roots], roots):
        roots = parents[rows] = above
    return roots


def _link(parents: Array, a: Array, b: Array) -> None:
    """Join the groups of each a and b under their first row."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    roots, nodes = np.unique(_roots(parents, np.concatenate([a, b])), return_inverse=True)
    links = coo_array((np.ones(len(a), bool), (nodes[: len(a)], nodes[len(a) :])), shape=(len(roots), len(roots)))
    labels = connected_components(links, directed=False)[1]
    parents[roots] = roots[np.unique(labels, return_index=True)[1]][labels]


def component_partners(job: Job, side: Side, threshold: float, recall: float, limit: PairLimit) -> Partners:
    """Point each row to the first of its component. Their own score may be under the threshold."""
    everyone = np.arange(side.table.rows)
    parents, wanted = everyone.copy(), Wanted(None, threshold, recall, "earlier", distinct=True)
    for block, hits in matches(job, side, side.twin(), wanted, limit):
        if len(hits.query):
            _link(parents, hits.query + block.start, hits.row)
    firsts = _roots(parents, everyone)

    partners = Partners.none(side.table.rows)
    for block in side.blocks:
        own = slice(block.start, block.stop)
        members = np.flatnonzero(firsts[own] != everyone[own])
        if len(members):
            heads, groups = np.unique(firsts[own][members], return_inverse=True)
            corpus = Corpus(side.take(heads), groups=np.arange(len(heads)))
            hits = search(corpus, block.load().rows.take(members), k=1, groups=groups)
            partners.row[own][members], partners.score[own][members] = heads[groups], hits.score
    return partners
