"""Thresholds that hold with a stated confidence, by exact binomial tests in a fixed order.

Trying many thresholds and keeping the best would void each test's bound. So thresholds are tested from the strictest
down, and a run of tests stops at its first failure: it accepts a bad threshold only if the first bad one passes.

One run would be ended by a stray label near the top. So several start, at depths that the labels play no part in, and
they share the risk. A run that reaches the next start hands its share on. This is Wiens's fallback procedure.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrin, betaincc

from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.scored import ScoredPairs

# Each run starts this many times as deep as the one before.
START_GROWTH = 3
# The first run keeps most of the risk, since it is the only one that counts when matches are few.
# The second gets half of the rest, the third a quarter, and so on.
FIRST_SHARE = 0.7
# While a test allows fewer errors than this, the next one waits until it can allow one more.
FRAGILE_ERRORS = 2
_TESTS_AT_ONCE = 64


class Certified(NamedTuple):
    counts: Array  # how many of the closest pairs each accepted threshold selects, rising
    refusal: str | None = None  # why there is none


def pairs_needed(errors: Array | int, rate: float, risk: float) -> Array:
    """Return the fewest pairs among which `errors` errors show that the true error rate is at most `rate`."""
    needed: Array = np.ceil(bdtrin(errors, risk, rate) - 1e-9).astype(np.int64)
    return needed


def _fails(errors: Array | int, trials: Array | int, rate: float, risk: float) -> Array:
    """Return whether so few errors would be no surprise at a true error rate of `rate`."""
    chance: Array = betaincc(errors + 1, np.maximum(trials - errors, 1), rate)
    return (chance > risk * (1 + 1e-9)) | (errors == trials)


def _count_passed(errors: Array, counts: Array, rate: float, risk: float) -> int:
    """Return how many tests pass before the first failure."""
    doubtful = np.flatnonzero(np.diff(errors, prepend=-1))  # more pairs with no more errors cannot fail
    for first in range(0, len(doubtful), _TESTS_AT_ONCE):
        tests = doubtful[first : first + _TESTS_AT_ONCE]
        if (failed := _fails(errors[tests], counts[tests], rate, risk)).any():
            return int(tests[failed.argmax()])
    return len(counts)


def _runs(size: int, rate: float, risk: float) -> list[tuple[int, float]]:
    """Return where each run of tests starts, and its share of the risk. It reads no label."""
    first = int(pairs_needed(0, rate, FIRST_SHARE * risk))
    later: list[tuple[int, float]] = []
    while (start := first * START_GROWTH ** (len(later) + 1)) <= size:
        later.append((start, (1 - FIRST_SHARE) * risk / 2 ** (len(later) + 1)))
    risk_left = risk - sum(share for _, share in later)
    return [(int(pairs_needed(0, rate, risk_left)), risk_left), *later]


def _tests_from(start: int, pairs: ScoredPairs, rate: float, risk: float) -> Array:
    """Return how many of the closest pairs each test of a run takes. It reads no label."""
    firsts = np.append(start, pairs_needed(np.arange(FRAGILE_ERRORS + 1), rate, risk).clip(min=start))
    places = np.searchsorted(pairs.cuts, firsts)  # a tie is taken whole
    return np.concatenate([pairs.cuts[np.unique(places[places < places[-1]])], pairs.cuts[places[-1] :]])


def certify_precision(pairs: ScoredPairs, precision: float, risk: float, start: int | None = None) -> Certified:
    """Return the thresholds at which automatic matches have this precision, all at once with confidence 1 - risk.

    With `start`, there is one run of tests, which starts there and has all of the risk.
    """
    rate = 1 - precision
    runs = _runs(len(pairs), rate, risk) if start is None else [(max(start, int(pairs_needed(0, rate, risk))), risk)]
    starts = [first for first, _ in runs]
    if starts[0] > len(pairs):
        refusal = f"the first test takes {starts[0]:,} pairs, and only {len(pairs):,} choose thresholds"
        return Certified(pairs.cuts[:0], refusal)

    accepted, handed_on = [], 0.0
    for (first, share), end in zip(runs, [*starts[1:], len(pairs) + 1], strict=True):
        counts = _tests_from(first, pairs, rate, share)
        counts = counts[counts < end]
        passed = _count_passed(counts - pairs.found[counts], counts, rate, share + handed_on)
        accepted.append(counts[:passed])
        handed_on = share + handed_on if passed == len(counts) else 0.0
    if len(counts := np.concatenate(accepted)):
        return Certified(counts)
    closest = pairs.cuts[np.searchsorted(pairs.cuts, starts[0])]
    errors = closest - pairs.found[closest]
    return Certified(
        counts,
        f"the closest {closest:,} pairs hold {errors:,} non-match{'es' * int(errors != 1)}, too many to show a "
        f"precision of {precision:g}. Label more pairs, improve the score, or ask for less precision",
    )


def certify_missed(pairs: ScoredPairs, max_missed: float, risk: float) -> Certified:
    """Return how many of the closest pairs to spare so that rejecting the rest loses at most `max_missed`."""
    nothing = np.zeros(0, np.int64)
    possible = range(pairs.matches)
    too_many = bisect_left(possible, True, key=lambda lost: bool(_fails(lost, pairs.matches, max_missed, risk)))
    if not too_many:
        return Certified(
            nothing,
            f"showing that at most {max_missed:g} of the matches are lost takes {pairs_needed(0, max_missed, risk):,} "
            f"labelled matches, and only {pairs.matches:,} choose thresholds. Label more pairs, or allow more misses",
        )
    weakest_spared = np.flatnonzero(pairs.similar)[-too_many]
    spared = pairs.cuts[np.searchsorted(pairs.cuts, weakest_spared + 1)]
    if spared == len(pairs):
        return Certified(nothing, "too many matches share the worst score")
    return Certified(np.array([spared]))
