"""Reading a table of anchor ids and corpus ids."""

from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import DataError, OptionError, SchemaError, SimsearchError
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.records import Records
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
    if records.id is None and records.side.index is None:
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
