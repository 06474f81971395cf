"""How a function of columns becomes a Polars expression whose schema is known when the query is planned."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import polars as pl
import pyarrow as pa

from simsearch import parallel
from simsearch.vectors.arrow import no_vectors

# Takes one batch of each input; returns a Series or anything that exports an Arrow array.
BatchFunction = Callable[[Sequence[pl.Series]], Any]
# Takes each input's name and dtype; checks them, and returns the function to run and its dtype. Must pickle.
Planner = Callable[[list[tuple[str, pl.DataType]]], tuple[BatchFunction, pl.DataType]]
# Takes the inputs, and each one's name and dtype. Must pickle.
Builder = Callable[[list[pl.Expr], list[tuple[str, pl.DataType]]], pl.Expr]

_QUIET_SECONDS, _MOST_SECONDS = 0.1, 30.0


class _RunningBatches:
    """Keeps the interpreter alive while Polars' threads are inside our functions.

    A streaming query that fails returns before its other batches end. Were Python to exit meanwhile, those threads
    would abort the process, in place of the usual traceback and exit status.
    """

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._may_have_strays = False
        self._last_end = 0.0

    def __enter__(self) -> None:
        self._threads.add(threading.get_ident())

    def __exit__(self, failure: object, *_details: object) -> None:
        self._may_have_strays |= failure is not None
        self._last_end = time.monotonic()
        self._threads.discard(threading.get_ident())

    def __len__(self) -> int:
        return len(self._threads)

    def wait(self) -> None:
        """Return once no batch has run for a moment, since one that ends may be followed by another."""
        deadline = time.monotonic() + _MOST_SECONDS
        if self._threads or self._may_have_strays:
            while (self._threads or time.monotonic() < self._last_end + _QUIET_SECONDS) and time.monotonic() < deadline:
                time.sleep(_QUIET_SECONDS / 10)


_running = _RunningBatches()
atexit.register(_running.wait)


@lru_cache(maxsize=256)
def arrow_type(name: str, dtype: pl.DataType, refusal: Callable[[str, object], Exception] = no_vectors) -> pa.DataType:
    if dtype != pl.Object:
        with suppress(pa.ArrowInvalid):
            return pa.chunked_array(pl.Series(dtype=dtype)).type
    raise refusal(f"column {name!r}", dtype)


@lru_cache(maxsize=256)
def polars_dtype(arrow: pa.DataType) -> pl.DataType:
    return pl.Series(pa.array([], arrow)).dtype


def _run(function: BatchFunction, columns: Sequence[pl.Series], return_dtype: object = None) -> pl.Series:
    with _running:
        result = function(columns)
        if isinstance(result, pa.ChunkedArray):  # which `pl.Series` would copy into one chunk
            result = pl.from_arrow(result, schema=[columns[0].name], rechunk=False)
        return result if isinstance(result, pl.Series) else pl.Series(columns[0].name, result)


def sharing_threads(function: BatchFunction, columns: Sequence[pl.Series]) -> object:
    """Run a short batch on its share of the threads. More would only take turns with Polars' other batches."""
    with parallel.thread_limit(max(1, parallel.thread_count() // len(_running))):
        return function(columns)


def mapped(inputs: Sequence[pl.Expr], function: BatchFunction, dtype: pl.DataType) -> pl.Expr:
    return pl.map_batches(inputs, partial(_run, function), dtype, is_elementwise=True)


def _build(builder: Builder, inputs: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
    named = [(expr.meta.output_name(raise_if_undetermined=False) or str(expr), dtype) for expr, dtype in inputs]
    return builder([expr for expr, _dtype in inputs], named)


def with_dtypes(inputs: Sequence[pl.Expr], builder: Builder) -> pl.Expr:
    """Return the expression that `builder` makes, once the inputs' dtypes are known."""
    return pl.pipe_with_dtype(inputs, partial(_build, builder))


def _build_elementwise(planner: Planner, inputs: list[pl.Expr], named: list[tuple[str, pl.DataType]]) -> pl.Expr:
    return mapped(inputs, *planner(named))


def elementwise(inputs: Sequence[pl.Expr], planner: Planner) -> pl.Expr:
    """Return an expression named after its first input. A literal input arrives with length 1."""
    return with_dtypes(inputs, partial(_build_elementwise, planner))
