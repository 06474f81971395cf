import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom

import simsearch as ss
from simsearch.labeling.calibration.bounds import pairs_needed

SAMPLE = Path(__file__).parents[1] / "samples" / "labeler-1.json"


def scored(size=2_000, gap=3.0, share=0.3, seed=0, decimals=6, dtype=pl.Float32):
    random = np.random.default_rng(seed)
    label = random.random(size) < share
    score = pl.Series((random.normal(size=size) + gap * label).round(decimals)).cast(dtype)
    return pl.DataFrame({"score": score, "label": label})


def ranked(labels):
    return pl.DataFrame({"score": -np.arange(len(labels), dtype=float), "label": labels})


def labels_of(labeler, frame):
    return frame.select(labeler.label("score")).to_series().to_list()


def f1(predicted, truth):
    return 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())


@pytest.mark.parametrize("seed", range(12))
def test_the_single_threshold_has_the_best_f1_of_all(seed):
    frame = scored(80, gap=1.5, seed=seed, decimals=seed % 3, dtype=[pl.Float32, pl.Float64, pl.Float16][seed // 4])
    score, truth = frame["score"].to_numpy(), frame["label"].to_numpy()
    predicted = np.array(labels_of(ss.calibrate(frame, holdout=0), frame))
    assert f1(predicted, truth) == max(f1(score >= threshold, truth) for threshold in score)


def test_a_threshold_between_neighbouring_floats_still_parts_them():
    frame = pl.DataFrame({"score": np.float32([0.7, np.nextafter(np.float32(0.7), 0)]), "label": [1, 0]})
    assert labels_of(ss.calibrate(frame), frame) == [True, False]


def test_the_report_matches_the_definitions():
    test = scored(500, seed=1, decimals=1)
    labeler = ss.calibrate(scored(), precision=0.95, holdout=test)
    given, truth, score = np.array(labels_of(labeler, test)), test["label"].to_numpy(), test["score"].to_numpy()
    accepted, rejected = np.equal(given, True), np.equal(given, False)
    report = labeler.report
    assert (report.pairs, report.matches) == (500, truth.sum())
    assert report.precision == pytest.approx(truth[accepted].mean())
    assert report.recall == pytest.approx(accepted[truth].mean())
    assert report.f1 == pytest.approx(f1(accepted, truth))
    assert report.missed == pytest.approx(rejected[truth].mean())
    assert report.review_share == pytest.approx(np.equal(given, None).mean())
    assert report.review_share > 0
    assert report.average_precision == pytest.approx(np.mean([truth[score >= s].mean() for s in score[truth]]))


def test_the_report_is_on_pairs_that_did_not_choose_the_threshold():
    frame = scored(200, gap=1)
    reports = [ss.calibrate(frame, seed=seed).report for seed in (0, 0, 1)]
    assert reports[0] == reports[1] != reports[2]
    assert reports[0].notes[0].startswith(f"Chosen on {200 - reports[0].pairs} pairs")
    assert reports[0].pairs in (49, 50)


@pytest.mark.parametrize(("rate", "risk"), [(0.05, 0.1), (0.5, 0.25), (0.001, 0.01), (0.9, 0.5), (0.2, 0.9)])
def test_pairs_needed_is_the_least_that_passes(rate, risk):
    for errors in range(21):
        needed = pairs_needed(errors, rate, risk)
        assert binom.cdf(errors, needed, rate) <= risk + 1e-9 < binom.cdf(errors, needed - 1, rate)


@pytest.mark.parametrize("size", [1_000, 200_000])
def test_the_thresholds_are_those_of_plain_binomial_tests(size):
    frame = scored(size, gap=2.5, dtype=pl.Float64, decimals=12).sort("score", descending=True)
    score, truth = frame["score"].to_numpy(), frame["label"].to_numpy()
    labeler = ss.calibrate(frame, precision=0.95, max_missed=0.02, holdout=0, start=110)

    counts = np.arange(110, size // 2)
    first_failure = counts[(binom.cdf(np.cumsum(~truth)[counts - 1], counts, 0.05) > 0.1).argmax()]
    assert labeler.match == score[: first_failure - 1][truth[: first_failure - 1]].min()
    assert (score[truth] <= labeler.non_match).sum() == binom.ppf(0.1, truth.sum(), 0.02) - 1


def test_a_run_of_tests_stops_at_its_first_failure():
    frame = ranked([1] * 200 + [0] * 20 + [1] * 2_000 + [0] * 500)
    assert labels_of(ss.calibrate(frame, precision=0.95, holdout=0, start=45), frame).count(True) == 200


@pytest.mark.parametrize("holdout", [0, 0.25])
@pytest.mark.parametrize(("precision", "stray"), [(0.8, 5), (0.8, 0), (0.9, 20), (0.95, 0), (0.95, 50)])
@pytest.mark.parametrize("matches", [1_000, 400])
def test_a_stray_label_near_the_top_does_not_hide_the_threshold(matches, precision, stray, holdout):
    frame = ranked([row < matches and row != stray for row in range(1_000)])
    labels = labels_of(ss.calibrate(frame, precision=precision, holdout=holdout), frame)
    assert labels.count(True) in range(matches - 5, matches + 1)


def test_rare_matches_need_no_tuning_either():
    frame = ranked([1] * 130 + [0] * 100_000)
    assert labels_of(ss.calibrate(frame, precision=0.95, holdout=0), frame).count(True) == 130


def test_a_match_without_a_score_counts_against_recall():
    frame = pl.DataFrame({"score": [0.9, 0.1, None], "label": [1, 0, 1]})
    labeler = ss.Labeler.from_thresholds(0.5)
    report = labeler.evaluate(frame)
    assert (report.pairs, report.matches, report.precision, report.recall, report.missed) == (3, 2, 1, 0.5, 0)
    assert (report.f1, report.average_precision, report.review_share) == (2 / 3, 0.5, 1 / 3)
    assert max(report.curves.recall) == 0.5
    assert labeler.evaluate(frame[2:]).recall == 0
    assert ss.calibrate(frame, holdout=frame).report.recall == 0.5

    half_unscored = pl.concat([scored(gap=20), scored(seed=1).with_columns(score=pl.lit(None, pl.Float32))])
    assert ss.calibrate(half_unscored).report.recall == pytest.approx(0.5, abs=0.1)


def test_a_title_says_which_matches_are_covered():
    frame = pl.DataFrame({"score": [0.9, 0.1, None], "label": [1, 0, 1]})
    labeler = ss.Labeler.from_thresholds(0.5)
    for pairs, scope in ((frame[:2], "among the candidates only"), (frame, "counting 1 unscored match as not found")):
        assert scope in str(labeler.evaluate(pairs)).splitlines()[0]
        assert scope in labeler.plot(pairs).hconcat[1].title.text


def test_cleanly_parted_pairs_are_all_labelled_rightly():
    frame = ranked([1] * 120 + [0] * 500)
    assert labels_of(ss.calibrate(frame, precision=0.95, holdout=0), frame) == [True] * 120 + [False] * 500


def test_a_side_without_support_labels_nothing_and_says_why():
    few = ranked([1] * 20 + [0] * 20)
    labeler = ss.calibrate(few, precision=0.95, holdout=0)
    assert labels_of(labeler, few) == [None] * 40
    assert "takes 45 pairs, and only 40" in str(labeler.report)
    assert "takes 45 labelled matches, and only 20" in str(labeler.report)

    weak = scored(gap=0.3)
    labeler = ss.calibrate(weak, precision=0.95)
    assert set(labels_of(labeler, weak)) == {None, False}
    assert "No automatic matches: the closest 51 pairs hold" in str(labeler)

    tied = pl.DataFrame({"score": 1.0, "label": [1, 0] * 200})
    assert set(labels_of(ss.calibrate(tied, precision=0.95), tied)) == {None}


@pytest.mark.parametrize("precision", [None, 0.95])
def test_a_distance_mirrors_a_similarity(precision):
    frame = scored()
    mirrored = frame.with_columns(-pl.col("score"))
    similarity = ss.calibrate(frame, precision=precision)
    distance = ss.calibrate(mirrored, precision=precision, higher_is_closer=False)
    assert labels_of(distance, mirrored) == labels_of(similarity, frame)
    assert distance.report.f1 == similarity.report.f1
    with pytest.raises(ss.DataError, match="higher_is_closer=False"):
        ss.calibrate(mirrored, precision=precision)


def test_any_table_and_label_convention_give_one_result(caplog):
    frame = scored(300)
    extra = pl.DataFrame({"score": [None, np.nan, np.inf, 9.0], "label": [False, False, False, None]}, frame.schema)
    signed = frame.with_columns(label=pl.col("label") * 2 - 1.0)
    for table in (frame.lazy(), frame.to_arrow(), signed):
        assert ss.calibrate(table) == ss.calibrate(frame)
    assert ss.calibrate(pl.concat([extra, frame]), holdout=0) == ss.calibrate(frame, holdout=0)
    assert [record.undefined_rows for record in caplog.records] == [3]


@pytest.mark.parametrize(
    ("frame", "options", "error", "message"),
    [
        (ranked([1, 0]), {"score": "cos"}, ss.SchemaError, "no column 'cos'.*'score'"),
        (ranked([1, 0]).with_columns(score=True), {}, ss.SchemaError, "should hold scores"),
        (ranked([1, 0]).with_columns(score=pl.lit("high")), {}, ss.DataError, "should hold plain numbers"),
        (ranked([1, 2]), {}, ss.DataError, "found 2 at row 1"),
        (ranked([1, 0, -1]), {}, ss.DataError, "both 0"),
        (ranked([1, 1]), {}, ss.DataError, "only matches"),
        (ranked([None, None]), {}, ss.DataError, "no row has both"),
        (ranked([1, 0]), {"precision": 95}, ss.OptionError, "below 1"),
        (ranked([1, 0]), {"max_missed": 0.1}, ss.OptionError, "need precision"),
        (ranked([1, 0]), {"holdout": 1}, ss.OptionError, "holdout"),
        (0.5, {}, ss.SchemaError, "should be a table"),
    ],
)
def test_bad_input(frame, options, error, message):
    with pytest.raises(error, match=message):
        ss.calibrate(frame, **options)


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_given_thresholds_are_inclusive_and_undefined_scores_get_no_label(dtype):
    frame = pl.DataFrame({"score": pl.Series([0.7, 0.5, 0.3, None, np.nan, np.inf, -np.inf], dtype=dtype)})
    undefined = [None] * 4
    assert labels_of(ss.Labeler.from_thresholds(0.7, 0.3), frame) == [True, None, False, *undefined]
    assert labels_of(ss.Labeler.from_thresholds(0.7), frame) == [True, False, False, *undefined]
    distance = ss.Labeler.from_thresholds(0.3, 0.7, higher_is_closer=False)
    assert labels_of(distance, frame) == [False, None, True, *undefined]
    with pytest.raises(ss.OptionError, match="higher_is_closer=False"):
        ss.Labeler.from_thresholds(0.3, 0.7)


@pytest.mark.parametrize("dtype", [pl.UInt8, pl.Int64, pl.Decimal(9, 2)])
def test_scores_need_not_be_floats(dtype):
    frame = pl.DataFrame({"score": pl.Series([1, 2, 3, 4]).cast(dtype), "label": [1, 1, 0, 0]})
    assert labels_of(ss.calibrate(frame, higher_is_closer=False), frame) == [True, True, False, False]


def test_disagreements_come_furthest_first():
    frame = pl.DataFrame({"score": [0.75, 1.0, 0.5, 0.125, 0.0, 1.0, None], "label": [0, 0, 1, 1, None, 1, 1]})
    found = ss.Labeler.from_thresholds(0.75, 0.25).disagreements(frame)
    assert found.rows() == [(1.0, 0, 0.25), (0.125, 1, 0.125), (0.75, 0, 0.0)]


def test_labels_come_back_from_a_spreadsheet(tmp_path):
    path = tmp_path / "answers.csv"
    path.write_text("id;score;label\n007;1.0;TRUE\n8;0.75;1\n9;0.5;\n10;0.25;FALSE\n", encoding="utf-8-sig")
    assert ss.calibrate(path).match == 0.5
    assert ss.Labeler.from_thresholds(2).disagreements(path)["id"].to_list() == ["8", "007"]


def test_a_saved_labeler_comes_back_whole(tmp_path):
    for labeler in (ss.calibrate(scored(), precision=0.95), ss.Labeler(None, 2, higher_is_closer=False)):
        labeler.save(tmp_path / "labeler.json")
        assert ss.Labeler.load(tmp_path / "labeler.json") == labeler == pickle.loads(pickle.dumps(labeler))


def test_the_stored_sample_opens(tmp_path):
    labeler = ss.Labeler.load(SAMPLE)
    assert (labeler.match, labeler.non_match, labeler.report.precision) == (0.75, 0.25, 0.5)
    (tmp_path / "edited.json").write_text(SAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert ss.Labeler.load(tmp_path / "edited.json") == labeler


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:80], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "{}", "not a saved labeler"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2"),
        (lambda text: json.dumps(json.loads(text) | {"match": "high"}), "finite number"),
        (lambda text: json.dumps(json.loads(text) | {"higher_is_closer": "false"}), "True or False"),
        (lambda text: json.dumps(json.loads(text) | {"report": 3}), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(ss.StorageError, match=rf"bad\.json.*{message}"):
        ss.Labeler.load(tmp_path / "bad.json")


def test_the_chart_renders_both_thresholds_at_a_size_that_ignores_the_pair_count(tmp_path):
    labeler = ss.calibrate(scored(100_000), precision=0.95)
    chart = labeler.plot()
    assert len(chart.to_json()) < 60_000
    chart.save(tmp_path / "chart.svg")
    picture = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert f"match {labeler.match:.4g}" in picture
    assert f"non-match {labeler.non_match:.4g}" in picture


def test_a_labeler_from_thresholds_draws_the_pairs_it_is_given():
    labeler = ss.Labeler.from_thresholds(1.5)
    assert "threshold 1.5" in labeler.plot(ranked([0] * 300)).to_json()
    with pytest.raises(ss.OptionError, match="pass scored"):
        labeler.plot()


def test_draws_are_seeded_disjoint_and_the_same_for_a_lazy_frame():
    frame = pl.DataFrame({"row": range(500), "#": "kept"})
    whole = ss.sample_pairs(frame, 600, seed=3)
    assert whole.sort("row").equals(frame)
    assert ss.sample_pairs(frame.lazy(), 50, skip=20, seed=3).equals(whole[20:70])
    assert not ss.sample_pairs(frame, 500, seed=4).equals(whole)
    assert ss.sample_pairs(frame.clear(), 5).equals(frame.clear())


@pytest.mark.parametrize("through_csv", [False, True])
def test_an_excluded_draw_is_not_drawn_again_after_sorting_and_scoring(tmp_path, through_csv):
    random = np.random.default_rng(0)
    shop = pl.Series(["a", None, "c"] * 400, dtype=pl.Categorical)
    pairs = {"sku": np.arange(1_200) // 4, "^sku_right$": ["007", "7", "x", "y"] * 300}
    frame = pl.DataFrame({**pairs, "shop": shop, "score": random.random(1_200), "rank": 1})
    first = ss.sample_pairs(frame, 500).with_columns(label=True)
    first.write_csv(tmp_path / "first.csv")
    again = frame.with_columns(score=random.random(1_200), rank=2).sort("score")
    second = ss.sample_pairs(again, 1_000, exclude=tmp_path / "first.csv" if through_csv else first)
    assert sorted(row[:2] for row in first.rows() + second.rows()) == sorted(row[:2] for row in frame.rows())


def test_an_id_named_like_a_pattern_excludes_its_pairs():
    frame = pl.DataFrame({"^a$": [1, 2]})
    assert ss.sample_pairs(frame, 2, exclude=frame[:1]).rows() == [(2,)]


def test_an_exclusion_that_cannot_work_is_refused():
    frame = pl.DataFrame({"id": range(9), "round": 1, "score": 0.5})
    assert len(ss.sample_pairs(frame, 9, exclude=frame.clear())) == 9
    with pytest.raises(ss.SchemaError, match="shares no id"):
        ss.sample_pairs(frame, 3, exclude=frame.select("score"))
    with pytest.raises(ss.DataError, match=r"'id', 'round'.*only its id columns"):
        ss.sample_pairs(frame, 3, exclude=frame[:3].with_columns(round=2))


def test_every_candidate_is_as_likely_to_be_drawn_first():
    frame = pl.DataFrame({"row": range(4)})
    counts = np.bincount([ss.sample_pairs(frame, 3, seed=seed)["row"][0] for seed in range(200)], minlength=4)
    assert abs(counts - 50).max() < 25


def test_a_draw_from_many_rows_is_the_start_of_a_longer_one():
    candidates = pl.DataFrame({"row": range(100_000)})
    whole = ss.sample_pairs(candidates, 200_000)
    assert whole.sort("row").equals(candidates)
    assert ss.sample_pairs(candidates, 7, skip=4).equals(whole[4:11])


@pytest.mark.parametrize("precision", [None, 0.9])
def test_the_order_of_tied_rows_changes_nothing(precision):
    frame = scored(decimals=1)
    assert ss.calibrate(frame.reverse(), precision=precision) == ss.calibrate(frame, precision=precision)


@pytest.mark.parametrize("dtype", [pl.Float16, pl.Float32, pl.Float64])
@pytest.mark.parametrize("thresholds", [(0.7, 0.1), (0.3, 0.3), (None, 0.1), (1e300, None)])
def test_the_report_counts_the_labels_that_the_expression_gives(dtype, thresholds):
    frame, labeler = scored(decimals=1, dtype=dtype), ss.Labeler(*thresholds)
    labels, report = frame.select(labeler.label()).to_series(), labeler.evaluate(frame)
    assert report.review_share == labels.null_count() / len(frame)
    assert report.recall == (labels & frame["label"]).sum() / frame["label"].sum()


def test_label_says_what_is_wrong_with_its_scores():
    labeler = ss.Labeler.from_thresholds(0.5)
    with pytest.raises(ss.SchemaError, match=r"column 'score' should hold scores .* found String; cast it"):
        pl.LazyFrame({"score": ["0.7"]}).select(labeler.label()).collect_schema()
    with pytest.raises(ss.OptionError, match="found ndarray"):
        labeler.label(np.array([0.7]))


@pytest.mark.parametrize("name", ["^a$", "*"])
def test_a_name_that_looks_like_a_pattern_is_a_name(name):
    frame = pl.DataFrame({"a": [0.0, 1.0], name: [1.0, 0.0], "label": [1, 0]})
    labeler = ss.calibrate(frame, name)
    assert frame.select(labeler.label(name))["label"].to_list() == [True, False]
    assert labeler.disagreements(frame.with_columns(label=1), name)["gap"].to_list() == [0.5]
