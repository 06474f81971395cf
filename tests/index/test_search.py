import datetime as dt
import pickle
from decimal import Decimal

import duckdb
import faiss
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import simsearch as ss
from simsearch.kernels.cpu import instruction_set
from tests.search.reference import brute_force, clustered, each_engine, true_scores

AXES = [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]


@each_engine
def test_an_undefined_row_matches_nothing_and_shifts_no_other(engine, caplog):
    index = ss.Index.build([[1, 0], [0, 0], [0.9, 0.1]])
    hits = index.search([[0, 0], [1, 0], [np.nan, 1]], k=3, engine=engine)
    assert hits.select("query", "id", "rank").rows() == [(1, 0, 1), (1, 2, 2)]
    assert index.undefined_rows == 1
    assert [record.undefined_rows for record in caplog.records] == [1, 2]
    assert repr(index) == "Index(3 rows (1 undefined), width 2, cosine, exact, 0.0 MB)"


def test_null_empty_and_holed_rows_are_undefined():
    column = pl.Series([None, [], [1.0, None], [1.0, 2.0], [1.0, float("inf")]])
    for metric in ("cosine", "dot"):
        assert ss.Index.build(column, metric=metric).search(column).select("query", "id").rows() == [(3, 3)]


@each_engine
def test_fewer_rows_than_k_and_no_rows(engine):
    schema = {"query": pl.Int64, "id": pl.Int64, "score": pl.Float32, "rank": pl.UInt32}
    assert len(ss.Index.build(AXES[:2]).search([1, 0], k=3, engine=engine)) == 2
    for nothing in (np.empty((0, 2)), [], pl.Series(dtype=pl.List(pl.Float32))):
        assert ss.Index.build(nothing).search([1, 0], engine=engine).equals(pl.DataFrame(schema=schema))
        assert ss.Index.build(AXES).search(nothing, engine=engine).schema == schema


def test_a_threshold_alone_has_no_cap_and_applies_to_the_reported_score():
    index = ss.Index.build([[0.7]] * 25, metric="dot")
    assert [len(index.search([1], **options)) for options in ({}, {"threshold": 0.7}, {"k": 2, "threshold": 0.7})] == [
        10,
        25,
        2,
    ]
    assert [len(index.search([1], threshold=threshold)) for threshold in (0.7000001, 1e300, -1e300)] == [0, 0, 25]


@each_engine
def test_extreme_magnitudes(engine):
    assert ss.Index.build(np.float32([[1e20, 1e20]])).search([1e-300, 1e-300], engine=engine)["score"][0] == 1
    hits = ss.Index.build([[1e30, -1e30], [1e-30, 0]], metric="dot").search([1e30, 1e30], engine=engine)
    assert hits.select("id", "score").rows() == [(1, pytest.approx(1)), (0, 0)]
    with pytest.raises(ss.DataError, match=r"at row 1 .* too large for float32"):
        ss.Index.build([[1, 1], [1e300, 1]], metric="dot")


ID_COLUMNS = [
    pl.Series(["007", "7", ""]),
    pl.Series([-1, 0, 2**63 - 1]),
    pl.Series([2**64 - 1, 0, 1], dtype=pl.UInt64),
    pl.Series([2**100, 0, 1], dtype=pl.Int128),
    pl.Series([0.5, 1.5, 2.5]),
    pl.Series([b"\x00", b"", b"a"]),
    pl.Series([dt.date(2020, 1, day) for day in (3, 1, 2)]),
    pl.Series([dt.datetime(2020, 1, day, tzinfo=dt.UTC) for day in (3, 1, 2)]),
    pl.Series([Decimal("1.10"), Decimal("2.00"), Decimal("0.01")]),
    pl.Series(["b", "a", "c"], dtype=pl.Categorical),
    pl.Series(["b", "a", "c"], dtype=pl.Enum(["c", "b", "a"])),
    pl.Series([{"shop": 1, "sku": "a"}, {"shop": 2, "sku": "a"}, {"shop": 1, "sku": "b"}]),
]


@pytest.mark.parametrize("ids", ID_COLUMNS, ids=lambda ids: str(ids.dtype))
def test_ids_come_back_as_given(ids, tmp_path):
    frame = pl.DataFrame({"key": ids, "emb": AXES})
    ss.Index.build(frame, id="key").save(tmp_path / "index")
    index = ss.Index.load(tmp_path / "index")
    assert index.search([1, 0.1])["id"].equals(ids, check_dtypes=True, check_names=False)
    near = frame.select(pl.col("emb").sim.nearest(index, k=1).list.first().struct.field("id")).to_series()
    assert near.equals(ids, check_dtypes=True, check_names=False)
    assert index.remove([ids[0]]) == 1
    index.upsert(frame[1])
    assert index.ids.to_list() == [ids[2], ids[1]]


def test_every_kind_of_input_gives_one_answer(tmp_path):
    matrix = np.round(clustered(40, 7) * 10)
    frame = pl.DataFrame({"emb": matrix, "n": range(40)})
    table = frame.to_arrow()
    np.save(tmp_path / "matrix.npy", matrix)
    mapped = np.load(tmp_path / "matrix.npy", mmap_mode="r")
    inputs = [
        lambda: mapped,
        lambda: np.asfortranarray(matrix),
        lambda: matrix.astype(np.float16),
        lambda: matrix.astype(np.int8),
        matrix.tolist,
        frame.lazy,
        lambda: frame["emb"],
        lambda: pl.concat([frame[:9], frame[9:]]).cast({"emb": pl.List(pl.Float64)}),
        lambda: table,
        lambda: table["emb"],
        lambda: table.to_reader(7),
        lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(matrix),
        lambda: duckdb.from_arrow(table),
    ]
    expected = ss.Index.build(frame).search(frame, k=3)
    assert expected["id"].to_list() == [row for _, row, _ in brute_force(true_scores(matrix, matrix), 3)]
    for make in inputs:
        assert ss.Index.build(make()).search(make(), k=3).equals(expected)
    assert np.array_equal(mapped, matrix)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: ss.Index.build(f, on="embedding"), ss.SchemaError, "no column 'embedding'.*'sku', 'emb'"),
        (lambda f: ss.Index.build(f, on="score"), ss.SchemaError, "'score' should hold vectors"),
        (lambda f: ss.Index.build(f.with_columns(other="emb")), ss.SchemaError, "several columns"),
        (lambda f: ss.Index.build(f[[0, 1, 0]], id="sku"), ss.DataError, "'sku'.*'a' again at row 2"),
        (lambda f: ss.Index.build(f.with_columns(pl.col("sku").shift()), id="sku"), ss.DataError, "null at row 0"),
        (lambda f: ss.Index.build(pl.Series([[1, 2], None, [1]])), ss.SchemaError, "width 2; found 1 at row 2"),
        (lambda f: ss.Index.build(np.ones((2, 2, 2))), ss.SchemaError, "3 dimensions"),
        (lambda f: ss.Index.build(AXES, id="sku"), ss.OptionError, "without a table"),
        (lambda f: ss.Index.build(f, id="emb"), ss.OptionError, "holds the vectors"),
        (lambda f: ss.Index.build(f, id=["sku"]), ss.OptionError, "a column's name"),
        (lambda f: ss.Index.build(f.to_dict()), ss.SchemaError, "found dict"),
        (lambda f: ss.Index.build(f).search(f, where=pl.col("score") == "a"), ss.SchemaError, "does not fit"),
        (lambda f: ss.Index.build(f, metric="l2"), ss.OptionError, "'cosine', 'dot'"),
        (lambda f: ss.Index.build(f, recall=95), ss.OptionError, "at most 1"),
        (lambda f: ss.Index.build(f).search([1, 2, 3]), ss.SchemaError, "width 2; found 3"),
        (lambda f: ss.Index.build(f).search(f, threshold=90), ss.OptionError, "between -1 and 1"),
        (lambda f: ss.Index.build(f).search(f, k=0), ss.OptionError, "k must"),
        (lambda f: ss.Index.build(f).search(f, threshold=np.nan), ss.OptionError, "finite"),
        (lambda f: ss.Index.build(f).search(f, engine="gpu"), ss.OptionError, "engine"),
        (lambda f: ss.Index.build(f).search(f, where=pl.col("x") > 1), ss.SchemaError, "'sku', 'score'"),
        (lambda f: ss.Index.build(f).search(f, where=pl.col("score")), ss.SchemaError, "Boolean"),
        (lambda f: ss.Index.build(f).search(f, where="score > 1"), ss.OptionError, "expression"),
        (lambda f: ss.Index.build(f).search(f, max_hits="many"), ss.OptionError, "max_hits must be a whole number"),
        (lambda f: ss.Index.build(f).search([1, 0], exclude="a"), ss.OptionError, r"pass \['a'\]"),
        (lambda f: ss.Index.build(f).search(f, columns="score"), ss.SchemaError, "alias"),
        (lambda f: ss.Index.build(f).search(f, exclude=[0]), ss.OptionError, "one id per query"),
        (lambda f: ss.Index.build(f, id="sku").search_ids(["z"]), ss.DataError, "no id 'z'"),
        (lambda f: ss.Index.build(f, id="sku").remove([7]), ss.SchemaError, "should be String"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pl.DataFrame({"sku": ["a", "b", "c"], "emb": AXES, "score": [1, 2, 3]}))


@pytest.fixture(scope="module")
def shop():
    random = np.random.default_rng(0)
    price = pl.Series(random.integers(1000, size=3_000)).scatter(range(0, 3_000, 7), None)
    frame = pl.DataFrame({"sku": [f"s{n}" for n in range(3_000)], "emb": clustered(3_000), "price": price})
    frame = frame.with_columns(tenant=pl.col("price") % 5)
    index = ss.Index.build(frame[:2_900], id="sku")
    index.upsert(frame[2_900:])
    index.remove(frame["sku"][:40])
    return frame[40:], index


@each_engine
@pytest.mark.parametrize(
    "where",
    [pl.col("price") < 500, pl.col("price") == 3, pl.col("price") > pl.col("price").quantile(0.99), pl.lit(False)],
)
def test_a_filter_gives_the_best_of_the_rows_that_pass(shop, where, engine):
    frame, index = shop
    queries, passing = clustered(9, seed=1), frame.filter(where)
    hits = index.search(queries, k=5, where=where, columns=["price"], engine=engine)
    expected = brute_force(true_scores(queries, passing["emb"].to_numpy()), 5)
    assert hits.select("query", "id", "price").rows() == [
        (q, passing["sku"][r], passing["price"][r]) for q, r, _ in expected
    ]


def test_by_keeps_each_query_to_its_own_key(shop):
    index = shop[1]
    queries = pl.DataFrame({"emb": clustered(4, seed=1), "owner": pl.Series([3, None, 9, 0], dtype=pl.Int8)})
    hits = index.search(queries, k=4, by={"owner": "tenant"})
    expected = [index.search(queries[n], k=4, where=pl.col("tenant") == owner) for n, owner in ((0, 3), (3, 0))]
    assert hits["query"].to_list() == [0] * 4 + [3] * 4
    assert hits.drop("query").equals(pl.concat(expected).drop("query"))


@each_engine
def test_the_own_row_is_left_out_by_id(engine):
    frame = pl.DataFrame({"sku": ["a", "b", "c"], "emb": [[1, 0], [1, 0], [0, 1]]})
    index = ss.Index.build(frame, id="sku")
    assert index.search(frame, k=1, exclude="sku", engine=engine)["id"].to_list() == ["b", "a", "a"]
    assert index.search_ids(["b", "a", "b"], k=1, engine=engine)["id"].to_list() == ["a", "b", "a"]
    assert index.search_ids("b", k=2, include_self=True)["id"].to_list() == ["a", "b"]
    assert index.get("c").rows() == [("c", [0, 1])]


@pytest.mark.parametrize("polars_engine", ["in-memory", "streaming"])
def test_nearest_agrees_with_search(shop, polars_engine):
    frame, index = shop
    options = {"k": 3, "threshold": 0.8, "where": pl.col("price") < 300}
    queries = pl.concat([frame[:200], frame.clear(1), frame[200:300]]).select("emb").with_row_index("query")
    expression = pickle.loads(pickle.dumps(pl.col("emb").sim.nearest(index, **options)))
    plan = queries.lazy().select("query", near=expression)
    assert plan.collect_schema()["near"] == pl.List(pl.Struct({"id": pl.String, "score": pl.Float32}))
    near = plan.collect(engine=polars_engine)
    assert near["near"].is_null().arg_true().to_list() == [200]
    flat = near.filter(pl.col("near").list.len() > 0).explode("near").unnest("near")
    assert 0 < len(flat) < 900
    assert flat.rows() == index.search(queries, **options).drop("rank").rows()
    assert plan.head(0).collect(engine=polars_engine).schema == near.schema


def test_nearest_checks_widths_when_planned_and_ignores_later_updates():
    index = ss.Index.build(AXES)
    expression = pl.col("a").sim.nearest(index, k=1)
    with pytest.raises(ss.SchemaError, match="width 2; found 3"):
        pl.LazyFrame({"a": np.ones((1, 3))}).select(expression).collect_schema()
    index.remove(0)
    assert pl.DataFrame({"a": [[1, 0]]}).select(expression).item().to_list() == [{"id": 0, "score": 1.0}]
    assert pl.select(ss.sim([1, 0]).nearest(index, k=1)).item().to_list() == [{"id": 1, "score": 0.0}]


@pytest.mark.parametrize("undefined", [False, True])
def test_to_faiss_gives_the_same_answers(undefined):
    matrix, queries = clustered(500), clustered(20, seed=1)
    matrix[3] *= not undefined
    index = ss.Index.build(matrix)
    index.remove([0, 7])
    hits = index.search(queries, k=5)
    scores, labels = index.to_faiss().search(queries / np.linalg.norm(queries, axis=1, keepdims=True), 5)
    assert index.ids[labels.ravel()].to_list() == hits["id"].to_list()
    np.testing.assert_allclose(scores.ravel(), hits["score"], atol=1e-6)
    assert index.to_faiss().ntotal == 498 - undefined


@pytest.mark.parametrize(
    ("recipe", "labelled"),
    [("Flat", False), ("IDMap2,Flat", True), ("IVF4,Flat", False), ("IVF4,Flat", True), ("IDMap,IVF4,Flat", True)],
)
def test_from_faiss_keeps_labels_and_answers(recipe, labelled):
    matrix, queries = clustered(400), clustered(20, seed=1)
    theirs = faiss.index_factory(32, recipe, faiss.METRIC_INNER_PRODUCT)
    theirs.train(matrix)
    theirs.add_with_ids(matrix, np.arange(400)[::-1] * 7) if labelled else theirs.add(matrix)
    if "IVF" in recipe:
        faiss.extract_index_ivf(theirs).nprobe = 4
    labels = theirs.search(queries, 5)[1]
    index = ss.Index.from_faiss(theirs)
    theirs.reset()
    assert index.search(queries, k=5)["id"].to_list() == labels.ravel().tolist()


@pytest.mark.parametrize(
    ("theirs", "message"),
    [(faiss.IndexFlatL2(4), "inner-product"), (faiss.IndexHNSWFlat(4, 8), "IndexHNSWFlat"), ("x", "str")],
)
def test_from_faiss_refuses_other_kinds(theirs, message):
    with pytest.raises(ss.SchemaError, match=message):
        ss.Index.from_faiss(theirs)


def test_columns_are_names_taken_as_they_are_or_expressions_over_the_hits():
    index = ss.Index.build(pl.DataFrame({"emb": [[1.0, 0], [0, 1], [1, 1]], "*": ["x", "y", "z"], "n": [1, 2, 4]}))
    assert index.search([1, 0], k=2, columns="*").select(pl.nth(-1)).to_series().to_list() == ["x", "z"]
    hits = index.search([1, 0], k=2, columns=["n", pl.col("n").sum().alias("total")])
    assert hits["n", "total"].rows() == [(1, 5), (4, 5)]
    with pytest.raises(ss.SchemaError, match="columns are '\\*', 'n'"):
        index.search([1, 0], columns="__row_number__")


def test_memory_counts_the_codes_made_for_by():
    frame = pl.DataFrame({"emb": np.random.default_rng(0).normal(size=(2_000, 64)), "shop": np.arange(2_000) % 2})
    index = ss.Index.build(frame)
    before = index.nbytes
    index.search(frame, by="shop")
    assert index.nbytes - before >= 2_000 * (64 if instruction_set() else 4)


@pytest.mark.parametrize("options", [{"k": 5}, {"k": 500}, {"threshold": 0.3}, {"k": 3, "threshold": 0.5}])
def test_distinct_gives_the_best_row_of_each_of_the_best_documents(options):
    random, matrix = np.random.default_rng(0), clustered(3_000, 8)
    matrix[:1_000] = matrix[0] + 0.01 * random.normal(size=(1_000, 8))  # one document crowds out the others
    docs = [0] * 1_000 + [None if doc < 3 else int(doc) for doc in random.integers(100, size=2_000)]
    frame = pl.DataFrame({"sku": range(3_000), "doc": docs, "shop": random.integers(2, size=3_000), "emb": matrix})
    index = ss.Index.build(frame[:2_900], id="sku")
    index.upsert(frame[2_900:])
    index.remove(1)
    queries = frame[[0, 2, 1_500, 2_950]]
    found = index.search(queries, distinct="doc", where=pl.col("sku") % 7 > 0, by="shop", exclude="sku", **options)

    expected = []
    for number, query in enumerate(queries.iter_slices(1)):
        where = (pl.col("sku") % 7 > 0) & (pl.col("shop") == query["shop"][0]) & (pl.col("sku") != query["sku"][0])
        best = {}
        for row, score in index.search(query, threshold=options.get("threshold", -1), where=where)[
            "id", "score"
        ].rows():
            best.setdefault(f"alone {row}" if docs[row] is None else docs[row], (row, score))
        expected += [(number, *hit, rank) for rank, hit in enumerate(list(best.values())[: options.get("k")], 1)]
    assert found.rows() == expected


def test_distinct_takes_several_columns_and_counts_documents_against_the_limit():
    frame = pl.DataFrame({"query": [1, 1, 1, 2], "*": ["a", "a", "b", "a"], "emb": [[1, n] for n in range(4)]})
    index = ss.Index.build(frame)
    assert index.search([1, 0], distinct=["query", "*"], max_hits=3)["id"].to_list() == [0, 2, 3]
    assert index.search([1, 0], np.int32(2**30), distinct="*", columns=pl.lit(7).alias("n"))["n"].to_list() == [7, 7]
    with pytest.raises(ss.LimitError):
        index.search([1, 0], distinct=["query", "*"], max_hits=2)
    with pytest.raises(ss.SchemaError, match="no column 'doc'"):
        index.search([1, 0], distinct="doc")


def test_a_filter_is_remembered_only_while_its_answer_cannot_change():
    index, wanted = ss.Index.build(pl.DataFrame({"n": range(4), "emb": np.eye(4)})), {0}
    by_function = pl.col("n").map_elements(wanted.__contains__, return_dtype=pl.Boolean)
    assert index.search(np.ones(4), where=by_function)["id"].to_list() == [0]
    wanted.add(2)
    assert index.search(np.ones(4), where=by_function)["id"].to_list() == [0, 2]
    assert len({index.search(np.ones(4), where=pl.col("n").shuffle() == 0)["id"].item() for _ in range(40)}) > 1

    largest = pl.col("n") == pl.col("n").max()
    assert index.snapshot.passing(largest) is index.snapshot.passing(pl.col("n") == pl.col("n").max())
    assert [index.remove(where=largest), index.remove(where=largest)] == [1, 1]
    assert index.ids.to_list() == [0, 1]
    for options in ({}, {"ids": 0, "where": largest}):
        with pytest.raises(ss.OptionError, match="either"):
            index.remove(**options)


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_one_float32_vector_is_read_like_any_other(metric, caplog):
    matrix = clustered(50)
    index, spaced = ss.Index.build(matrix, metric=metric), np.repeat(matrix[3], 2)[::2]
    for query in (matrix[3], matrix[3:4], spaced, matrix[3] * 1e30, matrix[3] * np.nan):
        hits = index.search(query)
        assert hits.schema == {"query": pl.Int64, "id": pl.Int64, "score": pl.Float32, "rank": pl.UInt32}
        assert hits.equals(index.search(query.astype(np.float64)))
    assert caplog.text.count("1 undefined row") == 2


def test_a_result_that_cannot_fit_is_refused_before_searching(monkeypatch):
    frame = pl.DataFrame({"emb": clustered(30_000, 4)})
    index = ss.Index.build(frame)
    assert len(index.search(frame, k=30_000, where=pl.lit(False))) == 0
    monkeypatch.setattr("simsearch.search.run.search", None)
    with pytest.raises(ss.LimitError, match="more than 50,000,000 hits"):
        index.search(frame, k=30_000)
    with pytest.raises(ss.LimitError, match="smaller k"):
        frame.lazy().select(pl.col("emb").sim.nearest(index, k=30_000)).collect()
