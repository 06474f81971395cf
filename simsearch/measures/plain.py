"""Similarities and distances without weights."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from simsearch.kernels import scores
from simsearch.kernels.jit import Array
from simsearch.kernels.operands import Operand, as_operand
from simsearch.measures.base import Measure, takes_picked
from simsearch.measures.inner_product import InnerProduct
from simsearch.options import finite_number


@dataclass(frozen=True)
class Cosine(Measure):
    """The cosine similarity, a·b / (|a| |b|). It lies in [-1, 1], and is undefined for a zero vector.

    Examples:
        >>> Cosine()([3, 4], [4, 3])
        0.96
    """

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        scores.cosine(out[None], *map(as_operand, operands))

    def inner_product(self, width: int) -> InnerProduct:
        return InnerProduct(metric="cosine", ignores_length=True)


@dataclass(frozen=True)
class Dot(Measure):
    """The dot product, a·b.

    Args:
        scale: False leaves the product as it is. True divides it by the square root of the width. A number multiplies
            it.

    Examples:
        >>> Dot(scale=True)([1, 1, 1, 1], [1, 2, 3, 4])
        5.0
    """

    scale: bool | float = False

    def __post_init__(self) -> None:
        is_flag = isinstance(self.scale, bool | np.bool_)
        object.__setattr__(self, "scale", bool(self.scale) if is_flag else finite_number("scale", self.scale))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dot) and repr(self.scale) == repr(other.scale)  # True == 1.0, but not as a scale

    def __hash__(self) -> int:
        return hash(repr(self.scale))

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        a, b = map(as_operand, operands)
        scores.dot(out[None], a, b, self._factor(a.shape[1]))

    def _factor(self, width: int) -> float:
        return 1 / math.sqrt(width) if self.scale is True else 1.0 if self.scale is False else self.scale

    def inner_product(self, width: int) -> InnerProduct:
        factor = np.float64(self._factor(width))
        signed = None if factor > 0 else partial(np.multiply, np.sign(factor))
        return InnerProduct(first=signed, finish=None if factor == 1 else partial(np.multiply, abs(factor)))

    def shortlist_measure(self) -> Measure:
        return Dot()


@dataclass(frozen=True)
class Euclidean(Measure):
    """The straight-line distance |a - b|.

    Examples:
        >>> Euclidean()([0, 0], [3, 4])
        5.0
    """

    higher_is_closer = False

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        scores.euclidean(out[None], *map(as_operand, operands))

    def inner_product(self, width: int) -> InnerProduct:
        return InnerProduct(metric="euclidean")

    def shortlist_measure(self) -> Measure:
        return self


@dataclass(frozen=True)
class Manhattan(Measure):
    """The sum of absolute differences.

    Examples:
        >>> Manhattan()([0, 0], [3, 4])
        7.0
    """

    higher_is_closer = False
    symmetric = True

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        scores.manhattan(out[None], *map(as_operand, operands))

    def shortlist_measure(self) -> Measure:
        return Euclidean()
