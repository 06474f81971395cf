from pathlib import Path

import pytest

BAD_FILES = {
    "cut.csv": 'id,emb\na,"[1.5, 2]"\nb,"[0. 0. ... 0.]"\n',
    "ragged.csv": 'id,emb\na,"[1.5, 2]"\nb,"[1.5, 2, 3]"\n',
    "twice.csv": 'id,emb\na,"[1.5, 2]"\na,"[1.5, 3]"\n',
    "labels.csv": "score;label\n0.5;1\n0.25;maybe\n",
    "commas.csv": "score;label\n1,500;1\n",
    "cases.jsonl": '{"Emb": [1], "EMB": [2]}\n',
    "escape.jsonl": '{"\\u001b[2J\\n": 1}\n',
    "bad.parquet": "not Parquet",
    "out.csv": "earlier",
}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score nothing.csv", "nothing.csv: No such file"),
        ("score bad.parquet", "bad.parquet is damaged"),
        ("score pairs.csv --a aa --b b", "pairs.csv: there is no column 'aa'; the columns are 'ID', 'price', 'Label'"),
        ("score pairs.csv --a price --b b", "pairs.csv: column 'price' at row 0"),
        ("score pairs.csv --a a", "give both --a and --b"),
        ("score products.parquet", "only 'emb' holds vectors"),
        ("score products.parquet --a sku --b emb", "products.parquet: column 'sku' should hold vectors"),
        ("score products.parquet --b [1,2,3]", "has 2 and the constant vector has 3"),
        ("score products.parquet --b 1,2", "there is no column '1,2'"),
        ("score products.parquet --b [1,x]", "'x' is not a number"),
        ("score pairs.csv --score price", "choose another with --score"),
        ("score pairs.csv --measure cosin", "must be one of cosine, dot"),
        ("score pairs.csv --measure pairs.csv", "pairs.csv"),
        ("score pairs.csv --margin 1", "--margin does not apply"),
        ("score pairs.csv --mesure dot", "No such option: --mesure"),
        ("score pairs.csv --encoding klingon", "encoding 'klingon' is not known"),
        ("score pairs.csv -o out.docx", "the file ending should say what to write"),
        ("score pairs.csv -o no/out.csv", "no/out.csv: The folder does not exist"),
        ("score ragged.csv --b [1,2] -o out.csv", "row 1"),
        ("pairs pairs.csv -k 1", "several columns hold vectors: 'a', 'b'; choose with --on"),
        ("pairs cases.jsonl --on emb -k 1", "'emb' could mean 'Emb' or 'EMB'"),
        ("pairs escape.jsonl -k 1", r"'\x1b[2J\n'"),
        ("pairs products.parquet -k 0", "-k must be a whole number"),
        ("pairs products.parquet -k ten", "Invalid value for '-k'"),
        ("pairs products.parquet --threshold -1 --max-pairs 2 -o out.csv", "--max-pairs"),
        ("join queries.csv cut.csv -o out.csv", "simsearch: cut.csv: column 'emb' at row 1"),
        ("join queries.csv ragged.csv", "row 1"),
        ("join queries.csv products.parquet --where shop=1", "--where filters an index"),
        ("join queries.csv products.parquet --memory lots", "memory"),
        ("dedupe products.parquet", "Missing option '--threshold'"),
        ("index build twice.csv --id id -o new.index", "twice.csv: column 'id' should hold each id once"),
        ("index build queries.csv -o out.csv", "is not an index, so it was left alone"),
        ("index info products.parquet", "is not a simsearch index"),
        ("search products.parquet queries.csv", "is not a simsearch index"),
        ("calibrate labels.csv", "labels.csv: column 'label' should hold labels"),
        ("calibrate commas.csv", "plain numbers, like 0.75; found '1,500' at row 0"),
        ("calibrate labels.csv --plot chart.gif", "should say what to draw"),
        ("fit pairs.csv -o pairs.csv", "pairs.csv is an input, and would be lost"),
        ("label labels.csv", "give either --labeler, or --match"),
        ("label labels.csv --match 1", "choose another with --label"),
        ("label commas.csv --labeler pairs.csv", "is not a saved labeler"),
        ("label labels.csv --match 1 --non-match 2", "pass --lower-is-closer"),
        ("mine products.parquet", "--label"),
        ("serach", "Did you mean 'search'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, files, line, message):
    for name, content in BAD_FILES.items():
        Path(name).write_text(content)
    before = {path: path.read_bytes() for path in files.iterdir()}
    result = cli(line)
    assert message in result.err
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
    assert "unexpected" not in result.err
    assert {path: path.read_bytes() for path in files.iterdir()} == before


@pytest.mark.parametrize(
    ("where", "message"),
    [("shop < 15", "needs a cast"), ("shoe = 'a'", "the columns are 'sku', 'shop'"), ("shop <", "cannot use --where")],
)
def test_a_filter_that_does_not_fit(cli, where, message):
    cli("index build queries.csv --id sku -o index")
    assert message in cli("search index queries.csv --where", where).err
    assert cli("search index queries.csv --where", "shop::float < 15").column("id") == ["1", "1"]
