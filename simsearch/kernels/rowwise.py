"""One fused pass over two matrices, giving a number per row; NaN where it is undefined.

Matrices come from `lanes.loadable`. One of a single row is paired with every row of the other. Sums are float64, so
only float64 input can leave their range, and such a row is summed again after scaling by a power of two.
"""

import math

from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.lanes import LANES, add_product, full, larger, largest, load, magnitude, total

# Two sums of squares in this range have lost nothing to underflow, and their product cannot overflow.
SMALLEST_SAFE, LARGEST_SAFE = 1e-140, 1e140
# Moves any sum of squares from outside the safe range to where it neither overflows nor underflows.
RESCUE = 2.0**560
DISTANCES = ("cosine", "euclidean", "manhattan")


@helper
def paired_row(matrix: Array, row: int) -> int:
    return row if len(matrix) > 1 else 0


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
def products(a: Array, i: int, b: Array, j: int, scale_a: float, scale_b: float) -> tuple[float, float, float]:
    """Return x·y, x·x and y·y for x = a[i] * scale_a and y = b[j] * scale_b. What a caller ignores is compiled away."""
    xy = xx = yy = full(0.0)
    for start in range(0, a.shape[1], LANES):
        x, y = load(a, i, start) * full(scale_a), load(b, j, start) * full(scale_b)
        xy, xx, yy = add_product(x, y, xy), add_product(x, x, xx), add_product(y, y, yy)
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
    if abs(value) < math.inf:
        return value * factor
    scale_a, scale_b = unit_scale(a, i), unit_scale(b, j)
    exponent = 2 - math.frexp(scale_a)[1] - math.frexp(scale_b)[1]
    return math.ldexp(products(a, i, b, j, scale_a, scale_b)[0] * factor, exponent)


@helper
def differences(a: Array, i: int, b: Array, j: int, scale: float) -> tuple[float, float]:
    """Return the sums of |d| and of d², for d = (a[i] - b[j]) * scale."""
    magnitudes = squares = full(0.0)
    for start in range(0, a.shape[1], LANES):
        d = (load(a, i, start) - load(b, j, start)) * full(scale)
        magnitudes, squares = magnitudes + magnitude(d), add_product(d, d, squares)
    return total(magnitudes), total(squares)


@helper
def unless_undefined(value: float, a: Array, i: int, b: Array, j: int) -> float:
    """Tell a sum that is too large for float64 from one that comes from an infinite element."""
    return value if abs(value) < math.inf else value + 0.0 * peak(a, i) + 0.0 * peak(b, j)


@helper
def euclidean_of(a: Array, i: int, b: Array, j: int) -> float:
    squares = differences(a, i, b, j, 1.0)[1]
    if SMALLEST_SAFE < squares < LARGEST_SAFE:
        return math.sqrt(squares)
    scale = RESCUE if squares < 1.0 else 1.0 / RESCUE
    return unless_undefined(math.sqrt(differences(a, i, b, j, scale)[1]) / scale, a, i, b, j)


@helper
def manhattan_of(a: Array, i: int, b: Array, j: int) -> float:
    return unless_undefined(differences(a, i, b, j, 1.0)[0], a, i, b, j)


@kernel
def cosine(out: Array, a: Array, b: Array) -> None:
    for row in range(len(out)):
        out[row] = cosine_of(a, paired_row(a, row), b, paired_row(b, row))


@kernel
def dot(out: Array, a: Array, b: Array, factor: float) -> None:
    for row in range(len(out)):
        out[row] = dot_of(a, paired_row(a, row), b, paired_row(b, row), factor)


@kernel
def euclidean(out: Array, a: Array, b: Array) -> None:
    for row in range(len(out)):
        out[row] = euclidean_of(a, paired_row(a, row), b, paired_row(b, row))


@kernel
def manhattan(out: Array, a: Array, b: Array) -> None:
    for row in range(len(out)):
        out[row] = manhattan_of(a, paired_row(a, row), b, paired_row(b, row))


@kernel
def cosine_embedding_loss(out: Array, a: Array, b: Array, similar: Array, margin: float) -> None:
    for row in range(len(out)):
        value = cosine_of(a, paired_row(a, row), b, paired_row(b, row))
        excess = 0.0 if value < margin else value - margin
        out[row] = 1.0 - value if similar[paired_row(similar, row), 0] else excess


@helper
def distance_of(kind: int, a: Array, i: int, b: Array, j: int) -> float:
    """Return the distance that `DISTANCES[kind]` names."""
    if kind == 0:
        return 1.0 - cosine_of(a, i, b, j)
    return euclidean_of(a, i, b, j) if kind == 1 else manhattan_of(a, i, b, j)


@helper
def hinge(value: float) -> float:
    return 0.0 if value < 0.0 else value  # keeps NaN


@kernel
def contrastive_loss(out: Array, a: Array, b: Array, similar: Array, kind: int, margin: float) -> None:
    for row in range(len(out)):
        distance = distance_of(kind, a, paired_row(a, row), b, paired_row(b, row))
        miss = distance if similar[paired_row(similar, row), 0] else hinge(margin - distance)
        out[row] = 0.5 * miss * miss


@kernel
def triplet_loss(out: Array, anchor: Array, positive: Array, negative: Array, kind: int, margin: float) -> None:
    for row in range(len(out)):
        near = distance_of(kind, anchor, paired_row(anchor, row), positive, paired_row(positive, row))
        far = distance_of(kind, anchor, paired_row(anchor, row), negative, paired_row(negative, row))
        out[row] = hinge(near - far + margin)


@kernel
def trilinear(out: Array, a: Array, b: Array, weights: Array) -> None:
    """The three rows of `weights` multiply x, y and x * y."""
    for row in range(len(out)):
        i, j = paired_row(a, row), paired_row(b, row)
        with_x = without_x = full(0.0)
        for start in range(0, a.shape[1], LANES):
            x, y = load(a, i, start), load(b, j, start)
            with_x = add_product(x, add_product(y, load(weights, 2, start), load(weights, 0, start)), with_x)
            without_x = add_product(y, load(weights, 1, start), without_x)
        out[row] = unless_undefined(total(with_x + without_x), a, i, b, j)
