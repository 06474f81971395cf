"""Joins by distance, on vectors whose nearest rows are not their nearest by cosine."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from tests.pairing import brute


def points(seed, rows, offset=0):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(rows, 2)) * rng.lognormal(size=(rows, 1))
    matrix[0] = 0
    return (matrix + offset).astype(np.float32)


def distances(a, b, order=2):
    return np.linalg.norm(a[:, None].astype(float) - b, ord=order, axis=2).astype(np.float32)


@pytest.mark.parametrize("offset", [0, 10_000])
@pytest.mark.parametrize("memory", ["1GB", "5MB"])
@pytest.mark.parametrize(("measure", "order"), [(ss.Euclidean(), 2), (ss.Manhattan(), 1)])
@pytest.mark.parametrize("options", [{"k": 2}, {"threshold": 0.05}])
def test_join_finds_the_nearest_rows(offset, memory, measure, order, options):
    left, right = points(1, 600, offset), points(2, 5_000, offset)
    expected = brute.best(-distances(left, right, order), options.get("k"), -options.get("threshold", np.inf))
    result = ss.join(left, right, measure=measure, memory=memory, **options)
    assert sorted(result.select("row", "row_right").rows()) == sorted(expected)


@pytest.mark.parametrize("mutual", [False, True])
def test_pairs_within_keys(mutual):
    matrix, keys = points(3, 900), np.arange(900) % 2
    scores = np.where(keys[:, None] == keys, -distances(matrix, matrix), np.nan)
    table = pl.DataFrame({"key": keys, "emb": matrix})
    result = ss.pairs(table, k=2, by="key", mutual=mutual, measure=ss.Euclidean())
    assert sorted(result.select("id_a", "id_b").rows()) == sorted(brute.pairs(scores, 2, mutual=mutual))


def test_undefined_rows_match_nothing_and_huge_ones_find_their_neighbours():
    right = np.array([[np.nan, 0], [3, 4]])
    assert ss.join(np.zeros((1, 2)), right, measure=ss.Euclidean()).rows() == [(0, 1, 5.0, 1)]
    right = np.array([[1, 1], [2, 2], [3, 3], [3e30, 0], [1e30, 0], [2e30, 0], [5, 5]])
    assert ss.join(np.array([[1.9e30, 0]]), right, k=1, measure=ss.Euclidean())["row_right"].to_list() == [5]


@pytest.mark.parametrize("spread", [1, 1e7])
@pytest.mark.parametrize("options", [{"k": 3}, {"threshold": 0.3}])
def test_timestamps_find_their_neighbours(spread, options):
    rng = np.random.default_rng(0)
    right = 1.7e9 + spread * rng.integers(40, size=(3_000, 1)) + rng.normal(size=(3_000, 2))
    left = right[:200] + 0.1 * rng.normal(size=(200, 2))
    expected = brute.best(-distances(left, right), options.get("k"), -options.get("threshold", np.inf))
    assert ss.join(left, right, measure=ss.Euclidean(), **options).select("row", "row_right").rows() == expected


def test_many_copies_give_their_first_rows():
    rows = np.repeat([[1.0, 2.0, 3.0, 4.0, 5.0], [0, 0, 0, 0, 0]], 1_000, axis=0)
    assert (
        ss.join(rows, rows, k=2, measure=ss.Euclidean())["row_right"].to_list()
        == [0, 1] * 1_000 + [1_000, 1_001] * 1_000
    )


@pytest.mark.parametrize("measure", [ss.Euclidean(), ss.Dot(), ss.Projection(np.eye(2), [1.0, 0.0])])
def test_a_measure_that_needs_lengths_is_refused_where_the_index_lost_them(measure):
    left, right = points(1, 5), points(2, 9)
    with pytest.raises(ss.OptionError, match="lengths"):
        ss.join(left, ss.Index.build(right), measure=measure)
    unit_left, unit_right = (matrix[1:] / np.linalg.norm(matrix[1:], axis=1)[:, None] for matrix in (left, right))
    assert_frame_equal(
        *(ss.join(unit_left, side, measure=measure) for side in (ss.Index.build(unit_right), unit_right)), abs_tol=1e-6
    )
    kept = ss.join(left, ss.Index.build(right, metric="dot"), measure=measure)
    assert kept.equals(ss.join(left, right, measure=measure))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_any_scale_gives_the_nearest_rows(scale):
    rng = np.random.default_rng(0)
    left, right = ((scale * rng.normal(size=(n, 40)) * rng.lognormal(size=(n, 1))).astype("f4") for n in (50, 2_000))
    result = ss.join(left, right, k=3, measure=ss.Euclidean())
    assert result.select("row", "row_right").rows() == brute.best(-distances(left, right), 3)


def test_one_long_row_does_not_hide_the_distances_of_short_ones():
    rows = (np.random.default_rng(0).normal(size=(300, 4)) * 1e-16).astype(np.float32)
    rows[0] = 1e15
    queries = rows[1:20] * np.float32(1.5)
    nearest = np.linalg.norm(queries[:, None].astype(np.float64) - rows, axis=2).argmin(axis=1)
    assert ss.join(queries, rows, k=1, measure=ss.Euclidean())["row_right"].to_list() == nearest.tolist()
