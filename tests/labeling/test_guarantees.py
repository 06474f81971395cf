"""Both guarantees by simulation, judged by the true precision and loss of the population the pairs come from."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom, norm

import simsearch as ss

RUNS = 300
# A rate of exactly 10% stays under this count 999 times in 1,000.
MOST_FAILURES = binom.ppf(0.999, RUNS, 0.1)


class Population:
    """Normal scores, `gap` apart. A share `stray` of the non-matches scores like a match. `step` makes ties."""

    def __init__(self, share, gap, stray=0.0, step=0.0):
        self.share, self.gap, self.stray, self.step = share, gap, stray, step

    def draw(self, size, seed):
        random = np.random.default_rng(seed)
        label = random.random(size) < self.share
        score = random.normal(size=size) + self.gap * (label | (random.random(size) < self.stray))
        return pl.DataFrame({"score": np.floor(score / self.step) * self.step if self.step else score, "label": label})

    def precision(self, threshold):
        high, low = norm.sf(threshold - self.gap), norm.sf(threshold)
        wrong = (1 - self.share) * (self.stray * high + (1 - self.stray) * low)
        return self.share * high / (self.share * high + wrong)

    def missed(self, labeler):
        inclusive = labeler.match != labeler.non_match
        return norm.cdf(labeler.non_match + self.step * inclusive - self.gap)


@pytest.mark.parametrize(
    ("population", "size", "least_labelling"),
    [
        (Population(0.3, 2.5), 2_000, 0.9),
        (Population(0.02, 4.5), 10_000, 0.9),
        (Population(0.02, 3.2), 10_000, 0.0),
        (Population(0.2, 4, step=0.5), 2_000, 0.9),
        (Population(0.5, 6, stray=0.054), 2_000, 0.0),  # no threshold reaches 0.95, and nearly all come close
        (Population(0.5, 6, stray=0.03), 2_000, 0.5),  # stray labels at every depth
        (Population(0.5, 7), 400, 0.9),  # one threshold serves both sides
    ],
    ids=["30% match", "2% match", "2% match, weak score", "ties", "just short everywhere", "strays", "far apart"],
)
def test_each_guarantee_fails_at_most_one_time_in_ten(population, size, least_labelling):
    labelers = [ss.calibrate(population.draw(size, seed), precision=0.95, seed=seed) for seed in range(RUNS)]
    precisions = population.precision(np.array([each.match for each in labelers if each.match is not None]))
    missed = np.array([population.missed(each) for each in labelers if each.non_match is not None])

    assert (precisions < 0.95).sum() <= MOST_FAILURES
    assert (missed > 0.05).sum() <= MOST_FAILURES
    # Labelling nothing would keep any guarantee.
    assert len(precisions) >= least_labelling * RUNS
    assert len(missed) == RUNS


def test_the_simulation_catches_a_threshold_picked_as_the_best_of_many():
    population, failures = Population(0.5, 6, stray=0.054), 0
    for seed in range(RUNS):
        ranked = population.draw(2_000, seed).sort("score", descending=True).head(1_000)
        errors = np.cumsum(~ranked["label"].to_numpy())
        passing = np.flatnonzero(binom.cdf(errors, np.arange(1, 1_001), 0.05) <= 0.1)
        failures += len(passing) > 0 and population.precision(ranked["score"][int(passing[-1])]) < 0.95
    assert failures > MOST_FAILURES
