"""Functions of one vector. They are run as measures of a single operand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure, require_widths
from simsearch.measures.linear import LinearMap, fill_mapped
from simsearch.measures.weights import read_weight_and_bias
from simsearch.vectors.base import VectorType


def _copy(out: Array, mapped: Array) -> None:
    with np.errstate(over="ignore", under="ignore"):
        out[:] = mapped


class Project(Measure):
    """x @ weight + bias."""

    vector_operands = ("vectors",)

    def __init__(self, weight: Any, bias: Any = None) -> None:
        self.map = LinearMap(*read_weight_and_bias(weight, bias))

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.map.width,)

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("the weight", types, [self.map.depth])

    def fill(self, out: Array, *operands: Array) -> None:
        fill_mapped(out, operands, [self.map], _copy, out.dtype)
