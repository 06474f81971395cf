"""Tables as they come out of the other steps, or out of a file or a stream."""

import polars as pl
import pytest

import simsearch as ss

TEXTS = pl.DataFrame({"text": list("abcd"), "emb": [[1.0, 0.0], [1.0, 0.1], [1.0, 0.5], [0.0, 1.0]]})
POSITIVES = pl.DataFrame({"anchor": [0, 1], "positive": [1, 2]})


@pytest.mark.parametrize("corpus", [None, TEXTS])
def test_within_one_table_a_known_match_is_no_negative_either_way_round(corpus):
    assert ss.mine_negatives(TEXTS, corpus, POSITIVES, n=1)[:, :3].rows() == [(0, 1, 2), (1, 2, 3)]
    assert ss.mine_negatives(TEXTS, corpus, POSITIVES, n=1, text="text").rows() == [tuple("abc"), tuple("bcd")]


def test_two_tables_have_separate_ids():
    assert ss.mine_negatives(TEXTS, TEXTS.clone(), POSITIVES, n=1)[:, :3].rows() == [(0, 1, 2), (1, 2, 0)]


@pytest.mark.parametrize("labels", [[1, 0], [1, -1], [True, None], ["TRUE", "FALSE"]])
def test_labelled_non_matches_are_not_taken_for_positives(labels):
    with pytest.raises(ss.DataError, match="at row 1; keep only the matches"):
        ss.mine_negatives(TEXTS, positives=POSITIVES.with_columns(label=pl.Series(labels)))


@pytest.mark.parametrize("labels", [[1, 1], [0, 7], ["cards", "loans"]])
def test_other_label_columns_among_the_positives_are_ignored(labels):
    mined = ss.mine_negatives(TEXTS, positives=POSITIVES.with_columns(label=pl.Series(labels)), n=1)
    assert mined["negative"].to_list() == [2, 3]


def test_streams_are_read_once():
    texts, positives = (table.to_arrow().to_reader() for table in (TEXTS, POSITIVES))
    assert ss.mine_negatives(texts, texts, positives, n=1)["negative"].to_list() == [2, 3]
    scored = pl.DataFrame({"score": [0.75], "label": [0]}).to_arrow().to_reader()
    assert ss.Labeler.from_thresholds(0.5).disagreements(scored).rows() == [(0.75, 0, 0.25)]


def test_a_scanned_csv_calibrates_like_its_path(tmp_path):
    (path := tmp_path / "checked.csv").write_text("score,label\n1,TRUE\n0.75,TRUE\n0.25,FALSE\n0,FALSE\n")
    assert ss.calibrate(ss.scan(path), holdout=0).match == ss.calibrate(path, holdout=0).match == 0.5


@pytest.mark.parametrize("column", [pl.Series([[1]] * 4), pl.Series([object()] * 4)])
@pytest.mark.parametrize("options", [{"label": "odd"}, {"label": "text", "text": "odd"}])
def test_classes_and_texts_are_plain_values(column, options):
    with pytest.raises(ss.SchemaError, match="column 'odd'"):
        ss.mine_negatives(TEXTS.with_columns(odd=column), on="emb", **options)
