import pickle
from contextlib import contextmanager
from unittest import mock

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.search.reference import clustered

ROWS, TARGET = 30_000, 0.9
SEARCHES = [{"k": 1}, {"k": 10}, {"k": 100}, {"k": 400}, {"threshold": 0.5}, {"threshold": 0.6}, {"threshold": 0.7}]


def unit(matrix):
    return matrix / np.linalg.norm(matrix.astype(np.float64), axis=-1, keepdims=True)


def vectors(rows, seed):
    return clustered(rows, seed=seed, noise=1.0)


def frame_of(matrix, first=0):
    return pl.DataFrame({"sku": range(first, first + len(matrix)), "emb": matrix, "side": matrix[:, 0]})


def build(matrix, recall=TARGET, **options):
    return ss.Index.build(frame_of(matrix), id="sku", recall=recall, **options)


@contextmanager
def lists_only():
    """An exact search would reach any target."""
    from simsearch.search import run

    def unless_small(corpus, request, search_exactly=run.search_exactly):
        assert len(corpus.rows) < 20_000, "a segment that should use its lists was searched exactly"
        return search_exactly(corpus, request)

    with mock.patch.object(run, "search_exactly", unless_small):
        yield


def recall_of(index, queries, where=None, **options):
    """Judge the hits by float64 brute force. A tie with a true hit counts."""
    frame = index.to_frame() if where is None else index.to_frame().filter(where)
    with lists_only():
        hits = index.search(queries, where=where, **options)
    scores = (unit(queries) if index.metric == "cosine" else queries) @ frame["emb"].to_numpy().astype(np.float64).T
    rows = hits["id"].replace_strict(frame["sku"], pl.int_range(len(frame), eager=True)).to_numpy()
    tolerance = 1e-6 * np.abs(scores).max()
    np.testing.assert_allclose(hits["score"], scores[hits["query"].to_numpy(), rows], atol=tolerance)
    assert hits.equals(
        hits.sort("query", -pl.col("score"), pl.Series(rows)).unique(["query", "id"], maintain_order=True)
    )
    k = options.get("k")
    assert k is None or len(hits) == k * len(queries)
    least = np.partition(scores, -k)[:, -k] if k else np.full(len(queries), options["threshold"])
    true = np.minimum((scores >= least[:, None]).sum(axis=1), k or len(frame))
    found = np.bincount(hits["query"], hits["score"].to_numpy() >= least[hits["query"]] - tolerance, len(queries))
    return (found[true > 0] / true[true > 0]).mean()


@pytest.fixture(scope="module")
def index():
    return build(vectors(ROWS, 0))


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_unseen_queries_reach_the_target_without_finding_everything(index, options):
    assert TARGET - 0.01 <= recall_of(index, vectors(400, 1), **options) < 0.995


@pytest.mark.parametrize("options", [{"k": 10}, {"k": 100}, {"threshold": 0.55}], ids=str)
def test_queries_unlike_the_corpus_reach_the_target(index, options):
    assert recall_of(index, np.random.default_rng(1).normal(size=(400, 32)), **options) >= TARGET - 0.01


def test_new_documents_reach_the_target_against_a_chunked_corpus():
    """A stored chunk's neighbours are its own document's, in one list. A new document's are spread over many."""
    random = np.random.default_rng(0)
    documents = clustered(2_800, width=64, topics=40, noise=1.5)
    chunks = (np.repeat(documents, 12, axis=0) + 0.6 * random.normal(size=(33_600, 64))).astype(np.float32)
    index = build(chunks[:ROWS], 0.95)
    assert recall_of(index, chunks[ROWS::12], k=10) >= 0.94


@pytest.mark.parametrize(("width", "topics", "noise", "weight"), [(128, 200, 0.5, 0.3), (128, 20, 0.8, 0.6)])
def test_queries_about_what_the_rows_only_touch_on_reach_the_target(width, topics, noise, weight):
    """Rows share a list and a panel for their main subject, which says nothing about such a query's hits."""
    asides = unit(clustered(ROWS + 400, width=width, topics=2_000, seed=1, noise=0.3))
    subjects = unit(clustered(ROWS, width=width, topics=topics, noise=noise))
    index = build(np.hstack([subjects, weight * asides[:ROWS]]).astype(np.float32), 0.95)
    assert recall_of(index, np.hstack([0 * asides[ROWS:], asides[ROWS:]]), k=10) >= 0.94


def test_the_index_reports_what_it_measured(index):
    queries = vectors(400, 1)
    assert TARGET <= index.recall < TARGET + 0.06
    assert index.measure_recall(queries) == pytest.approx(recall_of(index, queries, k=10), abs=0.002)
    assert f"inverted lists at recall {index.recall:.3f}" in repr(index)


@pytest.mark.parametrize("options", [{"k": 10}, {"threshold": 0.3}], ids=str)
def test_a_query_alone_gets_what_it_gets_in_a_batch(index, options):
    queries = np.concatenate([vectors(20, 1), -vectors(20, 2), np.zeros((1, 32), np.float32)])
    with lists_only():
        alone = [index.search(query, **options).with_columns(query=place) for place, query in enumerate(queries)]
        assert pl.concat(alone).rows() == index.search(queries, **options).rows()


def test_a_dot_index_does_not_mind_the_length_of_its_queries():
    lengths = np.random.default_rng(0).lognormal(sigma=0.2, size=(ROWS, 1)).astype(np.float32)
    index, queries = build(vectors(ROWS, 0) * lengths, metric="dot"), vectors(400, 1)
    for options in ({"k": 10}, {"threshold": 55}):
        recalls = [
            recall_of(index, queries * times, **{"threshold": 55 * times} if "threshold" in options else options)
            for times in (1, 3, 1e-20)
        ]
        assert min(recalls) >= TARGET - 0.01
        assert max(recalls) < min(recalls) + 0.002 < 1


@pytest.mark.parametrize("where", [pl.col("sku") % 2 == 0, pl.col("side") > 1, pl.col("sku") < 4_000], ids=str)
def test_a_wide_filter_stays_approximate(index, where):
    assert recall_of(index, vectors(400, 1), where=where, k=10) >= TARGET - 0.01
    recall_of(index, vectors(1, 1), where=where, k=10)


@pytest.mark.parametrize("every", [6_000, 100])
def test_a_narrow_filter_gives_the_true_best(index, every):
    queries, where = vectors(50, 1), pl.col("sku") % every == 0
    true = ss.Index.build(index.to_frame().filter(where), id="sku").search(queries, k=5)
    assert index.search(queries, k=5, where=where).equals(true)


@pytest.mark.parametrize("width", [3, 200])
def test_lists_work_at_odd_widths_and_in_a_narrow_cone(width):
    matrix = clustered(20_300, width=width, noise=0.8) + np.float32(20)
    matrix[5] = np.nan
    index = build(matrix[200:])
    assert recall_of(index, matrix[100:200], k=10) >= TARGET - 0.03


def test_too_many_hits_are_refused(index):
    with lists_only():
        assert len(index.search(vectors(2, 1), threshold=-1, max_hits=2 * ROWS)) == 2 * ROWS
        with pytest.raises(ss.LimitError, match="more than 59,999"):
            index.search(vectors(2, 1), threshold=-1, max_hits=2 * ROWS - 1)


def test_recall_holds_with_many_duplicates():
    distinct = vectors(22_000, 0)
    index = build(np.concatenate([distinct, np.repeat(distinct[:100], 150, axis=0), distinct + np.float32(1e-4)]))
    assert TARGET - 0.01 <= recall_of(index, vectors(400, 1), k=10) < 1


@pytest.mark.parametrize("options", [{"k": 1}, {"threshold": 0.99}], ids=str)
def test_stored_rows_find_themselves(index, options):
    assert recall_of(index, vectors(ROWS, 0)[::40], **options) >= 0.995


def test_stored_rows_find_themselves_where_most_have_near_copies():
    random = np.random.default_rng(0)
    copied = np.repeat(vectors(1_400, 0), 20, axis=0) + 0.1 * random.normal(size=(28_000, 32))
    matrix = np.concatenate([copied, random.normal(size=(400, 32))]).astype(np.float32)
    assert recall_of(build(matrix), matrix[-400:], threshold=0.9999) >= 0.995


def test_similar_rows_share_a_panel(index):
    matrix, lists = unit(vectors(ROWS, 0)), index.snapshot.segments[0].lists
    panels = lists.arrays["slot_rows"].reshape(-1, 16)
    assert np.sort(panels[panels >= 0]).tolist() == list(range(ROWS))
    grouped, in_row_order = panels[(panels >= 0).all(axis=1)], np.argsort(lists.of_rows(ROWS)).reshape(-1, 16)
    tightness = [np.linalg.norm(matrix[rows].mean(axis=1), axis=1).mean() for rows in (grouped, in_row_order)]
    assert tightness[0] > tightness[1] + 0.03


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_a_list_of_very_many_copies_loses_no_row_against_brute_force(metric):
    distinct = vectors(20_000, 0)
    zeros = np.zeros((40 * (metric == "dot"), 32), np.float32)
    index = build(np.concatenate([distinct, np.repeat(distinct[:1], 9_000, axis=0), zeros]), metric=metric)
    with lists_only():
        assert index.search(distinct[1], threshold=-1e6)["id"].sort().equals(index.ids.alias("id"))
    assert recall_of(index, distinct[:200], k=10) >= TARGET


def test_recall_holds_after_heavy_updates(index):
    index = pickle.loads(pickle.dumps(index))
    index.remove(range(0, ROWS, 6))
    assert recall_of(index, vectors(400, 1), k=100) >= TARGET - 0.01
    for step in range(5):  # the new rows are about other topics
        index.upsert(frame_of(-vectors(5_000, 2 + step), first=5_000 * step))
    assert recall_of(index, -vectors(400, 1), k=10) >= TARGET - 0.01


def test_a_sample_sets_what_is_measured():
    strange = np.random.default_rng(1).normal(size=(1_400, 32))
    tuned = build(vectors(ROWS, 0), sample=strange[400:])
    assert recall_of(tuned, strange[:400], k=10) == pytest.approx(tuned.recall, abs=0.02)
    assert TARGET <= tuned.recall < TARGET + 0.06


def test_a_small_index_is_exact():
    index = ss.Index.build(np.eye(3), recall=0.9)
    assert (index.recall, index.search([1, 0.5, 0])["id"].to_list()) == (1.0, [0, 1, 2])


@pytest.mark.parametrize("mmap", [False, True])
def test_saved_lists_answer_as_before_without_the_removed_rows(index, tmp_path, mmap):
    index, queries = pickle.loads(pickle.dumps(index)), vectors(300, 1)
    index.save(tmp_path / "whole")
    with lists_only():
        assert ss.Index.load(tmp_path / "whole", mmap=mmap).search(queries).equals(index.search(queries))
    index.remove(range(0, ROWS, 50))
    index.save(tmp_path / "thinned")
    loaded = ss.Index.load(tmp_path / "thinned", mmap=mmap)
    assert loaded.recall == index.recall
    with lists_only():
        same = loaded.search(queries).join(index.search(queries), on=["query", "id", "score"])
    # A new folder leaves the removed rows out, and groups the others into panels anew, so a few hits differ.
    assert len(same) >= 0.97 * 10 * len(queries)
    assert (loaded.search(queries)["id"] % 50 != 0).all()
    assert recall_of(loaded, queries, k=10) >= TARGET


def test_lists_export_to_faiss(index):
    queries, exported = unit(vectors(400, 1)).astype(np.float32), index.to_faiss()
    true = np.argsort(-queries @ unit(vectors(ROWS, 0)).T)[:, :10]
    assert (type(exported).__name__, exported.nprobe < exported.nlist / 5) == ("IndexIVFFlat", True)
    assert (exported.search(queries, 10)[1][:, :, None] == true[:, None]).any(axis=1).mean() >= TARGET - 0.02
