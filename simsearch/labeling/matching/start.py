"""A first model, from no answers at all.

The clearest pairs stand in for matches. A matched record's next best pair stands in for a non-match, of just the kind
that an unmatched record's best pair is. A regression tells the two apart, which gives clearer pairs, and so on.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.comparison import WHOLE_RECORD, Signal
from simsearch.labeling.matching.model import SIGNAL_STEP, Belief, chance, regress, weighted
from simsearch.labeling.matching.rivals import Graph, best_of_each_row, rivalry

# Before any data, log-odds follow a plain mean of similarities, which runs from -0.5 to 0.5.
_RECORD_WEIGHTS = {"grams": 1.0, "words": 0.3, "code grams": 0.15, "numbers": 0.1}
_FIELD_WEIGHTS = {"grams": 0.4, "words": 0.1, "near": 0.3, "cosine": 0.5}  # shared among the fields
_PLAIN_SLOPE, _PLAIN_INTERCEPT = 12.0, -1.0
_INTERCEPT_RIDGE = 0.25  # that of the other weights is 1

_FEW_ROWS = 10  # with as few records as this, what they show counts no more than the plain mean
_PARTNER_ROUNDS, _GROUP_ROUNDS = 5, 3
_MOST_STAND_INS = 200  # all the stand-ins for matches together count as this many answers
_MOST_FITTED_PAIRS = 10_000
_CLEAR = 0.62  # the first of them lie this far from a typical pair to the clearest ones
_SHARPENING = 1.3  # undoes the ridge's shrinking
_NEARLY, _SELDOM = 0.7, 0.35  # a share of the best pair's lead, and a share of the records
_USUAL_BOUNDARY, _USUAL_SHARE = -0.12, 0.8  # a guess at the plain score that divides large groups, and its most say
_LARGE_GROUP = 10
_CUT_SOFTNESS = 0.4

# How far answers may move each weight, as standard deviations.
_SPREAD, _INTERCEPT_SPREAD, _RIVAL_SPREAD = 1.0, 2.0, 0.3


class _Lists(NamedTuple):
    """Each record's pairs, best first. A pair is listed under both its records."""

    row: Array
    pair: Array
    rank: Array
    score: Array


class _Cuts(NamedTuple):
    """Where each record's list drops most, or after its first pair if it has a single partner."""

    rank: Array
    drop: Array


class _Fit(NamedTuple):
    weights: Array  # with the intercept last
    moments: Array  # the mean outer product of the stand-ins' signals


def _lists(graph: Graph, scores: Array) -> _Lists:
    listed = pl.DataFrame({"row": np.concatenate([graph.a, graph.b]), "score": np.tile(scores, 2)}).with_row_index()
    index, row, score = map(pl.Series.to_numpy, listed.sort("row", "score", "index", descending=[False, True, False]))
    firsts = np.searchsorted(row, np.arange(graph.rows))
    return _Lists(row, index % len(scores), np.arange(len(row)) - firsts[row], score)


def _cuts(graph: Graph, lists: _Lists, single: tuple[bool, bool]) -> _Cuts:
    drops = np.where(np.append(lists.row[1:] == lists.row[:-1], False), -np.diff(lists.score, append=0), 0)
    drops[np.where(lists.row < graph.first_right, *single) & (lists.rank > 0)] = 0
    cuts = _Cuts(np.full(graph.rows, len(drops)), np.zeros(graph.rows))
    np.maximum.at(cuts.drop, lists.row, drops)
    is_widest = drops == cuts.drop[lists.row]
    np.minimum.at(cuts.rank, lists.row[is_widest], lists.rank[is_widest])
    return cuts


def _plain_weights(names: list[Signal]) -> Array:
    fields = len({field for field, _ in names} - {WHOLE_RECORD})
    weights = [
        _RECORD_WEIGHTS.get(name, 0) if field == WHOLE_RECORD else _FIELD_WEIGHTS.get(name, 0) / fields
        for field, name in names
    ]
    return np.asarray(np.divide(weights, sum(weights)))


def _seems_single(graph: Graph, lists: _Lists) -> tuple[bool, bool]:
    """Return, for each side, whether a record with a good pair seldom has a second that is nearly as good."""
    leads = np.zeros((2, graph.rows))
    is_top = lists.rank < 2
    leads[lists.rank[is_top], lists.row[is_top]] = lists.score[is_top] - np.median(lists.score)
    verdicts = []
    for best, second in graph.split(leads):
        is_good = best >= np.quantile(best, 0.75)
        verdicts.append(bool(np.mean(second[is_good] > _NEARLY * best[is_good]) < _SELDOM))
    return verdicts[0], verdicts[-1]


def _fit(graph: Graph, signals: Array, lists: _Lists, cuts: _Cuts, chances: Array, mean: Array) -> _Fit:
    """Tell the pairs above both their records' cuts from those just below, each as far as it seems to be matched."""
    a, b = graph.a, graph.b
    is_leading = np.bincount(lists.pair, lists.rank <= cuts.rank[lists.row], len(a)) == 2
    matches = chances * is_leading / ((cuts.rank[a] + cuts.rank[b]) / 2 + 1)
    matched = np.minimum(1, np.bincount(a, matches, graph.rows) + np.bincount(b, matches, graph.rows))
    is_next = lists.rank == cuts.rank[lists.row] + 1
    counts = matches + np.bincount(lists.pair[is_next], matched[lists.row[is_next]], len(a)) / 2
    used = np.flatnonzero(counts > 0.01)
    used = used[:: 1 + len(used) // _MOST_FITTED_PAIRS]
    matches, counts = matches[used], counts[used]
    inputs = np.column_stack([signals[:, used].T * SIGNAL_STEP, np.ones(len(used))])
    ridge = np.diag([*np.ones(len(signals)), _INTERCEPT_RIDGE])
    weights, _ = regress(inputs, matches / counts, counts / max(1, matches.sum() / _MOST_STAND_INS), mean, ridge)
    return _Fit(weights, (inputs.T * counts) @ inputs / max(counts.sum(), _MOST_STAND_INS / 10))


def _odds_of_any_match(graph: Graph, log_ratios: Array) -> float:
    """Return the log-odds that a record has a match at all, on the side where they are higher.

    It is found by expectation maximisation, from how much each record's best pair looks like a match.
    """
    shares = []
    for best in graph.split(best_of_each_row(graph, log_ratios)):
        against, share = np.exp(-best.clip(-30, 30)), 0.5
        for _ in range(30):
            share = ((share / (share + (1 - share) * against)).sum() + 2) / (len(best) + 4)
        shares.append(share)
    return float(np.log(max(shares) / (1 - max(shares))))


def _fit_partners(graph: Graph, signals: Array, plain: Array, mean: Array, single: tuple[bool, bool]) -> _Fit:
    """For records with a single partner, whose second pair is a non-match for sure."""
    lists = _lists(graph, plain)
    cuts = _cuts(graph, lists, single)
    clarity = np.minimum(cuts.drop[graph.a], cuts.drop[graph.b]) + plain
    clearest = np.sort(clarity[np.unique(lists.pair[lists.rank == 0])])[::-1]
    least = _CLEAR * clearest[min(len(clearest) // 8, 20)] + (1 - _CLEAR) * np.median(plain)
    chances = (clarity >= least) * chance(_PLAIN_SLOPE * (plain - _USUAL_BOUNDARY))
    for _ in range(_PARTNER_ROUNDS):
        weights, moments = _fit(graph, signals, lists, cuts, chances, mean)
        log_ratios = weighted(weights[:-1], signals) + weights[-1]
        weights[-1] += (shift := _odds_of_any_match(graph, log_ratios))
        free_a, free_b = rivalry(graph, log_ratios + shift, single)
        chances = chance(log_ratios + shift + single[0] * free_a + single[1] * free_b)
        lists = _lists(graph, log_ratios)
        cuts = _cuts(graph, lists, single)
    return _Fit(_SHARPENING * weights, moments)


def _fit_groups(graph: Graph, signals: Array, plain: Array, mean: Array) -> _Fit:
    """For records in groups. Where the plain scores tend to drop decides how many pairs match, and the fit which."""
    lists = _lists(graph, plain)
    cuts = _cuts(graph, lists, (False, False))
    is_last = lists.rank == cuts.rank[lists.row]
    drops = cuts.drop[lists.row[is_last]]
    valley = np.average(lists.score[is_last] - drops / 2, weights=drops**2) if drops.any() else 0.0
    # A large group has tighter groups within it, so its records' scores drop too early.
    partners = 2 * (plain >= valley).sum() / graph.rows
    valley += (_USUAL_BOUNDARY - valley) * _USUAL_SHARE * partners / (partners + _LARGE_GROUP)
    log_odds = _PLAIN_SLOPE * (plain - valley)
    others = int((log_odds < 0).sum())
    for _ in range(_GROUP_ROUNDS):
        lists = _lists(graph, chance(_CUT_SOFTNESS * log_odds))  # a drop counts most near the boundary
        weights, moments = _fit(graph, signals, lists, _cuts(graph, lists, (False, False)), chance(log_odds), mean)
        log_odds = weighted(weights[:-1], signals) + weights[-1]
        if 0 < others < len(plain):
            boundary = np.partition(log_odds, [others - 1, others])[others - 1 : others + 1].mean()
            weights[-1], log_odds = weights[-1] - boundary, log_odds - boundary
    return _Fit(weights, moments)


def first_belief(graph: Graph, signals: Array, names: list[Signal]) -> Belief:
    plain_weights = _plain_weights(names)
    plain, mean = weighted(plain_weights, signals), np.append(_PLAIN_SLOPE * plain_weights, _PLAIN_INTERCEPT)
    single, fit = graph.limited, _Fit(mean, np.zeros((len(mean), len(mean))))
    if len(plain):
        single = single if any(single) else _seems_single(graph, _lists(graph, plain))
        fit = (
            _fit_partners(graph, signals, plain, mean, single)
            if any(single)
            else _fit_groups(graph, signals, plain, mean)
        )
        trust = graph.rows / (graph.rows + _FEW_ROWS)
        fit = fit._replace(weights=trust * fit.weights + (1 - trust) * mean)
    precision = np.diag(
        np.array([*np.full(len(names), _SPREAD), _INTERCEPT_SPREAD, _RIVAL_SPREAD, _RIVAL_SPREAD]) ** -2
    )
    precision[:-2, :-2] += fit.moments  # answers near the boundary should not swing the scores of the clear pairs
    return Belief(np.append(fit.weights, single), precision, single)
