"""Minimising a loss over a model's parameters."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.scored import ScoredPairs
from simsearch.labeling.fitting.models import Model

MOST_ITERATIONS, REMEMBERED_STEPS, TOLERANCE = 60, 5, 1e-5
# Logits per standard deviation of the starting scores. A learned scale would grow until the penalty meant nothing.
SHARPNESS = 8.0
USUAL_SPREAD, LEAST_SPREAD = 0.25, 1e-3


class Loss(Protocol):
    def __call__(self, scores: Array, similar: Array, offset: float) -> tuple[float, Array, float]:
        """Return the mean loss, its slope at each score, and its slope in the offset, which is learned too."""

    def merit(self, scores: Array, similar: Array, offset: float) -> tuple[float, ...]:
        """Say how good these held-out scores are; more is better."""


@dataclass(frozen=True)
class Logistic:
    """The logistic loss of `scale * (score - centre) + offset`."""

    scale: float
    centre: float

    @classmethod
    def suited_to(cls, scores: Array, similar: Array) -> "Logistic":
        spread = max(float(scores.std()), LEAST_SPREAD) if scores.any() else USUAL_SPREAD
        return cls(SHARPNESS / spread, float(np.quantile(scores, 1 - similar.mean())))

    def __call__(self, scores: Array, similar: Array, offset: float) -> tuple[float, Array, float]:
        logits = self.scale * (scores.astype(np.float64) - self.centre) + offset
        slopes = (expit(logits) - similar) / len(scores)
        loss = np.logaddexp(0, np.where(similar, -logits, logits)).mean()
        return float(loss), self.scale * slopes, float(slopes.sum())

    def merit(self, scores: Array, similar: Array, offset: float) -> tuple[float, ...]:
        """Judge the ranking, since `calibrate` chooses the threshold afterwards. The loss settles a tie."""
        ranking = ScoredPairs.ranked(scores, similar).average_precision() or 0.0
        return ranking, -self(scores, similar, offset)[0]


@dataclass(frozen=True)
class CosineEmbedding:
    """1 - score for a similar pair, and score - margin for a dissimilar one, but never below 0."""

    margin: float

    def __call__(self, scores: Array, similar: Array, offset: float) -> tuple[float, Array, float]:
        signs = np.where(similar, -1.0, 1.0)
        losses = np.maximum(signs * (scores - np.where(similar, 1.0, self.margin)), 0)
        return float(losses.mean()), signs * (losses > 0) / len(scores), 0.0

    def merit(self, scores: Array, similar: Array, offset: float) -> tuple[float, ...]:
        return (-self(scores, similar, offset)[0],)


def objective(point: Array, model: Model, loss: Loss, penalty: float) -> tuple[float, Array]:
    """Return the penalised loss and its gradient. A point is the loss's offset, then the model's parameters."""
    parameters = point[1:]
    scores, backward = model.forward(parameters)
    value, slopes, offset_slope = loss(scores, model.pairs.similar, point[0])
    gradient = 2 * penalty * point
    gradient[0] = offset_slope
    gradient[1:] += backward(slopes)
    return value + penalty * float(parameters @ parameters), gradient


def minimise(model: Model, loss: Loss, penalty: float, start: Array) -> Array:
    options = {"maxiter": MOST_ITERATIONS, "maxcor": REMEMBERED_STEPS, "ftol": TOLERANCE, "gtol": 0}
    point: Array = minimize(objective, start, (model, loss, penalty), "L-BFGS-B", jac=True, options=options).x
    return point
