"""`memory=` bounds what a job allocates. NumPy's arrays are counted, which is all but the frames that Polars reads."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from simsearch import parallel
from simsearch.vectors import results

BUDGET, SCRATCH = 25_000_000, 45_000_000  # the search's own buffers do not shrink with the budget
ROWS, WIDTH = 8_000, 2_048  # 66 MB of vectors
VECTORS = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
NEAR_COPIES = 1 + VECTORS[:4_000, :32] / 1000

JOBS = {
    "join": lambda path, memory: ss.join(VECTORS[:200], path, k=5, memory=memory),
    "join by distance": lambda path, memory: ss.join(VECTORS[:200], path, k=5, measure=ss.Euclidean(), memory=memory),
    "dedupe": lambda path, memory: ss.dedupe(path, threshold=0.9, memory=memory, out=path.with_name("out.parquet")),
    "mutual": lambda path, memory: ss.join(*[VECTORS[:2_000, :8]] * 2, k=800, mutual=True, how="semi", memory=memory),
    "mining by class": lambda path, memory: ss.mine_negatives(
        pl.DataFrame({"emb": VECTORS[:400], "kind": np.arange(400) // 2}), label="kind", n=60, memory=memory
    ),
    "candidates": lambda path, memory: ss.join(
        *[VECTORS[:1_500, :8]] * 2, measure=ss.Manhattan(), candidates=700, memory=memory
    ),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "rows.parquet"
    pl.DataFrame({"emb": VECTORS}).write_parquet(path, row_group_size=500)
    return path


@pytest.fixture
def peak(monkeypatch):
    monkeypatch.setattr(parallel._state, "limit", 1)  # each thread has its own buffers
    monkeypatch.setattr(results, "_POOLED_BYTES", np.inf)  # Arrow's pool is not traced

    def measure(call):
        call()  # compiles and imports
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_stays_within_its_budget(job, path, peak):
    assert peak(lambda: job(path, BUDGET)) < BUDGET + SCRATCH < peak(lambda: job(path, "1GB"))


@pytest.mark.parametrize("components", [False, True])
def test_near_copies_take_memory_by_the_row(components, peak):
    assert (
        peak(lambda: ss.dedupe(NEAR_COPIES, threshold=0.99, components=components)) < 40_000_000
    )  # their pairs take 160 MB


def test_a_join_under_another_measure_does_not_copy_the_index(peak):
    index = ss.Index.build(VECTORS, metric="dot")
    assert peak(lambda: ss.join(VECTORS[:20, :8], index, measure=ss.Bilinear(np.eye(8, WIDTH)))) < VECTORS.nbytes / 3
