"""How a measure says that it can be searched quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from simsearch.kernels.jit import Array

Transform = Callable[[Array], Array]


@dataclass(frozen=True)
class InnerProduct:
    """A measure written as `finish(first(a) · second(b))`, which `join`, `pairs` and `dedupe` search exactly.

    Return one from `Measure.inner_product`. A measure that returns None is exact too, but scores every pair.

    Args:
        first: Maps a matrix of first operands to a matrix with as many rows. None leaves them as they are.
        second: The same for second operands. Pass one object for both if the two sides are treated alike.
        metric: What is computed from the two mapped vectors: "dot", "cosine" or "euclidean", their distance.
        finish: Turns an array of those numbers into scores. It may tie two pairs, but never swap their order. None
            leaves them as they are.
        ignores_length: Whether scaling an operand leaves the score unchanged, so that a cosine index can answer.

    Examples:
        >>> import numpy as np
        >>> import simsearch as ss
        >>> class SquaredDistance(ss.Measure):
        ...     higher_is_closer = False
        ...     def fill(self, out, a, b):
        ...         out[:] = np.square(a.astype(float) - b).sum(axis=1)
        ...     def inner_product(self, width):
        ...         return ss.InnerProduct(metric="euclidean", finish=np.square)
        >>> ss.join(np.array([[0, 0]]), np.array([[6, 8], [3, 4]]), k=1, measure=SquaredDistance()).rows()
        [(0, 1, 25.0, 1)]
    """

    first: Transform | None = None
    second: Transform | None = None
    metric: Literal["dot", "cosine", "euclidean"] = "dot"
    finish: Transform | None = None
    ignores_length: bool = False
