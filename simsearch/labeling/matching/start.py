"""A first model, from no answers at all.

The clearest pairs stand in for matches. A matched record's next best pair stands in for a non-match, of just the kind
that an unmatched record's best pair is. A regression tells the two apart, which gives clearer pairs, and so on.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.comparison import WHOLE_RECORD, Signal
from simsearch.labeling.matching.model import Belief, chance, regress
from simsearch.labeling.matching.rivals import Graph, rivalry

_ROUNDS = 4
_MOST_STAND_INS = 300  # all the stand-ins together count as this many answers
_PLAIN_SLOPE, _PLAIN_INTERCEPT = 10.0, -1.0
_RIDGE, _INTERCEPT_RIDGE = 1.0, 0.25
_NEARLY, _SELDOM = 0.7, 0.35
_DECLARED_RIVALS, _SEEMING_RIVALS = 1.0, 0.8
_SPREAD, _INTERCEPT_SPREAD = 1.5, 2.0
_DECLARED_SPREAD, _SEEMING_SPREAD = 0.15, 0.3
_RECORD_WEIGHTS = {"grams": 1.0, "words": 0.3, "code grams": 0.15, "numbers": 0.1}
_FIELD_WEIGHTS = {"grams": 0.4, "words": 0.1, "near": 0.3, "cosine": 0.5}


class _Lists(NamedTuple):
    """Each record's pairs, best first. A pair is listed under both its records."""

    row: Array
    pair: Array
    rank: Array
    score: Array


def _lists(graph: Graph, scores: Array) -> _Lists:
    listed = pl.DataFrame({"row": np.concatenate([graph.a, graph.b]), "score": np.tile(scores, 2)}).with_row_index()
    index, row, score = (
        each.to_numpy() for each in listed.sort("row", "score", "index", descending=[False, True, False])
    )
    firsts = np.searchsorted(row, np.arange(graph.rows))
    return _Lists(row, index % len(scores), np.arange(len(row)) - firsts[row], score)


def _plain_weights(names: list[Signal]) -> Array:
    """Return the weights of a mean similarity, which knows nothing of the data."""
    fields = len({field for field, _ in names} - {WHOLE_RECORD})
    weights = np.array(
        [
            _RECORD_WEIGHTS.get(name, 0) if field == WHOLE_RECORD else _FIELD_WEIGHTS.get(name, 0) / fields
            for field, name in names
        ]
    )
    return np.asarray(weights / weights.sum())


class _StandIns(NamedTuple):
    matches: Array  # how much each pair counts as a match
    others: Array  # and as a non-match


def _cuts(graph: Graph, lists: _Lists, single: tuple[bool, bool]) -> tuple[Array, Array]:
    """Return the rank after which each record's scores drop most, and that drop. With a single partner it is 0."""
    drops = np.where(np.append(lists.row[1:] == lists.row[:-1], False), -np.diff(lists.score, append=0), 0)
    drops[np.where(lists.row < graph.first_right, *single) & (lists.rank > 0)] = 0
    widest, cuts = np.zeros(graph.rows), np.zeros(graph.rows, int)
    np.maximum.at(widest, lists.row, drops)
    places = np.flatnonzero(drops == widest[lists.row])[::-1]
    cuts[lists.row[places]] = lists.rank[places]
    return cuts, widest


def _stand_ins(graph: Graph, scores: Array, chances: Array | None, single: tuple[bool, bool]) -> _StandIns:
    a, b, rows, _ = graph
    lists = _lists(graph, scores)
    cuts, drops = _cuts(graph, lists, single)
    leading = np.bincount(lists.pair, lists.rank <= cuts[lists.row], len(a)) == 2
    if chances is None:
        clarity = np.minimum(drops[a], drops[b]) + scores
        clearest = np.sort(clarity[leading])[::-1]
        top = clearest[min(len(clearest) // 4, 20)] if len(clearest) else np.inf
        chances = (clarity >= (top + np.median(scores)) / 2) & (clarity >= 0)
    matches = chances * leading / ((cuts[a] + cuts[b]) / 2 + 1)
    matched = np.minimum(1, np.bincount(a, matches, rows) + np.bincount(b, matches, rows))
    is_next = lists.rank == cuts[lists.row] + 1
    return _StandIns(matches, np.bincount(lists.pair[is_next], matched[lists.row[is_next]], len(a)) / 2)


def _prior_log_odds(graph: Graph, scores: Array) -> float:
    """Return the log-odds that a record has a match at all, by expectation maximisation over each one's best score."""
    best = np.full(graph.rows, -30.0)
    np.maximum.at(best, graph.a, scores)
    np.maximum.at(best, graph.b, scores)
    found = []
    for side in np.split(best, [graph.first_right] if graph.first_right else []):
        ratios, share = np.exp(-side.clip(-30, 30)), 0.5
        for _ in range(30):
            share = ((share / (share + (1 - share) * ratios)).sum() + 2) / (len(side) + 4)
        found.append(np.log(share / (1 - share)))
    return float(np.mean(found))


def _seems_single(graph: Graph, scores: Array) -> tuple[bool, bool]:
    """Return, for each side, whether a record with one clear match seldom has a second pair that is nearly as good."""
    lists = _lists(graph, scores)
    ranked = np.full((3, graph.rows), np.median(scores))
    for rank in range(2):
        ranked[rank, lists.row[lists.rank == rank]] = lists.score[lists.rank == rank]
    verdicts = []
    for best, second, usual in np.split(ranked, [graph.first_right] if graph.first_right else [], axis=1):
        clear = best >= np.quantile(best, 0.75)
        share = np.mean((second - usual > _NEARLY * (best - usual))[clear])
        verdicts.append(bool(share < _SELDOM))
    return verdicts[0], verdicts[-1]


def first_belief(graph: Graph, signals: Array, names: list[Signal], declared: tuple[bool, bool]) -> Belief:
    plain = _plain_weights(names)
    mean, ridge = (
        np.append(_PLAIN_SLOPE * plain, _PLAIN_INTERCEPT),
        np.diag([*np.full(len(plain), _RIDGE), _INTERCEPT_RIDGE]),
    )
    weights, shift, chances = mean.copy(), 0.0, None
    scores = np.einsum("s,sp->p", plain.astype(np.float32), signals)
    single = declared
    if len(scores) and not any(declared):
        single = _seems_single(graph, scores)
    rival_weights = np.array(single) * (_DECLARED_RIVALS if any(declared) else _SEEMING_RIVALS)
    for _ in range(_ROUNDS if len(scores) else 0):
        matches, others = _stand_ins(graph, scores, chances, single)
        used = np.flatnonzero(matches + others > 0.01)
        counts = (matches + others)[used]
        inputs = np.column_stack([signals[:, used].T, np.ones(len(used))])
        scale = min(1, _MOST_STAND_INS / max(1, matches.sum()))
        weights, _ = regress(inputs, matches[used] / counts, counts * scale, mean, ridge)
        scores = np.einsum("s,sp->p", weights[:-1].astype(np.float32), signals) + weights[-1]
        shift = _prior_log_odds(graph, scores)
        chances = chance(scores + shift + rival_weights @ rivalry(graph, scores + shift, single))
    weights[-1] += shift
    spreads = np.array(
        [*np.full(len(plain), _SPREAD), _INTERCEPT_SPREAD, *np.where(declared, _DECLARED_SPREAD, _SEEMING_SPREAD)]
    )
    return Belief(np.append(weights, rival_weights), np.diag(spreads**-2), single)
