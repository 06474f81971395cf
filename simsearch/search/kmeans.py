"""Spherical k-means, for `cluster`, an index's inverted lists and the cells of partitioned jobs.

It maximises the summed cosine of rows to their centroids, which is the summed length of the clusters' sums. A row moves
when that total would grow (Hartigan's rule), which ends better and far sooner than moving it to its nearest centroid.
Every score comes from the exact search, so the result depends on neither the CPU nor the threads.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.storing import move_rows
from simsearch.measures.plain import Dot
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.rows import Rows, read_rows
from simsearch.search.run import search
from simsearch.vectors.arrays import ArrayVectors
from simsearch.vectors.base import Block

MOST_FLAT_CLUSTERS = 8192  # more are found in two levels, since the work grows with their square
_WARM_UP_ROWS = (16, 32)  # per cluster, in the rounds before those over the whole sample
_STEPS_PER_ROUND, _LEAST_STEP_ROWS = 8, 1024  # the centroids are brought up to date after each step
_EAGERNESS = 1.0  # a row also moves if it loses a little, which shakes clusters out of poor arrangements
_SAME_DIRECTION = 1 - 1e-5


def directions(matrix: Array) -> Rows:
    """Return the rows at unit length. A zero row is undefined."""
    return read_rows(ArrayVectors("the vectors", matrix), "cosine")


def nearest_centroids(centroids: Array, rows: Rows, count: int = 1) -> Hits:
    """Return each defined row's nearest centroids, by the rows' metric."""
    return search(Corpus(_unit_rows(centroids)), rows, k=count)


def _unit_rows(matrix: Array) -> Rows:
    return Rows(matrix, np.ones(len(matrix), bool), "cosine")


def unlike_rows(batches: Iterable[Rows], count: int) -> Array:
    """Return up to `count` of the first unit rows, none of which is a copy or near copy of another."""
    found: Array | None = None
    for batch in batches:
        for start in range(0, len(batch), step := max(count, 256)):
            own = batch.take(slice(start, start + step))
            rows = own.matrix[own.defined] if found is None else np.concatenate([found, own.matrix[own.defined]])
            unit = _unit_rows(rows)
            copies = search(Corpus(unit), unit, k=1, threshold=_SAME_DIRECTION, before=np.arange(len(rows)))
            found = np.delete(rows, copies.query, axis=0)[:count]
            if len(found) == count:
                return found
    return np.empty((0, 0), np.float32) if found is None else found


class _Clusters:
    def __init__(self, sample: Rows, seeds: Array) -> None:
        self._matrix, self._seeds = sample.matrix, seeds
        self.sums, self.labels = np.zeros(seeds.shape), np.full(len(sample), -1)
        self._sizes = np.zeros(len(seeds), np.int64)

    def _lengths_and_centroids(self) -> tuple[Array, Array]:
        """A cluster that has no rows, or whose rows cancel, stays at its seed."""
        sums = self.sums.astype(np.float32)
        lengths = np.sqrt(np.einsum("cw,cw->c", sums, sums, dtype=np.float64))
        is_empty = (self._sizes == 0) | (lengths < 1e-3)
        sums[is_empty], lengths[is_empty] = self._seeds[is_empty], 1.0
        sums *= (1 / lengths).astype(np.float32)[:, None]
        return lengths, sums

    def centroids(self) -> Array:
        return directions(self._lengths_and_centroids()[1]).matrix

    def improve(self, start: int, stop: int, eagerness: float) -> None:
        """Move these rows of the sample to the clusters that gain most from them."""
        lengths, centroids = self._lengths_and_centroids()
        rows, labels = self._matrix[start:stop], self.labels[start:stop]
        # What a sum's length gains from a row is about its cosine times a factor, which is larger for a small cluster.
        usual = 1.0  # the mean cosine of a row to its centroid
        if self._sizes.any():
            usual = min(1.0, max(0.1, lengths[self._sizes > 0].sum() / self._sizes.sum()))
        factors = (np.sqrt(lengths * (lengths + 2 * usual) + 1) - lengths) / usual
        centroids *= factors.astype(np.float32)[:, None]

        # A row moves only if another cluster gains more than its own loses. A cluster's last row stays.
        own, own_lengths = np.empty(len(rows), np.float32), lengths[labels]
        Dot().fill(own, rows, Block(centroids).pick(labels.clip(0)))
        rest = np.sqrt(np.maximum(own_lengths * (own_lengths - 2 * own / factors[labels]) + 1, 0))
        losses = own_lengths - rest - eagerness * (1 - usual**2) / own_lengths
        floors = np.where(labels < 0, -np.inf, np.where(self._sizes[labels] > 1, losses, np.inf)).astype(np.float32)
        corpus = Corpus(Rows(centroids, np.ones(len(centroids), bool), "dot"))
        moves = search(corpus, Rows(rows, np.ones(len(rows), bool), "dot"), k=1, floors=floors, skip=labels)

        leaving = moves.query[labels[moves.query] >= 0]
        move_rows(self.sums, rows, moves.query, labels[moves.query], moves.row)
        self._sizes += np.bincount(moves.row, minlength=len(lengths))
        self._sizes -= np.bincount(labels[leaving], minlength=len(lengths))
        labels[moves.query] = moves.row


def kmeans(sample: Rows, count: int, *, rounds: int = 2, advance: Callable[[float], object] = float) -> Array:
    """Return `count` unit centroids, or as many as the sample has distinct directions.

    The sample's rows must be defined, of unit length and in random order. `advance` hears of shares of the work.
    """
    if count > MOST_FLAT_CLUSTERS:
        return _in_two_levels(sample, count, rounds, advance)
    seeds = unlike_rows([sample], count)
    if not len(seeds):
        return seeds
    clusters = _Clusters(sample, seeds)
    sizes = [min(len(sample), len(seeds) * rows) for rows in _WARM_UP_ROWS] + [len(sample)] * rounds
    for number, size in enumerate(sizes, 1):
        steps = max(1, min(_STEPS_PER_ROUND, size // max(_LEAST_STEP_ROWS, 4 * len(seeds))))
        eagerness = _EAGERNESS / 2 if number == len(sizes) else _EAGERNESS  # the last round lets the clusters settle
        for step in range(steps):
            clusters.improve(size * step // steps, size * (step + 1) // steps, eagerness)
        advance(size / sum(sizes))
    return clusters.centroids()


def _in_two_levels(sample: Rows, count: int, rounds: int, advance: Callable[[float], object]) -> Array:
    """Find a few broad clusters, and share the centroids among them by their sizes."""
    broad = kmeans(sample.take(slice(128 * math.isqrt(count))), math.isqrt(count))
    labels = nearest_centroids(broad, sample).row
    members = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    found: list[Array] = []
    rows_left = len(sample)
    # The largest go first, so that the centroids that a group of copies cannot use are left for the others.
    for rows in sorted(filter(len, members), key=len, reverse=True):
        share = min(MOST_FLAT_CLUSTERS, round((count - sum(map(len, found))) * len(rows) / rows_left))
        if share:
            found.append(kmeans(sample.take(rows), share, rounds=rounds))
        rows_left -= len(rows)
        advance(len(rows) / len(sample))
    return np.concatenate(found)
