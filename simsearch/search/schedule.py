"""Runs one request: chooses a screen, shares the work between threads, and merges it."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import numpy as np

from simsearch import parallel
from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.tile import WIDE_QUERIES
from simsearch.kernels.visits import (
    AFTER,
    ALLOWED,
    BEFORE,
    FIRST_SLOT,
    MOST_MEMBERS,
    STOP_SLOT,
    Rules,
    plan_visits,
    trim_visits,
)
from simsearch.progress import progress
from simsearch.search.corpus import CODING_COST, EXACT_COST, QUERY_COST, READ_COST, TINY_PAIRS, Corpus
from simsearch.search.faiss_screen import faiss_screen
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.rows import Rows
from simsearch.search.screens import Int8Screen, Screen, Work, finish, no_screen

Engine = Literal["auto", "int8", "faiss"]

_WORTH_THREADS = 200_000_000  # cost times width
_LEAST_WIDTH = 32  # narrower rows cost no less
_FEW_QUERIES = 48  # per thread
NO_GROUPS = np.empty((0, 1), np.int64)


class Request(NamedTuple):
    """A search's options. `kernels.visits` describes the groups and rules."""

    queries: Rows
    cutoffs: Array
    groups: Array
    rules: Rules
    k: int | None
    max_hits: int | None
    engine: Engine

    def take(self, which: Array | slice) -> "Request":
        allowed, *of_queries = self.rules
        rules = (allowed, *(frozen(rule[which]) if len(rule) else rule for rule in of_queries))
        groups = self.groups[which] if len(self.groups) else self.groups
        return Request(self.queries.take(which), self.cutoffs[which], groups, cast(Rules, rules), *self[4:])


def pair_count(corpus: Corpus, request: Request) -> int:
    """Return about how many pairs of query and row the search compares."""
    if len(request.groups):
        groups = request.groups[(request.groups >= 0) & (request.groups < len(corpus.bounds) - 1)]
        return int((corpus.bounds[groups + 1] - corpus.bounds[groups]).sum())
    pairs, (after, before) = len(request.cutoffs) * len(corpus.order), request.rules[AFTER : BEFORE + 1]
    if corpus.ascending and (len(after) or len(before)):  # visits are trimmed
        rows = (before.clip(0, len(corpus.rows)) if len(before) else len(corpus.rows)) - (
            after + 1 if len(after) else 0
        )
        pairs = int(pairs * np.clip(np.divide(rows, len(corpus.rows)), 0, 1).mean())
    return pairs


def _uses_faiss(request: Request) -> bool:
    return request.engine == "faiss" or instruction_set() is None


def _narrowed(corpus: Corpus, request: Request, allowed: Array) -> Corpus:
    """Return the allowed rows alone, if that is cheaper than scanning past the others."""
    pairs, slots, share = (
        pair_count(corpus, request),
        len(corpus.order),
        np.count_nonzero(allowed) / len(allowed),
    )
    whole_cost = pairs + READ_COST * min(pairs, slots) + (0 if corpus.has_codes else CODING_COST * slots)
    narrow_cost = share * min(pairs * EXACT_COST, pairs + slots * CODING_COST) + 2 * slots
    is_cheaper = share < 0.5 if _uses_faiss(request) else narrow_cost < whole_cost
    return corpus.restricted(allowed) if is_cheaper else corpus


def _choose_screen(corpus: Corpus, request: Request, pairs: int) -> Screen:
    is_free = request.engine == "auto"
    if not len(corpus.order) or (is_free and pairs <= TINY_PAIRS):
        return no_screen
    if _uses_faiss(request):
        return faiss_screen
    if not corpus.has_codes:
        corpus.lost_without_codes += pairs * EXACT_COST
        if is_free and corpus.lost_without_codes < len(corpus.order) * CODING_COST:
            return no_screen
        corpus.prepare()
    return Int8Screen(corpus.codes, corpus.leading_for(request.cutoffs, request.k, pairs))


def run(corpus: Corpus, request: Request, count_scores: Callable[[int], object] = int) -> Hits:
    """Search the whole corpus, or each query's groups.

    `count_scores` hears of the rows that pass a screen, less those sure to be hits. It may raise to end the search.
    """
    if len(request.rules[ALLOWED]):
        corpus = _narrowed(corpus, request, request.rules[ALLOWED])
    query_count, k, pairs = len(request.cutoffs), request.k, pair_count(corpus, request)
    screen, is_whole = _choose_screen(corpus, request, pairs), not len(request.groups)
    cost = pairs * EXACT_COST if screen is no_screen else pairs + READ_COST * min(pairs, len(corpus.order))
    lock, hit_count, shares = threading.Lock(), 0, 1

    def count_hits(count: int) -> None:
        nonlocal hit_count
        with lock:
            hit_count += count
        if shares == 1 or k is None:  # otherwise the merge may still drop some
            require_few_hits(hit_count, request.max_hits)

    if (cost + QUERY_COST * query_count) * max(corpus.rows.width, _LEAST_WIDTH) < _WORTH_THREADS:
        return finish(_plan(corpus, request, count_scores, 0, 1), screen, count_hits)

    # A few queries share out the rows; many share out themselves. A visit to a group fills its tiles only if
    # it has many queries.
    threads = parallel.thread_count()
    shares = threads if is_whole and query_count < _FEW_QUERIES * threads else 1
    most = min(MOST_MEMBERS if is_whole else 16_384, max(WIDE_QUERIES, (1 << 18) // (k or 1)))
    spans = parallel.spans(query_count, min(most, -(-query_count * shares // threads)))

    def run_part(place: tuple[tuple[int, int], int]) -> Hits:
        (start, stop), share = place
        part = request if len(spans) == 1 else request.take(slice(start, stop))
        hits = finish(_plan(corpus, part, count_scores, share, shares), screen, count_hits)
        advance((stop - start) / shares)
        return hits._replace(query=hits.query + start) if start else hits

    with progress("Searching", query_count) as advance:
        hits = concatenate(parallel.run(run_part, [(span, share) for span in spans for share in range(shares)]))
    if shares > 1:
        hits = best(hits, query_count, k)
        require_few_hits(len(hits.row), request.max_hits)
    return hits


def _plan(corpus: Corpus, request: Request, count_scores: Callable[[int], object], share: int, shares: int) -> Work:
    queries, cutoffs, groups, rules, k, _max_hits, _engine = request
    visits, members = plan_visits(queries.defined, groups, corpus.bounds)
    if (len(rules[AFTER]) or len(rules[BEFORE])) and (len(groups) or corpus.ascending):
        trim_visits(visits, members, corpus.order, rules)
    ascending = groups.shape[1] == 1 if len(groups) else corpus.ascending
    if shares > 1:
        sizes = visits[:, STOP_SLOT] - visits[:, FIRST_SLOT]
        visits[:, STOP_SLOT] = visits[:, FIRST_SLOT] + sizes * (share + 1) // shares
        visits[:, FIRST_SLOT] += sizes * share // shares
    return Work(corpus, queries, k, cutoffs.copy(), rules, visits, members, ascending, count_scores)
