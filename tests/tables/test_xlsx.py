import zipfile
from datetime import date, datetime

import openpyxl
import polars as pl
import pytest

import simsearch as ss
from simsearch.tables import xlsx
from simsearch.tables.write import write

TEXTS = ["007", "7", "1E5", "=1+1", "#N/A", "'=x", " TRUE ", "a\x0b\r\nb", "_x0041_ _x000D_", "東京 שלום 🙂", None]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_text_stays_text(tmp_path):
    write([pl.DataFrame({"=name": TEXTS, "row": range(len(TEXTS))})], path := tmp_path / "a.xlsx")
    assert ss.scan(path).collect()["=name"].to_list() == TEXTS
    cells = openpyxl.load_workbook(path).active["A"][:-1]
    assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}


def test_no_value_is_rounded(tmp_path):
    columns = {
        "big": pl.Series([2**64 - 1, 1], dtype=pl.UInt64),
        "small": pl.Series([0.1, float("inf")], dtype=pl.Float32),
        "exact": [0.1 + 0.2, 1e300],
        "day": [date(2024, 2, 29), date(1850, 1, 1)],
        "flag": [True, None],
        "emb": [[0.5, 1.0], None],
    }
    write([pl.DataFrame(columns)], path := tmp_path / "a.xlsx")
    assert ss.scan(path).collect().rows() == [
        ("18446744073709551615", "0.1", "0.30000000000000004", "2024-02-29", "true", [0.5, 1.0]),
        ("1", "inf", "1e+300", "1850-01-01", None, None),
    ]


def test_a_typed_workbook(tmp_path, caplog):
    rows = [["Spring list"], [], [None, " sku ", "when"], [None, 7.0, datetime(2024, 1, 2), "note"], [], [None, 10**16]]
    table = ss.scan(workbook(tmp_path / "a.XLSX", Empty=[], Notes=[["hello"]], Data=rows)).collect()
    assert table.to_dict(as_series=False) == {
        "sku": ["7", "1.00000000000000e+16"],
        "when": ["2024-01-02", None],
        "D": ["note", None],
    }
    assert "read the worksheet 'Data', and not 'Notes'" in caplog.text


def test_one_column_with_a_note_beside_it_loses_no_row(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Data=[["sku"], ["A1"], ["B2", "check this"], ["C3"]])
    assert ss.scan(path).collect()["sku"].to_list() == ["A1", "B2", "C3"]


def test_what_cannot_be_read_or_written(tmp_path, monkeypatch):
    path = tmp_path / "a.xlsx"
    path.write_text("id_a,id_b\n")
    with pytest.raises(ss.StorageError, match=r"a\.xlsx is damaged"):
        ss.scan(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(ss.StorageError, match=r"a\.xlsx is damaged"):
        ss.scan(path)
    with pytest.raises(ss.SchemaError, match="two columns named 'a'"):
        ss.scan(workbook(path, Data=[["a", "a"]]))
    before = path.read_bytes()
    with pytest.raises(ss.LimitError, match="32,767 characters at row 1"):
        write([pl.DataFrame({"text": ["a", "b" * 40_000]})], path)
    assert path.read_bytes() == before
    monkeypatch.setattr(xlsx, "find_spec", lambda _name: None)
    with pytest.raises(ss.OptionError, match=r"install simsearch\[excel\]"):
        ss.scan(path)
