"""One thread's share of a search: a screen's hits, batch by batch, merged into each query's best."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels import scan
from simsearch.kernels.jit import Array
from simsearch.kernels.selection import rescore
from simsearch.kernels.visits import FIRST_MEMBER, FIRST_SLOT, STOP_MEMBER, STOP_SLOT, Rules, every_pair
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate
from simsearch.search.rows import Rows

_PAIRS_AT_ONCE = 1 << 16


class Work(NamedTuple):
    corpus: Corpus
    queries: Rows
    k: int | None
    cutoffs: Array  # the least score that can still be in each query's result; screens and merges both raise it
    rules: Rules  # `kernels.visits` describes these three
    visits: Array
    members: Array

    def scored(self, candidates: Hits) -> Hits:
        """Turn upper bounds into exact scores, and keep the hits that can still be in the result."""
        matrices, cosine = (self.queries.matrix, self.corpus.rows.matrix), self.queries.metric == "cosine"
        kept = rescore(*candidates, *matrices, cosine, self.cutoffs, self.rules)
        return candidates.take(slice(kept))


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
    corpus, queries, k, cutoffs, rules, visits, members = work
    k = k or 0
    resume, walk = (0, 0), (visits, members, corpus.order)
    matrices, cosine = (queries.matrix, corpus.rows.matrix), queries.metric == "cosine"
    while resume[0] < len(visits):
        found = Hits.empty(scan.capacity(len(queries), k))
        count, resume = scan.screen(*found, resume, walk, rules, *corpus.codes, *matrices, cosine, cutoffs, k)
        yield found.take(slice(count))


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
