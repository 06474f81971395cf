"""Losses of labelled pairs, row by row."""

from dataclasses import dataclass

from simsearch.kernels import rowwise
from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import loadable
from simsearch.measures.base import Measure
from simsearch.options import finite_number


@dataclass(frozen=True)
class CosineEmbeddingLoss(Measure):
    """1 - cos for a similar pair, and max(0, cos - margin) for a dissimilar one.

    >>> CosineEmbeddingLoss()([1, 0, 0], [0, 1, 0], 1)
    1.0
    """

    margin: float = 0.0
    labelled = True
    higher_is_closer = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "margin", finite_number("margin", self.margin))

    def fill(self, out: Array, *operands: Array) -> None:
        a, b, similar = map(loadable, operands)
        rowwise.cosine_embedding_loss(out, a, b, similar, self.margin)
