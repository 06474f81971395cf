import csv
import datetime
import random
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.tables.write import write

TABLE = pl.DataFrame(
    {
        "id": ["007", "7", None],
        "^text$": ['=1+1, "x"\r\n\ty', "", " é "],
        "emb": [[0.1, 1e-300], None, [1 / 3, None]],
    }
)


@pytest.mark.parametrize("batch_rows", [1, 3])
@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "CSV", "tsv"])
def test_what_is_written_is_read_back(tmp_path, batch_rows, ending):
    write(TABLE.iter_slices(batch_rows), path := tmp_path / f"out.{ending}")
    assert_frame_equal(ss.scan(path).collect(), TABLE)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "csv"])
def test_the_output_may_be_the_input(tmp_path, ending):
    write([TABLE], path := tmp_path / f"out.{ending}")
    write(ss.scan(path).reverse().collect_batches(), path)
    assert_frame_equal(ss.scan(path).collect(), TABLE.reverse())


@pytest.mark.parametrize("failure", [ss.DataError, KeyboardInterrupt])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, failure):
    def batches():
        assert threading.current_thread() is caller
        yield from [TABLE] * 5
        raise failure("stop")

    caller = threading.current_thread()
    (path := tmp_path / "out.parquet").write_text("earlier")
    for _ in range(100):  # Polars' threads outlive a failed query
        with pytest.raises(failure):
            write(batches(), path)
    with pytest.raises(ss.SchemaError, match="share one schema"):
        write([TABLE, TABLE.drop("id")], path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_an_empty_batch_keeps_the_columns(tmp_path):
    write([TABLE.clear()], tmp_path / "out.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), TABLE.clear())


def test_types_that_csv_lacks_are_spelt_out(tmp_path):
    images = [[{"bytes": b"\xff", "path": "é"}, None]]
    table = pl.DataFrame({"images": images, "raw": [b"\xff"], "took": [datetime.timedelta(seconds=90)]})
    write([table], tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv").rows() == [('[{"bytes":"/w==","path":"é"},null]', "/w==", "PT1M30S")]


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    refusals = {"a.npy": ss.OptionError, "a": ss.OptionError, "no/a.csv": FileNotFoundError, "folder.csv": OSError}
    for name, error in refusals.items():
        with pytest.raises(error, match=name):
            write([TABLE], tmp_path / name)


FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@a", "\t=1", "\r1", " =1", "\n=1", "-1\n+A1", "'=1", "''@a"]
PLAIN = ["-1.5e3", "+7", "-0,5", "-", "a=b", "'tis", "'-5", "'"]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize(("ending", "separator"), [("csv", ","), ("tsv", "\t")])
def test_text_that_a_spreadsheet_would_run_is_marked_and_read_back(tmp_path, caplog, ending, separator, dtype):
    table = pl.DataFrame({"=name": pl.Series(FORMULAS + PLAIN, dtype=dtype), "score": -0.5})
    write(table.iter_slices(4), path := tmp_path / f"out.{ending}")
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=name", "score"]
    assert rows == [[text, "-0.5"] for text in ["'" + formula for formula in FORMULAS] + PLAIN]
    assert f"before {len(FORMULAS)} cell" in caplog.text
    assert ss.scan(path).collect()["=name"].to_list() == FORMULAS + PLAIN


@pytest.mark.parametrize("ending", ["csv", "tsv"])
def test_any_text_is_read_back(tmp_path, ending):
    chance = random.Random(0)
    texts = ["".join(chance.choices("'\"=+-@ \t\r\n,;|1a", k=chance.randint(0, 5))) for _ in range(5000)]
    table = pl.DataFrame({"row": map(str, range(5000)), "text": texts})
    write([table], path := tmp_path / f"out.{ending}")
    assert_frame_equal(ss.scan(path, vectors=[]).collect(), table)


def test_bytes_in_a_map_are_spelt_in_base64(tmp_path):
    write([pl.Series("m", [{"k": b"\xff"}, None], pl.Map(pl.String, pl.Binary)).to_frame()], tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == '{"m":{"k":"/w=="}}\n{"m":null}\n'
