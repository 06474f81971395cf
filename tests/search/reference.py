"""Brute force in float64, and awkward data for it to check."""

import numpy as np
import pytest

from simsearch.kernels.cpu import instruction_set
from simsearch.search.rows import read_rows
from simsearch.vectors.arrays import as_vectors

ENGINES = ["auto", "faiss", *(["int8"] if instruction_set() else [])]
each_engine = pytest.mark.parametrize("engine", ENGINES)


def rows_of(matrix, metric="cosine"):
    return read_rows(as_vectors("the matrix", matrix), metric)


def true_scores(queries, corpus, metric="cosine"):
    """Score every pair, with NaN where undefined. Extended precision keeps the one rounding to float32 right."""
    q, x = np.asarray(queries, np.longdouble), np.asarray(corpus, np.longdouble)
    with np.errstate(all="ignore"):
        scores = q @ x.T
        if metric == "cosine":
            scores /= np.sqrt(np.outer((q * q).sum(axis=1), (x * x).sum(axis=1)))
        scores[~np.isfinite(q).all(axis=1)] = scores[:, ~np.isfinite(x).all(axis=1)] = np.nan
        return scores.astype(np.float32)


def stored_scores(queries, corpus):
    scores = true_scores(queries.matrix, corpus.matrix, queries.metric)
    scores[~queries.defined] = scores[:, ~corpus.defined] = np.nan
    return scores


RULES = ["groups", "allowed", "floors", "ceilings", "skip", "after", "before"]


def draw_rules(rules, scores, random):
    """Return the corpus's groups and a search's options, and set to NaN the scores that they leave out."""
    query_count, row_count = scores.shape
    numbers, options, groups = np.arange(row_count), {}, None
    if "floors" in rules:
        options["floors"] = np.nan_to_num(scores[:, 0], nan=-np.inf)
        scores[scores < options["floors"][:, None]] = np.nan
    if "ceilings" in rules:  # each is one of the scores, to show that it is inclusive
        options["ceilings"] = np.nan_to_num(scores[:, -1], nan=np.inf)
        scores[scores > options["ceilings"][:, None]] = np.nan
    if "groups" in rules:
        count = random.choice([1, 3, 100])
        groups, options["groups"] = (
            random.integers(-1, count, row_count),
            random.integers(-1, count + 1, query_count),
        )
        scores[(options["groups"][:, None] != groups) | (groups < 0)] = np.nan
    if "allowed" in rules:
        options["allowed"] = random.random(row_count) < random.choice([0.02, 0.5, 0.95])
        scores[:, ~options["allowed"]] = np.nan
    if "skip" in rules:
        options["skip"] = np.nan_to_num(scores, nan=-np.inf).argmax(axis=1)
        scores[numbers == options["skip"][:, None]] = np.nan
    if "after" in rules:
        options["after"] = random.integers(random.integers(-1, row_count), row_count, query_count)
        scores[numbers <= options["after"][:, None]] = np.nan
    if "before" in rules:
        options["before"] = random.integers(0, row_count + 1, query_count)
        scores[numbers >= options["before"][:, None]] = np.nan
    return groups, options


def brute_force(scores, k=None, threshold=None):
    """Return (query, row, score) of each hit. NaN matches nothing."""
    hits = []
    for query, row_scores in enumerate(scores):
        rows = np.flatnonzero(row_scores >= np.float32(-np.inf if threshold is None else threshold))
        rows = rows[np.argsort(-row_scores[rows], kind="stable")][:k]
        hits += [(query, int(row), float(row_scores[row])) for row in rows]
    return hits


def as_tuples(hits):
    return list(zip(*(column.tolist() for column in hits), strict=True))


def clustered(rows, width=32, seed=0, topics=300, noise=0.6):
    """Vectors around topics that are the same for every seed."""
    centres = np.random.default_rng(99).normal(size=(topics, width))
    random = np.random.default_rng(seed)
    return (centres[random.integers(topics, size=rows)] + noise * random.normal(size=(rows, width))).astype(np.float32)


KINDS = ["normal", "ties", "near duplicates", "huge component", "narrow cone", "mixed lengths", "sparse", "undefined"]


def awkward(kind, rows, width, random):
    matrix = random.normal(size=(rows, width))
    if kind == "ties":
        matrix = random.integers(-1, 3, size=(max(1, rows // 8), width))[random.integers(max(1, rows // 8), size=rows)]
    elif kind == "near duplicates":
        matrix = matrix[random.integers(min(rows, 3), size=rows)] + 1e-6 * random.normal(size=matrix.shape)
    elif kind == "huge component":
        matrix[:, random.integers(width)] *= 1e4
    elif kind == "narrow cone":
        matrix = matrix * 10.0 ** -random.integers(1, 5) + 1
    elif kind == "mixed lengths":
        matrix *= 10.0 ** random.integers(-30, 30, size=(rows, 1))
    elif kind == "sparse":
        matrix *= random.random(matrix.shape) < 2 / width
    elif kind == "undefined":
        matrix[random.random(rows) < 0.2] = 0
        matrix[random.random(rows) < 0.2, 0] = random.choice([np.nan, np.inf])
    return matrix.astype(np.float32)
