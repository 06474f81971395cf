"""Reading a table of anchor ids and corpus ids."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from simsearch.errors import DataError, Option, OptionError, SchemaError, SimsearchError
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.records import Records
from simsearch.tables.blocks import project
from simsearch.tables.cells import as_labels, as_type
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.keys import common_type
from simsearch.tables.source import Source
from simsearch.vectors.labels import read_labels


def _rows_of(wanted: pl.Series, records: Records) -> Array:
    side, column = records.side.name.strip(), f"column {wanted.name!r} of the positives"
    hint = " (no id column was named, so ids are row numbers)" * (records.id is None)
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


def _refuse_non_matches(labels: pl.Series) -> None:
    """Labelled pairs are easily given in place of positives, and would be trained on as matches."""
    try:
        similar, labelled = read_labels("column 'label'", as_labels(labels))
    except SimsearchError:  # it holds something else, such as classes
        return
    if labelled.any() and not (is_match := similar & labelled).all():
        raise DataError(
            f"every row of the positives counts as a match, but its column 'label' does not say so at row "
            f"{is_match.argmin()}; keep only the matches, or drop that column"
        )


def open_pairs(
    data: TableLike, columns: Sequence[str] | None, sides: Sequence[Source], ids: Sequence[str | None]
) -> pl.DataFrame:
    """Return the anchor ids and the corpus ids. Where those of a side are a CSV file's text, they take their type."""
    source = open_source(data)
    if columns is None:
        own_names = list(map(str, ids))
        columns = own_names if len(set(own_names) & set(source.schema)) == 2 else ("anchor", "positive")
    if isinstance(columns, str) or len(columns) != 2 or columns[0] == columns[1]:
        raise OptionError(
            Option("positive_columns"), f" should name the anchor and corpus id columns; found {columns!r}"
        )
    try:
        names = [source.column(name) for name in columns]
    except SchemaError as error:
        advice = ". Name the two id columns with ", Option("positive_columns")
        raise SchemaError("in the positives, ", *error.parts, *advice) from None
    for name, side, id in zip(names, sides, ids, strict=True):
        if id is not None:
            side.like(id, source.schema[name])
    labels = [name for name in source.schema if name.lower() == "label" and name not in names]
    frame = source.frame([*names, *labels])
    for name in labels:
        _refuse_non_matches(frame[name])
    return project(frame, names)


def read_pairs(listed: pl.DataFrame, anchors: Records, corpus: Records) -> tuple[Array, Array]:
    """Return the anchor's row and the corpus row of each listed pair."""
    anchor_ids, corpus_ids = listed
    return _rows_of(anchor_ids, anchors), _rows_of(corpus_ids, corpus)
