from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import simsearch as ss


def cosines(a, b):
    a, b = (np.asarray(side, np.float64) for side in (a, b))
    with np.errstate(invalid="ignore"):
        a, b = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (a, b))
    return (a[:, None] * b).sum(axis=2)


def tables(seed, anchor_count=60, corpus_count=400, width=12):
    """Clustered vectors with copies, scaled copies, zero rows, repeated texts and overlapping ids."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=([2, 7, 40][seed % 3], width))
    classes = random.integers(len(centres), size=anchor_count + corpus_count)
    vectors = (centres[classes] + 0.6 * random.normal(size=(len(classes), width))).astype(np.float32)
    for scale in (1, 4):
        vectors[random.integers(len(classes), size=80)] = scale * vectors[random.integers(len(classes), size=80)]
    vectors[random.integers(len(classes), size=[3, 150][seed % 2])] = vectors[0]
    vectors[random.integers(len(classes), size=6)] = 0
    texts = [None if number < 20 else f"text {number}" for number in random.integers(600, size=len(classes))]
    frame = pl.DataFrame({"emb": vectors, "class": classes, "text": texts})
    frame = frame.with_columns(pl.col("class").cast(pl.String))
    frame[random.integers(len(classes), size=10), "class"] = None
    anchors, corpus = (
        side.with_columns(id=pl.Series(random.permutation(len(side))))
        for side in (frame[:anchor_count], frame[anchor_count:])
    )
    nearest = np.argsort(-cosines(anchors["emb"], corpus["emb"]), axis=1)
    listed = [
        (anchor, corpus["id"][int(row)])
        for anchor, rows in zip(anchors["id"], nearest, strict=True)
        for row in random.choice(rows[: random.choice([4, 60, 300])], random.choice([0, 1, 2, 70]))
    ]
    return anchors, corpus, pl.DataFrame(listed, ["anchor", "positive"], orient="row")


def brute_force(anchors, corpus, positives, *, n=3, skip=0, text=None, copy_threshold=0.999999, **bounds):
    """Return (anchor, candidate, label, score) for each anchor's positives, then its negatives."""
    scores, among = cosines(anchors["emb"], corpus["emb"]), cosines(corpus["emb"], corpus["emb"])
    ids, texts, classes = (np.array(corpus[name].to_list()) for name in ("id", "text", "class"))
    result = []
    for anchor, score in zip(anchors.iter_rows(named=True), scores, strict=True):
        if positives is None:
            positive = (classes == anchor["class"]) & (anchor["class"] is not None)
        else:
            positive = np.isin(ids, positives.filter(anchor=anchor["id"])["positive"])
        own_copy = score >= copy_threshold
        barred = positive | (among[positive] >= copy_threshold).any(axis=0)
        if text:
            own_copy |= (texts == anchor["text"]) & (anchor["text"] is not None)
            barred |= [each is not None and each in texts[positive] for each in texts]
        order = [row for row in np.argsort(-score, kind="stable") if np.isfinite(score[row])]
        shown = [row for row in order if positive[row]]
        if positives is None:
            shown, barred = [row for row in shown if not own_copy[row]][:1], barred | np.equal(classes, None)
        weakest = min(score[shown], default=0)
        barred |= own_copy | (score < bounds.get("min_score", -2)) | (score > bounds.get("max_score", 2))
        barred |= score > weakest - bounds.get("margin", -3)
        if "relative_margin" in bounds:
            barred |= score > weakest - abs(weakest) * bounds["relative_margin"]
        negatives = [row for row in order if not barred[row]][skip : skip + n] if shown else []
        result += [(anchor["id"], ids[row], int(positive[row]), score[row]) for row in shown + negatives]
    return result


def mine(anchors, corpus, positives, **options):
    source = {"label": "class"} if positives is None else {"positives": positives}
    return ss.mine_negatives(anchors, corpus, on="emb", id="id", **source, **options)


OPTIONS = [
    {},
    {"n": 7, "skip": 2, "text": "text"},
    {"margin": 0.05},
    {"relative_margin": 0.2, "margin": 0.02, "min_score": -0.2},
    {"max_score": -0.1, "text": "text"},
    {"copy_threshold": 0.9},
    {"n": 1000},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_brute_force_agrees(seed, by_class, options):
    anchors, corpus, positives = tables(seed)
    positives = None if by_class else positives
    expected = brute_force(anchors, corpus, positives, **options)
    found = mine(anchors, corpus, positives, output="pairs", details=True, **options)
    names = ["anchor_id", "candidate_id"] if "text" in options else ["anchor", "candidate"]
    assert found[[*names, "label"]].rows() == [row[:3] for row in expected]
    np.testing.assert_allclose(found["score"], [row[3] for row in expected], atol=1e-6)


@pytest.mark.parametrize("options", [*OPTIONS[:5], {"sample_from": 9}], ids=str)
@pytest.mark.parametrize("by_class", [False, True])
def test_files_read_in_blocks_give_the_same_result(tmp_path, by_class, options):
    anchors, corpus, positives = tables(1)
    positives = None if by_class else positives
    corpus.write_parquet(tmp_path / "corpus.parquet", row_group_size=64)
    out = tmp_path / "triplets.parquet"
    written = mine(anchors.lazy(), tmp_path / "corpus.parquet", positives, memory="40kB", out=out, **options)
    expected = mine(anchors, corpus, positives, **options)
    assert written == len(expected) > 0
    assert pl.read_parquet(out).equals(expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus.parquet", "triplets.parquet"]


def test_triplets_have_each_positive_with_each_negative():
    anchors, corpus, positives = tables(0)
    pairs = mine(anchors, corpus, positives, output="pairs")
    positive, negative = (
        pairs.filter(label=label).select(
            "anchor", pl.col("candidate").alias(role), pl.col("score").alias(f"{role}_score")
        )
        for label, role in ((1, "positive"), (0, "negative"))
    )
    triplets = mine(anchors, corpus, positives)
    assert triplets.columns == ["anchor", "positive", "negative", "positive_score", "negative_score"]
    assert triplets.equals(positive.join(negative, on="anchor", maintain_order="left_right")[triplets.columns])


def test_sampling_is_seeded_even_and_within_the_pool():
    anchors, corpus, positives = tables(2, anchor_count=400)

    def negatives(**options):
        return mine(anchors, corpus, positives, output="pairs", skip=1, **options).filter(label=0)

    pool = negatives(n=6).with_columns(rank=pl.int_range(pl.len()).over("anchor"))
    drawn = negatives(n=2, sample_from=6, seed=1)
    assert drawn.equals(negatives(n=2, sample_from=6, seed=1))
    assert not drawn.equals(negatives(n=2, sample_from=6, seed=2))
    counts = np.bincount(drawn.join(pool, on=["anchor", "candidate"])["rank"])
    assert counts.sum() == len(drawn) == len(pool) / 3
    np.testing.assert_allclose(counts, len(drawn) / 6, rtol=0.3)


QUERIES = pl.DataFrame({"qid": ["007", "7"], "q": [[1.0, 0.0], [0.0, 1.0]], "question": ["east", "north"]})
PRODUCTS = pl.DataFrame(
    {"sku": [2**64 - 1, 1, 2, 3, 4], "v": [[9.0, 1.0 + row] for row in range(5)], "name": list("abcde")},
    schema_overrides={"sku": pl.UInt64},
)
KNOWN = pl.DataFrame({"sku": pl.Series([2**64 - 1, 1, 2], dtype=pl.UInt64), "qid": "007"})
SIDES = {"anchor_on": "q", "corpus_on": "v", "anchor_id": "qid", "corpus_id": "sku"}


def test_it_looks_past_the_positives_and_names_the_anchors_that_fall_short(caplog):
    found = ss.mine_negatives(QUERIES, PRODUCTS, KNOWN, n=3, **SIDES)
    assert found[:, :3].rows() == [("007", positive, negative) for positive in KNOWN["sku"] for negative in (3, 4)]
    skipped, short = caplog.records
    assert (skipped.skipped_anchors.to_list(), short.short_anchors.to_list()) == (["7"], ["007"])
    assert short.getMessage() == "1 of 2 anchors has fewer than 3 negatives: '007'"


def test_positives_can_come_from_a_csv_file(tmp_path):
    KNOWN.write_csv(tmp_path / "known.csv")
    from_file = ss.mine_negatives(QUERIES, PRODUCTS, tmp_path / "known.csv", **SIDES)
    assert from_file.equals(ss.mine_negatives(QUERIES, PRODUCTS, KNOWN, **SIDES))


def test_texts_come_alone_as_a_trainer_wants_them():
    options = {"anchor_text": "question", "corpus_text": "name", "n": 1, **SIDES}
    triplets = ss.mine_negatives(QUERIES, PRODUCTS, KNOWN[:1], **options)
    assert triplets.to_dicts() == [{"anchor": "east", "positive": "a", "negative": "b"}]
    pairs = ss.mine_negatives(QUERIES, PRODUCTS, KNOWN[:1], output="pairs", **options)
    assert (pairs.columns, pairs.rows()) == (["anchor", "candidate", "label"], [("east", "a", 1), ("east", "b", 0)])


def test_bounds_are_inclusive_and_ids_default_to_row_numbers():
    corpus = np.array([[1.0, 0.1], [4, 3], [3, 4], [0, 1]])
    known = pl.DataFrame({"x": [0], "y": [0]}, {"x": pl.UInt8, "y": pl.UInt64})
    options = {"positive_columns": ("x", "y"), "min_score": 0.6, "max_score": 0.8}
    assert ss.mine_negatives(np.array([[1.0, 0.0]]), corpus, known, **options)["negative"].to_list() == [1, 2]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["0", "1"]), pl.Int8, pl.Float64])
def test_one_table_can_be_both_sides(dtype):
    frame = tables(0)[1].with_columns(pl.col("class").cast(dtype))
    found = mine(frame, None, None, output="pairs")
    assert found[:, :3].rows() == [row[:3] for row in brute_force(frame, frame, None)]


def test_a_projection_is_applied_first():
    anchors, corpus, positives = tables(0)
    model = ss.Projection(np.eye(12, 8, dtype=np.float32))
    cut = (side.with_columns(pl.col("emb").arr.to_list().list.head(8)) for side in (anchors, corpus))
    assert mine(anchors, corpus, positives, measure=model).equals(mine(*cut, positives))


@pytest.mark.parametrize("by_class", [False, True])
def test_nothing_to_mine_gives_an_empty_table(by_class):
    anchors, corpus, positives = tables(0)
    empty = mine(anchors, corpus, positives).clear()
    no_vectors = corpus.with_columns(emb=pl.lit(None, pl.List(pl.Float32)))
    for sides in ((anchors.clear(), corpus), (anchors, corpus.clear()), (anchors, no_vectors), (no_vectors, corpus)):
        found = mine(*sides, None if by_class else positives.clear(), text=None, margin=0.1)
        assert (found.schema, len(found)) == (empty.schema, 0)


def test_undefined_rows_are_counted(caplog):
    anchors, corpus, positives = tables(0)
    mine(anchors, corpus, positives)
    zero_rows = sum(int((~side["emb"].to_numpy().any(axis=1)).sum()) for side in (anchors, corpus))
    assert sum(getattr(record, "undefined_rows", 0) for record in caplog.records) == zero_rows > 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"positives": KNOWN.with_columns(qid=pl.lit("8"))},
            ss.DataError,
            "'8' at row 0, which is no id of the anchors",
        ),
        ({"positives": KNOWN.with_columns(sku=None)}, ss.DataError, "None at row 0"),
        ({"positives": KNOWN.with_columns(qid=7)}, ss.SchemaError, "cast one"),
        ({"positives": KNOWN.rename({"qid": "query"})}, ss.SchemaError, "positive_columns"),
        ({"positives": None}, ss.OptionError, "either"),
        ({"label": "name"}, ss.OptionError, "not both"),
        ({"corpus": pl.concat([PRODUCTS, PRODUCTS])}, ss.DataError, "sku"),
        ({"corpus": PRODUCTS.with_columns(v=[1.0, 2.0, 3.0])}, ss.SchemaError, "one width"),
        ({"anchor_text": "question"}, ss.OptionError, "both sides"),
        ({"text": "name"}, ss.SchemaError, "no column 'name'"),
        ({"n": 0}, ss.OptionError, "n must"),
        ({"sample_from": 2}, ss.OptionError, "at least 3"),
        ({"min_score": 0.5, "max_score": 0.4}, ss.OptionError, "above max_score"),
        ({"relative_margin": 5}, ss.OptionError, "5% is 0.05"),
        ({"corpus_id": None, "positive_columns": ("qid", "sku")}, ss.DataError, "ids are row numbers"),
        ({"measure": ss.TripletLoss()}, ss.OptionError, "one score for two vectors"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        ss.mine_negatives(**{"anchors": QUERIES, "corpus": PRODUCTS, "positives": KNOWN, **SIDES, **changes})


@pytest.mark.parametrize("options", [{}, {"n": 30, "text": "text"}], ids=str)
def test_a_large_class_is_searched_past(options):
    anchors, corpus, _positives = tables(0, anchor_count=120, corpus_count=900)
    apart = pl.Series(np.eye(2, 12) * 9, dtype=pl.Array(pl.Float32, 12)).gather
    anchors, corpus = (
        side.with_columns(pl.col("emb") + apart(side["class"].cast(int).fill_null(0))) for side in (anchors, corpus)
    )
    found = mine(anchors, corpus, None, output="pairs", details=True, **options)
    names = ["anchor_id", "candidate_id"] if "text" in options else ["anchor", "candidate"]
    assert found[names].rows() == [row[:2] for row in brute_force(anchors, corpus, None, **options)]


@pytest.mark.parametrize("by_class", [False, True])
def test_an_index_serves_as_the_corpus(by_class):
    anchors, corpus, positives = tables(1)
    positives = None if by_class else positives
    index = ss.Index.build(pl.concat([corpus[:9].with_columns(pl.col("id") + 1000), corpus]), id="id")
    index.remove(corpus["id"][:9] + 1000)
    assert mine(anchors, index, positives, text="text").equals(mine(anchors, corpus, positives, text="text"))


@pytest.mark.parametrize("by_class", [False, True])
def test_by_mines_each_key_apart_on_any_executor(by_class):
    anchors, corpus, _positives = tables(2)
    anchors, corpus = (side.with_columns(key=pl.col("id") % 2) for side in (anchors, corpus))
    is_original = ss.dedupe(corpus, threshold=0.999)["duplicate_of"].is_null()
    corpus = corpus.filter(is_original)  # a copy of a positive is barred whatever its key
    positives = (
        None
        if by_class
        else anchors.join(corpus, on="key", suffix="_b").group_by(anchor="id").agg(positive=pl.col("id_b").min())
    )
    with ThreadPoolExecutor(2) as pool:
        found = mine(anchors, corpus, positives, by="key", copy_threshold=0.9999, memory="40kB", executor=pool)
    apart = []
    for key in (0, 1):
        own = None if by_class else positives.filter(pl.col("anchor") % 2 == key)
        apart.append(mine(anchors.filter(key=key), corpus.filter(key=key), own, copy_threshold=0.9999))
    assert len(found)
    assert found.sort("anchor", maintain_order=True).equals(pl.concat(apart).sort("anchor", maintain_order=True))


@pytest.mark.parametrize(
    "measure", [ss.Euclidean(), ss.Manhattan(), ss.Dot(3), ss.Bilinear.random(6, activation="tanh")], ids=repr
)
@pytest.mark.parametrize("by_class", [False, True])
def test_any_measure_can_mine_with_a_margin(measure, by_class):
    random = np.random.default_rng(0)
    anchors, corpus = (
        pl.DataFrame({"id": range(rows), "emb": random.normal(size=(rows, 6)) / 2, "class": np.arange(rows) % 30})
        for rows in (30, 300)
    )
    positives = None if by_class else pl.DataFrame({"anchor": range(30), "positive": range(30)})
    found = mine(anchors, corpus, positives, measure=measure, margin=0.1, n=2, output="pairs")
    sign, expected = 1 if measure.higher_is_closer else -1, []
    for anchor, scores in enumerate(sign * measure(anchors["emb"].to_numpy()[:, None], corpus["emb"].to_numpy())):
        is_positive = np.arange(300) % (30 if by_class else 300) == anchor
        order = np.argsort(-scores)
        shown = order[is_positive[order]][0]
        negatives = order[~is_positive[order] & (scores[order] <= scores[shown] - 0.1)][:2]
        expected += [(anchor, row, sign * scores[row]) for row in (shown, *negatives)]
    assert found[:, :2].rows() == [row[:2] for row in expected]
    np.testing.assert_allclose(found["score"], [row[2] for row in expected], atol=1e-5)


def test_a_vast_result_is_refused():
    anchors, corpus, positives = tables(0)
    count = len(mine(anchors, corpus, positives))
    assert len(mine(anchors, corpus, positives, max_pairs=count)) == count
    with pytest.raises(ss.LimitError, match="max_pairs"):
        mine(anchors, corpus, positives, max_pairs=count - 1)


def test_a_crowd_of_copies_gives_its_first_rows():
    corpus = np.repeat([[1.0, 1.0], [1.0, 2.0]], 50_000, axis=0)
    mined = ss.mine_negatives(np.array([[1.0, 0.0]]), corpus, pl.DataFrame({"anchor": [0], "positive": [7]}))
    assert mined["negative"].to_list() == [50_000, 50_001, 50_002]


def test_columns_named_like_patterns():
    frame = pl.DataFrame({"^a$": ["p", "q", "r"], "^b$": [1.0, 1.0, 2.0], "emb": np.eye(3)})
    assert ss.mine_negatives(frame, text="^a$", label="^b$", n=1).rows() == [("p", "q", "r"), ("q", "p", "r")]
