"""A measure with its operands named: what the Polars and Arrow interfaces have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import OptionError
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.evaluation import evaluate, specialise
from simsearch.vectors.arrays import constant_vector
from simsearch.vectors.arrow import batch_vectors, vector_type
from simsearch.vectors.base import LEAST_ROW_BYTES, Vectors
from simsearch.vectors.labels import Labels, label_type
from simsearch.vectors.results import matrix_to_arrow, scores_to_arrow


def check_operand_count(measure: object, count: int) -> None:
    if not isinstance(measure, Measure):
        raise OptionError(f"expected a measure, such as simsearch.Cosine(); found {measure!r}")
    measure.check_count(count)


def read_constant(measure: Measure, position: int, value: Any) -> Vectors:
    """Read a constant operand: one vector, or one label."""
    if position < len(measure.vector_operands):
        return constant_vector(value)
    if np.ndim(value):
        raise OptionError(f"the label should be a column or one constant label; found shape {np.shape(value)}")
    label = Labels("the constant label", value, first_row=None)
    label.block(0, 1)  # fails now, not with the first batch
    return label


class BoundMeasure:
    """Checks the operands against the schema once, then scores batch after batch.

    Each operand is a constant, or a column's name and type.
    """

    def __init__(self, measure: Measure, operands: Sequence[Vectors | tuple[str, pa.DataType]]) -> None:
        self._measure, self._operands = measure, operands
        self._constants = [operand if isinstance(operand, Vectors) else None for operand in operands]
        self._types = [
            operand.type
            if isinstance(operand, Vectors)
            else (label_type if self._is_label(position) else vector_type)(f"column {operand[0]!r}", operand[1])
            for position, operand in enumerate(operands)
        ]
        self._dtype = measure.result_dtype(self._types)
        self._fill = specialise(measure, self._constants)
        number = pa.from_numpy_dtype(self._dtype)
        self.arrow_type = pa.list_(number, *measure.score_shape) if measure.score_shape else number
        # `score_matrices` is for operands whose types tell that they fit. For others, `plain_row_bytes` is None.
        widths = [operand_type.width or 0 for operand_type in self._types]
        is_simple = all(widths) and not measure.score_shape and not measure.multiplications
        is_simple &= not any(isinstance(operand, Labels) for operand in operands)  # a constant label may be null
        row_bytes = sum(width * t.dtype.itemsize for width, t in zip(widths, self._types, strict=True))
        self.plain_row_bytes = max(row_bytes, LEAST_ROW_BYTES) if is_simple else None

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundMeasure, (self._measure, self._operands)

    def _is_label(self, position: int) -> bool:
        return position == len(self._measure.vector_operands)

    def score_matrices(self, arrays: Sequence[Array]) -> Array:
        """Score plain arrays of one length on this thread, with less overhead than `score`. Undefined is NaN."""
        remaining, matrices = iter(arrays), []
        for position, constant in enumerate(self._constants):
            if constant is not None:
                matrices.append(constant.block(0, 1)[0])
            elif self._is_label(position):
                labels = Labels(self._types[position].name, next(remaining), first_row=None)
                matrices.append(labels.block(0, labels.rows).matrix)
            else:
                matrices.append(next(remaining))
        scores = np.empty(len(arrays[0]), self._dtype)
        self._fill(scores, *matrices)
        return scores

    def score(self, columns: Sequence[Any], *, first_row: int | None) -> pa.Array:
        """Score one batch, given the operands that are columns, as anything that exports Arrow."""
        remaining = iter(columns)
        operands: list[Vectors] = []
        for position, (constant, operand_type) in enumerate(zip(self._constants, self._types, strict=True)):
            if constant is not None:
                operands.append(constant)
            elif self._is_label(position):
                operands.append(Labels(operand_type.name, next(remaining), first_row=first_row))
            else:
                operands.append(batch_vectors(next(remaining), operand_type))
        scores = evaluate(self._measure, operands, self._dtype, first_row=first_row, fill_block=self._fill)
        if scores.ndim == 1:
            return scores_to_arrow(scores)
        return matrix_to_arrow(scores, undefined_together=self._measure.undefined_together)
