import pickle

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.search.reference import clustered, each_engine

ROWS, TARGET = 30_000, 0.9


def unit(matrix):
    return matrix / np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)


def vectors(rows, seed):
    return clustered(rows, seed=seed, noise=1.0)


def recall_of(index, queries, where=None, **options):
    """Judge the first 300 queries' hits by float64 brute force. A tie with a true hit counts."""
    frame = index.to_frame() if where is None else index.to_frame().filter(where)
    hits = index.search(queries, where=where, **options).filter(pl.col("query") < 300)
    scores = unit(queries[:300]) @ unit(frame["emb"].to_numpy()).T
    rows = hits["id"].replace_strict(frame["sku"], pl.int_range(len(frame), eager=True)).to_numpy()
    np.testing.assert_allclose(hits["score"], scores[hits["query"].to_numpy(), rows], atol=1e-6)
    k = options.get("k")
    least = np.partition(scores, -k)[:, -k] if k else np.full(300, options["threshold"])
    true = np.minimum((scores >= least[:, None]).sum(axis=1), k or len(frame))
    found = np.bincount(hits["query"], hits["score"].to_numpy() >= least[hits["query"]] - 1e-6, 300)
    return (found[true > 0] / true[true > 0]).mean()


def frame_of(matrix, first=0):
    return pl.DataFrame({"sku": range(first, first + len(matrix)), "emb": matrix, "side": matrix[:, 0]})


@pytest.fixture(scope="module")
def index():
    return ss.Index.build(frame_of(vectors(ROWS, 0)), id="sku", recall=TARGET)


@pytest.mark.parametrize("options", [{"k": 1}, {"k": 10}, {"k": 100}, {"threshold": 0.6}, {"threshold": 0.7}])
def test_unseen_queries_reach_the_target_without_being_exact(index, options):
    assert TARGET - 0.02 <= recall_of(index, vectors(300, 1), **options) < 1


def test_the_index_reports_what_it_measured(index):
    queries = vectors(300, 1)
    assert TARGET <= index.recall < 0.97
    assert index.measure_recall(queries) == pytest.approx(recall_of(index, queries, k=10), abs=0.002)
    assert f"inverted lists at recall {index.recall:.3f}" in repr(index)


@pytest.mark.parametrize("query_count", [300, 4_000])
@pytest.mark.parametrize("where", [pl.col("sku") % 2 == 0, pl.col("side") > 1])
def test_recall_holds_under_filters(index, where, query_count):
    assert recall_of(index, vectors(query_count, 1), where=where, k=10) >= TARGET - 0.01


def test_five_passing_rows_are_all_found(index):
    hits = index.search(vectors(4_000, 1), k=5, where=pl.col("sku") % 6_000 == 0)
    assert hits["id"].value_counts().sort("id").rows() == [(sku, 4_000) for sku in range(0, ROWS, 6_000)]


@each_engine
def test_short_results_are_refilled(index, engine, monkeypatch):
    monkeypatch.setattr(index.snapshot.segments[0].corpus.lists, "probes", lambda k, threshold: 1)
    assert len(index.search(vectors(50, 1), k=100, engine=engine)) == 5_000


def test_recall_holds_with_many_duplicates():
    distinct = vectors(22_000, 0)
    matrix = np.concatenate([distinct, np.repeat(distinct[:100], 150, axis=0), distinct + np.float32(1e-4)])
    index = ss.Index.build(frame_of(matrix), id="sku", recall=TARGET)
    assert TARGET - 0.01 <= recall_of(index, vectors(300, 1), k=10) < 1


def test_recall_holds_after_heavy_updates(index):
    index = pickle.loads(pickle.dumps(index))
    index.remove(range(0, ROWS, 6))
    assert recall_of(index, vectors(300, 1), k=100) >= TARGET - 0.01
    for step in range(5):  # the new rows are about other topics
        index.upsert(frame_of(-vectors(5_000, 2 + step), first=5_000 * step))
    assert recall_of(index, -vectors(300, 1), k=10) >= TARGET - 0.01


def test_a_sample_tunes_for_queries_unlike_the_corpus(index):
    strange = np.random.default_rng(1).normal(size=(1_300, 32))
    tuned = ss.Index.build(frame_of(vectors(ROWS, 0)), id="sku", recall=TARGET, sample=strange[300:])
    assert recall_of(index, strange[:300], k=10) < TARGET - 0.01 <= recall_of(tuned, strange[:300], k=10)


def test_a_small_index_is_exact():
    index = ss.Index.build(np.eye(3), recall=0.9)
    assert (index.recall, index.search([1, 0.5, 0])["id"].to_list()) == (1.0, [0, 1, 2])


def test_lists_survive_a_save_and_export_to_faiss(index, tmp_path):
    queries = vectors(300, 1)
    index.save(tmp_path)
    loaded, hits = ss.Index.load(tmp_path), index.search(queries)
    assert loaded.recall == index.recall
    assert loaded.search(queries).equals(hits)
    labels = index.to_faiss().search(unit(queries).astype(np.float32), 10)[1]
    assert (labels.ravel() == hits["id"].to_numpy()).mean() > 0.9
