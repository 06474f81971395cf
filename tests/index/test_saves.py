"""What a save writes, and that none undoes another."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.search.reference import clustered


def frame_of(skus, seed=0, width=32):
    return pl.DataFrame({"sku": skus, "emb": clustered(len(skus), width, seed)}).with_columns(
        note=pl.format("a long note on item <{}>", "sku")
    )


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns, path.stat().st_size) for path in folder.iterdir()}


def bytes_written(index, folder):
    before = stamps(folder)
    index.save(folder)
    return sum(stamp[2] for name, stamp in stamps(folder).items() if before.get(name) != stamp)


@pytest.fixture
def saved(tmp_path):
    ss.Index.build(frame_of(range(100)), id="sku").save(tmp_path / "index")
    return tmp_path / "index"


@pytest.mark.parametrize(("mmap", "recall"), [(None, 1.0), (False, 1.0), (True, 1.0), (True, 0.9)])
def test_each_save_after_a_small_upsert_writes_little(tmp_path, mmap, recall):
    frame, random = frame_of(range(22_000)), np.random.default_rng(0)
    index = ss.Index.build(frame, id="sku", recall=recall, sample=clustered(1_000, seed=7))
    whole = bytes_written(index, tmp_path)
    for seed in range(1, 9):
        index = index if mmap is None else ss.Index.load(tmp_path, mmap=mmap)
        changed = frame[random.choice(len(frame), 220, replace=False)].with_columns(emb=clustered(220, seed=seed))
        index.upsert(changed)
        frame = pl.concat([frame.join(changed, on="sku", how="anti", maintain_order="left"), changed])
        assert bytes_written(index, tmp_path) < 0.03 * whole
    loaded, queries = ss.Index.load(tmp_path), clustered(50, seed=99)
    assert loaded.to_frame().equals(ss.Index.build(frame, id="sku").to_frame())
    assert loaded.search(queries).equals(index.search(queries))


def test_many_saved_updates_leave_few_segments_and_no_unused_files(saved):
    index = ss.Index.load(saved)
    for sku in range(100, 160, 3):
        index.upsert(frame_of([sku, sku + 1, sku + 2], seed=sku))
        index.save(saved)
        assert len(list(saved.glob("*.faiss"))) == len(index.snapshot.segments) <= 6
    assert ss.Index.load(saved).ids.to_list() == list(range(160))


@pytest.mark.parametrize("recall", [1.0, 0.9])
def test_a_copy_holds_no_trace_of_removed_rows_and_answers_alike(tmp_path, recall):
    index = ss.Index.build(frame_of(range(21_000)), id="sku", recall=recall)
    secrets = [b"item <7>", index.get(7)["emb"].to_numpy().tobytes()]
    index.save(tmp_path / "first")
    assert all(secret in pickle.dumps(index) for secret in secrets)
    index.remove(range(0, 1_000, 7))
    index.save(tmp_path / "second")
    content = b"".join(path.read_bytes() for path in (tmp_path / "second").iterdir()) + pickle.dumps(index)
    assert not any(secret in content for secret in secrets)

    index.remove([1, 20_999])  # whose places in the files are no longer their places in memory
    index.save(tmp_path / "second")
    queries = clustered(100, seed=1)
    for other in (ss.Index.load(tmp_path / "second"), copy.copy(index)):
        assert other.to_frame().equals(index.to_frame())
        assert other.search(queries).equals(index.search(queries))


def test_a_file_that_was_damaged_meanwhile_is_written_again(saved):
    index = ss.Index.load(saved)
    next(saved.glob("*.faiss")).write_bytes(b"")
    index.save(saved)
    assert ss.Index.load(saved).to_frame().equals(index.to_frame())


@pytest.mark.parametrize("copied", [lambda index: index, copy.copy])
def test_a_save_that_would_undo_another_is_refused(saved, copied):
    first, second = ss.Index.load(saved), copied(ss.Index.load(saved / ".." / saved.name))
    first.save(saved)  # changes nothing, so it stands in nobody's way
    second.upsert(frame_of([200]))
    second.save(saved)
    first.upsert(frame_of([100]))
    with pytest.raises(ss.StorageError, match="has changed since"):
        first.save(saved)
    assert ss.Index.load(saved).ids.tail(2).to_list() == [99, 200]
    first.save(saved.with_name("elsewhere"))


def test_a_built_index_replaces_another_but_not_updates_of_itself(saved):
    loaded, built = ss.Index.load(saved), ss.Index.build(frame_of(range(5)), id="sku")
    built.save(saved)
    with ss.Index.editing(saved) as index:
        index.remove(0)
    for stale in (loaded, built):
        with pytest.raises(ss.StorageError, match="has changed since"):
            stale.save(saved)
    assert len(ss.Index.load(saved)) == 4


def test_editors_in_threads_and_processes_take_turns(saved):
    script = """import sys, simsearch as ss
for sku in range(50, 60):
    with ss.Index.editing(sys.argv[1]) as index:
        index.remove(sku)"""

    def remove(sku):
        with ss.Index.editing(saved) as index:
            index.remove(sku)

    process, removed = subprocess.Popen([sys.executable, "-c", script, saved]), []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(remove, range(10)))
        while process.poll() is None:
            removed.append(1_000 + len(removed))
            with ss.Index.editing(saved) as index:
                index.add(frame_of(removed[-1:]))
    assert process.returncode == 0
    assert ss.Index.load(saved).ids.to_list() == [*range(10, 50), *range(60, 100), *removed]


def test_an_edit_that_fails_saves_nothing(saved, tmp_path):
    with pytest.raises(ZeroDivisionError), ss.Index.editing(saved) as index:
        index.remove(1) / 0
    assert len(ss.Index.load(saved)) == 100
    with pytest.raises(FileNotFoundError), ss.Index.editing(tmp_path / "missing"):
        pass
    assert not (tmp_path / "missing").exists()


def test_an_unchanged_index_writes_only_its_manifest(saved):
    manifest = (saved / "simsearch-index.json").read_text()
    assert bytes_written(ss.Index.load(saved, mmap=True), saved) == len(manifest)
    assert json.loads(manifest)["format_version"] == 2
