"""The expressions whose result is a vector with the width of their input."""

from collections.abc import Sequence
from functools import partial

import polars as pl
import pyarrow as pa

from simsearch.expr.plan import BatchFunction, arrow_type, elementwise, mapped, polars_dtype, with_dtypes
from simsearch.measures.bound import BoundMeasure
from simsearch.measures.centroids import as_views, group_means
from simsearch.measures.operations import Normalize, normalize_lists
from simsearch.vectors.arrow import ArrowVectors, as_chunked, vector_type
from simsearch.vectors.base import VectorType, score_dtype


def _types(name: str, dtype: pl.DataType) -> tuple[VectorType, pl.DataType]:
    """Return the input's type and the result's, which is an Array or a List as the input is."""
    vectors = vector_type(f"column {name!r}", arrow_type(name, dtype))
    element = polars_dtype(pa.from_numpy_dtype(score_dtype([vectors])))
    return vectors, pl.List(element) if vectors.width is None else pl.Array(element, vectors.width)


def _normalize_lists(vectors: VectorType, columns: Sequence[pl.Series]) -> pa.ChunkedArray:
    return normalize_lists(ArrowVectors(vectors.name, columns[0]))


def _plan_normalize(inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
    ((name, dtype),) = inputs
    vectors, result = _types(name, dtype)
    if vectors.width is None:
        return partial(_normalize_lists, vectors), result
    bound = BoundMeasure(Normalize(vectors.width), [(name, arrow_type(name, dtype))])
    return partial(bound.score, first_row=None), result


def normalize(vectors: pl.Expr) -> pl.Expr:
    return elementwise([vectors], _plan_normalize)


def _as_views(vectors: VectorType, columns: Sequence[pl.Series]) -> pa.Array:
    return as_views(ArrowVectors(vectors.name, columns[0]))


def _group_means(vectors: VectorType, columns: Sequence[pl.Series]) -> pa.Array:
    return group_means(as_chunked(columns[0]), vectors)


def _plan_mean(inputs: list[pl.Expr], named: list[tuple[str, pl.DataType]]) -> pl.Expr:
    vectors, result = _types(*named[0])
    views = mapped(inputs, partial(_as_views, vectors), pl.Binary())
    return mapped([views.implode()], partial(_group_means, vectors), result)


def mean(vectors: pl.Expr) -> pl.Expr:
    return with_dtypes([vectors], _plan_mean)
