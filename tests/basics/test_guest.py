"""Scoring as a guest in another program: imports, threads, forks and other CPUs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from simsearch.kernels import cpu
from tests.measures.reference import CASES, INTERFACES, fixed, random_operands


def run_python(*arguments, **settings):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_nothing_heavy_and_scoring_loads_no_faiss():
    script = """
import sys, polars as pl, simsearch
print(sorted({"numba", "faiss", "pyarrow", "scipy"} & set(sys.modules)))
pl.DataFrame({"a": [[1.0]]}).select(pl.col("a").sim.cosine("a"))
print(sorted({"faiss", "duckdb", "torch", "altair", "distributed"} & set(sys.modules)))
"""
    assert run_python("-c", script).split() == ["[]", "[]"]


def test_many_threads_share_measures_and_leave_other_thread_settings():
    measures = [CASES[name](128) for name in ("cosine", "bilinear", "projection", "multi-head")]
    columns = [fixed(matrix) for matrix in random_operands(measures[0], 5000, 128)]
    tasks = [(measure, interface) for measure in measures for interface in INTERFACES.values()]
    before = threadpool_info()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda task: task[1](task[0], *columns), tasks))
    for (measure, _interface), result in zip(tasks, results, strict=True):
        np.testing.assert_array_equal(result, measure(*columns))
    assert all(library in threadpool_info() for library in before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_arrays_and_arrow_work_in_a_forked_child():
    script = """
import os, signal, numpy as np, pyarrow as pa, simsearch as ss
a, b = np.random.default_rng(0).standard_normal((2, 20_000, 128), np.float32)
table = pa.table({"a": pa.FixedSizeListArray.from_arrays(a.reshape(-1), 128)})
def work():
    return [ss.Projection.random(128)(a, b), ss.BatchScorer(ss.Cosine(), "a", b[0])(table)["score"].to_numpy()]
wanted = work()
if not (child := os.fork()):
    signal.alarm(120)
    os._exit(0 if np.array_equal(work(), wanted) else 1)
print(os.waitpid(child, 0)[1])
"""
    assert run_python("-c", script).strip() == "0"


# Odd sizes, so that every kernel ends inside a vector register.
EACH_KERNEL = """
import numpy as np, polars as pl, simsearch as ss
from tests.measures.reference import CASES, assert_close, expected, norm, random_operands
for name, dtype in ("cosine", "i1"), ("euclidean", "f4"), ("trilinear", "f4"), ("projection", "f2"), ("bilinear", "f8"):
    for width in 3, 133:
        measure = CASES[name](width)
        operands = random_operands(measure, 19, width, dtype)
        assert_close(measure(*operands), expected(measure, *operands))
a = random_operands(ss.Cosine(), 19, 37, "f2")[0]
for width in 3, 37:
    rows = [None, *a[:, :width].astype("f4")]
    assert (ss.Cosine()(rows, rows)[1:] == 1).all()
found = pl.DataFrame({"a": a}).select(ss.sim("a").normalize(), mean=ss.sim("a").mean())
assert_close(found["a"].to_numpy(), a / norm(a.astype(float))[:, None])
assert_close(found["mean"][0].to_numpy(), a.mean(axis=0, dtype=float))
"""


@pytest.mark.parametrize("features", ["+sse,+sse2", "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"])
def test_a_lesser_cpu_gives_the_formulas(features):
    if not {feature[1:] for feature in features.split(",")} <= cpu.features():
        pytest.skip("this CPU lacks those features")
    run_python("-c", EACH_KERNEL, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


def test_no_kernel_reads_past_an_array():
    run_python("-c", EACH_KERNEL, NUMBA_BOUNDSCHECK="1")
