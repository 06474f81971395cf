import datetime
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.io.write import write

TABLE = pl.DataFrame(
    {
        "id": ["007", "7", None],
        "^text$": ['=1+1, "x"\r\n\ty', "", " é "],
        "emb": [[0.1, 1e-300], None, [1 / 3, None]],
    }
)
FORMS = {"frame": lambda table: table, "lazy": pl.DataFrame.lazy, "batches": lambda table: table.iter_slices(1)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "CSV", "tsv"])
def test_what_is_written_is_read_back(tmp_path, form, ending):
    write(FORMS[form](TABLE), path := tmp_path / f"out.{ending}")
    assert_frame_equal(ss.scan(path).collect(), TABLE)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "csv"])
def test_the_output_may_be_the_input(tmp_path, ending):
    write(TABLE, path := tmp_path / f"out.{ending}")
    write(ss.scan(path).reverse(), path)
    assert_frame_equal(ss.scan(path).collect(), TABLE.reverse())


@pytest.mark.parametrize("failure", [ss.DataError, KeyboardInterrupt])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, failure):
    def batches():
        assert threading.current_thread() is caller
        yield from [TABLE] * 5
        raise failure("stop")

    caller = threading.current_thread()
    (path := tmp_path / "out.parquet").write_text("earlier")
    with pytest.raises(failure):
        write(batches(), path)
    with pytest.raises(ss.DataError):
        write(pl.LazyFrame({"v": ["[x]"]}).select(pl.col("v").sim.parse()), path)
    with pytest.raises(ss.SchemaError, match="share one schema"):
        write([TABLE, TABLE.drop("id")], path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_an_empty_batch_keeps_the_columns(tmp_path):
    write([TABLE.clear()], tmp_path / "out.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), TABLE.clear())


def test_types_that_csv_lacks_are_spelt_out(tmp_path):
    images = [[{"bytes": b"\xff", "path": "é"}, None]]
    table = pl.DataFrame({"images": images, "raw": [b"\xff"], "took": [datetime.timedelta(seconds=90)]})
    write(table, tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv").rows() == [('[{"bytes":"/w==","path":"é"},null]', "/w==", "PT1M30S")]


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    refusals = {"a.npy": ss.OptionError, "a": ss.OptionError, "no/a.csv": FileNotFoundError, "folder.csv": OSError}
    for name, error in refusals.items():
        with pytest.raises(error, match=name):
            write(TABLE, tmp_path / name)
