import datetime
import os
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.jobs.job import Job
from simsearch.tables.inputs import open_source
from tests.pairing import brute

FRAME = brute.table(1, 120)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", ["rows", "rows/*.parquet", "rows/00.parquet"])
def test_parquet_is_read_in_place_and_a_query_is_copied(path, tmp_path):
    brute.given("folder", FRAME, tmp_path, "rows")
    for data, is_copied in ((path, False), (pl.scan_parquet(path), True)):
        with Job("test", memory=2000, work_dir=f"work-{is_copied}") as job:
            table = job.open(open_source(data))
            assert os.path.exists(f"work-{is_copied}") == is_copied
            assert_frame_equal(table.read(FRAME.columns), pl.read_parquet(path))


def test_a_query_is_run_only_once():
    runs = []
    query = FRAME.lazy().map_batches(lambda frame: runs.append(1) or frame.sample(fraction=1, shuffle=True))
    result = ss.dedupe(query, threshold=0.9, id="id", memory=6000)
    assert len(runs) == 1
    assert_frame_equal(result, ss.dedupe(result.drop("duplicate_of", "score"), threshold=0.9, id="id"))


@pytest.mark.parametrize("memory", [6000, "1GB"])
@pytest.mark.parametrize("writer", ["polars", "pyarrow"])
def test_other_columns_pass_through_either_reader(memory, writer):
    frame = FRAME.with_columns(
        pl.col("id").cast(pl.Categorical).alias("category"),
        pl.lit("b", pl.Enum(["a", "b"])).alias("enum"),
        pl.lit(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)).alias("time"),
        pl.lit("1.50").cast(pl.Decimal(5, 2)).alias("price"),
        pl.struct("id", "key").alias("nested"),
        pl.lit(None).alias("nothing"),
        pl.col("quality").alias("nested.id"),
        pl.col("quality").alias("*"),
    )
    frame.write_parquet("rows.parquet") if writer == "polars" else pq.write_table(frame.to_arrow(), "rows.parquet")
    expected = ss.dedupe(pl.read_parquet("rows.parquet"), threshold=0.9)
    assert_frame_equal(ss.dedupe("rows.parquet", threshold=0.9, memory=memory), expected)


def test_partition_folders_give_columns():
    for key in ("007", "7"):
        Path(f"rows/shop={key}").mkdir(parents=True)
        FRAME.write_parquet(f"rows/shop={key}/0.parquet")
    Path("rows/_SUCCESS").touch()
    frame = pl.concat([FRAME.with_columns(shop=pl.lit(key)) for key in ("007", "7")])
    assert_frame_equal(
        ss.dedupe("rows", threshold=0.9, by="shop", memory=6000), ss.dedupe(frame, threshold=0.9, by="shop")
    )


def test_other_formats_in_and_out():
    Path("rows.csv").write_text('id,emb\n007,"[1.0, 0]"\n7,"[2.0, 0]"\n')
    pl.read_csv("rows.csv", infer_schema=False).write_parquet("text.parquet")
    for path in ("rows.csv", "text.parquet"):
        assert ss.pairs(path, threshold=1, id="id", out="out.csv") == 1
        assert Path("out.csv").read_text() == "id_a,id_b,score\n007,7,1.0\n"


def test_the_output_may_be_the_input():
    FRAME.write_parquet("rows.parquet")
    ss.dedupe("rows.parquet", threshold=0.9, out="rows.parquet", memory=6000)
    assert_frame_equal(pl.read_parquet("rows.parquet"), ss.dedupe(FRAME, threshold=0.9))


def test_a_folder_as_output_never_replaces_anything():
    assert ss.dedupe(FRAME, threshold=0.9, out="marked/", memory=6000) == 120
    assert_frame_equal(pl.read_parquet("marked/"), ss.dedupe(FRAME, threshold=0.9))
    with pytest.raises(ss.OptionError, match="new or empty"):
        ss.dedupe(FRAME, threshold=0.9, out="marked/")


@pytest.mark.parametrize("memory", [6000, "1GB"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda path: path.write_bytes(b""), ss.StorageError, ""),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), ss.StorageError, ""),
        (lambda path: path.write_bytes(b"PAR1" + bytes(900) + path.read_bytes()[904:]), ss.StorageError, ""),
        (lambda path: pl.read_parquet(path).drop("key").write_parquet(path), ss.SchemaError, "columns"),
        (lambda path: brute.table(1, 9, width=6, as_list=True).write_parquet(path), ss.SchemaError, "found 6 at row 0"),
        (lambda path: brute.table(1, 9, width=6).write_parquet(path), ss.SchemaError, "6"),
    ],
)
def test_a_bad_shard_fails_the_job_and_is_named(spoil, error, message, memory, tmp_path):
    spoil(brute.given("folder", FRAME, tmp_path, "rows") / "01.parquet")
    with pytest.raises(error, match=rf"01\.parquet.*{message}"):
        ss.join(np.ones((2, 5)), "rows", out="out.parquet", memory=memory)
    assert not os.path.exists("out.parquet")


def test_scoring_checks_its_columns_and_counts_undefined_rows(caplog):
    with pytest.raises(ss.SchemaError, match="score="):
        ss.score(FRAME, ss.Cosine(), "emb", "emb", score="id", out="out.parquet")
    with pytest.raises(ss.OptionError, match="needs out"):
        ss.score(FRAME, ss.Cosine(), "emb", "emb", out=None)
    ss.score(FRAME, ss.Cosine(), "emb", "emb", columns=["id", "id"], out="out.parquet", memory=6000)
    result = pl.read_parquet("out.parquet")
    assert result.columns == ["id", "score"]
    assert [record.undefined_rows for record in caplog.records] == [result["score"].null_count()]
