from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import simsearch as ss
from simsearch.tables.write import write
from tests.labeling.records import one_table, products, two_tables

MATCH = "match left.csv right.csv --on title,brand,price --id id --relation 1:1"
IDS = ["id_a", "id_b"]


@pytest.fixture
def gold():
    """Two catalogues, whose ids have leading zeros."""
    task = two_tables(products, 150)
    padded = pl.col("^id.*$").cast(pl.String).str.zfill(8)
    task.left.with_columns(padded, pl.col("title") + " é").write_csv("left.csv")
    task.right.with_columns(padded).write_csv("right.csv")
    return task.gold.with_columns(padded)


def filled(path, gold):
    sheet, truth = ss.scan(path).collect(), set(gold.rows())
    return sheet.with_columns(label=pl.Series(["yes" if pair in truth else "no" for pair in sheet[IDS].rows()]))


def library():
    return ss.Matcher("left.csv", "right.csv", on=["title", "brand", "price"], id="id", relation="1:1")


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_two_sheets_and_an_audit_give_what_the_library_does(cli, gold, kind):
    matcher, given = library(), ""
    for name, draw in (("first", "--ask 20"), ("second", "--ask 20"), ("audit", "--audit 30")):
        assert cli(f"{MATCH} {given} {draw} -o {name}.{kind}").status == 0
        sheet = filled(f"{name}.{kind}", gold)
        assert sheet[IDS].equals((matcher.audit(30) if name == "audit" else matcher.ask(20))[IDS])
        write([sheet], f"{name}.{kind}")
        matcher.learn(sheet)
        given += f" --answers {name}.{kind}"
    fields = [f"{name}_{side}" for name in ("title", "brand", "price") for side in "ab"]
    assert sheet.columns == [*IDS, *fields, "purpose", "label"]
    result = cli(f"{MATCH} {given} --save model.safetensors -o matches.parquet")
    assert pl.read_parquet("matches.parquet").equals(matcher.matches())
    assert "With 90% confidence, at least" in result.out
    assert len(cli("match left.csv right.csv --model model.safetensors").rows) > 60
    assert set(cli(f"{MATCH} {given} --precision 0.8").column("label")) >= {True, False}


def test_a_sheet_as_a_european_excel_saves_it(cli, gold):
    cli(f"{MATCH} --ask 20 -o ask.csv")
    assert Path("ask.csv").read_bytes().startswith(b"\xef\xbb\xbfid_a,")
    sheet = filled("ask.csv", gold).with_columns(label=pl.when(pl.int_range(20) > 2).then("label"))
    worked = sheet.sort("title_b").with_columns(pl.col("label").str.to_titlecase(), Notizen=pl.lit("geprüft; gut"))
    text = worked.rename({"label": "Label"}).write_csv(separator=";", line_terminator="\r\n") + ";" * 10 + "\r\n"
    Path("back.csv").write_bytes(text.encode("cp1252"))
    assert cli(f"{MATCH} --answers back.csv").rows == library().learn(sheet).matches().to_dicts()


def test_a_mangled_id_is_named_with_its_file_and_row(cli, gold):
    cli(f"{MATCH} --ask 5 -o ask.xlsx")
    assert "ask.xlsx holds no answers" in cli(f"{MATCH} --answers ask.xlsx").err
    sheet = (book := openpyxl.load_workbook("ask.xlsx")).active
    assert sheet.data_validations.dataValidation[0].formula1 == '"yes,no,unsure"'
    sheet["A4"], sheet["J4"] = (number := int(sheet["A4"].value)), "yes"
    book.save("ask.xlsx")
    error = cli(f"{MATCH} --answers ask.xlsx").err
    assert "ask.xlsx: column 'id_a'" in error
    assert f"found '{number}' at row 2" in error


def test_an_id_that_now_names_another_record_is_refused(cli):
    Path("all.csv").write_text("sku,name,price\n7,Bolt hose,5.0\n007,Acme kettle,9.0\n8,Kettle by Acme,9.0\n")
    header, line = "id_a,id_b,name_a,name_b,price_a,price_b,label\n", "match all.csv --on name,price --answers a.csv"
    Path("a.csv").write_text(f"{header},,,,,,\n8,7,Kettle by Acme,Acme kettle,9,9,yes\n")
    assert "'id_b' has '7' at row 0, but the fields there are those of '007'" in cli(f"{line} --id sku").err
    Path("a.csv").write_text(f"{header}8, 007,Kettle by Acme,Acme kettle (old),9,9,yes\n7,8,Bolt hose,,5,9,no\n")
    assert cli(f"{line} --id sku").column("id_a") == ["007"]
    Path("a.csv").write_text(f"{header}0,1,Acme kettle,Kettle by Acme,9.0,9.0,yes\n")
    assert "the table's rows have moved" in cli(line).err


@pytest.mark.parametrize(
    "line",
    [
        f"{MATCH} --ask 5 -o ask.csv",
        f"{MATCH} --answers ask.csv -o ask.csv",
        f"{MATCH} --answers ask.csv --save ask.csv",
        f"{MATCH} -o left.csv",
        "sample products.parquet -n 2 -o ask.csv",
        "evaluate ask.csv ask.csv --missed ask.csv",
        "review left.csv --on title --answers new.csv -o new.csv",
        "review left.csv --on title --answers left.csv",
    ],
)
def test_answers_and_records_are_never_written_over(cli, gold, line):
    gold.head(3).with_columns(purpose=pl.lit("teach"), label=pl.lit("yes")).write_csv("ask.csv")
    before = [Path(name).read_bytes() for name in ("ask.csv", "left.csv")]
    assert "would be lost" in cli(line).err
    assert [Path(name).read_bytes() for name in ("ask.csv", "left.csv")] == before


def test_duplicates_to_groups_to_an_evaluation(cli):
    task = one_table(products, 80)
    task.left.write_parquet("records.parquet")
    task.gold.write_csv("gold.csv")
    cli("match records.parquet --on Title --on brand,price --id id -o found.xlsx")
    cli("groups found.xlsx --records records.parquet -o groups.csv")
    matches = ss.Matcher(task.left, on=task.fields, id="id").matches()
    expected = ss.evaluate(ss.groups(matches, records=task.left), task.gold)
    assert cli("evaluate groups.csv gold.csv --missed a.jsonl --false-matches b.csv").out.strip() == str(expected)
    assert len(Path("a.jsonl").read_text().splitlines()) == len(expected.missed)
    assert len(pl.read_csv("b.csv")) == len(expected.false_matches)


def test_assign(cli):
    Path("scored.csv").write_text("ID_A;id_b;Score\n1;x;0,9\n2;x;0,8\n2;y;0,7\n")
    assert cli("assign scored.csv").column("id_b") == ["x", "y"]
    assert cli("assign scored.csv --relation m:1").column("id_b") == ["x", "x"]
    assert cli("assign scored.csv --lower-is-closer --threshold 0.8").column("id_b") == ["y"]


@pytest.fixture
def candidates():
    scores = np.random.default_rng(0).random(400, np.float32)
    columns = {"sku": range(400), "title": "é", "emb": [[0.5, 1.0]] * 400, "sku_right": range(400), "title_right": "b"}
    table = pl.DataFrame(columns).with_columns(score=scores, rank=1)
    table.write_parquet("candidates.parquet")
    return table.with_columns(label=(pl.col("score") > 0.6) ^ (pl.col("sku") % 40 == 0))


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_calibrate_reads_a_sample_that_shows_no_score(cli, candidates, kind):
    cli(f"sample candidates.parquet -n 300 -o checked.{kind}")
    sheet = ss.scan(f"checked.{kind}").collect()
    assert sheet.columns == ["sku", "sku_right", "title", "title_right", "purpose", "label", "sealed"]
    assert not sheet["label"].count()
    drawn = candidates[sheet["sku"].cast(int)]
    assert abs(np.corrcoef(sheet["sealed"].rank(), drawn["score"])[0, 1]) < 0.2
    labels = drawn["label"].replace_strict({True: "Yes", False: "n"}).scatter(0, "Unsure")
    write([sheet.with_columns(label=labels).reverse()], f"checked.{kind}")
    assert cli(f"calibrate checked.{kind} --precision 0.85 --holdout 0 -o labeler.json").status == 0
    expected = ss.calibrate(drawn[1:], precision=0.85, holdout=0).match
    assert ss.Labeler.load("labeler.json").match == pytest.approx(expected, abs=1e-7)
    rest = cli(f"sample candidates.parquet -n 300 --exclude checked.{kind}").column("sku")
    assert sorted([*rest, *drawn["sku"]]) == list(range(400))


def test_codes_are_stable_and_a_damaged_one_is_refused(cli):
    Path("checked.csv").write_text("label,sealed\nyes,kfjsui4g66k7ulguawa\nno,kwzwwqxoqqaeq\n")
    assert ss.calibrate("checked.csv", holdout=0).match == 0.5
    assert "made of the column 'distance'" in cli("calibrate checked.csv --score distance").err
    Path("checked.csv").write_text("label,sealed\nyes,kfjsui4g66k7ulguawa\nno,kwzwwzxoqqaeq\n")
    assert "at row 1" in cli("calibrate checked.csv").err


def test_sample_keeps_what_a_program_needs(cli, candidates):
    cli("sample candidates.parquet -n 5 -o drawn.parquet")
    assert pl.read_parquet("drawn.parquet").columns == candidates.columns[:-1]
    cli("sample candidates.parquet -n 5 --vectors -o drawn.csv")
    assert ss.scan("drawn.csv").collect()["emb"].to_list() == [[0.5, 1.0]] * 5
