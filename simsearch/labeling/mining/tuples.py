"""Mined rows as a table of training examples."""

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.mining.records import Records
from simsearch.search.hits import Hits, concatenate


def _table(
    roles: dict[str, tuple[Records, Array]], labels: dict[str, Array], scores: dict[str, Array], details: bool
) -> pl.DataFrame:
    """A trainer reads every column but `label` as an input, so texts come alone unless `details`."""
    ids = {role: records.ids[rows] for role, (records, rows) in roles.items()}
    texts = {
        role: records.side.table.take(rows, [records.text]).to_series()
        for role, (records, rows) in roles.items()
        if records.text is not None
    }
    if not texts:
        return pl.DataFrame({**ids, **labels, **scores})
    extra = {**{f"{role}_id": column for role, column in ids.items()}, **scores} if details else {}
    return pl.DataFrame({**texts, **labels, **extra})


def row_count(output: str, positives: Hits, negatives: Hits) -> int:
    if output == "pairs":
        return len(positives.row) + len(negatives.row)
    firsts, stops = np.searchsorted(negatives.query, [positives.query, positives.query + 1])
    return int((stops - firsts).sum())


def as_triplets(anchors: Records, corpus: Records, positives: Hits, negatives: Hits, *, details: bool) -> pl.DataFrame:
    firsts, stops = np.searchsorted(negatives.query, [positives.query, positives.query + 1])
    counts = stops - firsts
    positives = positives.take(np.repeat(np.arange(len(counts)), counts))
    negatives = negatives.take(np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts))
    roles = {
        "anchor": (anchors, positives.query),
        "positive": (corpus, positives.row),
        "negative": (corpus, negatives.row),
    }
    return _table(roles, {}, {"positive_score": positives.score, "negative_score": negatives.score}, details)


def as_pairs(anchors: Records, corpus: Records, positives: Hits, negatives: Hits, *, details: bool) -> pl.DataFrame:
    both = concatenate([positives, negatives])
    order = np.argsort(both.query, kind="stable")
    both, labels = both.take(order), (order < len(positives.row)).astype(np.int64)
    roles = {"anchor": (anchors, both.query), "candidate": (corpus, both.row)}
    return _table(roles, {"label": labels}, {"score": both.score}, details)
