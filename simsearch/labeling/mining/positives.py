"""What each anchor is known to match. `listed` gives that from a table of ids, and `classes` from class labels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.selection import rescore
from simsearch.kernels.visits import as_rules
from simsearch.labeling.mining.records import Anchors, Records, text_keys
from simsearch.search.hits import Hits, best
from simsearch.search.rows import Rows

_HELD_SHARE = 16  # of the memory budget, for the positives' vectors; reading them makes a few copies


def _cosines(a: Rows, a_rows: Array, b: Rows, b_rows: Array) -> Array:
    """Return the score that a search reports for each of these pairs."""
    scores, no_cutoffs = np.ones(len(a_rows), np.float32), np.full(len(a), -np.inf, np.float32)
    rescore(a_rows.astype(np.int64), b_rows.astype(np.int64), scores, a.matrix, b.matrix, True, no_cutoffs, as_rules())
    return scores


class Known(NamedTuple):
    """Positives whose vectors are in memory."""

    hits: Hits  # of anchors on corpus rows
    vectors: Rows
    places: Array  # each hit's row of `vectors`

    def copied_by(self, hits: Hits, rows: Rows, threshold: np.float32) -> Array:
        """Return which hits, on these rows, are one of their anchor's positives or a copy of one."""
        # Two unit vectors at a cosine of t are √(2 - 2t) apart, so no anchor's scores for them differ by more.
        reach = math.sqrt(2 - 2 * float(threshold) + 1e-6) + 1e-5
        own, wanted = (8.0 * each.query - each.score for each in (self.hits, hits))  # rising, as hits are sorted
        nexts, stops = np.searchsorted(own, wanted - reach), np.searchsorted(own, wanted + reach, "right")
        copies, open_hits = np.zeros(len(wanted), bool), np.flatnonzero(nexts < stops)
        while len(open_hits):
            scores = _cosines(self.vectors, self.places[nexts[open_hits]], rows, hits.row[open_hits])
            copies[open_hits] = scores >= threshold
            nexts[open_hits] += 1
            open_hits = open_hits[~copies[open_hits] & (nexts[open_hits] < stops[open_hits])]
        return copies


class Positives(ABC):
    groups: Array  # per anchor; those of one group have the same positives
    members: tuple[Array, Array]  # the group and the corpus row of every positive
    corpus_classes: Array | None = None  # per corpus row, the group that it is a positive of; -1 for unlabelled

    def __init__(self, anchors: Records, corpus: Records, copy_threshold: float, memory: int) -> None:
        self.anchors, self.corpus, self.memory = anchors, corpus, memory
        self.copy_threshold = np.float32(copy_threshold)
        self.below_copies = np.nextafter(self.copy_threshold, np.float32(0))
        self.most_vectors = max(1, memory // _HELD_SHARE // (4 * corpus.side.reading.width))

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut a run of anchors into some whose positives fit in memory."""
        yield start, stop

    @abstractmethod
    def find(self, anchors: Anchors) -> tuple[Hits, Known]:
        """Return the positives that go into the result, and those whose copies are ruled out from the start."""

    @abstractmethod
    def weakest(self, anchors: Anchors, shown: Hits) -> Array:
        """Return each anchor's lowest score against any positive."""

    def overlooked(self, anchors: Anchors, negatives: Hits) -> Hits:
        """Return positives that `find` did not give, and that one of these negatives is a copy of."""
        return Hits.empty()

    def known(self, anchors: Anchors, owners: Array, rows: Array) -> Known:
        """Read and score these pairs of anchor and corpus row, but for those with an undefined vector."""
        distinct, places = np.unique(rows, return_inverse=True)
        vectors = self.corpus.side.take(distinct)
        usable = anchors.rows.defined[owners] & vectors.defined[places]
        owners, rows, places = owners[usable], rows[usable], places[usable]
        hits = best(Hits(owners, rows, _cosines(anchors.rows, owners, vectors, places)), len(anchors.rows), None)
        return Known(hits, vectors, np.searchsorted(distinct, hits.row))

    def have_texts(self, groups: Array, hashes: Array) -> Array:
        """Return which of these groups have a positive with the text of that hash."""
        keys = text_keys(groups, hashes)
        same: Array = (hashes != 0) & (self._texts.take(np.searchsorted(self._texts, keys), mode="clip") == keys)
        return same

    @cached_property
    def _texts(self) -> Array:
        groups, rows = self.members
        return np.sort(text_keys(groups, self.corpus.text_hashes[rows]))

    def kinds(self, rows: slice) -> Array:
        """Return a number for each of these corpus rows. Two with one number and one vector are interchangeable."""
        hashes = self.corpus.text_hashes[rows]
        return hashes.view(np.int64) if self.corpus_classes is None else text_keys(self.corpus_classes[rows], hashes)
