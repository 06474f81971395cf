"""Exact search, and the shortcuts it takes that cannot change its answer."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.visits import AFTER, ALLOWED
from simsearch.search.corpus import TINY_PAIRS, Corpus
from simsearch.search.crowds import first_of_each_group, split
from simsearch.search.hits import Hits, concatenate, merge, require_few_hits
from simsearch.search.schedule import Request, pair_count, run

# Cut-offs are guessed from one row in this many, for searches with at least this k and this many queries.
_GUESS_STRIDE, _GUESS_FROM = 16, 64
# What it costs, in exact scores, to split a corpus into parts, and to search one more part.
_SPLIT_SCORES, _SPLIT_SCORES_PER_ROW, _PART_SCORES, _PART_SCORES_PER_QUERY = 20_000, 4, 1_000, 5
_PAIRS_PER_NEEDLESS_SCORE = 1_000  # fewer needless scores than this do not justify starting again


class _Crowded(Exception):
    """Ends a search that would be quicker part by part."""


def search_exactly(corpus: Corpus, request: Request) -> Hits:
    if request.k and len(corpus.order) > TINY_PAIRS and not len(request.rules[AFTER]) and corpus.is_one_vector:
        allowed = request.rules[ALLOWED]  # the first rows win every tie, and a query skips at most one
        corpus = first_of_each_group(corpus.restricted(allowed) if len(allowed) else corpus, request.k + 1)
    try:
        return _search_from_guesses(corpus, request, _watch_for_crowds(corpus, request))
    except _Crowded:
        pass
    hits, query_count = Hits.empty(), len(request.queries)
    for part in corpus.parts or ():
        cutoffs = np.maximum(request.cutoffs, hits.kth_scores(query_count, request.k))
        hits = merge([hits, search_exactly(part, request._replace(cutoffs=cutoffs))], query_count, request.k)
        require_few_hits(len(hits.row), request.max_hits)
    return hits


def _watch_for_crowds(corpus: Corpus, request: Request) -> Callable[[int], None]:
    """Return a counter of exact scores, which raises once the needless ones have cost more than parts would."""
    query_count = len(request.queries)
    needless = -query_count * (64 + 8 * (request.k or 0))

    def count_scores(count: int) -> None:
        nonlocal needless
        needless += count
        corpus.lost_without_parts += max(0, min(count, needless))
        if needless <= 0 or needless < pair_count(corpus, request) // _PAIRS_PER_NEEDLESS_SCORE:
            return
        if corpus.parts is None and corpus.lost_without_parts > _SPLIT_SCORES + _SPLIT_SCORES_PER_ROW * len(
            corpus.order
        ):
            corpus.parts = split(corpus)
        if corpus.parts and needless > len(corpus.parts) * (_PART_SCORES + _PART_SCORES_PER_QUERY * query_count):
            raise _Crowded

    return count_scores


def _search_from_guesses(corpus: Corpus, request: Request, count_scores: Callable[[int], None]) -> Hits:
    """With a large k, cut-offs rise slowly. So start from a cautious guess, made on a sample of the rows."""
    k, query_count = request.k or 0, len(request.queries)
    search = partial(run, count_scores=count_scores)
    if min(k, query_count) < _GUESS_FROM or len(corpus.order) < _GUESS_STRIDE * k or len(request.groups):
        return search(corpus, request)
    sampled = np.random.default_rng(0).integers(_GUESS_STRIDE, size=len(corpus.rows), dtype=np.uint8) == 0
    depth = math.ceil(k / _GUESS_STRIDE + 3 * math.sqrt(k / _GUESS_STRIDE))
    guesses = search(corpus.restricted(sampled), request._replace(k=depth, max_hits=None)).kth_scores(
        query_count, depth
    )
    hits = search(corpus, request._replace(cutoffs=np.maximum(request.cutoffs, guesses)))
    return _refill(search, corpus, request, hits, guesses)


def _refill(
    search: Callable[[Corpus, Request], Hits], corpus: Corpus, request: Request, hits: Hits, guesses: Array
) -> Hits:
    """Search again for the queries that a guess left short of k hits."""
    counts = np.bincount(hits.query, minlength=len(guesses))
    short = (guesses > request.cutoffs) & (counts < (request.k or 0))
    again = np.flatnonzero(short)
    if not len(again):
        return hits
    exact = search(corpus, request.take(again))
    hits = concatenate([hits.take(~short[hits.query]), exact._replace(query=again[exact.query])])
    require_few_hits(len(hits.row), request.max_hits)
    return hits.take(np.argsort(hits.query, kind="stable"))
