"""Which inverted lists are nearest to a vector."""

from functools import cached_property

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.scan import rank_slots
from simsearch.kernels.selection import MOST_ROWS
from simsearch.kernels.tile import WIDE_QUERIES, instruction_set
from simsearch.search import faiss_screen
from simsearch.search.codes import Codes, code

_KEYS_AT_ONCE = 1 << 16


class Router:
    """Ranks centroids by int8 estimates alone. Recall is measured with the same ranking, so it need not be exact."""

    def __init__(self, centroids: Array) -> None:
        self.centroids = centroids

    @cached_property
    def _codes(self) -> Codes:
        return code(self.centroids, np.arange(len(self.centroids), dtype=np.int32))

    def nearest(self, matrix: Array, count: int) -> Array:
        """Return the `count` nearest lists of each row of a read-only matrix, nearest first."""
        if instruction_set() is None:
            return faiss_screen.nearest(matrix, self.centroids, count)[1]
        step = WIDE_QUERIES * max(4, _KEYS_AT_ONCE // WIDE_QUERIES // len(self.centroids))
        keys = np.empty((min(step, len(matrix)), len(self.centroids)), np.int64)
        nearest = np.empty((len(matrix), count), np.int64)
        for start in range(0, len(matrix), step):
            keys = keys[: len(matrix) - start]
            rank_slots(keys, *self._codes, matrix[start : start + step])
            if count == 1:
                nearest[start : start + step, 0] = keys.min(axis=1)
            else:
                keys.partition(count - 1)
                nearest[start : start + step] = keys[:, :count]
        nearest.sort()
        nearest &= MOST_ROWS - 1
        return nearest

    def probes_to_reach(self, matrix: Array, queries: Array, lists: Array) -> Array:
        """Return how many probes `matrix[queries[i]]` needs to visit `lists[i]`. The queries must be ascending."""
        list_count, step = len(self.centroids), 256
        needed = np.empty(len(queries), np.int32)
        for start in range(0, len(matrix), step):
            ranked = self.nearest(matrix[start : start + step], list_count)
            places = np.empty(ranked.shape, np.int32)
            np.put_along_axis(places, ranked, np.arange(1, list_count + 1, dtype=np.int32), axis=1)
            span = slice(*np.searchsorted(queries, [start, start + step]))
            needed[span] = places[queries[span] - start, lists[span]]
        return needed
