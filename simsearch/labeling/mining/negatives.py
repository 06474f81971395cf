"""Each anchor's hardest rows among those that may be negatives."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.mining.deepening import best_eligible
from simsearch.labeling.mining.positives import Known, Positives
from simsearch.labeling.mining.records import Anchors
from simsearch.pairing.loaded import Loaded
from simsearch.pairing.matching import Best
from simsearch.pairing.sides import VectorBlock
from simsearch.search.copies import first_copies
from simsearch.search.hits import Hits, merge

_MOST_SPARE_HITS = 28  # asked for in the first round; they cost far less than a second one
_SAMPLE_STRIDE, _SAMPLED_CROWD = 61, 3  # finding copies takes a pass over the block, so a sample decides whether to
_WORTH_A_SEARCH = 4_000  # hits on rows of one class, which a search for that class's anchors alone filters out


@dataclass(frozen=True)
class Hunt:
    """What is wanted for a run of anchors."""

    positives: Positives
    anchors: Anchors
    depth: int  # negatives per anchor
    floor: float
    ceilings: Array  # inclusive, per anchor; always low enough to rule out its own copies
    recall: float

    def run(self, pending: Array, known: Known) -> Hits:
        """Return the best `depth` negatives of the `pending` anchors."""
        count, found = len(self.ceilings), []
        while len(pending):
            hits = self._one_pass(pending, known)
            # An anchor with a negative that turns out to copy another row of its class starts again, knowing that row.
            overlooked = self.positives.overlooked(self.anchors, hits)
            pending = np.unique(overlooked.query)
            found.append(hits.take(~np.isin(hits.query, pending)))
            if len(pending):
                both = merge([known.hits.take(np.isin(known.hits.query, pending)), overlooked], count, None)
                known = self.positives.known(self.anchors, both.query, both.row)
        return merge(found, count, None)

    def _one_pass(self, pending: Array, known: Known) -> Hits:
        corpus, found = self.positives.corpus.side, Best(len(self.ceilings), self.depth)
        in_the_way = known.hits.query[known.hits.score <= self.ceilings[known.hits.query]]
        spare = min(_MOST_SPARE_HITS, int(np.bincount(in_the_way, minlength=1).max()) + 1)
        if self.positives.corpus_classes is not None:
            spare = _MOST_SPARE_HITS
        for block in corpus.blocks:
            corpus.undefined[block.start] = block.load().rows.undefined
            search = partial(self._search, block, self._contenders(block), np.maximum(found.cutoffs(), self.floor))
            eligible = partial(self._eligible, block, known)
            hits = best_eligible(search, eligible, pending, depth=self.depth, spare=spare, memory=self.positives.memory)
            found.add(hits, block.start)
        return found.hits()

    def _contenders(self, block: VectorBlock) -> Array | None:
        """Return which rows can be negatives; None for all. An unlabelled row may be of any class, so it cannot.

        Of interchangeable rows only the first `depth` can, and a crowd of them would all pass the search's screen.
        """
        own, rows, classes = slice(block.start, block.stop), block.load().rows, self.positives.corpus_classes
        allowed = np.ones(len(rows), bool) if classes is None else classes[own] >= 0
        if np.bincount(first_copies(rows.take(slice(None, None, _SAMPLE_STRIDE)).matrix)).max() >= _SAMPLED_CROWD:
            firsts = first_copies(rows.matrix, self.positives.kinds(own))
            order = np.argsort(firsts, kind="stable")
            allowed[order[self.depth :]] &= firsts[order[self.depth :]] != firsts[order[: -self.depth]]
        return None if allowed.all() else allowed

    def _search(self, block: VectorBlock, allowed: Array | None, floors: Array, chosen: Array, k: int) -> Hits:
        def search(places: Array, allowed: Array | None) -> Hits:
            own = chosen[places]
            rules = {"floors": floors[own], "ceilings": self.ceilings[own], "allowed": allowed}
            hits = block.load().search(Loaded(self.anchors.rows).take(own), k=k, recall=self.recall, **rules)
            return hits._replace(query=places[hits.query])

        if self.positives.corpus_classes is None or k <= self.depth + _MOST_SPARE_HITS:
            return search(np.arange(len(chosen)), allowed)
        ours, theirs = self.anchors.groups[chosen], self.positives.corpus_classes[block.start : block.stop]
        common = np.flatnonzero(np.bincount(ours) * k >= _WORTH_A_SEARCH)
        others = ((theirs != own) & (True if allowed is None else allowed) for own in common)
        found = [search(np.flatnonzero(ours == own), mask) for own, mask in zip(common, others, strict=True)]
        return merge([*found, search(np.flatnonzero(~np.isin(ours, common)), allowed)], len(chosen), None)

    def _eligible(self, block: VectorBlock, known: Known, hits: Hits) -> Array:
        positives = self.positives
        barred = known.copied_by(hits, block.load().rows, positives.copy_threshold)
        if positives.corpus_classes is not None:
            barred |= positives.corpus_classes[block.start + hits.row] == self.anchors.groups[hits.query]
        if positives.corpus.text is not None:
            hashes = positives.corpus.text_hashes[block.start + hits.row]
            barred |= self.anchors.have_texts(hits.query, hashes)
            barred |= positives.have_texts(self.anchors.groups[hits.query], hashes)
        return ~barred
