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

_PAIRS_AT_ONCE = 1 << 16


class Task(NamedTuple):
    corpus: Corpus
    queries: Array
    k: int | None
    cutoffs: Array  # the least score that can still be in each query's result; screens and merges both raise it
    rules: Rules  # `kernels.visits` describes these three
    visits: Array
    members: Array

    def scored(self, candidates: Hits) -> Hits:
        """Turn upper bounds into exact scores, and keep the hits that can still be in the result."""
        rows = self.corpus.rows
        kept = rescore(*candidates, self.queries, rows.matrix, rows.metric == "cosine", self.cutoffs, self.rules)
        return candidates.take(slice(kept))


# Yields batches of hits with exact scores. It may raise cut-offs, and leave out what is below one.
Screen = Callable[[Task], Iterator[Hits]]


def pair_counts(visits: Array) -> Array:
    counts: Array = (visits[:, STOP_MEMBER] - visits[:, FIRST_MEMBER]) * (visits[:, STOP_SLOT] - visits[:, FIRST_SLOT])
    return counts


def no_screen(task: Task) -> Iterator[Hits]:
    """Score every pair."""
    resume, capacity = (0, 0), min(len(task.members) * len(task.corpus.order), _PAIRS_AT_ONCE)
    while resume[0] < len(task.visits):
        found = Hits.empty(capacity)
        count, resume = every_pair(*found, resume, task.visits, task.members, task.corpus.order, task.rules)
        yield task.scored(found.take(slice(count)))


def int8_screen(task: Task) -> Iterator[Hits]:
    corpus, queries, k, cutoffs, rules, visits, members = task
    k = k or 0
    resume, walk = (0, 0), (visits, members, corpus.order)
    matrix, cosine = corpus.rows.matrix, corpus.rows.metric == "cosine"
    while resume[0] < len(visits):
        found = Hits.empty(scan.capacity(len(queries), k))
        count, resume = scan.screen(*found, resume, walk, rules, *corpus.codes, queries, matrix, cosine, cutoffs, k)
        yield found.take(slice(count))


def finish(task: Task, screen: Screen, count_hits: Callable[[int], None]) -> Hits:
    """Return each query's best. `count_hits` hears of each hit that is certain."""
    query_count, k = len(task.queries), task.k
    parts: list[Hits] = []
    held = counted = 0
    for batch in screen(task):
        parallel.checkpoint()
        parts.append(batch)
        held += len(batch.row)
        if k is not None:
            if len(parts) == 1 or held < 2 * counted:
                continue
            parts = [best(concatenate(parts), query_count, k)]
            np.maximum(task.cutoffs, parts[0].kth_scores(query_count, k), out=task.cutoffs)
            held = len(parts[0].row)
        count_hits(held - counted)
        counted = held
    hits = best(concatenate(parts), query_count, k)
    count_hits(len(hits.row) - counted)
    return hits
