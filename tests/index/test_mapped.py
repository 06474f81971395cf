"""A mapped index reads only the rows it needs, and never answers from a damaged one."""

import datetime
import decimal
import pickle
import shutil
import tracemalloc

import faiss
import numpy as np
import polars as pl
import pytest

import simsearch as ss
from simsearch.index import flat, mapped
from simsearch.kernels.cpu import instruction_set
from tests.search.reference import ENGINES, clustered

ROWS, WIDTH, BROKEN = 21_000, 128, 12_345
FRAME = pl.DataFrame({"sku": range(ROWS), "emb": clustered(ROWS, WIDTH), "shop": np.arange(ROWS) % 5})
ITSELF = FRAME[BROKEN]


@pytest.fixture(scope="module", params=[1.0, 0.9], ids=["exact", "lists"])
def whole(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    ss.Index.build(FRAME, id="sku", recall=request.param).save(folder)
    return folder


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.fixture(scope="module")
def broken(whole, tmp_path_factory):
    """One row is zeros. It would score nothing, so a check of the hits alone would miss it."""
    folder = shutil.copytree(whole, tmp_path_factory.mktemp("broken") / "index")
    overwrite(next(folder.glob("*.faiss")), flat.byte_count(BROKEN, WIDTH), bytes(4 * WIDTH))
    return folder


ROUTES = {
    **{f"search by {engine}": lambda index, _, e=engine: index.search(ITSELF, k=1, engine=e) for engine in ENGINES},
    "batch": lambda index, _: index.search(FRAME[BROKEN - 300 : BROKEN + 300]),
    "threshold": lambda index, _: index.search(ITSELF, threshold=0.99),
    "narrow filter": lambda index, _: index.search(ITSELF, where=pl.col("sku") == BROKEN),
    "by": lambda index, _: index.search(ITSELF, by="shop"),
    "search_ids": lambda index, _: index.search_ids(BROKEN),
    "nearest": lambda index, _: ITSELF.select(pl.col("emb").sim.nearest(index)),
    "get": lambda index, _: index.get(BROKEN),
    "to_frame": lambda index, _: index.to_frame(),
    "to_faiss": lambda index, _: index.to_faiss(),
    "measure_recall": lambda index, _: index.measure_recall(ITSELF),
    "join": lambda index, _: ss.join(ITSELF, index, k=1),
    "join by distance": lambda index, _: ss.join(index.get(0), index, k=1, measure=ss.Manhattan()),
    "dedupe": lambda index, _: ss.dedupe(ITSELF.with_columns(sku=-1), id="sku", threshold=0.99, against=index),
    "merge": lambda index, _: index.remove(range(ROWS // 2)),
    "save": lambda index, folder: index.save(folder),
    "pickle": lambda index, _: pickle.dumps(index),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_answers_from_a_damaged_row(broken, route, tmp_path):
    index = ss.Index.load(broken, mmap=True)
    for _attempt in range(2):
        with pytest.raises(ss.StorageError, match="damaged"):
            ROUTES[route](index, tmp_path)
    assert len(index) == ROWS


def test_loading_into_memory_names_the_damaged_file(broken):
    with pytest.raises(ss.StorageError, match=r"damaged: vectors-\w+\.faiss"):
        ss.Index.load(broken)


@pytest.mark.skipif(instruction_set() is None, reason="FAISS's own search reads every row")
def test_only_the_rows_that_are_needed_are_read(broken, whole):
    index, sound = ss.Index.load(broken, mmap=True), ss.Index.load(whole)
    assert index.to_frame(vectors=False).equals(FRAME.drop("emb"))
    assert index.get([7, 3, 7]).equals(sound.get([7, 3, 7]))
    assert index.search(FRAME[7]).equals(sound.search(FRAME[7]))
    assert index.search(FRAME[:20], k=1).equals(sound.search(FRAME[:20], k=1))
    assert index.remove(where=pl.col("sku") == 5) == sound.remove(5) == 1


def test_damaged_codes_are_named_by_the_first_search(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "STRETCH_BYTES", 1 << 16)  # so that these few codes are mapped
    path = next(shutil.copytree(whole, tmp_path / "index").glob("*.bin"))
    overwrite(path, path.stat().st_size * 2 // 3, b"\x55" * 64)
    with pytest.raises(ss.StorageError, match=f"damaged: {path.name}"):
        ss.Index.load(path.parent, mmap=True).search(ITSELF)


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_reading_a_row_does_not_copy_the_others(whole):
    index = ss.Index.load(whole, mmap=True)
    assert peak_bytes(lambda: (index.get([7]), index.search_ids([7]))) < ROWS * WIDTH * 4 / 10


@pytest.mark.parametrize("mmap", [False, True])
def test_a_loaded_index_searches_with_its_saved_codes(whole, mmap, monkeypatch):
    monkeypatch.setattr("simsearch.search.corpus.code", None)
    index = ss.Index.load(whole, mmap=mmap)
    found_itself = [index.search(FRAME[row], k=1)["id"].item() == row for row in range(200)]
    assert np.mean(found_itself) >= (1 if index.recall == 1 else 0.85)
    (segment,) = index.snapshot.segments
    assert segment.lists is not None or segment.corpus.has_codes == (instruction_set() is not None)


def test_a_mapped_index_with_lists_holds_a_tenth_of_its_vectors(tmp_path):
    frame = pl.DataFrame({"sku": range(40_000), "emb": clustered(40_000, 384)})
    index = ss.Index.build(frame, id="sku", recall=0.9, out=tmp_path)
    index.remove(0)
    assert "inverted lists" in repr(index)
    assert index.nbytes < 40_000 * 384 * 4 / 10


def test_large_updates_of_a_mapped_index_stay_in_files(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "STRETCH_BYTES", 1 << 16)
    index, in_memory = ss.Index.load(whole, mmap=True), ss.Index.load(whole)
    for each in (index, in_memory):
        each.upsert(FRAME[::2])  # which rewrites the first segment
        each.upsert(FRAME[:1_000])
        each.upsert(FRAME[:200])
    assert [isinstance(segment.rows, mapped.MappedRows) for segment in index.snapshot.segments] == [True, True, False]
    index.save(tmp_path)
    assert ss.Index.load(tmp_path).to_frame().equals(in_memory.to_frame())
    assert index.search(FRAME[:50]).equals(in_memory.search(FRAME[:50]))


COLUMNS = [
    pl.Series([2**100, None], dtype=pl.Int128),
    pl.Series([2**64 - 1, 0], dtype=pl.UInt64),
    pl.Series(["a", None], dtype=pl.Enum(["b", "a"])),
    pl.Series([["a"], []], dtype=pl.List(pl.Enum(["a"]))),
    pl.Series(["y", "x"], dtype=pl.Categorical),
    pl.Series(["y", "x"], dtype=pl.Categorical("shops")),
    pl.Series([None, None]),
    pl.Series([decimal.Decimal("1.25"), None]),
    pl.Series([datetime.time(1), None]),
    pl.Series([datetime.datetime(2020, 1, 1), None]).dt.replace_time_zone("Asia/Tokyo"),
    pl.Series([{"a": None, "b": b"\x00"}, None]),
    pl.Series([[1.5], None], dtype=pl.Array(pl.Float16, 1)),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.dtype))
def test_every_kind_of_column_comes_back(column, tmp_path):
    frame = pl.DataFrame({"kept": column, "emb": [[1.0], [2.0]]})
    index = ss.Index.build(frame, on="emb")
    index.save(tmp_path)
    for other in (ss.Index.load(tmp_path), ss.Index.load(tmp_path, mmap=True), pickle.loads(pickle.dumps(index))):
        assert other.schema == {"kept": column.dtype}
        assert other.to_frame()["kept"].to_list() == column.to_list()


def test_faiss_still_lays_out_a_flat_index_as_we_do():
    matrix, theirs = clustered(5, 3), faiss.IndexFlatIP(3)
    theirs.add(matrix)
    image = faiss.serialize_index(theirs)
    assert image.tobytes() == flat.header(5, 3) + matrix.tobytes()
    assert np.array_equal(flat.vectors_of(theirs), matrix)
    assert flat.open_in_place(image).ctypes.data == image.ctypes.data + flat.HEADER_BYTES
