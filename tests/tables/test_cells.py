import datetime
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_series_equal

import simsearch as ss
from simsearch.tables.cells import as_labels, as_sort_key, as_type
from simsearch.tables.write import write

MOMENT = datetime.datetime(2024, 2, 1, 12, 30, 5, 250)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**64 - 1, pl.UInt64),
        (-3, pl.Int8),
        (0.1, pl.Float32),
        (False, pl.Boolean),
        (Decimal("1.10"), pl.Decimal(5, 2)),
        ("a", pl.Enum(["a"])),
        (MOMENT.date(), pl.Date),
        (MOMENT.time(), pl.Time),
        (MOMENT, pl.Datetime("us")),
        (MOMENT.replace(tzinfo=datetime.UTC), pl.Datetime("ns", "Europe/Paris")),
    ],
)
def test_a_csv_cell_takes_back_its_type(tmp_path, value, dtype):
    typed = pl.Series("x", [value, None], dtype)
    write([typed.to_frame().with_row_index()], tmp_path / "a.csv")
    assert_series_equal(as_type(typed.dtype, ss.scan(tmp_path / "a.csv").collect()["x"]), typed)


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        ("007", pl.Int64()),
        ("300", pl.Int8()),
        ("1,500", pl.Float64()),
        ("2", pl.Boolean()),
        ("1/2/24", pl.Date()),
        ("1.115", pl.Decimal(5, 2)),
        ("2024-01-01 00:00:00.0004", pl.Datetime("ms")),
    ],
)
def test_a_cell_that_does_not_fit_names_its_row(cell, dtype):
    with pytest.raises(ss.DataError, match=f"found '{cell}' at row 11"):
        as_type(dtype, pl.Series("x", ["", cell]), first_row=10)


def test_labels():
    cells = pl.Series("label", ["TRUE", " False ", "1.0", "-1", "", None])
    assert as_labels(cells).to_list() == [1, 0, 1, -1, None, None]
    with pytest.raises(ss.DataError, match="'2' at row 1"):
        as_labels(pl.Series("label", ["1", "2"]))


def test_sort_keys():
    assert as_sort_key(pl.Series([str(2**64 - 1), "9", ""])).to_list() == [2**64 - 1, 9, None]
    assert as_sort_key(pl.Series(["2024-02-01", "2024-01-31"])).dtype == pl.String
    with pytest.raises(ss.DataError, match="'1,200' at row 2"):
        as_sort_key(pl.Series(["1.5", "9", "1,200"]))
