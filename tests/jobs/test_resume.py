import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.jobs.parts import load_part, save_part
from tests.jobs.cluster import Watching
from tests.pairing import brute

FRAME = brute.table(1, 120)
JOBS = {
    "join": lambda data, **options: ss.join(data, data, **{"k": 2} | options),
    "pairs": lambda data, **options: ss.pairs(data, **{"k": 2, "mutual": True} | options),
    "dedupe": lambda data, **options: ss.dedupe(data, **{"threshold": 0.9, "order_by": "quality"} | options),
    "mine": lambda data, **options: ss.mine_negatives(data, label="quality", margin=0.01, **options),
    "score": lambda data, **options: ss.score(data, ss.Dot(), "emb", "emb", **options | {"memory": 1000}),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupt():
    raise KeyboardInterrupt


def run(job, data, *, at=None, action=interrupt, out="out.parquet", **options):
    """Return the number of tasks."""
    with ThreadPoolExecutor(2) as pool:
        executor = Watching(pool, at, action)
        JOBS[job](data, out=out, executor=executor, **{"memory": 6000} | options)
    return len(executor.tasks)


def stop(job, data, **options):
    with pytest.raises(KeyboardInterrupt):
        run(job, data, at=3 if job == "dedupe" else 10, **options)


@pytest.mark.parametrize(("job", "way"), [*((job, "folder") for job in JOBS), ("join", "frame"), ("dedupe", "lazy")])
def test_a_stopped_job_goes_on_where_it_was(job, way, tmp_path):
    data = brute.given(way, FRAME, tmp_path, "rows")
    Path("out.parquet").write_text("the earlier output")
    stop(job, data)
    assert Path("out.parquet").read_text() == "the earlier output"
    assert run(job, data) < run(job, data, out="whole.parquet")
    assert_frame_equal(pl.read_parquet("out.parquet"), pl.read_parquet("whole.parquet"), check_exact=True)
    assert set(os.listdir()) - {"rows"} == {"out.parquet", "whole.parquet"}


@pytest.mark.parametrize(("job", "way"), [("join", "frame"), ("dedupe", "lazy"), ("pairs", "file"), ("score", "file")])
def test_a_changed_input_is_noticed(job, way, tmp_path, caplog):
    stop(job, brute.given(way, FRAME, tmp_path, "rows"))
    data = brute.given(way, FRAME.with_columns(pl.col("emb").reverse()), tmp_path, "rows")
    assert run(job, data) == run(job, data, out="whole.parquet")
    assert "changed since the last attempt" in caplog.text
    assert_frame_equal(pl.read_parquet("out.parquet"), pl.read_parquet("whole.parquet"))


@pytest.mark.parametrize(
    ("job", "change"),
    [
        ("join", {"k": 3}),
        ("join", {"threshold": 0.9}),
        ("join", {"by": "key"}),
        ("join", {"measure": ss.Dot()}),
        ("join", {"measure": ss.Projection.random(5)}),
        ("join", {"memory": 7000}),
        ("dedupe", {"threshold": 0.8}),
        ("dedupe", {"descending": True}),
        ("score", {"columns": ["id"]}),
    ],
)
def test_a_changed_option_is_noticed(job, change):
    stop(job, FRAME)
    assert run(job, FRAME, **change) == run(job, FRAME, out="whole.parquet", **change)
    assert_frame_equal(pl.read_parquet("out.parquet"), pl.read_parquet("whole.parquet"))


def test_a_run_without_an_executor_resumes_and_redoes_a_damaged_part():
    stop("join", FRAME)
    part = next(Path().glob(".out.parquet.parts/**/*.npz"))
    part.write_bytes(part.read_bytes()[:300] + bytes(64) + part.read_bytes()[364:])
    assert load_part(str(part)) is None
    ss.join(FRAME, FRAME, k=2, out="out.parquet", memory=6000)
    assert_frame_equal(pl.read_parquet("out.parquet"), ss.join(FRAME, FRAME, k=2))


def test_work_dir_keeps_the_users_own_files():
    Path("work").mkdir()
    Path("work/notes.txt").touch()
    stop("join", FRAME, out=None, work_dir="work")
    assert run("join", FRAME, out=None, work_dir="work") < run("join", FRAME, out=None)
    assert os.listdir("work") == ["notes.txt"]


def test_an_input_that_changes_midway_fails_the_job():
    FRAME.write_parquet("rows.parquet")
    with pytest.raises(ss.StorageError, match=r"rows\.parquet"):
        run("join", "rows.parquet", at=10, action=lambda: os.utime("rows.parquet", (0, 0)))
    assert not os.path.exists("out.parquet")


def test_two_jobs_cannot_share_an_output():
    def rival():
        with pytest.raises(ss.StorageError, match="another job"):
            run("join", FRAME, k=1)

    run("join", FRAME, at=10, action=rival)
    assert_frame_equal(pl.read_parquet("out.parquet"), ss.join(FRAME, FRAME, k=2))


def test_a_refused_job_leaves_nothing_behind():
    with pytest.raises(ss.LimitError):
        run("join", FRAME, max_pairs=200)
    assert os.listdir() == []


def test_the_stored_format_still_opens(tmp_path):
    part = load_part(str(Path(__file__).parents[1] / "samples" / "job-part-v1.npz"))
    assert {name: values.tolist() for name, values in part.items()} == {
        "query": [0, 1], "row": [2, 0], "score": [1.0, 0.5], "undefined": [0, 1]
    }  # fmt: skip
    save_part(str(tmp_path / "part.npz"), part)
    np.savez(tmp_path / "newer.npz", version=2, **part)
    assert load_part(str(tmp_path / "part.npz")).keys() == part.keys()
    assert load_part(str(tmp_path / "newer.npz")) is None


def test_a_lost_scheduler_is_named_and_the_job_resumes():
    class Lost(Watching):
        def submit(self, task):
            if len(self.tasks) < 12:
                return super().submit(task)
            future = Future()
            future.cancel()
            future.set_running_or_notify_cancel()
            return future

    with ThreadPoolExecutor(2) as pool, pytest.raises(ss.StorageError, match=r"scheduler .* lost.* resumes"):
        JOBS["join"](FRAME, out="out.parquet", memory=6000, executor=Lost(pool))
    assert run("join", FRAME) < run("join", FRAME, out="whole.parquet")


@pytest.mark.skipif(os.name == "nt", reason="cannot fork")
def test_a_pool_that_forks_is_refused():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(ss.OptionError, match="spawn"),
    ):
        ss.join(FRAME, FRAME, executor=pool)
