"""The audit's bound and `pairs(precision=...)` hold as often as they say, in simulation.

Each trial has a new seed, and so a new draw. The truth is made up so that a known share of the matches is wrong.
"""

import copy

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom, hypergeom

from simsearch.labeling.matching import audit
from simsearch.labeling.matching.answers import NO, YES, Answers
from simsearch.labeling.matching.outcome import Outcome
from tests.labeling.records import films, two_tables
from tests.labeling.test_matcher import matcher_of

TRIALS = 100
MOST_FAILURES = binom.ppf(0.999, TRIALS, 0.1)


@pytest.fixture(scope="module")
def matcher():
    return matcher_of(two_tables(films, 500, shared=1))


def trials(matcher, wrong_share, audited):
    """Yield the audited matcher and the true pairs. The lower a match's score, the likelier it is to be wrong."""
    matches = matcher.matches()
    gold = matches.filter(np.random.default_rng(0).random(len(matches)) > np.linspace(0, 2 * wrong_share, len(matches)))
    true = set(gold.select("id_a", "id_b").rows())
    for seed in range(TRIALS):
        trial = copy.copy(matcher)
        trial._seed = seed  # the same as a new matcher with this seed, but quicker
        trial._outcome = Outcome(trial._prior, trial._graph, trial._signals, Answers(), seed)
        drawn = trial.audit(audited)
        yield trial.learn(drawn.with_columns(label=pl.Series([pair in true for pair in drawn[:, :2].rows()]))), true


def precision_of(pairs, true):
    return np.mean([pair in true for pair in pairs[:, :2].rows()]) if len(pairs) else 1.0


def failures(matcher):
    """Count the trials in which the audit's bound fails, and those in which the true labels miss their precision."""
    counts, gaps, labelled = np.zeros(2, int), [], []
    for trial, true in trials(matcher, 0.15, 80):
        gaps.append(precision_of(trial.matches(), true) - trial.report.precision_at_least)
        labelled.append(len(sure := trial.pairs(precision=0.88).filter("label")))
        counts += gaps[-1] < -1e-12, precision_of(sure, true) < 0.88
    return counts, np.mean(gaps), np.mean(labelled)


def test_both_guarantees_hold_and_are_of_use(matcher):
    counts, mean_gap, mean_labelled = failures(matcher)
    assert (counts <= MOST_FAILURES).all()
    assert mean_gap < 0.07
    assert mean_labelled > 100


def test_the_simulation_catches_an_audit_that_favours_high_scores(matcher, monkeypatch):
    fair, log_odds = audit.shuffled, matcher._outcome.log_odds

    def unfair(pool, teaching, seed):
        order = fair(pool, teaching, seed)
        is_low = (log_odds[order] < np.quantile(log_odds[pool], 0.75)) & (order != pool[log_odds[pool].argmin()])
        return order[np.argsort(np.where(order == pool[log_odds[pool].argmin()], -1, is_low), kind="stable")]

    monkeypatch.setattr(audit, "shuffled", unfair)
    assert (failures(matcher)[0] > MOST_FAILURES).all()


@pytest.mark.parametrize(("pool", "drawn"), [(12, 5), (40, 39), (300, 30)])
def test_the_bound_is_exact_for_every_number_of_wrong_matches(pool, drawn):
    """Sum the chances of every outcome. The bound fails at most a tenth of the time, and a tighter one more often."""

    def most_wrong(errors):
        verdicts = np.array([NO] * errors + [YES] * (drawn - errors) + [audit.BLANK] * (pool - drawn))
        return audit.check(np.arange(pool), verdicts).most_wrong + errors

    bounds, wrong = np.array([most_wrong(errors) for errors in range(drawn + 1)]), np.arange(pool + 1)[:, None]
    chances = hypergeom.pmf(np.arange(drawn + 1), pool, wrong, drawn)
    assert (chances * (bounds < wrong)).sum(axis=1).max() <= 0.1
    for errors in range(drawn + 1):
        tighter = bounds - (np.arange(drawn + 1) <= errors)
        assert (chances * (tighter < wrong)).sum(axis=1).max() > 0.1
