"""Copies and near copies give the same answers as any rows, and need few exact scores."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simsearch.kernels.cpu import instruction_set
from simsearch.search import exact, screens
from simsearch.search.corpus import Corpus
from simsearch.search.run import search
from tests.search.reference import (
    ENGINES,
    RULES,
    as_tuples,
    brute_force,
    draw_rules,
    each_engine,
    rows_of,
    stored_scores,
)

NOISES = [0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.1]


def crowded(rows, noises, random, width=48, share=0.8):
    """Random rows, of which `share` lie in crowds, one for each level of noise."""
    matrix, crowd = random.normal(size=(rows, width)), random.integers(len(noises), size=rows)
    near = random.normal(size=(len(noises), width))[crowd] + np.array(noises)[crowd, None] * matrix
    return np.where(random.random((rows, 1)) < share, near, matrix).astype(np.float32)


def always_splitting():
    return mock.patch.multiple(exact, _SPLIT_SCORES=-1, _SPLIT_SCORES_PER_ROW=0, _PART_SCORES=0)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(NOISES), min_size=1, max_size=3),
    st.sampled_from([0.5, 1]),
    st.sampled_from([("cosine", "cosine"), ("dot", "dot"), ("cosine", "dot")]),
    st.sampled_from([None, 1, 5, 50]),
    st.sets(st.sampled_from(RULES), max_size=3),
    st.integers(0, 2**32),
)
def test_crowds_give_what_brute_force_does(noises, share, metrics, k, rules, seed):
    random = np.random.default_rng(seed)
    matrix = crowded(1_500, noises, random, share=share)
    corpus, queries = rows_of(matrix, metrics[0]), rows_of(np.vstack([matrix[::150], np.zeros(48)]), metrics[1])
    scores = stored_scores(queries, corpus)
    groups, options = draw_rules(rules, scores, random)
    expected = brute_force(scores, k)
    for engine in ENGINES:
        with always_splitting():
            hits = search(Corpus(corpus, groups), queries, k=k, engine=engine, **options)
        assert as_tuples(hits) == expected, engine


@pytest.fixture
def exact_scores(monkeypatch):
    """How many rows passed the screen, batch by batch."""
    report, counts = screens.Work.report, []
    monkeypatch.setattr(screens.Work, "report", lambda work, *sizes: counts.append(sizes[1]) or report(work, *sizes))
    return counts


def check_self_join(matrix, metric, engine, exact_scores):
    rows, everyone = rows_of(matrix, metric), np.arange(len(matrix))
    hits = search(Corpus(rows), rows, k=3, skip=everyone, engine=engine)
    assert sum(exact_scores) < 0.03 * len(rows) ** 2
    scores = stored_scores(rows.take(slice(20)), rows)
    np.fill_diagonal(scores, np.nan)
    assert as_tuples(hits.take(slice(60))) == brute_force(scores, 3)


@each_engine
@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize(("crowds", "share"), [(1, 1), (2, 0.8)])
def test_copies_need_few_exact_scores(crowds, share, metric, engine, exact_scores):
    check_self_join(crowded(10_000, [0] * crowds, np.random.default_rng(0), share=share), metric, engine, exact_scores)


@pytest.mark.skipif(instruction_set() is None, reason="needs the int8 screen")
@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("noise", NOISES[1:])
def test_near_copies_need_few_exact_scores(noise, metric, exact_scores):
    check_self_join(crowded(10_000, [noise] * 2, np.random.default_rng(0)), metric, "auto", exact_scores)


@pytest.mark.skipif(instruction_set() is None, reason="needs the int8 screen")
def test_a_zero_query_ties_with_every_row_and_scores_only_the_first(exact_scores):
    corpus = Corpus(rows_of(np.random.default_rng(0).normal(size=(10_000, 48)), "dot"))
    hits = search(corpus, rows_of(np.zeros((20, 48)), "dot"), k=2)
    assert as_tuples(hits) == [(query, row, 0.0) for query in range(20) for row in range(2)]
    assert sum(exact_scores) <= 20 * 64
