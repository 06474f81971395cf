"""Rows as a search stores them: float32, and of unit length under cosine."""

import math

from simsearch.kernels.jit import Array, kernel
from simsearch.kernels.lanes import LANES, full, load, store, total
from simsearch.kernels.rowwise import LARGEST_SAFE, SMALLEST_SAFE, peak, product_lanes, products, unit_scale

FLOAT32_MAX = 3.4028234663852886e38
# What rounding a unit vector to float32 can leave. Rows this close stay as they are, so storing twice changes nothing.
UNIT_TOLERANCE = 1.2e-7


@kernel
def store_rows(out: Array, defined: Array, source: Array, normalise: bool) -> int:
    """Clear `defined` for undefined rows, and zero them. Return the first row too large for float32, or -1."""
    for row in range(len(out)):
        scale = factor = 1.0
        squares = total(product_lanes(source, row, source, row, 1.0, 1.0, True)[1])
        if not normalise:
            top = 0.0 if squares < FLOAT32_MAX else peak(source, row)
            if defined[row] and top > FLOAT32_MAX:
                return row
            defined[row] &= top == top
        else:
            if not SMALLEST_SAFE < squares < LARGEST_SAFE:
                scale = unit_scale(source, row)
                squares = products(source, row, source, row, scale, scale)[1]
            defined[row] &= squares > 0.0
            if scale != 1.0 or abs(math.sqrt(squares) - 1.0) > UNIT_TOLERANCE:
                factor = 1.0 / math.sqrt(squares)
        for start in range(0, source.shape[1], LANES):
            stored = load(source, row, start) * full(scale) * full(factor) if defined[row] else full(0.0)
            store(out, row, start, stored + full(0.0))  # -0.0 becomes 0.0, so equal rows have equal bits
    return -1


@kernel
def hash_rows(hashes: Array, bits: Array, multipliers: Array) -> None:
    for row in range(len(bits)):
        total = multipliers[0] - multipliers[0]
        for column in range(bits.shape[1]):
            word = bits[row, column]
            total += multipliers[column] * (word ^ (word >> multipliers.dtype.type(15)))
        hashes[row] = total


@kernel
def find_first_copies(firsts: Array, table: Array, places: Array, bits: Array, groups: Array) -> None:
    """Look each row up in an open-addressed table of earlier rows, from its own place in it."""
    for row in range(len(bits)):
        place = places[row]
        while table[place] >= 0:
            earlier = table[place]
            if places[earlier] == places[row] and groups[earlier] == groups[row]:
                difference = 0
                for column in range(bits.shape[1]):
                    difference |= bits[earlier, column] ^ bits[row, column]
                if difference == 0:
                    break
            place = (place + 1) & (len(table) - 1)
        if table[place] < 0:
            table[place] = row
        firsts[row] = table[place]


@kernel
def move_rows(sums: Array, matrix: Array, rows: Array, sources: Array, targets: Array) -> None:
    """Add each row to its target's sum, and take it from its source's unless that is -1."""
    for place in range(len(rows)):
        source, target = sources[place], targets[place]
        for start in range(0, matrix.shape[1], LANES):
            values = load(matrix, rows[place], start)
            store(sums, target, start, load(sums, target, start) + values)
            if source >= 0:
                store(sums, source, start, load(sums, source, start) - values)
