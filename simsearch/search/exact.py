"""Exact search, and the shortcuts it takes that cannot change its answer."""

import math

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, concatenate, require_few_hits
from simsearch.search.schedule import Request, run

# Cut-offs are guessed from one row in this many, for searches with at least this k and this many queries.
_GUESS_STRIDE, _GUESS_FROM = 16, 64


def search_exactly(corpus: Corpus, request: Request) -> Hits:
    """With a large k, cut-offs rise slowly. So start from a cautious guess, made on a sample of the rows."""
    k, query_count = request.k or 0, len(request.queries)
    if min(k, query_count) < _GUESS_FROM or len(corpus.order) < _GUESS_STRIDE * k or len(request.groups):
        return run(corpus, request)
    sampled = np.random.default_rng(0).integers(_GUESS_STRIDE, size=len(corpus.rows), dtype=np.uint8) == 0
    depth = math.ceil(k / _GUESS_STRIDE + 3 * math.sqrt(k / _GUESS_STRIDE))
    guesses = run(corpus.restricted(sampled), request._replace(k=depth, max_hits=None)).kth_scores(query_count, depth)
    hits = run(corpus, request._replace(cutoffs=np.maximum(request.cutoffs, guesses)))
    return refill(corpus, request, hits, guesses)


def refill(corpus: Corpus, request: Request, hits: Hits, guesses: Array | None = None) -> Hits:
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
