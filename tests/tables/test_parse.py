import json
import math
import pickle
import random
import struct
from decimal import Decimal
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simsearch as ss
from simsearch.tables.exported import MOST_WIDTH, read_cell
from simsearch.tables.parsing import MOST_CELL_BYTES, Parser

NAN, INF = math.nan, math.inf
SPARK = pl.Struct({"type": pl.Int8, "size": pl.Int32, "indices": pl.List(pl.Int32), "values": pl.List(pl.Float64)})
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def parsed(cells, dtype=pl.String, **options):
    frame = pl.DataFrame({"v": pl.Series(cells, dtype=dtype)})
    return frame.select(pl.col("v").sim.parse(**options)).to_series()


def spelt(vectors):
    """Tells -0.0 from 0.0, and makes NaN equal to itself."""
    return [None if vector is None else [x if x is None else repr(float(x)) for x in vector] for vector in vectors]


FORMS = {
    "[1, 2]": [1, 2],
    "[ 1.  2.]": [1, 2],
    "[ 1.\n  2.]": [1, 2],
    "[ 1.\r\n  2. ]": [1, 2],
    "{1,2}": [1, 2],
    "(1, 2)": [1, 2],
    "(1.5,)": [1.5],
    " [1,2]\n": [1, 2],
    "[np.float32(1.0), np.float32(2.0)]": [1, 2],
    "[np.float64(-1e-05), np.float16(0.5), np.int8(-3)]": [-1e-5, 0.5, -3],
    "array([1., 2.], dtype=float32)": [1, 2],
    "array([1., 2.],\n      shape=(2,), dtype=float32)": [1, 2],
    "tensor([1., 2.], device='cuda:0')": [1, 2],
    "DenseVector([1.0, 2.0])": [1, 2],
    "[[1, 2]]": [1, 2],
    "[0:1]={1,2}": [1, 2],
    '["1.5", "2"]': [1.5, 2],
    "[+1, .5, -0.0, 1E3, 1e+2]": [1, 0.5, -0.0, 1000, 100],
    "[nan, NaN, inf, -Infinity]": [NAN, NAN, INF, -INF],
    "{1,NULL}": [1, None],
    "[None, null]": [None, None],
    "[1e999, 1e-999, 5e-324]": [INF, 0, 5e-324],
    "(3,[2],[5.0])": [0, 0, 5],
    "(2,[],[])": [0, 0],
    "{1:1.5,3:2}/4": [1.5, 0, 2, 0],
    '{"type":0,"size":3,"indices":[2],"values":[5]}': [0, 0, 5],
    '{"type":1,"values":[1.5,2]}': [1.5, 2],
    "[]": [],
    "{}": [],
    "": None,
    "  ": None,
    "NULL": None,
    "nan": None,
    None: None,
}


def test_every_exported_form_gives_its_vector():
    assert spelt(parsed(list(FORMS)).to_list()) == spelt(FORMS.values())


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("[0. 0. 0. ... 0. 0. 0.]", "export dropped the numbers"),
        ("[0.1, 0.2, … 0.3]", "export dropped the numbers"),
        ("[1, 2", "cut short"),
        ("[1, 2}", "cut short"),
        ("[1,,2]", "a number is missing"),
        ("[,]", "a number is missing"),
        ("[0,5 1,25]", "'5 1' is not a number"),
        ("[0,5; 1,25]", "not a number"),
        ("[1_000, 2]", "not a number"),
        ("[\uff11, 2]", "not a number"),
        ("[1-2]", "not a number"),
        ("[1e, 2]", "not a number"),
        ("[true, false]", "not a number"),
        ("[1, 2], [3, 4]", "lists within a list"),
        ("[[1, 2], [3, 4]]", "lists within a list"),
        ("0.5", "in brackets"),
        ("__import__('os')", "in brackets"),
        ("(3,[3],[5.0])", "index outside"),
        ("(3,[1,1],[5.0,6.0])", "no index twice"),
        ("{0:1}/3", "index outside"),
        ('{"a": 1}', "neither"),
    ],
)
def test_a_cell_that_is_no_vector_names_its_row_and_the_cause(cell, cause):
    with pytest.raises(ss.DataError, match=f"column 'v' at row 2: .*{cause}"):
        parsed(["[1]", None, cell, "also wrong"])


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_the_row_is_counted_across_batches(engine):
    pieces = [pl.LazyFrame({"v": cells}) for cells in (["[1, 2]"] * 70_000, ["[1, 2]"] * 70_000, ["[1]", "[x]"])]
    with pytest.raises(ss.DataError, match="at row 140001"):
        pl.concat(pieces).select(pl.col("v").sim.parse()).collect(engine=engine)


def test_numbers_are_rounded_exactly_as_python_rounds_them():
    chance = random.Random(0)
    doubles = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(5000)]
    doubles += [chance.gauss(0, 1) * 10.0 ** chance.randint(-12, 20) for _ in range(15_000)]
    tokens = [form % x for x in doubles if math.isfinite(x) for form in ("%r", "%.18e", "%.9g")]
    for x in doubles[5000:]:  # 19 digits from either side of the tie between two floats
        tie = (Fraction(x) + Fraction(math.nextafter(x, INF))) / 2
        shift = 18 - math.floor(math.log10(abs(x)))
        tokens += [f"{math.floor(tie * Fraction(10) ** shift) + step}e{-shift}" for step in (0, 1)]
    tokens += ["9007199254740993", "9999999999999999999", "18446744073709551617", "0." + "0" * 30 + "1", "0" * 25 + "7"]
    found = parsed([f"[{token}]" for token in tokens]).list.first().to_list()
    assert found == [float(token) for token in tokens]


WRITERS = [
    json.dumps,
    repr,
    lambda vector: repr(tuple(vector)),
    lambda vector: repr(list(np.array(vector))),
    lambda vector: np.array2string(np.array(vector), floatmode="unique", max_line_width=30),
    lambda vector: "{" + ",".join(map(repr, vector)) + "}",
]


@seeded
@given(st.lists(st.tuples(st.sampled_from(WRITERS), st.none() | st.lists(st.floats(), max_size=9)), max_size=6))
def test_what_a_writer_wrote_is_read_back(rows):
    cells = [None if vector is None else write(vector) for write, vector in rows]
    assert spelt(parsed(cells).to_list()) == spelt(vector for _write, vector in rows)


def test_damaged_cells_give_the_reference_reading_or_its_error():
    chance = random.Random(1)
    seeds = [cell for cell in FORMS if cell] + ["[0.123456789012, -12345678.25e-3, 7]", "[0.5 1.25 -3]"] * 10
    pieces = [*"[]{}(),.-+eE:/'\" \n\0\\_é0123456789", "np.float32(", "nan", "12345678", "\x1c", "\xa0"]
    good, bad = {}, []
    for _ in range(30_000):
        cell = chance.choice(seeds)
        for _ in range(chance.randint(1, 3)):
            place = chance.randint(0, len(cell))
            cell = cell[:place] + chance.choice(["", *pieces]) + cell[place + chance.randint(0, 2) :]
        try:
            good[cell] = read_cell(cell)
        except ss.SimsearchError:
            bad.append(cell)
    assert spelt(parsed(list(good)).to_list()) == spelt(good.values())
    assert len(good) > 1000

    for cell in bad[::20]:
        with pytest.raises(ss.SimsearchError):
            Parser()(pl.Series([cell]))

    for cell, vector in good.items():  # JSON is an independent judge of its own part of the grammar
        try:
            expected = json.loads(cell)
        except ValueError:
            continue
        if isinstance(expected, list) and all(type(x) in (int, float) for x in expected):
            assert np.array_equal(vector, [float(x) for x in expected], equal_nan=True)


@seeded
@given(st.lists(st.none() | st.text("[]{}(),.-e12 \n", max_size=8) | st.text(max_size=4), max_size=4))
def test_any_text_keeps_the_row_count_or_is_refused(cells):
    try:
        rows = len(parsed(cells))
    except ss.DataError as error:
        rows = len(cells) if "at row" in str(error) else None
    assert rows == len(cells)


def test_spark_structs():
    rows = [
        {"type": 0, "size": 3, "indices": [2], "values": [5.0]},
        None,
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
    ]
    assert parsed(rows, SPARK).to_list() == [[0, 0, 5], None, [1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    "wrong",
    [{"indices": [3]}, {"indices": [-1]}, {"indices": [None]}, {"values": [1.0, 2.0]}, {"type": 2}, {"size": None}],
)
def test_a_wrong_spark_struct_names_its_row(wrong):
    right = {"type": 0, "size": 3, "indices": [2], "values": [5.0]}
    with pytest.raises(ss.DataError, match="at row 1"):
        parsed([right, right | wrong], SPARK)


@pytest.mark.parametrize(
    "cell",
    [
        "[" + "1," * MOST_WIDTH + "1]",
        "[" + "nan," * MOST_WIDTH + "1]",
        "(999999999999,[0],[1.0])",
        "{1:1}/999999999999",
        "[" + " " * MOST_CELL_BYTES + "]",
    ],
    ids=range(5),
)
def test_limits(cell):
    with pytest.raises(ss.LimitError, match=r"at row 1.*limit"):
        parsed(["[1]", cell])


def test_the_widest_vector_is_read():
    assert parsed(["[" + "-0.012345678901234567, " * (MOST_WIDTH - 1) + "1]"]).list.len().item() == MOST_WIDTH


def test_dtype_and_width():
    vectors = parsed(["[0.1, 2]", "", "[]"], width=2)
    assert (vectors.dtype, vectors.to_list()) == (pl.Array(pl.Float64, 2), [[0.1, 2], None, None])
    frame = pl.LazyFrame({"v": ["[0.5]"]}).select(pl.col("v").sim.parse(dtype=pl.Float32))
    assert frame.collect_schema()["v"] == frame.collect()["v"].dtype == pl.List(pl.Float32)
    with pytest.raises(ss.SchemaError, match=r"row 1.*expected width 2; found 3"):
        parsed(["[1, 2]", "[1, 2, 3]", "[1]"], width=2)
    with pytest.raises(ss.OptionError, match="dtype"):
        pl.col("v").sim.parse(dtype=pl.Int8)


def test_other_column_types():
    stored = parsed([[1, 2]], pl.Array(pl.Int8, 2))
    assert (stored.dtype, stored.to_list()) == (pl.Array(pl.Int8, 2), [[1, 2]])
    assert parsed(["[1]", None], pl.Categorical).to_list() == [[1], None]
    assert parsed([["1.5", None], None], pl.List(pl.String)).to_list() == [[1.5, None], None]
    assert parsed([[Decimal("1.50")]], pl.List(pl.Decimal(5, 2))).to_list() == [[1.5]]
    assert parsed([[], None], pl.List(pl.Null)).to_list() == [[], None]
    assert parsed([None], pl.Null).to_list() == [None]
    assert parsed([]).dtype == pl.List(pl.Float64)
    with pytest.raises(ss.SchemaError, match="column 'v' should hold vectors"):
        pl.LazyFrame({"v": [1]}).select(pl.col("v").sim.parse()).collect_schema()


def test_it_behaves_like_an_expression():
    frame = pl.DataFrame({"key": [1, 1, 2], "a": ["[3, 4]", "[1, 0]", "[0, 2]"], "b": "{1,0}"})
    vectors = pickle.loads(pickle.dumps(ss.sim("a").parse()))
    assert frame.select(vectors.sim.cosine(pl.col("b").sim.parse())).to_series().to_list() == [0.6, 1, 0]
    assert frame[1:].select(pl.col("a", "b").sim.parse()).rows() == [([1, 0], [1, 0]), ([0, 2], [1, 0])]
    assert frame.group_by("key", maintain_order=True).agg(vectors.last())["a"].to_list() == [[1, 0], [0, 2]]
    assert frame.select(pl.col("a").head(1).sim.parse()).rows() == [([3, 4],)]
