"""Runs one request: chooses a screen, shares the work between threads, and merges it."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.tile import WIDE_QUERIES, instruction_set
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
from simsearch.search.corpus import TINY_PAIRS, Corpus
from simsearch.search.faiss_screen import faiss_screen
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.rows import Rows
from simsearch.search.screens import Screen, Work, finish, int8_screen, no_screen

Engine = Literal["auto", "int8", "faiss"]

# Rough costs, in int8 products of one query with one row. They choose between ways that give the same answer.
_READ_COST, _EXACT_COST, _CODING_COST, _QUERY_COST = 15, 50, 300, 2_000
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


class Probing(NamedTuple):
    """Takes each query to `probes` groups, which are chosen on the thread that searches them."""

    probes: int
    nearest: Callable[[Array, int], Array]  # from the queries' matrix and `probes`, a row of groups for each


def _pairs(corpus: Corpus, request: Request, probing: Probing | None) -> int:
    """Return about how many pairs of query and row the search compares."""
    if len(request.groups):
        groups = request.groups[(request.groups >= 0) & (request.groups < len(corpus.bounds) - 1)]
        return int((corpus.bounds[groups + 1] - corpus.bounds[groups]).sum())
    pairs = len(request.cutoffs) * len(corpus.order)
    return pairs if probing is None else pairs * probing.probes // (len(corpus.bounds) - 1)


def _uses_faiss(request: Request) -> bool:
    return request.engine == "faiss" or instruction_set() is None


def _narrowed(corpus: Corpus, request: Request, allowed: Array, probing: Probing | None) -> Corpus:
    """Return the allowed rows alone, if that is cheaper than scanning past the others."""
    pairs, slots, share = _pairs(corpus, request, probing), len(corpus.order), np.count_nonzero(allowed) / len(allowed)
    whole_cost = pairs + _READ_COST * min(pairs, slots) + (0 if corpus.has_codes else _CODING_COST * slots)
    narrow_cost = share * min(pairs * _EXACT_COST, pairs + slots * _CODING_COST) + 2 * slots
    is_cheaper = share < 0.5 if _uses_faiss(request) else narrow_cost < whole_cost
    return corpus.restricted(allowed) if is_cheaper else corpus


def _choose_screen(corpus: Corpus, request: Request, pairs: int) -> Screen:
    is_free = request.engine == "auto"
    if not len(corpus.order) or (is_free and pairs <= TINY_PAIRS):
        return no_screen
    if _uses_faiss(request):
        return faiss_screen
    if not corpus.has_codes:
        if is_free and pairs * _EXACT_COST < len(corpus.order) * _CODING_COST:
            return no_screen
        corpus.prepare()
    return int8_screen


def run(corpus: Corpus, request: Request, probing: Probing | None = None) -> Hits:
    """Search the whole corpus, each query's group, or the groups that `probing` chooses."""
    if len(request.rules[ALLOWED]):
        corpus = _narrowed(corpus, request, request.rules[ALLOWED], probing)
    query_count, k, pairs = len(request.cutoffs), request.k, _pairs(corpus, request, probing)
    screen, is_whole = _choose_screen(corpus, request, pairs), not len(request.groups) and probing is None
    cost = pairs * _EXACT_COST if screen is no_screen else pairs + _READ_COST * min(pairs, len(corpus.order))
    lock, hit_count, shares = threading.Lock(), 0, 1

    def count_hits(count: int) -> None:
        nonlocal hit_count
        with lock:
            hit_count += count
        if shares == 1 or k is None:  # otherwise the merge may still drop some
            require_few_hits(hit_count, request.max_hits)

    if (cost + _QUERY_COST * query_count) * max(corpus.rows.width, _LEAST_WIDTH) < _WORTH_THREADS:
        return finish(_plan(corpus, request, probing, 0, 1), screen, count_hits)

    # A few queries share out the rows; many share out themselves. A visit to a list or group fills its tiles only if
    # they come with many queries.
    threads = parallel.thread_count()
    shares = threads if is_whole and query_count < _FEW_QUERIES * threads else 1
    most = min(MOST_MEMBERS if is_whole else 16_384, max(WIDE_QUERIES, (1 << 18) // (k or 1)))
    spans = parallel.spans(query_count, min(most, -(-query_count * shares // threads)))

    def run_part(place: tuple[tuple[int, int], int]) -> Hits:
        (start, stop), share = place
        part = request if len(spans) == 1 else request.take(slice(start, stop))
        hits = finish(_plan(corpus, part, probing, share, shares), screen, count_hits)
        advance((stop - start) / shares)
        return hits._replace(query=hits.query + start) if start else hits

    with progress("Searching", query_count) as advance:
        hits = concatenate(parallel.run(run_part, [(span, share) for span in spans for share in range(shares)]))
    if shares > 1:
        hits = best(hits, query_count, k)
        require_few_hits(len(hits.row), request.max_hits)
    return hits


def _plan(corpus: Corpus, request: Request, probing: Probing | None, share: int, shares: int) -> Work:
    queries, cutoffs, groups, rules, k, _max_hits, _engine = request
    if probing is not None:
        groups = probing.nearest(queries.matrix, probing.probes)
    visits, members = plan_visits(queries.defined, groups, corpus.bounds)
    if (len(rules[AFTER]) or len(rules[BEFORE])) and (len(groups) or corpus.ascending):
        trim_visits(visits, members, corpus.order, rules)
    if shares > 1:
        sizes = visits[:, STOP_SLOT] - visits[:, FIRST_SLOT]
        visits[:, STOP_SLOT] = visits[:, FIRST_SLOT] + sizes * (share + 1) // shares
        visits[:, FIRST_SLOT] += sizes * share // shares
    return Work(corpus, queries, k, cutoffs.copy(), rules, visits, members)
