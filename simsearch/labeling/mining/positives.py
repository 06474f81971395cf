"""What each anchor is known to match, from a table of ids or from class labels, and which rows are copies of that."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.mining.records import Records, text_keys
from simsearch.measures.plain import Cosine, Euclidean
from simsearch.pairing.sides import closeness_between
from simsearch.pairing.table_search import TableSearch
from simsearch.search.comparison import FIRST, Comparison
from simsearch.search.driver import InMemory, ResultLimit, Wanted
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.keyed_rows import KeyedRows
from simsearch.tables.keys import Groups, common_type

_QUERIES_SHARE = 4  # of the memory budget, for the hits that are searched to see if they copy a positive


def _is_among(values: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, values), mode="clip") == values)


class Copies:
    """Says which rows are copies: by the measure if that is a cosine, by equality under a distance, else by cosine."""

    def __init__(self, search: TableSearch, anchors: Records, corpus: Records, copy_threshold: float) -> None:
        self.search, self.anchors, self.corpus = search, anchors, corpus
        self.is_by_score = search.comparison.is_cosine and search.comparison.symmetric
        self.comparison, self.least = search.comparison, np.float32(copy_threshold)
        if not search.comparison.measure.higher_is_closer:
            self.comparison, self.least = Comparison(Euclidean(), 1), np.float32(0)
        elif not self.is_by_score:
            self.comparison = Comparison(Cosine(), 1)
        # The search itself can leave out an anchor's copies, if its scores tell.
        self.ceiling = np.nextafter(self.least, np.float32(0)) if self.is_by_score else np.float32(np.inf)

    def between(self, records: Records, rows: Array, corpus_rows: Array) -> Array:
        closeness = closeness_between(
            self.search.job, self.comparison, records.side, rows, self.corpus.side, corpus_rows
        )
        return np.asarray(closeness >= self.least)

    def of_anchors(self, hits: Hits) -> Array:
        """Return which hits are copies of their own anchor."""
        hashes = self.corpus.text_hashes[hits.row]
        is_copy: Array = (hashes != 0) & (hashes == self.anchors.text_hashes[hits.query])
        if not self.is_by_score and self.anchors.side.type.width == self.corpus.side.type.width:
            is_copy |= self.between(self.anchors, hits.query, hits.row)
        return is_copy


class Positives(ABC):
    copies: Copies
    shown: Hits  # the positives that go into the result
    groups: Array  # per anchor; those of one group have the same positives
    members: tuple[Array, Array]  # the group and the corpus row of every positive
    corpus_classes: Array | None = None  # per corpus row, the group that it is a positive of; -1 for unlabelled

    @abstractmethod
    def _have_vectors_of(self, hits: Hits) -> Array:
        """Return which hits are one of their anchor's positives, or a copy of its vector."""

    @cached_property
    def _texts(self) -> Array:
        groups, rows = self.members
        return np.sort(text_keys(groups, self.copies.corpus.text_hashes[rows]))

    def expected_rows(self, n: int, skip: int) -> int:
        """Return how many negatives the anchors would get, if every row but their positives could be one."""
        groups = self.members[0]
        usable = len(self.copies.corpus) if self.corpus_classes is None else np.count_nonzero(groups >= 0)
        positives = np.bincount(groups[groups >= 0], minlength=self.groups.max(initial=0) + 1)
        return int((usable - skip - positives[self.groups[np.unique(self.shown.query)]]).clip(0, n).sum())

    def may_be_negatives(self, hits: Hits) -> Array:
        barred = self.copies.of_anchors(hits)
        if self.copies.corpus.text is not None:
            hashes = self.copies.corpus.text_hashes[hits.row]
            barred |= (hashes != 0) & _is_among(text_keys(self.groups[hits.query], hashes), self._texts)
        barred[~barred] = self._have_vectors_of(hits.take(~barred))
        return ~barred


class ListedPositives(Positives):
    def __init__(self, copies: Copies, owners: Array, rows: Array) -> None:
        self.copies, search = copies, copies.search
        anchors, corpus, row_count = search.queries, search.corpus, max(1, len(copies.corpus))
        pairs = owners * row_count + rows
        if anchors.table is corpus.table and anchors.on == corpus.on:
            # Within one table, a row that lists an anchor as its positive is no negative for that anchor.
            pairs = np.concatenate([pairs, rows * row_count + owners])
        self._pairs, firsts = np.unique(pairs, return_index=True)
        is_listed = firsts < len(owners)  # as opposed to only turned round
        search.job.depends_on(self._pairs.tobytes(), is_listed.tobytes())
        self.groups, self.members = np.arange(anchors.table.rows), np.divmod(self._pairs, row_count)
        closeness = closeness_between(search.job, search.comparison, anchors, self.members[0], corpus, self.members[1])
        found = Hits(*self.members, closeness)
        is_defined = ~np.isnan(found.score)
        self._known = best(found.take(is_defined), anchors.table.rows, None)
        self.shown = best(found.take(is_defined & is_listed), anchors.table.rows, None)
        self._known_places = self._places(self._known)

    def _places(self, hits: Hits) -> Array:
        """Lay all hits on one line, so that one binary search finds an anchor's hits with about the same cosine.

        Anchors lie 8 apart, which no difference of cosines bridges. Under other measures, an anchor's hits coincide.
        """
        return 8.0 * hits.query - (hits.score if self.copies.is_by_score else 0)

    def _have_vectors_of(self, hits: Hits) -> Array:
        is_copy = _is_among(hits.query * len(self.copies.corpus) + hits.row, self._pairs)
        # Two unit vectors at a cosine of t are √(2 - 2t) apart, so no anchor's scores for them differ by more.
        reach, places = math.sqrt(2 - 2 * float(self.copies.least) + 1e-6) + 1e-5, self._places(hits)
        nexts = np.searchsorted(self._known_places, places - reach)
        stops = np.searchsorted(self._known_places, places + reach, "right")
        step = 2  # positives to try per hit; the first of many copies settles it
        while len(open_hits := np.flatnonzero(~is_copy & (nexts < stops))):
            tried = nexts[open_hits, None] + np.arange(step)
            which, offsets = np.nonzero(tried < stops[open_hits, None])
            which, tried = open_hits[which], tried[which, offsets]
            is_copy[which[self.copies.between(self.copies.corpus, self._known.row[tried], hits.row[which])]] = True
            nexts, step = nexts + step, 4 * step
        return is_copy


class ClassPositives(Positives):
    """Every corpus row of the anchor's class. They are searched, since a list of them would be quadratic."""

    corpus_classes: Array

    def __init__(self, copies: Copies) -> None:
        self.copies, search = copies, copies.search
        ours, theirs = (each.side.table.read([str(each.label)]).to_series() for each in (copies.anchors, copies.corpus))
        dtype = common_type(f"the anchors' {ours.name!r}", ours.dtype, f"the corpus's {theirs.name!r}", theirs.dtype)
        keys = pl.concat([labels.cast(dtype).alias("class") for labels in (ours, theirs)]).to_frame()
        self.groups, self.corpus_classes = np.split(Groups(keys).of(keys), [len(ours)])
        self.members, self._labels = (self.corpus_classes, np.arange(len(theirs))), ours

        anchors, corpus = (
            replace(side, keys=(*side.keys, column.name))
            for side, column in ((search.queries, ours), (search.corpus, theirs))
        )
        in_class = TableSearch(search.job, search.comparison, anchors, corpus, name="positives")
        limits = {
            "floors": np.where(self.groups < 0, np.inf, -np.inf).astype(np.float32),
            "ceilings": np.full(len(ours), copies.ceiling),
        }
        found = in_class.surviving_matches(Wanted(1, per_query=limits), lambda hits: ~copies.of_anchors(hits), spare=0)
        self.shown = concatenate([hits._replace(query=hits.query + block.start) for block, hits in found])
        by_class = replace(search.corpus, keys=(theirs.name,))
        asking = replace(by_class)  # another object, since this is no search of a table against itself
        self._among_class = TableSearch(search.job, copies.comparison, asking, by_class)

    def _have_vectors_of(self, hits: Hits) -> Array:
        """Search each hit's row among the rows of its anchor's class."""
        search, pairs = self._among_class, self.groups[hits.query] * len(self.copies.corpus) + hits.row
        _distinct, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
        is_copy, wanted = np.zeros(len(firsts), bool), Wanted(1, float(self.copies.least))
        # A row is a query once for each class that found it, so there can be far more queries than rows.
        step = max(1, search.job.memory // _QUERIES_SHARE // search.comparison.row_bytes(search.corpus.type, FIRST))
        for visited, rows, own in search.corpus.visit(search.job, hits.row[firsts], search.comparison, FIRST):
            for start in range(0, len(own), step):
                chosen = visited[start : start + step]
                classes = self._labels[hits.query[firsts[chosen]]].to_frame()
                queries = InMemory(KeyedRows(rows.take(own[start : start + step]), classes), slice(0, len(chosen)))
                for _part, found in search.run([(queries, search.parts)], wanted, ResultLimit(None)):
                    is_copy[chosen[found.query]] = True
        return is_copy[places]
