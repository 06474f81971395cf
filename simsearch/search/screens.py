"""One thread's share of a search: a screen's hits, batch by batch, merged into each query's best."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.candidates import room_for, score_candidates
from simsearch.kernels.jit import Array
from simsearch.kernels.scan import STRETCH_PANELS, Shortcut, collect
from simsearch.kernels.selection import Compared, rescore
from simsearch.kernels.tile import PANEL_QUERIES, TILE_SLOTS
from simsearch.kernels.visits import FIRST_MEMBER, FIRST_SLOT, MOST_MEMBERS, STOP_MEMBER, STOP_SLOT, Rules, every_pair
from simsearch.search.codes import Codes
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.leading import Leading
from simsearch.search.rows import Rows

_PAIRS_AT_ONCE = 1 << 16
_WAKING_NUMBERS = 3_000_000  # the calling thread takes this much more, since the others must first wake
_MOST_CANDIDATES = 1 << 20


class CodedQueries:
    """Queries as the int8 screen reads them. Threads that share out the rows use the same ones."""

    def __init__(self, queries: Rows, codes: Codes, leading: Leading | None) -> None:
        self.whole = codes.of_queries(queries.matrix, cosine=queries.metric == "cosine")
        self._leading = leading and (leading, leading.of_queries(queries.matrix, self.whole[0]))

    def new_shortcut(self) -> Shortcut | None:
        return self._leading[0].shortcut(*self._leading[1]) if self._leading else None


class Work(NamedTuple):
    corpus: Corpus
    queries: Rows
    k: int | None
    cutoffs: Array  # the least score that can still be in each query's result; screens and merges both raise it
    rules: Rules  # `kernels.visits` describes these three
    visits: Array
    members: Array
    ascending: bool  # whether each query meets its rows in order
    count_scores: Callable[[int], object]
    coded: CodedQueries | None

    @property
    def vectors(self) -> Compared:
        return (
            self.queries.matrix,
            self.corpus.rows.unchecked,
            self.corpus.rows.checksums,
            self.queries.metric == "cosine",
        )

    def scored(self, candidates: Hits) -> Hits:
        """Turn upper bounds into exact scores, and keep the hits that can still be in the result."""
        return candidates.take(slice(rescore(*candidates, self.vectors, self.cutoffs, self.rules)))

    def report(self, hits: int, scored: int) -> None:
        """Tell how many rows passed a screen, and how many of those were hits."""
        self.count_scores(scored if self.k else scored - hits)


# Yields batches of hits with exact scores. It may raise cut-offs, and leave out what is below one.
Screen = Callable[[Work], Iterator[Hits]]


def pair_counts(visits: Array) -> Array:
    counts: Array = (visits[:, STOP_MEMBER] - visits[:, FIRST_MEMBER]) * (visits[:, STOP_SLOT] - visits[:, FIRST_SLOT])
    return counts


def no_screen(work: Work) -> Iterator[Hits]:
    """Score every pair."""
    resume, capacity = (0, 0), min(len(work.members) * len(work.corpus.order), _PAIRS_AT_ONCE)
    while resume[0] < len(work.visits):
        found = Hits.empty(capacity)
        count, resume = every_pair(*found, resume, work.visits, work.members, work.corpus.order, work.rules)
        yield work.scored(found.take(slice(count)))


def int8_screen(work: Work) -> Iterator[Hits]:
    assert work.coded is not None
    query_count, k, walk = len(work.queries), work.k or 0, (work.visits, work.members, work.corpus.order)
    codes, fine = (work.corpus.codes.packed, *work.coded.whole), work.corpus.codes.is_fine or None
    shortcut = work.coded.new_shortcut()
    # There is room for the usual number of candidates, and for one more tile's.
    most_members = min(query_count, MOST_MEMBERS)
    capacity = min(2048 + query_count * (256 + 12 * k), _MOST_CANDIDATES) + most_members * TILE_SLOTS
    candidates = room_for(capacity, work.cutoffs, k, work.ascending)
    queues = np.empty((2 + STRETCH_PANELS if shortcut else 1, most_members + 1), np.int32)
    scratch = queues, np.empty((PANEL_QUERIES, TILE_SLOTS), np.float32), np.empty(PANEL_QUERIES, np.int64)

    resume = (0, 0)
    while resume[0] < len(work.visits):
        count, resume = collect(candidates, resume, walk, work.rules, codes, scratch, shortcut, fine)
        found = Hits.empty(count + 1)
        kept, scored = score_candidates(*found, candidates, count, work.vectors, work.rules)
        work.report(kept, scored)
        yield found.take(slice(kept))


def on_all_threads(work: Work, screen: Screen) -> Iterator[Hits]:
    """Share out the rows of a few queries. The threads share the cut-offs too: whichever write wins is a valid one."""

    def share(number: int, count: int) -> Work:
        visits = work.visits.tolist()
        for visit in visits:
            first, size = visit[FIRST_SLOT], visit[STOP_SLOT] - visit[FIRST_SLOT]
            lead = min(size // 4, _WAKING_NUMBERS // work.queries.matrix.size)
            start, stop = (lead + (size - lead) * edge // count if edge else 0 for edge in (number, number + 1))
            visit[FIRST_SLOT], visit[STOP_SLOT] = first + start, first + stop
        return work._replace(visits=np.array(visits, np.int64).reshape(-1, 4))

    def go_on(batches: Iterator[Hits]) -> tuple[list[Hits], bool]:
        """Return some batches, and whether there may be more."""
        taken: list[Hits] = []
        for batch in batches:
            parallel.checkpoint()
            taken.append(batch)
            if sum(len(each.row) for each in taken) > _PAIRS_AT_ONCE:
                return taken, True
        return taken, False

    threads = parallel.thread_count()
    running = [screen(share(number, threads)) for number in range(threads)]
    while running:
        results = parallel.run(go_on, running)
        yield concatenate([batch for taken, _has_more in results for batch in taken])
        running = [batches for batches, (_taken, has_more) in zip(running, results, strict=True) if has_more]


def finish(work: Work, batches: Iterator[Hits], count_hits: Callable[[int], None]) -> Hits:
    """Return each query's best. `count_hits` hears of each hit that is certain."""
    query_count, k = len(work.queries), work.k
    parts: list[Hits] = []
    held = counted = 0
    for batch in batches:
        parallel.checkpoint()
        parts.append(batch)
        held += len(batch.row)
        if k is not None:
            if len(parts) == 1 or held < 2 * counted:
                continue
            parts = [best(concatenate(parts), query_count, k)]
            np.maximum(work.cutoffs, parts[0].kth_scores(query_count, k), out=work.cutoffs)
            held = len(parts[0].row)
        count_hits(held - counted)
        counted = held
    hits = best(concatenate(parts), query_count, k)
    count_hits(len(hits.row) - counted)
    return hits
