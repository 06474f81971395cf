"""Cosine and its loss through each interface, beside the dataframe peers and NumKong; and the time to start."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import columns
from benchmarks.harness import Case, Contender

Call = Callable[[], Any]


@dataclass(frozen=True)
class Work:
    rows: int
    width: int
    loss: bool = False
    dtype: str = "float32"
    layout: str = ""  # any of "List", "1% nulls" and "5,000 chunks"

    def __str__(self) -> str:
        notes = [note for note in (self.dtype != "float32" and self.dtype, self.layout) if note]
        return ", ".join([f"{'loss' if self.loss else 'cosine'} {self.rows:,} x {self.width}", *notes])

    def arrays(self) -> list[np.ndarray]:
        return columns.matrices(2, self.rows, self.width, self.dtype) + [columns.labels(self.rows)] * self.loss

    def table(self) -> Any:
        import pyarrow as pa

        def column(array: np.ndarray, seed: int) -> Any:
            if array.ndim == 1:
                return pa.array(array)
            missing = np.random.default_rng(seed).random(self.rows) < 0.01 * ("nulls" in self.layout)
            if "List" in self.layout:  # a null row takes no room, as in a list read from a file
                offsets = np.append(0, np.cumsum(~missing)) * self.width
                result = pa.LargeListArray.from_arrays(
                    offsets, array.reshape(-1)[: offsets[-1]], mask=pa.array(missing)
                )
            else:
                result = pa.FixedSizeListArray.from_arrays(array.reshape(-1), self.width)
                if missing.any():  # its elements become null too, as in Polars
                    result = result.take(pa.array(np.arange(self.rows), mask=missing))
            if "chunks" in self.layout:
                step = self.rows // 5000
                return pa.chunked_array([pa.concat_arrays([result[n : n + step]]) for n in range(0, self.rows, step)])
            return result

        return pa.table({"aby"[n]: column(array, n) for n, array in enumerate(self.arrays())})

    def frame(self) -> Any:
        import polars as pl

        return pl.from_arrow(self.table(), rechunk=False)

    def measure(self) -> Any:
        import simsearch as ss

        return ss.CosineEmbeddingLoss() if self.loss else ss.Cosine()


def select(work: Work, expression: Callable[[], Any], *, lazy: bool) -> Call:
    frame = work.frame()
    return (lambda: frame.lazy().select(expression()).collect()) if lazy else lambda: frame.select(expression())


def ours_in_polars(work: Work, *, lazy: bool) -> Call:
    import polars as pl

    import simsearch  # noqa: F401

    if work.loss:
        return select(work, lambda: pl.col("a").sim.cosine_embedding_loss("b", "y"), lazy=lazy)
    return select(work, lambda: pl.col("a").sim.cosine("b"), lazy=lazy)


def ours_in_arrow(work: Work) -> Call:
    import simsearch as ss

    table = work.table()
    return partial(ss.BatchScorer(work.measure(), *table.column_names), table)


def peer_in_polars(work: Work, cosine: Callable[[Any, Any], Any], *, lazy: bool) -> Call:
    import polars as pl

    def expression() -> Any:
        a, b = pl.col("a"), pl.col("b")
        if "List" in work.layout:
            a, b = a.list.to_array(work.width), b.list.to_array(work.width)
        if work.dtype in ("float16", "int8"):  # which the peers refuse, or wrap
            a, b = (side.cast(pl.Array(pl.Float32, work.width)) for side in (a, b))
        if not work.loss:
            return cosine(a, b)
        return ((pl.col("y") == 1).cast(pl.Int8) - cosine(a, b) * pl.col("y").cast(pl.Int8)).clip(0)  # one cosine

    return select(work, expression, lazy=lazy)


def doing_nothing(work: Work, *, lazy: bool) -> Call:
    """The least that any Python expression takes: it is given the dtypes, then each batch, and returns stock zeros."""
    import polars as pl

    zeros = cache(lambda rows: pl.Series("a", np.zeros(rows, np.float32)))

    def build(inputs: list[tuple[Any, Any]]) -> Any:
        exprs = [expr for expr, _dtype in inputs]
        return pl.map_batches(exprs, lambda batch, return_dtype: zeros(len(batch[0])), pl.Float32, is_elementwise=True)

    return select(work, lambda: pl.pipe_with_dtype(["a", "b"], build), lazy=lazy)


def with_arr_dot(a: Any, b: Any) -> Any:
    return a.arr.dot(b) / (a.arr.dot(a) * b.arr.dot(b)).sqrt()


def with_polars_distance(a: Any, b: Any) -> Any:
    from polars_distance import DistancePairWiseArray

    return 1 - DistancePairWiseArray(a).cosine(b)


def with_duckdb(work: Work) -> Call:
    import duckdb
    import pyarrow as pa

    table, connection = work.table(), duckdb.connect()
    connection.register("t", pa.Table.from_batches(table.to_batches(max(2048, work.rows // 16))))  # a batch is a task
    cosine = f"{'list' if 'List' in work.layout else 'array'}_cosine_similarity(a, b)"
    if work.dtype == "int8":
        cosine = f"array_cosine_similarity(a::float[{work.width}], b::float[{work.width}])"
    score = f"greatest(0, (y = 1)::int - y::int * {cosine})" if work.loss else cosine
    return lambda: connection.sql(f"select {score} from t").to_arrow_table()


def with_numkong(work: Work, *, threads: bool) -> Call:
    import numkong

    a, b, *labels = work.arrays()

    def score(rows: slice) -> np.ndarray:
        distance = np.asarray(numkong.angular(a[rows], b[rows])).reshape(-1)
        return np.where(labels[0][rows] == 1, distance, np.maximum(1 - distance, 0)) if labels else 1 - distance

    if threads:
        return columns.in_threads(score, work.rows, work.rows // columns.THREADS)
    return partial(score, slice(None))


def contender(
    name: str, prepare: Callable[..., Call], *arguments: Any, rival: bool = True, **options: Any
) -> Contender:
    ours = name.startswith("simsearch")
    return Contender(name, partial(prepare, *arguments, **options), columns.sample, ours=ours, rival=rival)


def dataframes(work: Work, *, every_peer: bool = True) -> Case:
    contenders = [
        contender("simsearch, eager", ours_in_polars, work, lazy=False),
        contender("simsearch, lazy", ours_in_polars, work, lazy=True),
        contender("simsearch, Arrow", ours_in_arrow, work),
        contender("Polars arr.dot, lazy", peer_in_polars, work, with_arr_dot, lazy=True),
    ]
    if every_peer or work.rows < 10_000 or "chunks" in work.layout:  # elsewhere the lazy query is the faster
        contenders.append(contender("Polars arr.dot, eager", peer_in_polars, work, with_arr_dot, lazy=False))
    if every_peer:  # it is never the fastest, so the other shapes do without it
        contenders.append(contender("polars-distance", peer_in_polars, work, with_polars_distance, lazy=True))
    if work.dtype != "float16":
        contenders.append(contender("DuckDB", with_duckdb, work))
    if work.rows >= 10_000:
        contenders.append(columns.memory_read(2, work.rows, work.width, work.dtype))
    if not work.loss and (work.rows * work.width < 5e6 or "chunks" in work.layout):
        for name, lazy in ("eager", False), ("lazy", True):
            floor = partial(doing_nothing, work, lazy=lazy)
            contenders.append(Contender(f"map_batches doing nothing, {name}", floor, columns.unchecked, rival=False))
    return Case(str(work), contenders, columns.within(5e-6))


def arrays(work: Work) -> Case:
    contenders = [
        contender("simsearch", lambda: partial(work.measure(), *work.arrays())),
        contender("NumKong", with_numkong, work, threads=False),
    ]
    if work.rows >= 10_000:
        contenders.append(
            contender("NumKong, split over threads by hand", with_numkong, work, threads=True, rival=False)
        )
    return Case(f"arrays: {work}", contenders, columns.within(1e-3 if work.dtype != "float32" else 5e-6))


def starting() -> Case:
    def process(name: str, script: str) -> Contender:
        run = partial(subprocess.run, [sys.executable, "-c", script], check=True, capture_output=True, text=True)
        return Contender(name, lambda: run, lambda done: done.stdout.strip() or None, rival=False)

    def compare(first: str, other: str) -> str:
        assert first == other == "0.6"
        return "0.6"

    frame = "import polars as pl, simsearch; frame = pl.DataFrame({'a': [[3., 4.]]})"
    score = f"{frame}; print(frame.select(pl.col('a').sim.cosine([1., 0.])).item())"
    imports = [process(script, script) for script in ("import simsearch", "import polars")]
    return Case("a new process", [process("first score, kernels cached", score), *imports], compare)


def cases() -> Iterator[Case]:
    for rows, width in (500_000, 384), (100_000, 1536), (2_000_000, 32), (1_000, 384):
        for loss in False, True:
            yield dataframes(Work(rows, width, loss))
            if rows in (500_000, 100_000):
                yield arrays(Work(rows, width, loss))
    yield starting()
