"""A measure with its operands named: what the Polars and Arrow interfaces have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import OptionError
from simsearch.measures.base import Measure, evaluate, specialise
from simsearch.vectors.arrays import constant_vector
from simsearch.vectors.arrow import batch_vectors, vector_type
from simsearch.vectors.base import Vectors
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

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundMeasure, (self._measure, self._operands)

    def _is_label(self, position: int) -> bool:
        return position == len(self._measure.vector_operands)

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
