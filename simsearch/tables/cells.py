"""Text cells as the numbers, labels and keys that they stand for, and never as a spreadsheet's formulas."""

import logging
from collections.abc import Iterable, Iterator

import polars as pl

from simsearch.errors import DataError
from simsearch.tables.blocks import frame_of
from simsearch.tables.exported import MISSING, excerpt

UNSURE_WORDS = ("unsure", "?")  # an answer that gives no label
_TRUTHS = dict.fromkeys(["true", "yes", "y"], "1") | dict.fromkeys(["false", "no", "n"], "0")
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_HARMLESS = r"^'* *[+-](([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)?$"  # a number, or a lone sign


def _tidy(cells: pl.Series) -> pl.Series:
    words = cells.alias("").str.strip_chars().str.to_lowercase()  # Polars takes some names for patterns
    return words.set(words.is_in(MISSING).fill_null(False), None)


def _require(cells: pl.Series, wrong: pl.Series, expected: str, first_row: int) -> None:
    if wrong.any():
        row = wrong.arg_true()[0]
        found = f"{excerpt(cells[row])} at row {first_row + row}"
        raise DataError(f"column {cells.name!r} should hold {expected}; found {found}")


def _has_decimal_commas(words: pl.Series) -> bool:
    """1,200 may be either. A cell such as 0,025 or 1,5 settles it, unless another has a point."""
    may_be_thousands = words.str.contains(r"^[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+$")
    has_comma, has_point = (words.str.contains(mark, literal=True) for mark in ",.")
    return (has_comma & ~may_be_thousands).any() and not has_point.any()


def as_numbers(cells: pl.Series, first_row: int = 0) -> pl.Series:
    if cells.dtype != pl.String:
        return cells
    numbers = cells.alias("").cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        words = _tidy(cells)
        numbers = (words.str.replace(",", ".") if _has_decimal_commas(words) else words).cast(pl.Float64, strict=False)
        _require(cells, words.is_not_null() & numbers.is_null(), "plain numbers, like 0.75", first_row)
    return numbers.fill_nan(None).alias(cells.name)


def as_labels(cells: pl.Series, first_row: int = 0) -> pl.Series:
    if cells.dtype != pl.String:
        return cells
    words = _tidy(cells)
    words = words.set(words.is_in(UNSURE_WORDS).fill_null(False), None)
    numbers = words.replace(_TRUTHS).str.replace(",0$", "").cast(pl.Float64, strict=False)
    wrong = words.is_not_null() & ~numbers.is_in([1.0, 0.0, -1.0]).fill_null(False)
    _require(cells, wrong, "labels (1, true or yes for similar; -1, 0, false or no for dissimilar)", first_row)
    return numbers.cast(pl.Int8).alias(cells.name)


def as_sort_key(cells: pl.Series) -> pl.Series:
    """Return numbers if the column holds any, since as text "10" sorts before "9"; else the text."""
    if cells.dtype != pl.String:
        return cells
    words = _tidy(cells)
    whole = words.cast(pl.Int128, strict=False)
    if whole.null_count() == words.null_count():
        return whole.alias(cells.name)
    readable = words.str.replace(",", ".").cast(pl.Float64, strict=False).count()
    return as_numbers(cells) if 2 * readable > words.count() else cells


def as_keys(cells: pl.Series, first_row: int = 0) -> pl.Series:
    """R writes NA for a missing key, and Python's `str` writes None. But both can be names: NA is Namibia."""
    if (unclear := cells.alias("").str.strip_chars().is_in(["NA", "None"])).any():
        row = unclear.arg_true()[0]
        raise DataError(
            f"column {cells.name!r} has {cells[row]!r} at row {first_row + row}, which may be a missing key or a name; "
            "empty such cells, or if it is a name, spell it otherwise or read the file with ss.scan first"
        )
    return cells


def as_type(dtype: pl.DataType, cells: pl.Series, first_row: int = 0) -> pl.Series:
    """Give text the type of the column that it is to meet. "007" is not the integer 7, so that is an error."""
    if cells.dtype != pl.String or dtype in (pl.String, pl.Null):
        return cells
    if dtype.is_float():
        return as_numbers(cells, first_row).cast(dtype)
    texts = cells.alias("")
    if dtype == pl.Boolean:
        typed = _tidy(cells).replace(_TRUTHS).replace_strict({"1": True, "0": False}, default=None)
    elif dtype == pl.Date:
        typed = texts.str.to_date("%Y-%m-%d", strict=False)
    elif isinstance(dtype, pl.Datetime):
        layout = "%Y-%m-%dT%H:%M:%S%.f" + ("%#z" if dtype.time_zone else "")
        moments = texts.str.replace(" ", "T", literal=True)
        typed = moments.str.to_datetime(layout, time_unit=dtype.time_unit, time_zone=dtype.time_zone, strict=False)
    elif dtype == pl.Time:
        typed = texts.str.to_time("%H:%M:%S%.f", strict=False)
    elif dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
        return cells  # the caller's own check of types refuses it
    else:
        typed = texts.cast(dtype, strict=False)
    wrong = typed.is_null()
    if dtype.is_integer():
        wrong |= typed.cast(pl.String) != texts
    elif isinstance(dtype, pl.Decimal | pl.Datetime):  # which round the digits that they have no room for
        decimals = dtype.scale if isinstance(dtype, pl.Decimal) else {"ms": 3, "us": 6, "ns": 9}[dtype.time_unit]
        wrong |= texts.str.contains(rf"\.\d{{{decimals}}}0*[1-9]")
    _require(
        cells, wrong & _tidy(cells).is_not_null(), f"{dtype} values, like the column it is matched with", first_row
    )
    return typed.cast(dtype).alias(cells.name)


def is_formula(texts: pl.Series) -> pl.Series:
    found = texts.str.contains(_FORMULA).fill_null(False)
    return found & ~texts.str.contains(_HARMLESS) if found.any() else found


def without_formulas(batches: Iterable[pl.DataFrame], file: str) -> Iterator[pl.DataFrame]:
    """Put an apostrophe before each name and cell that would run, and before any that looks as if it had got one.

    Reading takes one off again. At the end a warning counts the cells, since other programs will see the marks.
    """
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
    found = is_formula(texts)
    return ("'" + texts).zip_with(found, texts) if found.any() else texts
