"""What holds for every measure, through every interface."""

import dataclasses
import pickle

import numpy as np
import pyarrow as pa
import pytest

import simsearch as ss
from tests.measures.reference import CASES, FORMULAS, INTERFACES, assert_close, expected, fixed, random_operands

ROWS, WIDTH = 41, 21


@pytest.fixture(params=CASES)
def make(request):
    return CASES[request.param]


@pytest.fixture
def measure(make):
    return make(WIDTH)


def check_everywhere(measure, columns, wanted, dtype=np.float32):
    for name, interface in INTERFACES.items():
        found = interface(measure, *columns)
        assert found.dtype == dtype, name
        assert_close(found, wanted, 1e-5 if dtype == np.float32 else 1e-13)


def test_every_public_measure_has_a_formula_and_a_case():
    public = {
        kind for name in ss.__all__ if isinstance(kind := getattr(ss, name), type) and issubclass(kind, ss.Measure)
    }
    assert public - {ss.Measure} == set(FORMULAS) == {type(make(4)) for make in CASES.values()}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
def test_each_dtype_gives_the_formula(measure, dtype):
    operands = random_operands(measure, ROWS, WIDTH, dtype)
    wanted = expected(measure, *operands)
    assert_close(measure(*operands), wanted)
    check_everywhere(measure, list(map(fixed, operands)), wanted, np.float64 if dtype == np.float64 else np.float32)


def test_one_float64_column_makes_the_scores_float64(measure):
    operands = random_operands(measure, ROWS, WIDTH)
    operands[1] = operands[1].astype(np.float64)
    check_everywhere(measure, list(map(fixed, operands)), expected(measure, *operands), np.float64)


@pytest.mark.parametrize("width", [2, 6, 7, 16, 64, 97, 200])
def test_each_width_gives_the_formula(make, width):
    measure = make(width)
    for dtype in np.float32, np.int8:
        operands = random_operands(measure, ROWS, width, dtype)
        assert_close(measure(*operands), expected(measure, *operands))


def as_list(column):
    return pa.array(column.to_pylist(), pa.list_(column.type.value_type))


def sliced(column):
    return pa.concat_arrays([column[:3], column, column[:2]])[3:-2]


def with_sliced_values(column):
    padded = pa.concat_arrays([column.values[:5], column.values])
    return pa.FixedSizeListArray.from_arrays(padded[5:], column.type.list_size, mask=column.is_null())


def chunked(column, step):
    return pa.chunked_array([column[:0]] + [column[start : start + step] for start in range(0, len(column), step)])


LAYOUTS = {
    "array": lambda column, n: column,
    "sliced": lambda column, n: sliced(column),
    "sliced values": lambda column, n: with_sliced_values(column),
    "chunked apart": lambda column, n: chunked(column, 4 + 3 * n),
    "list": lambda column, n: as_list(column),
    "sliced large list": lambda column, n: sliced(as_list(column).cast(pa.large_list(pa.float32()))),
    "chunked list beside array": lambda column, n: column if n else chunked(as_list(column), 1),
    "tensor": lambda column, n: pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [WIDTH]), column),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_undefined_rows_are_null_and_shift_nothing_in_any_layout(measure, layout):
    operands, columns = random_operands(measure, ROWS, WIDTH), []
    for n, matrix in enumerate(operands[: len(measure.vector_operands)]):
        matrix[1 + n, 0], matrix[5 + n, -1], matrix[9 + n, 3], matrix[13 + n] = np.nan, np.inf, -np.inf, 0
        null_rows, null_elements = np.isin(np.arange(ROWS), [0, 20 + n, ROWS - 1]), np.zeros(matrix.shape, bool)
        null_elements[25 + n, 7 * n] = True
        values = pa.array(matrix.reshape(-1).copy(), mask=null_elements.reshape(-1))  # real numbers under the nulls
        columns.append(LAYOUTS[layout](pa.FixedSizeListArray.from_arrays(values, WIDTH, mask=pa.array(null_rows)), n))
        matrix[null_rows] = matrix[null_elements] = np.nan
    if measure.labelled:
        columns.append(sliced(pa.array(operands[-1], mask=np.arange(ROWS) == 30)))
        operands[-1] = np.where(np.arange(ROWS) == 30, np.nan, operands[-1])
    wanted = expected(measure, *operands)
    assert 0.2 < np.isnan(wanted).mean() < 0.6
    check_everywhere(measure, columns, wanted)


@pytest.mark.parametrize("rows", [0, 1, 3, 20])
@pytest.mark.parametrize("side", [0, 1])
def test_a_constant_pairs_with_every_row(measure, side, rows):
    operands = random_operands(measure, rows, WIDTH)
    columns = list(map(fixed, operands))
    columns[side] = operands[side] = np.linspace(-1, 2, WIDTH, dtype=np.float32)
    check_everywhere(measure, columns, expected(measure, *operands))


def test_a_float64_constant_does_not_widen_and_an_undefined_one_gives_nulls(measure):
    operands = random_operands(measure, ROWS, WIDTH)
    columns = list(map(fixed, operands))
    for last in 1.0, np.inf, None:
        columns[1] = operands[1] = [0.5] * (WIDTH - 1) + [last]
        check_everywhere(measure, columns, expected(measure, *operands))


def test_columns_without_any_vector_give_nulls(measure):
    operands = random_operands(measure, 3, WIDTH)
    for nothing in pa.nulls(3), pa.nulls(3, pa.list_(pa.float32(), WIDTH)), pa.array([[], None, []]):
        check_everywhere(measure, [nothing, *map(fixed, operands[1:])], np.full((3, *measure.score_shape), np.nan))


@pytest.mark.parametrize("scales", [(1e-30, 1e30), (1e-42, 1e37), (3e37, 1e-30), (1e-18, 1e-18), (1e17, 1e17)])
def test_float32_neither_overflows_nor_underflows_on_the_way(measure, scales):
    operands = random_operands(measure, ROWS, WIDTH)
    for matrix, scale in zip(operands, scales, strict=False):
        matrix[::2] = matrix[::2].astype(np.float64) * scale
    wanted = expected(measure, *operands)
    found = measure(*operands)
    assert_close(found[1::2], wanted[1::2])
    fits = np.abs(wanted[::2]) < 1e38
    assert_close(found[::2][fits], wanted[::2][fits])
    assert np.isinf(found[::2][np.abs(wanted[::2]) > 4e38]).all()


def test_a_score_does_not_depend_on_the_other_rows(make):
    measure = make(130)
    operands = random_operands(measure, 9001, 130)
    operands[0][::50] = 0
    whole, order = measure(*operands), np.random.default_rng(0).permutation(9001)
    assert_close(whole[-50:], expected(measure, *[operand[-50:] for operand in operands]))
    for rows in order, order[:1], order[:23]:
        np.testing.assert_array_equal(measure(*[operand[rows] for operand in operands]), whole[rows])


def test_arrays_broadcast_over_their_leading_axes(measure):
    a, b, *rest = random_operands(measure, 12, WIDTH)
    operands = [a[:3, None], np.asfortranarray(b)[::3], *[operand[:4] for operand in rest]]
    assert_close(measure(*operands), expected(measure, *operands))
    assert measure(*operands).shape == (3, 4, *measure.score_shape)


def test_single_vectors_give_a_float(measure):
    operands = [operand[0].tolist() for operand in random_operands(measure, 1, WIDTH)]
    found = measure(*operands)
    assert type(found) is (np.ndarray if measure.score_shape else float)
    np.testing.assert_allclose(found, expected(measure, *operands), rtol=1e-12, atol=1e-14)


def test_the_input_is_not_written_to(measure):
    operands = random_operands(measure, ROWS, WIDTH)
    operands[0][3] = np.inf
    copies = [operand.copy() for operand in operands]
    measure(*operands)
    assert all(np.array_equal(operand, copy) for operand, copy in zip(operands, copies, strict=True))


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_width_that_does_not_fit_is_an_error(measure, interface):
    columns = list(map(fixed, random_operands(measure, 30, WIDTH)))
    rows = columns[1].to_pylist()
    rows[25] = [*rows[25], 1.0]
    where = "" if interface in ("eager", "in-memory", "streaming") else " at row 25"
    for wrong, message in [
        (fixed(np.ones((30, 5), np.float32)), r"(x1|'b'|positive).* 5"),
        (pa.array(rows, pa.list_(pa.float32())), f"(x1|'b'|positive).* {WIDTH + 1}{where}"),
    ]:
        with pytest.raises(ss.SchemaError, match=message):
            INTERFACES[interface](measure, columns[0], wrong, *columns[2:])


def test_measures_are_values(make):
    measure, twin = make(WIDTH), make(WIDTH)
    measure(*random_operands(measure, 2, WIDTH))
    assert measure == twin == pickle.loads(pickle.dumps(measure))
    assert hash(measure) == hash(twin)
    assert pickle.dumps(measure) == pickle.dumps(twin)  # use leaves nothing behind
    assert sum(measure == other(WIDTH) for other in CASES.values()) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        measure.margin = 3
