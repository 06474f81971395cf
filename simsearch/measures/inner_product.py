"""How a measure says that it can be searched quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from simsearch.errors import require_choice
from simsearch.kernels.jit import Array

Transform = Callable[[Array], Array]


@dataclass(frozen=True)
class InnerProduct:
    """A measure written as `finish(first(a) · second(b))`, which `join`, `pairs` and `dedupe` search exactly.

    Return one from `Measure.inner_product`. A measure that returns None is exact too, but scores every pair.

    Searches use this in place of `fill`, so the two must give the same scores. The mapped vectors of a dot product or
    a cosine are rounded to float32.

    Args:
        first: Maps a matrix of first operands to a matrix of any width, each row on its own. The input has the
            column's dtype, which may be an integer, and must not be written to. None leaves the operands as they are.
        second: The same for second operands. If both sides are treated alike, pass one function for both, which makes
            a search within one table quicker and lets it use `recall`.
        metric: What is computed from the two mapped vectors: "dot", "cosine" or "euclidean", their distance.
        finish: Turns an array of those numbers into scores. A higher product or cosine, or a smaller distance, must
            never get a worse score, where the measure's `higher_is_closer` says what is worse. None leaves them as
            they are.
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

    def __post_init__(self) -> None:
        require_choice("metric", self.metric, ("dot", "cosine", "euclidean"))
