"""Exact search under any measure, by scoring every pair, a block at a time."""

import threading
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.rows import Rows

_BLOCK_BYTES = 2 << 20
_MOST_BLOCK_ROWS, _MOST_QUERIES = 4096, 256


def _as_closeness(measure: Measure, scores: Array) -> Array:
    with np.errstate(over="ignore"):
        rounded = scores.astype(np.float32, copy=False)
    return rounded + np.float32(0) if measure.higher_is_closer else np.float32(0) - rounded  # never -0.0


def closeness_of_pairs(measure: Measure, first: Array, first_rows: Array, second: Array, second_rows: Array) -> Array:
    """Score `first[first_rows[i]]` against `second[second_rows[i]]`."""
    scores = np.empty(len(first_rows), np.result_type(first, second))

    def fill(span: tuple[int, int]) -> None:
        own = slice(*span)
        measure.fill(scores[own], first.take(first_rows[own], axis=0), second.take(second_rows[own], axis=0))

    parallel.run(fill, parallel.spans(len(scores), max(1, _BLOCK_BYTES // 4 // max(1, first[:1].nbytes))))
    return _as_closeness(measure, scores)


def _closeness_matrix(measure: Measure, first: Array, second: Array) -> Array:
    """Score each row of `first` against each of `second`."""
    dtype = np.result_type(first, second)
    # A measure with a weight matrix does most of its work on the first operand, so that one should be the single row.
    if len(first) <= len(second) * (64 if measure.multiplications else 1):
        scores = np.empty((len(first), len(second)), dtype)
        for row, out in enumerate(scores):
            measure.fill(out, first[row : row + 1], second)
        return _as_closeness(measure, scores)
    scores = np.empty((len(second), len(first)), dtype)
    for row, out in enumerate(scores):
        measure.fill(out, first, second[row : row + 1])
    return _as_closeness(measure, scores).T


def _by_group(members: Array, groups: Array) -> dict[int, Array]:
    order = np.argsort(groups, kind="stable")
    distinct, starts = np.unique(groups[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(members[order], starts[1:]), strict=False))


class EveryPairSearch:
    def __init__(self, measure: Measure, rows: Rows, groups: Array | None, *, rows_go_first: bool) -> None:
        self._measure, self._matrix, self._rows_go_first = measure, rows.matrix, rows_go_first
        usable = np.flatnonzero(rows.defined if groups is None else rows.defined & (groups >= 0))
        self._members = {0: usable} if groups is None else _by_group(usable, groups[usable])
        self._block_rows = min(_MOST_BLOCK_ROWS, max(1, _BLOCK_BYTES // rows.matrix[:1].nbytes))

    def __call__(
        self,
        queries: Rows,
        *,
        k: int | None = None,
        threshold: float | None = None,
        groups: Array | None = None,
        allowed: Array | None = None,
        floors: Array | None = None,
        max_hits: int | None = None,
        **rules: Array | None,
    ) -> Hits:
        """Search as `run.search` does."""
        with np.errstate(over="ignore"):
            cutoffs = np.full(len(queries), -np.inf if threshold is None else threshold).astype(np.float32)
        cutoffs = cutoffs if floors is None else np.maximum(cutoffs, floors)
        groups = np.zeros((len(queries), 1), np.int64) if groups is None else groups.reshape(len(queries), -1)
        asking, columns = np.nonzero(queries.defined[:, None] & (groups >= 0))
        share = min(_MOST_QUERIES, max(1, len(asking) // parallel.thread_count()))
        tasks = [
            (members[start:stop], self._members[group])
            for group, members in _by_group(asking, groups[asking, columns]).items()
            if group in self._members
            for start, stop in parallel.spans(len(members), share)
        ]
        lock, hit_count = threading.Lock(), 0

        def scan(task: tuple[Array, Array]) -> Hits:
            nonlocal hit_count
            members, rows = task
            own_rules = {name: rule[members, None] for name, rule in rules.items() if rule is not None}
            own, own_cutoffs, found = queries.matrix[members], cutoffs[members], list[Hits]()
            for block in self._blocks(rows if allowed is None else rows[allowed[rows]], own_rules):
                parallel.checkpoint()
                held = sum(len(hits.row) for hits in found[-1:]) if k else 0
                found.append(self._passing(own, block, own_cutoffs, k, own_rules))
                if k is not None:
                    found = [best(concatenate(found), len(members), k)]
                    own_cutoffs = np.maximum(own_cutoffs, found[0].kth_scores(len(members), k))
                with lock:
                    hit_count += len(found[-1].row) - held
                require_few_hits(hit_count, max_hits)
            hits = concatenate(found)
            return hits._replace(query=members[hits.query])

        return best(concatenate(parallel.run(scan, tasks)), len(queries), k)

    def _blocks(self, rows: Array, rules: dict[str, Array]) -> list[Array]:
        if "before" in rules:
            rows = rows[: np.searchsorted(rows, rules["before"].max())]
        if "after" in rules:
            rows = rows[np.searchsorted(rows, rules["after"].min()) :]
        return [rows[start : start + self._block_rows] for start in range(0, len(rows), self._block_rows)]

    def _passing(self, queries: Array, rows: Array, cutoffs: Array, k: int | None, rules: dict[str, Any]) -> Hits:
        """Return one block's hits that reach the cut-offs and keep the rules, unsorted."""
        block = self._matrix[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] == len(rows) - 1 else self._matrix[rows]
        if self._rows_go_first:
            closeness = _closeness_matrix(self._measure, block, queries).T
        else:
            closeness = _closeness_matrix(self._measure, queries, block)
        passes = closeness >= cutoffs[:, None]
        for name, keeps in (("skip", np.not_equal), ("before", np.less), ("after", np.greater)):
            if name in rules:
                passes &= keeps(rows, rules[name])
        if "ceilings" in rules:
            passes &= closeness <= rules["ceilings"]
        if k is not None and k < len(rows) and np.count_nonzero(passes) > 16 * k * len(queries):
            passes &= closeness >= np.partition(np.where(passes, closeness, -np.inf), -k, axis=1)[:, -k, None]
        query, place = np.divmod(np.flatnonzero(passes), len(rows))
        return Hits(query, rows[place], closeness[query, place])
