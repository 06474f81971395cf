"""Any measure as an expression."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import polars as pl

from simsearch.expr.exiting import running_batch
from simsearch.expr.plan import BatchFunction, arrow_type, elementwise, polars_dtype
from simsearch.kernels.jit import Array
from simsearch.measures import losses, plain
from simsearch.measures.base import Measure
from simsearch.measures.bound import BoundMeasure, check_operand_count, read_constant
from simsearch.vectors.arrays import constant_vector
from simsearch.vectors.arrow import no_vectors
from simsearch.vectors.base import VIEW_BYTES, WORTH_A_THREAD_BYTES, Vectors
from simsearch.vectors.labels import no_labels

_WEIGHTLESS = (
    *(plain.Cosine, plain.Dot, plain.Euclidean, plain.Manhattan),
    *(losses.CosineEmbeddingLoss, losses.ContrastiveLoss, losses.TripletLoss),
)


def _plain_array(column: pl.Series, dtype: pl.DataType) -> Array | None:
    """Return whole-number labels or a view of vectors, if the column has one chunk and no null at any depth."""
    if type(dtype) is not pl.Array:
        return column.to_numpy() if (dtype.is_integer() or dtype == pl.Boolean) and not column.has_nulls() else None
    try:
        return column.to_numpy(allow_copy=False)
    except RuntimeError:
        return None


def _score_batch(bound: BoundMeasure, dtypes: Sequence[pl.DataType], columns: Sequence[pl.Series]) -> Any:
    # Polars calls once for each chunk, so what a call costs matters on small queries and on fragmented frames.
    # Where it runs several short batches at once, more threads would only take turns with its own.
    rows, most_bytes = len(columns[0]), VIEW_BYTES if running_batch.has_company() else WORTH_A_THREAD_BYTES
    if bound.plain_row_bytes and 0 < rows * bound.plain_row_bytes <= most_bytes:
        arrays = [array for array in map(_plain_array, columns, dtypes) if array is not None and len(array) == rows]
        if len(arrays) == len(columns):
            return pl.Series(columns[0].name, bound.score_matrices(arrays), nan_to_null=True)
    return bound.score(columns, first_row=None)


@dataclass(frozen=True)
class _ScorePlanner:
    measure: Measure
    constants: Sequence[Vectors | None]  # None where the operand is a column

    def __call__(self, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        if type(self.measure) in _WEIGHTLESS and not any(self.constants):
            return _remembered_plan(self.measure, *inputs)
        return self.plan(inputs)

    def plan(self, inputs: Sequence[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        refusals = [no_vectors] * len(inputs)
        if self.measure.labelled and self.constants[-1] is None:
            refusals[-1] = no_labels
        columns = ((name, arrow_type(name, dtype, no)) for (name, dtype), no in zip(inputs, refusals, strict=True))
        bound = BoundMeasure(self.measure, [constant or next(columns) for constant in self.constants])
        return partial(_score_batch, bound, [dtype for _name, dtype in inputs]), polars_dtype(bound.arrow_type)


@lru_cache(maxsize=256)
def _remembered_plan(measure: Measure, *inputs: tuple[str, pl.DataType]) -> tuple[BatchFunction, pl.DataType]:
    """Planning is a good part of a small query. Weights and constants are not remembered, so that they are freed."""
    return _ScorePlanner(measure, [None] * len(inputs)).plan(inputs)


def _column_or_constant(operand: Any, *, is_vector: bool) -> Any:
    """Return an expression for a column, and anything else as the constant it stands for."""
    if isinstance(operand, str):
        return pl.col(operand)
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
