"""Where records come in groups, one answer speaks for all the pairs between the same two tight groups: a block."""

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.model import chance
from simsearch.labeling.matching.rivals import Graph
from simsearch.pairing.groups import link
from simsearch.pairing.pair_table import numbers_of

_TIGHT = 0.85  # the mean chance of a match within a group
_BLOCK_SPREAD = 4.0  # how far, in log-odds, the model may be wrong about a whole block
_STEPS = 20


def find_blocks(graph: Graph, chances: Array) -> Array:
    """Number each pair's block. A pair within one tight group is a block of its own."""
    a, b, rows = graph.a, graph.b, graph.rows
    likely = chances >= 2 * _TIGHT - 1
    firsts = link(a[likely], b[likely], pl.Series(chances[likely]), _TIGHT, rows, np.zeros(0, np.int64))
    low, high = np.minimum(firsts[a], firsts[b]), np.maximum(firsts[a], firsts[b])
    return numbers_of(pl.Series(np.where(low == high, -1 - np.arange(len(a)), low * rows + high)))


def block_shifts(blocks: Array, log_odds: Array, taught: Array, is_match: Array) -> Array:
    """Return what the answers in each pair's block add to its log-odds."""
    answered, places = np.unique(blocks[taught], return_inverse=True)
    shifts = np.zeros(len(answered))
    steepest = np.bincount(places) / 4 + _BLOCK_SPREAD**-2  # a bound on the curvature, so no step overshoots
    for _ in range(_STEPS):
        errors = np.bincount(places, is_match - chance(log_odds[taught] + shifts[places]))
        shifts += (errors - shifts / _BLOCK_SPREAD**2) / steepest
    by_block = np.zeros(len(blocks))
    by_block[answered] = shifts
    return np.asarray(by_block[blocks])


def block_worth(blocks: Array, worth: Array) -> Array:
    """Return what asking about each pair is worth, given that its answer partly settles the rest of its block."""
    sizes = np.bincount(blocks)
    best, firsts = np.zeros(len(sizes)), np.full(len(sizes), len(blocks))
    np.maximum.at(best, blocks, worth)
    np.minimum.at(firsts, blocks[worth == best[blocks]], np.flatnonzero(worth == best[blocks]))
    whole = np.bincount(blocks, worth)[blocks] / np.sqrt(sizes[blocks])
    return np.where(firsts[blocks] == np.arange(len(blocks)), whole, worth / 1000)  # one question for each block first
