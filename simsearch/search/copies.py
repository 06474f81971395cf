"""Finding identical rows. They all pass any screen, so a self-scan collapses them first."""

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.storing import find_first_copies, hash_rows


def first_copies(matrix: Array, groups: Array | None = None) -> Array:
    """Return, for each row of a `Rows.matrix`, the first row with the same vector and group."""
    count, bits = len(matrix), frozen(matrix.view(np.uint32))
    groups = np.zeros(count, np.int64) if groups is None else np.array(groups, np.int64)
    multipliers = np.random.default_rng(0).integers(0, 1 << 64, bits.shape[1] + 1, np.uint64) | np.uint64(1)
    hashes = np.empty(count, np.uint64)
    parallel.run(
        lambda span: hash_rows(hashes[slice(*span)], bits[slice(*span)], multipliers), parallel.spans(count, 16_384)
    )
    hashes += groups.view(np.uint64) * multipliers[-1]

    table_bits = max(1, 2 * count).bit_length()
    places = (hashes >> np.uint64(64 - table_bits)).view(np.int64)
    firsts = np.empty(count, np.int64)
    find_first_copies(firsts, np.full(1 << table_bits, -1, np.int64), places, bits, groups)
    return firsts


def first_few(kinds: Array, count: int, allowed: Array | None) -> Array:
    """Return which rows are among the first `count` allowed ones of their kind."""
    rows = np.arange(len(kinds)) if allowed is None else np.flatnonzero(allowed)
    rows = rows[np.argsort(kinds[rows], kind="stable")]
    chosen = np.zeros(len(kinds), bool)
    chosen[rows[:count]] = True
    chosen[rows[count:]] = kinds[rows[count:]] != kinds[rows[:-count]]
    return chosen
