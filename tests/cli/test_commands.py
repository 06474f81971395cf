import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.cli import show
from simsearch.cli.app import execute
from simsearch.tables import read

approx = pytest.approx


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ("", [0.96, 0, None]),
        ("--a A --b b --measure Dot --scale 0.5", [12, 0, 0]),
        ("--measure dot --scale true", [24 / 2**0.5, 0, 0]),
        ("--measure euclidean", [2**0.5, 5**0.5, 2**0.5]),
        ("--measure manhattan --memory 100MB", [2, 3, 2]),
        ("--measure cosine-embedding-loss --margin -0.5", [0.04, 0.5, None]),
        ("--measure cosine-embedding-loss --margin -0.5 --memory 100MB", [0.04, 0.5, None]),
        ("--measure contrastive_loss --distance manhattan --margin 5", [2, 2, None]),
        ("--measure triplet_loss --a a --b b --negative a --distance manhattan", [3, 4, 3]),
        ("--a a --b [0,1]", [0.8, 0, None]),
    ],
)
def test_score(cli, options, scores):
    result = cli(f"score pairs.csv {options} -o out.parquet")
    used = "a" if "[" in options else "a, b"
    assert result == (0, "", f"3 rows in, 3 rows out, {scores.count(None)} undefined (using {used})\n")
    scored = pl.read_parquet("out.parquet")
    assert scored["score"].to_list() == approx(scores)
    assert scored[:, :3].rows() == [("007", "1.10", "TRUE"), ("7", "9", "false"), ("8", "10", None)]


def test_score_may_replace_its_input(cli):
    assert cli("score pairs.csv --score cos -o pairs.csv").status == 0
    assert Path("pairs.csv").read_text().splitlines()[:2] == [
        "ID,price,Label,a,b,cos",
        '007,1.10,TRUE,"[3.0,4.0]","[4.0,3.0]",0.96',
    ]


@pytest.mark.parametrize("as_text", [False, True])
def test_score_goes_through_a_dataset_in_blocks_and_names_a_late_row(cli, monkeypatch, as_text):
    monkeypatch.setattr(read, "BATCH_BYTES", 2000)
    a, b = np.random.default_rng(0).normal(size=(2, 600, 5))
    table = pl.DataFrame({"a": list(map(json.dumps, a.tolist())) if as_text else a.tolist(), "b": b})
    Path("parts").mkdir()
    for number, part in enumerate(table.iter_slices(200)):
        part.write_parquet(f"parts/{number}.parquet", row_group_size=70)
    assert cli("score parts --measure dot").column("score") == approx((a * b).sum(axis=1))

    table[:1].with_columns(a=pl.Series(["[1, x]"] if as_text else [[1.0]])).write_parquet("parts/3.parquet")
    result = cli("score parts/*.parquet")
    assert (result.status, result.out) == (1, "")
    assert "row 600" in result.err


def test_a_table_without_rows_gives_one(cli):
    Path("none.csv").write_text("id,a,b\n")
    assert cli("score none.csv --a a --b b -o out.csv").err == "0 rows in, 0 rows out, 0 undefined (using a, b)\n"
    assert Path("out.csv").read_text() == "id,a,b,score\n"


def test_a_pipe_is_quiet_unless_rows_were_undefined(cli):
    assert cli("score pairs.csv --measure dot").err == ""
    assert cli("score pairs.csv --measure dot -v").err == "3 rows in, 3 rows out, 0 undefined (using a, b)\n"
    assert cli("score pairs.csv").err == "3 rows in, 3 rows out, 1 undefined (using a, b)\n"
    assert cli("score pairs.csv -q -o out.csv").err == ""


def test_standard_input(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(cli("score pairs.csv").out.encode())))
    assert cli("label - --match 0.9").column("label") == [True, False, None]


@pytest.fixture
def indexed(cli):
    result = cli("index build products.parquet --id SKU -o products.index")
    assert result.err == "5 rows in, 5 rows in the index, 1 undefined (using emb)\n"


@pytest.mark.usefixtures("indexed")
class TestIndex:
    def test_search(self, cli):
        assert cli("search products.index queries.csv -k 2").rows == [
            {"query": query, "id": id, "score": approx(score), "rank": rank}
            for query, id, score, rank in [(0, 1, 1, 1), (0, 2, 0.8, 2), (1, 3, 1, 1), (1, 4, 0.8, 2)]
        ]

    @pytest.mark.parametrize(
        ("options", "ids"),
        [
            (["--threshold", "0.7", "--engine", "faiss"], [1, 2, 3, 4]),
            (["-k", "1", "--exclude", "sku"], [2, 4]),
            (["-k", "1", "--by", "shop"], [1, 4]),
            (["-k", "1", "--where", "price < 10 and shop = 20"], [2, 4]),
        ],
    )
    def test_search_options(self, cli, options, ids):
        assert cli("search products.index queries.csv", *options).column("id") == ids

    def test_search_by_matrix_with_columns(self, cli):
        np.save("queries.npy", np.array([0.0, 2.0]))
        [hit] = cli("search products.index queries.npy -k 1 --columns Price,shop").rows
        assert (hit["id"], hit["price"], hit["shop"]) == (3, 20, 10)

    def test_update_from_csv_and_info(self, cli):
        Path("new.csv").write_text('EMB,Price,Shop,SKU\n"[0, 1]",1.50,30,1\n"[1, 1]",,30,6\n')
        Path("gone.csv").write_text("Sku\n5\n99\n")
        result = cli("index update products.index new.csv --remove gone.csv")
        assert result.err == "2 + 2 rows in, 1 removed, 5 rows in the index, 0 undefined (using EMB)\n"
        assert ss.Index.load("products.index").to_frame(vectors=False).rows()[3:] == [(1, 30, 1.5), (6, 30, None)]
        [facts] = cli("index info products.index").rows
        assert facts.items() >= {"rows": 5, "width": 2, "metric": "cosine", "id": "sku", "undefined_rows": 0}.items()

    def test_a_refused_update_changes_nothing(self, cli):
        Path("new.csv").write_text('sku,shop,price,emb\n007,1,1,"[0, 1]"\n')
        result = cli("index update products.index new.csv --remove queries.csv")
        assert "new.csv: column 'sku' should hold Int64 values" in result.err
        Path("headless.csv").write_text("1\n2\n")
        assert "no column 'sku'" in cli("index update products.index --remove headless.csv").err
        assert len(ss.Index.load("products.index")) == 5

    def test_updates_at_the_same_time_all_land(self):
        for sku in range(6, 10):
            Path(f"{sku}.csv").write_text(f'sku,shop,price,emb\n{sku},1,1,"[1.0, 1.0]"\n')
        with ThreadPoolExecutor(4) as threads:
            lines = [["index", "update", "products.index", f"{sku}.csv"] for sku in range(6, 10)]
            assert list(threads.map(execute, lines)) == [0] * 4
        assert sorted(ss.Index.load("products.index").ids) == list(range(1, 10))

    def test_documents_filters_and_rows(self, cli):
        assert cli("search products.index queries.csv --distinct Shop").column("id") == [1, 2, 3, 4]
        assert "2 removed" in cli("index update products.index -o products.index --remove-where shop=20").err
        assert cli("index rows products.index --where price>2").rows == [
            {"sku": 1, "shop": 10, "price": 5.0},
            {"sku": 3, "shop": 10, "price": 20.0},
        ]
        assert cli("index rows products.index --columns emb").column("emb") == [[1, 0], [0, 1], None]
        cli("index build products.parquet --memory 100MB -o numbered")
        cli("index update numbered --remove-where sku=2")
        assert cli("index rows numbered --columns sku --where sku<4").rows == [
            {"row": 0, "sku": 1},
            {"row": 2, "sku": 3},
        ]

    def test_info_checks_every_vector(self, cli):
        path = next(Path("products.index").glob("*.faiss"))
        path.write_bytes(path.read_bytes()[:-1] + b"?")
        assert cli("index rows products.index").column("sku") == [1, 2, 3, 4, 5]
        assert "damaged" in cli("index info products.index").err

    def test_mine_takes_an_index_and_keys(self, cli):
        Path("clicks.csv").write_text("anchor,positive\n1,1\n3,4\n")
        mined = cli("mine queries.csv products.index --positives clicks.csv --anchor-id sku -n 1 --by shop")
        assert mined.column("negative") == [3, 2]

    def test_an_index_is_no_table(self, cli):
        assert "is an index, but a table is needed" in cli("join products.index queries.csv").err

    def test_join_and_dedupe_take_an_index(self, cli):
        assert cli("join queries.csv products.index -k 1 --by shop --where price>1").column("sku_right") == [1, 2]
        Path("batch.csv").write_text('sku,emb\n8,"[8.0, 6.0]"\n9,"[-1.0, 0.0]"\n')
        assert cli("dedupe batch.csv --threshold 0.99 --against products.index").column("duplicate_of") == [2, None]


def test_an_index_of_row_numbers_is_added_to(cli):
    np.save("rows.npy", np.eye(2))
    assert cli("index build rows.npy --metric dot -o first").status == 0
    assert cli("index update first rows.npy -o second").status == 0
    assert [ss.Index.load(name).ids.to_list() for name in ("first", "second")] == [[0, 1], [0, 1, 2, 3]]


def test_join(cli):
    result = cli("join products.parquet products.parquet -k 2 --how left --suffix _2 --memory 64MB -o out.arrow")
    products = pl.read_parquet("products.parquet")
    assert_frame_equal(pl.read_ipc("out.arrow"), ss.join(products, products, k=2, how="left", suffix="_2"))
    assert result.err == "5 + 5 rows in, 9 rows out, 2 undefined (using emb + emb)\n"
    assert cli("join queries.csv products.parquet --by shop -k 1").column("sku_right") == [1, 4]
    assert cli("join products.parquet queries.csv --how anti --threshold 0.9").column("sku") == [2, 4, 5]


def test_pairs(cli):
    [pair] = cli("pairs products.parquet --id sku --threshold 0.9 --columns price").rows
    assert pair == {"id_a": 2, "id_b": 4, "price_a": 9.5, "price_b": 1, "score": approx(0.96)}


def test_dedupe_keeps_cells_as_typed_and_sorts_numbers_as_numbers(cli):
    Path("docs.tsv").write_text("doc\tviews\temb\n007\t9\t[1, 0]\n7\t10.0\t[2, 0]\n8\t\t[0, 1]\n")
    assert cli("dedupe docs.tsv --id doc --threshold 0.95").column("duplicate_of") == [None, "007", None]
    result = cli("dedupe docs.tsv --id doc --threshold 0.95 --order-by views --descending")
    assert (result.column("duplicate_of"), result.column("views")) == (["7", None, None], ["9", "10.0", None])


def test_packed_vectors_meet_plain_ones(cli):
    pl.DataFrame({"id": ["x"], "blob": [np.array([3, 4], "<f2").tobytes()]}).write_parquet("blobs.parquet")
    assert "--packed" in cli("join blobs.parquet products.parquet").err
    assert cli("join blobs.parquet products.parquet -k 1 --packed float16").column("sku") == [4]


def test_an_output_inside_the_input_folder_is_refused(cli):
    Path("pairs.csv").unlink(), Path("queries.csv").unlink()
    for line in ("score . --b [1,0] -o out.parquet", "index build . -o index", "sample *.parquet -n 1 -o b.parquet"):
        assert "next run would read it" in cli(line).err


def test_output_to_a_folder(cli):
    assert cli("dedupe products.parquet --threshold 0.95 -o marked/").status == 0
    assert ss.scan("marked").collect()["duplicate_of"].to_list() == [None, None, None, 1, None]


def test_mine(cli):
    Path("clicks.csv").write_text("Anchor,Positive\n1,2\n3,4\n")
    mined = cli("mine queries.csv products.parquet --positives clicks.csv --id sku -n 1")
    assert [(row["anchor"], row["positive"], row["negative"]) for row in mined.rows] == [("1", 2, 4), ("3", 4, 2)]
    by_class = cli("mine products.parquet --label shop --id sku -n 1 --output pairs").rows
    assert [(row["candidate"], row["label"]) for row in by_class if row["anchor"] == 1] == [(3, 1), (2, 0)]


def test_from_labelled_pairs_to_labels(cli):
    chance = np.random.default_rng(0)
    a, noise = chance.normal(size=(2, 200, 4))
    similar = np.arange(200) % 2 == 0
    b = np.where(similar[:, None], a + noise / 5, noise)
    train = pl.DataFrame({"a": a, "b": b, "Match": np.where(similar, "True", "FALSE")})
    train.write_parquet("train.parquet")

    assert cli("fit train.parquet --label match --penalty 0.1 -o measure.safetensors").status == 0
    measure = ss.Projection.load("measure.safetensors")
    assert measure == ss.fit(train.with_columns(label=similar), "a", "b", penalty=0.1)
    assert cli("score train.parquet --measure measure.safetensors -o scored.csv").status == 0

    result = cli("calibrate scored.csv --label match --holdout scored.csv --plot chart.SVG -o labeler.json")
    scored = pl.DataFrame({"score": measure(a, b), "label": similar})
    labeler = ss.calibrate(scored, holdout=scored)
    assert result.out == f"{labeler}\n"
    assert "<svg" in Path("chart.SVG").read_text()
    labels = cli("label scored.csv --labeler labeler.json").column("label")
    assert labels == (measure(a, b) >= labeler.match).tolist()


def test_label_by_thresholds_on_distances(cli):
    Path("far.csv").write_text("distance\n0.10\n0.5\n2\nNA\n")
    result = cli("label far.csv --score distance --match 0.1 --non-match 1 --lower-is-closer --label same")
    assert (result.column("same"), result.column("distance")[0]) == ([True, None, False, None], "0.10")


def test_sample(cli):
    first, rest = (cli(f"sample pairs.csv {options}").column("ID") for options in ("-n 2", "-n 2 --skip 2"))
    assert (len(first), sorted(first + rest)) == (2, ["007", "7", "8"])
    cli("sample pairs.csv -n 2 -o first.csv")
    assert cli("sample pairs.csv -n 2 --seed 1 --exclude first.csv").column("ID") == rest


@pytest.mark.parametrize(
    "line", ["score in.parquet --b [1,0]", "dedupe in.parquet --threshold 1", "sample in.parquet -n 1"]
)
def test_csv_output_holds_no_formula_and_ids_come_back_as_given(cli, line):
    pl.DataFrame({"id": ["=A1"], "emb": [[1.0, 0.0]]}).write_parquet("in.parquet")
    assert "put ' before 1 cell" in cli(f"{line} -o out.csv").err
    assert pl.read_csv("out.csv")["id"].item() == "'=A1"
    assert cli("sample out.csv -n 1").column("id") == ["=A1"]


def test_a_late_mistake_in_a_pipe_fails_the_next_command_too(cli, monkeypatch):
    monkeypatch.setattr(read, "BATCH_BYTES", 200)
    monkeypatch.setattr(show, "HELD_BYTES", 200)
    pl.DataFrame({"a": [[1.0, 2.0]] * 100 + [[1.0]]}).write_parquet("late.parquet")
    first = cli("score late.parquet --b [1,2]")
    assert (first.status, first.out.startswith('{"a":[1.0,2.0]')) == (1, True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(first.out.encode())))
    second = cli("label - --match 0.9")
    assert (second.status, second.out) == (1, "")
    assert "incomplete" in second.err


def test_the_summary_counts_an_input_that_the_output_replaced(cli):
    assert cli("pairs products.parquet --threshold 0.9 -o products.parquet").err.startswith("5 rows in, 1 row out")
