"""What people have said about pairs. It is all that a matcher remembers."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import DataError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.mistaken_ids import check_ids_fit_fields
from simsearch.labeling.matching.records import Records
from simsearch.tables.cells import UNSURE_WORDS, as_labels
from simsearch.tables.columns import find_column
from simsearch.tables.inputs import TableLike, read_frame
from simsearch.vectors.labels import read_labels

NO, YES, UNSURE, UNDO, BLANK = range(5)
TEACH, AUDIT = "teach", "audit"
SPELLINGS = ("no", "yes", "unsure")
_WORDS = dict.fromkeys(UNSURE_WORDS, UNSURE) | {"undo": UNDO}


class Answers(NamedTuple):
    """The latest answer about each pair, in the order of the pairs' keys."""

    keys: Array = np.zeros(0, np.int64)  # a * rows + b
    verdicts: Array = np.zeros(0, np.int8)  # NO, YES or UNSURE
    is_audit: Array = np.zeros(0, bool)

    def take(self, chosen: Array) -> "Answers":
        return Answers(*(column[chosen] for column in self))

    def teaching(self) -> "Answers":
        return self.take(~self.is_audit & (self.verdicts <= YES))

    def updated(self, later: "Answers") -> "Answers":
        both = Answers(*map(np.concatenate, zip(self, later, strict=True)))
        _, places = np.unique(both.keys[::-1], return_index=True)
        latest = both.take(len(both.keys) - 1 - places)
        return latest.take(latest.verdicts != UNDO)


def _tidy(cells: pl.Series) -> pl.Series:
    return cells.cast(pl.String).str.strip_chars().str.to_lowercase()


def _verdicts(labels: pl.Series) -> Array:
    special = np.full(len(labels), BLANK)
    if isinstance(labels.dtype, pl.String | pl.Categorical | pl.Enum):
        special = _tidy(labels).replace_strict(_WORDS, default=BLANK, return_dtype=pl.Int8).fill_null(BLANK).to_numpy()
        labels = as_labels(labels.cast(pl.String).set(pl.Series(special != BLANK), None))
    similar, labelled = read_labels(
        f"column {labels.name!r}", labels.fill_nan(None) if labels.dtype.is_float() else labels
    )
    return np.where(labelled, similar, special).astype(np.int8)


def read_answers(data: TableLike, records: Records, audit_keys: Collection[int]) -> Answers:
    """Read the rows that have a label. One with no purpose is part of an audit if its pair is in `audit_keys`."""
    table = read_frame(data)
    id_a, id_b, labels = (table[find_column(name, table.columns)] for name in ("id_a", "id_b", "label"))
    verdicts = _verdicts(labels)
    given = verdicts != BLANK
    a, b = records.find(id_a, id_b, given)
    check_ids_fit_fields(table, records, given)
    keys = a * records.rows + b
    is_audit = np.isin(keys, np.fromiter(audit_keys, np.int64))
    for name in table.columns:
        if name.strip().lower() == "purpose":
            purposes = _tidy(table[name]).fill_null("")
            if (wrong := ~purposes.is_in([TEACH, AUDIT, ""]).to_numpy() & given).any():
                row = int(wrong.argmax())
                raise DataError(
                    f"column {name!r} should hold 'teach' or 'audit'; found {table[name][row]!r} at row {row}"
                )
            purposes = purposes.filter(given)
            is_audit = np.where((purposes == "").to_numpy(), is_audit, (purposes == AUDIT).to_numpy())
    return Answers(keys, verdicts[given], is_audit)
