"""What each anchor is known to match, from a table of ids or from class labels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import DataError, OptionError, SchemaError, SimsearchError, require_columns
from simsearch.index.keys import Groups, common_type, require_plain
from simsearch.io.cells import as_labels, as_type
from simsearch.kernels.jit import Array
from simsearch.labeling.band import exact_scores
from simsearch.labeling.negatives import Anchors, Known, text_keys
from simsearch.labeling.tables import as_table, read_columns
from simsearch.pairing.matching import Best
from simsearch.pairing.sides import Side, read_ids
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.vectors.labels import read_labels


@dataclass
class Records:
    """One side, with the columns that mining reads. Only these few bytes per row are held whole."""

    side: Side
    id: str | None
    label: str | None
    text: str | None
    ids: pl.Series = field(init=False)

    def __post_init__(self) -> None:
        table = self.side.table
        for name, holds in ((self.label, "class"), (self.text, "text")):
            if name is not None:
                require_columns([name], table.schema)
                require_plain(name, table.schema[name])
                if table.schema[name].is_nested():
                    raise SchemaError(f"column {name!r} should hold one {holds} per row; found {table.schema[name]}")
        ids = read_ids(table, self.id)
        self.ids = pl.int_range(table.rows, eager=True).alias("the row number") if ids is None else ids

    @cached_property
    def text_hashes(self) -> Array | None:
        """0 for a null text, which is a copy of nothing."""
        if self.text is None:
            return None
        columns = (block.block.read([self.text]).to_series().cast(pl.String) for block in self.side.blocks)
        return np.concatenate([column.hash().to_numpy() * column.is_not_null().to_numpy() for column in columns])


def _rows_of(wanted: pl.Series, records: Records) -> Array:
    ids, side = records.ids, records.side.name.strip()
    dtype = common_type(f"the id of {side}", ids.dtype, f"column {wanted.name!r} of the positives", wanted.dtype)
    stored, asked = (column.cast(dtype).to_frame("id") for column in (ids, wanted))
    rows = asked.join(stored.with_row_index("row"), on="id", how="left", maintain_order="left")["row"]
    if rows.has_nulls():
        place = int(rows.is_null().arg_true()[0])
        raise DataError(
            f"column {wanted.name!r} of the positives has {wanted[place]!r} at row {place}, "
            f"which is no id of {side}" + (" (without id=, ids are row numbers)" * (not records.id))
        )
    return rows.to_numpy().astype(np.int64)


def _refuse_non_matches(positives: pl.DataFrame | pl.LazyFrame) -> None:
    """Labelled pairs are easily given in place of positives, and would be trained on as matches."""
    try:
        labels = read_columns(positives, {"label": as_labels}).to_series()
        similar, labelled = read_labels("column 'label'", labels)
    except SimsearchError:  # it holds something else, such as classes
        return
    if labelled.any() and not (is_match := similar & labelled).all():
        raise DataError(
            f"every row of the positives counts as a match, but its column 'label' does not say so at row "
            f"{is_match.argmin()}; keep only the matches, or drop that column"
        )


class Positives(ABC):
    groups: Array  # per anchor; those of one group have the same positives
    corpus_classes: Array | None = None  # per corpus row, the group that it is a positive of; -1 for unlabelled

    def __init__(self, anchors: Records, corpus: Records, copy_threshold: float) -> None:
        self.anchors, self.corpus, self.copy_threshold = anchors, corpus, np.float32(copy_threshold)

    @abstractmethod
    def _members(self) -> tuple[Array, Array]:
        """Return the group and the corpus row of every positive."""

    @cached_property
    def barred_texts(self) -> Array:
        """The sorted `text_keys` of every positive."""
        if self.corpus.text_hashes is None:
            return np.empty(0, np.uint64)
        groups, rows = self._members()
        return np.sort(text_keys(groups, self.corpus.text_hashes[rows]))

    def spans(self, start: int, stop: int, most_vectors: int) -> Iterator[tuple[int, int]]:
        """Cut a run of anchors into some whose positives fit in memory."""
        yield start, stop

    @abstractmethod
    def find(self, anchors: Anchors) -> Known:
        """Return the positives that go into the result."""

    def barred(self, anchors: Anchors, found: Known) -> Known:
        """Return the positives that were `found`, and any others whose copies are ruled out from the start."""
        return found

    @abstractmethod
    def weakest(self, anchors: Anchors, known: Known) -> Array:
        """Return each anchor's lowest score against any positive."""

    def overlooked(self, anchors: Anchors, negatives: Hits, most_vectors: int) -> Hits:
        """Return positives that `find` did not give, and that one of these negatives is a copy of."""
        return Hits.empty()

    def known(self, anchors: Anchors, owners: Array, rows: Array) -> Known:
        """Read and score these pairs of anchor and corpus row, but for those with an undefined vector."""
        distinct, places = np.unique(rows, return_inverse=True)
        vectors = self.corpus.side.take(distinct)
        usable = anchors.rows.defined[owners] & vectors.defined[places]
        owners, rows, places = owners[usable], rows[usable], places[usable]
        scores = exact_scores(anchors.rows.matrix, owners, vectors.matrix, places)
        hits = best(Hits(owners, rows, scores), len(anchors.rows), None)
        return Known(hits, vectors.matrix, np.searchsorted(distinct, hits.row))


class ListedPositives(Positives):
    def __init__(
        self, anchors: Records, corpus: Records, copy_threshold: float, table: Any, columns: tuple[str, str] | None
    ) -> None:
        super().__init__(anchors, corpus, copy_threshold)
        table = as_table(table)
        names = table.collect_schema().names()
        if columns is None:
            own_names = str(anchors.id), str(corpus.id)
            named_alike = len(set(own_names) & set(names)) == 2
            columns = own_names if named_alike else ("anchor", "positive")
        if isinstance(columns, str) or len(columns) != 2 or columns[0] == columns[1]:
            raise OptionError(f"positive_columns should name the anchor and corpus id columns; found {columns!r}")
        readers = {
            name: partial(as_type, side.ids.dtype) for name, side in zip(columns, (anchors, corpus), strict=True)
        }
        try:
            frame = read_columns(table, readers)
        except SchemaError as error:
            raise SchemaError(f"in the positives, {error}. Name the two id columns with positive_columns") from None
        pairs = {"owner": _rows_of(frame[columns[0]], anchors), "row": _rows_of(frame[columns[1]], corpus)}
        if "label" in names and "label" not in columns:
            _refuse_non_matches(table)
        listed = pl.DataFrame(pairs).with_columns(shown=True)
        if anchors.side.table is corpus.side.table and anchors.side.on == corpus.side.on:
            # Within one table, a row that lists an anchor as its positive is no negative for that anchor.
            listed = pl.concat([listed, listed.select(owner="row", row="owner", shown=False)])
        listed = listed.unique(["owner", "row"], keep="first").sort("owner", "row")
        self._owners, self._rows, self._shown = (column.to_numpy() for column in listed)
        self.groups = np.arange(len(anchors.ids))

    def _members(self) -> tuple[Array, Array]:
        return self._owners, self._rows

    def spans(self, start: int, stop: int, most_vectors: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            too_many = np.searchsorted(self._owners, start) + most_vectors
            end = stop if too_many >= len(self._owners) else min(stop, max(start + 1, int(self._owners[too_many])))
            yield start, end
            start = end

    def _places(self, anchors: Anchors) -> Array:
        return np.arange(*np.searchsorted(self._owners, [anchors.start, anchors.start + len(anchors.rows)]))

    def _known_at(self, anchors: Anchors, places: Array) -> Known:
        return self.known(anchors, self._owners[places] - anchors.start, self._rows[places])

    def find(self, anchors: Anchors) -> Known:
        places = self._places(anchors)
        return self._known_at(anchors, places[self._shown[places]])

    def barred(self, anchors: Anchors, found: Known) -> Known:
        places = self._places(anchors)
        return found if self._shown[places].all() else self._known_at(anchors, places)

    def weakest(self, anchors: Anchors, known: Known) -> Array:
        scores = np.full(len(anchors.rows), 1, np.float32)
        np.minimum.at(scores, known.hits.query, known.hits.score)
        return scores


class ClassPositives(Positives):
    """Every corpus row of the anchor's class is a positive. They are searched, since a list is quadratic."""

    corpus_classes: Array

    def __init__(self, anchors: Records, corpus: Records, copy_threshold: float) -> None:
        super().__init__(anchors, corpus, copy_threshold)
        ours, theirs = (each.side.table.read([str(each.label)]).to_series() for each in (anchors, corpus))
        dtype = common_type(f"the anchors' {ours.name!r}", ours.dtype, f"the corpus's {theirs.name!r}", theirs.dtype)
        labels = pl.concat([ours.cast(dtype), theirs.cast(dtype)])
        keys = (labels.fill_nan(None) if dtype.is_float() else labels).to_frame()
        classes = Groups(keys).of(keys)
        self.groups, self.corpus_classes = np.split(classes, [len(anchors.ids)])

    def _members(self) -> tuple[Array, Array]:
        return self.corpus_classes, np.arange(len(self.corpus_classes))

    def _blocks(self) -> Iterator[tuple[int, Corpus]]:
        for block in self.corpus.side.blocks:
            rows, classes = block.load().rows, self.corpus_classes[block.start : block.stop]
            hashes = self.corpus.text_hashes
            kinds = classes if hashes is None else text_keys(classes, hashes[block.start : block.stop]).view(np.int64)
            is_first = first_copies(rows.matrix, kinds) == np.arange(len(rows))
            yield block.start, Corpus(rows, groups=np.where(is_first, classes, -1))

    def _nearest(self, queries: Rows, classes: Array, threshold: float | None = None) -> Hits:
        nearest = Best(len(queries), 1)
        for start, corpus in self._blocks():
            hits = search(corpus, queries, k=1, threshold=threshold, groups=classes, floors=nearest.cutoffs())
            nearest.add(hits._asdict(), start)
        return nearest.hits()

    def find(self, anchors: Anchors) -> Known:
        """Give each anchor the nearest row of its class that is not a copy of it."""
        nearest, hashes = Best(len(anchors.rows), 1), self.corpus.text_hashes
        for start, corpus in self._blocks():
            pending, floors, k, found = np.arange(len(anchors.rows)), nearest.cutoffs(), 3, []
            while len(pending):
                own_floors = None if floors is None else floors[pending]
                hits = search(
                    corpus, anchors.rows.take(pending), k=k, groups=anchors.groups[pending], floors=own_floors
                )
                has_more = np.bincount(hits.query, minlength=len(pending)) == k
                other = hits.score < self.copy_threshold
                if hashes is not None:
                    other &= ~anchors.have_texts(pending[hits.query], hashes[start + hits.row])
                hits = hits.take(other)
                found.append(hits._replace(query=pending[hits.query]))
                has_more[hits.query] = False
                pending, k = pending[has_more], 4 * k
            nearest.add(best(concatenate(found), len(anchors.rows), 1)._asdict(), start)
        return self.known(anchors, *nearest.hits()[:2])

    def weakest(self, anchors: Anchors, known: Known) -> Array:
        opposite = Rows(0 - anchors.rows.matrix, anchors.rows.defined, "cosine")
        furthest, scores = self._nearest(opposite, anchors.groups), np.full(len(opposite), 1, np.float32)
        scores[furthest.query] = -furthest.score
        return scores

    def overlooked(self, anchors: Anchors, negatives: Hits, most_vectors: int) -> Hits:
        row_count = len(self.corpus_classes)
        distinct, places = np.unique(anchors.groups[negatives.query] * row_count + negatives.row, return_inverse=True)
        originals = np.full(len(distinct), -1)
        for start in range(0, len(distinct), most_vectors):
            classes, rows = np.divmod(distinct[start : start + most_vectors], row_count)
            copied = self._nearest(self.corpus.side.take(rows), classes, float(self.copy_threshold))
            originals[start + copied.query] = copied.row
        return negatives._replace(row=originals[places]).take(originals[places] >= 0)
