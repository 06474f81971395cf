"""FAISS's own search as a screen: the routine behind `IndexFlatIP.search`, asked for a few more rows than needed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.visits import CEILINGS, reject_candidates
from simsearch.search.codes import matrix_of
from simsearch.search.hits import Hits
from simsearch.search.rows import squared_lengths
from simsearch.search.screens import Work, no_screen, pair_counts

_SMALL_VISIT_PAIRS = 1024
_BLOCK_BYTES = 64 << 20
_RESULTS_AT_ONCE = 1 << 20
_DEEPEN = 16
_NO_OVERFLOW = 1e37


@contextmanager
def one_faiss_thread() -> Iterator[None]:
    """Limit FAISS on this thread alone. Our pool supplies the threads, and OpenMP's would hang after a fork."""
    import faiss  # only where it is used: on macOS its OpenMP clashes with PyTorch's

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


def nearest(queries: Array, matrix: Array, depth: int) -> tuple[Array, Array]:
    """Return FAISS's float32 scores, and their rows."""
    import faiss

    with one_faiss_thread():
        scores, rows = faiss.knn(queries, matrix, depth, faiss.METRIC_INNER_PRODUCT)
    return scores, rows


def faiss_screen(work: Work) -> Iterator[Hits]:
    corpus = work.corpus
    lengths = np.sqrt(squared_lengths(work.queries.matrix))
    small = pair_counts(work.visits) < _SMALL_VISIT_PAIRS
    yield from no_screen(work._replace(visits=work.visits[small]))

    step = max(1, _BLOCK_BYTES // (4 * corpus.rows.width))
    for first_member, stop_member, first_slot, stop_slot in work.visits[~small].tolist():
        members = work.members[first_member:stop_member]
        for start in range(first_slot, stop_slot, step):
            stop = min(start + step, stop_slot)
            rows = corpus.order[start:stop]
            block = matrix_of(corpus.rows, rows)
            longest = 1.0 if corpus.rows.metric == "cosine" else np.sqrt(squared_lengths(block).max())
            largest_scores = lengths[members] * longest
            if largest_scores.max() > _NO_OVERFLOW:
                yield from no_screen(work._replace(visits=np.array([[first_member, stop_member, start, stop]])))
            else:
                # The most that float32 sums, stored norms and underflow can move a score.
                doubt = largest_scores * (corpus.rows.width + 16) * 2.0**-24 + 1e-37
                yield from _screen_block(work, members, doubt, rows, block)


def _screen_block(work: Work, members: Array, doubt: Array, rows: Array, block: Array) -> Iterator[Hits]:
    """Search deeper for each query until its last result cannot reach its cut-off, so that no later one can."""
    k, ceilings = work.k, work.rules[CEILINGS]
    pending, depth = np.arange(len(members)), 16 if k is None else k + 3 + k // 16
    while len(pending):
        depth = min(depth, len(rows))
        unsettled = []
        for batch in np.array_split(pending, min(len(pending), 1 + len(pending) * depth // _RESULTS_AT_ONCE)):
            queries, margin = members[batch], doubt[batch, None]
            scores, places = nearest(work.queries.matrix[queries], block, depth)
            found, last = rows[places].astype(np.int64), scores[:, -1] + doubt[batch]
            reject_candidates(scores, found, queries, work.rules)
            uppers, certain = _outward(scores + margin, np.inf), scores
            if len(ceilings):
                uppers[scores - margin > ceilings[queries, None]] = np.nan
                certain = np.where(uppers <= ceilings[queries, None], scores, np.nan)
            if k is not None and k <= depth:
                lowers = _outward(-np.sort(-certain, axis=1)[:, k - 1] - doubt[batch], -np.inf)
                work.cutoffs[queries] = np.fmax(work.cutoffs[queries], lowers)
            settled = (last < work.cutoffs[queries]) | (depth == len(rows))
            passing = np.nonzero((uppers >= work.cutoffs[queries, None]) & settled[:, None])
            hits = work.scored(Hits(queries[passing[0]], found[passing], uppers[passing]))
            work.report(len(hits.row), len(passing[0]))
            yield hits
            unsettled.append(batch[~settled])
        pending, depth = np.concatenate(unsettled), depth * _DEEPEN


def _outward(bounds: Array, direction: float) -> Array:
    rounded: Array = np.nextafter(bounds.astype(np.float32), np.float32(direction))
    return rounded
