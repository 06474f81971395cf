"""The model: a logistic regression on a pair's signals and on its rivals, with a Gaussian belief about its weights."""

from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.rivals import Graph, copy_handicaps, rivalry

SIGNAL_STEP = 2.0**-12  # signals are kept as int16, since they take most of the memory
_MOST_STEPS, _SETTLED = 30, 1e-3
_YES_COUNTS = 1.8  # times as much as a no, since F1 is best when pairs are taken somewhat below even odds
_ROUNDS = 2  # the weights and the rivals depend on each other
_CERTAIN = 15.0  # the evidence of an answered pair, as its rivals see it


class Belief(NamedTuple):
    """The weights of each signal, then the intercept, then the weights of each side's rivals."""

    weights: Array
    precision: Array  # the inverse of their covariance
    single: tuple[bool, bool]  # whether a record of each side seems to have at most one partner

    def evidence(self, signals: Array) -> Array:
        """Return each pair's log-odds, rivals aside."""
        return np.asarray(weighted(self.weights[:-3], signals) + self.weights[-3])


class Scored(NamedTuple):
    belief: Belief
    rivals: Array  # what they add to each pair's log-odds
    log_odds: Array


def weighted(weights: Array, signals: Array) -> Array:
    """Add up each pair's signals. Unlike BLAS, this gives sums that do not depend on the number of threads."""
    return np.einsum("s,sp->p", (weights * SIGNAL_STEP).astype(np.float32), signals).astype(np.float64)  # type: ignore[no-any-return]


def chance(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.maximum(log_odds, -700))))


def regress(inputs: Array, targets: Array, counts: Array, mean: Array, precision: Array) -> tuple[Array, Array]:
    """Return the likeliest weights under a Gaussian prior, and their precision, by Newton's method."""

    def loss_of(weights: Array) -> float:
        log_odds, shift = inputs @ weights, weights - mean
        return float(counts @ (np.logaddexp(0, log_odds) - targets * log_odds) + shift @ precision @ shift / 2)

    weights, loss = mean, loss_of(mean)
    for _ in range(_MOST_STEPS):
        chances = chance(inputs @ weights)
        curvature = (inputs.T * (counts * chances * (1 - chances))) @ inputs + precision
        step = np.linalg.solve(curvature, inputs.T @ (counts * (targets - chances)) - precision @ (weights - mean))
        while (next_loss := loss_of(weights + step)) > loss + _SETTLED / 2:
            step /= 2
        weights, gain, loss = weights + step, loss - next_loss, next_loss
        if gain < _SETTLED:
            break
    return weights, curvature


def teach(prior: Belief, graph: Graph, signals: Array, taught: Array, is_match: Array) -> Scored:
    """Update a belief with the answers about the pairs `taught`, and score every pair."""
    belief, own = prior, signals[:, taught].T * SIGNAL_STEP
    for _ in range(_ROUNDS if len(taught) else 0):
        rivals = rivalry(graph, belief.evidence(signals), prior.single)[:, taught].T
        inputs = np.column_stack([own, np.ones(len(taught)), rivals])
        counts = _YES_COUNTS ** (is_match - 0.5)
        belief = Belief(*regress(inputs, is_match, counts, prior.weights, prior.precision), prior.single)
    evidence = belief.evidence(signals)
    handicaps = copy_handicaps(graph, evidence)
    known = evidence - handicaps
    known[taught] = np.where(is_match, _CERTAIN, -_CERTAIN)
    free_a, free_b = rivalry(graph, known, prior.single)
    rivals = belief.weights[-2] * free_a + belief.weights[-1] * free_b - handicaps
    return Scored(belief, rivals, evidence + rivals)
