"""Inverted lists of sign codes, and searching them."""

import math
import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.list_scan import Coded
from simsearch.kernels.lookup import PANEL_SLOTS
from simsearch.kernels.probing import fill_nearness, probe, scratch_sizes
from simsearch.kernels.visits import ALLOWED
from simsearch.progress import progress
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, best, concatenate, require_few_hits
from simsearch.search.reach import DEPTHS, at_depth, rules_for
from simsearch.search.rows import Rows
from simsearch.search.schedule import Request
from simsearch.search.sign_codes import code_lists
from simsearch.vectors.results import allocate

_FEW_QUERIES = 16  # fewer do not repay a second thread
_LEAST_BLOCK, _ROWS_PER_QUERY, _QUERIES_PER_LIST = 256, 384, 2  # for the queries in one block
_MOST_PAIRS = 3 << 30  # of query and row in one block, which cannot be interrupted: at worst a second or two
_MOST_KEYS = 1 << 17  # of one block's hits under k
_USUAL_HITS = 128  # per query without k: the room to start with
_BYTE = np.dtype(np.uint8)
_ALL_LIVE = frozen(np.empty(0, bool))
_SAMPLED_PLACES = np.sort(np.random.default_rng(0).random(256))


@lru_cache(maxsize=64)
def _sampled_rows(count: int) -> Array:
    return (_SAMPLED_PLACES * count).astype(np.int64)


def _share(mask: Array) -> float:
    """Return about what share of the rows a mask passes, without a pass over them all."""
    return (
        (np.count_nonzero(mask.take(_sampled_rows(len(mask)))) + 1) / (len(_SAMPLED_PLACES) + 1) if len(mask) else 1.0
    )


def _reach(arrays: Mapping[str, Array], k: int | None, share: float) -> tuple[Array, float]:
    return rules_for(arrays["depth_rules"], arrays["threshold_rules"], k, share), float(arrays["margin"])


class Nearness(NamedTuple):
    """A row for each query."""

    of_lists: Array
    of_own_lists: Array  # of the slots that were asked about
    of_summaries: Array  # likewise
    lengths: Array


class Lists:
    """Immutable. `arrays` is all their state: what `sign_codes.code_lists` makes and `training` measures."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays = {name: frozen(array) for name, array in arrays.items()}
        self._coded = Coded(*(arrays[name] for name in Coded._fields))
        self._reach = lru_cache(maxsize=256)(partial(_reach, arrays))

    def __reduce__(self) -> tuple[object, ...]:
        return Lists, (self.arrays,)

    @property
    def centroids(self) -> Array:
        return self.arrays["centroids"]

    @property
    def measured_recall(self) -> float:
        """The mean recall of the sample queries at k = 10."""
        return float(self.arrays["measured_recall"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def probes(self, k: int) -> int:
        """Return how many lists a search must probe if it takes the same number for every query, as FAISS does."""
        deeper = max(1, k / DEPTHS[-1])
        return min(len(self.centroids), math.ceil(at_depth(self.arrays["probes"], k) * deeper))

    def of_rows(self, row_count: int) -> Array:
        """Return each row's list, or -1."""
        bounds, slot_rows = self._coded.first_panels, self._coded.slot_rows
        lists = np.full(row_count + 1, -1, np.int32)  # the last is for empty slots
        lists[slot_rows] = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), PANEL_SLOTS * np.diff(bounds))
        return lists[:-1]

    def keeping(self, live: Array, rows: Rows) -> "Lists":
        """Return the same lists with the live rows alone. `rows` is a copy of those."""
        return Lists(self.arrays | code_lists(rows, self.centroids, self.of_rows(len(live))[live], lambda count: None))

    def nearness(self, queries: Array, slots: Array) -> Nearness:
        """Score the lists as a search would, and also the summaries of the panels that hold each query's `slots`."""
        panels = slots // PANEL_SLOTS
        lists = np.searchsorted(self._coded.first_panels, panels, "right") - 1
        nearness = np.empty((len(queries), len(self.centroids)), np.float32)
        summaries, lengths = np.empty(slots.shape, np.float32), np.empty(len(queries))
        fill_nearness(nearness, lengths, summaries, queries, lists, panels, self._coded)
        return Nearness(nearness, np.take_along_axis(nearness, lists, axis=1), summaries, lengths)

    def slots_of(self, rows: Array) -> Array:
        """Return where each of these rows lies among the panels."""
        slots = np.flatnonzero(np.isin(self._coded.slot_rows, rows, kind="table"))
        own_rows = self._coded.slot_rows[slots]
        order = own_rows.argsort()
        return slots[order[own_rows[order].searchsorted(rows)]]

    def search(self, rows: Rows, request: Request, live: Array | None) -> Hits:
        """Search the rows that these lists were made of. A query's hits do not depend on the other queries."""
        k, query_count, live = request.k, len(request.cutoffs), _ALL_LIVE if live is None else frozen(live)
        reach = self._reach(k, _share(request.rules[ALLOWED]) * _share(live))
        shared = self._coded, live, (rows.unchecked, rows.checksums, rows.metric == "cosine"), *reach
        if query_count < _FEW_QUERIES:
            return _search_block(request, shared, 0)
        lock, hit_count = threading.Lock(), 0

        def search_span(span: tuple[int, int]) -> Hits:
            nonlocal hit_count
            hits = _search_block(request.take(slice(*span)), shared, hit_count)
            with lock:
                hit_count += len(hits.row)
            require_few_hits(hit_count, request.max_hits)
            advance(span[1] - span[0])
            return hits._replace(query=hits.query + span[0])

        # A larger block reads the lists fewer times, and a smaller one keeps its queries' tables in the cache.
        size = min(max(_LEAST_BLOCK, len(rows) // _ROWS_PER_QUERY), len(self.centroids) * _QUERIES_PER_LIST)
        limits = size, _MOST_PAIRS // len(rows), _MOST_KEYS // (k or 1)
        most = max(1, min(*limits, -(-query_count // parallel.thread_count())))
        with progress("Searching", query_count) as advance:
            return concatenate(parallel.run(search_span, parallel.spans(query_count, most)))


def _search_block(request: Request, shared: tuple[Any, ...], hits_elsewhere: int) -> Hits:
    queries, cutoffs, _groups, rules, k, max_hits, _engine = request
    room = len(cutoffs) * (k or _USUAL_HITS)
    sizes = scratch_sizes(len(cutoffs), k or 0, shared[0])
    scratch = allocate((sum(sizes),), _BYTE)  # the kernel's own pages would be faulted in anew by every call
    while True:
        hits = Hits.empty(room)
        count = probe(*hits, (queries.matrix, queries.defined, cutoffs), k or 0, rules, scratch, sizes, *shared)
        require_few_hits(hits_elsewhere + count, max_hits)
        if count <= room:
            hits = hits if count == room else hits.take(slice(count))
            return hits if k else best(hits, len(cutoffs), None)
        parallel.checkpoint()
        room = 4 * count if max_hits is None else min(4 * count, max_hits)


class ListedCorpus(Corpus):
    """A corpus that also has inverted lists. It makes int8 codes only if it is searched exactly."""

    def __init__(self, rows: Rows, lists: Lists) -> None:
        super().__init__(rows)
        self.lists = lists

    def __reduce__(self) -> tuple[object, ...]:
        return ListedCorpus, (self.rows, self.lists)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.lists.nbytes
