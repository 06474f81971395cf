"""Losses of labelled pairs and of triplets, row by row."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from simsearch.errors import require_choice
from simsearch.kernels import scores
from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import loadable
from simsearch.measures.base import Measure
from simsearch.options import finite_number

Distance: TypeAlias = Literal["cosine", "euclidean", "manhattan"]


def _pair_and_labels(a: Array, b: Array, similar: Array) -> tuple[Array, Array, Array]:
    return loadable(a), loadable(b), loadable(similar.view(np.uint8).reshape(1, -1))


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
        a, b, similar = _pair_and_labels(*operands)
        scores.cosine_embedding_loss(out[None], a, b, similar, self.margin)


@dataclass(frozen=True)
class _DistanceLoss(Measure):
    margin: float
    distance: Distance
    higher_is_closer = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "margin", finite_number("margin", self.margin))
        require_choice("distance", self.distance, scores.DISTANCES)


@dataclass(frozen=True)
class ContrastiveLoss(_DistanceLoss):
    """d² / 2 for a similar pair at distance d, and max(0, margin - d)² / 2 for a dissimilar one.

    The cosine distance is 1 - cos.

    >>> ContrastiveLoss()([1, 0], [1, 0], 0)
    0.125
    """

    margin: float = 0.5
    distance: Distance = "cosine"
    labelled = True

    def fill(self, out: Array, *operands: Array) -> None:
        a, b, similar = _pair_and_labels(*operands)
        scores.contrastive_loss(out[None], a, b, similar, scores.DISTANCES.index(self.distance), self.margin)


@dataclass(frozen=True)
class TripletLoss(_DistanceLoss):
    """max(0, d(anchor, positive) - d(anchor, negative) + margin).

    >>> TripletLoss()([0, 0], [3, 4], [0, 2])
    4.0
    """

    margin: float = 1.0
    distance: Distance = "euclidean"
    vector_operands = ("anchor", "positive", "negative")

    def fill(self, out: Array, *operands: Array) -> None:
        anchor, positive, negative = map(loadable, operands)
        scores.triplet_loss(out[None], anchor, positive, negative, scores.DISTANCES.index(self.distance), self.margin)
