"""One set of defaults on records of many shapes and types."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from tests.labeling.records import CYRILLIC, HAN, answer, films, one_table, people, products, two_tables
from tests.labeling.test_matcher import matcher_of

SHAPES = {
    "people": (lambda: two_tables(people, 400), 0.9, 0.97),
    "films": (lambda: two_tables(films, 400), 0.9, 0.97),
    "products": (lambda: two_tables(products, 400), 0.9, 0.97),
    "Cyrillic": (lambda: two_tables(people, 400, syllables=CYRILLIC), 0.9, 0.97),
    "Chinese": (lambda: two_tables(people, 400, syllables=HAN, lengths=(1, 2)), 0.9, 0.97),
    "few matches": (lambda: two_tables(people, 600, shared=0.05), 0.3, 0.93),
    "many to many": (lambda: two_tables(films, 250, copies=(1, 2, 3)), 0.8, 0.93),
    "one table": (lambda: one_table(people, 300), 0.75, 0.95),
    "tiny": (lambda: two_tables(films, 12), 0.9, 1),
}


@pytest.mark.parametrize(("make", "unanswered", "answered"), SHAPES.values(), ids=SHAPES)
def test_accuracy_with_no_answers_and_with_a_hundred(make, unanswered, answered):
    task = make()
    matcher = matcher_of(task)
    assert ss.evaluate(matcher.matches(), task.gold).f1 >= unanswered
    for _ in range(4):
        matcher.learn(answer(matcher.ask(25), task.gold))
    assert ss.evaluate(matcher.matches(), task.gold).f1 >= answered


def test_copies_of_a_record_do_not_cancel_out():
    task = two_tables(films, 300, shared=1)
    a, b = matcher_of(task).matches().row(0)[:2]
    copies = pl.concat([task.right.filter(id=b)] * 5).with_columns(id=-pl.int_range(1, 6))
    task = task._replace(right=pl.concat([task.right, copies]))
    assert matcher_of(task).matches().filter(id_a=a)["id_b"].to_list() == [b]
    assert len(matcher_of(task, relation="m:m").matches().filter(id_a=a)) == 6


def test_one_answer_settles_the_pairs_between_two_groups():
    table = one_table(films, 40, copies=(4,)).left
    twins = pl.concat([table.filter(id=0)] * 4).with_columns(id=pl.int_range(1000, 1004))
    others = twins.with_columns(pl.col("id") + 1000, title=pl.lit("Quite another name"), cast=None, year=1900)
    matcher = ss.Matcher(pl.concat([table, twins, others], how="vertical_relaxed"), on=table.columns[1:], id="id")
    between = pl.col("id_a").is_between(1000, 1003) & (pl.col("id_b") >= 2000)
    assert len(matcher.ask(10).filter(between)) <= 1
    for label in (True, False):
        matcher.learn(pl.DataFrame({"id_a": [1000], "id_b": [2000], "label": [label]}))
        assert len(matcher.matches().filter(between)) == 16 * label


@pytest.mark.parametrize("short", ["brand", "title"])
def test_long_text_identifies_records_whose_short_text_is_common_or_missing(short):
    task = two_tables(products, 300, shared=1)
    filler = " with free delivery to your door and a warranty of two years" * 3
    change = {
        "text": pl.col("title") + filler,
        "title": pl.when(pl.col("id") % 3 > 0).then("title"),
        "brand": pl.lit("Acme"),
    }
    task = task._replace(left=task.left.with_columns(**change), right=task.right.with_columns(**change))
    found = matcher_of(task, on=[short, "text"]).pairs()
    assert ss.evaluate(found, task.gold).recall > 0.97
    assert ss.evaluate(found.filter("label"), task.gold).f1 > 0.8


def test_numbers_alone_that_are_close_but_never_equal():
    rng = np.random.default_rng(0)
    things = rng.lognormal(size=(1500, 5))
    left, right = (pl.DataFrame(things * rng.normal(1, 0.01, things.shape)) for _ in range(2))
    matches = ss.Matcher(left[:1000], right[500:], on=left.columns, relation="1:1").matches()
    assert ss.evaluate(matches, pl.DataFrame({"id_a": range(500, 1000), "id_b": range(500)})).f1 > 0.9


def test_columns_of_every_type_and_with_no_value():
    columns = {
        "name": ["red kettle", "blue sofa"],
        "emb": [[1.0, 0.0], [0.0, 1.0]],
        "time": [time(9), time(17)],
        "moment": [datetime(2020, 1, 1, 9, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)],
        "length": [timedelta(1), timedelta(minutes=3)],
        "money": [Decimal("1.50"), Decimal("70")],
        "huge": [1e308, -float("inf")],
        "^a.*$": pl.Series(["x", "y"], dtype=pl.Enum(["x", "y"])),
    }
    table = pl.DataFrame(columns)
    for other in (table, pl.DataFrame({name: [None, None] for name in columns} | {"name": columns["name"]})):
        matcher = ss.Matcher(table, other, on=list(columns))
        assert sorted(matcher.matches().select("id_a", "id_b").rows()) == [(0, 0), (1, 1)]
        assert matcher.explain(0, 1)["evidence"].is_finite().all()
        assert len(matcher.ask(9)) == 4


def test_vectors_alone_with_several_columns_and_missing_rows():
    rng = np.random.default_rng(0)
    things = rng.normal(size=(2, 300, 24))
    left, right = (
        pl.DataFrame({"picture": noisy[0, rows], "caption": noisy[1, rows].astype(np.float32)}).with_columns(
            pl.when(pl.int_range(200) % 7 > 0).then("picture")
        )
        for rows in (slice(200), slice(100, 300))
        for noisy in [things + 0.4 * rng.normal(size=things.shape)]
    )
    matcher = ss.Matcher(left, right, on=["picture", "caption"], relation="1:1")
    assert ss.evaluate(matcher.matches(), pl.DataFrame({"id_a": range(100, 200), "id_b": range(100)})).f1 > 0.95
    assert matcher.ask(1).columns == ["id_a", "id_b", "purpose", "label"]
    assert len(matcher.report.candidate_notes) == 2


@pytest.mark.parametrize("shape", [people, films, products])
def test_a_csv_file_gives_what_its_typed_table_gives(shape, tmp_path):
    task = two_tables(shape, 100)
    task.left.write_csv(path := tmp_path / "left.csv", null_value="NA")
    typed, as_text = (
        matcher_of(task).pairs(),
        ss.Matcher(path, task.right, task.fields, id="id", relation="1:1").pairs(),
    )
    assert as_text.cast({"id_a": pl.Int64}).equals(typed)


@pytest.mark.parametrize(
    ("left", "right", "kind"),
    [
        (["$1,299.00", "$5.50", "$70"], ["1.299,00 €", "5,50 €", "70 €"], "number"),
        (["12.50", "3.25", "1,5"], [12.5, 3.25, 1000.0], "number"),
        (["23.02.2001", "01.03.1990"], ["2/23/2001", "3/1/1990"], "date"),
        (["23 Feb 2001", "1 March 1990"], ["February 23, 2001", "Mar 1, 1990"], "date"),
        (["03/02/2001", "01/07/1990"], ["03/02/2001", "01/07/1990"], "text"),
        ([1299, 5, 70], [1299.0, 5.0, 70.0], "number"),
        ([date(2001, 2, 3), date(1990, 1, 1), None], ["2001-02-03", "1990-01-01 00:00", ""], "date"),
        (pl.Series(["Crème Brûlée", "ÅNGSTRÖM", "x"], dtype=pl.Categorical), ["creme brulee", "angstrom", "x"], "text"),
        ([["red", "blue"], ["green"], []], ["blue, red", "green", None], "text"),
        ([[101, 202], [303], []], [[202, 101], [303], None], "text"),
        ([True, False, None], [True, False, None], "text"),
    ],
)
def test_values_are_compared_whatever_their_type_and_spelling(left, right, kind):
    matcher = ss.Matcher(pl.DataFrame({"x": left}), pl.DataFrame({"x": right}), on="x", relation="1:1")
    assert matcher.report.fields.filter(field="x")["kind"].item() == kind
    assert {(0, 0), (1, 1)} <= set(matcher.matches().select("id_a", "id_b").rows())


@pytest.mark.parametrize(
    ("left", "right", "matches"),
    [
        ([], ["red kettle"], 0),
        ([], None, 0),
        (["red kettle"], None, 0),
        ([None, ""], [None, "?!"], 0),
        (["red kettle"], ["Red kettle"], 1),
        (["red kettle"], ["garden hose"], 0),
        (["red kettle", "blue sofa", "oak table"], ["garden hose", "usb cable", "wool scarf"], 0),
        (["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Alan Kay"], None, 1),
        (["red kettle"] * 30, None, 435),
        (["red kettle", "blue sofa", "Red Kettle", "oak table"], None, 1),
    ],
)
def test_the_smallest_tables(left, right, matches, tmp_path):
    tables = [pl.DataFrame({"x": cells}, {"x": pl.String}) for cells in (left, right) if cells is not None]
    matcher = ss.Matcher(*tables, on="x")
    assert len(matcher.matches()) == matcher.report.matches == matches
    assert matcher.learn(matcher.ask()).learn(matcher.audit()).answers.is_empty()
    matcher.save(tmp_path / "model")
    assert len(ss.Matcher(*tables, model=tmp_path / "model").pairs(precision=0.9)) == matcher.report.candidates


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": None}, "name the fields"),
        ({"on": "colour"}, "no column 'colour'"),
        ({"on": "nested"}, "should hold text, numbers, dates or vectors"),
        ({"left_on": "emb"}, "only with vectors"),
        ({"left_on": ["x", "emb"]}, "as many `on` columns"),
        ({"left_on": "emb", "right_on": "wide"}, "vectors in 'emb'.* one width"),
        ({"left_by": "x", "right_by": "size"}, "column 'x' is String but the right column 'size'"),
        ({"id": "x"}, "'a' again at row 1"),
        ({"relation": "one"}, "relation must be one of"),
    ],
)
def test_mistakes_are_named(options, message):
    table = pl.DataFrame({"x": ["a", "a"], "emb": [[1.0], [2.0]], "nested": [{"y": 1}] * 2})
    table = table.with_columns(wide=[1.0, 2.0], size=1)
    with pytest.raises(ss.SimsearchError, match=message):
        ss.Matcher(table, table, **({} if "right_on" in options else {"on": "x"}) | options)
