"""The kernels of the measures: a score for each row, sixteen rows at a time, with NaN where it is undefined.

`out` and labels are matrices of one row, with a column for each score. Vectors come from `operands.as_operand`. A row
whose sums leave the safe range is done again by its careful form in `rowwise`.
"""

import math
from typing import Any

from simsearch.kernels import rowwise
from simsearch.kernels.bytewise import are_bytes, byte_product_lanes
from simsearch.kernels.jit import Array, helper, kernel
from simsearch.kernels.lanes import (
    CACHE_LINE,
    LANES,
    add_product,
    finish_stores,
    full,
    has_nan,
    if_less,
    lane,
    load,
    magnitude,
    read_ahead,
    root,
    store,
    store_past_cache,
    with_lane,
)
from simsearch.kernels.operands import NARROW, Operand, load_down, row_of
from simsearch.kernels.row_totals import new_sheet, put, totals

DISTANCES = ("cosine", "euclidean", "manhattan")
_OUTGROWS_CACHE_BYTES = 4 << 20
_SHRINK = 2.0**-64  # no sum of numbers scaled by this overflows


@helper
def _count(out: Array, first: int) -> int:
    count: int = min(LANES, out.shape[1] - first)
    return count


@helper
def _if_safe(squares: Any) -> Any:
    nan = full(math.nan)
    return if_less(
        full(rowwise.SMALLEST_SAFE), squares, if_less(squares, full(rowwise.LARGEST_SAFE), squares, nan), nan
    )


@helper
def _hinge(x: Any) -> Any:
    return if_less(x, full(0.0), full(0.0), x)


@helper
def _by_label(similar: Array, first: int, if_similar: Any, if_dissimilar: Any) -> Any:
    labels = load(similar, 0, first) if similar.shape[1] > 1 else full(similar[0, 0])
    return if_less(full(0.0), labels, if_similar, if_dissimilar)


@helper
def _redone(scores: Any, careful: Any, a: Operand, b: Operand, first: int, count: int, options: Any = ()) -> Any:
    """Replace each NaN by what `careful` gives for that pair of rows."""
    for n in range(count if has_nan(scores) else 0):
        if math.isnan(lane(scores, n)):
            scores = with_lane(scores, careful(row_of(a, first + n), 0, row_of(b, first + n), 0, *options), n)
    return scores


@helper
def _products(a: Operand, b: Operand, first: int, count: int) -> Any:
    """Return x·y, x·x and y·y, with a lane for each row."""
    width = row_of(a, first).shape[1]
    if width < NARROW:
        xy = xx = yy = full(0.0)
        for column in range(width):
            x, y = load_down(a, first, column), load_down(b, first, column)
            xy, xx, yy = add_product(x, y, xy), add_product(x, x, xx), add_product(y, y, yy)
        return xy, xx, yy
    xys, xxs, yys = new_sheet(count), new_sheet(count), new_sheet(count)
    for n in range(count):
        row_a, row_b = row_of(a, first + n), row_of(b, first + n)
        if are_bytes(row_a, row_b):
            xy, xx, yy = byte_product_lanes(row_a, row_b)
        else:
            xy, xx, yy = rowwise.product_lanes(row_a, 0, row_b, 0, 1.0, 1.0, True)
        put(xys, n, xy)
        put(xxs, n, xx)
        put(yys, n, yy)
    return totals(xys), totals(xxs), totals(yys)


@helper
def _differences(a: Operand, b: Operand, first: int, count: int, squares_only: bool) -> Any:
    """Return the sums of |x - y| and of (x - y)², with a lane for each row."""
    magnitudes = squares = full(0.0)
    width = row_of(a, first).shape[1]
    if width < NARROW:
        for column in range(width):
            d = load_down(a, first, column) - load_down(b, first, column)
            magnitudes, squares = magnitudes + magnitude(d), add_product(d, d, squares)
        return magnitudes, squares
    all_magnitudes, all_squares = new_sheet(count), new_sheet(count)
    for n in range(count):
        row_a, row_b = row_of(a, first + n), row_of(b, first + n)
        if squares_only and are_bytes(row_a, row_b):
            xy, xx, yy = byte_product_lanes(row_a, row_b)
            squares = xx + yy - xy - xy  # whole numbers, so nothing is lost
        else:
            magnitudes, squares = rowwise.difference_lanes(row_a, 0, row_b, 0, 1.0)
        put(all_magnitudes, n, magnitudes)
        put(all_squares, n, squares)
    return totals(all_magnitudes), totals(all_squares)


@helper
def _unless_undefined(sums: Any, a: Operand, b: Operand, first: int, count: int) -> Any:
    return sums + _redone(sums - sums, rowwise.zero_if_finite, a, b, first, count)


@helper
def _cosines(a: Operand, b: Operand, first: int, count: int) -> Any:
    xy, xx, yy = _products(a, b, first, count)
    scores, one, minus_one = xy / root(_if_safe(xx) * _if_safe(yy)), full(1.0), full(-1.0)
    scores = if_less(one, scores, one, if_less(scores, minus_one, minus_one, scores))
    return _redone(scores, rowwise.cosine_of, a, b, first, count)


@helper
def _euclideans(a: Operand, b: Operand, first: int, count: int) -> Any:
    return _redone(root(_if_safe(_differences(a, b, first, count, True)[1])), rowwise.euclidean_of, a, b, first, count)


@helper
def _manhattans(a: Operand, b: Operand, first: int, count: int) -> Any:
    return _unless_undefined(_differences(a, b, first, count, False)[0], a, b, first, count)


@helper
def _distances(kind: int, a: Operand, b: Operand, first: int, count: int) -> Any:
    """Return the distance that `DISTANCES[kind]` names."""
    if kind == 0:
        return full(1.0) - _cosines(a, b, first, count)
    return _euclideans(a, b, first, count) if kind == 1 else _manhattans(a, b, first, count)


@kernel
def cosine(out: Array, a: Operand, b: Operand) -> None:
    for first in range(0, out.shape[1], LANES):
        store(out, 0, first, _cosines(a, b, first, _count(out, first)))


@kernel
def dot(out: Array, a: Operand, b: Operand, factor: float) -> None:
    smallest = full(rowwise.SMALLEST_SAFE if abs(factor) > 1.0 else 0.0)  # a factor could bring back what underflowed
    for first in range(0, out.shape[1], LANES):
        count = _count(out, first)
        sums = _products(a, b, first, count)[0]
        sums += sums - sums  # an infinity becomes NaN
        scores = if_less(magnitude(sums), smallest, full(math.nan), sums * full(factor))
        store(out, 0, first, _redone(scores, rowwise.dot_of, a, b, first, count, (factor,)))


@kernel
def euclidean(out: Array, a: Operand, b: Operand) -> None:
    for first in range(0, out.shape[1], LANES):
        store(out, 0, first, _euclideans(a, b, first, _count(out, first)))


@kernel
def manhattan(out: Array, a: Operand, b: Operand) -> None:
    for first in range(0, out.shape[1], LANES):
        store(out, 0, first, _manhattans(a, b, first, _count(out, first)))


@kernel
def cosine_embedding_loss(out: Array, a: Operand, b: Operand, similar: Array, margin: float) -> None:
    for first in range(0, out.shape[1], LANES):
        cosines = _cosines(a, b, first, _count(out, first))
        store(out, 0, first, _by_label(similar, first, full(1.0) - cosines, _hinge(cosines - full(margin))))


@kernel
def contrastive_loss(out: Array, a: Operand, b: Operand, similar: Array, kind: int, margin: float) -> None:
    for first in range(0, out.shape[1], LANES):
        distances = _distances(kind, a, b, first, _count(out, first))
        misses = _by_label(similar, first, distances, _hinge(full(margin) - distances))
        store(out, 0, first, full(0.5) * misses * misses)


@kernel
def triplet_loss(out: Array, anchor: Operand, positive: Operand, negative: Operand, kind: int, margin: float) -> None:
    for first in range(0, out.shape[1], LANES):
        count = _count(out, first)
        gaps = _distances(kind, anchor, positive, first, count) - _distances(kind, anchor, negative, first, count)
        store(out, 0, first, _hinge(gaps + full(margin)))


@kernel
def trilinear(out: Array, a: Operand, b: Operand, weights: Array) -> None:
    """The three rows of `weights` multiply x, y and x * y."""
    for first in range(0, out.shape[1], LANES):
        count = _count(out, first)
        sheet = new_sheet(count)
        for n in range(count):
            row_a, row_b = row_of(a, first + n), row_of(b, first + n)
            with_x = without_x = full(0.0)
            for start in range(0, row_a.shape[1], LANES):
                read_ahead(row_a, 0, start)
                read_ahead(row_b, 0, start)
                x, y = load(row_a, 0, start), load(row_b, 0, start)
                with_x = add_product(x, add_product(y, load(weights, 2, start), load(weights, 0, start)), with_x)
                without_x = add_product(y, load(weights, 1, start), without_x)
            put(sheet, n, with_x + without_x)
        store(out, 0, first, _unless_undefined(totals(sheet), a, b, first, count))


@helper
def _careful_norm(a: Array, i: int, _b: Array, _j: int) -> float:
    scale, scaled_norm = rowwise.scaled_norm(a, i)
    return scaled_norm / scale


@kernel
def norm(out: Array, a: Operand) -> None:
    for first in range(0, out.shape[1], LANES):
        count = _count(out, first)
        norms = root(_if_safe(_products(a, a, first, count)[1]))
        store(out, 0, first, _redone(norms, _careful_norm, a, a, first, count))


@kernel
def normalize(out: Array, a: Operand) -> None:
    """Here `out` has the shape of `a`."""
    whole_lines = out.shape[1] % LANES == 0 and out.ctypes.data % CACHE_LINE == 0
    past_cache = whole_lines and out.nbytes >= _OUTGROWS_CACHE_BYTES
    for first in range(0, len(out), LANES):
        count = min(LANES, len(out) - first)
        factors = full(1.0) / root(_if_safe(_products(a, a, first, count)[1]))
        for n in range(count):
            row, scale, factor = row_of(a, first + n), 1.0, lane(factors, n)
            if math.isnan(factor):
                scale, scaled_norm = rowwise.scaled_norm(row, 0)
                factor = 1.0 / scaled_norm  # a zero vector becomes 0 * inf, which is NaN
            if past_cache:
                later = row_of(a, min(first + n + LANES, len(out) - 1))
                for start in range(0, out.shape[1], LANES):
                    read_ahead(later, 0, start)  # so that reading goes on while this row is written
                    store_past_cache(out, first + n, start, load(row, 0, start) * full(scale) * full(factor))
            else:
                for start in range(0, out.shape[1], LANES):
                    store(out, first + n, start, load(row, 0, start) * full(scale) * full(factor))
    finish_stores()


@helper
def _add_rows(sums: Array, values: Array, starts: Array, valid: Array, careful: bool) -> int:
    """Sum the valid rows, and count them. If careful, shrink them, and leave out those that are not finite."""
    count, width, scale = 0, sums.shape[1], full(_SHRINK if careful else 1.0)
    for start in range(0, width, LANES):
        store(sums, 0, start, full(0.0))
    for number in range(len(valid)):
        if valid[number]:
            row = row_of((values, starts, width), number)
            if not (careful and math.isnan(rowwise.peak(row, 0))):
                count += 1
                for start in range(0, width, LANES):
                    read_ahead(row, 0, start)
                    store(sums, 0, start, add_product(load(row, 0, start), scale, load(sums, 0, start)))
    return count


@kernel
def means(out: Array, counts: Array, groups: Array, values: Array, starts: Array, valid: Array) -> None:
    """Write the mean of each group of neighbouring rows, and count the defined rows that went into it.

    `out`, which is float64, and `values` are matrices of one long row, and `starts` says where each row is in `values`.
    A group is its first row, the row after its last, its width, and its place in `out`.
    """
    for group in range(len(groups)):
        first, stop, width = groups[group, 0], groups[group, 1], groups[group, 2]
        mean = row_of((out, groups[:, 3], width), group)
        for careful in (False, True):
            counts[group] = _add_rows(mean, values, starts[first:stop], valid[first:stop], careful)
            if not math.isnan(rowwise.peak(mean, 0)):
                break
        for start in range(0, width, LANES):
            store(mean, 0, start, load(mean, 0, start) / full(counts[group] * (_SHRINK if careful else 1.0)))
