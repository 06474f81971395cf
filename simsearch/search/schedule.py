"""Runs one request: chooses a screen, shares the work between threads, and merges it."""

import threading
from typing import Literal, NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.scan import FIRST_SLOT, MOST_MEMBERS, STOP_SLOT, plan_visits, trim_visits
from simsearch.kernels.tile import WIDE_QUERIES, instruction_set
from simsearch.progress import progress
from simsearch.search.corpus import TINY_PAIRS, Corpus
from simsearch.search.faiss_screen import faiss_screen
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.int8_screen import int8_screen
from simsearch.search.task import Screen, Task, finish, no_screen

Engine = Literal["auto", "int8", "faiss"]

# Rough costs, in int8 products of one query with one row. They choose between ways that give the same answer.
_READ_COST, _EXACT_COST, _CODING_COST, _QUERY_COST = 15, 50, 300, 2_000
_WORTH_THREADS = 100_000_000  # cost times width
_LEAST_WIDTH = 32  # narrower rows cost no less
_FEW_QUERIES = 48  # per thread
_NO_MASK, _NO_ROWS = frozen(np.empty(0, bool)), frozen(np.empty(0, np.int64))


class Request(NamedTuple):
    """A search's options. Each array but `allowed` has an element per query."""

    queries: Array
    cutoffs: Array
    groups: Array  # -1 for a query that matches nothing
    skip: Array | None
    before: Array | None
    k: int | None
    grouped: bool
    allowed: Array | None
    max_hits: int | None
    engine: Engine

    def take(self, which: Array | slice) -> "Request":
        names = ("queries", "cutoffs", "groups", "skip", "before")
        return self._replace(**{name: array[which] for name in names if (array := getattr(self, name)) is not None})


def _pairs(corpus: Corpus, request: Request, probes: int | None) -> int:
    """Return about how many pairs of query and row the search compares."""
    if request.grouped:
        return int(np.diff(corpus.bounds)[request.groups[request.groups >= 0]].sum())
    pairs = len(request.queries) * len(corpus.order)
    return pairs if probes is None else pairs * probes // (len(corpus.bounds) - 1)


def _uses_faiss(request: Request) -> bool:
    return request.engine == "faiss" or instruction_set() is None


def _narrowed(corpus: Corpus, request: Request, allowed: Array, probes: int | None) -> Corpus:
    """Return the allowed rows alone, if that is cheaper than scanning past the others."""
    pairs, slots, share = _pairs(corpus, request, probes), len(corpus.order), np.count_nonzero(allowed) / len(allowed)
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


def run(corpus: Corpus, request: Request, probes: int | None = None) -> Hits:
    """Search the whole corpus, each query's group, or its `probes` nearest lists."""
    if request.allowed is not None:
        corpus = _narrowed(corpus, request, request.allowed, probes)
    query_count, k, pairs = len(request.queries), request.k, _pairs(corpus, request, probes)
    screen, is_whole = _choose_screen(corpus, request, pairs), not request.grouped and probes is None
    cost = pairs * _EXACT_COST if screen is no_screen else pairs + _READ_COST * min(pairs, len(corpus.order))
    lock, hit_count, shares = threading.Lock(), 0, 1

    def count_hits(count: int) -> None:
        nonlocal hit_count
        with lock:
            hit_count += count
        if shares == 1 or k is None:  # otherwise the merge may still drop some
            require_few_hits(hit_count, request.max_hits)

    if (cost + _QUERY_COST * query_count) * max(corpus.rows.width, _LEAST_WIDTH) < _WORTH_THREADS:
        return finish(_plan(corpus, request, probes, 0, 1), screen, count_hits)

    # A few queries share out the rows; many share out themselves. A visit to a list or group fills its tiles only if
    # the task has many queries.
    threads = parallel.thread_count()
    shares = threads if is_whole and query_count < _FEW_QUERIES * threads else 1
    most = min(MOST_MEMBERS if is_whole else 16_384, max(WIDE_QUERIES, (1 << 18) // (k or 1)))
    spans = parallel.spans(query_count, min(most, -(-query_count * shares // threads)))

    def run_task(place: tuple[tuple[int, int], int]) -> Hits:
        (start, stop), share = place
        part = request if len(spans) == 1 else request.take(slice(start, stop))
        hits = finish(_plan(corpus, part, probes, share, shares), screen, count_hits)
        advance((stop - start) / shares)
        return hits._replace(query=hits.query + start) if start else hits

    with progress("Searching", query_count) as advance:
        hits = concatenate(parallel.run(run_task, [(span, share) for span in spans for share in range(shares)]))
    if shares > 1:
        hits = best(hits, query_count, k)
        require_few_hits(len(hits.row), request.max_hits)
    return hits


def _plan(corpus: Corpus, request: Request, probes: int | None, share: int, shares: int) -> Task:
    lists, bounds = request.groups.reshape(-1, 1), corpus.bounds
    if probes is not None and corpus.lists is not None:
        lists = corpus.lists.router.nearest(request.queries, probes) | lists  # -1 stays -1
    elif not request.grouped and not corpus.ascending:
        bounds = bounds[[0, -1]]
    members, counts = np.empty(lists.size, np.int32), np.empty(len(bounds) - 1, np.int64)
    visits = np.empty((min(lists.size, 2 * len(counts) + lists.size // MOST_MEMBERS), 4), np.int64)
    visits = visits[: plan_visits(visits, members, counts, lists, bounds)]

    skip = _NO_ROWS if request.skip is None else frozen(request.skip)
    before = _NO_ROWS if request.before is None else frozen(request.before)
    if len(before) and bounds is corpus.bounds:
        trim_visits(visits, members, corpus.order, before)
    if shares > 1:
        stops = visits[:, STOP_SLOT].copy()
        visits[:, FIRST_SLOT], visits[:, STOP_SLOT] = stops * share // shares, stops * (share + 1) // shares
    rules = (_NO_MASK if request.allowed is None else frozen(request.allowed), skip, before)
    return Task(corpus, request.queries, request.k, request.cutoffs.copy(), rules, visits, members)
