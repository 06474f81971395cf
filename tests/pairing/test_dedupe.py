import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from tests.pairing import brute


def assert_partners(result, expected, scores, ids, first_row=0):
    assert result["duplicate_of"].to_list() == [None if row is None else ids[row] for row in expected]
    wanted = [np.nan if other is None else scores[row, other] for row, other in enumerate(expected, first_row)]
    np.testing.assert_allclose(result["score"].to_numpy(), wanted, atol=1e-6)
    assert result["score"].null_count() == expected.count(None)


@pytest.mark.parametrize("way", brute.WAYS)
@pytest.mark.parametrize("components", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_brute_force(way, components, seed, tmp_path):
    frame = brute.table(seed, 130, as_list=seed % 3 == 1)
    threshold, by = [0.9, 0.95, 1.0, 0.8][seed], "key" if seed % 2 else None
    order_by = "quality" if seed >= 2 else None
    options = {"by": by, "order_by": order_by, "descending": bool(order_by), "components": components}
    data = brute.given(way, frame, tmp_path, "rows")
    result = ss.dedupe(data, threshold=threshold, id="id", **options, **brute.memory_for(way))

    order = sorted(range(130), key=lambda row: -frame["quality"][row] if order_by else 0)
    scores = brute.scores_of(frame, frame, by)
    assert_frame_equal(result.drop("duplicate_of", "score"), frame)
    assert_partners(
        result, (brute.components if components else brute.greedy)(scores, threshold, order), scores, frame["id"]
    )


def test_a_chain_is_one_group_only_as_components():
    angles = np.radians([0, 20, 40])
    chain = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert ss.dedupe(chain, threshold=0.9)["duplicate_of"].to_list() == [None, 0, None]
    assert ss.dedupe(chain, threshold=0.9, components=True)["duplicate_of"].to_list() == [None, 0, 0]


def test_crowds_of_near_copies_agree_with_brute_force():
    frame = brute.table(1, 900)
    scores = brute.scores_of(frame, frame)
    assert_partners(ss.dedupe(frame, threshold=0.7), brute.greedy(scores, 0.7, list(range(900))), scores, range(900))


@pytest.mark.parametrize(("noise", "components"), [(0, False), (0, True), (1e-3, False), (1e-3, True)])
def test_a_million_copies_need_no_pair_for_each_two(noise, components):
    rows = 1 + np.float32(noise) * np.random.default_rng(0).random((1_000_000, 4), np.float32)
    result = ss.dedupe(rows, threshold=0.99 if noise else 1.0, components=components, memory="50MB")
    assert result["duplicate_of"].value_counts(sort=True).rows() == [(0, 999_999), (None, 1)]


def test_rows_without_a_value_to_order_by_survive_last():
    frame = pl.DataFrame({"quality": [None, float("nan"), 1.0, 2.0], "emb": [[1.0]] * 4})
    for descending, survivor in ((False, 2), (True, 3)):
        result = ss.dedupe(frame, threshold=1, order_by="quality", descending=descending)
        assert result["duplicate_of"].to_list() == [None if row == survivor else survivor for row in range(4)]


def test_a_projection_is_applied_first():
    rows, first_two = np.array([[1, 2, 9], [1, 2, -9]]), ss.Projection(np.eye(3)[:, :2])
    assert ss.dedupe(rows, threshold=0.99, measure=first_two)["duplicate_of"].to_list() == [None, 0]


@pytest.mark.parametrize("way", ["frame", "folder"])
@pytest.mark.parametrize("options", [{}, {"by": "key"}, {"measure": ss.Projection(np.eye(5))}])
@pytest.mark.parametrize("added", ["kept", "all"])
def test_against_history_is_safe_to_run_twice(way, options, added, tmp_path):
    history, batch = brute.table(1, 15), brute.table(2, 100)
    index, data = ss.Index.build(history, id="id"), brute.given(way, batch, tmp_path, "batch")
    result = ss.dedupe(data, threshold=0.9, against=index, **options, **brute.memory_for(way))

    both = pl.concat([history, batch])
    scores = brute.scores_of(both, both, options.get("by"))
    assert_partners(result, brute.greedy(scores, 0.9, list(range(115)), history=15), scores, both["id"], first_row=15)
    index.upsert(batch.filter(result["duplicate_of"].is_null()) if added == "kept" else batch)
    assert_frame_equal(ss.dedupe(data, threshold=0.9, against=index, **options, **brute.memory_for(way)), result)


def test_a_stored_row_is_skipped_only_for_the_batch_row_with_its_id():
    history = ss.Index.build(pl.DataFrame({"id": [0, 1], "emb": np.eye(3)[:2]}), id="id")
    batch = pl.DataFrame({"id": [0, 1], "emb": np.eye(3)[1:]})
    assert ss.dedupe(batch, threshold=0.9, against=history)["duplicate_of"].to_list() == [1, None]


def test_a_stored_row_that_comes_again_stays_the_original():
    batch = pl.DataFrame({"id": ["new", "old"], "emb": [[1.0, 0.1], [1.0, 0.0]]})
    history = ss.Index.build(batch[1:], id="id")
    result = ss.dedupe(batch, threshold=0.9, against=history)
    assert result["duplicate_of"].to_list() == ["old", None]
    history.upsert(batch.filter(result["duplicate_of"].is_null()))
    assert ss.dedupe(batch, threshold=0.9, against=history).equals(result)


@pytest.mark.parametrize("memory", ["1GB", "100kB"])
def test_components_of_several_crowds_agree_with_brute_force(memory):
    frame = brute.table(2, 1_200)
    scores = brute.scores_of(frame, frame)
    result = ss.dedupe(frame, threshold=0.97, components=True, memory=memory)
    assert_partners(result, brute.components(scores, 0.97, list(range(1_200))), scores, range(1_200))


@pytest.mark.parametrize("components", [False, True])
def test_no_rows_and_no_vectors(components):
    for vectors in ([], [None, []]):
        frame = pl.DataFrame({"emb": pl.Series(vectors, dtype=pl.List(pl.Float32))})
        result = ss.dedupe(frame, threshold=0.9, components=components)
        assert result["duplicate_of"].to_list() == [None] * len(vectors)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": 95}, ss.OptionError, "between -1 and 1"),
        ({"score": "quality"}, ss.SchemaError, "score="),
        ({"duplicate_of": "id"}, ss.SchemaError, "duplicate_of="),
        ({"id": "quality"}, ss.DataError, "'quality'"),
        ({"order_by": "age"}, ss.SchemaError, "no column 'age'"),
        ({"measure": ss.MultiHead.random(5, num_heads=5)}, ss.OptionError, "one score for two vectors"),
        ({"against": "history.index"}, ss.OptionError, "should be an Index"),
        ({"components": True, "threshold": -1, "max_pairs": 3}, ss.LimitError, "max_pairs"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        ss.dedupe(brute.table(1, 20), **{"threshold": 0.9} | options)


def test_history_needs_ids_of_the_same_kind():
    frame = brute.table(1, 20)
    with pytest.raises(ss.OptionError, match="id="):
        ss.dedupe(frame, threshold=0.9, against=ss.Index.build(frame))
    with pytest.raises(ss.SchemaError, match="cast one"):
        ss.dedupe(frame.with_row_index(), threshold=0.9, id="index", against=ss.Index.build(frame, id="id"))


def test_a_stored_row_can_be_a_partner_though_a_new_copy_of_it_comes_first():
    batch = pl.DataFrame({"id": ["new", "old", "near"], "emb": [[1.0, 0.0], [1.0, 0.0], [1.0, 0.1]]})
    history = ss.Index.build(batch[1:], id="id")
    assert ss.dedupe(batch, threshold=0.9, against=history)["duplicate_of"].to_list() == ["old", None, "old"]
