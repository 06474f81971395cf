"""How a pair's rivals, the other pairs of its two records, count against it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array

_PASSES = 4
_COPY_HANDICAP = 4.0
_TIE_COST = 2.5  # the most that equally good rivals take from a pair, on a side where the relation allows many
_MOST_EVIDENCE = 25.0  # beyond this, a sum of odds would lose its smaller terms


class Graph(NamedTuple):
    """Pairs of rows. With two tables, the right one's rows start at `first_right`; with one, that is 0."""

    a: Array
    b: Array
    rows: int
    first_right: int
    limited: tuple[bool, bool]  # whether the relation allows a record of each side only one partner

    def split(self, values: Array) -> list[Array]:
        """Cut an array whose last axis has an entry for each record into one for each table."""
        return np.split(values, [self.first_right] if self.first_right else [], axis=-1)


def best_of_each_row(graph: Graph, scores: Array) -> Array:
    best = np.full(graph.rows, -np.inf, scores.dtype)
    np.maximum.at(best, graph.a, scores)
    np.maximum.at(best, graph.b, scores)
    return best


def copy_handicaps(graph: Graph, evidence: Array) -> Array:
    """Return what to take from the evidence of pairs with a later copy of a record, so that the first copy wins.

    Otherwise identical rivals for a single partner would cancel each other out, and none of them would match.
    """
    handicaps, likely = np.zeros(len(evidence)), np.flatnonzero(evidence > 0)
    if any(graph.limited):
        pairs = pl.DataFrame({"a": graph.a[likely], "b": graph.b[likely], "evidence": evidence[likely].round(3)})
        turns = (
            pl.int_range(pl.len()).over(side, "evidence") * limited
            for side, limited in zip("ab", graph.limited, strict=True)
        )
        handicaps[likely] = _COPY_HANDICAP * pairs.select(next(turns) != next(turns)).to_series().to_numpy()
    return handicaps


def rivalry(graph: Graph, evidence: Array, single: tuple[bool, bool]) -> Array:
    """Return, for each side and pair, the log of the chance that the record has no other partner.

    `evidence` is each pair's log-odds on its own. Where records have a single partner, a rival counts for less the
    more it is wanted elsewhere: this is belief propagation for a matching.
    """
    a, b, rows, first_right, limited = graph
    odds = np.exp(np.clip(evidence, -_MOST_EVIDENCE, _MOST_EVIDENCE), dtype=np.float64)
    free_a = free_b = np.ones(len(a))
    for _ in range(_PASSES if all(single) else 1):
        claims_a = odds * free_b
        if first_right:
            free_a = 1 / (1 + (np.bincount(a, claims_a, rows)[a] - claims_a))
            claims_b = odds * free_a if single[0] else odds
            free_b = 1 / (1 + (np.bincount(b, claims_b, rows)[b] - claims_b))
        else:
            claims_b = odds * free_a
            totals = np.bincount(a, claims_a, rows) + np.bincount(b, claims_b, rows)
            free_a, free_b = 1 / (1 + (totals[a] - claims_a)), 1 / (1 + (totals[b] - claims_b))
    logs = np.log([free_a, free_b])
    if not all(limited):
        best = best_of_each_row(graph, evidence)
        for side in np.flatnonzero(np.logical_not(limited)):
            logs[side] = np.maximum(logs[side], evidence - best[(a, b)[side]] - _TIE_COST)
    return logs if first_right else np.tile(logs.mean(axis=0), (2, 1))
