"""The examples' steps, on made-up vectors in place of a model's."""

import numpy as np
import polars as pl

import simsearch as ss
from examples.dedupe_and_mine import training_triplets
from examples.match_catalogues import match
from tests.labeling.records import products, two_tables


def records(prefix, vectors):
    ids = range(len(vectors))
    return pl.DataFrame({"id": ids, "text": [f"{prefix} {row}" for row in ids], "emb": vectors})


def test_matching_catalogues_ends_with_an_audited_result():
    left, right, gold, _ = two_tables(products, 500, shared=0.9)
    matcher = match(left, right, gold)
    assert ss.evaluate(matcher.matches(), gold).f1 > 0.98
    assert matcher.report.precision_at_least > 0.95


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
