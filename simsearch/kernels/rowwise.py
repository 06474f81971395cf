"""One fused pass over a pair of rows, giving a number; NaN where it is undefined.

Matrices come from `lanes.loadable`. Sums are float64, so only float64 input can leave their range, and such a row is
summed again after scaling by a power of two.
"""

import math
from typing import Any

from simsearch.kernels.jit import Array, helper
from simsearch.kernels.lanes import LANES, add_product, full, larger, largest, load, magnitude, read_ahead, total

# Two sums of squares in this range have lost nothing to underflow, and their product cannot overflow.
SMALLEST_SAFE, LARGEST_SAFE = 1e-140, 1e140
# Moves any sum of squares from outside the safe range to where it neither overflows nor underflows.
RESCUE = 2.0**560


@helper
def peak(matrix: Array, row: int) -> float:
    """Return a row's largest magnitude, or NaN if it has a NaN or an infinity."""
    top = poison = full(0.0)
    for start in range(0, matrix.shape[1], LANES):
        x = load(matrix, row, start)
        top = larger(magnitude(x), top)
        poison += x - x
    result: float = largest(top) + total(poison)
    return result


@helper
def unit_scale(matrix: Array, row: int) -> float:
    """Return the power of two that brings a row's peak near 1, or NaN if the row is not finite."""
    top = peak(matrix, row)
    return math.ldexp(1.0, min(-math.frexp(top)[1], 1000)) if top == top else top


@helper
def product_lanes(a: Array, i: int, b: Array, j: int, scale_a: float, scale_b: float, ahead: bool) -> Any:
    xy = xx = yy = full(0.0)
    for start in range(0, a.shape[1], LANES):
        if ahead:
            read_ahead(a, i, start)
            read_ahead(b, j, start)
        x, y = load(a, i, start) * full(scale_a), load(b, j, start) * full(scale_b)
        xy, xx, yy = add_product(x, y, xy), add_product(x, x, xx), add_product(y, y, yy)
    return xy, xx, yy


@helper
def products(a: Array, i: int, b: Array, j: int, scale_a: float, scale_b: float) -> tuple[float, float, float]:
    """Return x·y, x·x and y·y for x = a[i] * scale_a and y = b[j] * scale_b. What a caller ignores is compiled away."""
    xy, xx, yy = product_lanes(a, i, b, j, scale_a, scale_b, False)
    return total(xy), total(xx), total(yy)


@helper
def cosine_of(a: Array, i: int, b: Array, j: int) -> float:
    xy, xx, yy = products(a, i, b, j, 1.0, 1.0)
    if not (SMALLEST_SAFE < xx < LARGEST_SAFE and SMALLEST_SAFE < yy < LARGEST_SAFE):
        xy, xx, yy = products(a, i, b, j, unit_scale(a, i), unit_scale(b, j))
    value = xy / math.sqrt(xx * yy)  # sqrt(s * s) is exactly s, so identical rows give exactly 1
    return 1.0 if value > 1.0 else -1.0 if value < -1.0 else value


@helper
def dot_of(a: Array, i: int, b: Array, j: int, factor: float) -> float:
    value = products(a, i, b, j, 1.0, 1.0)[0]
    if abs(value) < math.inf and (abs(value) > SMALLEST_SAFE or abs(factor) <= 1.0):
        return value * factor
    scale_a, scale_b = unit_scale(a, i), unit_scale(b, j)
    exponent = 2 - math.frexp(scale_a)[1] - math.frexp(scale_b)[1]
    return math.ldexp(products(a, i, b, j, scale_a, scale_b)[0] * factor, exponent)


@helper
def difference_lanes(a: Array, i: int, b: Array, j: int, scale: float) -> Any:
    """Return the lanes' sums of |d| and of d², for d = (a[i] - b[j]) * scale."""
    magnitudes = squares = full(0.0)
    for start in range(0, a.shape[1], LANES):
        read_ahead(a, i, start)
        read_ahead(b, j, start)
        d = (load(a, i, start) - load(b, j, start)) * full(scale)
        magnitudes, squares = magnitudes + magnitude(d), add_product(d, d, squares)
    return magnitudes, squares


@helper
def zero_if_finite(a: Array, i: int, b: Array, j: int) -> float:
    """Added to a sum, tells one that is too large for float64 from one that comes from an infinite element."""
    return 0.0 * peak(a, i) + 0.0 * peak(b, j)


@helper
def euclidean_of(a: Array, i: int, b: Array, j: int) -> float:
    squares = total(difference_lanes(a, i, b, j, 1.0)[1])
    if SMALLEST_SAFE < squares < LARGEST_SAFE:
        return math.sqrt(squares)
    scale = RESCUE if squares < 1.0 else 1.0 / RESCUE
    distance = math.sqrt(total(difference_lanes(a, i, b, j, scale)[1])) / scale
    return distance if distance < math.inf else distance + zero_if_finite(a, i, b, j)


@helper
def scaled_norm(matrix: Array, row: int) -> tuple[float, float]:
    """Return a power of two, and the norm of the row times that. Both are NaN if the row is not finite."""
    scale = unit_scale(matrix, row)
    return scale, math.sqrt(products(matrix, row, matrix, row, scale, scale)[1])
