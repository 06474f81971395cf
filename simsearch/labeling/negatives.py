"""Each anchor's hardest rows among those that may be negatives, in one pass over the corpus."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.labeling.band import exact_scores, search_band
from simsearch.pairing.loaded import Loaded
from simsearch.pairing.matching import Best
from simsearch.pairing.sides import Side
from simsearch.search.copies import first_copies
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.rows import Rows

GROWTH = 5  # of k, from one round to the next
SPARE_HITS = 28  # asked for in the first round; they cost far less than a second one
SEARCHED_ROUNDS = 2  # after these, scoring every row is cheaper than passing over ever more hits
LEAST_CLASS_BATCH = 24  # anchors that are worth a search of their own, with their class filtered out
SAMPLED_ROWS = 512
HIT_BYTES = 400  # of the memory budget, most of which the blocks of vectors take
BAND_SHARE = 8  # of the memory budget


def text_keys(groups: Array, hashes: Array) -> Array:
    """Return one number for each pair of a group and a text's hash."""
    keys: Array = hashes + groups.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return keys


class Anchors(NamedTuple):
    start: int  # in the anchors' table
    rows: Rows
    groups: Array
    text_hashes: Array | None

    def have_texts(self, anchors: Array, hashes: Array) -> Array:
        same: Array = (hashes != 0) & (False if self.text_hashes is None else hashes == self.text_hashes[anchors])
        return same


class Known(NamedTuple):
    """Positives whose vectors are in memory."""

    hits: Hits  # of anchors on corpus rows
    matrix: Array
    places: Array  # each hit's row of `matrix`

    def copied_by(self, hits: Hits, matrix: Array, threshold: np.float32) -> Array:
        """Return which hits, on rows of `matrix`, are one of their anchor's positives or a copy of one."""
        # Two unit vectors at a cosine of t are √(2 - 2t) apart, so no anchor's scores for them differ by more.
        reach = math.sqrt(2 - 2 * float(threshold) + 1e-6) + 1e-5
        own, wanted = (8.0 * each.query - each.score for each in (self.hits, hits))  # rising, as hits are sorted
        nexts, stops = np.searchsorted(own, wanted - reach), np.searchsorted(own, wanted + reach, "right")
        copies, open_hits = np.zeros(len(wanted), bool), np.flatnonzero(nexts < stops)
        while len(open_hits):
            scores = exact_scores(self.matrix, self.places[nexts[open_hits]], matrix, hits.row[open_hits])
            copies[open_hits] = scores >= threshold
            nexts[open_hits] += 1
            open_hits = open_hits[~copies[open_hits] & (nexts[open_hits] < stops[open_hits])]
        return copies


@dataclass(frozen=True)
class Hunt:
    """What is wanted for some anchors, and what rules a corpus row out."""

    anchors: Anchors
    known: Known
    depth: int  # negatives per anchor
    floor: float
    ceilings: Array  # inclusive, per anchor; always low enough to rule out its own copies
    copy_threshold: np.float32
    classes: Array | None  # per corpus row
    text_hashes: Array | None  # per corpus row
    barred_texts: Array
    recall: float
    memory: int

    def run(self, corpus: Side, pending: Array) -> Hits:
        """Return the best `depth` negatives of the `pending` anchors."""
        found = Best(len(self.ceilings), self.depth, np.full(len(self.ceilings), self.floor, np.float32))
        for block in corpus.blocks:
            loaded, floors = block.load(), found.cutoffs()
            assert floors is not None
            corpus.undefined[block.start] = loaded.rows.undefined
            if loaded.rows.undefined < len(loaded):
                hunt = _BlockHunt(self, loaded, slice(block.start, block.stop), floors)
                found.add(hunt.run(pending)._asdict(), block.start)
        return found.hits()


class _BlockHunt:
    """Searches one block deeper and deeper, for the anchors that are still short."""

    def __init__(self, hunt: Hunt, block: Loaded, span: slice, floors: Array) -> None:
        self.hunt, self.block, self.start, self.floors = hunt, block, span.start, floors
        self.classes = None if hunt.classes is None else hunt.classes[span]
        self.hashes = None if hunt.text_hashes is None else hunt.text_hashes[span]

    def run(self, pending: Array) -> Hits:
        hunt, count = self.hunt, len(self.floors)
        pending = pending[hunt.ceilings[pending] >= np.maximum(self.floors[pending], -1)]
        # Without classes or a low ceiling, only the positives and the anchor itself stand in the way.
        is_predictable = self.classes is None and hunt.ceilings.min() > 0.99
        spare = min(SPARE_HITS, np.bincount(hunt.known.hits.query).max() + 1) if is_predictable else SPARE_HITS
        k, found, round_number = hunt.depth + int(spare), [], 0
        while len(pending):
            short = []
            for batch, search in self._batches(pending, round_number):
                for start, stop in parallel.spans(len(batch), max(1, hunt.memory // HIT_BYTES // k)):
                    anchors = batch[start:stop]
                    hits, has_more = self._settle(anchors, search(anchors, k), k)
                    found.append(hits)
                    short.append(anchors[has_more])
            pending, round_number = np.sort(np.concatenate(short)), round_number + 1
            k *= 1 if round_number == SEARCHED_ROUNDS else GROWTH
        return best(concatenate(found), count, None)

    def _settle(self, anchors: Array, hits: Hits, k: int) -> tuple[Hits, Array]:
        """Return the negatives of the anchors that are done, and which of the anchors have to look deeper."""
        has_more = np.bincount(hits.query, minlength=len(anchors)) == k
        hits = hits.take(self._eligible(hits._replace(query=anchors[hits.query])))
        has_more &= np.bincount(hits.query, minlength=len(anchors)) < self.hunt.depth
        hits = hits.take(~has_more[hits.query] & (hits.ranks() <= self.hunt.depth))
        return hits._replace(query=anchors[hits.query]), has_more

    def _eligible(self, hits: Hits) -> Array:
        hunt = self.hunt
        eligible: Array = hits.score <= hunt.ceilings[hits.query]
        if self.classes is not None:
            eligible &= self.classes[hits.row] != hunt.anchors.groups[hits.query]
        if self.hashes is not None:
            hashes = self.hashes[hits.row]
            keys = text_keys(hunt.anchors.groups[hits.query], hashes)
            barred = hunt.barred_texts.take(np.searchsorted(hunt.barred_texts, keys), mode="clip") == keys
            eligible &= ~(barred & (hashes != 0)) & ~hunt.anchors.have_texts(hits.query, hashes)
        eligible[eligible] = ~hunt.known.copied_by(hits.take(eligible), self.block.rows.matrix, hunt.copy_threshold)
        return eligible

    @cached_property
    def _labelled(self) -> Array | None:
        """An unlabelled row may be of any class, so it is no negative."""
        return None if self.classes is None or self.classes.min() >= 0 else self.classes >= 0

    @cached_property
    def _useful(self) -> Array:
        """Of rows that are alike in all that the rules look at, only the first `depth` can be in a result."""
        kinds = np.zeros(len(self.block), np.int64) if self.classes is None else self.classes
        kinds = kinds if self.hashes is None else text_keys(kinds, self.hashes).view(np.int64)
        firsts = first_copies(self.block.rows.matrix, kinds)
        order, useful = np.argsort(firsts, kind="stable"), np.empty(len(firsts), bool)
        useful[order] = np.arange(len(order)) - np.searchsorted(firsts[order], firsts[order]) < self.hunt.depth
        return useful & self.block.rows.defined & (True if self._labelled is None else self._labelled)

    def _has_many_copies(self) -> bool:
        """Tied copies all pass the search's screen, but finding them costs a pass over the block, so look at a few."""
        count = len(self.block)
        sample = self.block.rows.matrix[np.random.default_rng(0).choice(count, min(count, SAMPLED_ROWS), replace=False)]
        return bool(np.bincount(first_copies(sample)).max() > 2)

    def _search(self, anchors: Array, k: int, allowed: Array | None) -> Hits:
        queries = Loaded(self.hunt.anchors.rows).take(anchors)
        return self.block.search(queries, k=k, floors=self.floors[anchors], allowed=allowed, recall=self.hunt.recall)

    def _search_band(self, anchors: Array, k: int) -> Hits:
        hunt, known, useful = self.hunt, self.hunt.known.hits, self._useful
        firsts, stops = np.searchsorted(known.query, [anchors, anchors + 1])

        def allowed(place: int, rows: Array) -> Array:
            if self.classes is not None:
                other: Array = self.classes[rows] != hunt.anchors.groups[anchors[place]]
            else:
                other = np.isin(rows + self.start, known.row[firsts[place] : stops[place]], invert=True)
            other &= useful[rows]
            return other

        queries, band = hunt.anchors.rows.matrix[anchors], (self.floors[anchors], hunt.ceilings[anchors])
        return search_band(queries, self.block.rows.matrix, k, *band, allowed, hunt.memory // BAND_SHARE)

    def _batches(self, pending: Array, round_number: int) -> Iterator[tuple[Array, Callable[[Array, int], Hits]]]:
        """Yield anchors, each lot with the cheapest way to look for their best k."""
        if round_number == 0:
            yield pending, partial(self._search, allowed=self._useful if self._has_many_copies() else self._labelled)
        elif round_number >= SEARCHED_ROUNDS:
            yield pending, self._search_band
        else:
            if self.classes is not None:
                classes = self.hunt.anchors.groups[pending]
                common = np.flatnonzero(np.bincount(classes) >= LEAST_CLASS_BATCH)
                for own in common:
                    yield pending[classes == own], partial(self._search, allowed=self._useful & (self.classes != own))
                pending = pending[~np.isin(classes, common)]
            yield pending, partial(self._search, allowed=self._useful)
