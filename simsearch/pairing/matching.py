"""The one plan and the one merge: each block of queries against each block of the corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from simsearch.errors import LimitError
from simsearch.jobs.job import Job, Task
from simsearch.jobs.parts import Part
from simsearch.kernels.jit import Array
from simsearch.pairing.limit import PairLimit, TooManyHits
from simsearch.pairing.loaded import Loaded
from simsearch.pairing.sides import Side, VectorBlock
from simsearch.pairing.symmetric import best_among_others
from simsearch.search.hits import Hits, merge

# Which corpus rows a query may match: any; or, where the two are one table, the other rows or the earlier ones.
Scope = Literal["any", "others", "earlier"]


@dataclass(frozen=True)
class Wanted:
    k: int | None = None
    threshold: float | None = None
    recall: float = 1.0
    scope: Scope = "any"
    distinct: bool = False  # a copy of an earlier row in its block matches only that row


def _among_distinct(queries: Loaded, corpus: Loaded, wanted: Wanted, max_hits: int | None) -> Hits:
    assert wanted.threshold is not None
    options: dict[str, Any] = {"threshold": wanted.threshold, "recall": wanted.recall, "max_hits": max_hits}
    originals, everyone = queries.originals(wanted.threshold), np.arange(len(queries))
    distinct = queries.only(originals == everyone)
    if corpus is not queries:
        return corpus.only(corpus.originals(wanted.threshold) == np.arange(len(corpus))).search(distinct, **options)
    copies = np.flatnonzero((originals >= 0) & (originals != everyone))
    hits = distinct.search(distinct, before=everyone, **options)
    return merge([hits, Hits(copies, originals[copies], np.ones(len(copies), np.float32))], len(queries), None)


def _search(queries: Loaded, corpus: Loaded, wanted: Wanted, max_hits: int | None, **rules: Any) -> Hits:
    if wanted.distinct:
        return _among_distinct(queries, corpus, wanted, max_hits)
    if corpus is queries and wanted.scope == "earlier":
        rules["before"] = np.arange(len(queries))
    elif corpus is queries and wanted.scope == "others":
        rules["skip"] = np.arange(len(queries))
        is_plain = wanted.recall == 1 and queries.keys is None and not queries.by_distance
        if is_plain and wanted.k and (max_hits is None or wanted.k * len(queries) <= max_hits):
            hits = best_among_others(queries.rows, wanted.k, wanted.threshold)
            if hits is not None:
                return hits
    return corpus.search(
        queries, k=wanted.k, threshold=wanted.threshold, recall=wanted.recall, max_hits=max_hits, **rules
    )


def search_blocks(
    left: VectorBlock,
    right: VectorBlock | None,
    wanted: Wanted,
    floors: Array | None = None,
    allowed: Array | None = None,
    max_hits: int | None = None,
) -> Part:
    """Do one task. With no `right`, the block is searched against itself."""
    queries = left.load()
    corpus = queries if right is None else right.load()
    try:
        hits = _search(queries, corpus, wanted, max_hits, floors=floors, allowed=allowed)
    except LimitError as error:
        raise TooManyHits(str(error)) from None
    return hits._asdict() | {"undefined": np.array([queries.rows.undefined, corpus.rows.undefined])}


def hits_in(part: Part) -> Hits:
    return Hits(part["query"], part["row"], part["score"])


@dataclass(eq=False)
class Best:
    """The hits so far of one block of queries, with the corpus table's own row numbers."""

    queries: int
    k: int | None
    count: int = 0
    _found: list[Hits] = field(default_factory=list)

    def add(self, hits: Hits, first_row: int) -> int:
        """Merge one corpus block's hits, and return how many more there now are."""
        before = self.count
        if len(hits.row):
            self._found.append(hits._replace(row=hits.row + first_row))
            self.count = before + len(hits.row) if self.k is None else len(self.hits().row)
        return self.count - before

    def hits(self) -> Hits:
        if len(self._found) > 1:
            self._found = [merge(self._found, self.queries, self.k)]
        return self._found[0] if self._found else Hits.empty()

    def cutoffs(self) -> Array:
        """Return the score that each query's next hit has to reach, which lets the screen prune from the start."""
        if self.k is None or not self._found:
            return np.full(self.queries, -np.inf, np.float32)
        return self.hits().kth_scores(self.queries, self.k)


def may_share_keys(left: Side, right: Side, left_number: int, right_number: int) -> bool:
    """Return False for two blocks whose `by` keys lie in separate ranges, as in files sorted or split by key."""
    if len(left.blocks) == 1 or len(right.blocks) == 1 or left.key_ranges is None or right.key_ranges is None:
        return True
    (low, high), (other_low, other_high) = left.key_ranges[left_number], right.key_ranges[right_number]
    return low is not None and other_low is not None and bool(low <= other_high and other_low <= high)


def _partners(left: Side, right: Side, number: int, scope: Scope) -> Sequence[int]:
    """Return the right blocks for one left block. Each block has some partner, so that each is checked and counted."""
    left_count, right_count = len(left.blocks), len(right.blocks)
    share = range(number * right_count // left_count, -(-(number + 1) * right_count // left_count))
    others = (other for other in range(number if scope == "earlier" else right_count) if other not in share)
    return [*share, *(other for other in others if may_share_keys(left, right, number, other))]


def matches(
    job: Job, left: Side, right: Side, wanted: Wanted, limit: PairLimit | None = None, stage: str | None = "search"
) -> Iterator[tuple[VectorBlock, Hits]]:
    """Yield each left block in order with its hits: queries counted from the block's start, rows from the table's.

    `stage` names the tasks' parts; with None they are not kept.
    """
    if left.width is None or right.width is None:
        for side in (left, right):
            side.undefined.update({b.start: b.load().rows.undefined for b in side.blocks if side.width})
        yield from ((block, Hits.empty()) for block in left.blocks)
        return
    limit = limit or PairLimit(None)

    def tasks() -> Iterator[tuple[tuple[VectorBlock, VectorBlock, Best, bool], Task]]:
        for number, block in enumerate(left.blocks):
            best, partners = Best(len(block), wanted.k), _partners(left, right, number, wanted.scope)
            for other in partners:
                corpus = None if wanted.scope != "any" and other == number else right.blocks[other]
                # Under k, new hits may only replace those that were counted already.
                max_hits = None if limit.left is None else limit.left + (0 if wanted.k is None else best.count)
                call = partial(search_blocks, block, corpus, wanted, best.cutoffs(), None, max_hits)
                yield (
                    (block, right.blocks[other], best, other == partners[-1]),
                    Task(stage and f"{stage}-{number}-{other}", call),
                )

    work = left.table.rows * right.table.rows / (2 if wanted.scope == "earlier" else 1)
    with job.progress("Searching", work) as advance:
        try:
            for (block, other, best, is_last), part in job.map(tasks()):
                left.undefined[block.start], right.undefined[other.start] = map(int, part["undefined"])
                limit.add(best.add(hits_in(part), other.start))
                advance(len(block) * len(other))
                if is_last:
                    yield block, best.hits()
        except TooManyHits:
            raise limit.error() from None
