"""One thread's share of a search: a screen's hits, batch by batch, merged into each query's best."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.candidates import move_round, raise_cutoffs, room_for
from simsearch.kernels.jit import Array
from simsearch.kernels.scan import STRETCH_PANELS, collect
from simsearch.kernels.selection import rescore
from simsearch.kernels.tile import PANEL_QUERIES, TILE_SLOTS
from simsearch.kernels.visits import FIRST_MEMBER, FIRST_SLOT, MOST_MEMBERS, STOP_MEMBER, STOP_SLOT, Rules, every_pair
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.leading import Leading
from simsearch.search.rows import Rows

_PAIRS_AT_ONCE = 1 << 16
_MOST_CANDIDATES = 1 << 20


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

    def exact_hits(self, candidates: Hits) -> Hits:
        """Turn upper bounds into exact scores, and keep the hits that can still be in the result."""
        rows, cosine = self.corpus.rows, self.queries.metric == "cosine"
        stored = rows.unchecked, rows.checksums
        return candidates.take(
            slice(rescore(*candidates, self.queries.matrix, *stored, cosine, self.cutoffs, self.rules))
        )

    def scored(self, candidates: Hits) -> Hits:
        """Like `exact_hits`, for the rows that passed a screen, which are counted."""
        hits = self.exact_hits(candidates)
        self.count_scores(len(candidates.row) - (0 if self.k else len(hits.row)))
        return hits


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
        yield work.exact_hits(found.take(slice(count)))


def int8_screen(work: Work, leading: Leading | None) -> Iterator[Hits]:
    corpus, queries, k, cutoffs = work.corpus, work.queries, work.k or 0, work.cutoffs
    coded, bases = corpus.codes.of_queries(queries.matrix, cosine=queries.metric == "cosine")
    variants = leading and leading.shortcut(queries.matrix, coded), corpus.codes.is_fine or None
    walk, codes = (work.visits, work.members, corpus.order), (corpus.codes.packed, coded, bases)

    # There is room for the usual number of candidates, and for one more tile's.
    most_members = min(len(queries), MOST_MEMBERS)
    capacity = min(2048 + len(queries) * (256 + 12 * k), _MOST_CANDIDATES) + most_members * TILE_SLOTS
    candidates = room_for(capacity, cutoffs, k, work.ascending)
    queues = np.empty((2 + STRETCH_PANELS if leading else 1, most_members + 1), np.int32)
    scratch = queues, np.empty((PANEL_QUERIES, TILE_SLOTS), np.float32), np.empty(PANEL_QUERIES, np.int64)

    resume = (0, 0)
    while resume[0] < len(work.visits):
        count, resume = collect(candidates, resume, walk, work.rules, codes, scratch, *variants)
        # Bounds are far wider than the true errors, so the first round's exact scores rule out most of the second.
        found = Hits.empty(count + 1)
        likeliest = work.scored(found.take(slice(move_round(*found, candidates, count, True))))
        if k:
            raise_cutoffs(cutoffs, k, likeliest.query, likeliest.score, np.empty((len(queries), 2), np.float32))
        rest = found.take(slice(len(likeliest.row), None))
        others = work.scored(rest.take(slice(move_round(*rest, candidates, count, False))))
        yield found.take(slice(len(likeliest.row) + len(others.row)))


def finish(work: Work, screen: Screen, count_hits: Callable[[int], None]) -> Hits:
    """Return each query's best. `count_hits` hears of each hit that is certain."""
    query_count, k = len(work.queries), work.k
    parts: list[Hits] = []
    held = counted = 0
    for batch in screen(work):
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
