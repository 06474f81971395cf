"""Exact search by Euclidean distance, through the screen.

With u and v measured from a centre, -|u - v|² / 2 = (u·v - |v|² / 2) - |u|² / 2. The bracket is an inner product, once
each row has one more column. Rounded to float32 it only gives a bound, so the rows that it finds are scored again from
their own values, and a query searches deeper until no other row can be nearer.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.measures.plain import Euclidean
from simsearch.search.copies import first_copies, first_few
from simsearch.search.corpus import Corpus
from simsearch.search.every_pair import closeness_of_pairs
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.keyed_rows import for_queries
from simsearch.search.repeated_search import best_surviving, in_pieces
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.vectors.results import allocate

_SAMPLE_ROWS, _SPARE_HITS = 255, 2
_ROUNDING = 2.0**-20  # of the squared lengths: several times what float32 can lose in the inner product
_FARTHEST = 2.0**30  # larger elements are clipped, which keeps squares finite and can only bring rows nearer
_QUERY_COLUMN = 0.25  # about as large as a query's own elements, so that neither takes all the levels of a byte


class DistanceSearch:
    def __init__(self, rows: Rows, groups: Array | None) -> None:
        self._rows, self._groups = rows, groups
        defined = np.flatnonzero(rows.defined)
        sample = rows.matrix[defined[:: 1 + len(defined) // _SAMPLE_ROWS] if len(defined) else [0]].astype(np.float64)
        self._centre = np.sort(sample, axis=0)[len(sample) // 2]  # a median, which one odd row cannot move
        squares = np.sort(np.square(sample - self._centre).sum(axis=1))
        typical = float(squares[len(squares) // 2] or squares[-1] or 1.0)
        self._scale = 1 / math.sqrt(typical)  # the typical row then has length 1
        matrix, squares = self._centred(rows)
        matrix[:, -1] = (1 - squares * (1 - _ROUNDING)) / (2 * _QUERY_COLUMN)
        self._corpus = Corpus(Rows(matrix, rows.defined, "dot"), groups)

    def _centred(self, rows: Rows) -> tuple[Array, Array]:
        """Return the rows as float32, with room for one more column, and their squared lengths."""
        matrix, squares = allocate((len(rows), rows.width + 1), np.dtype(np.float32)), np.empty(len(rows))

        def centre(span: tuple[int, int]) -> None:
            own = slice(*span)
            offsets = rows.matrix[own] - self._centre  # in float64, before anything is rounded
            offsets *= self._scale
            matrix[own, :-1] = np.clip(offsets, -_FARTHEST, _FARTHEST, out=offsets)
            squares[own] = np.einsum("rw,rw->r", offsets, offsets)

        parallel.run(centre, parallel.spans(len(rows), max(1, (1 << 16) // rows.width)))
        return matrix, squares

    @cached_property
    def _firsts(self) -> Array:
        return first_copies(self._rows.matrix, self._groups)

    def __call__(
        self,
        queries: Rows,
        *,
        k: int | None = None,
        threshold: float | None = None,
        floors: Array | None = None,
        ceilings: Array | None = None,
        max_hits: int | None = None,
        **options: Any,
    ) -> Hits:
        """Search as `run.search` does. A hit's score is its distance with the sign changed."""
        matrix, squares = self._centred(queries)
        matrix[:, -1] = _QUERY_COLUMN
        lifted, everyone = Rows(matrix, queries.defined, "dot"), np.arange(len(queries))
        with np.errstate(over="ignore"):
            least = np.full(len(queries), -np.inf if threshold is None else threshold).astype(np.float32)
        least = least if floors is None else np.maximum(least, floors)

        def least_product(chosen: Array, closeness: Array) -> Array:
            distances = (closeness.astype(np.float64) * -(1 + _ROUNDING) + 1e-44) * self._scale
            with np.errstate(over="ignore"):
                return np.asarray(((squares[chosen] + 1) * (1 - _ROUNDING) - distances**2) / 2).astype(np.float32)

        options["floors"] = least_product(everyone, least)

        def candidates(chosen: Array, **more: Any) -> Hits:
            own = lifted if len(chosen) == len(lifted) else lifted.take(chosen)
            hits = search(self._corpus, own, **for_queries(options, chosen) | more)
            return hits._replace(query=chosen[hits.query])

        def scored(hits: Hits) -> Hits:
            closeness = closeness_of_pairs(Euclidean(), queries.matrix, hits.query, self._rows.matrix, hits.row)
            passes = closeness >= least[hits.query]
            if ceilings is not None:
                passes &= closeness <= ceilings[hits.query]
            return best(hits._replace(score=closeness).take(passes), len(queries), k)

        if k is None:
            found, count = [], 0
            for hits in in_pieces(lambda chosen, most: candidates(chosen, max_hits=most), everyone):
                found.append(scored(hits))
                require_few_hits(count := count + len(found[-1].row), max_hits)
            return concatenate(found)

        def nearest(chosen: Array, depth: int) -> Hits:
            if depth == k + _SPARE_HITS or options.get("after") is not None:
                return candidates(chosen, k=depth)
            # Copies tie, so no depth would settle among many. Only the first few of them can be in a result.
            return candidates(chosen, k=depth, allowed=first_few(self._firsts, k + 1, options.get("allowed")))

        hits = best_surviving(nearest, scored, everyone, k=k, first_depth=k + _SPARE_HITS, least_needed=least_product)
        require_few_hits(len(hits.row), max_hits)
        return hits
