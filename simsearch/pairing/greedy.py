"""Dedupe in order: a row is a duplicate when it reaches the threshold against an earlier row that was kept."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from simsearch.errors import LimitError
from simsearch.jobs.job import Job, Task
from simsearch.jobs.parts import Part
from simsearch.kernels.jit import Array
from simsearch.pairing.loaded import Loaded
from simsearch.pairing.matching import Best, Wanted, hits_in, may_share_keys, search_blocks
from simsearch.pairing.sides import Side, VectorBlock
from simsearch.progress import progress
from simsearch.search.hits import Hits, merge

# Rows are settled at once from all their pairs if there are at most this many per row; otherwise half by half.
_PAIRS_PER_ROW, _LEAST_PAIRS = 8, 4096


class Partners(NamedTuple):
    """For each row, the row it duplicates and their score; -1 and -inf for a row that is kept."""

    row: Array
    score: Array

    @classmethod
    def none(cls, count: int) -> "Partners":
        return cls(np.full(count, -1, np.int64), np.full(count, -np.inf, np.float32))


def _kept_among(rows: Loaded, threshold: float, recall: float) -> Array:
    """Return which rows are kept. A crowd of near copies costs a search against its first, not a pair for each two."""
    count = len(rows)
    try:
        most = max(_LEAST_PAIRS, _PAIRS_PER_ROW * count)
        hits = rows.search(rows, threshold=threshold, recall=recall, before=np.arange(count), max_hits=most)
    except LimitError:
        pass
    else:
        flags = bytearray(rows.rows.defined)
        for later, earlier in zip(hits.query.tolist(), hits.row.tolist(), strict=True):
            if flags[earlier]:
                flags[later] = False
        return np.frombuffer(flags, bool)

    first, second = np.split(np.arange(count), [count // 2])
    kept = np.zeros(count, bool)
    kept[first] = _kept_among(rows.take(first), threshold, recall)
    covered = rows.take(np.flatnonzero(kept)).search(rows.take(second), k=1, threshold=threshold, recall=recall)
    second = np.delete(second, covered.query)
    second = second[rows.rows.defined[second]]
    kept[second] = _kept_among(rows.take(second), threshold, recall)
    return kept


def _settle(block: VectorBlock, covered: Array, threshold: float, recall: float) -> Part:
    """Decide the rows that no earlier block has `covered`, and give each duplicate its best partner in this block."""
    rows = block.load()
    originals = rows.originals(threshold)
    is_kept = _kept_among(rows.only((originals == np.arange(len(rows))) & ~covered), threshold, recall)

    # Nothing beats the row that another is a copy of.
    copies = np.flatnonzero((originals >= 0) & ~is_kept & is_kept[originals])
    others = np.flatnonzero((originals >= 0) & ~is_kept & ~is_kept[originals])
    found = [Hits(copies, originals[copies], np.ones(len(copies), np.float32))]
    for effort in dict.fromkeys([recall, 1.0]):  # a duplicate whose partner the lists hid is searched again, exactly
        hits = rows.search(rows.take(others), k=1, threshold=threshold, recall=effort, allowed=is_kept, before=others)
        found.append(hits._replace(query=others[hits.query]))
        others = np.delete(others, hits.query)
        others = others[~covered[others]]
    return merge(found, len(rows), 1)._asdict() | {"undefined": np.array(rows.rows.undefined)}


def greedy_partners(job: Job, side: Side, threshold: float, recall: float, dropped: Array) -> Partners:
    """Go in waves: compare a block with the earlier blocks' kept rows in parallel, then settle it in order.

    Rows that are `dropped` already are not kept, but still get a partner if they have one.
    """
    partners, kept = Partners.none(side.table.rows), ~dropped
    earlier, wanted = side.twin().blocks, Wanted(1, threshold, recall)

    def comparisons(number: int, block: VectorBlock, best: Best) -> Iterator[tuple[VectorBlock, Task]]:
        for other, corpus in enumerate(earlier[:number]):
            allowed = kept[corpus.start : corpus.stop]
            if allowed.any() and may_share_keys(side, side, number, other):
                call = partial(search_blocks, block, corpus, wanted, best.cutoffs(), allowed)
                yield corpus, Task(f"compare-{number}-{other}", call)

    with progress("Deduplicating", side.table.rows**2) as advance:
        for number, block in enumerate(side.blocks if side.width else []):
            best, own = Best(len(block), 1), slice(block.start, block.stop)
            for corpus, part in job.map(comparisons(number, block, best)):
                best.add(hits_in(part), corpus.start)
            kept[best.hits().query + block.start] = False
            settling = Task(f"settle-{number}", partial(_settle, block, ~kept[own], threshold, recall))
            for _, part in job.map([(None, settling)]):
                best.add(hits_in(part), block.start)
                side.undefined[block.start] = int(part["undefined"])
            hits = best.hits()
            kept[own][hits.query] = False
            partners.row[own][hits.query], partners.score[own][hits.query] = hits.row, hits.score
            advance(block.stop**2 - block.start**2)
    return partners
