"""The expressions behave like Polars' own."""

import subprocess
import sys
import typing

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from tests.measures.reference import assert_close, cosine, weights

X, Y, Z = weights(3, 40, 8)
FRAME = pl.DataFrame({"a": X, "b": Y, "c": Z, "g": np.arange(40) % 3, "label": np.arange(40) % 2, "n": np.arange(40)})
KNOWN = FRAME.with_columns(known=pl.Series(ss.Cosine()(X, Y)))
COSINE = pl.col("a").sim.cosine("b")
QUERIES = {
    "filter": lambda f, e: f.filter(e > 0.1),
    "with_columns": lambda f, e: f.with_columns(s=e * 2).slice(3, 9),
    "group_by": lambda f, e: f.group_by("g").agg(top=e.max(), each=e, some=e.filter(e > 0).len()).sort("g"),
    "group_by key": lambda f, e: f.group_by(key=e > 0).len().sort("key"),
    "over": lambda f, e: f.select(rank=e.rank().over("g"), plain=e.over("g")),
    "sort": lambda f, e: f.sort(e).head(5),
    "when": lambda f, e: f.select(s=pl.when(pl.col("g") == 1).then(e)),
    "nothing left": lambda f, e: f.filter(pl.col("n") < 0).group_by("g").agg(s=e.max()),
}


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
@pytest.mark.parametrize("query", QUERIES)
def test_a_score_acts_like_a_column(engine, query):
    found = QUERIES[query](KNOWN.lazy(), COSINE)
    assert_frame_equal(found.collect(engine=engine), QUERIES[query](KNOWN, pl.col("known")), check_exact=True)
    assert found.collect_schema() == found.collect(engine=engine).schema


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_an_aggregate_pairs_with_its_group(engine):
    first = pl.col("b").first()
    found = FRAME.lazy().select(whole=pl.col("a").sim.cosine(first), each=first.sim.cosine("a").over("g"))
    assert_close(
        found.collect(engine=engine).to_numpy().T, np.array([cosine(X, Y[0]), cosine(X, Y[np.arange(40) % 3])])
    )


@pytest.mark.parametrize(
    ("expr", "measure", "operands"),
    [
        (ss.sim("a").dot("b", scale=3), ss.Dot(3), "ab"),
        (ss.sim("a").euclidean("b"), ss.Euclidean(), "ab"),
        (ss.sim("a").manhattan("b"), ss.Manhattan(), "ab"),
        (ss.sim("a").cosine_embedding_loss("b", "label", margin=0.2), ss.CosineEmbeddingLoss(0.2), ["a", "b", "label"]),
        (ss.sim("a").contrastive_loss("b", "label"), ss.ContrastiveLoss(), ["a", "b", "label"]),
        (
            ss.sim("a").contrastive_loss("b", "label", margin=9, distance="euclidean"),
            ss.ContrastiveLoss(9, "euclidean"),
            ["a", "b", "label"],
        ),
        (ss.sim("a").triplet_loss("b", "c"), ss.TripletLoss(), "abc"),
        (ss.sim("a").triplet_loss("b", "c", margin=0.1, distance="cosine"), ss.TripletLoss(0.1, "cosine"), "abc"),
    ],
)
def test_each_named_method_is_its_measure(expr, measure, operands):
    assert FRAME.select(expr)["a"].to_list() == measure(*[FRAME[name] for name in operands]).tolist()


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(
    "constant",
    [
        [3.0, 4.0],
        (3, 4),
        np.array([[3.0, 4.0]]),
        pl.Series([3.0, 4.0]),
        pl.Series([[3.0, 4.0]]),
        pl.lit([3.0, 4.0]),
        pl.lit(np.array([3.0, 4.0])),
        pl.lit([3.0, 4.0], pl.Array(pl.Float64, 2)),
    ],
    ids=lambda constant: type(constant).__name__,
)
def test_each_way_to_write_a_constant(engine, rows, constant):
    frame = pl.LazyFrame({"a": pl.Series([[1.0, 0.0]] * rows, dtype=pl.Array(pl.Float32, 2))})
    found = frame.select(x=ss.sim("a").cosine(constant), y=ss.sim(constant).cosine("a")).collect(engine=engine)
    assert found.schema == {"x": pl.Float32, "y": pl.Float32}
    assert found.rows() == [(np.float32(0.6), np.float32(0.6))] * rows


def test_two_constants_give_one_score():
    assert FRAME.with_columns(s=ss.sim([3, 4]).cosine([1, 0]))["s"].to_list() == [np.float32(0.6)] * 40


def test_a_series_of_vectors_is_a_column():
    assert FRAME.select(ss.sim("a").cosine(FRAME["b"]))["a"].to_list() == KNOWN["known"].to_list()


def test_a_selector_gives_a_score_for_each_column():
    found = FRAME.select(pl.col("a", "b").sim.cosine("b").name.suffix("_score"))
    assert found.to_dict(as_series=False) == {"a_score": KNOWN["known"].to_list(), "b_score": [1.0] * 40}


def test_scores_inside_lists_and_structs():
    frame = pl.DataFrame({"many": [[[3.0, 4.0], [0.0, 1.0]], []], "s": [{"v": [3.0, 4.0]}] * 2})
    found = frame.select(
        pl.col("many").list.eval(pl.element().sim.dot([1, 0])), pl.col("s").struct.field("v").sim.norm()
    )
    assert found.rows() == [([3, 0], 5), ([], 5)]


def test_filters_columns_and_slices_reach_the_scan(tmp_path):
    FRAME.write_parquet(tmp_path / "f.parquet")
    scored = pl.scan_parquet(tmp_path / "f.parquet").with_columns(s=COSINE)
    scan = scored.filter(pl.col("g") == 1).select("s").explain().partition("SCAN")[2]
    assert "PROJECT 3/6" in scan
    assert 'SELECTION: col("g") == 1' in scan.replace("[", "").replace("]", "").replace("(col", "col").replace(
        ") == (1)", " == 1"
    )
    assert "SLICE" in scored.head(3).explain().partition("SCAN")[2]
    assert "python_udf" not in scored.select("n").explain()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series([1.0]), "column 'x' should hold vectors .* found double"),
        (pl.Series(["[1, 2]"]), "column 'x' should hold vectors"),
        (pl.Series([[True]]), "column 'x' should hold vectors"),
        (pl.Series([[[1.0]]]), "column 'x' should hold vectors"),
        (pl.Series([[1]], dtype=pl.List(pl.Int128)), "column 'x' should hold vectors"),
        (pl.Series([object()]), "column 'x' should hold vectors"),
        (pl.Series(np.ones((1, 3))), "column 'a' has 8 and column 'x' has 3"),
    ],
)
def test_what_the_schema_shows_fails_when_planned(column, message):
    query = FRAME.head(1).with_columns(x=column).lazy().select(ss.sim("a").cosine("x"))
    with pytest.raises(ss.SchemaError, match=message):
        query.collect_schema()


@pytest.mark.parametrize("label", [pl.Series([1], dtype=pl.Int128), pl.Series([object()]), pl.Series(["yes"])])
def test_a_column_without_labels_is_refused_as_such(label):
    query = FRAME.head(1).with_columns(label=label).lazy().select(ss.sim("a").contrastive_loss("b", "label"))
    with pytest.raises(ss.SchemaError, match="column 'label' should hold labels"):
        query.collect_schema()


def test_mistaken_expressions_fail_at_once():
    with pytest.raises(ss.OptionError, match="expected a measure"):
        ss.sim("a").score(ss.Cosine, "b")
    with pytest.raises(ss.OptionError, match="takes 3 operands"):
        ss.sim("a").score(ss.TripletLoss(), "b")
    with pytest.raises(ss.SchemaError, match=r"one constant vector; found shape \(40, 8\)"):
        ss.sim("a").cosine(Y)


def test_a_constant_is_copied_when_the_expression_is_made():
    constant = Y[0].copy()
    expr = ss.sim("a").cosine(constant)
    constant[:] = 0
    assert_close(FRAME.select(expr)["a"].to_numpy(), cosine(X, Y[0]))


def test_the_callers_chunks_stay_as_they_are():
    frame = pl.concat([FRAME, FRAME], rechunk=False)
    frame.select(COSINE)
    ss.Cosine()(frame["a"], frame["b"])
    assert frame["a"].n_chunks() == 2


def test_a_pickled_query_runs_in_a_new_process():
    query = FRAME.lazy().select(ss.sim("a").score(ss.Bilinear.random(8), "b").sum())
    script = "import sys, polars as pl; print(pl.LazyFrame.deserialize(sys.stdin.buffer.read()).collect().item())"
    done = subprocess.run([sys.executable, "-c", script], input=query.serialize(), capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(query.collect().item(), rel=1e-5)


def test_the_namespace_is_the_same_both_ways_and_typed():
    namespace = typing.get_type_hints(ss.sim)["return"]
    assert type(pl.col("a").sim) is type(ss.sim("a")) is namespace
    methods = [method for name, method in vars(namespace).items() if not name.startswith("_")]
    assert {method.__annotations__["return"] for method in methods} == {pl.Expr}


def test_a_type_checker_sees_the_namespace(cache):
    api = pytest.importorskip("mypy.api")
    script = """
import simsearch as ss
reveal_type(ss.sim("a").cosine([1.0, 2.0]))
reveal_type(ss.Bilinear.load("w"))
ss.sim("a").triplet_loss("b", "c", distance="l2")
"""
    report = api.run(["--config-file=", f"--cache-dir={cache.mkdir('mypy')}", "--follow-imports=silent", "-c", script])[
        0
    ]
    assert 'polars.expr.expr.Expr"' in report
    assert 'learned.Bilinear"' in report
    assert report.count("error:") == 1
    assert '<string>:5: error: Argument "distance"' in report


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_a_batch_without_nulls_still_gives_null_where_undefined(engine):
    vectors = np.array([[1, 0], [np.nan, 1], [0, 0]], np.float32)
    frame = pl.LazyFrame({"a": vectors, "nulls": pl.Series([[None, None]] * 3, dtype=pl.Array(pl.Null, 2))})
    found = frame.select(
        cosine=ss.sim("a").cosine("a"),
        unlabelled=ss.sim("a").cosine_embedding_loss("a", None),
        nulls=ss.sim("a").dot("nulls"),
    )
    assert found.collect(engine=engine).rows() == [(1, None, None), (None, None, None), (None, None, None)]


@pytest.mark.parametrize("name", ["^a$", "*"])
def test_a_name_that_looks_like_a_pattern_is_a_name(name):
    frame = pl.DataFrame({"a": [[1.0, 0.0]], name: [[3.0, 4.0]]})
    assert frame.select(x=ss.sim("a").dot(name), y=ss.sim(name).norm()).row(0) == (3, 5)
