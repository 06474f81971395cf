"""Rows as int8 codes, each with the terms that bound what was rounded away.

With a centre μ, u = q - μ and v = x - μ, a score is q·x = u·v + μ·v + q·μ. Each of u and v is rounded to its own
scale times whole numbers, leaving an error of length e. The product of the rounded vectors is then within

    e_u |v| + (|u| + e_u) e_v

of u·v. A coded row is 32-bit words: the terms named below, as float32, then its codes, four to a word.

In very few dimensions, neighbours lie closer together than a byte can tell. Such rows get fine codes, a float32 each.
"""

import math

import numpy as np

from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.lanes import (
    LANES,
    add_product,
    full,
    larger,
    largest,
    load,
    magnitude,
    nearest_whole,
    store,
    total,
)
from simsearch.kernels.rowwise import products

SCALE, BIAS, ERROR, NORM, CODE_SUM = range(5)
TERMS = 5
BYTE_LEVELS, FINE_LEVELS = 127.0, 2.0**20
MOST_FINE_WIDTH = 4

# Each error is widened by this share of the vectors' lengths. It covers the float32 arithmetic of the bound itself,
# stored norms that are not exactly 1, and the rounding of the reported score: at most 1e-6 together.
SLACK = 2e-6
TINY = 1e-18  # added to errors and norms, so that their product covers underflow
HUGE = 1e15  # a longer row could overflow float32, so its error is infinite and it passes every screen


@helper
def _code_row(
    terms: Array, place: int, matrix: Array, row: int, centre: Array, levels: float, offset: float, shift: float
) -> None:
    """Code `matrix[row]` into `terms[place]`, in -levels..levels; bytes add `offset`. Its BIAS is μ·v + `shift`."""
    codes, width = terms.view(np.uint8), matrix.shape[1]
    top = squares = along_centre = centre_squares = full(0.0)
    for start in range(0, width, LANES):
        mu = load(centre, 0, start)
        v = load(matrix, row, start) - mu
        top, squares = larger(magnitude(v), top), add_product(v, v, squares)
        along_centre, centre_squares = add_product(v, mu, along_centre), add_product(mu, mu, centre_squares)
    scale = np.float64(np.float32(max(largest(top) / levels, 1e-30)))

    lost = code_sum = full(0.0)
    for start in range(0, width, LANES):
        v = load(matrix, row, start) - load(centre, 0, start)
        rounded = nearest_whole(v * full(1.0 / scale))
        if levels == FINE_LEVELS:
            store(terms, place, TERMS + start, rounded)
        else:
            store(codes, place, 4 * TERMS + start, rounded + full(offset))
        residue = v - rounded * full(scale)
        lost, code_sum = add_product(residue, residue, lost), code_sum + rounded

    norm = math.sqrt(total(squares))
    error = math.sqrt(total(lost)) + SLACK * (norm + math.sqrt(total(centre_squares))) + TINY
    bounded = norm < HUGE
    terms[place, SCALE] = scale if bounded else 0.0
    terms[place, BIAS] = total(along_centre) + shift if bounded else 0.0
    terms[place, ERROR] = error if bounded else math.inf
    terms[place, NORM] = norm + TINY if bounded else 1.0
    terms[place, CODE_SUM] = total(code_sum)


@kernel
def code_rows(coded: Array, matrix: Array, rows: Array, centre: Array, levels: float) -> None:
    for place in range(len(rows)):
        _code_row(coded, place, matrix, rows[place], centre, levels, 0.0, 0.0)


@kernel
def code_queries(coded: Array, matrix: Array, centre: Array, levels: float) -> float:
    """Code queries, whose bytes are unsigned, with an upper bound on q·μ as their BIAS. Return that bound's slack."""
    centre_squares = products(centre, 0, centre, 0, 1.0, 1.0)[0]
    for row in range(len(coded)):
        _code_row(coded, row, matrix, row, centre, levels, levels + 1, centre_squares + SLACK * centre_squares)
    return SLACK * centre_squares
