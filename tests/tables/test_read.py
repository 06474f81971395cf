import csv
import gzip
import io
import json
import os
import random

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from simsearch.tables import dialect, jsonl, store
from simsearch.tables.write import write

ROWS = [
    ["id", "name", "price", "emb"],
    ["007", "Café, noir; hot", "1.10", "[0.5, 1.25]"],
    ["7", 'Say "hi"', "1e3", "[1.0, 2.0]"],
    ["18446744073709551616", " NA ", "true", "[-3.0, 2.0]"],
]
CLEAN = pl.DataFrame([[*row[:3], json.loads(row[3])] for row in ROWS[1:]], schema=ROWS[0], orient="row")


def lines(separator=",", quote_all=False):
    def cell(text):
        needs_quotes = quote_all or separator in text or '"' in text
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    return [separator.join(map(cell, row)) for row in ROWS]


def read(tmp_path, content, name="table.csv", **options):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ss.scan(path, **options).collect()


SAVED = {
    "plain": "\n".join(lines()) + "\n",
    "no last line end": "\n".join(lines()),
    "CRLF": "\r\n".join(lines()),
    "CR": "\r".join(lines()),
    "CR CR LF": "\r\r\n".join([*lines(), ""]),
    "mixed line ends": "{}\r\n{}\n{}\r{}\n".format(*lines()),
    "byte-order mark": "\ufeff" + "\n".join(lines(quote_all=True)),
    "semicolons": "\n".join(lines(";")),
    "tabs": "\n".join(lines("\t")),
    "empty rows": "\n{}\n\n{}\n  \n{}\n,,,\n{}\n,,,\n\n".format(*lines()),
    "title": "\n".join(["Export of March", "", *lines()]),
    "title with a comma": "\n".join(["Export, March", "", *lines()]),
    "title with a comma over semicolons": "\n".join(["Export, March", "", *lines(";")]),
    "title with a bar": "\n".join(["Export | March", "", *lines()]),
    "title padded by a spreadsheet": "\n".join(["Export;;;", "March;;;", ";;;", *lines(";")]),
    "padded title with a comma": "\r\n".join(["\ufeffExport, March;;;", "", *lines(";")]),
    "title with every cell quoted": "\n".join(['"Export, March","","",""', *lines(quote_all=True)]),
    "notes above": "\n".join(["# Exported: 2024-03-01", '# 5" nails [all, by size]', *lines()]),
    "bars": "\n".join(lines("|")),
    "title over CR CR LF": "\r\r\n".join(["Export", *lines("\t")]),
    "Excel's sep line": "\n".join(["sep=;", *lines(";")]),
    "padding column": ",\n".join([*lines(), ""]),
    "spaces in the header": "\n".join(["id , name , price , emb ", *lines()[1:]]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_file_as_saved_gives_the_clean_table(tmp_path, form):
    assert_frame_equal(read(tmp_path, SAVED[form]), CLEAN)


def test_endings_compression_and_encodings(tmp_path):
    text = "\n".join(lines("\t"))
    assert_frame_equal(read(tmp_path, text, "a [copy].TSV"), CLEAN)
    assert_frame_equal(read(tmp_path, gzip.compress(text.encode()), "a.csv.gz"), CLEAN)
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        assert_frame_equal(read(tmp_path, text.encode(encoding), encoding=encoding), CLEAN)
        with pytest.raises(ss.StorageError, match=r"table\.csv.*encoding"):
            read(tmp_path, text.encode(encoding))
    with pytest.raises(ss.OptionError, match="encoding"):
        read(tmp_path, text, encoding="zlib")


def test_commas_in_the_text_of_a_tab_separated_file(tmp_path):
    frame = read(tmp_path, "text\temb\n" + "one, two, three\t[1,2,3]\n" * 5, "a.tsv")
    assert frame.rows() == [("one, two, three", [1, 2, 3])] * 5


def test_stray_quotes_in_a_tab_separated_file_lose_nothing(tmp_path):
    texts = ['"Hi" there', '"never closed', '5" nail', "plain"]
    rows = "".join(f"[0.5,1]\t{text}\n" for text in texts)
    assert read(tmp_path, "emb\ttext\n" + rows, "a.tsv")["text"].to_list() == texts
    late = read(tmp_path, "emb\ttext\n" + "[0.5,1]\tplain\n" * 50_000 + rows, "a.tsv")
    assert late["text"][50_000:].to_list() == texts
    split = read(tmp_path, 'text\temb\n"To be\t[0.5,1]\nor not"\t[1.5,1]\n', "a.tsv")
    assert split["text"].to_list() == ['"To be', 'or not"']


def test_a_quoted_cell_past_the_limit(tmp_path):
    with pytest.raises(ss.LimitError, match="8 MiB"):
        read(tmp_path, 'id,text\n1,"' + "x" * (17 << 20) + '"\n2,y\n')


@pytest.mark.parametrize("separator", ",;\t|")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, separator):
    chance = random.Random(0)
    pieces = ['"', " ", "\n", "\r\n", ",", ";", "\t", "|", "[", "]", "{", "1.5", "é", "word"]
    for _ in range(30):
        names = chance.sample(
            ["id", "price, net", "size [cm]", 'the "name"', "two\nlines", "emb"], chance.randint(2, 5)
        )
        rows = [tuple("x".join(chance.choices(pieces, k=chance.randint(2, 4))) for _ in names) for _ in range(5)]
        quoting, end = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), chance.choice(["\n", "\r\n"])
        csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=end).writerows(
            [names, *rows]
        )
        frame = read(tmp_path, text.getvalue(), vectors=[])
        assert (frame.columns, frame.rows()) == (names, rows)


@pytest.mark.parametrize("skip_rows", [None, 0])
@pytest.mark.parametrize(
    ("separator", "name"), [("\t", "size (w,h,d)"), (";", "Preis, netto, EUR"), (",", "a;b"), (",", "p(a|b|c)")]
)
def test_a_name_may_hold_other_separators(tmp_path, separator, name, skip_rows):
    frame = read(tmp_path, f"id{separator}{name}\n1{separator}2\n", skip_rows=skip_rows)
    assert frame.to_dicts() == [{"id": "1", name: "2"}]


def test_quoted_code_is_not_taken_for_rows(tmp_path):
    code = "x = [1.5, 2.5];\ny = 2;"
    assert read(tmp_path, f'id;code\n1;"{code}"\n').rows() == [("1", code)]


def test_dropping_an_apostrophe_is_told_once(tmp_path, caplog):
    assert read(tmp_path, "id,text\n1,'tis\n2,=A1\n3,\n")["text"].to_list() == ["'tis", "=A1", None]
    assert not caplog.records
    assert read(tmp_path, "id,text\n1,'tis\n2,'@ann hi'\n3,\n")["text"].to_list() == ["'tis", "@ann hi'", None]
    [record] = caplog.records
    assert "'@ann hi'" in record.getMessage()


def test_a_long_header(tmp_path):
    names = [f"{place}{'x' * 1000}" for place in range(50)]
    assert read(tmp_path, "Title\n" + ",".join(names) + "\n" + ",".join("a" * 50)).columns == names


def test_a_file_of_one_column(tmp_path):
    assert read(tmp_path, "sku\nsp|1\nsp|2\n").to_dict(as_series=False) == {"sku": ["sp|1", "sp|2"]}
    assert read(tmp_path, "my vector\n[1.5, 2]\n", "a.tsv").rows() == [([1.5, 2],)]
    from_pandas = 'emb\n"array([1., 2.,\n 3., 4.])"\n""\n"[5., 6.]"\n'
    assert read(tmp_path, from_pandas)["emb"].to_list() == [[1, 2, 3, 4], None, [5, 6]]


def test_what_pandas_writes_for_numpy_cells(tmp_path):
    cells = "".join(f'{row},"{np.arange(40.0) + row}"\n' for row in range(300))
    frame = read(tmp_path, ",emb\n" + cells)
    assert frame.columns == ["", "emb"]
    assert frame["emb"].to_list() == (np.arange(40) + np.arange(300)[:, None]).tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,emb\na,"[1,2]"\nb,"[3,4]",x\nc,"[1,1]"\n', "line 3 has 3 cell.*header, on line 1, has 2"),
        ("id;emb\na;[1,2]\nb\nc;[1,1]\n", "line 3 has 1 cell"),
        ("id,emb\na,[1,2]\nb,[3,4]\n", "needs quotes"),
        ('id,emb\na,"[1,2]"\nb,"[3,', "'\"\\[3,' does not end.*cut short"),
        ("score,note\n" + "1,fine\n" * 50_000 + '0,"5 inch\n1,lost\n', "5 inch' does not end"),
        ("score,note\n" + '1,"a, b"\n' * 20_000 + '0,"5 inch\n1,lost\n', "5 inch' does not end"),
        ("id,text\n" + '1,"a, b"\n' * 20_000 + '2,"Hello" she said\n', "she said' does not end"),
        ('id;emb;text\n1;[1.5, 2];"To be\n2;[2.5, 2];a nail of 5"\n', "To be' does not end"),
        ('emb|text\n[1e-3, 2]|"To be\n[2e-3, 2]|a nail of 5"\n', "To be' does not end"),
        ('id,text\n1,"Say \\"hi\\""\n', "quote within quotes"),
        ("score,label\n\n0.5,1,\n0.7,0,\n", "line . has 3 cell"),
        ("id\na\nb\nc;d\n", "line 4 is either the header, or a value"),
        ('Export, March\nid,name,emb\na,b,"[1,2]"\n', "if that line is a title, say with skip_rows"),
        ("a;[1,2,3]\nb;[3,4,5]\n", "needs a header row"),
        ('id,emb\na,"[0. 0. ... 0.]"\n', "row 0.*dropped"),
        ('a,"[1,2]"\nb,"[3,4]"\n', "needs a header row"),
        ('id,emb\na,"[1,2]",\nb,"[3,4]",\nc,"[3,4]",\n', "header"),
        ('id,emb\na,"[1,2]"\n' + "id,x,emb\n" + 'b,1,"[3,4]"\n' * 5, "line 3 has 3 cell"),
        ('id,id,emb\na,b,"[1,2]"\n', "two columns named 'id'"),
        ('Keys,,Values\nid,name,emb\na,b,"[1,2]"\n', "column 2 has values but no name.*skip_rows"),
        ("", "is empty"),
        ("\n \n", "is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_an_ambiguous_csv_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ss.SimsearchError, match=message):
        read(tmp_path, content)


def test_skip_rows_settles_the_header(tmp_path):
    assert read(tmp_path, 'Keys,,Values\nid,name,emb\na,b,"[1,2]"\n', skip_rows=1).rows() == [("a", "b", [1, 2])]


def test_only_columns_that_look_like_vectors_are_converted(tmp_path):
    content = "cite;tags;phone;emb\n[1] Smith;[1, 2];(555) 123;[0.5, 1]\n[2] Jones;[3];(555) 456;\n"
    assert read(tmp_path, content).rows() == [
        ("[1] Smith", "[1, 2]", "(555) 123", [0.5, 1]),
        ("[2] Jones", "[3]", "(555) 456", None),
    ]
    assert read(tmp_path, content, vectors="TAGS").row(0)[1::2] == ([1, 2], "[0.5, 1]")
    assert set(read(tmp_path, content, vectors=[]).dtypes) == {pl.String}
    with pytest.raises(ss.SchemaError, match="no column 'vec'; the columns are 'cite', 'tags'"):
        read(tmp_path, content, vectors=["vec"])


def test_a_long_csv_file_streams_and_takes_filters(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_ROW_BYTES", 1000)
    monkeypatch.setattr(dialect, "_BLOCK_CHARACTERS", 100)
    (path := tmp_path / "long.csv").write_text("id,emb\n" + "".join(f'{row},"[{row}.5,\n1]"\n' for row in range(900)))
    frame = ss.scan(path)
    assert frame.collect()["emb"].list.first().to_list() == [row + 0.5 for row in range(900)]
    assert frame.filter(pl.col("id") == "777").select("emb").collect().rows() == [([777.5, 1],)]
    assert frame.head(500).filter(pl.col("id").str.ends_with("99")).collect().height == 5
    assert frame.select(pl.len()).collect().item() == 900
    wide = read(tmp_path, "id\n" + "a\n" * 400 + "b" * 900 + "\nc\n")
    assert wide["id"].to_list() == ["a"] * 400 + ["b" * 900, "c"]
    with pytest.raises(ss.LimitError, match="limit"):
        read(tmp_path, "id,emb\na,[1]\n" + "b" * 5000 + ",[2]\n")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n \n"])
def test_json_lines_as_saved(tmp_path, end):
    content = "\ufeff" + end.join(json.dumps(row, ensure_ascii=False) for row in CLEAN.to_dicts())
    assert_frame_equal(read(tmp_path, content, "a.JSONL"), CLEAN)


def test_json_lines_are_typed_from_every_line(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "_BLOCK_CHARACTERS", 100)
    last = '{"id": "007", "emb": [0.5, NaN, 3], "late": 18446744073709551615}\n'
    frame = read(tmp_path, '{"id": 1, "emb": [1]}\n' * 300 + last, "a.jsonl")
    assert (frame.row(0), frame.row(-1)) == (("1", [1], None), ("007", [0.5, None, 3], 2**64 - 1))
    with pytest.raises(ss.StorageError, match=r"a\.jsonl: line 301 is not one JSON object"):
        read(tmp_path, '{"id": 1, "emb": [1]}\n' * 300 + last[:20], "a.jsonl")


def test_json_that_is_not_lines_of_like_objects(tmp_path, monkeypatch):
    with pytest.raises(ss.StorageError, match="line 1 is not one JSON object"):
        read(tmp_path, '[{"emb": [1]}]', "a.jsonl")
    with pytest.raises(ss.SchemaError, match="one type"):
        read(tmp_path, '{"emb": [1]}\n{"emb": 3}', "a.jsonl")
    monkeypatch.setattr(store, "MOST_ROW_BYTES", 1000)
    monkeypatch.setattr(jsonl, "_BLOCK_CHARACTERS", 100)
    with pytest.raises(ss.LimitError, match="over the limit"):
        read(tmp_path, '{"a": 1}\n{"a": "' + "x" * 2000 + '"}', "a.jsonl")


def test_sparks_json(tmp_path):
    content = '{"v":{"type":1,"values":[1.0,2.0]}}\n{"v":{"type":0,"size":2,"indices":[1],"values":[5.0]}}\n{}'
    assert read(tmp_path, content, "part-0.json")["v"].to_list() == [[1, 2], [0, 5], None]


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_arrow_layouts(tmp_path, writer):
    table = CLEAN.to_arrow()
    with writer(str(tmp_path / "a.arrow"), table.schema) as file:
        file.write_table(table)
    assert_frame_equal(ss.scan(tmp_path / "a.arrow").collect(), CLEAN)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "i1"])
@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (4,)])
def test_npy(tmp_path, dtype, shape):
    matrix = np.asfortranarray(np.arange(np.prod(shape)).reshape(shape), dtype)
    np.save(tmp_path / "a.npy", matrix)
    vectors = ss.scan(tmp_path / "a.npy").collect()["vector"]
    assert vectors.to_list() == np.atleast_2d(matrix).tolist()
    assert vectors.dtype == pl.Series(np.zeros((1, shape[-1]), dtype[-2:])).dtype


@pytest.mark.parametrize(
    ("matrix", "error"),
    [
        (np.array([[1], None], object), ss.StorageError),
        (np.zeros((2, 2, 2)), ss.SchemaError),
        (np.array(["a"]), ss.SchemaError),
        (np.zeros((1, 70_000), "i1"), ss.LimitError),
    ],
)
def test_npy_that_is_no_matrix(tmp_path, matrix, error):
    np.save(tmp_path / "a.npy", matrix)
    with pytest.raises(error, match=r"a\.npy"):
        ss.scan(tmp_path / "a.npy")


def test_fvecs(tmp_path):
    rows = np.array([(2, [1.5, 2]), (2, [3, 4])], [("width", "<i4"), ("vector", "<f4", 2)])
    assert read(tmp_path, rows.tobytes(), "a.fvecs")["vector"].to_list() == [[1.5, 2], [3, 4]]
    with pytest.raises(ss.StorageError, match="cut short"):
        read(tmp_path, rows.tobytes()[:-1], "a.fvecs")
    rows["width"][1] = 3
    with pytest.raises(ss.StorageError, match="found 3 at row 1"):
        read(tmp_path, rows.tobytes(), "a.fvecs")


@pytest.mark.parametrize("ending", ["parquet", "arrow", "npy", "fvecs", "jsonl", "csv.gz"])
@pytest.mark.parametrize("content", [b"", b"not what its ending says"])
def test_a_damaged_file_is_named(tmp_path, ending, content):
    with pytest.raises(ss.StorageError, match=f"bad.{ending}"):
        read(tmp_path, content, f"bad.{ending}")


@pytest.fixture
def dataset(tmp_path):
    folder = tmp_path / "run=1 [final]"
    for name, row in [
        ("shop=007/year=2024/b.PARQUET", 1),
        ("shop=007/year=2024/a.parquet", 0),
        ("shop=7/year=2025/a.parquet", 2),
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        CLEAN[row].write_parquet(folder / name)
    for litter in ("_SUCCESS", ".a.parquet", "README.md", "_temporary/a.parquet"):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_text("litter")
    return folder


def test_a_folder_is_read_in_name_order_with_its_partitions(dataset):
    expected = CLEAN.with_columns(shop=pl.Series(["007", "007", "7"]), year=pl.Series([2024, 2024, 2025]))
    assert_frame_equal(ss.scan(dataset).collect(), expected)
    assert_frame_equal(ss.scan(dataset / "shop=007" / "year=2024").collect(), CLEAN[:2])


def test_a_folder_of_text_files(tmp_path):
    parts = {"day=1/a.jsonl": '{"v": "[1, 2]"}', "day=1/b.jsonl": "", "day=2/a.jsonl": '{"id": 7, "v": "[3, 4]"}'}
    for name, content in parts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    frame = ss.scan(tmp_path)
    assert frame.collect().to_dicts() == [{"v": [1, 2], "id": None, "day": 1}, {"v": [3, 4], "id": 7, "day": 2}]
    assert frame.filter(pl.col("v").list.first() > 1).select("day").collect().item() == 2
    assert frame.select(pl.len()).collect().item() == 2


def test_a_glob_leaves_out_a_writers_litter(dataset):
    assert ss.scan(dataset.parent / "run*" / "**" / "a.parquet").collect()["id"].to_list() == CLEAN["id"][::2].to_list()


def test_a_shard_that_does_not_fit_is_named(dataset):
    odd = dataset / "shop=7" / "year=2025" / "odd.parquet"
    CLEAN.drop("name").write_parquet(odd)
    with pytest.raises(ss.SchemaError, match=r"odd\.parquet has the columns"):
        ss.scan(dataset)
    odd.write_bytes(odd.read_bytes()[:100])
    with pytest.raises(ss.StorageError, match=r"odd\.parquet is damaged"):
        ss.scan(dataset)
    odd.rename(odd.with_suffix(".csv"))
    with pytest.raises(ss.OptionError, match="mixes kinds of file"):
        ss.scan(dataset)


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_shards_are_widened_unless_that_rounds_an_id(tmp_path, ending):
    write([pl.DataFrame({"id": [1.5]})], tmp_path / f"a.{ending}")
    write([pl.DataFrame({"id": [2]})], tmp_path / f"b.{ending}")
    assert ss.scan(tmp_path).collect()["id"].to_list() == [1.5, 2]
    write([pl.DataFrame({"id": [2**53 + 1]})], tmp_path / f"c.{ending}")
    with pytest.raises(ss.SchemaError, match=rf"c\.{ending} has values in column 'id'"):
        ss.scan(tmp_path).collect()


@pytest.mark.parametrize("other", [pl.Int64, pl.Datetime("ms")])
def test_shards_keep_their_times_or_are_refused(tmp_path, other):
    for name, dtype in {"a": pl.Datetime("ns"), "b": other}.items():
        pl.DataFrame({"at": pl.Series([1]).cast(dtype)}).write_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(ss.SchemaError, match=r"\.parquet has .* in column 'at'"):
        ss.scan(tmp_path).collect()


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_link_back_up_repeats_no_rows(dataset):
    (dataset / "shop=7" / "all").symlink_to(dataset)
    assert ss.scan(dataset).collect().height == 3


def test_paths_that_name_no_table(tmp_path):
    with pytest.raises(FileNotFoundError):
        ss.scan(tmp_path / "*.parquet")
    with pytest.raises(ss.OptionError, match="holds no tables"):
        ss.scan(tmp_path)
    with pytest.raises(ss.OptionError, match=r"known endings are \.parquet"):
        read(tmp_path, "", "a.docx")


def test_json_lines_never_round_an_integer(tmp_path):
    path = tmp_path / "ids.jsonl"
    path.write_text('{"id": 1.0}\n{"id": 1e300}\n{"id": 9007199254740992}\n')
    assert ss.scan(path).collect()["id"].to_list() == [1, 1e300, 2**53]
    path.write_text('{"id": 1.0}\n{"id": 9007199254740993}\n')
    with pytest.raises(ss.SchemaError, match="9007199254740993"):
        ss.scan(path).collect()
