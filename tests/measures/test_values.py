"""Exact values, hard inputs and errors, on arrays."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import simsearch as ss
from tests.measures import reference
from tests.measures.reference import INTERFACES, assert_close, expected, fixed

COSINE, DOT = ss.Cosine(), ss.Dot()
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("measure", "a", "b", "dtype", "wanted"),
    [
        (COSINE, [2, 3], [2, 3], np.float32, 1),
        (DOT, [300, 400], [300, 400], np.float16, 250000),
        (DOT, [127, 127], [127, 127], np.int8, 32258),
        (DOT, [-128] * 100, [-128] * 100, np.int8, 1638400),
        (ss.Euclidean(), [127] * 100, [-128] * 100, np.int8, 2550),
        (ss.Manhattan(), [127] * 100, [-128] * 100, np.int8, 25500),
        (ss.Euclidean(), [0] * 9, [255] * 9, np.uint8, 765),
        (COSINE, [1e20, 1e20], [1, 1], np.float32, 1),
        (COSINE, [1e-45, 0], [-3e38, 0], np.float32, -1),
        (COSINE, [1.7e308, 1.7e308], [5e-324, 5e-324], np.float64, 1),
        (DOT, [2.0**520, 2.0**520], [2.0**504, -(2.0**503)], np.float64, 2.0**1023),
        (ss.Dot(2.0**-600), [2.0**600], [2.0**600], np.float64, 2.0**600),
        (ss.Dot(2.0**600), [2.0**-600], [2.0**-600], np.float64, 2.0**-600),
        (ss.Euclidean(), [3 * 2.0**900, 0], [0, 4 * 2.0**900], np.float64, 5 * 2.0**900),
        (ss.Euclidean(), [3 * 2.0**-1070, 0], [0, 4 * 2.0**-1070], np.float64, 5 * 2.0**-1070),
        (ss.Euclidean(), [1e6, 1], [1e6, 1], np.float32, 0),
        (ss.Manhattan(), [1.7e308, 1.7e308], [0, 0], np.float64, math.inf),
    ],
)
def test_hard_values(interface, measure, a, b, dtype, wanted):
    assert INTERFACES[interface](measure, fixed(np.array([a], dtype)), fixed(np.array([b], dtype))).tolist() == [wanted]


@pytest.mark.parametrize(
    ("dtype_a", "dtype_b"), [("u1", "i1"), ("i2", "u2"), ("i4", "u4"), ("i8", "u8"), ("f2", "i1"), (">f4", ">i2")]
)
def test_any_mix_of_dtypes_at_their_limits(dtype_a, dtype_b):
    def extremes(dtype):
        limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
        return np.array([[limits.min, limits.max, limits.max, 1] * 20, [limits.max] * 80], dtype)

    a, b = extremes(dtype_a), extremes(dtype_b)
    found = COSINE(a, b)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected(COSINE, a, b), atol=1e-7)


@pytest.mark.parametrize("width", [260_000, 1_100_000])
def test_very_wide_bytes_do_not_wrap(width):
    assert DOT(np.full(width, 255, np.uint8), np.full(width, 255, np.uint8)) == 255 * 255 * width


def pairs(dtype):
    numbers = st.floats(allow_nan=False, allow_infinity=False, width=np.finfo(dtype).bits)
    return arrays(dtype, st.tuples(st.just(2), st.integers(1, 40)), elements=numbers)


@seeded
@given(pairs(np.float32) | pairs(np.float64))
def test_cosine_against_exact_arithmetic(pair):
    a, b = ([Fraction(x) for x in row] for row in pair.tolist())
    ab, aa, bb = (sum(x * y for x, y in zip(u, v, strict=True)) for u, v in [(a, b), (a, a), (b, b)])
    found = COSINE(pair[:1], pair[1:])[0]
    if aa and bb:
        assert abs(found - math.sqrt(ab * ab / (aa * bb)) * (1 if ab > 0 else -1)) < 1e-7
        assert -1 <= found <= 1
        assert found == COSINE(pair[1:], pair[:1])[0]
        assert COSINE(pair, pair).tolist() == [1, 1]
    else:
        assert np.isnan(found)


@seeded
@given(pairs(np.float32))
def test_dot_and_distances_over_all_of_float32(pair):
    a, b = pair.astype(np.float64)
    assert abs(DOT(*pair) - a @ b) <= 1e-12 * reference.norm(a) * reference.norm(b)
    assert ss.Euclidean()(*pair) == pytest.approx(math.dist(a, b), rel=1e-12, abs=0)
    assert ss.Manhattan()(*pair) == pytest.approx(math.fsum(abs(a - b)), rel=1e-12, abs=0)


def test_the_cosine_embedding_loss_of_single_vectors():
    loss = ss.CosineEmbeddingLoss()
    assert repr(loss([1, 0, 0], [1, 0, 0], 1)) == "0.0"
    assert loss([1, 0, 0], [0, 1, 0], 1) == 1.0
    assert [loss([1, 0], [1, 0], label) for label in (-1, 0, False, True, 1.0)] == [1, 1, 1, 0, 0]
    assert math.isnan(loss([1, 0], [1, 0], None))


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "labels", [[True, False, None], [1, 0, None], [1, -1, None], [1.0, -1.0, None], pa.array([1, 0, None], pa.uint8())]
)
def test_each_way_to_write_labels(interface, labels):
    a = fixed(np.ones((3, 2), np.float32))
    found = INTERFACES[interface](ss.CosineEmbeddingLoss(), a, a, pa.array(labels))
    np.testing.assert_array_equal(found, [0, 1, np.nan])


@pytest.mark.parametrize("interface", INTERFACES)
def test_other_labels_are_errors(interface):
    def run(labels):
        return INTERFACES[interface](ss.CosineEmbeddingLoss(), *[fixed(np.ones((20, 2), np.float32))] * 2, labels)

    where = "" if interface in ("eager", "in-memory", "streaming") else " at row 19"
    for wrong in 2, 0.5, math.nan:
        with pytest.raises(ss.DataError, match=f"found {wrong}{where}"):
            run(pa.array([1] * 19 + [wrong]))
    with pytest.raises(ss.SchemaError, match="should hold labels"):
        run(pa.array(["yes"] * 20))
    with pytest.raises(ss.DataError, match="found 3"):
        run(3)
    assert run(False).tolist() == [1] * 20


def test_a_whole_column_may_not_hold_both_zero_and_minus_one():
    a, loss = np.ones((3, 2), np.float32), ss.CosineEmbeddingLoss()
    with pytest.raises(ss.DataError, match=r"both 0 \(row 1\) and -1 \(row 2\)"):
        loss(a, a, [1, 0, -1])
    zero_under_null = pa.array(np.array([1, 0, -1]), mask=np.array([False, True, False]))
    np.testing.assert_array_equal(loss(a, a, zero_under_null), [0, np.nan, 1])


@pytest.mark.parametrize(
    "rows",
    [
        [[3.0, 4.0], None],
        [[3.0, 4.0], []],
        [[3.0, 4.0], [1.0, None]],
        np.array([np.array([3.0, 4.0]), None], object),
        np.ma.array([[3.0, 4.0], [1.0, 1.0]], mask=[[0, 0], [0, 1]]),
        pl.Series([[3.0, 4.0], None]),
    ],
)
def test_missing_rows_in_python_and_numpy_are_nan(rows):
    np.testing.assert_array_equal(COSINE(rows, [1.0, 0.0]), [0.6, np.nan])


def test_a_flat_column_is_one_vector():
    assert COSINE(pl.Series([3.0, 4.0]), pa.array([1.0, 0.0])) == 0.6


@pytest.mark.parametrize(
    "operand",
    ["12", 5, None, ["1", "2"], np.array(["1", None], object), pl.Series([["1", "2"]]), [True, False], [1j, 2], {1: 2}],
    ids=repr,
)
def test_what_is_no_vector_is_refused(operand):
    with pytest.raises(ss.SchemaError, match="operand 'a'"):
        COSINE(operand, [1, 2])


def test_mistaken_calls_say_what_is_wrong():
    with pytest.raises(ss.SchemaError, match=r"do not broadcast: \(3,\) and \(2,\)"):
        COSINE(np.ones((3, 2)), np.ones((2, 2)))
    with pytest.raises(ss.SchemaError, match=r"operand 'a' is a column, which cannot broadcast to \(2, 3\)"):
        COSINE(fixed(np.ones((3, 2))), np.ones((2, 1, 2)))
    with pytest.raises(ss.SchemaError, match="too large"):
        COSINE([10**400, 0], [1, 0])
    with pytest.raises(ss.OptionError, match=r"takes 3 operands \(a, b, label\); found 2"):
        ss.ContrastiveLoss()([1], [1])
    for make in lambda: ss.Dot("yes"), lambda: ss.TripletLoss(math.nan), lambda: ss.ContrastiveLoss(distance="l2"):
        with pytest.raises(ss.OptionError):
            make()


def test_a_scale_of_one_is_not_a_scale_of_true():
    frame = pl.DataFrame({"a": [[1.0] * 4]})
    scores = [frame.select(pl.col("a").sim.dot("a", scale=scale)).item() for scale in (True, 1, False, 0, np.True_)]
    assert scores == [2, 4, 4, 0, 2]


@pytest.mark.parametrize("interface", INTERFACES)
def test_list_rows_need_to_fit_only_each_other(interface):
    a = pa.array([[1.0, 2.0], [1.0, 2.0, 3.0], None, [4.0], [5.0, 6.0], [1.0]] * 5)
    b = pa.array([[1.0, 1.0], [1.0, 1.0, 1.0], [1.0], [1.0], [1.0, 1.0], []] * 5)
    np.testing.assert_array_equal(INTERFACES[interface](DOT, a, b), [3, 6, np.nan, 4, 11, np.nan] * 5)


@pytest.mark.parametrize(("layout", "null_share"), [("array", 0.01), ("list", 0.01), ("list", 0.3)])
def test_long_columns_with_uneven_chunks_and_nulls(layout, null_share):
    generator = np.random.default_rng(0)
    matrices, columns = generator.standard_normal((2, 30_000, 100), np.float32), []
    for matrix, cuts in zip(matrices, [[0, 1, 9000, 9001, 30_000], range(0, 30_001, 30)], strict=True):
        missing = generator.random(len(matrix)) < null_share
        column = fixed(matrix.copy()).take(pa.array(np.arange(len(matrix)), mask=missing))
        column = column.cast(pa.list_(pa.float32())).take(np.arange(len(matrix))) if layout == "list" else column
        columns.append(pa.chunked_array([column[start:stop] for start, stop in pairwise(cuts)]))
        matrix[missing] = np.nan
    for interface in INTERFACES.values():
        assert_close(interface(COSINE, *columns), expected(COSINE, *matrices), 1e-6)


def test_a_measure_of_ones_own_works_everywhere():
    class Chebyshev(ss.Measure):
        def fill(self, out, a, b):
            out[:] = np.abs(a.astype(np.float64) - b).max(axis=1)

    for name in "call", "eager", "table":
        np.testing.assert_array_equal(INTERFACES[name](Chebyshev(), pa.array([[1, 5], None]), [0, 1]), [4, np.nan])


def test_a_subclass_with_its_own_fill_is_given_matrices():
    class FirstTwo(ss.Dot):
        def fill(self, out, a, b):
            super().fill(out, a[:, :2].copy(), b[:, :2].copy())

    rows = pa.array([[1.0, 2.0, 9.0], None, [3.0, 4.0, 9.0]])
    np.testing.assert_array_equal(FirstTwo()(rows, rows), [5, np.nan, 25])


@pytest.mark.parametrize("measure", [COSINE, ss.Manhattan()], ids=repr)
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
@pytest.mark.parametrize("width", range(1, 9))
def test_a_narrow_row_scores_the_same_wherever_it_lies(measure, dtype, width):
    a, b = reference.random_operands(measure, 65, width, dtype)
    whole = measure(a, b)
    assert_close(whole, expected(measure, a, b), 1e-7)
    for rows in 1, 15, 16, 17, 32, 33:
        np.testing.assert_array_equal(measure(a[-rows:], b[-rows:]), whole[-rows:])
    np.testing.assert_array_equal(measure(a, b[0]), measure(a, b[[0] * 65]))
    if dtype == np.float64:
        lists = pa.array([None if row == 20 else vector for row, vector in enumerate(a)])
        np.testing.assert_array_equal(measure(lists, b), np.where(np.arange(65) == 20, np.nan, whole))


def test_a_masked_array_with_nothing_masked_keeps_its_integers():
    assert ss.Manhattan()(np.ma.array([2**24 + 1]), [2**24]) == 1
