"""Text cells as the numbers, labels and keys that they stand for."""

import polars as pl

from simsearch.errors import DataError
from simsearch.expr.exported import MISSING, excerpt

_TRUTHS = {"true": "1", "false": "0"}


def _tidy(cells: pl.Series) -> pl.Series:
    words = cells.str.strip_chars().str.to_lowercase()
    return words.set(words.is_in(MISSING).fill_null(False), None)


def _require(cells: pl.Series, wrong: pl.Series, expected: str, first_row: int) -> None:
    if wrong.any():
        row = wrong.arg_true()[0]
        found = f"{excerpt(cells[row])} at row {first_row + row}"
        raise DataError(f"column {cells.name!r} should hold {expected}; found {found}")


def as_numbers(cells: pl.Series, first_row: int = 0) -> pl.Series:
    if cells.dtype != pl.String:
        return cells
    numbers = cells.str.strip_chars().cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() > cells.null_count():
        _require(cells, _tidy(cells).is_not_null() & numbers.is_null(), "plain numbers, like 0.75", first_row)
    return numbers


def as_labels(cells: pl.Series, first_row: int = 0) -> pl.Series:
    if cells.dtype != pl.String:
        return cells
    words = _tidy(cells)
    numbers = words.replace(_TRUTHS).cast(pl.Float64, strict=False)
    wrong = words.is_not_null() & ~numbers.is_in([1.0, 0.0, -1.0]).fill_null(False)
    _require(cells, wrong, "labels (1 or true for similar; -1, 0 or false for dissimilar)", first_row)
    return numbers.cast(pl.Int8)


def as_sort_key(cells: pl.Series) -> pl.Series:
    """Return numbers if the column holds any, since as text "10" sorts before "9"; else the text."""
    if cells.dtype != pl.String:
        return cells
    words = _tidy(cells)
    whole = words.cast(pl.Int128, strict=False)
    if whole.null_count() == words.null_count():
        return whole
    readable = words.cast(pl.Float64, strict=False).count()
    return as_numbers(cells) if 2 * readable > words.count() else cells


def as_type(dtype: pl.DataType, cells: pl.Series, first_row: int = 0) -> pl.Series:
    """Give text the type of the column that it is to meet. "007" is not the integer 7, so that is an error."""
    if cells.dtype != pl.String or dtype in (pl.String, pl.Null):
        return cells
    if dtype.is_float():
        return as_numbers(cells, first_row).cast(dtype)
    if dtype == pl.Boolean:
        typed = _tidy(cells).replace(_TRUTHS).replace_strict({"1": True, "0": False}, default=None)
    elif dtype == pl.Date:
        typed = cells.str.to_date("%Y-%m-%d", strict=False)
    elif isinstance(dtype, pl.Datetime):
        layout = "%Y-%m-%dT%H:%M:%S%.f" + ("%#z" if dtype.time_zone else "")
        moments = cells.str.replace(" ", "T", literal=True)
        typed = moments.str.to_datetime(layout, time_unit=dtype.time_unit, time_zone=dtype.time_zone, strict=False)
    elif dtype == pl.Time:
        typed = cells.str.to_time("%H:%M:%S%.f", strict=False)
    elif dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
        return cells  # the caller's own check of types refuses it
    else:
        typed = cells.cast(dtype, strict=False)
    wrong = typed.is_null()
    if dtype.is_integer():
        wrong |= typed.cast(pl.String) != cells
    elif isinstance(dtype, pl.Decimal | pl.Datetime):  # which round the digits that they have no room for
        decimals = dtype.scale if isinstance(dtype, pl.Decimal) else {"ms": 3, "us": 6, "ns": 9}[dtype.time_unit]
        wrong |= cells.str.contains(rf"\.\d{{{decimals}}}0*[1-9]")
    _require(cells, wrong & (cells != ""), f"{dtype} values, like the column it is matched with", first_row)
    return typed.cast(dtype).alias(cells.name)
