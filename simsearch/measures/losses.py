"""Losses of labelled pairs and of triplets, row by row."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from simsearch.errors import require_choice
from simsearch.kernels import scores
from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import loadable
from simsearch.kernels.operands import Operand, as_operand
from simsearch.measures.base import Measure, takes_picked
from simsearch.options import finite_number

Distance: TypeAlias = Literal["cosine", "euclidean", "manhattan"]


def _pair_and_labels(a: Operand, b: Operand, similar: Operand) -> tuple[Operand, Operand, Array]:
    return as_operand(a), as_operand(b), loadable(np.asarray(similar).view(np.uint8).reshape(1, -1))


@dataclass(frozen=True)
class CosineEmbeddingLoss(Measure):
    """The loss 1 - cos for a similar pair, and max(0, cos - margin) for a dissimilar one.

    Its operands are two vectors and a label.

    Args:
        margin: A dissimilar pair costs nothing once its cosine is down to this.

    Examples:
        >>> CosineEmbeddingLoss()([1, 0, 0], [0, 1, 0], 1)
        1.0
    """

    margin: float = 0.0
    labelled = True
    higher_is_closer = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "margin", finite_number("margin", self.margin))

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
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
    """The loss d² / 2 for a similar pair at distance d, and max(0, margin - d)² / 2 for a dissimilar one.

    Its operands are two vectors and a label.

    Args:
        margin: A dissimilar pair costs nothing once it is this far apart.
        distance: How distance is measured: "cosine" (1 - cos), "euclidean" or "manhattan".

    Examples:
        >>> ContrastiveLoss()([1, 0], [1, 0], 0)
        0.125
    """

    margin: float = 0.5
    distance: Distance = "cosine"
    labelled = True

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        a, b, similar = _pair_and_labels(*operands)
        scores.contrastive_loss(out[None], a, b, similar, scores.DISTANCES.index(self.distance), self.margin)


@dataclass(frozen=True)
class TripletLoss(_DistanceLoss):
    """The loss max(0, d(anchor, positive) - d(anchor, negative) + margin), of those three operands.

    Args:
        margin: How much further away than the positive the negative should be.
        distance: How distance is measured: "cosine" (1 - cos), "euclidean" or "manhattan".

    Examples:
        >>> TripletLoss()([0, 0], [3, 4], [0, 2])
        4.0
    """

    margin: float = 1.0
    distance: Distance = "euclidean"
    vector_operands = ("anchor", "positive", "negative")

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        anchor, positive, negative = map(as_operand, operands)
        scores.triplet_loss(out[None], anchor, positive, negative, scores.DISTANCES.index(self.distance), self.margin)
