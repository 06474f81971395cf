"""How a function of columns becomes a Polars expression whose schema is known when the query is planned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow as pa

from simsearch.vectors.arrow import no_vectors

# Takes one batch of each input; returns a Series or anything that exports an Arrow array.
BatchFunction = Callable[[Sequence[pl.Series]], Any]
# Takes each input's name and dtype; checks them, and returns the function to run and its dtype. Must pickle.
Planner = Callable[[list[tuple[str, pl.DataType]]], tuple[BatchFunction, pl.DataType]]


@lru_cache(maxsize=256)
def arrow_type(name: str, dtype: pl.DataType) -> pa.DataType:
    if dtype == pl.Object:
        raise no_vectors(f"column {name!r}", dtype)
    try:
        return pa.chunked_array(pl.Series(dtype=dtype)).type
    except pa.ArrowInvalid:
        raise no_vectors(f"column {name!r}", dtype) from None


@lru_cache(maxsize=256)
def polars_dtype(arrow: pa.DataType) -> pl.DataType:
    return pl.Series(pa.array([], arrow)).dtype


@dataclass(frozen=True)
class _Run:
    function: BatchFunction

    def __call__(self, columns: Sequence[pl.Series], return_dtype: object = None) -> pl.Series:
        result = self.function(columns)
        return result if isinstance(result, pl.Series) else pl.Series(columns[0].name, result)


@dataclass(frozen=True)
class _Plan:
    planner: Planner

    def __call__(self, inputs: list[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
        named = [(expr.meta.output_name(raise_if_undetermined=False) or str(expr), dtype) for expr, dtype in inputs]
        function, dtype = self.planner(named)
        return pl.map_batches([expr for expr, _dtype in inputs], _Run(function), dtype, is_elementwise=True)


def elementwise(inputs: Sequence[pl.Expr], planner: Planner) -> pl.Expr:
    """Return an expression named after its first input. A literal input arrives with length 1."""
    return pl.pipe_with_dtype(inputs, _Plan(planner))
