import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.search.reference import clustered

SAMPLES = Path(__file__).parents[1] / "samples"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def index_of(rows):
    return ss.Index.build(pl.DataFrame({"sku": range(rows), "emb": clustered(rows), "name": "é"}), id="sku")


@pytest.fixture
def saved(tmp_path):
    index_of(50).save(tmp_path / "índex")
    return tmp_path / "índex"


def test_a_mapped_index_can_be_changed_and_saved_over_itself(saved):
    index, other = ss.Index.load(saved, mmap=True), ss.Index.load(saved, mmap=True)
    index.save(saved)
    index.remove(3)
    index.upsert(index_of(60).to_frame()[55:])
    index.save(saved)
    queries = clustered(30, seed=1)
    assert ss.Index.load(saved).search(queries).equals(index.search(queries))
    assert other.search(queries).equals(index_of(50).search(queries))


@pytest.mark.parametrize("pattern", ["*.faiss", "*.arrow", "*.bin", "*.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:30] + bytes(64) + data[94:], lambda data: b""]
)
def test_damage_is_reported_and_can_be_saved_over(saved, pattern, damage):
    path = next(saved.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    for mmap in (False, True):
        with pytest.raises(ss.StorageError, match="damaged"):
            ss.Index.load(saved, mmap=mmap)
    index_of(5).save(saved)
    assert len(ss.Index.load(saved)) == 5


@pytest.mark.parametrize(
    ("edit", "message"), [({"format_version": 3}, "version 3, which is newer"), ({"metric": "dot"}, "damaged")]
)
def test_a_newer_or_edited_manifest_is_refused(saved, edit, message):
    path = next(saved.glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(ss.StorageError, match=message):
        ss.Index.load(saved)


def test_an_index_is_not_read_as_a_folder_of_tables(saved):
    with pytest.raises(ss.SimsearchError, match=r"an index.*Index\.load"):
        ss.scan(saved)  # which would bring back removed rows


def test_a_save_replaces_nothing_but_an_index(tmp_path, saved):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ss.StorageError, match="not an index"):
            index_of(3).save(path)
        with pytest.raises(ss.StorageError, match="not a simsearch index"):
            ss.Index.load(path)
    (saved / "notes.txt").write_text("mine")
    index_of(3).save(saved)
    assert (tmp_path / "notes.txt").read_text() == (saved / "notes.txt").read_text() == "mine"
    with pytest.raises(FileNotFoundError):
        ss.Index.load(tmp_path / "missing")


# Forks a saver for each n, which dies as it opens, renames or deletes its n-th file. A fork cannot run Polars.
KILL_AT_EVERY_STEP = """
import os, pathlib, shutil, signal, sys
import numpy as np, simsearch as ss
from simsearch.index import files, segment_files

def save_until(count, path):
    def watch(event, _):
        nonlocal count
        count -= event in ("open", "os.rename", "os.remove")
        if count == 0:
            count = -1
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(watch)
    new.save(path)
    os._exit(0)

old, new = ss.Index.build(np.eye(2)), ss.Index.build(np.eye(3))
content = segment_files.as_arrow(new.snapshot.table)
class Table:
    __len__, estimated_size, __getitem__ = lambda self: 3, lambda self: 0, lambda self, rows: self
new.snapshot.segments[0].table, as_arrow = Table(), segment_files.as_arrow
segment_files.as_arrow = lambda table: content if isinstance(table, Table) else as_arrow(table)
path, first_save = pathlib.Path(sys.argv[1]), sys.argv[2] == "first"
for count in range(1, 200):
    old.save(path)
    assert len(os.listdir(path)) == 5  # nothing is left of the killed save
    if first_save:
        shutil.rmtree(path)
    if not (child := os.fork()):
        save_until(count, path)
    status = os.waitpid(child, 0)[1]
    print(len(ss.Index.load(path)) if (path / files.MANIFEST).exists() else 0)
    if status == 0:
        break
"""


@posix_only
@pytest.mark.parametrize(("which", "before"), [("first", "0"), ("later", "2")])
def test_a_kill_at_any_moment_leaves_the_old_index_or_the_new(tmp_path, which, before):
    done = subprocess.run(
        [sys.executable, "-c", KILL_AT_EVERY_STEP, tmp_path / "index", which], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lengths = done.stdout.split()
    assert lengths == sorted(lengths)
    assert set(lengths) == {before, "3"}
    assert len(lengths) > 15


@posix_only
def test_a_full_disk_leaves_the_old_index_and_no_litter(saved):
    import resource

    before, larger, limits = sorted(saved.iterdir()), index_of(5_000), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            larger.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(saved.iterdir()) == before
    assert len(ss.Index.load(saved)) == 50


def test_saves_and_loads_at_once_always_see_a_whole_index(saved):
    script = """import sys, numpy as np, simsearch as ss
index = ss.Index.build(np.eye(int(sys.argv[2])))
for _ in range(40):
    index.save(sys.argv[1])"""
    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(subprocess.run, [sys.executable, "-c", script, saved, rows], check=True) for rows in "34"]
        while not all(saver.done() for saver in savers):
            assert len(ss.Index.load(saved)) in (50, 3, 4)
    assert [saver.result().returncode for saver in savers] == [0, 0]
    assert len(ss.Index.load(saved)) in (3, 4)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_stored_index_of_format_1_opens(mmap):
    index = ss.Index.load(SAMPLES / "index-v1", mmap=mmap)
    assert (len(index), index.on, index.id, index.metric, index.undefined_rows) == (401, "emb", "sku", "cosine", 1)
    assert index.get(["p0", "none"]).rows() == [("p0", 0, [1.0, 0.0]), ("none", None, None)]
    assert index.search([0, 1], k=1, columns="step").rows() == [(0, "p100", 1.0, 1, 100)]
    assert "inverted lists" in repr(index)
    assert index.snapshot.settings.sample.matrix.shape == (200, 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_stored_index_of_format_2_opens(mmap):
    """It has a segment with lists and removed rows, one with codes and an undefined row, and sample queries."""
    index = ss.Index.load(SAMPLES / "index-v2", mmap=mmap)
    index.verify()
    assert (len(index), index.on, index.id, index.metric, index.undefined_rows) == (1_489, "emb", "sku", "cosine", 1)
    steps = [step for step in range(1_489) if step != 5]
    assert index.to_frame(vectors=False).rows() == [(f"p{step}", step) for step in [*steps, 1_489]]
    vectors = np.sin(np.outer(np.add(steps, 1), np.sqrt([2, 3, 5, 7, 11, 13])))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(index.to_frame()["emb"][:-1].to_numpy(), vectors, atol=1e-6)
    assert index.search(vectors, k=1, columns="step")["step"].to_list() == steps
    assert "inverted lists" in repr(index)
    assert index.measure_recall(-vectors) > 0.89
    assert index.snapshot.settings.sample.matrix.shape == (200, 6)


def test_lists_that_lack_an_array_give_way_to_an_exact_search(tmp_path, monkeypatch):
    index = ss.Index.load(SAMPLES / "index-v2")
    index.save(tmp_path / "whole")
    monkeypatch.setattr(
        "simsearch.index.segment.Segment.search_arrays", lambda _: {"lists": {"mean": np.ones(6)}, "codes": {}}
    )
    index.save(tmp_path / "partial")
    loaded = ss.Index.load(tmp_path / "partial")
    assert (ss.Index.load(tmp_path / "whole").recall < 1, loaded.recall) == (True, 1)
    assert loaded.search(np.eye(6)).equals(ss.Index.build(index.to_frame(), id="sku").search(np.eye(6)))


def test_format_1_is_saved_again_as_the_latest(tmp_path):
    folder = shutil.copytree(SAMPLES / "index-v1", tmp_path / "index")
    before = ss.Index.load(folder).to_frame()
    with ss.Index.editing(folder) as index:
        index.remove("p0")
    assert ss.Index.load(folder).to_frame().equals(before[1:])
    assert json.loads((folder / "simsearch-index.json").read_text())["format_version"] == 2
    assert not list(folder.glob("*.safetensors"))
