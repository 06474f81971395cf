"""The command line on Parquet files, and vectors read from text."""

import ast
import json
import subprocess
import sys
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas

FOLDER = datasets.CACHE / "files"
TEXT_ROWS = 5_000
COPY = "import sys, polars as pl; pl.scan_parquet(sys.argv[1]).sink_parquet(sys.argv[2])"
FAISS_JOIN = """import sys, faiss, polars as pl
left, right = (pl.read_parquet(path)["emb"].to_numpy(writable=True) for path in sys.argv[1:3])
faiss.normalize_L2(left), faiss.normalize_L2(right)
scores, rows = faiss.knn(left, right, 10, faiss.METRIC_INNER_PRODUCT)
pl.DataFrame({"row": rows.ravel(), "score": scores.ravel()}).write_parquet(sys.argv[-1])"""
# A child's peak memory starts from its parent's, so a small process in between starts it and reports.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def _made(name: str, write: Callable[[Path], object]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(aside := path.with_name(f"part-{name}"))
        aside.replace(path)
    return path


def _pairs(rows: int) -> Path:
    """Pairs of WordNet vectors, as Polars writes them by default."""

    def write(path: Path) -> None:
        vectors = pl.Series(datasets.wordnet())
        a, b = np.random.default_rng(0).integers(len(vectors), size=(2, rows))
        pl.DataFrame({"id": np.arange(rows), "a": vectors[a], "b": vectors[b]}).write_parquet(path)

    return _made(f"pairs-{rows}.parquet", write)


def _process(*arguments: object) -> Callable[[], int]:
    """Return a call that runs Python, and gives its peak memory in kilobytes."""
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, *map(str, arguments)]
    return lambda: int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _score_case(rows: int) -> Case:
    out = FOLDER / "out.parquet"

    def inspect(peak: int) -> tuple[int, pl.DataFrame, int]:
        scan = pl.scan_parquet(out)
        found = peak, scan.tail(1000).collect(), scan.select(pl.len()).collect().item()
        for path in FOLDER.glob("out*.parquet"):
            path.unlink()
        return found

    def compare(ours: tuple, other: tuple) -> str:
        (_peak, scored, _rows), (peak, table, written) = ours, other
        assert written == rows
        assert scored.select("id", "a", "b").equals(table.select("id", "a", "b"))
        a, b = (table[name].to_numpy().astype(np.float64) for name in "ab")
        cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        assert np.abs(scored["score"].to_numpy() - cosines).max() < 1e-6
        return f"agrees; the process peaks at {peak / 1024:,.0f} MB"

    def to_a_new_file(*arguments: object) -> Callable[[], int]:
        """Freeing the last run's gigabyte of disk is no part of either contender's work."""
        run = _process(*arguments, out)

        def call() -> int:
            if out.exists():
                out.rename(FOLDER / f"out-{uuid.uuid4()}.parquet")
            return run()

        return call

    def score() -> Callable[[], int]:
        return to_a_new_file("-m", "simsearch", "score", _pairs(rows), "--quiet", "-o")

    return Case(
        f"score {rows:,} x 384, Parquet to Parquet, whole process",
        [
            Contender("simsearch score", score, inspect, ours=True),
            Contender("Polars, only reading and writing", lambda: to_a_new_file("-c", COPY, _pairs(rows)), inspect),
        ],
        compare,
    )


STYLES = {
    "17-digit JSON": lambda vector: json.dumps(vector.tolist()),
    "pgvector": lambda vector: f"[{','.join(map(str, vector))}]",
}


def _text_file(style: str) -> Path:
    def write(path: Path) -> None:
        cells = list(map(STYLES[style], datasets.wordnet()[:TEXT_ROWS]))
        pl.DataFrame({"id": range(TEXT_ROWS), "emb": cells}).write_csv(path)

    return _made(f"{style}-{TEXT_ROWS}.csv", write)


def _parse(style: str) -> Callable[[], pl.Series]:
    import simsearch as ss

    frame = pl.read_csv(_text_file(style))
    return lambda: frame.select(ss.sim("emb").parse()).to_series()


def _decode(style: str) -> Callable[[], pl.Series]:
    frame = pl.read_csv(_text_file(style))
    pieces = pl.concat([piece.lazy() for piece in frame.iter_slices(250)])  # so that it uses every thread
    query = pieces.select(pl.col("emb").str.json_decode(pl.List(pl.Float64)))
    return lambda: query.collect().to_series()


def _scan(style: str) -> Callable[[], pl.Series]:
    import simsearch as ss

    path = _text_file(style)
    return lambda: ss.scan(path).collect()["emb"]


def _scan_and_decode(style: str) -> Callable[[], pl.Series]:
    path = _text_file(style)
    return lambda: pl.scan_csv(path).with_columns(pl.col("emb").str.json_decode(pl.List(pl.Float64))).collect()["emb"]


def _literal_eval(style: str) -> Callable[[], object]:
    import pandas as pd

    path = _text_file(style)
    return lambda: pd.read_csv(path, converters={"emb": ast.literal_eval})["emb"]


def _matrix(column: pl.Series) -> np.ndarray:
    return np.array(column.to_list())


def _identical(ours: np.ndarray, other: np.ndarray) -> str:
    assert ours.shape == (TEXT_ROWS, 384)
    assert np.array_equal(ours, other)
    return "identical"


def _text_cases(style: str) -> list[Case]:
    size = f"{TEXT_ROWS:,} x 384"
    cells = [
        Contender(".sim.parse()", partial(_parse, style), _matrix, ours=True),
        Contender("Polars json_decode", partial(_decode, style), _matrix),
    ]
    files = [
        Contender("ss.scan", partial(_scan, style), _matrix, ours=True),
        Contender("Polars scan_csv and json_decode", partial(_scan_and_decode, style), _matrix),
        Contender("pandas and ast.literal_eval", partial(_literal_eval, style), _matrix, once=True),
    ]
    return [
        Case(f"text cells, {style}, {size}", cells, _identical),
        Case(f"text in CSV, {style}, {size}", files, _identical),
    ]


def _json_lines_file() -> Path:
    frame = pl.DataFrame({"id": range(TEXT_ROWS), "emb": datasets.wordnet()[:TEXT_ROWS].astype(np.float64)})
    return _made(f"vectors-{TEXT_ROWS}.jsonl", frame.write_ndjson)


def _json_lines_case() -> Case:
    def ours() -> Callable[[], pl.Series]:
        import simsearch as ss

        path = _json_lines_file()
        return lambda: ss.scan(path).collect()["emb"]

    def polars(typed_from: int | None) -> Callable[[], pl.Series]:
        path = _json_lines_file()
        return lambda: pl.read_ndjson(path, infer_schema_length=typed_from)["emb"]

    contenders = [
        Contender("ss.scan", ours, _matrix, ours=True),
        Contender("Polars, typed from every line", partial(polars, None), _matrix),
        Contender("Polars, which drops keys first seen after line 100", partial(polars, 100), _matrix),
    ]
    return Case(f"JSON Lines, {TEXT_ROWS:,} x 384", contenders, _identical)


def _join_case(queries: int, rows: int) -> Case:
    def stored(name: str, part: slice) -> Path:
        return _made(
            f"{name}.parquet", lambda path: pl.DataFrame({"emb": datasets.wordnet()[part]}).write_parquet(path)
        )

    def run(*arguments: str) -> Callable[[], int]:
        left, right = stored(f"last-{queries}", slice(-queries, None)), stored(f"first-{rows}", slice(rows))
        return _process(*arguments, left, right, "-o", FOLDER / "out.parquet")

    def scores(_peak: int) -> np.ndarray:
        return pl.read_parquet(FOLDER / "out.parquet")["score"].to_numpy()

    def compare(ours: np.ndarray, other: np.ndarray) -> str:
        assert ours.shape == other.shape == (10 * queries,)
        assert np.abs(ours - other).max() < 1e-5
        return "agrees"

    contenders = [
        Contender("simsearch join", partial(run, "-m", "simsearch", "join", "-q", "-k", "10"), scores, ours=True),
        Contender("a script of Polars and FAISS, best BLAS", partial(run, "-c", FAISS_JOIN), scores, env=best_blas()),
    ]
    return Case(f"join {queries:,} x {rows:,}, Parquet to Parquet, whole process", contenders, compare)


def _help_case() -> Case:
    contenders = [
        Contender("simsearch --help", partial(_process, "-m", "simsearch", "--help"), lambda _peak: None, ours=True),
        Contender("import polars", partial(_process, "-c", "import polars"), lambda _peak: None, rival=False),
    ]
    return Case("help, whole process", contenders, lambda _ours, _other: "")


def cases() -> list[Case]:
    texts = [case for style in STYLES for case in _text_cases(style)]
    joins = [_join_case(100, 1_000), _join_case(10_000, 100_000)]
    return [_score_case(40_000), _score_case(400_000), *joins, *texts, _json_lines_case(), _help_case()]
