"""An id in a sheet may name a real record, but the wrong one. The fields beside it tell."""

import numpy as np
import polars as pl

from simsearch.errors import DataError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.records import SUFFIXES, Records
from simsearch.tables.columns import find_column, named

_EXCEL_ROUNDING = 1e-14
_ID_CHANGED = "a spreadsheet may have taken the id for a number"
_TABLE_CHANGED = "the table's rows have moved since, and row numbers were its ids"


def check_ids_fit_fields(sheet: pl.DataFrame, records: Records, wanted: Array) -> None:
    """Refuse a wanted row whose fields are not those of its id, but of a record that is easily mistaken for it.

    A spreadsheet turns "007" into "7", which may be an id too. Row numbers all shift when a table is edited.
    """
    rows = np.flatnonzero(wanted)
    for side, suffix in zip((0, -1), SUFFIXES, strict=True):
        fields = [
            (sheet[found].gather(rows), columns[side])
            for name, columns in records.fields.items()
            if name != "id"
            and (found := named(name + suffix, sheet.columns))
            and sheet[found].dtype == columns[side].dtype == pl.String
        ]
        ids = records.ids[side]
        is_numbered = ids.dtype.is_integer() and bool((ids.to_numpy() == np.arange(len(ids))).all())
        if not fields or not (is_numbered or ids.dtype == pl.String):
            continue
        given = sheet[find_column(f"id{suffix}", sheet.columns)]
        places = records.rows_of(given, side, wanted) - records.first_rows[side]
        filled = np.sum([shown.is_not_null() for shown, _ in fields], axis=0)
        fitting = np.sum([(shown == own.gather(places)).fill_null(False) for shown, own in fields], axis=0)
        if not len(doubtful := np.flatnonzero(fitting < filled)):
            continue
        numbers = ids.cast(pl.Float64, strict=False).to_numpy()
        for at in doubtful.tolist():
            number = numbers[places[at]]
            others = np.flatnonzero(is_numbered | (abs(numbers - number) <= _EXCEL_ROUNDING * abs(number)))
            agreeing = np.zeros(len(others), int)
            for shown, own in fields:
                agreeing += own.gather(others).eq_missing(shown[at]).to_numpy() & (shown[at] is not None)
            if agreeing.max(initial=0) >= (filled[at] if is_numbered else fitting[at] + 1):
                cause = _TABLE_CHANGED if is_numbered else _ID_CHANGED
                raise DataError(
                    f"column {given.name!r} has {given[int(rows[at])]!r} at row {rows[at]}, but the fields there are "
                    f"those of {ids[int(others[agreeing.argmax()])]!r}; {cause}"
                )
