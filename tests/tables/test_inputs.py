"""Every function takes the same inputs, picks columns by the same rule, and leaves rows and ids as they were."""

import datetime
import json
import math
import uuid
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.sparse

import simsearch as ss
from simsearch.cli.app import execute
from simsearch.tables import dialect
from simsearch.tables.write import write

MATRIX = np.array([[3, 4], [4, -3], [3, 4.25]], np.float32)
TABLE = pl.DataFrame({"id": ["a", "b", "c"], "emb": MATRIX.tolist()})
AS_TEXT = TABLE.with_columns(emb=pl.Series(map(str, MATRIX.tolist())))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content):
    if callable(content):
        content(name)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def paired(data, **options):
    return ss.pairs(data, threshold=0.9, **options).select("id_a", "id_b").rows()


class ShuffledDataset:
    """Like Hugging Face's, whose stored table is not in the order of its rows."""

    num_rows, data = 3, TABLE.reverse().to_arrow()

    def with_format(self, _kind):
        return TABLE.to_arrow()


ROWS, VECTORS = TABLE.to_dicts(), MATRIX.tolist()
FILES = {
    "array.json": json.dumps(ROWS),
    "under_a_key.json": json.dumps({"count": 3, "rows": ROWS}, indent=2),
    "one_line.json": json.dumps({"rows": ROWS}) + "\n",
    "columns.json": json.dumps(TABLE.to_dict(as_series=False)),
    "matrix.json": json.dumps(VECTORS),
    "lines.json": lines(ROWS),
    "nested.jsonl": lines({"_id": 1, "_source": {"tags": [1, 2], "emb": row}} for row in VECTORS),
    "batch.jsonl": lines({"body": {"data": [{"index": 0, "embedding": row}]}} for row in VECTORS),
    "wrapped.jsonl": lines({"emb": [row]} for row in VECTORS),
    "dimensions.tsv": "".join(f"{x}\t{y}\n" for x, y in VECTORS),
    "named_dimensions.csv": "".join(f"w{y},{x},{y}\n" for x, y in VECTORS),
    "decimal_commas.csv": "".join(f"{x};{y}\n" for x, y in VECTORS).replace(".", ","),
    "words.vec": "3 2\n" + "".join(f'" {x} {y} \n' for x, y in VECTORS),
    "no_counts.vec": "".join(f"7 {x} {y}\n" for x, y in VECTORS),
    "one.npz": lambda name: np.savez(name, MATRIX),
    "two.npz": lambda name: np.savez_compressed(name, ids=["a", "b", "c"], emb=MATRIX),
    "a.safetensors": safetensors.numpy.save({"embeddings": MATRIX.astype(np.float16)}),
    "a.fbin": np.array([3, 2], "<u4").tobytes() + MATRIX.tobytes(),
    "a.i8bin": np.array([3, 2], "<u4").tobytes() + MATRIX.astype("i1").tobytes(),
    "beside_tags.parquet": AS_TEXT.with_columns(tags=pl.Series([[1, 2], [1, 2], [9, -1]])).write_parquet,
}
OBJECTS = {
    "text in a frame": lambda: AS_TEXT,
    "text in a query": lambda: AS_TEXT.lazy().with_columns(tags=[1, 2]),
    "a struct": lambda: TABLE.select(pl.struct("id", "emb")),
    "a PyArrow dataset": lambda: pyarrow.dataset.dataset(TABLE.to_arrow()),
    "a Hugging Face dataset": ShuffledDataset,
}


@pytest.mark.parametrize("name", [*FILES, *OBJECTS])
def test_every_function_finds_the_same_vectors(name):
    data = OBJECTS[name]() if name in OBJECTS else saved(name, FILES[name])
    assert paired(data) == [(0, 2)]
    assert ss.dedupe(data, threshold=0.9, memory=2000)["duplicate_of"].to_list() == [None, None, 0]
    assert len(ss.join(data, data, threshold=0.9)) == 5
    assert ss.Index.build(data).search(data, threshold=0.9)["query"].to_list() == [0, 0, 1, 2, 2]
    if name in FILES:
        assert paired(ss.scan(name)) == [(0, 2)]
        assert execute(["pairs", name, "--threshold", "0.9", "-o", "out.parquet"]) == 0
        assert pl.read_parquet("out.parquet").row(0)[:2] == (0, 2)


def test_a_json_object_loses_no_key():
    assert paired(saved("columns.json", FILES["columns.json"]), id="id") == [("a", "c")]
    row = {"doc": {"emb": [0.5, 1.0]}, "authors": [{"name": "x"}]}
    assert ss.scan(saved("part-0.json", json.dumps(row)), vectors=[]).collect().to_dicts() == [row]


def test_bvecs():
    rows = np.array([(2, [1, 200]), (2, [3, 4])], [("width", "<i4"), ("vector", "u1", 2)])
    assert ss.scan(saved("a.bvecs", rows.tobytes())).collect()["vector"].to_list() == [[1, 200], [3, 4]]


def test_a_dotted_path_names_one_of_several_fields():
    path = saved("a.jsonl", lines({"doc": {"title": [1.0, 1.0], "body": row}, "parts": [row, row]} for row in VECTORS))
    assert paired(path, on="doc.body") == [(0, 2)]
    for on in (None, "doc"):
        with pytest.raises(ss.SchemaError, match=r"'doc\.title', 'doc\.body'; choose with on="):
            paired(path, on=on)
    with pytest.raises(ss.DataError, match="one vector a row; found 2 at row 0"):
        paired(path, on="parts")


@pytest.mark.parametrize(
    "other", [[0.5, 0.5], "[0.5, 0.5]", "[1, 2]", bytes(4), "0.5 0.5", [[0.5], [0.5]], ""], ids=repr
)
def test_integers_are_never_taken_while_another_column_could_be_the_vectors(other):
    with pytest.raises(ss.SchemaError, match="'codes', 'other'; choose with on="):
        paired(pl.DataFrame({"codes": [[1, 2, 3]] * 200, "other": [other] * 200}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (scipy.sparse.csr_array(MATRIX), "SciPy sparse matrix"),
        (("a.npz", lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(MATRIX))), "SciPy sparse matrix"),
        (("a.npz", lambda name: np.savez(name, train=MATRIX, test=MATRIX[:1])), r"'train' \(3, 2\), 'test'"),
        (("a.json", json.dumps({"train": ROWS, "test": ROWS})), "'train' and 'test'"),
        (("a.json", json.dumps(ROWS)[:-5]), "damaged"),
        (("a.json", json.dumps({"emb": {"0": [0.5], "1": [0.5]}})), "orient='records'"),
        (("a.fbin", FILES["a.fbin"][:-1]), "cut short"),
        (("a.csv", "0,1\n0.5,0.5\n"), "either a vector or a header"),
        (("a.jsonl", '{"a": {"n": 0.5}}\n{"a": {"n": 9007199254740993}}'), "9007199254740993"),
        (("a.jsonl", '{"a": [0.5, 9007199254740993]}'), "9007199254740993"),
        (("a.jsonl", '{"a": "\\ud83d\\ude00"}\n{"a": "cut \\ud83d"}'), "line 2 has half"),
        (("a.jsonl", '{"a": Infinity}'), "line 1"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(data, message):
    read = (lambda: ss.scan(saved(*data)).collect()) if isinstance(data, tuple) else lambda: ss.Index.build(data)
    with pytest.raises(ss.SimsearchError, match=message):
        read()


def test_a_pandas_frame():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"emb": VECTORS}, index=pd.RangeIndex(10, 40, 10, name="doc"))
    assert paired(frame, id="doc") == [(10, 30)]
    with pytest.raises(ss.SchemaError, match=r"one type.*column id"):
        paired(frame.assign(id=[1, "b", 3]))


def test_a_row_of_nulls_keeps_its_number():
    table = pl.concat([AS_TEXT[:1], AS_TEXT.clear(1), AS_TEXT[2:]])
    table.write_csv("a.csv")
    assert paired("a.csv") == paired(ss.scan("a.csv")) == [(0, 2)]
    assert ss.Index.build("a.csv").search(VECTORS[2], 1)["id"].item() == 2
    assert paired("a.csv", id="id") == [("a", "c")]
    assert paired(saved("typed.csv", Path("a.csv").read_text().replace("\n", "\n\n"))) == [(0, 1)]

    table.select("emb").write_csv("one.csv")
    with pytest.raises(ss.StorageError, match="empty line between its rows"):
        paired("one.csv")
    write([table.select("emb")], "ours.csv")
    assert paired("ours.csv") == [(0, 2)]
    assert paired(saved("ends.csv", AS_TEXT.select("emb").write_csv() + "\n\n")) == [(0, 2)]


@pytest.mark.parametrize("ids", [["A1", "B;2", "C;3"], ["B;2", "C;3"], ["A", "x|y", "z|w"]])
def test_a_separator_in_a_lone_column_of_ids(ids):
    assert ss.scan(saved("a.csv", "\n\n".join(["sku\n" + "\n".join(ids), "last"]))).collect().to_dict(
        as_series=False
    ) == {"sku": [*ids, "last"]}


def test_line_ends_in_quotes_survive_any_cut(monkeypatch):
    path = saved("a.csv", "id,text\r\n" + '1,"a\r\nb\rc\n"\r\n' * 5)
    for size in range(1, 40):
        monkeypatch.setattr(dialect, "_BLOCK_CHARACTERS", size)
        assert ss.scan(path).collect()["text"].to_list() == ["a\r\nb\rc\n"] * 5


def test_a_sheet_with_decimal_commas_and_words_for_labels():
    words = ["no", "N", "Yes", "y"]
    path = saved("a.csv", "score;label\n" + "".join(f"0,{row:02}5;{words[row // 5]}\n" for row in range(20)))
    clean = pl.DataFrame({"score": [float(f"0.{row:02}5") for row in range(20)], "label": np.arange(20) >= 10})
    assert str(ss.calibrate(path)) == str(ss.calibrate(ss.scan(path))) == str(ss.calibrate(clean))


def test_another_programs_apostrophes_are_kept():
    assert ss.scan(saved("a.csv", "id\n'=x\n=x\n")).collect()["id"].to_list() == ["'=x", "=x"]


@pytest.mark.parametrize(("ids", "dtype"), [([2**64 - 1, 5, 6], pl.UInt64), ([2**64 - 1, -5, 6], pl.Int128)])
@pytest.mark.parametrize("memory", [1000, "1GB"])
def test_long_ids(ids, dtype, memory):
    path = saved("a.jsonl", lines({"id": id, "emb": row} for id, row in zip(ids, VECTORS, strict=True)))
    ss.dedupe(path, threshold=0.9, id="id", out="out.parquet", memory=memory)
    marked = ss.scan("out.parquet").collect()
    assert (marked["id"].dtype, marked["id"].to_list(), marked["duplicate_of"][2]) == (dtype, ids, ids[0])
    assert paired("out.parquet", id="id", memory=memory) == [(ids[0], 6)]


@pytest.mark.parametrize("memory", [1000, "1GB"])
def test_parquet_types_that_polars_lacks(memory):
    ids, never = [uuid.UUID(int=number << 70) for number in range(3)], datetime.datetime(9999, 12, 31)
    table = pa.table({"id": pa.array([id.bytes for id in ids], pa.uuid()), "until": [never] * 3, "emb": VECTORS})
    counter = {"index_columns": [{"kind": "range", "name": "doc", "start": 1, "stop": 4, "step": 1}]}
    table = table.replace_schema_metadata({"pandas": json.dumps(counter)})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, row_group_size=2)
    expected = [(str(id), never, row, doc) for id, row, doc in zip(ids, VECTORS, [1, 2, 3], strict=True)]
    assert ss.scan("a.parquet").collect().rows() == expected
    assert ss.dedupe("a.parquet", threshold=0.9, memory=memory)[:, :4].rows() == expected

    duckdb.sql(f"""copy (select '{ids[1]}'::uuid id, '{{"a":1}}'::json j, [1.5::float] emb) to 'b.parquet'""")
    assert ss.dedupe("b.parquet", threshold=0.9, memory=memory).row(0)[:2] == (str(ids[1]), '{"a":1}')
    with pa.ipc.new_file("a.arrow", table.schema) as file:
        file.write_table(table)
    assert ss.scan("a.arrow").collect().rows() == expected


def test_uuids_of_an_arrow_table_are_text_as_in_files():
    ids = [uuid.UUID(int=number << 64) for number in range(3)]
    table = TABLE.drop("id").to_arrow().append_column("id", pa.array([each.bytes for each in ids], pa.uuid()))
    assert paired(table, id="id") == [(str(ids[0]), str(ids[2]))]


def test_nan_is_no_id():
    with pytest.raises(ss.DataError, match="an id in every row"):
        paired(TABLE.with_columns(id=pl.Series([1, math.nan, 2], dtype=pl.Float64)), id="id")


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("offer", [{"price": math.inf}, [1.0, -math.inf], [{"prices": [math.inf]}]])
def test_an_infinity_is_not_written_as_null(offer, out):
    table = TABLE.with_columns(offer=pl.Series([None, offer, None]))
    with pytest.raises(ss.DataError, match="'offer' holds an infinity"):
        ss.dedupe(table, on="emb", threshold=0.9, out=out)


@pytest.mark.parametrize("missing", [None, math.nan, "", " ", "NULL", "\\N", "nan", "#N/A", b"", {"shop": None}])
def test_a_missing_key_matches_nothing(missing):
    key = {float: 1.0, bytes: b"7", dict: {"shop": 7}}.get(type(missing), "NA")
    table = pl.DataFrame({"key": [missing, missing, key, key], "emb": [[1.0]] * 4})
    assert paired(table, by="key") == [(2, 3)]
    assert ss.Index.build(table).search(table, 4, by="key")["query"].to_list() == [2, 2, 3, 3]


@pytest.mark.parametrize("word", ["NA", "None"])
def test_a_key_in_csv_that_may_be_missing_or_a_name_is_asked_about(word):
    path = saved("a.csv", f'region,emb\nEU,"[3.0, 4.0]"\n{word},"[3.0, 4.0]"\n{word},"[3.0, 4.0]"\n')
    index = ss.Index.build(ss.scan(path))
    for call in (paired, index.search, partial(ss.Matcher, on="emb"), partial(ss.join, right=index)):
        with pytest.raises(ss.DataError, match=f"'{word}' at row 1, which may be a missing key or a name"):
            call(path, by="region")
    assert paired(ss.scan(path), by="region") == [(1, 2)]


def test_a_csv_files_keys_take_the_other_sides_type():
    path = saved("a.csv", 'sku,shop,emb\n1,7,"[3.0, 4.0]"\n2,NA,"[3.0, 4.0]"\n')
    products = TABLE.select(sku=pl.Series([10, 20, 30]), shop=pl.Series([8, 7, 7]), emb="emb")
    index = ss.Index.build(products, id="sku")
    for corpus in (products, index):
        assert ss.join(path, corpus, by="shop", k=1).select("sku", "sku_right").rows() == [("1", 30)]
    assert ss.join(products, path, by="shop", threshold=0.9)["sku"].to_list() == [30]
    assert ss.dedupe(path, threshold=0.9, by="shop", against=index)["duplicate_of"].to_list() == [30, None]
    known = pl.DataFrame({"anchor": [1], "positive": [10]})
    assert ss.mine_negatives(path, products, known, id="sku", n=1).row(0)[:3] == (1, 10, 30)
    assert index.search(path, 1, by="shop")["id"].to_list() == [30]
    index.add(path)
    assert index.to_frame(vectors=False).rows()[3:] == [(1, 7), (2, None)]


@pytest.mark.parametrize("name", ["^a$", "*"])
@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_a_name_that_polars_takes_for_a_pattern(name, ending):
    def run(table, *words):
        write([table.with_columns(a=-1.0).rename({"x": name})], f"in.{ending}")
        assert execute([words[0], f"in.{ending}", *words[1:], "-o", "out.parquet"]) == 0
        return pl.read_parquet("out.parquet")

    for vectors in (TABLE, AS_TEXT):
        assert run(vectors.rename({"emb": "x"}), "pairs", "--threshold", "0.9").row(0)[:2] == (0, 2)
        assert run(vectors.rename({"emb": "x"}), "score", "--b", "[3,4]")["score"][0] == 1
    named = TABLE.with_columns(x=pl.Series(["1", "2", "3"]))
    assert run(named, "dedupe", "--threshold", "0.9", "--id", name)["duplicate_of"][2] == "1"
    assert run(named, "dedupe", "--threshold", "0.9", "--order-by", name, "--descending")["duplicate_of"][0] == 2
    assert run(named, "pairs", "--threshold", "0.9", "--by", name, "--columns", name).is_empty()
    assert run(named, "join", f"in.{ending}", "--by", name)[name].to_list() == ["1", "2", "3"]
    assert run(named, "label", "--score", name, "--match", "2")["label"].to_list() == [False, True, True]
    assert sorted(run(named, "sample", "-n", "3")[name]) == ["1", "2", "3"]
    assert execute(["index", "build", f"in.{ending}", "--id", name, "-o", "index"]) == 0
    assert execute(["index", "update", "index", f"in.{ending}"]) == 0
    assert ss.Index.load("index").search(TABLE, 1)["id"].to_list() == ["1", "2", "3"]

    scored = pl.DataFrame({name: ["0.75", "0.25", "0.0"], "a": 1.0, "label": [0, 0, 1]})
    labeler = ss.Labeler.from_thresholds(0.5)
    assert labeler.disagreements(scored, name)[name].to_list() == [0, 0.75]
