"""Jobs under `recall < 1`, on tables large enough for partitions to pay. Exact jobs give the truth."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.jobs.cluster import Watching

WIDTH = 24


def topics(seed, rows, count=300, spread=0.8):
    """Rows sorted by topic."""
    centres, rng = np.random.default_rng(count).normal(size=(count, WIDTH)), np.random.default_rng(seed)
    return (centres[np.sort(rng.integers(count, size=rows))] + spread * rng.normal(size=(rows, WIDTH))).astype("f4")


def with_near_copies(matrix, count, noise=0.35):
    rng = np.random.default_rng(1)
    return np.concatenate(
        [matrix, (matrix[rng.integers(len(matrix), size=count)] + noise * rng.normal(size=(count, WIDTH))).astype("f4")]
    )


ROWS = with_near_copies(topics(0, 50_000), 15_000)


@pytest.fixture
def partitioned(caplog):
    """Fails unless the job was partitioned."""

    def run(job, *arguments, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "simsearch"):
            result = job(*arguments, **{"recall": 0.9} | options)
        assert any(getattr(record, "sample_recall", 0) >= 0.9 for record in caplog.records)
        return result

    return run


def share_found(found, true):
    """Every pair must be a true one, with its exact score, and appear once."""
    assert found.is_unique().all()
    assert found.join(true, on=found.columns, how="anti").is_empty()
    return len(found) / len(true)


def assert_duplicates_have_kept_matches(result, rows, threshold):
    marked = result.with_row_index().drop_nulls("duplicate_of")
    assert result["duplicate_of"][marked["duplicate_of"]].count() == 0
    assert (marked["duplicate_of"] < marked["index"]).all()
    np.testing.assert_allclose(
        marked["score"], ss.Cosine()(rows[marked["index"]], rows[marked["duplicate_of"]]), atol=1e-6
    )
    assert marked["score"].min() >= np.float32(threshold)


def test_pairs_by_threshold(partitioned):
    found = partitioned(ss.pairs, ROWS, threshold=0.93)
    assert 0.9 <= share_found(found, ss.pairs(ROWS, threshold=0.93)) < 1
    assert found.equals(partitioned(ss.pairs, ROWS, threshold=0.93, memory="3MB"))
    with pytest.raises(ss.LimitError, match=f"more than {len(found) - 1:,} pairs"):
        ss.pairs(ROWS, threshold=0.93, recall=0.9, max_pairs=len(found) - 1)


def test_matches_too_rare_to_measure_get_more_overlap(partitioned):
    rows = with_near_copies(topics(0, 80_000), 300, noise=0.25)
    assert share_found(partitioned(ss.pairs, rows, threshold=0.97), ss.pairs(rows, threshold=0.97)) >= 0.93


@pytest.mark.parametrize("components", [False, True])
def test_dedupe_does_not_depend_on_memory_or_executor(components, partitioned, tmp_path):
    pl.DataFrame({"emb": ROWS}).write_parquet(path := tmp_path / "rows.parquet", row_group_size=5_000)
    options = {"threshold": 0.93, "components": components}
    result = partitioned(ss.dedupe, path, **options)
    assert 0.9 <= result["score"].count() / ss.dedupe(ROWS, **options)["score"].count() < 1
    if not components:
        assert_duplicates_have_kept_matches(result, ROWS, 0.93)
    with ThreadPoolExecutor(2) as pool:
        partitioned(ss.dedupe, path, **options, memory="4MB", executor=pool, out=f"{tmp_path}/out/")
    assert pl.read_parquet(tmp_path / "out").equals(result)


def test_crowds_and_a_dense_topic_keep_the_recall(partitioned):
    dense = ROWS[7] + 0.24 * np.random.default_rng(0).normal(size=(6_000, WIDTH)).astype("f4")
    rows = np.concatenate([ROWS[:30_000], np.tile(dense[0], (40_000, 1)), dense, ROWS[30_000:]])
    result, exact = partitioned(ss.dedupe, rows, threshold=0.93, max_pairs=5_000_000), ss.dedupe(rows, threshold=0.93)
    assert_duplicates_have_kept_matches(result, rows, 0.93)
    assert result["score"][30_001:70_000].count() == 39_999
    for own in (slice(70_000, 76_000), slice(76_000, None)):
        assert result["score"][own].count() >= 0.9 * exact["score"][own].count()
    assert result.equals(partitioned(ss.dedupe, rows, threshold=0.93, memory="5MB"))


def test_the_recall_holds_for_each_of_two_unlike_sources(partitioned):
    left, right = np.concatenate([topics(1, 15_000), topics(2, 15_000, count=50)]), topics(0, 60_000)
    found, true = partitioned(ss.join, left, right, k=5, memory="8MB"), ss.join(left, right, k=5)
    assert len(found) == len(true)
    for source in (0, 1):
        own = true.filter(pl.col("row") // 15_000 == source).drop("rank")
        assert len(own.join(found, on=own.columns)) / len(own) >= 0.9
    assert not found.equals(true)
    assert found.equals(partitioned(ss.join, left, right, k=5))


@pytest.mark.parametrize(
    "options",
    [{"by": "key"}, {"measure": ss.Euclidean()}, {"measure": ss.Bilinear.random(WIDTH)}, {"mutual": True}],
    ids=repr,
)
def test_join_with_other_options(options, partitioned):
    left, right = (
        pl.DataFrame({"id": range(n), "key": np.arange(n) % 2, "emb": topics(n, n, spread=0.4)})
        for n in (40_000, 60_000)
    )
    found, true = (
        run(left, right, k=3, rank=None, **options) for run in (lambda *a, **o: partitioned(ss.join, *a, **o), ss.join)
    )
    assert 0.9 <= len(true.join(found, on=true.columns)) / len(true) < 1


def test_neighbours_within_one_table_and_negatives(partitioned):
    found, true = partitioned(ss.pairs, ROWS, k=3), ss.pairs(ROWS, k=3)
    assert found.is_unique().all()
    assert 0.9 <= len(true.join(found, on=true.columns)) / len(true) < 1
    frame = pl.DataFrame({"emb": ROWS, "kind": np.arange(len(ROWS)) // 20})
    found, true = partitioned(ss.mine_negatives, frame, label="kind"), ss.mine_negatives(frame, label="kind")
    assert len(found) == len(true)
    assert 0.9 <= len(true.join(found, on=true.columns)) / len(true) < 1


def test_a_job_that_would_not_gain_stays_exact(caplog):
    isotropic = np.random.default_rng(0).normal(size=(25_000, 128)).astype("f4")
    for left, right in ((ROWS[:500], ROWS), (isotropic[:15_000], isotropic)):
        assert ss.join(left, right, k=5, recall=0.95).equals(ss.join(left, right, k=5))


def test_a_stopped_job_resumes_and_a_damaged_cell_is_named(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    def run(out, at=None):
        with ThreadPoolExecutor(2) as pool:
            executor = Watching(pool, at, interrupt)
            ss.pairs(ROWS, threshold=0.93, recall=0.9, executor=executor, out=tmp_path / out)
        return len(executor.tasks)

    whole = run("whole.parquet")
    assert whole > 32
    for out in ("resumed.parquet", "damaged.parquet"):
        with pytest.raises(KeyboardInterrupt):
            run(out, at=whole - 8)
    assert run("resumed.parquet") <= whole - 16  # at least the spilling is kept
    assert pl.read_parquet(tmp_path / "resumed.parquet").equals(pl.read_parquet(tmp_path / "whole.parquet"))
    for spilled in Path(tmp_path).glob(".damaged*/**/*.rows"):
        spilled.write_bytes(bytes(spilled.stat().st_size))
    with pytest.raises(ss.StorageError, match="damaged"):
        run("damaged.parquet")


def test_a_job_that_stopped_on_an_executor_is_right_when_run_again_without_one(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    options = {"k": 1, "recall": 0.9, "memory": "3MB", "work_dir": tmp_path}
    left, right = ROWS[:27_000], ROWS[-500:]
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        ss.join(left, right, executor=Watching(pool, 10, interrupt), **options)
    assert ss.join(left, right, **options).equals(ss.join(left, right, k=1))
