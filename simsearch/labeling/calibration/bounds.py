"""Thresholds that hold with a stated confidence, by exact binomial tests in a fixed order.

Trying many thresholds and keeping the best would void each test's bound. In an order that the labels play no part
in, and with a stop at the first failure, a bad threshold is accepted only if the first bad one passes its test.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrin, betaincc

from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.scored import ScoredPairs

# A first test of few pairs fails on one stray label, and one of many fails when matches are rare.
START_SHARE, MOST_START_ERRORS = 0.01, 20
# While a test allows fewer errors than this, the next one waits until it can allow one more.
FRAGILE_ERRORS = 2
_TESTS_AT_ONCE = 64


class Certified(NamedTuple):
    counts: Array  # how many of the closest pairs each accepted threshold selects, rising
    refusal: str | None = None  # why there is none


def pairs_needed(errors: Any, rate: float, risk: float) -> Any:
    """Return the fewest pairs among which `errors` errors show that the true error rate is at most `rate`."""
    return np.ceil(bdtrin(errors, risk, rate) - 1e-9).astype(np.int64)


def _fails(errors: Any, trials: Any, rate: float, risk: float) -> Any:
    """Return whether so few errors would be no surprise at a true error rate of `rate`."""
    return (errors == trials) | (betaincc(errors + 1, np.maximum(trials - errors, 1), rate) > risk * (1 + 1e-9))


def _count_passed(errors: Array, counts: Array, rate: float, risk: float) -> int:
    """Return how many tests pass before the first failure."""
    doubtful = np.flatnonzero(np.diff(errors, prepend=-1))  # more pairs with no more errors cannot fail
    for first in range(0, len(doubtful), _TESTS_AT_ONCE):
        tests = doubtful[first : first + _TESTS_AT_ONCE]
        if (failed := _fails(errors[tests], counts[tests], rate, risk)).any():
            return int(tests[failed.argmax()])
    return len(counts)


def _test_order(pairs: ScoredPairs, rate: float, risk: float, start: int | None) -> Array:
    """Return how many of the closest pairs each test takes. It reads no label."""
    steps = pairs_needed(np.arange(MOST_START_ERRORS + 1), rate, risk)
    if start is None:
        start = steps[steps <= START_SHARE * len(pairs)].max(initial=0)
    start = max(start, steps[0])
    firsts = np.append(start, steps[: FRAGILE_ERRORS + 1].clip(min=start))
    places = np.searchsorted(pairs.cuts, firsts)  # a tie is taken whole
    counts: Array = np.concatenate([pairs.cuts[places[places < len(pairs.cuts)]], pairs.cuts[places[-1] :]])
    return counts[np.diff(counts, prepend=0) > 0]


def certify_precision(pairs: ScoredPairs, precision: float, risk: float, start: int | None) -> Certified:
    """Return the thresholds at which automatic matches have this precision, all at once with confidence 1 - risk."""
    rate = 1 - precision
    counts = _test_order(pairs, rate, risk, start)
    if not len(counts):
        needed = max(start or 0, pairs_needed(0, rate, risk))
        return Certified(counts, f"the first test takes {needed:,} pairs, and only {len(pairs):,} choose thresholds")
    errors = counts - pairs.found[counts]
    passed = _count_passed(errors, counts, rate, risk)
    if not passed:
        return Certified(
            counts[:0],
            f"the closest {counts[0]:,} pairs hold {errors[0]:,} non-match{'es' * int(errors[0] != 1)}, too many to "
            f"show a precision of {precision:g}. Label more pairs, improve the score, or ask for less precision",
        )
    return Certified(counts[:passed])


def certify_missed(pairs: ScoredPairs, max_missed: float, risk: float) -> Certified:
    """Return how many of the closest pairs to spare so that rejecting the rest loses at most `max_missed`."""
    nothing = np.zeros(0, np.int64)
    too_many = bisect_left(range(pairs.matches), True, key=lambda lost: _fails(lost, pairs.matches, max_missed, risk))
    if not too_many:
        return Certified(
            nothing,
            f"showing that at most {max_missed:g} of the matches are lost takes {pairs_needed(0, max_missed, risk):,} "
            f"labelled matches, and only {pairs.matches:,} choose thresholds. Label more pairs, or raise max_missed",
        )
    weakest_spared = np.flatnonzero(pairs.similar)[-too_many]
    spared = pairs.cuts[np.searchsorted(pairs.cuts, weakest_spared + 1)]
    if spared == len(pairs):
        return Certified(nothing, "too many matches share the worst score")
    return Certified(np.array([spared]))
