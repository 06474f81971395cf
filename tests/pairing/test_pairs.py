import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.pairing.symmetric import LEAST_ROWS, from_half_of_the_pairs
from simsearch.search.corpus import Corpus
from simsearch.search.rows import read_rows
from simsearch.search.run import search
from simsearch.vectors.arrays import as_vectors
from tests.pairing import brute


@pytest.mark.parametrize("way", brute.WAYS)
@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_brute_force(way, seed, tmp_path):
    frame = brute.table(seed, 100, as_list=seed % 3 == 1)
    k, threshold = [(3, None), (None, 0.9), (4, 0.8), (None, 0.5), (None, 1.0), (2, None)][seed]
    by, mutual = "key" if seed % 2 else None, seed in (2, 5)
    data = brute.given(way, frame, tmp_path, "rows")
    result = ss.pairs(data, k=k, threshold=threshold, by=by, mutual=mutual, **brute.memory_for(way))

    scores = brute.scores_of(frame, frame, by)
    expected = brute.pairs(scores, k, threshold, mutual)
    assert expected
    assert result.select("id_a", "id_b").rows() == expected
    np.testing.assert_allclose(result["score"], [scores[pair] for pair in expected], atol=1e-6)


@pytest.mark.parametrize("way", ["frame", "folder"])
def test_ids_and_columns(way, tmp_path):
    frame = brute.table(1, 60)
    a, b, score = ss.pairs(frame, k=1)
    data, out = brute.given(way, frame, tmp_path, "rows"), tmp_path / "out.parquet"
    ss.pairs(data, k=1, id="id", columns="quality", score="cos", out=out, **brute.memory_for(way))
    columns = {f"{name}_{end}": frame[name][rows] for name in ("id", "quality") for end, rows in (("a", a), ("b", b))}
    assert_frame_equal(pl.read_parquet(out), pl.DataFrame(columns | {"cos": score}))


def test_a_row_finds_its_copy_and_never_itself():
    assert ss.pairs(np.array([[1, 0], [1, 0], [0, 1]]), k=1).rows() == [(0, 1, 1.0), (0, 2, 0.0)]
    assert ss.pairs(np.full((200, 97), 0.3), threshold=1.0).height == 19_900
    assert ss.pairs([], k=3).is_empty()
    assert ss.pairs(np.ones((1, 2)), k=3).is_empty()
    assert ss.pairs(np.ones((0, 2)), k=3).schema == {"id_a": pl.Int64, "id_b": pl.Int64, "score": pl.Float32}


@pytest.mark.parametrize("way", ["frame", "blocks"])
@pytest.mark.parametrize("options", [{"k": 4}, {"threshold": 0.9}])
def test_the_limit_is_exact(way, options):
    frame = brute.table(1, 80)
    count = ss.pairs(frame, **options).height
    assert ss.pairs(frame, max_pairs=count, **options, **brute.memory_for(way)).height == count
    with pytest.raises(ss.LimitError, match=f"more than {count - 1} pairs"):
        ss.pairs(frame, max_pairs=count - 1, **options, **brute.memory_for(way))


def test_a_vast_result_is_refused_long_before_it_is_found():
    with pytest.raises(ss.LimitError, match="dedupe first"):
        ss.pairs(np.ones((1_000_000, 2), np.float32), threshold=0.9, max_pairs=10_000)


@pytest.mark.parametrize(
    ("metric", "threshold", "copies"), [("cosine", None, 30), ("dot", 9.0, 30), ("cosine", None, 2500)]
)
def test_half_of_the_comparisons_find_what_all_of_them_do(metric, threshold, copies):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(200, 16))[rng.integers(200, size=LEAST_ROWS)] + 0.4 * rng.normal(size=(LEAST_ROWS, 16))
    matrix[rng.choice(LEAST_ROWS, copies)], matrix[::997] = matrix[1], np.nan
    rows = read_rows(as_vectors("rows", matrix), metric)
    found = from_half_of_the_pairs(rows, 3, threshold)
    if copies > 1000:
        assert found is None
    else:
        np.testing.assert_equal(found, search(Corpus(rows), rows, k=3, threshold=threshold, skip=np.arange(LEAST_ROWS)))


def test_mistakes():
    frame = pl.DataFrame({"id": [1, 1], "emb": [[1.0], [1.0]]})
    with pytest.raises(ss.OptionError, match="k, threshold or both"):
        ss.pairs(frame)
    with pytest.raises(ss.DataError, match="'id'"):
        ss.pairs(frame, k=1, id="id")
    with pytest.raises(ss.SchemaError, match="'id_a'"):
        ss.pairs(frame, k=1, columns="id")
