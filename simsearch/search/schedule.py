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
    MOST_MEMBERS,
    Rules,
    plan_visits,
    trim_visits,
)
from simsearch.progress import progress
from simsearch.search.corpus import CODING_COST, EXACT_COST, QUERY_COST, READ_COST, TINY_PAIRS, Corpus
from simsearch.search.faiss_screen import faiss_screen
from simsearch.search.hits import Hits, concatenate, require_few_hits
from simsearch.search.rows import Rows
from simsearch.search.screens import CodedQueries, Screen, Work, finish, int8_screen, no_screen, on_all_threads

Engine = Literal["auto", "int8", "faiss"]

_WORTH_THREADS = 200_000_000  # cost times width
_LEAST_WIDTH = 32  # narrower rows cost no less
_FEW_QUERIES = 48  # per thread
_SMALL_CORPUS_ROWS, _MOST_TASK_VISITS = 4096, 4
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
    return int8_screen


def run(corpus: Corpus, request: Request, count_scores: Callable[[int], object] = int) -> Hits:
    """Search the whole corpus, or each query's groups.

    `count_scores` hears of the rows that pass a screen, less those sure to be hits. It may raise to end the search.
    """
    if len(request.rules[ALLOWED]):
        corpus = _narrowed(corpus, request, request.rules[ALLOWED])
    query_count, k, pairs = len(request.cutoffs), request.k, pair_count(corpus, request)
    screen, is_whole = _choose_screen(corpus, request, pairs), not len(request.groups)
    leading = corpus.leading_for(request.queries.matrix, request.cutoffs, k, pairs) if screen is int8_screen else None
    lock, hit_count = threading.Lock(), 0

    def count_hits(count: int) -> None:
        nonlocal hit_count
        with lock:
            hit_count += count
        require_few_hits(hit_count, request.max_hits)

    def plan(part: Request) -> Work:
        coded = CodedQueries(part.queries, corpus.codes, leading) if screen is int8_screen else None
        return Work(corpus, part.queries, k, part.cutoffs.copy(), part.rules, *_plan(corpus, part), count_scores, coded)

    # A few queries share out the rows, and many share out themselves.
    cost = pairs * EXACT_COST if screen is no_screen else pairs + READ_COST * min(pairs, len(corpus.order))
    is_small = (cost + QUERY_COST * query_count) * max(corpus.rows.width, _LEAST_WIDTH) < _WORTH_THREADS
    threads = parallel.thread_count()
    if is_small or (is_whole and query_count < _FEW_QUERIES * threads):
        work = plan(request)
        return finish(work, screen(work) if is_small else on_all_threads(work, screen), count_hits)

    def run_span(span: tuple[int, int]) -> Hits:
        start, stop = span
        work = plan(request.take(slice(start, stop)))
        hits = finish(work, screen(work), count_hits)
        advance(stop - start)
        return hits._replace(query=hits.query + start)

    # One visit to a small corpus is over too soon to repay a task's Python, so such a task makes several.
    visits = max(1, min(_SMALL_CORPUS_ROWS // max(len(corpus.order), 1), _MOST_TASK_VISITS))
    # A visit to a group fills its tiles only if it has many queries.
    most = min(MOST_MEMBERS * visits if is_whole else 16_384, max(WIDE_QUERIES, (1 << 18) // (k or 1)))
    with progress("Searching", query_count) as advance:
        return concatenate(parallel.run(run_span, parallel.spans(query_count, min(most, -(-query_count // threads)))))


def _plan(corpus: Corpus, request: Request) -> tuple[Array, Array, bool]:
    """Return the visits, their members, and whether each query meets its rows in order."""
    groups, rules = request.groups, request.rules
    visits, members = plan_visits(request.queries.defined, groups, corpus.bounds)
    if (len(rules[AFTER]) or len(rules[BEFORE])) and (len(groups) or corpus.ascending):
        trim_visits(visits, members, corpus.order, rules)
    return visits, members, groups.shape[1] == 1 if len(groups) else corpus.ascending
