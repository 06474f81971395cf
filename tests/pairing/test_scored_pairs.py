"""`assign`, `groups` and `evaluate`, against plain loops and SciPy."""

import math

import numpy as np
import polars as pl
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

import simsearch as ss


def scored(*rows):
    return pl.DataFrame(list(rows), ["id_a", "id_b", "score"], orient="row")


def random_pairs(seed, rows=60, count=400):
    rng = np.random.default_rng(seed)
    a = rng.integers(rows, size=count)
    pairs = pl.DataFrame({"id_a": a, "id_b": (a + rng.integers(1, 7, count)) % rows, "score": rng.random(count) ** 0.4})
    return pairs.unique(["id_a", "id_b"], keep="first", maintain_order=True)


def partition(groups):
    return {frozenset(ids) for ids in groups.group_by("group").agg("id")["id"].to_list()}


@pytest.mark.parametrize("relation", ["1:1", "m:1", "1:m", "m:m"])
def test_assign_takes_the_best_free_pair_first(relation):
    pairs = random_pairs(0).with_columns(pl.col("score").round(1))
    kept = []
    for a, b, score in sorted(pairs.rows(), key=lambda row: -row[2]):
        if not any((a == x and relation[2] == "1") or (b == y and relation[0] == "1") for x, y, _ in kept):
            kept.append((a, b, score))
    assert ss.assign(pairs, relation).rows() == [row for row in pairs.rows() if row in kept]


def test_assign_takes_the_results_of_join_and_pairs():
    table = pl.DataFrame({"id": range(40), "emb": np.random.default_rng(0).normal(size=(40, 8))})
    joined = ss.assign(ss.join(table[:20], table[10:], "emb", k=30))
    assert joined["id"].n_unique() == joined["id_right"].n_unique() == len(joined) == 20
    within = ss.assign(ss.pairs(table, "emb", k=39))
    assert sorted([*within["id_a"], *within["id_b"]]) == list(range(40))
    named = ss.assign(ss.pairs(table.select("emb", id="row " + pl.col("id").cast(str)), "emb", k=39, id="id"))
    assert named["score"].equals(within["score"])


def test_assign_asks_where_the_ids_may_be_of_one_table_or_of_two(tmp_path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"id": rng.permutation(40), "emb": rng.normal(size=(40, 8))})
    shuffled = ss.pairs(table, "emb", k=39, id="id")
    with pytest.raises(ss.OptionError, match="same_table="):
        ss.assign(shuffled)
    ss.pairs(table, "emb", k=39, out=(path := tmp_path / "pairs.csv"))  # as text, "10" is below "9"
    assert len(ss.assign(path)) == len(ss.assign(shuffled, same_table=True)) == 20


def test_assign_with_distances_thresholds_and_nulls():
    pairs = scored((1, "x", 0.7), (1, "y", 0.2), (2, "x", float("nan")), (3, None, 0.1), (4, "z", 0.8))
    pairs = pairs.cast({"score": pl.Float32})
    assert ss.assign(pairs, threshold=0.7)["id_b"].to_list() == ["x", "z"]
    assert ss.assign(pairs, threshold=0.7, higher_is_closer=False)["id_b"].to_list() == ["y"]
    assert ss.assign(pairs.clear()).schema == pairs.schema
    with pytest.raises(ss.SchemaError, match="left_id= and right_id="):
        ss.assign(pairs.rename({"id_a": "offer"}))


@pytest.mark.parametrize(("seed", "threshold"), [(0, 0.5), (1, 0.5), (2, 0.7), (3, 0.35)])
def test_groups_are_those_of_average_linkage(seed, threshold):
    pairs = random_pairs(seed)
    scores = np.full((60, 60), 2 * threshold - 1)
    scores[pairs["id_a"], pairs["id_b"]] = scores[pairs["id_b"], pairs["id_a"]] = pairs["score"]
    labels = fcluster(linkage(squareform(1 - scores, checks=False), "average"), 1 - threshold, "distance")
    found = ss.groups(pairs, threshold, records=pl.DataFrame({"id": range(60)}))
    assert partition(found) == partition(pl.DataFrame({"id": range(60), "group": labels}))
    assert max(map(len, partition(found))) > 3


def test_groups_ignore_the_order_of_rows_even_among_ties():
    pairs = random_pairs(4).with_columns(pl.col("score").round(1))
    turned = pairs.sample(fraction=1, shuffle=True, seed=0).select(id_a="id_b", id_b="id_a", score="score")
    assert ss.groups(pairs, same_table=True).equals(ss.groups(turned, same_table=True))


def test_a_chain_is_not_a_group_and_the_threshold_is_inclusive():
    chain = scored(*((row, row + 1, 0.95) for row in range(30)))
    assert max(map(len, partition(ss.groups(chain)))) == max(map(len, partition(ss.groups(chain, 0.9)))) == 2
    assert ss.groups(scored((1, 2, 0.7)).cast({"score": pl.Float32}), 0.7)["group"].to_list() == [0, 0]
    assert ss.groups(scored((1, 2, 0.6999999999)), 0.7)["group"].to_list() == [0, 1]
    assert ss.groups(chain.clear()).columns == ["id", "group"]


def test_a_group_has_one_record_of_each_source():
    records = pl.DataFrame({"id": range(60), "shop": [None, "a", "b", "c"] * 15}).reverse()
    found = ss.groups(random_pairs(5), 0.3, records=records, source="shop").join(records, on="id")
    assert not found.drop_nulls().select("group", "shop").is_duplicated().any()
    assert max(map(len, partition(found))) >= 4


def test_groups_keep_their_numbers_and_show_merges():
    yesterday = ss.groups(scored(("c", "d", 0.9), ("e", "f", 0.9), ("g", "h", 0.9), ("x", "y", 0.9)))
    merged = [(a, b, 0.9) for a in "efgh" for b in "efgh" if a < b]
    today = ss.groups(scored(("a", "b", 0.9), ("d", "n", 0.9), *merged), previous=yesterday.reverse())
    assert dict(today.select("id", "group").rows()) == dict(
        zip("abcdnefghxy", [4, 4, 0, 0, 0, 1, 1, 1, 1, 3, 3], strict=True)
    )
    assert today.filter(pl.col("group") != pl.col("previous_group")).rows() == [("g", 1, 2), ("h", 1, 2)]


def test_the_larger_part_of_a_split_group_keeps_its_number():
    yesterday = pl.DataFrame({"id": [1, 2, 3], "group": [7, 7, 7]})
    today = ss.groups(scored((2, 3, 0.9)), previous=yesterday, records=yesterday)
    assert today["group"].to_list() == [8, 7, 7]


def test_groups_refuse_the_ids_of_two_tables_and_unknown_ids():
    with pytest.raises(ss.DataError, match="row 1 pairs 2 with itself"):
        ss.groups(scored((1, 3, 0.9), (2, 2, 0.9)))
    with pytest.raises(ss.DataError, match="lacks 3"):
        ss.groups(scored((1, 3, 0.9)), records=pl.DataFrame({"id": [1, 2]}))


@pytest.mark.parametrize("ids", [([0, 1], [0, 1]), ([0, 1], [2, 1]), (["r0", "r1"], ["r2", "r1"])])
def test_groups_never_take_two_tables_ids_for_one_record(ids, tmp_path):
    things = {"name": ["Ada Lovelace", "Alan Turing"], "emb": [[1.0, 0.0], [0.0, 1.0]]}
    left = pl.DataFrame(things).with_columns(id=pl.Series(ids[0]))
    right = pl.DataFrame(things).with_columns(id=pl.Series(ids[1][::-1]))
    matches = ss.Matcher(left, right, on="name", id="id", relation="1:1").matches()
    matches.write_csv(saved := tmp_path / "matches.csv")
    for pairs in (ss.join(left, right, "emb", k=1), matches, saved):
        for options in ({}, {"records": left}):
            with pytest.raises(ss.OptionError, match=r"is in both .* prefix, .* same_table=True"):
                ss.groups(pairs, **options)
    assert len(ss.assign(matches)) == len(ss.assign(saved)) == 2
    apart = matches.with_columns(id_a=pl.format("a{}", "id_a"), id_b=pl.format("b{}", "id_b"))
    assert partition(ss.groups(apart)) == {frozenset(pair) for pair in apart.select("id_a", "id_b").rows()}


def test_groups_of_one_table_need_no_option_unless_the_ids_leave_a_doubt():
    people = pl.DataFrame({"id": [2, 9, 1, 7], "name": ["Ada Lovelace", "Lovelace, Ada", "ada lovelace", "Turing"]})
    matches = ss.Matcher(people, on="name", id="id").matches()
    assert partition(ss.groups(matches)) == {frozenset([1, 2, 9])}
    for doubtful in (matches.drop("same_table"), scored(("x", "y", 0.9), ("y", "x", 0.9))):
        with pytest.raises(ss.OptionError, match="same_table=True"):
            ss.groups(doubtful)
        assert len(partition(ss.groups(doubtful, same_table=True))) == 1
    assert ss.evaluate(matches[:1], matches[:1].select(id_a="id_b", id_b="id_a")).f1 == 1


def test_evaluate_counts_gold_that_was_never_found(tmp_path):
    found = scored((1, 1, 0.9), (1, 1, 0.9), (2, 3, 0.8), (4, None, None))
    (gold := tmp_path / "gold.csv").write_text("id_a,id_b,label\n1,1,1\n3,2,1\n5,5,1\n2,3,0\n")
    result = ss.evaluate(found, gold)
    assert (result.precision, result.recall, result.f1) == pytest.approx((1 / 2, 1 / 3, 0.4))
    assert result.false_matches.rows() == [(2, 3, 0.8)]
    assert result.missed["id_a"].to_list() == ["3", "5"]
    assert "over all 3 gold pairs" in str(result)
    assert ss.evaluate(found.clear(), gold).f1 == 0


def test_evaluate_takes_groups_and_pairs_in_either_order():
    groups = pl.DataFrame({"id": list("abcde"), "group": [0, 0, 0, 1, 2]})
    gold = pl.DataFrame({"id_a": list("bbd"), "id_b": list("ace")})
    assert ss.evaluate(groups, gold).f1 == ss.evaluate(gold, groups).f1 == pytest.approx(2 / 3)
    turned = gold.select(id_a="id_b", id_b="id_a")
    many = pl.DataFrame({"id_a": range(0, 40, 2), "id_b": range(1, 40, 2)})
    assert ss.evaluate(many.select(id_a="id_b", id_b="id_a"), many).f1 == 1
    assert (ss.evaluate(turned, gold, same_table=True).f1, ss.evaluate(turned, gold, same_table=False).f1) == (1, 0)


@pytest.mark.parametrize("k", [None, 3])
def test_ranking_measures_follow_their_definitions(k):
    rng = np.random.default_rng(0)
    left, right = (pl.DataFrame({"id": range(rows), "emb": rng.normal(size=(rows, 4))}) for rows in (30, 20))
    found = ss.join(left[:28], right, "emb", k=8)
    true = {row: set(rng.choice(20, rng.integers(1, 6), replace=False).tolist()) for row in range(2, 30)}
    gold = pl.DataFrame([(a, b) for a in true for b in true[a]], ["id_a", "id_b"], orient="row")
    depth, expected = k or 8, []
    for row, partners in true.items():
        hits = [each in partners for each in found.filter(id=row)["id_right"][:depth]]
        gain = sum(hit / math.log2(place + 2) for place, hit in enumerate(hits))
        ideal = sum(1 / math.log2(place + 2) for place in range(min(depth, len(partners))))
        first = 1 / (hits.index(True) + 1) if any(hits) else 0
        expected.append((sum(hits[:1]) / len(partners), sum(hits) / len(partners), first, gain / ideal))
    result = ss.evaluate(found, gold, k=k)
    assert (result.recall_at[1], result.recall_at[depth], result.mrr, result.ndcg) == pytest.approx(
        np.mean(expected, 0)
    )


def test_ndcg_and_mrr_agree_with_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(1)
    scores, true = rng.random((40, 15)), rng.random((40, 15)) < 0.2
    true[:, 0] = True
    a, b = np.indices(scores.shape).reshape(2, -1)
    found = pl.DataFrame({"id_a": a, "id_b": b, "rank": (-scores).argsort().argsort().ravel() + 1})
    assert ss.evaluate(found, found.filter(true.ravel()), k=5).ndcg == pytest.approx(
        metrics.ndcg_score(true, scores, k=5)
    )
    first = np.tile(np.arange(15) == 0, (40, 1))  # with one true partner each, the mean average precision is the MRR
    assert ss.evaluate(found, found.filter(id_b=0)).mrr == pytest.approx(
        metrics.label_ranking_average_precision_score(first, scores)
    )
