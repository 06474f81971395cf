"""join, pairs and dedupe on other sizes, widths and types, beside the same steps written with FAISS and Polars."""

import logging
from functools import partial

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas
from benchmarks.suite_pairing import DUPLICATE, ROUNDING, frame_of, ours

NAME = "FAISS and Polars, best BLAS"


def vectors(rows, width, seed):
    """Return WordNet vectors; for another width, or more rows than it has, sums of two through a random layer."""
    glosses, random = datasets.wordnet(), np.random.default_rng(seed)
    if width == glosses.shape[1] and rows <= len(glosses):
        return glosses[random.choice(len(glosses), rows, replace=False)]
    layer = np.random.default_rng(0).normal(size=(glosses.shape[1], width)).astype(np.float32)
    mapped = glosses[: 10 * rows] @ layer
    return sum(mapped[random.integers(len(mapped), size=rows)] for _ in range(2))


def as_type(dtype):
    return lambda frame: frame.with_columns(pl.col("emb").cast(dtype))


def with_nulls(frame):
    logging.getLogger("simsearch").setLevel(logging.ERROR)
    return frame.with_columns(pl.when(pl.col("id") % 100 > 0).then(pl.col("emb").arr.to_list()))


def in_chunks(frame):
    return pl.concat(list(frame.with_columns(pl.format("product {}", "id").alias("id")).iter_slices(10)), rechunk=False)


def as_int8(frame):
    return frame_of((frame["emb"].to_numpy() * 300).astype(np.int8))


def with_copies(frame):
    return frame_of(frame["emb"].to_numpy()[np.random.default_rng(0).integers(len(frame) // 100, size=len(frame))])


def from_e5(frame):
    return frame_of(datasets.e5()[: len(frame)] if len(frame) > 1_000 else datasets.e5()[-len(frame) :])


def for_faiss(frame, unit=True):
    """Return the rows that have a vector, and their matrix."""
    import faiss

    frame = frame.drop_nulls("emb") if frame["emb"].has_nulls() else frame
    column = frame["emb"]
    column = column.list.to_array(len(column[0])) if column.dtype == pl.List else column
    matrix = np.array(column.to_numpy(), np.float32, order="C", copy=unit or None)
    if unit:
        faiss.normalize_L2(matrix)
    return frame, matrix


def faiss_join(left, right, k, by_distance=False):
    import faiss

    (left, queries), (right, corpus) = (for_faiss(side, not by_distance) for side in (left, right))
    metric = faiss.METRIC_L2 if by_distance else faiss.METRIC_INNER_PRODUCT
    scores, rows = faiss.knn(queries, corpus, min(k, len(corpus)), metric)
    ids = {"id": left["id"][np.repeat(np.arange(len(left)), rows.shape[1])], "id_right": right["id"][rows.ravel()]}
    return pl.DataFrame({**ids, "score": np.sqrt(scores.ravel()) if by_distance else scores.ravel()})


def faiss_pairs(frame, k):
    hits = faiss_join(frame, frame, k + 1).filter(pl.col("id") != pl.col("id_right"))
    pairs = hits.select("score", a=pl.min_horizontal("id", "id_right"), b=pl.max_horizontal("id", "id_right"))
    return pairs.unique(["a", "b"]).sort("score", descending=True)


def faiss_dedupe(frame):
    import faiss

    frame, matrix = for_faiss(frame)
    index = faiss.IndexFlatIP(matrix.shape[1])
    index.add(matrix)
    limits, _scores, rows = index.range_search(matrix, DUPLICATE)
    queries, partners = np.repeat(np.arange(len(matrix)), np.diff(limits).astype(int)), [None] * len(matrix)
    for later, earlier in zip(queries[rows < queries].tolist(), rows[rows < queries].tolist(), strict=True):
        if partners[earlier] is None:
            partners[later] = earlier
    return frame.with_columns(duplicate_of=pl.Series(partners, dtype=pl.Int64))


def same_scores(ours, theirs):
    np.testing.assert_allclose(theirs, ours, rtol=ROUNDING, atol=ROUNDING)
    return f"the same {len(ours):,} scores"


def same_quantiles(ours, theirs):
    """A tie at a row's last place can add or drop a pair."""
    assert abs(len(ours) - len(theirs)) <= 1e-3 * len(ours)
    np.testing.assert_allclose(*(np.quantile(each, np.linspace(0, 1, 101)) for each in (ours, theirs)), atol=1e-3)
    return f"{len(theirs):,} pairs"


def same_duplicates(ours, theirs):
    assert ours == theirs
    return f"the same {len(ours):,} duplicates"


def case(work, simsearch, peer, answer, compare):
    contenders = [Contender("simsearch", simsearch, answer, ours=True), Contender(NAME, peer, answer, env=best_blas())]
    return Case(work, contenders, compare)


def scores(result):
    return result["score"].to_numpy()


def join_case(left_rows, right_rows, remark="", *, width=384, k=5, change=lambda frame: frame, by_distance=False):
    def tables():
        return [change(frame_of(vectors(rows, width, seed))) for seed, rows in ((1, left_rows), (2, right_rows))]

    def simsearch():
        import simsearch as ss

        return ours("join", *tables(), k=k, measure=ss.Euclidean() if by_distance else None)

    work = f"join, k = {k:,}, {left_rows:,} x {right_rows:,}, width {width:,}" + f", {remark}" * bool(remark)
    return case(work, simsearch, lambda: partial(faiss_join, *tables(), k, by_distance), scores, same_scores)


def pairs_case(rows, k):
    def table():
        return frame_of(vectors(rows, 384, 1))

    return case(
        f"pairs, k = {k}, {rows:,} rows",
        lambda: ours("pairs", table(), k=k, id="id"),
        lambda: partial(faiss_pairs, table(), k),
        scores,
        same_quantiles,
    )


def with_near_copies(frame):
    matrix = frame["emb"].to_numpy().copy()
    matrix[::10] = matrix[1::10] + 0.2 * matrix[::10]
    return frame_of(matrix)


def dedupe_case(rows, remark="", *, change=with_near_copies):
    def table():
        return change(frame_of(vectors(rows, 384, 1)))

    return case(
        f"dedupe, {rows:,} rows" + f", {remark}" * bool(remark),
        lambda: ours("dedupe", table(), threshold=DUPLICATE, id="id"),
        lambda: partial(faiss_dedupe, table()),
        lambda result: result.drop_nulls("duplicate_of")["id"].to_list(),
        same_duplicates,
    )


def cases():
    return [
        join_case(1, 1_000),
        join_case(1_000, 1_000),
        join_case(1, 1_000_000, width=100),
        join_case(200, 1_000_000, width=100),
        join_case(1_000_000, 200, width=100),
        join_case(1_000, 30_000, width=3),
        join_case(1_000, 20_000, width=768, k=1),
        join_case(500, 10_000, width=3072),
        join_case(1_000, 30_000, k=1_000),
        join_case(1_000, 30_000, "List, 1% nulls", change=with_nulls),
        join_case(1_000, 30_000, "float16", change=as_type(pl.Array(pl.Float16, 384))),
        join_case(1_000, 30_000, "float64", change=as_type(pl.Array(pl.Float64, 384))),
        join_case(1_000, 30_000, "int8", change=as_int8),
        join_case(1_000, 30_000, "string ids, 3,000 chunks", change=in_chunks),
        join_case(1_000, 28_000, "e5-small-v2", change=from_e5),
        join_case(1_000, 30_000, "Euclidean", width=100, by_distance=True),
        pairs_case(1_000, 100),
        pairs_case(10_000, 1),
        pairs_case(10_000, 100),
        dedupe_case(100),
        dedupe_case(1_000),
        dedupe_case(10_000, "100 copies of each", change=with_copies),
        dedupe_case(10_000, "e5-small-v2", change=from_e5),
    ]
