"""Positives from class labels: every corpus row of the anchor's class. They are searched, since a list is quadratic."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.mining.deepening import best_eligible
from simsearch.labeling.mining.positives import Known, Positives
from simsearch.labeling.mining.records import Anchors, Records
from simsearch.pairing.matching import Best
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.tables.keys import Groups, common_type


class ClassPositives(Positives):
    corpus_classes: Array

    def __init__(self, anchors: Records, corpus: Records, copy_threshold: float, memory: int) -> None:
        super().__init__(anchors, corpus, copy_threshold, memory)
        ours, theirs = (each.side.table.read([str(each.label)]).to_series() for each in (anchors, corpus))
        dtype = common_type(f"the anchors' {ours.name!r}", ours.dtype, f"the corpus's {theirs.name!r}", theirs.dtype)
        labels = pl.concat([ours.cast(dtype), theirs.cast(dtype)])
        keys = (labels.fill_nan(None) if dtype.is_float() else labels).to_frame()
        self.groups, self.corpus_classes = np.split(Groups(keys).of(keys), [len(anchors)])
        self.members = self.corpus_classes, np.arange(len(corpus))
        self._only_block: Corpus | None = None

    def _blocks(self) -> Iterator[tuple[int, Corpus]]:
        """Yield each block's first row, and its distinct rows by class. A corpus of one block is arranged once."""
        for block in self.corpus.side.blocks:
            if (corpus := self._only_block) is None:
                rows, own = block.load().rows, slice(block.start, block.stop)
                is_first = first_copies(rows.matrix, self.kinds(own)) == np.arange(len(rows))
                corpus = Corpus(rows, groups=np.where(is_first, self.corpus_classes[own], -1))
                self._only_block = corpus if len(self.corpus.side.blocks) == 1 else None
            yield block.start, corpus

    def _nearest(self, queries: Rows, classes: Array, threshold: float | None = None) -> Hits:
        nearest = Best(len(queries), 1)
        for start, corpus in self._blocks():
            hits = search(corpus, queries, k=1, threshold=threshold, groups=classes, floors=nearest.cutoffs())
            nearest.add(hits, start)
        return nearest.hits()

    def find(self, anchors: Anchors) -> tuple[Hits, Known]:
        """Give each anchor the nearest row of its class that is not a copy of it."""
        nearest, everyone = Best(len(anchors.rows), 1), np.arange(len(anchors.rows))

        def within_class(corpus: Corpus, chosen: Array, k: int) -> Hits:
            queries = anchors.rows if len(chosen) == len(everyone) else anchors.rows.take(chosen)
            floors, ceilings = nearest.cutoffs()[chosen], np.full(len(chosen), self.below_copies)
            return search(corpus, queries, k=k, groups=anchors.groups[chosen], floors=floors, ceilings=ceilings)

        def has_other_text(start: int, hits: Hits) -> Array:
            return ~anchors.have_texts(hits.query, self.corpus.text_hashes[start + hits.row])

        for start, corpus in self._blocks():
            searching, eligible = partial(within_class, corpus), partial(has_other_text, start)
            nearest.add(best_eligible(searching, eligible, everyone, depth=1, spare=0, memory=self.memory), start)
        known = self.known(anchors, *nearest.hits()[:2])
        return known.hits, known

    def weakest(self, anchors: Anchors, shown: Hits) -> Array:
        opposite = Rows(0 - anchors.rows.matrix, anchors.rows.defined, "cosine")
        furthest, scores = self._nearest(opposite, anchors.groups), np.ones(len(opposite), np.float32)
        scores[furthest.query] = -furthest.score
        return scores

    def overlooked(self, anchors: Anchors, negatives: Hits) -> Hits:
        row_count = len(self.corpus)
        distinct, places = np.unique(anchors.groups[negatives.query] * row_count + negatives.row, return_inverse=True)
        originals = np.full(len(distinct), -1)
        for start in range(0, len(distinct), self.most_vectors):
            classes, rows = np.divmod(distinct[start : start + self.most_vectors], row_count)
            copied = self._nearest(self.corpus.side.take(rows), classes, float(self.copy_threshold))
            originals[start + copied.query] = copied.row
        return negatives._replace(row=originals[places]).take(originals[places] >= 0)
