"""Positives from a table of anchor ids and corpus ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import DataError, OptionError, SchemaError, SimsearchError
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.positives import Known, Positives
from simsearch.labeling.mining.records import Anchors, Records
from simsearch.search.hits import Hits
from simsearch.tables.cells import as_labels, as_type
from simsearch.tables.keys import common_type
from simsearch.tables.labelled import as_table, read_columns
from simsearch.vectors.labels import read_labels


def _rows_of(wanted: pl.Series, records: Records) -> Array:
    side, column = records.side.name.strip(), f"column {wanted.name!r} of the positives"
    hint = " (without id=, ids are row numbers)" * (records.id is None)
    try:
        wanted = as_type(records.ids.dtype, wanted)
    except DataError as error:
        raise DataError(f"in the positives, {error}{hint}") from None
    dtype = common_type(f"the id of {side}", records.ids.dtype, column, wanted.dtype)
    if records.id is None:
        numbers = wanted.cast(pl.Int64, strict=False).to_numpy()
        if ((numbers >= 0) & (numbers < len(records))).all():
            return numbers.astype(np.int64)
    stored, asked = (ids.cast(dtype).to_frame("id") for ids in (records.ids, wanted))
    rows = asked.join(stored.with_row_index("row"), on="id", how="left", maintain_order="left")["row"]
    if rows.has_nulls():
        place = int(rows.is_null().arg_true()[0])
        raise DataError(f"{column} has {wanted[place]!r} at row {place}, which is no id of {side}{hint}")
    return rows.to_numpy().astype(np.int64)


def _refuse_non_matches(table: pl.DataFrame | pl.LazyFrame) -> None:
    """Labelled pairs are easily given in place of positives, and would be trained on as matches."""
    try:
        similar, labelled = read_labels("column 'label'", read_columns(table, {"label": as_labels}).to_series())
    except SimsearchError:  # there is no such column, or it holds something else, such as classes
        return
    if labelled.any() and not (is_match := similar & labelled).all():
        raise DataError(
            f"every row of the positives counts as a match, but its column 'label' does not say so at row "
            f"{is_match.argmin()}; keep only the matches, or drop that column"
        )


def read_pairs(data: Any, columns: tuple[str, str] | None, anchors: Records, corpus: Records) -> tuple[Array, Array]:
    """Return the anchor's row and the corpus row of each listed pair."""
    table = as_table(data)
    if columns is None:
        own_names = str(anchors.id), str(corpus.id)
        columns = own_names if len(set(own_names) & set(table.collect_schema())) == 2 else ("anchor", "positive")
    if isinstance(columns, str) or len(columns) != 2 or columns[0] == columns[1]:
        raise OptionError(f"positive_columns should name the anchor and corpus id columns; found {columns!r}")
    try:
        anchor_ids, corpus_ids = read_columns(table, dict.fromkeys(columns))
    except SchemaError as error:
        raise SchemaError(f"in the positives, {error}. Name the two id columns with positive_columns") from None
    if "label" not in columns:
        _refuse_non_matches(table)
    return _rows_of(anchor_ids, anchors), _rows_of(corpus_ids, corpus)


class ListedPositives(Positives):
    def __init__(
        self, anchors: Records, corpus: Records, copy_threshold: float, memory: int, owners: Array, rows: Array
    ) -> None:
        super().__init__(anchors, corpus, copy_threshold, memory)
        pairs = owners * len(corpus) + rows
        if anchors.side.table is corpus.side.table and anchors.side.on == corpus.side.on:
            # Within one table, a row that lists an anchor as its positive is no negative for that anchor.
            pairs = np.concatenate([pairs, rows * len(corpus) + owners])
        distinct, firsts = np.unique(pairs, return_index=True)
        self.groups, self.members = np.arange(len(anchors)), np.divmod(distinct, len(corpus))
        self._is_listed = firsts < len(owners)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        owners = self.members[0]
        while start < stop:
            too_many = np.searchsorted(owners, start) + self.most_vectors
            end = stop if too_many >= len(owners) else min(stop, max(start + 1, int(owners[too_many])))
            yield start, end
            start = end

    def find(self, anchors: Anchors) -> tuple[Hits, Known]:
        own = slice(*np.searchsorted(self.members[0], [anchors.start, anchors.start + len(anchors.rows)]))
        owners, rows, is_listed = self.members[0][own] - anchors.start, self.members[1][own], self._is_listed[own]
        known = self.known(anchors, owners, rows)
        shown = known if is_listed.all() else self.known(anchors, owners[is_listed], rows[is_listed])
        return shown.hits, known

    def weakest(self, anchors: Anchors, shown: Hits) -> Array:
        scores = np.ones(len(anchors.rows), np.float32)
        np.minimum.at(scores, shown.query, shown.score)
        return scores
