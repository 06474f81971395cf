"""The examples' steps, on made-up vectors in place of a model's."""

import numpy as np
import polars as pl

from examples.dedupe_and_mine import training_triplets
from examples.match_catalogues import check, match


def records(prefix, vectors):
    ids = range(len(vectors))
    return pl.DataFrame({"id": ids, "text": [f"{prefix} {row}" for row in ids], "emb": vectors})


def test_matching_catalogues_labels_most_matches_rightly():
    random = np.random.default_rng(0)
    products = random.normal(size=(1_200, 24))
    left, right = (records(side, products + 0.5 * random.normal(size=products.shape)) for side in "ab")
    gold = pl.DataFrame({"id": range(1_100), "id_right": range(1_100)})
    labelled, _labeler = match(left, right[:1_100], gold, 0.8)
    assert not labelled.select("id", "id_right").is_duplicated().any()
    pairs, true_matches = check(labelled, gold).filter(by="labeler", labelled=True).row(0)[2:]
    assert true_matches > 0.9 * pairs > 400


def test_triplets_hold_no_duplicate_and_no_test_text():
    vectors = np.random.default_rng(0).normal(size=(100, 24))
    vectors[90:] = vectors[:10]
    train = records("text", vectors).with_columns(label=pl.col("id") % 4)
    triplets = training_triplets(train, records("test", vectors[80:90]))
    rows = triplets.select(pl.all().str.strip_prefix("text ").cast(int)).to_numpy()
    assert rows.shape == (3 * 80, 3)
    assert rows.max() < 80
    assert (rows[:, 0] % 4 == rows[:, 1] % 4).all()
    assert (rows[:, 0] % 4 != rows[:, 2] % 4).all()
