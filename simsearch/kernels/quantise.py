"""Rows as int8 codes, each with the terms that bound what was rounded away.

With a centre μ, u = q - μ and v = x - μ, a score is q·x = q·μ + (u·v + μ·v). The first part is the query's *base*, and
is kept in float64. The tile bounds the second. Each of u and v is rounded to its own scale times whole numbers, leaving
an error of length e. The product of the rounded vectors is then within

    e_u |v| + (|u| + e_u) e_v

of u·v. Every margin shrinks with u and v, so rows close to the centre are told apart as finely as their scores are.

A coded row is 32-bit words: the terms named below, as float32, then its codes, four to a word. In very few dimensions,
neighbours lie closer together than a byte can tell. Such rows get fine codes, a float32 each.

*Leading* codes are those of v's first coordinates along the corpus's principal axes. They can be read to several
depths, and end with two more terms for each: the sum of the codes so far, and a *reach* r, such that

    u·v ≤ (the product of the rounded coordinates so far) + r_u r_v
"""

import math

import numpy as np

from simsearch.kernels.jit import Array, kernel
from simsearch.kernels.lanes import (
    LANES,
    add_product,
    full,
    larger,
    largest,
    load,
    magnitude,
    nearest_whole,
    read_ahead,
    store,
    total,
)

SCALE, BIAS, ERROR, NORM, CODE_SUM = range(5)
TERMS = 5
DEPTH_SUM, REACH = range(2)  # the terms of each depth of leading codes
DEPTH_TERMS = 2
LOW_BASE, HIGH_BASE, LARGEST = range(3)  # bounds on a query's base, and on the magnitude of its scores
BYTE_LEVELS, FINE_LEVELS = 127.0, 2.0**20
MOST_FINE_WIDTH = 4

SLACK = 2e-6  # a share of each term that covers the float32 arithmetic of the bound itself
_FLOAT64_SLACK = 1e-11  # likewise for the sums here, and those of the exact score
_LENGTH_SLACK = 3e-7  # how far a stored unit row's length may be from 1
TINY = 1e-18  # added to errors and norms, so that their product covers underflow
HUGE = 1e15  # a longer row could overflow float32, so its error is infinite and it passes every screen
_USUAL_ERROR = 0.01  # as a share of the length. Any value gives a valid reach, and the usual one the least.


@kernel
def code_rows(
    coded: Array, bases: Array, matrix: Array, centre: Array, levels: float, offset: float, unit: bool, on_unit: bool
) -> None:
    """Code each row in -levels..levels, to which bytes add `offset`. `bases` is of use to queries alone.

    With `unit`, a row counts as exactly of unit length, as it does in a cosine. `on_unit` says that of the corpus.
    """
    codes, width = coded.view(np.uint8), matrix.shape[1]
    lanes = full(0.0)
    for start in range(0, width, LANES):
        lanes = add_product(load(centre, 0, start), load(centre, 0, start), lanes)
    centre_squares = total(lanes)
    centre_norm = math.sqrt(centre_squares)

    for row in range(len(matrix)):
        top = lanes = full(0.0)
        for start in range(0, width, LANES):
            read_ahead(matrix, row, start)
            x = load(matrix, row, start)
            top, lanes = larger(magnitude(x - load(centre, 0, start)), top), add_product(x, x, lanes)
        length = math.sqrt(total(lanes))
        factor = 1.0 / length if unit and length else 1.0
        scale = np.float64(np.float32(max((largest(top) + abs(factor - 1) * length) / levels, 1e-30)))

        squares = along_centre = lost = code_sum = full(0.0)
        for start in range(0, width, LANES):
            mu = load(centre, 0, start)
            v = load(matrix, row, start) * full(factor) - mu
            squares, along_centre = add_product(v, v, squares), add_product(v, mu, along_centre)
            rounded = nearest_whole(v * full(1.0 / scale))
            if levels == FINE_LEVELS:
                store(coded, row, TERMS + start, rounded)
            else:
                store(codes, row, 4 * TERMS + start, rounded + full(offset))
            residue = add_product(rounded, full(-scale), v)
            lost, code_sum = add_product(residue, residue, lost), code_sum + rounded

        norm, bias = math.sqrt(total(squares)), total(along_centre)
        error = math.sqrt(total(lost)) + SLACK * norm + _FLOAT64_SLACK * centre_norm + TINY
        bounded = norm < HUGE
        coded[row, SCALE] = scale if bounded else 0.0
        coded[row, BIAS] = bias + SLACK * abs(bias) if bounded else 0.0
        coded[row, ERROR] = error if bounded else math.inf
        coded[row, NORM] = norm + TINY if bounded else 1.0
        coded[row, CODE_SUM] = total(code_sum) if bounded else 0.0

        slack = _FLOAT64_SLACK * centre_squares + (_LENGTH_SLACK * length if on_unit and not unit else 0.0)
        bases[row, LOW_BASE], bases[row, HIGH_BASE] = bias + centre_squares - slack, bias + centre_squares + slack
        bases[row, LARGEST] = 1.0 if unit else math.inf if length else 0.0


@kernel
def add_depth_terms(
    leading: Array, coordinates: Array, terms: Array, depths: Array, drift: float, centre_norm: float
) -> None:
    """Finish the codes of rows' `coordinates`, given the `terms` of their whole codes. `depths` are in words.

    The coordinates were computed in float32, along axes that are not quite orthonormal. They lie within `drift` |v| of
    those along axes that are, which leave a tail of length t. Past the rounded product, u·v then has at most
    t_u t_v + e_u l_v + l_u e_v, where l bounds the coordinates' length. Cauchy-Schwarz makes that one product.
    """
    codes = leading.view(np.int8)
    for row in range(len(leading)):
        bounded = terms[row, ERROR] < math.inf
        norm = terms[row, NORM] * (1 + SLACK)
        moved = drift * norm + SLACK * (norm + centre_norm)
        error = leading[row, ERROR] + moved
        leading[row, BIAS] = terms[row, BIAS]
        leading[row, SCALE] = leading[row, SCALE] if bounded else 0.0

        squares = code_sum = full(0.0)
        for level in range(len(depths)):
            for start in range(4 * depths[level - 1] if level else 0, 4 * depths[level], LANES):
                x = load(coordinates, row, start)
                squares, code_sum = add_product(x, x, squares), code_sum + load(codes, row, 4 * TERMS + start)
            length = math.sqrt(total(squares))
            least, most = max(length - moved, 0.0), length + error
            reach = math.sqrt(norm * norm - least * least + error * error / _USUAL_ERROR + most * most * _USUAL_ERROR)
            place = TERMS + depths[-1] + DEPTH_TERMS * level
            leading[row, place + DEPTH_SUM] = total(code_sum)
            leading[row, place + REACH] = reach if bounded else math.inf
