"""The one search: chooses a screen, shares the work between threads, and merges it."""

import threading
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from simsearch import parallel
from simsearch.errors import OptionError, SchemaError, require_choice
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.scan import FIRST_SLOT, MOST_MEMBERS, STOP_SLOT, plan_visits, trim_visits
from simsearch.kernels.storing import FLOAT32_MAX
from simsearch.kernels.tile import instruction_set
from simsearch.options import finite_number, whole_number
from simsearch.progress import progress
from simsearch.search.corpus import TINY_PAIRS, Corpus
from simsearch.search.faiss_screen import faiss_screen
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.int8_screen import int8_screen
from simsearch.search.lists import SAMPLE_QUERIES, Evidence
from simsearch.search.rows import Rows
from simsearch.search.task import Screen, Task, finish, no_screen

Engine = Literal["auto", "int8", "faiss"]

# Rough costs, in int8 products of one query with one row. They choose between ways that give the same answer.
_READ_COST, _EXACT_COST, _CODING_COST = 15, 50, 300
_WORTH_THREADS = 100_000_000  # cost times width
_NO_MASK, _NO_ROWS = frozen(np.empty(0, bool)), frozen(np.empty(0, np.int64))


@dataclass
class _Request:
    """A search's options. Each array but `allowed` has an element per query."""

    queries: Array
    k: int | None
    cutoffs: Array
    groups: Array  # -1 for a query that matches nothing
    grouped: bool
    allowed: Array | None
    skip: Array | None
    before: Array | None
    max_hits: int | None
    engine: Engine

    def take(self, which: Array | slice) -> "_Request":
        skip, before = (None if rows is None else rows[which] for rows in (self.skip, self.before))
        per_query = self.queries[which], self.k, self.cutoffs[which], self.groups[which]
        return _Request(*per_query, self.grouped, self.allowed, skip, before, self.max_hits, self.engine)


def check_options(k: int | None, threshold: float | None, engine: Any = "auto") -> None:
    if k is not None:
        whole_number("k", k)
    if threshold is not None:
        finite_number("threshold", threshold)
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
    skip: Array | None = None,
    before: Array | None = None,
    max_hits: int | None = None,
    engine: Engine = "auto",
    exact: bool = False,
) -> Hits:
    """Return each query's best `k` rows among those that reach `threshold`, which is rounded to float32.

    Per query, `groups` is the corpus group to search (-1 for none), `floors` a threshold of its own, `skip` a row to
    leave out (-1 for none), and `before` the first row that is too late. Per row, `allowed` is a filter and `live` is
    false once the row is removed. A corpus with inverted lists is searched through them unless `exact`.
    """
    check_options(k, threshold, engine)
    if not (len(queries) and queries.width and len(corpus.order)):
        return Hits.empty()
    if queries.width != corpus.rows.width:
        raise SchemaError(f"the queries should have width {corpus.rows.width}; found {queries.width}")

    least = -np.inf if threshold is None else threshold if abs(threshold) <= FLOAT32_MAX else threshold * np.inf
    cutoffs = np.full(len(queries), least, np.float32)
    if floors is not None:
        np.maximum(cutoffs, floors, out=cutoffs)
    if groups is None:
        wanted = np.subtract(queries.defined, 1, dtype=np.int64)
    else:
        wanted = np.where(queries.defined & (groups >= 0) & (groups < len(corpus.bounds) - 1), groups, -1)
    mask = allowed if live is None else live if allowed is None else allowed & live
    skip, before = (None if rows is None else np.ascontiguousarray(rows, np.int64) for rows in (skip, before))
    k = None if k is None or k >= len(corpus.order) else int(k)
    request = _Request(queries.matrix, k, cutoffs, wanted, groups is not None, mask, skip, before, max_hits, engine)

    lists = corpus.lists
    if lists is None or exact or groups is not None:
        return _run(corpus, request, None)
    probes = None
    if allowed is None:
        # Removed rows push the k-th live one deeper. With `before`, any row above the threshold may be the best.
        left = len(corpus.rows) if live is None else max(1, int(np.count_nonzero(live)))
        depth = None if k is None or before is not None else round(k * lists.trained_rows / left)
        probes = lists.probes(depth, threshold)
    if probes is None and len(queries) >= 2 * SAMPLE_QUERIES:
        probes = _probes_measured_on(corpus, request)
    return _refill(corpus, request, _run(corpus, request, probes)) if probes else _run(corpus, request, None)


def _probes_measured_on(corpus: Corpus, request: _Request) -> int | None:
    """Choose the probes by searching some of these very queries exactly, where the build's evidence says nothing."""
    assert corpus.lists is not None
    sample = request.take(np.random.default_rng(0).permutation(len(request.queries))[: SAMPLE_QUERIES // 2])
    hits = _run(corpus, sample, None)
    needed = corpus.lists.router.probes_to_reach(sample.queries, hits.query, corpus.groups()[hits.row])
    return corpus.lists.worthwhile(Evidence(hits.query, hits.score, needed).probes_for(corpus.lists.recall))


def _refill(corpus: Corpus, request: _Request, hits: Hits) -> Hits:
    """Search exactly for the queries whose lists held fewer than k rows."""
    query_count = len(request.queries)
    if request.k is None or len(hits.row) == request.k * query_count:
        return hits
    short = (np.bincount(hits.query, minlength=query_count) < request.k) & (request.cutoffs == -np.inf)
    again = np.flatnonzero(short & (request.groups >= 0))
    if not len(again):
        return hits
    exact = _run(corpus, request.take(again), None)
    hits = best(
        concatenate([hits.take(~short[hits.query]), exact._replace(query=again[exact.query])]), query_count, None
    )
    require_few_hits(len(hits.row), request.max_hits)
    return hits


def _pairs(corpus: Corpus, request: _Request, probes: int | None) -> int:
    """Return about how many pairs of query and row the search compares."""
    if request.grouped:
        return int(np.diff(corpus.bounds)[request.groups[request.groups >= 0]].sum())
    pairs = len(request.queries) * len(corpus.order)
    return pairs if probes is None else pairs * probes // (len(corpus.bounds) - 1)


def _choose_screen(corpus: Corpus, request: _Request, pairs: int) -> tuple[Corpus, Screen]:
    """Return the screen, and the corpus narrowed to the allowed rows if that is cheaper than skipping the others."""
    slots = len(corpus.order)
    uses_faiss = request.engine == "faiss" or instruction_set() is None
    if request.allowed is not None:
        share = np.count_nonzero(request.allowed) / len(request.allowed)
        whole_cost = pairs + _READ_COST * min(pairs, slots) + (0 if corpus.has_codes else _CODING_COST * slots)
        narrow_cost = share * min(pairs * _EXACT_COST, pairs + slots * _CODING_COST) + 2 * slots
        if share < 0.5 if uses_faiss else narrow_cost < whole_cost:
            corpus = corpus.restricted(request.allowed)
            pairs, slots = int(pairs * share), len(corpus.order)
    if not slots:
        return corpus, no_screen
    if request.engine == "auto" and pairs <= TINY_PAIRS:
        return corpus, no_screen
    if uses_faiss:
        return corpus, faiss_screen
    if request.engine == "auto" and not corpus.has_codes and pairs * _EXACT_COST < slots * _CODING_COST:
        return corpus, no_screen
    corpus.prepare()
    return corpus, int8_screen


def _run(corpus: Corpus, request: _Request, probes: int | None) -> Hits:
    corpus, screen = _choose_screen(corpus, request, _pairs(corpus, request, probes))
    query_count, k, pairs = len(request.queries), request.k, _pairs(corpus, request, probes)
    whole_corpus = not request.grouped and probes is None
    bounds = np.array([0, len(corpus.order)]) if whole_corpus else corpus.bounds

    cost = pairs * _EXACT_COST if screen is no_screen else pairs + _READ_COST * min(pairs, len(corpus.order))
    threads = parallel.thread_count() if (cost + 500 * query_count) * corpus.rows.width > _WORTH_THREADS else 1
    # A few queries share out the rows; many share out themselves. Visits to lists or groups fill up only if a task
    # has many queries.
    shares = threads if whole_corpus and query_count < 48 * threads else 1
    most = min(MOST_MEMBERS if whole_corpus else 16_384, max(6, (1 << 17) // (k or 1)))
    spans = parallel.spans(query_count, min(most, -(-query_count * shares // threads)))
    lock, hit_count = threading.Lock(), 0

    def count_hits(count: int) -> None:
        nonlocal hit_count
        with lock:
            hit_count += count
        if shares == 1 or k is None:  # otherwise the merge may still drop some
            require_few_hits(hit_count, request.max_hits)

    def run_task(place: tuple[tuple[int, int], int]) -> Hits:
        (start, stop), share = place
        part = request if stop - start == query_count else request.take(slice(start, stop))
        task = _plan(corpus, part, probes, bounds, share, shares)
        hits = finish(task, screen, count_hits)
        advance((stop - start) / shares)
        return hits._replace(query=hits.query + start) if start else hits

    with progress("Searching", query_count) as advance:
        hits = concatenate(parallel.run(run_task, [(span, share) for span in spans for share in range(shares)]))
    if shares > 1:
        hits = best(hits, query_count, k)
        require_few_hits(len(hits.row), request.max_hits)
    return hits


def _plan(corpus: Corpus, request: _Request, probes: int | None, bounds: Array, share: int, shares: int) -> Task:
    lists = request.groups.astype(np.int64, copy=False)[:, None]
    if probes is not None and corpus.lists is not None:
        lists = corpus.lists.router.nearest(request.queries, probes) | lists  # -1 stays -1
    members, counts = np.empty(lists.size, np.int32), np.empty(len(bounds) - 1, np.int64)
    visits = np.empty((min(lists.size, 2 * len(counts) + lists.size // MOST_MEMBERS), 4), np.int64)
    visits = visits[: plan_visits(visits, members, counts, np.ascontiguousarray(lists), bounds)]

    skip, before = (_NO_ROWS if rows is None else frozen(rows) for rows in (request.skip, request.before))
    if len(before) and (corpus.ascending or bounds is corpus.bounds):
        trim_visits(visits, members, corpus.order, before)
    if shares > 1:
        stops = visits[:, STOP_SLOT].copy()
        visits[:, FIRST_SLOT], visits[:, STOP_SLOT] = stops * share // shares, stops * (share + 1) // shares
    rules = (_NO_MASK if request.allowed is None else frozen(request.allowed), skip, before)
    return Task(corpus, request.queries, request.k, request.cutoffs.copy(), rules, visits, members)
