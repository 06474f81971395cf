"""The int8 screen."""

from collections.abc import Iterator

import numpy as np

from simsearch import parallel
from simsearch.kernels.scan import COUNT, MOST_MEMBERS, VISIT, likeliest_first, screen
from simsearch.kernels.tile import TILE_ROWS, WIDE_QUERIES
from simsearch.search.hits import Hits
from simsearch.search.task import Task

# Tile calls times words, between looks at Ctrl-C: some tens of milliseconds.
_BUDGET_WORDS = 10_000_000
_WORTH_TWO_ROUNDS = 2_000  # candidates


def int8_screen(task: Task) -> Iterator[Hits]:
    codes, query_count, k = task.corpus.codes, len(task.queries), task.k or 0
    queries = codes.code_queries(task.queries, np.arange(query_count, dtype=np.int32))
    lowers = np.empty((query_count, k + 1), np.float32)
    lowers[:, :k], lowers[:, k] = -np.inf, np.inf
    uppers, masks = np.empty((WIDE_QUERIES, TILE_ROWS), np.float32), np.empty(WIDE_QUERIES, np.int64)
    one_more_tile = min(query_count, MOST_MEMBERS) * TILE_ROWS
    capacity = one_more_tile + min(2048 + query_count * (256 + 12 * k), 1 << 20)

    walk = (task.visits, task.members, task.corpus.order, task.rules)
    budget = _BUDGET_WORDS // codes.words
    found, state = Hits.empty(capacity), np.zeros(3, np.int64)
    while True:
        screen(
            found, state, *walk, codes.packed, queries, task.cutoffs, lowers, codes.centre_slack, budget, uppers, masks
        )
        if state[VISIT] == len(task.visits):
            break
        parallel.checkpoint()
        if state[COUNT] + one_more_tile > capacity:
            yield found.take(slice(state[COUNT]))
            found, state[COUNT] = Hits.empty(capacity), 0
    found = found.take(slice(state[COUNT]))
    if k and state[COUNT] > _WORTH_TWO_ROUNDS:
        likely = likeliest_first(found, queries, task.cutoffs)
        yield found.take(slice(likely))
        found = found.take(slice(likely, None))
    yield found
