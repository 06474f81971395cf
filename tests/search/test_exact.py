import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simsearch as ss
from simsearch import parallel
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.hits import merge
from simsearch.search.run import search
from tests.search.reference import (
    ENGINES,
    KINDS,
    RULES,
    as_tuples,
    awkward,
    brute_force,
    draw_rules,
    each_engine,
    rows_of,
    stored_scores,
    true_scores,
)

WIDTHS = st.sampled_from([1, 2, 3, 4, 5, 15, 16, 17, 33, 97, 384, 1023, 4096])


@st.composite
def problems(draw):
    width, random = draw(WIDTHS), np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, query_count = draw(st.integers(1, 100 if width > 400 else 500)), draw(st.integers(1, 14))
    matrix = awkward(draw(st.sampled_from(KINDS)), rows + query_count, width, random)
    metric, query_metric = draw(st.sampled_from([("cosine", "cosine"), ("dot", "dot"), ("cosine", "dot")]))
    return (
        rows_of(matrix[:rows], metric),
        rows_of(matrix[random.integers(len(matrix), size=query_count)], query_metric),
        random,
    )


@settings(max_examples=250, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(problems(), st.sampled_from([None, 1, 2, 10, 49, 70, 600]), st.booleans())
def test_every_engine_returns_what_brute_force_does(problem, k, thresholded):
    corpus, queries, random = problem
    scores = stored_scores(queries, corpus)
    # A threshold that is one of the scores shows that it is inclusive.
    threshold = float(random.choice(np.append(scores[np.isfinite(scores)], 0))) if thresholded else None
    expected = brute_force(scores, k, threshold)
    for engine in ENGINES:
        assert as_tuples(search(Corpus(corpus), queries, k=k, threshold=threshold, engine=engine)) == expected, engine


@settings(max_examples=250, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(
    problems(),
    st.sampled_from([None, 1, 5]),
    st.sets(st.sampled_from(RULES)),
)
def test_rules_leave_out_exactly_their_rows(problem, k, rules):
    corpus, queries, random = problem
    scores = stored_scores(queries, corpus)
    groups, options = draw_rules(rules, scores, random)
    for engine in ENGINES:
        hits = search(Corpus(corpus, groups), queries, k=k, engine=engine, **options)
        assert as_tuples(hits) == brute_force(scores, k), engine


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_scores_are_close_to_those_of_the_vectors_as_given(kind, metric):
    matrix = awkward(kind, 60, 97, np.random.default_rng(0))
    hits = search(Corpus(rows_of(matrix, metric)), rows_of(matrix, metric))
    expected = true_scores(matrix, matrix, metric)
    assert len(hits.row) == np.count_nonzero(~np.isnan(expected))
    np.testing.assert_allclose(hits.score, expected[hits.query, hits.row], rtol=1e-6, atol=2e-7 * (metric == "cosine"))


@each_engine
@pytest.mark.parametrize("kind", ["normal", "ties"])
def test_threads_batches_and_shards_change_nothing(engine, kind):
    matrix = rows_of(awkward(kind, 20_900, 384, np.random.default_rng(1)))
    corpus, queries = matrix.take(slice(20_000)), matrix.take(slice(20_000, None))
    arranged = Corpus(corpus)
    whole = search(arranged, queries, k=7, engine=engine)
    assert as_tuples(whole)[:21] == brute_force(stored_scores(queries.take(slice(3)), corpus), 7)
    with parallel.thread_limit(1):
        assert as_tuples(search(arranged, queries, k=7, engine=engine)) == as_tuples(whole)
    for count in (1, 40):
        assert (
            as_tuples(search(arranged, queries.take(slice(count)), k=7, engine=engine)) == as_tuples(whole)[: 7 * count]
        )

    first = search(Corpus(corpus.take(slice(7_000))), queries, k=7, engine=engine)
    rest = search(
        Corpus(corpus.take(slice(7_000, None))), queries, k=7, engine=engine, floors=first.kth_scores(len(queries), 7)
    )
    assert as_tuples(merge([rest._replace(row=rest.row + 7_000), first], len(queries), 7)) == as_tuples(whole)


@each_engine
@pytest.mark.parametrize("kind", ["normal", "ties"])
def test_a_large_k_is_exact_even_where_its_guessed_cutoff_is_too_high(engine, kind):
    matrix = awkward(kind, 3_000, 8, np.random.default_rng(2))
    corpus, queries = rows_of(matrix[:1_500]), rows_of(matrix[1_500:])  # a few in a thousand guesses fail
    hits = search(Corpus(corpus), queries, k=64, engine=engine)
    assert as_tuples(hits) == brute_force(stored_scores(queries, corpus), 64)


@each_engine
@pytest.mark.parametrize("kind", ["normal", "ties", "mixed lengths"])
@pytest.mark.parametrize("k", [49, 3_000])
def test_rows_that_come_in_rising_order_match_brute_force(engine, kind, k):
    matrix = awkward(kind, 30_002, 8, np.random.default_rng(3))
    matrix[2:] = matrix[2:][np.argsort(matrix[2:].astype(float) @ matrix[0])]
    corpus, queries = rows_of(matrix[2:], "dot"), rows_of(matrix[:2], "dot")
    hits = search(Corpus(corpus), queries, k=k, engine=engine)
    assert as_tuples(hits) == brute_force(stored_scores(queries, corpus), k)


@each_engine
def test_more_tied_candidates_than_a_buffer_holds(engine):
    corpus, queries = rows_of(np.ones((30_000, 8))), rows_of(np.ones((20, 8)))
    hits = search(Corpus(corpus), queries, k=3, engine=engine)
    assert as_tuples(hits) == [(query, row, 1.0) for query in range(20) for row in range(3)]
    assert len(search(Corpus(corpus), queries, threshold=1.0, engine=engine).row) == 600_000


@each_engine
def test_the_widest_rows_do_not_overflow_the_int8_products(engine):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size=(5, 65_536))
    hits = search(Corpus(rows_of(np.concatenate([signs, -signs]))), rows_of(signs), k=1, engine=engine)
    assert as_tuples(hits) == [(row, row, 1.0) for row in range(5)]
    with pytest.raises(ss.LimitError, match="65,537"):
        rows_of(np.ones((1, 65_537)))


@each_engine
@pytest.mark.parametrize("k", [None, 50])
def test_too_many_hits_are_refused_and_never_cut(engine, k):
    rows = rows_of(np.ones((100, 4)))
    count = 100 * (k or 100)
    assert len(search(Corpus(rows), rows, k=k, max_hits=count, engine=engine).row) == count
    with pytest.raises(ss.LimitError, match="raise the threshold"):
        search(Corpus(rows), rows, k=k, max_hits=count - 1, engine=engine)


def test_storing_twice_changes_nothing():
    once = rows_of(np.random.default_rng(0).normal(size=(2_000, 5))).matrix
    assert np.array_equal(rows_of(once).matrix, once)


def test_first_copies_agree_with_a_dictionary():
    random = np.random.default_rng(0)
    matrix, groups = (
        rows_of(random.choice([-1.0, -0.0, 0.0, 1.0], (3_000, 5)), "dot").matrix,
        random.integers(-1, 2, 3_000),
    )
    seen = {}
    expected = [
        seen.setdefault((*row, group), number)
        for number, (row, group) in enumerate(zip(matrix.tolist(), groups, strict=True))
    ]
    assert first_copies(matrix, groups).tolist() == expected
