"""A fair draw from the matches, and the exact bound that its answers give.

The matches that teaching left unanswered are shuffled, by the seed and the teaching answers, and an audit is the start
of that order. So it can be recognised again from the answers alone. More teaching shuffles afresh, which scatters the
earlier audit and withdraws its bound.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import xxhash

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.answers import BLANK, NO, YES, Answers

CONFIDENCE = 0.9
_COINCIDENCE = 1e-6  # the chance that scattered answers pass for an audit


class Audit(NamedTuple):
    drawn: Array  # the pairs, as places among all pairs
    confirmed: Array  # whether each was answered yes; one that was skipped or unsure counts as wrong
    most_wrong: int  # of the matches that stand


def shuffled(pool: Array, teaching: Answers, seed: int) -> Array:
    digest = xxhash.xxh3_64_intdigest(teaching.keys.astype("<i8").tobytes() + teaching.verdicts.tobytes())
    keys = np.random.PCG64([seed, digest]).random_raw(len(pool))  # a stream that NumPy promises never to change
    return pool[np.argsort(keys, kind="stable")]


def _drawn_count(is_answered: Array) -> int:
    """Return how long a start of the order was handed out, or 0 if the answers are not from this order."""
    from scipy.stats import hypergeom

    total, answers = len(is_answered), int(is_answered.sum())
    if is_answered[:answers].all():
        return answers
    # An audit ends where answers thin out, from nearly every pair to the share that earlier audits left.
    count = int(np.cumsum(is_answered - (1 + answers / total) / 2).argmax()) + 1
    by_chance = hypergeom.sf(is_answered[:count].sum() - 1, total, answers, count)
    return count if by_chance < _COINCIDENCE else 0


def check(order: Array, verdicts: Array) -> Audit | None:
    """Return the audit that the audit answers make up, if any. `verdicts` has one for each pair in `order`."""
    if (verdicts == BLANK).all() or not (count := _drawn_count(verdicts != BLANK)):
        return None
    from scipy.stats import hypergeom

    confirmed = verdicts[:count] == YES
    errors = count - int(confirmed.sum())

    def is_ruled_out(wrong: int) -> bool:
        return bool(hypergeom.cdf(errors, len(order), wrong, count) <= 1 - CONFIDENCE)

    most_wrong = bisect_left(range(len(order) + 1), True, key=is_ruled_out) - 1
    return Audit(order[:count], confirmed, max(0, most_wrong - int((verdicts == NO).sum())))
