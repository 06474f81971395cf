"""The one search, and the shortcuts it takes: inverted lists, and guessed cut-offs."""

import math
from typing import Any

import numpy as np

from simsearch.errors import OptionError, SchemaError, require_choice
from simsearch.kernels.jit import Array
from simsearch.kernels.storing import FLOAT32_MAX
from simsearch.kernels.tile import instruction_set
from simsearch.kernels.visits import as_rules
from simsearch.options import finite_number, whole_number
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, concatenate, require_few_hits
from simsearch.search.lists import SAMPLE_QUERIES, Evidence, Lists
from simsearch.search.rows import Rows
from simsearch.search.schedule import NO_GROUPS, Engine, Request, run

# Cut-offs are guessed from one row in this many, for searches with at least this k and this many queries.
_GUESS_STRIDE, _GUESS_FROM = 16, 64


def cosine_threshold(threshold: float) -> float:
    """Refuse a percentage, which would quietly match nothing. One just past 1 is meant to."""
    if finite_number("threshold", threshold) > 2:
        raise OptionError(f"threshold is a cosine, which lies between -1 and 1; found {threshold!r}")
    return float(threshold)


def check_options(k: int | None, threshold: float | None, metric: str, engine: Any = "auto") -> None:
    if k is not None:
        whole_number("k", k)
    if threshold is not None:
        cosine_threshold(threshold) if metric == "cosine" else finite_number("threshold", threshold)
    require_choice("engine", engine, ("auto", "int8", "faiss"))
    if engine == "int8" and instruction_set() is None:
        raise OptionError("engine='int8' needs an x86 CPU with AVX2; use 'auto'")


def search(
    corpus: Corpus,
    queries: Rows,
    *,
    k: int | None = None,
    threshold: float | None = None,
    groups: Array | None = None,
    allowed: Array | None = None,
    live: Array | None = None,
    floors: Array | None = None,
    ceilings: Array | None = None,
    skip: Array | None = None,
    before: Array | None = None,
    max_hits: int | None = None,
    engine: Engine = "auto",
    exact: bool = False,
) -> Hits:
    """Return each query's best `k` rows among those that reach `threshold`, which is rounded to float32.

    Per query, `groups` is the corpus group to search (-1 for none), `floors` and `ceilings` inclusive limits on the
    score, `skip` a row to leave out (-1 for none), and `before` the first row that is too late. Per row, `allowed` is a
    filter and `live` is false once the row is removed. Inverted lists, if there are any, are used unless `exact`.
    """
    check_options(k, threshold, queries.metric, engine)
    if not (len(queries) and queries.width and len(corpus.order)):
        return Hits.empty()
    if queries.width != corpus.rows.width:
        raise SchemaError(f"the queries should have width {corpus.rows.width}; found {queries.width}")

    cutoffs = np.empty(len(queries), np.float32)
    cutoffs.fill(-np.inf if threshold is None else threshold if abs(threshold) <= FLOAT32_MAX else threshold * np.inf)
    if floors is not None:
        np.maximum(cutoffs, floors, out=cutoffs)
    mask = allowed if live is None else live if allowed is None else allowed & live
    rules = as_rules(mask, skip, before, ceilings)
    wanted = NO_GROUPS if groups is None else np.array(groups, np.int64).reshape(-1, 1)
    k = None if k is None or k >= len(corpus.order) else int(k)
    request = Request(queries, cutoffs, wanted, rules, k, max_hits, engine)

    lists = corpus.lists
    if lists is None or exact or groups is not None:
        return _exactly(corpus, request)
    probes = None
    if allowed is None and ceilings is None:
        # Removed rows push the k-th live one deeper. With `before`, any row above the threshold may be the best.
        left = len(corpus.rows) if live is None else max(1, int(np.count_nonzero(live)))
        depth = None if k is None or before is not None else round(k * lists.trained_rows / left)
        probes = lists.probes(depth, threshold)
    if probes is None and len(queries) >= 2 * SAMPLE_QUERIES:
        probes = _probes_measured_on(corpus, lists, request)
    if probes is None:
        return _exactly(corpus, request)
    return _refill(corpus, request, run(corpus, request, probes))


def _exactly(corpus: Corpus, request: Request) -> Hits:
    """With a large k, cut-offs rise slowly. So start from a cautious guess, made on a sample of the rows."""
    k, query_count = request.k or 0, len(request.queries)
    if min(k, query_count) < _GUESS_FROM or len(corpus.order) < _GUESS_STRIDE * k or len(request.groups):
        return run(corpus, request)
    sampled = np.random.default_rng(0).integers(_GUESS_STRIDE, size=len(corpus.rows), dtype=np.uint8) == 0
    depth = math.ceil(k / _GUESS_STRIDE + 3 * math.sqrt(k / _GUESS_STRIDE))
    guesses = run(corpus.restricted(sampled), request._replace(k=depth, max_hits=None)).kth_scores(query_count, depth)
    hits = run(corpus, request._replace(cutoffs=np.maximum(request.cutoffs, guesses)))
    return _refill(corpus, request, hits, guesses)


def _probes_measured_on(corpus: Corpus, lists: Lists, request: Request) -> int | None:
    """Choose the probes by searching some of these very queries exactly, where the build's evidence says nothing."""
    sample = request.take(np.random.default_rng(0).permutation(len(request.queries))[: SAMPLE_QUERIES // 2])
    hits = _exactly(corpus, sample)
    needed = lists.router.probes_to_reach(sample.queries.matrix, hits.query, corpus.groups()[hits.row])
    return lists.worthwhile(Evidence(hits.query, hits.score, needed).probes_for(lists.recall))


def _refill(corpus: Corpus, request: Request, hits: Hits, guesses: Array | None = None) -> Hits:
    """Search again, with no shortcut, for queries short of k hits through a guessed cut-off, or else through lists."""
    query_count = len(request.queries)
    if request.k is None or len(hits.row) == request.k * query_count:
        return hits
    suspect = request.cutoffs == -np.inf if guesses is None else guesses > request.cutoffs
    short = suspect & request.queries.defined & (np.bincount(hits.query, minlength=query_count) < request.k)
    again = np.flatnonzero(short)
    if not len(again):
        return hits
    exact = run(corpus, request.take(again))
    hits = concatenate([hits.take(~short[hits.query]), exact._replace(query=again[exact.query])])
    require_few_hits(len(hits.row), request.max_hits)
    return hits.take(np.argsort(hits.query, kind="stable"))
