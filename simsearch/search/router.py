"""Which inverted lists are nearest to a vector."""

from functools import cached_property

import numpy as np

from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.jit import Array
from simsearch.kernels.routing import rank_slots
from simsearch.kernels.selection import MOST_ROWS
from simsearch.kernels.tile import WIDE_QUERIES
from simsearch.search import faiss_screen
from simsearch.search.codes import Codes, code
from simsearch.search.rows import Rows

_KEYS_AT_ONCE = 1 << 16


class Router:
    """Ranks centroids by int8 estimates alone. Recall is measured with the same ranking, so it need not be exact."""

    def __init__(self, centroids: Array) -> None:
        self.centroids = centroids
        self._step = WIDE_QUERIES * max(4, _KEYS_AT_ONCE // WIDE_QUERIES // len(centroids))

    @cached_property
    def _codes(self) -> Codes:
        return code(
            Rows(self.centroids, np.ones(len(self.centroids), bool), "dot"),
            np.arange(len(self.centroids)),
            bytes_only=True,
        )

    def nearest(self, matrix: Array, count: int, *, in_order: bool = False) -> Array:
        """Return the `count` nearest lists of each row of a read-only matrix."""
        if instruction_set() is None:
            return faiss_screen.nearest(matrix, self.centroids, count)[1]
        if len(matrix) > self._step:
            blocks = (matrix[start : start + self._step] for start in range(0, len(matrix), self._step))
            return np.concatenate([self.nearest(block, count, in_order=in_order) for block in blocks])
        keys = np.empty((len(matrix), len(self.centroids)), np.int64)
        rank_slots(keys, self._codes.packed, self._codes.of_queries(matrix, cosine=False)[0])
        if in_order:
            keys.sort()
        elif count == 1:
            keys = keys.min(axis=1, keepdims=True)
        else:
            keys.partition(count - 1)
        return keys[:, :count] & (MOST_ROWS - 1)

    def probes_to_reach(self, matrix: Array, queries: Array, lists: Array) -> Array:
        """Return how many probes `matrix[queries[i]]` needs to visit `lists[i]`. The queries must be ascending."""
        list_count, step = len(self.centroids), 256
        needed = np.empty(len(queries), np.int32)
        for start in range(0, len(matrix), step):
            ranked = self.nearest(matrix[start : start + step], list_count, in_order=True)
            places = np.empty(ranked.shape, np.int32)
            np.put_along_axis(places, ranked, np.arange(1, list_count + 1, dtype=np.int32), axis=1)
            span = slice(*np.searchsorted(queries, [start, start + step]))
            needed[span] = places[queries[span] - start, lists[span]]
        return needed
