"""What the row-wise suites share: columns of real numbers in any shape, and the check of their scores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Contender

THREADS = len(os.sched_getaffinity(0))


def matrices(count: int, rows: int, width: int, dtype: Any = np.float32) -> list[np.ndarray]:
    """Return matrices filled from the WordNet vectors, each from another start, and repeated as needed."""
    numbers = datasets.wordnet()[:20_000]
    numbers = (numbers * 400 if np.dtype(dtype).kind == "i" else numbers).astype(dtype)
    return [np.resize(numbers[start:], (rows, width)) for start in range(count)]


def labels(rows: int) -> np.ndarray:
    return np.random.default_rng(0).choice([1, -1], rows)


def in_threads(work: Callable[[slice], Any], rows: int, step: int) -> Callable[[], list[Any]]:
    """Return a call that runs `work` on each slice of rows, on every core, with BLAS held to one thread each."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")
    pool, parts = ThreadPoolExecutor(THREADS), [slice(start, start + step) for start in range(0, rows, step)]
    return lambda: list(pool.map(work, parts))


def unchecked(_result: Any) -> None:
    """The answer of a line that does other work than the case's."""


def memory_read(count: int, rows: int, width: int, dtype: Any = np.float32) -> Contender:
    """The time to read as many bytes: a BLAS dot product of one half of them with the other, on every core."""

    def prepare() -> Callable[[], Any]:
        length = count * rows * width * np.dtype(dtype).itemsize // 8
        a, b = (matrix.reshape(-1) for matrix in matrices(2, length, 1))
        return in_threads(lambda part: np.dot(a[part], b[part]), length, -(-length // THREADS))  # @ keeps the GIL

    return Contender("reading the memory", prepare, unchecked, rival=False)


def sample(result: Any) -> np.ndarray:
    """Return up to about 20,000 evenly spaced rows of any contender's result, with NaN for null."""
    if hasattr(result, "to_series"):
        result = result[:, -1]
    elif hasattr(result, "column_names"):
        result = result.columns[-1]
    elif isinstance(result, list):
        result = np.concatenate(result)
    array = np.asarray(result)
    return array[:: 1 + len(array) // 20_000].astype(np.float64)


def within(tolerance: float) -> Callable[[np.ndarray, np.ndarray], str]:
    def compare(ours: np.ndarray, theirs: np.ndarray) -> str:
        assert ours.shape == theirs.shape, f"shapes {ours.shape} and {theirs.shape}"
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=tolerance)
        return f"within {np.nanmax(np.abs(ours - theirs)):.0e}"

    return compare
