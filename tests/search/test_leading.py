"""The bound from leading dimensions changes how much is read, and never an answer."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simsearch as ss
from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.quantise import BIAS, HIGH_BASE, REACH, SCALE, TERMS
from simsearch.search import screens
from simsearch.search.codes import sample_of
from simsearch.search.corpus import Corpus
from simsearch.search.leading import FOR_DUPLICATES, FOR_NEIGHBOURS, Leading
from simsearch.search.run import search
from tests.search.reference import (
    KINDS,
    RULES,
    as_tuples,
    awkward,
    brute_force,
    draw_rules,
    rows_of,
    stored_scores,
    true_scores,
)

pytestmark = pytest.mark.skipif(instruction_set() is None, reason="needs the int8 screen")
SHAPES = ["like text", "rank 1", "rank 5", "rank 40", *KINDS]


def like_text(rows, width=128, seed=0, axes=0):
    """Vectors whose variance falls away along random axes, and which share a direction."""
    rotation = np.linalg.qr(np.random.default_rng(axes).normal(size=(width, width)))[0]
    spread = np.random.default_rng(seed).normal(size=(rows, width)) * np.exp(-4 * np.arange(width) / width)
    return (spread @ rotation + rotation[-1]).astype(np.float32)


def shaped(shape, rows, width, random):
    if shape == "like text":
        return like_text(rows, width, *random.integers(1 << 30, size=2))
    if shape.startswith("rank"):
        rank = int(shape.split()[1])
        return (random.normal(size=(rows, rank)) @ random.normal(size=(rank, width))).astype(np.float32)
    return awkward(shape, rows, width, random)


class AlwaysLeading(Corpus):
    """Uses leading codes whatever the work, with the axes of only the first rows: the rest may be unlike them."""

    def leading_for(self, queries, cutoffs, k, pairs):
        use = FOR_DUPLICATES if len(queries) % 3 == 2 else FOR_NEIGHBOURS
        first_half = sample_of(self.rows, self.order[: 1 + len(self.order) // 2], 500)
        with mock.patch("simsearch.search.leading.sample_of", return_value=first_half):
            return Leading.fit(self.rows, self.order, self.codes, use.dimensions(self.rows.width))

    def restricted(self, allowed):
        return self  # the filter is still among the rules


@st.composite
def problems(draw):
    width, random = draw(st.sampled_from([96, 97, 128, 200, 384])), np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, query_count = draw(st.integers(2, 2_600 if width < 200 else 1_200)), draw(st.integers(1, 20))
    first, later, foreign = (draw(st.sampled_from(SHAPES)) for _ in range(3))
    matrix = shaped(first, rows, width, random)
    if draw(st.booleans()):
        matrix[rows // 2 + 1 :] = shaped(later, rows, width, random)[rows // 2 + 1 :]
    pool = np.concatenate([matrix, shaped(foreign, rows // 2, width, random)])
    metric, query_metric = draw(st.sampled_from([("cosine", "cosine"), ("dot", "dot"), ("cosine", "dot")]))
    return rows_of(matrix, metric), rows_of(pool[random.integers(len(pool), size=query_count)], query_metric), random


@settings(max_examples=100, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(problems(), st.sampled_from([None, 1, 10, 60]), st.sets(st.sampled_from(RULES), max_size=2), st.booleans())
def test_leading_codes_give_what_brute_force_does(problem, k, rules, has_high_floors):
    corpus, queries, random = problem
    scores = stored_scores(queries, corpus)
    groups, options = draw_rules(rules, scores, random)
    if has_high_floors or k is None:  # each is one of the best scores, which the bound must just let through
        options["floors"] = np.maximum(
            options.get("floors", -np.inf), np.sort(np.where(np.isnan(scores), -np.inf, scores))[:, -2]
        )
        scores[scores < options["floors"][:, None]] = np.nan
    with mock.patch("simsearch.search.leading._FIRST_MARGIN", random.choice([-100.0, 0.0, 3.0])):  # any depth is right
        hits = search(AlwaysLeading(corpus, groups), queries, k=k, engine="int8", **options)
    assert as_tuples(hits) == brute_force(scores, k)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("skew", [0, 0.05])
def test_the_bound_holds_for_every_pair_at_every_depth(shape, skew, monkeypatch):
    """With `skew`, the axes are far from orthonormal, as if their rounding had been much worse."""
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: (eigh(matrix)[0], eigh(matrix)[1] * np.float32(1 + skew)))
    rows = rows_of(shaped(shape, 160, 128, np.random.default_rng(0)), "dot")
    corpus = Corpus(rows)
    coded, bases = corpus.codes.of_queries(rows.matrix, cosine=False)
    leading = Leading.fit(rows, corpus.order, corpus.codes, 64)
    shortcut = leading.shortcut(*leading.of_queries(rows.matrix, coded))
    u = shortcut.queries
    v = np.ascontiguousarray(shortcut.packed.transpose(0, 2, 1)).reshape(-1, u.shape[1])[: len(corpus.order)]
    u_codes = (u.view(np.uint8) - np.uint8(instruction_set().query_offset)).view(np.int8).astype(float)
    scores = rows.matrix.astype(float) @ rows.matrix[corpus.order].astype(float).T
    for level, depth in enumerate(shortcut.depths):
        read, reach = slice(4 * TERMS, 4 * (TERMS + depth)), TERMS + shortcut.depths[-1] + 2 * level + REACH
        products = u_codes[:, read] @ v.view(np.int8)[:, read].T
        estimates = products * u[:, SCALE, None] * v[:, SCALE] + v[:, BIAS] + bases[:, HIGH_BASE, None]
        assert (estimates + np.outer(u[:, reach].astype(float), v[:, reach]) >= scores).all()


@pytest.mark.parametrize("query_count", [1, 15])
def test_each_tile_gives_what_brute_force_does(query_count):
    """Short enough to run on an emulated CPU."""
    corpus, queries = rows_of(like_text(2_500, 97)), rows_of(like_text(query_count, 97, seed=1))
    with mock.patch("simsearch.search.leading._FIRST_MARGIN", 0.0):
        hits = search(AlwaysLeading(corpus), queries, k=3, engine="int8")
    assert as_tuples(hits) == brute_force(stored_scores(queries, corpus), 3)


@pytest.fixture
def shortcuts(monkeypatch):
    """Each scan's shortcut, or None."""
    collect, seen = screens.collect, []
    monkeypatch.setattr(screens, "collect", lambda *arguments: seen.append(arguments[-2]) or collect(*arguments))
    return seen


def test_a_large_search_makes_leading_codes_and_skips_most_panels(shortcuts):
    corpus, queries = rows_of(like_text(30_720)), rows_of(like_text(3_000, seed=1))
    hits = search(Corpus(corpus), queries, k=5)
    assert as_tuples(hits)[:50] == brute_force(stored_scores(queries.take(slice(10)), corpus), 5)
    last_stretch = shortcuts[-1]
    assert np.mean(last_stretch.levels < len(last_stretch.depths)) > 0.9
    assert last_stretch.passed.mean() < 0.3 * 64


@pytest.mark.parametrize(("shape", "query_count"), [("normal", 3_000), ("like text", 100)])
def test_work_that_cannot_repay_leading_codes_makes_none(shape, query_count, shortcuts):
    rows = rows_of(shaped(shape, 30_000, 128, np.random.default_rng(0)))
    search(Corpus(rows), rows.take(slice(query_count)), k=5)
    assert shortcuts
    assert not any(shortcuts)


def test_many_small_searches_earn_codes_and_then_leading_codes(shortcuts):
    corpus, query = Corpus(rows_of(like_text(30_000))), rows_of(like_text(1, seed=1))
    first = as_tuples(search(corpus, query, k=5))
    assert not corpus.has_codes
    assert all(as_tuples(search(corpus, query, k=5)) == first for _ in range(400))
    assert shortcuts[0] is None
    assert shortcuts[-1] is not None


def test_codes_made_to_find_duplicates_are_deepened_to_find_neighbours(shortcuts):
    rows = rows_of(like_text(30_000))
    corpus, queries = Corpus(rows), rows.take(slice(3_000))
    assert search(corpus, queries, threshold=0.99).row.tolist() == list(range(3_000))
    shallow = shortcuts[-1].depths[-1]
    assert search(corpus, queries, k=1).row.tolist() == list(range(3_000))
    assert shortcuts[-1].depths[-1] == 2 * shallow


def test_exported_codes_serve_another_corpus(shortcuts):
    rows, queries = rows_of(like_text(30_000)), rows_of(like_text(10, seed=1))
    built, loaded = Corpus(rows), Corpus(rows)
    built.prepare(leading=True)
    arrays = {name: np.array(array) for name, array in built.export_codes().items()}
    assert not loaded.adopt_codes(arrays | {"version": np.array([0])})
    assert not Corpus(rows.take(slice(100))).adopt_codes(arrays)
    assert not loaded.has_codes
    assert loaded.adopt_codes(arrays)
    assert as_tuples(search(loaded, queries, k=5)) == brute_force(stored_scores(queries, rows), 5)
    assert np.shares_memory(shortcuts[-1].packed, arrays["leading"])


def test_rows_upserted_from_another_distribution_are_found(shortcuts):
    first, later = like_text(30_000), like_text(30_000, seed=1, axes=1)
    index = ss.Index.build(pl.DataFrame({"id": np.arange(30_000), "emb": first}), id="id")
    index.upsert(pl.DataFrame({"id": np.arange(30_000, 60_000), "emb": later}))
    queries = np.concatenate([like_text(1_500, seed=2), like_text(1_500, seed=3, axes=1)])
    found = index.search(queries, k=3)["id"].to_numpy().reshape(-1, 3)
    assert any(shortcuts)
    scores = true_scores(queries[::300], np.concatenate([first, later]))
    assert found[::300].tolist() == np.argsort(-scores, axis=1)[:, :3].tolist()
