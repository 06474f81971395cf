import numpy as np
import polars as pl
import pytest

import simsearch as ss
from simsearch import parallel
from simsearch.search import kmeans


def topics(rows, count=40, width=24, seed=0):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(count, width))[np.sort(rng.integers(count, size=rows))] + 0.7 * rng.normal(
        size=(rows, width)
    )
    return (matrix * rng.lognormal(size=(rows, 1))).astype(np.float32)


def unit(matrix):
    return matrix / np.linalg.norm(matrix.astype(float), axis=1, keepdims=True)


def lloyd(matrix, k, rounds=20):
    rows = unit(matrix)
    centroids = rows[np.random.default_rng(0).choice(len(rows), k, replace=False)]
    for _ in range(rounds):
        labels = (rows @ centroids.T).argmax(axis=1)
        centroids = unit(np.eye(k)[labels].T @ rows + 1e-9)
    return (rows @ centroids.T).max(axis=1).mean()


def test_clusters_are_as_tight_as_lloyds_and_scores_are_cosines_to_their_centres():
    matrix = topics(6_000)
    result = ss.cluster(matrix, k=100)
    assert result.columns == ["vector", "cluster", "score"]
    assert sorted(result["cluster"].unique()) == list(range(100))
    assert result["score"].mean() >= lloyd(matrix, 100)
    centres = unit(np.eye(100)[result["cluster"]].T @ unit(matrix))
    assert np.abs((unit(matrix) * centres[result["cluster"]]).sum(axis=1) - result["score"].to_numpy()).mean() < 1e-3


def test_only_the_seed_changes_the_result(tmp_path):
    frame = pl.DataFrame({"id": range(4_000), "emb": topics(4_000)})
    frame.write_parquet(tmp_path / "rows.parquet", row_group_size=500)
    result = ss.cluster(frame, k=30, seed=1)
    with parallel.thread_limit(1):
        assert (
            ss.cluster(tmp_path / "rows.parquet", k=30, seed=1, memory="1500kB", out=tmp_path / "out.parquet") == 4_000
        )
    assert pl.read_parquet(tmp_path / "out.parquet").equals(result)
    assert not ss.cluster(frame, k=30, seed=2).equals(result)


def test_undefined_rows_get_null(caplog):
    result = ss.cluster(pl.DataFrame({"emb": [[1.0, 0.0], None, [0.0, 0.0], [float("nan"), 1.0], [0.0, 2.0]]}), k=9)
    assert result["score"].to_list() == [1, None, None, None, 1]
    assert sorted(result["cluster"].drop_nulls()) == [0, 1]
    assert [record.undefined_rows for record in caplog.records] == [3]
    for vectors in ([], [None]):
        frame = pl.DataFrame({"emb": pl.Series(vectors, dtype=pl.List(pl.Float32))})
        assert ss.cluster(frame, k=2)["cluster"].to_list() == [None] * len(vectors)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_a_crowd_of_copies_leaves_no_cluster_empty(noise):
    crowd = 1 + np.float32(noise) * np.random.default_rng(0).random((100_000, 24), np.float32)
    result = ss.cluster(np.concatenate([crowd, topics(90)]), k=50)
    assert result["cluster"].n_unique() == 50
    assert result["cluster"][:100_000].n_unique() == 1


def test_very_many_clusters_are_found_in_two_levels(monkeypatch):
    matrix = topics(6_000)
    flat = ss.cluster(matrix, k=150)["score"].mean()
    monkeypatch.setattr(kmeans, "MOST_FLAT_CLUSTERS", 100)
    result = ss.cluster(matrix, k=150)
    assert result["cluster"].n_unique() == 150
    assert flat != result["score"].mean() > flat - 0.02


def test_mistakes():
    frame = pl.DataFrame({"cluster": [1], "emb": [[1.0]]})
    with pytest.raises(ss.SchemaError, match="cluster="):
        ss.cluster(frame, k=1)
    with pytest.raises(ss.OptionError, match="k must"):
        ss.cluster(frame, k=0)
    with pytest.raises(ss.SchemaError, match="found 1 at row 30"):
        ss.cluster(pl.DataFrame({"emb": [[1.0, 0.0]] * 30 + [[1.0]]}), k=2)
