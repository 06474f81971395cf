"""Rows as one bit a dimension, from which a score can be estimated (the idea is RaBitQ's).

A row x is split into its part along the corpus's mean direction m, its part along its list's centroid c (a unit vector
at right angles to m), and a rest r. The bits are the signs s of r after a random rotation. With f = |r|² / (r·s),

    q·x  ≈  (q·m) (x·m)  +  (q·c) (x·c - f c·s)  +  (q·s) f

and the row's terms are the three right-hand factors. Over the choice of rotation, the estimate is right on average,
and its error has a standard deviation of about `ERROR` f times the length of the query's own rest.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper, int64
from simsearch.kernels.lanes import LANES, add_product, full, if_less, load, magnitude, store, total
from simsearch.kernels.lookup import ALONG_CENTROID, ALONG_MEAN, MOST_LEVEL, PANEL_SLOTS, SIGN_SCALE
from simsearch.kernels.rowwise import products

ERROR = math.sqrt(1 - 2 / math.pi)
# Words with a 1 in each byte, and in each byte whose number has bit 0, 1 or 2. A product fills eight entries at once.
_EVERY_BYTE, _WITH_BIT = 0x0101010101010101, (0x0100010001000100, 0x0101000001010000, 0x0101010100000000)


class Basis(NamedTuple):
    mean: Array  # one row: a unit vector, or zeros
    flips: Array  # the rotation: a row of random signs for each round, half as wide as the rotated vectors


@helper
def _mix(out: Array, source: Array, flips: Array) -> None:
    """One round of the rotation, times the root of 2. Each number soon depends on all, whatever the width."""
    first, second = source[: len(flips)], source[len(flips) :]
    for place in range(len(flips)):
        x, y = first[place] * flips[place], second[place]
        out[2 * place], out[2 * place + 1] = x + y, x - y


@helper
def rotate(work: Array, matrix: Array, row: int, basis: Basis) -> tuple[float, float]:
    """Scale a row to unit length, take away its part along the mean, and rotate what is left into `work[0]`.

    Return the row's length, and the size of that part. `work` has two rows.
    """
    along, squares, _ = products(matrix, row, basis.mean, 0, 1.0, 1.0)
    length = max(math.sqrt(squares), 1e-100)
    scale = full(0.5 ** (len(basis.flips) // 2) / length)
    for start in range(0, work.shape[1], LANES):
        rest = full(0.0)
        if start < matrix.shape[1]:
            rest = load(matrix, row, start) - load(basis.mean, 0, start) * full(along)
        store(work, 0, start, rest * scale)
    for number in range(len(basis.flips)):  # an even number of rounds
        _mix(work[1 - number % 2], work[number % 2], basis.flips[number])
    return length, along / length


@allocating_kernel
def rotate_rows(rotated: Array, along_mean: Array, matrix: Array, basis: Basis) -> None:
    work = np.empty((2, rotated.shape[1]), np.float32)
    for row in range(len(matrix)):
        along_mean[row] = rotate(work, matrix, row, basis)[1]
        for place in range(rotated.shape[1]):
            rotated[row, place] = work[0, place]


@helper
def put_signs(panels: Array, slot: int, vector: Array, packed: Array, terms: tuple[float, float, float]) -> None:
    """Write one row's signs and terms. Bit j of byte b is the sign of number b + j `len(packed)`."""
    panel, lane, count = panels[slot // PANEL_SLOTS], slot % PANEL_SLOTS, len(packed)
    for byte in range(count):
        packed[byte] = 0
    for bit in range(8):
        numbers, flag = vector[bit * count :], np.int32(1 << bit)
        for byte in range(count):
            packed[byte] |= flag if numbers[byte] > 0 else np.int32(0)
    for byte in range(count):
        panel[byte * PANEL_SLOTS + lane] = packed[byte]
    floats = panel[count * PANEL_SLOTS :].view(np.float32)
    for term in (ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE):
        floats[term * PANEL_SLOTS + lane] = terms[term]


@helper
def take_away(work: Array, directions: Array, number: int) -> tuple[float, float]:
    """Leave in `work[0]` its rest beside a direction. Return its ALONG_CENTROID and SIGN_SCALE."""
    along = products(work, 0, directions, number, 1.0, 1.0)[0]
    squares = magnitudes = signed = full(0.0)
    for start in range(0, work.shape[1], LANES):
        direction = load(directions, number, start)
        rest = load(work, 0, start) - direction * full(along)
        store(work, 0, start, rest)
        squares, magnitudes = add_product(rest, rest, squares), magnitudes + magnitude(rest)
        signed += if_less(full(0.0), rest, direction, full(0.0) - direction)
    scale = total(squares) / max(total(magnitudes), 1e-100)
    return along - scale * total(signed), scale


@allocating_kernel
def code_signs(
    panels: Array, lengths: Array, matrix: Array, slots: Array, lists: Array, directions: Array, basis: Basis
) -> None:
    """Code each row into its slot, unless its list is -1, and note its length."""
    work, packed = np.empty((2, directions.shape[1]), np.float32), np.empty(directions.shape[1] // 8, np.int32)
    for row in range(len(matrix)):
        if lists[row] >= 0:
            length, along_mean = rotate(work, matrix, row, basis)
            along_centroid, scale = take_away(work, directions, lists[row])
            terms = length * along_mean, length * along_centroid, length * scale
            put_signs(panels, slots[row], work[0], packed, terms)
            lengths[row] = length


@allocating_kernel
def code_planes(panels: Array, signs: Array, scales: Array) -> None:
    """Code vectors that are a scale times signs, which needs no estimate."""
    packed = np.empty(signs.shape[1] // 8, np.int32)
    for slot in range(len(signs)):
        put_signs(panels, slot, signs[slot], packed, (0.0, 0.0, np.float64(scales[slot])))


@helper
def _quarters(numbers: Array, start: int, count: int) -> tuple[Array, Array, Array, Array]:
    return numbers[start:], numbers[start + count :], numbers[start + 2 * count :], numbers[start + 3 * count :]


@helper
def _rounded(number: Any) -> int:
    return int64(np.int32(np.rint(number)))


@helper
def fill_tables(tables: Array, work: Array) -> tuple[Any, Any]:
    """Tabulate what each nibble can stand for, for the query in `work[0]`. Return the entries' step and zero point.

    q·s is then the step times the sum of a row's entries, plus the zero point. An entry adds up the rounded magnitudes
    of the query's numbers whose signs agree with the nibble's. A table is two words of eight entries.
    """
    query, count, top, levels = work[0], tables.shape[0] // 4, np.int32(0), 0
    for half in range(2):
        a, b, c, d = _quarters(query, 4 * half * count, count)
        for byte in range(count):  # positive floats sort as their bits do, and only a loop over those is vectorised
            top = max(top, np.float32(abs(a[byte]) + abs(b[byte]) + abs(c[byte]) + abs(d[byte])).view(np.int32))
    most = min(MOST_LEVEL, 65_535 // (2 * count)) - 2  # a row's sum must fit 16 bits, and rounding may add 2
    unit = max(np.int32(top).view(np.float32), np.float32(1e-30)) / np.float32(most)
    scale = np.float32(1) / unit
    for half in range(2):
        (a, b, c, d), words = _quarters(query, 4 * half * count, count), tables[2 * half * count :]
        for byte in range(count):
            w, x = _rounded(a[byte] * scale), _rounded(b[byte] * scale)
            y, z = _rounded(c[byte] * scale), _rounded(d[byte] * scale)
            negative = -(min(w, 0) + min(x, 0) + min(y, 0) + min(z, 0))
            first = negative * _EVERY_BYTE + w * _WITH_BIT[0] + x * _WITH_BIT[1] + y * _WITH_BIT[2]
            words[2 * byte], words[2 * byte + 1] = first, first + z * _EVERY_BYTE
            levels += w + x + y + z + 2 * negative
    return np.float32(2) * unit, -unit * np.float32(levels)
