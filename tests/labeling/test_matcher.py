"""The matcher's promises about questions, answers, audits and saved models."""

import math
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import simsearch as ss
from tests.labeling.records import answer, films, one_table, people, two_tables

PAIR = ["id_a", "id_b"]
FILMS = two_tables(films, 400, shared=0.7)


def matcher_of(task=FILMS, **options):
    return ss.Matcher(task.left, task.right, **{"on": task.fields, "id": "id", "relation": task.relation} | options)


def taught(task=FILMS, rounds=2, **options):
    matcher = matcher_of(task, **options)
    for _ in range(rounds):
        matcher.learn(answer(matcher.ask(25), task.gold))
    return matcher


def said(pairs, label):
    return pairs.select(*PAIR, label=pl.lit(label))


def pair_set(frame):
    return set(frame.select(PAIR).rows())


def own_evidence(matcher, a, b):
    return matcher.explain(a, b).filter(pl.col("field") != "(rival pairs)")["evidence"].sum()


def test_questions_show_both_records_and_are_never_repeated():
    matcher, asked = matcher_of(), []
    for label in ("unsure", "no", "yes"):
        questions = matcher.ask(20)
        asked += questions.select(PAIR).rows()
        matcher.learn(said(questions, label))
    assert len(set(asked)) == 60
    assert questions.columns == [
        *PAIR,
        *(f"{name}_{side}" for name in FILMS.fields for side in "ab"),
        "purpose",
        "label",
    ]
    assert questions["label"].null_count() == 20
    assert questions["title_b"].to_list() == FILMS.right["title"].gather(questions["id_b"] - 1_000_000).to_list()


def test_the_order_and_spelling_of_answers_change_nothing(tmp_path):
    first = taught()
    rows = first.answers.sample(fraction=1, shuffle=True, seed=0)
    rows[:20].with_columns(pl.col("label").replace({"yes": " TRUE", "no": "0"})).write_csv(tmp_path / "some.csv")
    second = matcher_of().learn(rows[20:].select(*PAIR, label=pl.when(label="yes").then(1).otherwise(-1)))
    second.learn(tmp_path / "some.csv")
    assert_frame_equal(first.pairs(), second.pairs(), check_exact=True)
    assert_frame_equal(first.ask(), second.ask())


def test_unsure_blank_and_withdrawn_answers_teach_nothing():
    matcher = matcher_of()
    before, questions = matcher.pairs(), matcher.ask(10)
    assert matcher.learn(questions).answers.is_empty()
    assert matcher.learn(said(questions, "Unsure")).pairs().equals(before)
    assert not matcher.learn(said(questions, "yes")).pairs().equals(before)
    assert matcher.learn(said(questions, "undo")).pairs().equals(before)
    assert matcher.ask(10).equals(questions)


@pytest.mark.parametrize("purpose", ["teach", "audit"])
def test_an_answer_overrides_the_model_and_an_earlier_answer(purpose):
    matcher = matcher_of()
    best, candidates = matcher.matches()[0], pair_set(matcher.pairs())
    a = best["id_a"].item()
    stranger = pl.DataFrame({"id_a": a, "id_b": next(b for b in FILMS.right["id"] if (a, b) not in candidates)})
    matcher.learn(said(stranger, True).with_columns(purpose=pl.lit(purpose)))
    assert matcher.matches().filter(id_a=a).rows() == [(*stranger.row(0), 1.0, True, False)]
    matcher.learn(pl.concat([said(best, "yes"), said(stranger, "no"), said(best, "no")]))
    assert not pair_set(matcher.matches()) & (pair_set(best) | pair_set(stranger))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id_b": [1_000_000, 5]}, "ids of the right table; found 5 at row 1"),
        ({"label": ["yes", "perhaps so"]}, "perhaps so.* at row 1"),
        ({"label": [0, -1]}, "both 0"),
        ({"purpose": ["teach", "fun"]}, "'fun' at row 1"),
    ],
)
def test_wrong_answers_are_refused_whole(change, message):
    matcher = matcher_of()
    with pytest.raises(ss.DataError, match=message):
        matcher.learn(pl.DataFrame({"id_a": [0, 1], "id_b": [1_000_000, 1_000_001], "label": [1, 1]} | change))
    assert matcher.answers.is_empty()


@pytest.mark.parametrize("relation", ["1:1", "m:1", "1:m", "m:m"])
def test_the_relation_limits_partners(relation):
    found = matcher_of(two_tables(people, 100, copies=(2,)), relation=relation).matches()
    assert found["id_a"].is_unique().all() == (relation[2] == "1")
    assert found["id_b"].is_unique().all() == (relation[0] == "1")


def test_within_one_table_a_pair_is_listed_once_and_answered_in_either_order():
    matcher = matcher_of(one_table(people, 100))
    assert (matcher.pairs()["id_a"] < matcher.pairs()["id_b"]).all()
    best = matcher.matches()[0]
    matcher.learn(best.select(id_a="id_b", id_b="id_a", label=False))
    assert not pair_set(best) & pair_set(matcher.matches())


def test_names_may_differ_by_side_and_keys_limit_the_pairs():
    right = FILMS.right.rename(lambda name: name.upper())
    names = {"left_on": FILMS.fields, "right_on": right.columns[1:], "left_id": "id", "right_id": "ID"}
    assert ss.Matcher(FILMS.left, right, relation="1:1", **names).pairs().equals(matcher_of().pairs())
    questions = ss.Matcher(FILMS.left, right, left_by="year", right_by="YEAR", **names).ask(10_000)
    assert len(questions) > 500
    assert questions["year_a"].to_list() == questions["year_b"].drop_nulls().to_list()


def test_a_feature_of_your_own_is_learned_and_must_be_given_again(tmp_path):
    partner = FILMS.gold.select(id="id_b", code="id_a")
    task = FILMS._replace(right=FILMS.right.join(partner, on="id", how="left", maintain_order="left"))
    features = {"same code": (pl.col("id_a") == pl.col("code_b")).fill_null(False)}
    matcher = taught(task, on="title", features=features)
    assert matcher.report.fields["field"][0] == "same code"
    matcher.save(path := tmp_path / "model")
    with pytest.raises(ss.OptionError, match="pass its features again"):
        ss.Matcher(task.left, task.right, model=path)
    with pytest.raises(ss.SchemaError, match="_a or _b"):
        matcher_of(features=[pl.col("year").alias("new") > 0])


def test_an_audit_corrects_only_its_own_pairs_until_teaching_withdraws_it():
    matcher = taught()
    before, drawn = matcher.matches(), matcher.audit(100)
    assert matcher.report.precision_at_least is None
    assert pair_set(drawn) <= pair_set(before.filter(~pl.col("answered")))
    matcher.learn(pl.concat([said(drawn[:3], "no"), said(drawn[3:], "yes")]))
    assert (
        matcher.matches()
        .filter(~pl.col("answered"))
        .equals(before.filter(~pl.col("answered")).join(drawn, on=PAIR, how="anti", maintain_order="left"))
    )
    report = matcher.report
    assert (report.audited, report.audit_errors, report.matches) == (100, 3, len(before) - 3)

    pool = len(before.filter(~pl.col("answered")))
    possible = [
        wrong
        for wrong in range(pool)
        if sum(math.comb(wrong, seen) * math.comb(pool - wrong, 100 - seen) for seen in range(4))
        > math.comb(pool, 100) / 10
    ]
    assert report.precision_at_least == pytest.approx(1 - (max(possible) - 3) / report.matches)
    assert matcher_of().learn(matcher.answers.reverse()).report.precision_at_least == report.precision_at_least

    assert matcher.learn(said(matcher.ask(1), "unsure")).report.precision_at_least == report.precision_at_least
    assert matcher.learn(said(matcher.ask(1), "no")).report.precision_at_least is None
    assert not pair_set(drawn[:3]) & pair_set(matcher.matches())
    again = matcher.audit(40)
    assert not pair_set(again) & pair_set(drawn)
    assert matcher.learn(said(again, "yes")).report.audited >= 40


def test_skipped_audit_rows_count_as_wrong_and_chosen_rows_are_no_audit():
    drawn = matcher_of().audit(80).with_columns(label=pl.lit("yes"))
    report = matcher_of().learn(pl.concat([drawn[:10], drawn[15:]])).report
    assert (report.audited, report.audit_errors) == (80, 5)
    best = said(matcher_of().matches()[:80], "yes").with_columns(purpose=pl.lit("audit"))
    assert matcher_of().learn(best).report.precision_at_least is None


def test_pairs_are_true_only_as_far_as_an_audit_shows(caplog):
    matcher = taught()
    assert matcher.pairs(precision=0.9).filter("label")["answered"].all()
    assert "audit()" in caplog.text
    labelled = matcher.learn(answer(matcher.audit(100), FILMS.gold)).pairs(precision=0.9)
    assert len(labelled) == matcher.report.candidates
    assert ss.evaluate(labelled.filter("label"), FILMS.gold).f1 > 0.9
    assert pair_set(matcher.pairs().filter("label")) == pair_set(matcher.matches())


def test_an_explanation_adds_up_to_the_score():
    matcher = taught()
    a, b, score = matcher.pairs().filter(pl.col("score").is_between(0.01, 0.99)).row(0)[:3]
    explained = matcher.explain(a, b)
    assert explained["evidence"].sum() == pytest.approx(math.log(score / (1 - score)), abs=1e-4)
    assert explained.filter(field="title")["value_a"].item() == FILMS.left["title"][a]
    assert matcher.report.fields["share"].sum() == pytest.approx(1)
    assert set(matcher.report.fields["field"]) == set(FILMS.fields)
    assert "character 3-grams" in str(matcher.report)


def test_a_saved_model_scores_the_same_pairs_and_a_small_new_batch(tmp_path):
    matcher = taught(FILMS._replace(left=FILMS.left[:360]), rounds=3)
    matcher.save(path := tmp_path / "model.safetensors")
    again = ss.Matcher(FILMS.left[:360], FILMS.right, model=path)
    again.save(copy := tmp_path / "copy.safetensors")
    assert copy.read_bytes() == path.read_bytes()
    for pair in FILMS.gold.filter(pl.col("id_a") < 360).head(3).rows():
        assert own_evidence(again, *pair) == pytest.approx(own_evidence(matcher, *pair))
    batch = ss.Matcher(FILMS.left[360:], FILMS.right, model=path)
    assert ss.evaluate(batch.matches(), FILMS.gold.filter(pl.col("id_a") >= 360)).f1 > 0.92


def test_a_damaged_or_newer_model_is_refused(tmp_path):
    matcher_of().save(path := tmp_path / "model")
    whole = Path(path).read_bytes()
    for content, message in [
        (whole[:-50], "damaged"),
        (whole[:-64] + bytes(64), "damaged"),
        (whole.replace(b'version\\": 1', b'version\\": 2'), "version 2"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ss.StorageError, match=message):
            matcher_of(model=path)


def test_the_stored_model_of_version_1_scores_as_it_did():
    """Its weights are of use only while each signal means what it meant."""
    shared = {"about": ["A kettle of brushed steel, KT-17, that boils 1.7 litres. " * 3], "emb": [[3.0, 4.0]]}
    left = pl.DataFrame({"title": ["Acme kettle KT-17"], "price": [39.5], "since": ["2020-05-01"], **shared})
    right = left.with_columns(
        title=pl.lit("Stählern kettle KT17"), price=41, since=pl.lit("2020-05-03"), emb=[4.0, 3.0]
    )
    stored = ss.Matcher(left, right, model=Path(__file__).parents[1] / "samples" / "matcher-v1.safetensors")
    assert own_evidence(stored, 0, 0) == pytest.approx(5.363, abs=0.005)
