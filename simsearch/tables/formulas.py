"""Keeps a CSV file's text from running as a spreadsheet formula, in a way that reading undoes.

Such text gets an apostrophe before it. So does text that looks as if it had got one, and reading takes one off.
"""

import logging
from collections.abc import Iterable, Iterator

import polars as pl

from simsearch.expr.exported import excerpt
from simsearch.tables.inputs import frame_of

_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_HARMLESS = r"^'* *[+-](([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)?$"  # a number, or a lone sign


def _is_formula(texts: pl.Series) -> pl.Series:
    found = texts.str.contains(_FORMULA).fill_null(False)
    return found & ~texts.str.contains(_HARMLESS) if found.any() else found


def without_formulas(batches: Iterable[pl.DataFrame], file: str) -> Iterator[pl.DataFrame]:
    """Mark names and cells, and at the end say how many cells, since other programs will see the apostrophes."""
    count = 0
    for batch in batches:
        columns = []
        for name, cells in zip(_marked(pl.Series(batch.columns, dtype=pl.String)), batch, strict=True):
            if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
                texts = cells.cast(pl.String).alias("")  # Polars takes some names for patterns
                cells = _marked(texts)
                count += int((cells != texts).sum())
            columns.append(cells.alias(name))
        yield frame_of(columns)
    if count:
        logging.getLogger("simsearch").warning(
            "%s: put ' before %s cell(s) that a spreadsheet would run as a formula; simsearch reads them back as they "
            "were, and for other programs .parquet and .jsonl leave text as it is",
            *(file, f"{count:,}"),
        )


def _marked(texts: pl.Series) -> pl.Series:
    found = _is_formula(texts)
    return ("'" + texts).zip_with(found, texts) if found.any() else texts


class Restorer:
    """Takes the marks off one file's texts. In another program's file they may be the text's own, so it warns once."""

    def __init__(self, file: str) -> None:
        self._file, self._has_warned = file, False

    def __call__(self, texts: pl.Series) -> pl.Series:
        marked = texts.str.starts_with("'")
        if not marked.any() or not (marked := marked & _is_formula(texts)).any():
            return texts
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("simsearch").warning(
                "%s: dropped the ' that marks a formula as text, from cells such as %s; if it is part of the text, "
                "double it, or use .parquet or .jsonl",
                *(self._file, excerpt(texts.filter(marked)[0])),
            )
        return texts.str.strip_prefix("'").zip_with(marked, texts)
