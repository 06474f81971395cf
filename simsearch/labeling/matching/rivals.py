"""How a pair's rivals, the other pairs of its two records, count against it."""

from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array

_PASSES = 4
_MOST_EVIDENCE = 25.0  # beyond this, a sum of odds would lose its smaller terms


class Graph(NamedTuple):
    """Pairs of rows. With two tables, the right one's rows start at `first_right`; with one, that is 0."""

    a: Array
    b: Array
    rows: int
    first_right: int


def rivalry(graph: Graph, evidence: Array, single: tuple[bool, bool]) -> Array:
    """Return, for each side and pair, the log of the chance that the record has no other partner.

    `evidence` is each pair's log-odds on its own. Where records have a single partner, a rival counts for less the
    more it is wanted elsewhere: this is belief propagation for a matching.
    """
    a, b, rows, first_right = graph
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
    return logs if first_right else np.tile(logs.mean(axis=0), (2, 1))
