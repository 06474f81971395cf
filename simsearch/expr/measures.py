"""Any measure or vector operation as an expression."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from simsearch.expr.plan import (
    BatchFunction,
    arrow_type,
    elementwise,
    mapped,
    polars_dtype,
    sharing_threads,
    with_dtypes,
)
from simsearch.measures.base import Measure
from simsearch.measures.bound import BoundMeasure, check_operand_count, read_constant
from simsearch.measures.operations import Normalize, group_means, normalize_lists
from simsearch.tables.columns import column
from simsearch.vectors.arrays import constant_vector
from simsearch.vectors.arrow import ArrowVectors, as_chunked, no_vectors, vector_type
from simsearch.vectors.base import Vectors, VectorType, score_dtype
from simsearch.vectors.labels import no_labels


@dataclass(frozen=True)
class _ScorePlanner:
    measure: Measure
    constants: Sequence[Vectors | None]  # None where the operand is a column

    def __call__(self, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        refusals = [no_vectors] * len(inputs)
        if self.measure.labelled and self.constants[-1] is None:
            refusals[-1] = no_labels
        columns = ((name, arrow_type(name, dtype, no)) for (name, dtype), no in zip(inputs, refusals, strict=True))
        bound = BoundMeasure(self.measure, [constant or next(columns) for constant in self.constants])
        return partial(sharing_threads, partial(bound.score, first_row=None)), polars_dtype(bound.arrow_type)


def _column_or_constant(operand: Any, *, is_vector: bool) -> Any:
    """Return an expression for a column, and anything else as the constant it stands for."""
    if isinstance(operand, str):
        return column(operand)
    if isinstance(operand, pl.Series) and (not is_vector or not operand.dtype.is_numeric()):
        operand = pl.lit(operand)
    if is_vector and isinstance(operand, pl.Expr) and operand.meta.is_literal(allow_aliasing=True):
        literal = pl.select(operand).to_series()
        if literal.dtype.is_numeric() and len(literal) > 1:
            return literal.to_numpy()
        if isinstance(literal.dtype, pl.List | pl.Array) and len(literal) == 1 and not literal.has_nulls():
            return literal[0].to_numpy()
    return operand


def as_column(operand: Any) -> pl.Expr:
    """Return an expression, even for a constant vector."""
    operand = _column_or_constant(operand, is_vector=True)
    if isinstance(operand, pl.Expr):
        return operand
    return pl.lit(pl.Series("literal", constant_vector(operand).array)).first()


def score(measure: Measure, operands: Sequence[Any]) -> pl.Expr:
    check_operand_count(measure, len(operands))
    operands = [
        _column_or_constant(operand, is_vector=position < len(measure.vector_operands))
        for position, operand in enumerate(operands)
    ]
    if not any(isinstance(operand, pl.Expr) for operand in operands):
        operands = [as_column(operands[0]), *operands[1:]]
    constants = [
        None if isinstance(operand, pl.Expr) else read_constant(measure, position, operand)
        for position, operand in enumerate(operands)
    ]
    inputs = [operand for operand in operands if isinstance(operand, pl.Expr)]
    return elementwise(inputs, _ScorePlanner(measure, constants))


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


def _group_means(vectors: VectorType, columns: Sequence[pl.Series]) -> pa.Array:
    return group_means(as_chunked(columns[0]), vectors)


def _plan_mean(inputs: list[pl.Expr], named: list[tuple[str, pl.DataType]]) -> pl.Expr:
    vectors, result = _types(*named[0])
    return mapped([inputs[0].implode()], partial(_group_means, vectors), result)


def mean(vectors: pl.Expr) -> pl.Expr:
    return with_dtypes([vectors], _plan_mean)
