"""norm, normalize, project and mean."""

import math
import pickle

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.measures.reference import assert_close, norm, to_numpy, weights

A = ss.sim("a")


@pytest.fixture(params=["eager", "in-memory", "streaming"])
def run(request):
    def run(frame, query):
        if request.param == "eager":
            return query(frame)
        lazy = pickle.loads(pickle.dumps(query(frame.lazy())))
        result = lazy.collect(engine=request.param)
        assert result.schema == lazy.collect_schema()
        return result

    return run


def frame_of(matrix, as_list=False, **columns):
    """Make a frame with three chunks, in which a row that starts with NaN is null."""
    series = pl.Series("a", matrix).gather(
        pl.Series(np.arange(len(matrix))).set(pl.Series(matrix[:, 0] != matrix[:, 0]), None)
    )
    frame = pl.DataFrame({"a": series.arr.to_list() if as_list else series, **columns})
    return pl.concat([frame[:5], frame[5:6], frame[6:]], rechunk=False)


def vectors(series, width):
    return to_numpy(series.list.to_array(width) if series.dtype == pl.List else series)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("width", [1, 3, 37])
def test_each_operation_gives_its_formula(run, as_list, dtype, width):
    matrix = (np.random.default_rng(0).standard_normal((60, width)) * 20).astype(dtype)
    matrix[7] = 0
    if dtype != np.int8:
        matrix[[2, 30], 0], matrix[9, -1], matrix[11, -1] = np.nan, np.inf, np.nan
    groups, weight, bias = np.arange(60) % 4, weights(width, 5), weights(5)
    frame = frame_of(matrix, as_list, g=groups)
    exact = np.where(np.isfinite(matrix).all(axis=1, keepdims=True), matrix.astype(np.float64), np.nan)
    means = np.array([np.nanmean(exact[groups == group], axis=0) for group in range(4)])
    element, tolerance = (pl.Float64, 1e-14) if dtype == np.float64 else (pl.Float32, 3e-7)

    found = run(
        frame,
        lambda f: f.select(n=A.norm(), u=A.normalize(), p=A.project(weight, bias), m=A.mean().over("g"), all=A.mean()),
    )
    like_input = pl.List(element) if as_list else pl.Array(element, width)
    assert found.dtypes == [element, like_input, pl.Array(element, 5), like_input, like_input]
    assert_close(to_numpy(found["n"]), norm(exact), tolerance)
    with np.errstate(invalid="ignore"):
        assert_close(vectors(found["u"], width), exact / norm(exact)[:, None], tolerance)
    assert_close(vectors(found["p"], 5), exact @ weight + bias, 3 * tolerance)
    assert_close(vectors(found["m"], width), means[groups], tolerance)
    assert_close(vectors(found["all"], width)[0], np.nanmean(exact, axis=0), tolerance)
    grouped = run(frame, lambda f: f.group_by("g").agg(A.mean()).sort("g"))
    assert_close(vectors(grouped["a"], width), means, tolerance)


@pytest.mark.parametrize(("width", "dtype"), [(256, np.float32), (256, np.float64), (250, np.float32)])
def test_normalize_on_a_column_that_outgrows_the_cache(width, dtype):
    matrix = np.random.default_rng(0).standard_normal((20_001, width), dtype)
    matrix[17] = 0
    found = pl.DataFrame({"a": matrix}).select(A.normalize())["a"]
    with np.errstate(invalid="ignore"):
        assert_close(to_numpy(found), matrix / norm(matrix.astype(np.float64))[:, None], 1e-7)


@pytest.mark.parametrize("scale", [2.0**-1074, 2.0**-600, 2.0**600, 2.0**1021])
def test_float64_at_its_limits(scale):
    frame = pl.DataFrame({"a": [[3 * scale, 4 * scale]] * 3})
    found = frame.select(n=A.norm(), u=A.normalize(), m=A.mean()).row(0)
    assert found == (5 * scale, pytest.approx([0.6, 0.8], rel=1e-15), [3 * scale, 4 * scale])


def test_rows_and_groups_of_a_list_keep_their_own_widths(run):
    frame = pl.DataFrame({"a": [[0, 2], [5], [], [0, 0, 3], [0, 4], None, [1, None]], "g": [0, 1, 1, 2, 0, 3, 3]})
    assert run(frame, lambda f: f.select(A.normalize()))["a"].to_list() == [
        [0, 1],
        [1],
        None,
        [0, 0, 1],
        [0, 1],
        None,
        None,
    ]
    means = run(frame, lambda f: f.group_by("g").agg(A.mean()).sort("g"))
    assert means["a"].to_list() == [[0, 3], [5], [0, 0, 3], None]
    with pytest.raises(ss.SchemaError, match="column 'a' has 3 and 2 in one group"):
        run(frame, lambda f: f.select(A.mean()))


@pytest.mark.parametrize("dtype", [pl.List(pl.Float32), pl.Array(pl.Float32, 4), pl.Null])
@pytest.mark.parametrize("rows", [0, 2])
def test_columns_without_vectors(run, dtype, rows):
    frame = pl.DataFrame({"a": pl.Series([None] * rows, dtype=dtype), "g": pl.Series([1] * rows, dtype=pl.Int8)})
    for expr in A.norm(), A.normalize(), A.project(np.eye(4)), A.mean().over("g"):
        assert run(frame, lambda f, expr=expr: f.select(expr))["a"].to_list() == [None] * rows
    assert run(frame, lambda f: f.select(A.mean()))["a"].to_list() == [None]
    assert run(frame, lambda f: f.group_by("g").agg(A.mean()))["a"].to_list() == [None] * (rows > 0)


@pytest.mark.parametrize("as_list", [False, True])
def test_long_groups_beside_many_short_ones(run, as_list):
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((60_000, 24), np.float32) + 1000
    groups = np.where(generator.random(60_000) < 0.8, np.arange(60_000) % 2, generator.integers(2, 500, 60_000))
    matrix[:25_000, 0][groups[:25_000] == 0] = np.nan
    matrix[groups == 7, 5] = matrix[groups == 1, 5] = np.inf
    found = run(frame_of(matrix, as_list, g=groups), lambda f: f.group_by("g").agg(A.mean()).sort("g"))["a"]
    assert found.is_null().arg_true().to_list() == [1, 7]
    for group in 0, 2, 499:
        rows = matrix[(groups == group) & ~np.isnan(matrix[:, 0])]
        assert_close(found[group].to_numpy(), rows.mean(axis=0, dtype=np.float64), 1e-7)


def test_a_mean_combines_with_other_expressions(run):
    frame = pl.DataFrame({"a": [[2.0, 0.0], [0.0, 2.0], [0.0, 5.0]], "g": ["x", "x", "y"], "t": [0, 1, 2]})
    near = run(frame, lambda f: f.select(A.cosine(A.mean().over("g"))))["a"].to_list()
    assert near == pytest.approx([math.sqrt(0.5), math.sqrt(0.5), 1])
    grouped = run(
        frame,
        lambda f: f.group_by("g", maintain_order=True).agg(
            of_units=A.normalize().sim.mean(),
            length=A.mean().sim.norm(),
            some=pl.col("a").filter(pl.col("t") == 1).sim.mean(),
            spread=A.euclidean(A.mean()).max(),
        ),
    )
    assert grouped.rows() == [("x", [0.5, 0.5], math.sqrt(2), [0, 2], math.sqrt(2)), ("y", [0, 1], 5, None, 0)]
    rolling = run(frame, lambda f: f.rolling("t", period="2i").agg(A.mean()))
    assert rolling["a"].to_list() == [[2, 0], [1, 1], [0, 3.5]]
    assert run(frame, lambda f: f.select(A.dot(A.mean()) * 3))["a"].to_list() == pytest.approx([4, 14, 35])


def test_project_takes_a_projection():
    frame, measure = pl.DataFrame({"a": [[1.0, 2.0]]}), ss.Projection([[1], [10]], [0.5])
    assert frame.select(A.project(measure))["a"].to_list() == [[21.5]]
    with pytest.raises(ss.OptionError, match="own bias"):
        A.project(measure, [1])
    with pytest.raises(ss.SchemaError, match="needs width 3 in column 'a'; found 2"):
        frame.select(A.project(np.eye(3)))


@pytest.mark.parametrize("expr", [A.norm(), A.normalize(), A.mean(), A.project(np.eye(2))])
def test_a_column_without_vectors_fails_when_planned(expr):
    with pytest.raises(ss.SchemaError, match="column 'a' should hold vectors"):
        pl.LazyFrame({"a": ["text"]}).select(expr).collect_schema()
