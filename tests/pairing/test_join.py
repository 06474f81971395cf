import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from tests.pairing import brute


def matched(result, left, right):
    rows = [{id: row for row, id in enumerate(side["id"])} for side in (left, right)]
    return [(rows[0][a], rows[1][b]) for a, b in result.select("id", "id_right").iter_rows()]


@pytest.mark.parametrize("way", brute.WAYS)
@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_brute_force(way, seed, tmp_path):
    left, right = brute.table(seed, 50, as_list=seed == 1), brute.table(seed + 100, 110, as_list=seed % 3 == 1)
    k, threshold = [(3, None), (None, 0.9), (4, 0.8), (200, None), (None, 1.0), (2, None)][seed]
    by, mutual = "key" if seed % 2 else None, seed in (2, 5)
    sides = brute.given(way, left, tmp_path, "left"), brute.given(way, right, tmp_path, "right")
    result = ss.join(*sides, on="emb", k=k, threshold=threshold, by=by, mutual=mutual, **brute.memory_for(way))

    scores = brute.scores_of(left, right, by)
    expected = (brute.mutual_best if mutual else brute.best)(scores, k, threshold)
    assert expected
    assert matched(result, left, right) == expected
    np.testing.assert_allclose(result["score"], [scores[pair] for pair in expected], atol=1e-6)
    assert result["rank"].to_list() == result.select(pl.int_range(1, pl.len() + 1).over("id")).to_series().to_list()


@pytest.mark.parametrize("way", ["frame", "folder"])
@pytest.mark.parametrize("written", [False, True])
def test_how(way, written, tmp_path):
    left, right = brute.table(1, 60), brute.table(2, 60)
    sides = brute.given(way, left, tmp_path, "left"), brute.given(way, right, tmp_path, "right")

    def join(**options):
        if not written:
            return ss.join(*sides, threshold=0.97, **options, **brute.memory_for(way))
        rows = ss.join(*sides, threshold=0.97, out=tmp_path / "out.parquet", **options, **brute.memory_for(way))
        result = pl.read_parquet(tmp_path / "out.parquet")
        assert rows == result.height
        return result

    inner = ss.join(left, right, threshold=0.97)
    has_match = pl.col("id").is_in(inner["id"].implode())
    assert 0 < left.filter(has_match).height < 60
    assert_frame_equal(join(), inner)
    assert_frame_equal(join(how="semi"), left.filter(has_match))
    assert_frame_equal(join(how="anti"), left.filter(~has_match))
    outer = left.drop("emb").join(inner.drop("key", "quality"), on="id", how="left", maintain_order="left_right")
    assert_frame_equal(join(how="left"), outer)


def test_columns_and_their_names():
    left = pl.DataFrame({"id": ["007"], "shop": ["s"], "a": [[1.0, 0.0]]})
    right = pl.DataFrame({"id": [2**64 - 1], "shop": ["s"], "^.*$": [1], "b": [[2.0, 0.0]]})
    sides = {"left_on": "a", "right_on": "b"}
    assert ss.join(left, right, **sides, by="shop").rows(named=True) == [
        {"id": "007", "shop": "s", "id_right": 2**64 - 1, "^.*$": 1, "score": 1.0, "rank": 1}
    ]
    named = ss.join(left, right, **sides, vectors=True, suffix="_2", score="cos", rank=None)
    assert named.columns == ["id", "shop", "a", "id_2", "shop_2", "^.*$", "b", "cos"]
    assert ss.join(np.eye(2), np.eye(2)[::-1], k=1).rows(named=True)[0] == {
        "row": 0, "row_right": 1, "score": 1.0, "rank": 1
    }  # fmt: skip


@pytest.mark.parametrize(
    ("left_name", "right_name", "message"),
    [("score", "x", "score="), ("x", "score", "score="), ("rank", "x", "rank="), ("id_right", "x", "suffix")],
)
def test_never_replaces_a_column(left_name, right_name, message):
    left, right = (pl.DataFrame({"id": [1], name: [1], "emb": [[1.0]]}) for name in (left_name, right_name))
    with pytest.raises(ss.SchemaError, match=message):
        ss.join(left, right)


@pytest.mark.parametrize(
    "dtypes", [(pl.Int8, pl.UInt64), (pl.String, pl.Categorical), (pl.Enum(["1", "2"]), pl.String)]
)
def test_keys_may_differ_in_name_and_type(dtypes):
    left, right = (
        pl.DataFrame({name: pl.Series(["1", "2"]).cast(dtype), "n": [0, 0], "emb": [[1.0, 0.0], [0.0, 1.0]]})
        for name, dtype in zip("ab", dtypes, strict=True)
    )
    result = ss.join(left, right.reverse(), left_by=["a", "n"], right_by=["b", "n"])
    assert result.select(pl.col("a", "b").cast(pl.String)).rows() == [("1", "1"), ("2", "2")]


@pytest.mark.parametrize("keys", [[-2, -1], [0, 10**12], [2**63, 2**63 + 1]])
def test_integer_keys_of_any_size(keys):
    dtype = pl.UInt64 if keys[0] > 0 else pl.Int64
    right = pl.DataFrame({"key": pl.Series([*keys, None], dtype=dtype), "n": [0, 1, 2], "emb": np.ones((3, 2))})
    left = pl.DataFrame(
        {"key": pl.Series([keys[0] - 1, keys[1], None, keys[1] + 1], dtype=dtype), "emb": np.ones((4, 2))}
    )
    assert ss.join(left, right, by="key").select("key", "n").rows() == [(keys[1], 1)]


def test_blocks_with_other_keys_are_skipped_without_changing_the_result():
    left, right = (brute.table(seed, 200, groups=9).sort("key") for seed in (1, 2))

    class Counting(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *arguments):
            self.tasks += 1
            return super().submit(*arguments)

    with Counting(2) as by_key, Counting(2) as everything:
        result = ss.join(left, right, by="key", memory=brute.SMALL_MEMORY, executor=by_key)
        ss.join(left, right, memory=brute.SMALL_MEMORY, executor=everything)
    assert_frame_equal(result, ss.join(left, right, by="key"))
    assert by_key.tasks < everything.tasks * 0.6


@pytest.mark.parametrize(
    "options",
    [
        {"k": 3},
        {"threshold": 0.9, "by": "key", "how": "left"},
        {"threshold": 0.97, "how": "anti"},
        {"mutual": True},
        {"k": 2, "measure": ss.Projection.random(5)},
    ],
)
@pytest.mark.parametrize("way", ["frame", "blocks"])
def test_an_index_on_the_right_answers_like_its_table(options, way):
    left, right = brute.table(1, 50), brute.table(2, 90).with_columns(query=1)
    index, where = ss.Index.build(right, on="emb", id="id"), pl.col("quality") > 0
    result = ss.join(left, index, where=where, **options, **brute.memory_for(way))
    assert_frame_equal(result, ss.join(left, right.filter(where), **options))


def test_an_index_of_row_numbers():
    assert ss.join(np.eye(2), ss.Index.build(np.eye(2)[::-1]), k=1).rows() == [(0, 1, 1.0, 1), (1, 0, 1.0, 1)]
    index = ss.Index.build(pl.DataFrame({"name": ["a", "b"], "emb": [[1.0, 0.0], [3.0, 3.0]]}), metric="dot")
    for options in ({}, {"mutual": True}):
        assert ss.join(np.eye(2)[:1], index, k=1, **options).rows() == [(0, "b", 3.0, 1)]


@pytest.mark.parametrize("way", ["frame", "blocks"])
@pytest.mark.parametrize("options", [{"k": 4}, {"threshold": 0.9}, {"k": 2, "mutual": True}])
@pytest.mark.parametrize("indexed", [False, True])
def test_the_limit_is_exact(way, options, indexed):
    left, right = brute.table(1, 60), brute.table(2, 70)
    right = ss.Index.build(right) if indexed else right
    count = ss.join(left, right, **options).height
    assert ss.join(left, right, max_pairs=count, **options, **brute.memory_for(way)).height == count
    with pytest.raises(ss.LimitError, match=f"more than {count - 1} pairs.*max_pairs"):
        ss.join(left, right, max_pairs=count - 1, **options, **brute.memory_for(way))


@pytest.mark.parametrize("way", brute.WAYS)
@pytest.mark.parametrize("as_list", [False, True])
def test_empty_sides(way, as_list, tmp_path):
    some = brute.table(1, 9, as_list=as_list)
    none = brute.given(way, some.clear(), tmp_path, "none")
    assert_frame_equal(ss.join(none, some), ss.join(some, some).clear())
    assert_frame_equal(ss.join(some, none), ss.join(some, some).clear())
    assert ss.join(some, none, how="left")["score"].to_list() == [None] * 9


@pytest.mark.parametrize("way", ["frame", "blocks"])
def test_undefined_rows_are_counted_once(way, caplog):
    left, right = brute.table(1, 80), brute.table(2, 120)
    with caplog.at_level(logging.WARNING, "simsearch"):
        ss.join(left, right, **brute.memory_for(way))
    expected = [int(np.isnan(brute.scores_of(side, side).diagonal()).sum()) for side in (left, right)]
    assert [record.undefined_rows for record in caplog.records] == expected


@pytest.mark.parametrize("k", [3, 20, 39, 45])
def test_the_early_refusal_of_mutual_pairs_is_sure(k, monkeypatch):
    rows = np.arange(1.0, 41.0)[:, None]  # under Dot, every row prefers the same rows, so the fewest pairs are mutual
    for call in (partial(ss.join, rows, rows.copy()), partial(ss.pairs, rows)):
        count = call(k=k, mutual=True, measure=ss.Dot()).height
        assert call(k=k, mutual=True, measure=ss.Dot(), max_pairs=count).height == count
        with monkeypatch.context() as patch:
            patch.delattr("simsearch.pairing.partitioned.PartitionedSearch.matches")
            patch.delattr("simsearch.pairing.table_search.TableSearch.matches")
            with pytest.raises(ss.LimitError, match="max_pairs"):
                call(k=k, mutual=True, measure=ss.Dot(), max_pairs=count // 2)


def test_wide_pairs_count_for_more_of_the_limit(tmp_path):
    rows = np.ones((3_000, 2_000), np.float32)
    with pytest.raises(ss.LimitError, match=r"pairs of 16,0\d\d bytes each"):
        ss.join(rows, rows[:100], k=100, vectors=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ss.OptionError, "k must"),
        ({"threshold": float("nan")}, ss.OptionError, "threshold must"),
        ({"recall": 0}, ss.OptionError, "recall must"),
        ({"how": "outer"}, ss.OptionError, "how must"),
        ({"memory": 4}, ss.OptionError, "memory should"),
        ({"executor": "tcp://127.0.0.1:1"}, ss.OptionError, "get_executor"),
        ({"where": pl.col("key") > 0}, ss.OptionError, "Index"),
        ({"measure": "cosine"}, ss.OptionError, "measure should"),
        ({"candidates": 5}, ss.OptionError, "re-ranks"),
        ({"left_by": "key"}, ss.OptionError, "as many"),
        ({"by": "shop"}, ss.SchemaError, "no column 'shop'"),
        ({"on": "quality"}, ss.SchemaError, "should hold vectors"),
        ({"left_by": "key", "right_by": "id"}, ss.SchemaError, "cast one"),
        ({"measure": ss.Bilinear(np.eye(3))}, ss.SchemaError, "width"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        ss.join(brute.table(1, 5), brute.table(2, 5), **options)


@pytest.mark.parametrize("way", ["frame", "blocks"])
def test_widths_must_fit(way):
    with pytest.raises(ss.SchemaError, match=r"left column 'emb' has 5 .* right column 'emb' has 6"):
        ss.join(brute.table(1, 5), brute.table(2, 5, width=6))
    ragged = pl.DataFrame({"emb": [[1.0] * 5] * 170 + [[1.0] * 4]})
    with pytest.raises(ss.SchemaError, match="found 4 at row 170"):
        ss.join(brute.table(1, 5), ragged, **brute.memory_for(way))
