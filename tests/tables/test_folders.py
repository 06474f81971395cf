import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import simsearch as ss
from simsearch.tables.write import write


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content=None):
    """Write this text, or a Parquet file of one row whose id is the name."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        pl.DataFrame({"id": [path.name], "emb": [[1.0, 0.0]]}).write_parquet(path)
    else:
        path.write_text(content)


def ids(path):
    return ss.scan(path).collect()["id"].to_list()


@pytest.mark.parametrize("path", ["table", "table/data/day=1", "table/data/*/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "remedy"),
    [
        ("_delta_log/0.json", "pl.scan_delta"),
        ("metadata/v2.metadata.json", "pl.scan_iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark"),
        ("data/day=1/ducklake-01-delete.parquet", "DuckLake"),
    ],
)
def test_a_folder_that_keeps_deleted_rows_is_refused(path, marker, remedy):
    put("table/data/day=1/old.parquet")
    put(f"table/{marker}", "{}")
    for read in (ss.scan, ss.Index.build, lambda path: ss.pairs(path, k=1)):
        with pytest.raises(ss.StorageError, match=remedy):
            read(path)
    assert ids("table/data/day=1/old.parquet") == ["old.parquet"]


def test_a_folders_own_list_of_files_is_followed():
    Path("saved").mkdir()
    for name in ("data-0.arrow", "cache-1.arrow"):
        pl.DataFrame({"id": [name]}).write_ipc_stream(f"saved/{name}")
    put("saved/state.json", json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    put("saved/dataset_info.json", "{}")
    assert ids("saved") == ids("saved/*.arrow") == ["data-0.arrow"]

    put("job/old.parquet"), put("job/new.parquet")
    put("job/_committed_7", json.dumps({"added": ["new.parquet"], "removed": ["old.parquet"]}))
    assert ids("job") == ["new.parquet"]


def test_a_summary_file_that_disagrees_is_refused():
    footers = []
    pq.write_to_dataset(pa.table({"id": ["a", "b"], "day": [1, 2]}), "rows", ["day"], metadata_collector=footers)
    pq.write_metadata(pa.schema({"id": pa.string()}), "rows/_metadata", metadata_collector=footers)
    assert ids("rows") == ["a", "b"]
    pl.DataFrame({"id": ["a"]}).write_parquet("rows/day=1/old.parquet")
    with pytest.raises(ss.StorageError, match=r"disagrees with the folder about .*old\.parquet"):
        ids("rows")


@pytest.mark.parametrize("path", ["shards", "shards/*.npy"])
def test_numbers_in_names_sort_as_numbers(path):
    Path("shards").mkdir()
    for number in range(12):
        np.save(f"shards/emb_{number}.npy", np.eye(12)[[number]])
    assert ss.join(np.eye(12), path, k=1)["row_right"].to_list() == list(range(12))


def test_parquet_is_read_under_any_of_its_names():
    names = ["000000_0", "a.parquet", "c.parq", "d.parquet.gzip", "e.snappy"]
    for name in names:
        put(f"parts/{name}")
    for marker in ("_SUCCESS", "README.md", "LICENSE", "join-7.parts/input-0/0.parquet", "a.parquet.crc"):
        put(f"parts/{marker}", "text")
    assert ids("parts") == ids("parts/*") == names
    assert ids("parts/000000_0") == names[:1]


@pytest.mark.parametrize(("name", "content"), [("a.parquet.bak", None), ("b.csv.xz", "x"), ("part-00001", "id\nb")])
def test_a_file_that_may_be_a_part_is_not_passed_over(name, content):
    put("parts/a.parquet"), put(f"parts/{name}", content)
    with pytest.raises(ss.OptionError, match=f"{name} may be a part"):
        ss.scan("parts")


@pytest.mark.parametrize("out", ["parts/out.parquet", "parts/../parts/out.parquet", "link/out.parquet"])
@pytest.mark.parametrize("path", ["parts", "parts/*.parquet", "**/*.parquet"])
def test_an_output_that_the_next_run_would_read_is_refused(path, out):
    put("parts/a.parquet")
    Path("link").symlink_to("parts")
    with pytest.raises(ss.OptionError, match="next run would read it"):
        ss.dedupe(path, threshold=0.9, out=out)
    assert ss.dedupe("parts/a*.parquet", threshold=0.9, out=out) == 1


def test_an_output_inside_a_scanned_folder_is_refused(tmp_path):
    pl.DataFrame({"emb": [[1.0, 0.0]]}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(ss.OptionError, match="next run would read it"):
        ss.dedupe(ss.scan(tmp_path), threshold=0.9, out=tmp_path / "b.parquet")


@pytest.mark.parametrize("scan", [ss.scan, pl.scan_parquet, pl.scan_ndjson], ids=["ours", "parquet", "json"])
@pytest.mark.parametrize("text", [False, True])
def test_no_query_reads_its_own_earlier_output(tmp_path, scan, text):
    ending = "jsonl" if scan is pl.scan_ndjson or (text and scan is ss.scan) else "parquet"
    (folder := tmp_path / "in").mkdir()
    write([pl.DataFrame({"n": [1, 2], "emb": [[1.0, 0.0], [0.0, 1.0]]})], folder / f"a.{ending}")

    def run(out):
        query = scan(folder).filter(pl.col("n") > 0).select("n", "emb")
        return ss.join(query, np.eye(2), k=1, how="semi", left_on="emb", out=out)

    with suppress(ss.OptionError):  # some plans tell already
        assert run(folder / f"b.{ending}") == 2
    with pytest.raises(ss.OptionError, match="elsewhere"):
        run(folder / f"b.{ending}")
    (folder / f"b.{ending}").unlink(missing_ok=True)
    assert run(tmp_path / f"b.{ending}") == run(tmp_path / f"b.{ending}") == 2
