"""Odd tables and mistaken options, across join, pairs and dedupe."""

import polars as pl
import pytest

import simsearch as ss

TABLE = pl.DataFrame({"id": [1, 2, 3], "emb": [[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]]})


@pytest.mark.parametrize("as_file", [False, True])
def test_a_column_without_a_name_keeps_it(as_file, tmp_path):
    table = TABLE.rename({"id": ""})
    table.write_parquet(tmp_path / "table.parquet")
    given = tmp_path / "table.parquet" if as_file else table
    assert ss.dedupe(given, threshold=0.9, id="").columns == ["", "emb", "duplicate_of", "score"]
    assert ss.join(given, given, k=1).columns == ["", "_right", "score", "rank"]
    assert ss.join(given, given, threshold=0.9, how="semi").equals(table)


def test_a_stream_can_be_joined_with_itself():
    stream = TABLE.to_arrow().to_reader()
    assert ss.join(stream, stream, k=2).equals(ss.join(TABLE, TABLE.clone(), k=2))


def test_a_right_side_of_only_keys_and_vectors_gives_its_row_number():
    right = TABLE.select("emb", key=1)
    assert ss.join(right.with_columns(id=7), right, k=1, by="key")["row"].to_list() == [0, 1, 2]


@pytest.mark.parametrize("call", [lambda table, **options: ss.join(table, table, **options), ss.pairs, ss.dedupe])
def test_mistakes_are_named(call):
    with pytest.raises(ss.OptionError, match="between -1 and 1"):
        call(TABLE, threshold=90)
    with pytest.raises(ss.SchemaError, match="Python objects"):
        call(TABLE.with_columns(pl.Series("key", [object()] * 3)), threshold=0.9, by="key")


def test_an_index_stands_for_its_live_rows():
    index = ss.Index.build(
        pl.concat(
            [TABLE.with_columns(pl.col("id") + 10), TABLE]
            + [TABLE.with_columns(pl.col("id") + 10 * n) for n in range(2, 9)]
        ),
        id="id",
    )
    index.remove([11, 12])
    table = index.to_frame()
    assert ss.pairs(index, threshold=0.9).equals(ss.pairs(table, threshold=0.9, id="id"))
    assert ss.dedupe(index, threshold=0.9).equals(ss.dedupe(table, threshold=0.9, id="id"))
    assert ss.join(index, index, k=2, vectors=True).equals(ss.join(table, table, k=2, vectors=True))


def test_descending_needs_an_order():
    with pytest.raises(ss.OptionError, match="needs order_by"):
        ss.dedupe(TABLE, threshold=0.9, descending=True)


def test_shards_of_integers_and_floats_are_joined_only_without_rounding(tmp_path):
    TABLE.write_parquet(tmp_path / "a.parquet")
    TABLE.with_columns(id=0.5).write_parquet(tmp_path / "b.parquet")
    assert ss.dedupe(tmp_path, threshold=0.9)["id"].to_list() == [1, 2, 3, 0.5, 0.5, 0.5]
    TABLE.with_columns(id=2**53 + 1).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(ss.SchemaError, match=r"a\.parquet has values in column 'id'"):
        ss.dedupe(tmp_path, threshold=0.9)


def test_a_stream_can_be_joined_with_itself_on_two_columns():
    table = TABLE.with_columns(other=pl.col("emb").reverse())
    stream = table.to_arrow().to_reader()
    assert ss.join(stream, stream, left_on="emb", right_on="other", k=1)["id_right"].to_list() == [3, 2, 1]


def test_a_saved_index_can_be_given_by_its_path(tmp_path):
    index, batch = ss.Index.build(TABLE, id="id"), TABLE.with_columns(pl.col("id") + 10)
    index.save(path := tmp_path / "saved.index")
    assert ss.join(batch, str(path), where=pl.col("id") > 1).equals(ss.join(batch, index, where=pl.col("id") > 1))
    assert ss.dedupe(batch, threshold=0.9, against=path)["duplicate_of"].to_list() == [1, 2, 3]


@pytest.mark.parametrize("components", [False, True])
def test_not_even_a_copy_reaches_a_threshold_past_one(components):
    assert ss.dedupe(TABLE[[0, 0]], threshold=1.01, components=components)["duplicate_of"].to_list() == [None, None]


def test_a_column_may_be_named_twice():
    assert ss.dedupe(TABLE, threshold=0.9, order_by=["id", "id"], descending=True)["duplicate_of"][0] == 1
    assert ss.pairs(TABLE, k=1, columns=["emb", "emb"]).columns == ["id_a", "id_b", "emb_a", "emb_b", "score"]
