"""What a measure is, and how it is called on arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from simsearch.errors import OptionError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.measures.evaluation import evaluate
from simsearch.measures.inner_product import InnerProduct
from simsearch.vectors.arrays import as_vectors
from simsearch.vectors.base import (
    WORTH_A_THREAD_BYTES,
    Vectors,
    VectorType,
    score_dtype,
)
from simsearch.vectors.labels import Labels

_PLAIN_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class Measure(ABC):
    """A similarity, distance or loss, computed row by row.

    Call it on arrays, or hand it to `.sim.score` or `BatchScorer`. A subclass is immutable, and defines `fill`.
    """

    vector_operands: ClassVar[tuple[str, ...]] = ("a", "b")
    labelled: ClassVar[bool] = False  # whether a label follows the vectors
    higher_is_closer: ClassVar[bool] = True
    symmetric: ClassVar[bool] = False  # whether swapping the two vectors leaves the score unchanged
    takes_any_width: ClassVar[bool] = False  # whether it gives one number for any two vectors of one width
    undefined_together: ClassVar[bool] = False  # whether one NaN among a row's numbers means that all are NaN

    def __init_subclass__(cls) -> None:
        if "fill" in vars(cls):  # a new formula is not searched as its parent's was
            for name in {"inner_product", "shortlist_measure", "symmetric"} - vars(cls).keys():
                setattr(cls, name, vars(Measure)[name])

    @property
    def multiplications(self) -> int:
        """How many a row takes, if far more than its width. Such rows are worth a thread sooner."""
        return 0

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's result: () for a number, or (n,) for n numbers."""
        return ()

    @abstractmethod
    def fill(self, out: Array, *operands: Array) -> None:
        """Write a block's scores into `out`, with NaN where a score is undefined.

        Each operand is a C-contiguous matrix of any accepted dtype, with one row per score, or a single row to pair
        with all. It may hold NaN or arbitrary numbers, and must not be written to. Labels are one boolean column.
        """

    def inner_product(self, width: int) -> InnerProduct | None:
        """Say how to search by this measure without scoring every pair.

        Args:
            width: The width of the first operand.

        Returns:
            The measure as an inner product, or None if it is not one.
        """
        return None

    def shortlist_measure(self) -> "Measure | None":
        """Return the measure that finds the rows to re-rank under `candidates=`; None for the cosine."""
        return None

    def with_constant(self, position: int, vector: Array) -> Callable[..., None]:
        """Return what to run in place of `fill` when that operand is a constant, given as a matrix of one row."""
        return self.fill

    def check_widths(self, types: Sequence[VectorType]) -> None:
        """Raise `SchemaError` if the vector operands' widths do not fit. A width of None is not known yet."""
        known = [vector_type for vector_type in types if vector_type.width is not None]
        for other in known[1:]:
            if other.width != known[0].width:
                raise SchemaError(
                    f"{type(self).__name__} needs vectors of one width; {known[0].name} has {known[0].width} "
                    f"and {other.name} has {other.width}"
                )

    def check_count(self, count: int) -> None:
        names = self.vector_operands + ("label",) * self.labelled
        if count != len(names):
            raise OptionError(f"{type(self).__name__} takes {len(names)} operands ({', '.join(names)}); found {count}")

    def result_dtype(self, types: Sequence[VectorType]) -> np.dtype[Any]:
        """Check what a schema shows of all the operands, and return the scores' dtype."""
        vector_types = types[: len(self.vector_operands)]
        self.check_widths(vector_types)
        return score_dtype(vector_types)

    def __call__(self, *operands: Any) -> Any:
        """Score arrays over their last axis, broadcasting the others. Single vectors give a float; undefined is NaN."""
        if self.takes_any_width and len(operands) == 2 and _is_small_pair(*operands):  # such a call is all overhead
            a, b = operands
            if a.ndim == 1:
                self.fill(out := np.empty(1), a[None], b[None])
                return out.item()
            self.fill(out := np.empty(len(a), a.dtype), a, b)
            return out

        self.check_count(len(operands))
        columns: list[Vectors] = [
            as_vectors(f"operand {name!r}", operand)
            for name, operand in zip(self.vector_operands, operands, strict=False)
        ]
        if self.labelled:
            labels = Labels("operand 'label'", operands[-1])
            labels.require_one_convention()
            columns.append(labels)

        shapes = [column.shape for column in columns]
        try:
            shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            raise SchemaError(f"the operands' rows do not broadcast: {' and '.join(map(str, shapes))}") from None
        columns = [column if column.rows in (1, math.prod(shape)) else column.broadcast_to(shape) for column in columns]
        dtype = self.result_dtype([column.type for column in columns])
        if shape == ():
            score = evaluate(self, columns, dtype if self.score_shape else np.dtype(np.float64), first_row=None)[0]
            return score if self.score_shape else float(score)
        return evaluate(self, columns, dtype).reshape(shape + self.score_shape)


def _is_small_pair(a: Any, b: Any) -> bool:
    """Say whether these are two float vectors or matrices that `fill` takes as they are, and too small to share."""
    return (
        type(a) is type(b) is np.ndarray
        and a.shape == b.shape
        and a.ndim in (1, 2)
        and a.dtype == b.dtype
        and a.dtype in _PLAIN_FLOATS
        and 0 < 2 * a.nbytes <= WORTH_A_THREAD_BYTES
        and a.flags.c_contiguous
        and b.flags.c_contiguous
    )


def require_widths(owner: str, types: Sequence[VectorType], widths: Sequence[int]) -> None:
    for vector_type, width in zip(types, widths, strict=True):
        if vector_type.width not in (None, width):
            raise SchemaError(f"{owner} needs width {width} in {vector_type.name}; found {vector_type.width}")
