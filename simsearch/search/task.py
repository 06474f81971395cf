"""One thread's share of a search, and the exact scoring that ends it, whichever screen found the candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.scan import COUNT, FIRST_MEMBER, FIRST_SLOT, STOP_MEMBER, STOP_SLOT, VISIT, Triple, every_pair
from simsearch.kernels.selection import rescore
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate

_PAIRS_AT_ONCE = 1 << 16


@dataclass
class Task:
    corpus: Corpus
    queries: Array
    k: int | None
    cutoffs: Array  # the least score that can still be in each query's result; screens and scoring both raise it
    rules: Triple  # `kernels.scan` describes these three
    visits: Array
    members: Array


# Yields batches of candidates, whose `score` is an upper bound. It may raise cut-offs, and leave out what is below one.
Screen = Callable[[Task], Iterator[Hits]]


def pair_counts(visits: Array) -> Array:
    counts: Array = (visits[:, STOP_MEMBER] - visits[:, FIRST_MEMBER]) * (visits[:, STOP_SLOT] - visits[:, FIRST_SLOT])
    return counts


def no_screen(task: Task) -> Iterator[Hits]:
    """Make every pair a candidate."""
    state = np.zeros(3, np.int64)
    capacity = min(int(pair_counts(task.visits).sum()), _PAIRS_AT_ONCE)
    while state[VISIT] < len(task.visits):
        found, state[COUNT] = Hits.empty(capacity), 0
        every_pair(found, state, task.visits, task.members, task.corpus.order, task.rules)
        yield found.take(slice(state[COUNT]))


def finish(task: Task, screen: Screen, count_hits: Callable[[int], None]) -> Hits:
    """Score the screen's candidates, and return each query's best. `count_hits` hears of each hit that is certain."""
    rows, query_count, k = task.corpus.rows, len(task.queries), task.k
    queries, matrix = frozen(task.queries), frozen(rows.matrix)
    parts: list[Hits] = []
    counted = 0
    for candidates in screen(task):
        parallel.checkpoint()
        if parts and k is not None:
            parts = [best(concatenate(parts), query_count, k)]
            np.maximum(task.cutoffs, parts[0].kth_scores(query_count, k), out=task.cutoffs)
            count_hits(len(parts[0].row) - counted)
            counted = len(parts[0].row)
        kept = rescore(*candidates, queries, matrix, rows.metric == "cosine", task.cutoffs)
        parts.append(candidates.take(slice(kept)))
        if k is None:
            count_hits(kept)
            counted += kept
    hits = best(concatenate(parts), query_count, k)
    count_hits(len(hits.row) - counted)
    return hits
