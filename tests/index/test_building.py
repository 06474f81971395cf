"""Building straight into a folder gives the index that building in memory does."""

import tracemalloc

import numpy as np
import polars as pl
import pyarrow.dataset
import pytest

import simsearch as ss
from simsearch import parallel
from simsearch.index import mapped
from tests.search.reference import clustered

QUERIES = clustered(40, seed=1)


def frame_of(rows):
    frame = pl.DataFrame({"sku": range(rows), "emb": clustered(rows)})
    gaps = pl.when(pl.col("sku") % 97 != 0).then("emb")
    return frame.with_columns(gaps, sku=pl.format("item number {}", "sku"), shop=pl.col("sku") % 5)


@pytest.fixture(autouse=True)
def small_stretches(monkeypatch):
    monkeypatch.setattr(mapped, "STRETCH_BYTES", 1 << 15)


def as_shards(frame, folder):
    (folder / "in").mkdir()
    for number, part in enumerate(frame.iter_slices(len(frame) // 11 + 1)):
        part.write_parquet(folder / "in" / f"part-{number}.parquet")
    return folder / "in"


def as_json(frame, folder):
    frame.write_ndjson(folder / "in.jsonl")
    return str(folder / "in.jsonl")


def as_dataset(frame, folder):
    frame.with_columns(pl.col("emb").arr.to_list()).write_parquet(folder / "in.parquet")
    return pyarrow.dataset.dataset(folder / "in.parquet")


@pytest.mark.parametrize("id", ["sku", None])
@pytest.mark.parametrize("form", [as_shards, as_json, as_dataset, lambda f, _: f.lazy(), lambda f, _: f])
def test_any_input_gives_the_same_index(form, id, tmp_path):
    frame = frame_of(9_000)
    built = ss.Index.build(form(frame, tmp_path), id=id, metric="dot", out=tmp_path / "index", memory="1MB")
    expected = ss.Index.build(frame, id=id, metric="dot")
    for index in (built, ss.Index.load(tmp_path / "index")):
        assert index.to_frame().equals(expected.to_frame())
        assert index.search(QUERIES, columns="shop").equals(expected.search(QUERIES, columns="shop"))
    assert built.nbytes < expected.nbytes - 9_000 * 30 * 4
    built.add(frame_of(9_001)[-1])
    built.save(tmp_path / "index")
    assert ss.Index.load(tmp_path / "index").ids[-1] == ("item number 9000" if id else 9_000)


def test_inverted_lists_are_the_same_too(tmp_path):
    frame = frame_of(22_000)
    built = ss.Index.build(as_shards(frame, tmp_path), id="sku", recall=0.9, out=tmp_path / "index")
    assert "inverted lists" in repr(built)
    assert built.search(QUERIES).equals(ss.Index.build(frame, id="sku", recall=0.9).search(QUERIES))


def test_a_matrix_has_no_column_name(tmp_path):
    matrix = clustered(1_000).astype(np.float16)
    index = ss.Index.build(matrix, out=tmp_path)
    assert index.on is None
    assert index.to_frame().equals(ss.Index.build(matrix).to_frame())


@pytest.mark.parametrize("vectors", [[], [None] * 5_000, [None] * 5_000 + [[3.0, 4.0], None]])
def test_the_width_may_be_told_late_or_never(vectors, tmp_path):
    frame = pl.DataFrame({"emb": vectors}, {"emb": pl.List(pl.Float32)})
    ss.Index.build(frame.lazy(), on="emb", out=tmp_path)
    assert ss.Index.load(tmp_path).to_frame().equals(ss.Index.build(frame, on="emb").to_frame())


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"sku": [3], "emb": [[1.0, 1.0]]}, "found 3 again at row 5000"),
        ({"sku": [None], "emb": [[1.0, 1.0]]}, "null at row 5000"),
        ({"sku": [-1], "emb": [[1.0]]}, "width 2; found 1 at row 5000"),
    ],
)
def test_a_fault_in_the_last_batch_leaves_the_folder_as_it_was(last, message, tmp_path):
    good = pl.DataFrame({"sku": range(5_000), "emb": [[1.0, 2.0]] * 5_000})
    bad = pl.concat([good, pl.DataFrame(last, good.schema)]).lazy()
    ss.Index.build(good.head(3), id="sku", out=tmp_path / "old")
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.raises(ss.SimsearchError, match=message):
            ss.Index.build(bad, id="sku", out=tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before
    assert len(ss.Index.load(tmp_path / "old")) == 3


def test_options_that_cannot_be_honoured_are_refused(tmp_path):
    shards = as_shards(frame_of(20), tmp_path)
    with pytest.raises(ss.OptionError, match="give out="):
        ss.Index.build(shards, memory="1GB")
    with pytest.raises(ss.OptionError, match="within the input"):
        ss.Index.build(shards, out=shards / "index")
    assert len(ss.Index.build(shards)) == 20


def test_neither_vectors_nor_codes_are_ever_all_in_memory(tmp_path, monkeypatch):
    matrix = clustered(40_000, 128)
    pl.DataFrame({"emb": matrix}).write_parquet(tmp_path / "in.parquet", row_group_size=1_000)
    monkeypatch.setattr("simsearch.vectors.results.allocate", np.empty)  # tracemalloc cannot see Arrow's pool
    ss.Index.build(matrix[:1_000], out=tmp_path / "warm")  # nor should it see kernels being compiled
    tracemalloc.start()
    try:
        with parallel.thread_limit(1):
            ss.Index.build(tmp_path / "in.parquet", out=tmp_path / "index", memory="5MB")
        assert tracemalloc.get_traced_memory()[1] < matrix.nbytes / 4
    finally:
        tracemalloc.stop()
