"""How far a search must probe to reach a recall target, measured on sample queries.

A list's *nearness* is its centroid's score with the query. Under a *rule*, a query probes a list if any of these holds:

- it is among the nearest few;
- its nearness is close to that of the nearest list, which takes a query that lies between topics to all of them;
- its nearness is close to the query's cut-off (its k-th score so far), which takes a query with poor hits farther.

Within those lists it scans a panel if the panel's summary scores close to the middle between the nearest list and the
cut-off, or close to the cut-off itself.

A query's *shortfall* is how far its nearest list or its cut-off lies under what is usual in the sample, and every gap
widens with it. Rows were grouped by what the corpus is about, which says little to a query about something else. The
widening ends after a round of lists in which the query finds few new hits.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.planning import BELOW_CUTOFF, BELOW_NEAREST, FROM_CUTOFF, LEAST_LISTS, MIDDLE_WIDENING, WIDENING

MOST_HITS, THINNING = 100, 16  # deeper searches are measured on one row in this many
DEPTHS = (1, 3, 10, 30, 100, 20 * THINNING, 100 * THINNING)  # each k that has a rule of its own
_USUAL_QUANTILES = 0.1, 0.5  # of the sample's nearest lists, and of its cut-offs
# How many hits each condition alone may miss, in proportion: three for lists, then two for panels. The two that look at
# the nearest list may miss fewest, as they carry over best to unlike queries.
_MISSES = 2, 1, 2, 0.5, 3
_FEW_NEW = 2.2  # a round finds few new hits if they are under this many times those that may be missed
_EVERY_PANEL = 1e30, 1e30


class Evidence(NamedTuple):
    """The true hits of sample queries scaled to unit length: a row for each query, padded with NaN scores."""

    score: Array
    nearness: Array  # of the hit's list
    place: Array  # of that list among the query's lists, from 1
    summary: Array  # the score of the summary of the hit's panel
    nearest: Array  # one column: the nearness of the query's first list


def surely_reached(recalls: Array, weights: Array | None = None, standard_errors: float = 2.0) -> float:
    """Return a mean that other queries like these will reach. An imagined failure keeps a small sample from passing."""
    weights = np.ones(len(recalls) + 1) if weights is None else np.append(weights, weights.mean())
    recalls, shares = np.append(recalls, 0.0), weights / weights.sum()
    mean = (shares * recalls).sum()
    return float(mean - standard_errors * math.sqrt(np.square(shares * (recalls - mean)).sum()))


def _fit(evidence: Evidence, k: int, threshold: float, recall: float, list_count: int) -> list[float]:
    """Return the cheapest rule that finds enough of a search's hits, or else one that probes every list."""
    wanted = evidence.score[:, :k] >= threshold
    cutoffs = (
        np.fmin.reduce(evidence.score[:, :k], axis=1) if threshold == -math.inf else np.full(len(wanted), threshold)
    )
    query, depth = np.nonzero(wanted)
    counts = np.bincount(query, minlength=len(wanted))
    has_hits, nearest, nearness = counts > 0, evidence.nearest[:, 0], evidence.nearness[query, depth]
    if not len(query):
        return [-math.inf, list_count, 0.0, 0.0, *_EVERY_PANEL, 0.0, 0.0, 0.0]
    pairs = zip((nearest, cutoffs), _USUAL_QUANTILES, strict=True)
    usual = [float(np.quantile(values[has_hits], quantile)) for values, quantile in pairs]
    shortfall = np.maximum(0, np.maximum(usual[0] - nearest, usual[1] - cutoffs))[query]
    summary, own_nearest, own_cutoff = evidence.summary[query, depth], nearest[query], cutoffs[query]
    needs = [evidence.place[query, depth], own_nearest - nearness, own_cutoff - nearness]
    needs += [(own_nearest + own_cutoff) / 2 - summary, own_cutoff - summary]
    widenings = [share * shortfall for share in (0, WIDENING, WIDENING, MIDDLE_WIDENING, WIDENING)]
    ordered = [np.sort(need) for need in needs]

    rule, safe, risky = [list_count, 0.0, 0.0, *_EVERY_PANEL], 0.0, min(0.25, 6 * (1 - recall))
    for _ in range(7):
        share = (safe + risky) / 2
        places = [int((len(query) - 1) * (1 - share * times)) for times in _MISSES]
        limits = [float(need[place]) for need, place in zip(ordered, places, strict=True)]
        holds = [need <= limit + widening for need, limit, widening in zip(needs, limits, widenings, strict=True)]
        found = (holds[0] | holds[1] | holds[2]) & (holds[3] | holds[4])
        if surely_reached(np.bincount(query, found, len(wanted))[has_hits] / counts[has_hits]) >= recall:
            rule, safe = limits, share
        else:
            risky = share
    return [float(np.median(cutoffs[has_hits])), *rule, *usual, _FEW_NEW * (1 - recall)]


def fit_rules(evidence: Evidence, thinned: Evidence, recall: float, list_count: int) -> dict[str, Array]:
    """Return a rule for each of `DEPTHS` and for some thresholds, whose lists hold this share of the true hits."""
    fit = partial(_fit, recall=recall, list_count=list_count)
    searches = [(evidence, k) if k <= MOST_HITS else (thinned, k // THINNING) for k in DEPTHS]
    probes = [np.nanquantile(own.place[:, :k], recall, method="higher") for own, k in searches]
    tenth = np.fmin.reduce(evidence.score[:, :10], axis=1)
    thresholds = np.unique([*np.quantile(tenth, [0.2, 0.5, 0.8]), *np.quantile(evidence.score[:, 0], [0.3, 0.6])])
    rules = [fit(own, k, -math.inf) for own, k in searches] + [fit(evidence, MOST_HITS, bar) for bar in thresholds]

    # Shallow searches find most hits in the first list or two, which says little of queries that do not.
    table, floored = np.array(rules, np.float32), [LEAST_LISTS, BELOW_NEAREST]
    table[:, floored] = np.maximum(table[:, floored], table[DEPTHS.index(3), floored])
    by_depth, by_threshold = np.split(table, [len(DEPTHS)])
    lower = by_depth[by_depth[:, FROM_CUTOFF] < thresholds[0]][::-1]  # a low threshold is like a deep search
    return {"depth_rules": by_depth, "threshold_rules": np.vstack([lower, by_threshold]), "probes": np.array(probes)}


def at_depth(values: Array, k: float) -> float:
    """Interpolate values that were measured for `DEPTHS`."""
    return float(np.interp(math.log(k), np.log(DEPTHS), values))


def rules_for(depth_rules: Array, threshold_rules: Array, k: int | None, share: float) -> Array:
    """Return the rules for a search of this share of the rows.

    A query takes the last whose FROM_CUTOFF its threshold reaches, or else the first.
    """
    if k is None:
        return np.array(threshold_rules)
    # Leaving rows out pushes the k-th hit deeper: by 1 / share at random, and by more if whole topics go.
    own = np.array([at_depth(column, k / share**1.5) for column in depth_rules.T], np.float32)
    own[BELOW_CUTOFF] = max(own[BELOW_CUTOFF], at_depth(depth_rules[:, BELOW_CUTOFF], k))
    return np.vstack([own, threshold_rules[threshold_rules[:, FROM_CUTOFF] > own[FROM_CUTOFF]]])
