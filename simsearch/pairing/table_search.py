"""One table searched with the rows of another: which blocks meet, and running the driver's steps as a job's tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import polars as pl

from simsearch.jobs.job import Job, Task
from simsearch.jobs.parts import Part
from simsearch.kernels.jit import Array
from simsearch.pairing.sides import LastLoaded, Side, VectorBlock
from simsearch.search.comparison import FIRST, Comparison
from simsearch.search.driver import (
    InMemory,
    Plan,
    ResultLimit,
    Scope,
    Searchable,
    Step,
    Wanted,
    row_count,
    search_parts,
)
from simsearch.search.hits import Hits
from simsearch.search.repeated_search import best_surviving
from simsearch.search.rows import report_undefined

Matches = Iterator[tuple[VectorBlock, Hits]]  # each block of queries in order; queries count from the block's start


def _as_part(step: Step) -> Part:
    queries, corpus = step.queries.load(), step.corpus.load()
    undefined = np.array([queries.rows.undefined, corpus.rows.undefined])
    return step.search(corpus, queries)._asdict() | {"undefined": undefined}


def _key_ranges(side: Side, blocks: Sequence[VectorBlock]) -> list[tuple[Any, Any]] | None:
    """Return the least and greatest first key of each block, if keys can be compared and there are blocks to skip."""
    if not side.keys or len(blocks) == 1:
        return None
    if not ((dtype := side.table.schema[side.keys[0]]).is_integer() or dtype in (pl.String, pl.Date)):
        return None
    columns = (block.block.read(side.keys[:1]).to_series() for block in blocks)
    return [(column.min(), column.max()) for column in columns]


class TableSearch:
    """`operand` is the queries' place in the measure. If `queries is corpus`, one table is searched against itself.

    `name` tells this search's finished tasks from those of the job's other searches.
    """

    def __init__(
        self,
        job: Job,
        comparison: Comparison,
        queries: Side,
        corpus: Side,
        *,
        operand: int = FIRST,
        hits_per_row: int = 1,
        least_blocks: int = 1,
        name: str = "search",
    ) -> None:
        self.job, self.comparison, self.queries, self.corpus = job, comparison, queries, corpus
        self.operand, self.name, self._least_blocks = operand, name, least_blocks
        job.depends_on(least_blocks)  # tasks are numbered by block, and the corpus is only cut later
        self.blocks = queries.blocks(job, comparison, operand, min(hits_per_row, corpus.table.rows), least_blocks)
        self.undefined: dict[object, int] = {}  # for each block that has been searched

    @cached_property
    def corpus_blocks(self) -> list[VectorBlock]:
        if self.corpus is not self.queries:
            return self.corpus.blocks(self.job, self.comparison, 1 - self.operand, 1, self._least_blocks)
        reading, last_loaded = self.corpus.reading(self.comparison, 1 - self.operand), LastLoaded()
        return [replace(block, reading=reading, last_loaded=last_loaded) for block in self.blocks]

    @cached_property
    def _segments(self) -> Sequence[Searchable] | None:
        """An index's own segments, if its stored vectors are what the measure needs."""
        index, comparison = self.corpus.index, self.comparison
        if index is None or self.corpus is self.queries or comparison.transform(1 - self.operand) is not None:
            return None
        if comparison.metric not in ("dot", index.metric):
            return None
        # An index's recall was measured for its own metric alone.
        is_own = comparison.metric == index.metric and comparison.transform(self.operand) is None
        return index.segments(self.corpus.keys, exact=not is_own)

    @property
    def parts(self) -> Sequence[Searchable]:
        """The whole corpus."""
        return self._segments or self.corpus_blocks

    @cached_property
    def _ranges(self) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]] | None:
        ours = _key_ranges(self.queries, self.blocks) if len(self.corpus_blocks) > 1 else None
        theirs = ours if ours is None or self.corpus is self.queries else _key_ranges(self.corpus, self.corpus_blocks)
        return None if ours is None or theirs is None else (ours, theirs)

    def _may_share_keys(self, number: int, other: int) -> bool:
        """Return False for two blocks whose `by` keys lie in separate ranges, as in files sorted or split by key."""
        if self._ranges is None:
            return True
        (low, high), (other_low, other_high) = self._ranges[0][number], self._ranges[1][other]
        return low is not None and other_low is not None and bool(low <= other_high and other_low <= high)

    def partners(self, number: int, scope: Scope = "any") -> list[Searchable]:
        """Return the corpus parts that one block of queries meets. Within one table, its own block comes first."""
        if self._segments is not None:
            return list(self._segments)
        ours, theirs = len(self.blocks), self.corpus_blocks
        # Each block of queries gets a share of the corpus whatever the keys, so that every block is read, checked and
        # counted at least once.
        share = range(number * len(theirs) // ours, -(-(number + 1) * len(theirs) // ours))
        in_scope = {"earlier": range(number), "later": range(number, len(theirs))}.get(scope, range(len(theirs)))
        others = [theirs[other] for other in in_scope if other not in share and self._may_share_keys(number, other)]
        if self.corpus is self.queries and self.comparison.symmetric:
            return [self.blocks[number], *others]
        return [*(theirs[other] for other in share), *others]

    def run(
        self,
        plan: Plan,
        wanted: Wanted,
        limit: ResultLimit,
        stage: str | None = None,
        advance: Callable[[float], object] = float,
    ) -> Iterator[tuple[Searchable, Hits]]:
        """Run a plan as tasks of the job. `stage` names them; with None they are not kept for resuming."""
        here = self.queries.index is not None or self.corpus.index is not None  # an index is searched where it lives

        def as_tasks(steps: Iterator[tuple[Any, Step]]) -> Iterator[tuple[Any, Hits]]:
            tasks = (
                ((tag, step), Task(stage and f"{self.name}-{stage}-{number}", partial(_as_part, step)))
                for number, (tag, step) in enumerate(steps)
            )
            for (tag, step), part in self.job.map(tasks, here=here):
                for side, count in zip((step.queries, step.corpus), part["undefined"], strict=True):
                    if isinstance(side, VectorBlock):
                        self.undefined[side.block] = int(count)
                advance(row_count(step.queries) * row_count(step.corpus))
                yield tag, Hits(part["query"], part["row"], part["score"])

        return search_parts(plan, wanted, limit, as_tasks)

    def matches(self, wanted: Wanted, limit: ResultLimit) -> Matches:
        """Yield every block of queries with its hits, whose scores are closeness."""
        plan = ((block, self.partners(number, wanted.scope)) for number, block in enumerate(self.blocks))
        work = self.queries.table.rows * self.corpus.table.rows / (2 if wanted.scope in ("earlier", "later") else 1)
        with self.job.progress("Searching", work) as advance:
            yield from cast(Matches, self.run(plan, wanted, limit, "blocks", advance))

    def surviving_matches(self, wanted: Wanted, survivors: Callable[[Hits], Array], spare: int) -> Matches:
        """Like `matches`, for the best `wanted.k` hits that keep a rule which the search does not know.

        `survivors` takes hits with the tables' own row numbers, and says which keep it. The search first asks for
        `spare` more hits, and goes deeper for the queries that fall short.
        """
        assert wanted.k is not None
        first_depth = wanted.k + spare
        for number, (block, first) in enumerate(self.matches(wanted._replace(k=first_depth), ResultLimit(None))):

            def search(chosen: Array, depth: int, number: int = number, first: Hits = first) -> Hits:
                if depth == first_depth:
                    return first.take(slice(*np.searchsorted(first.query, [chosen[0], chosen[-1] + 1])))
                return self.search_again(number, chosen, wanted._replace(k=depth))

            def surviving(hits: Hits, start: int = block.start) -> Hits:
                return hits.take(survivors(hits._replace(query=hits.query + start)))

            yield block, best_surviving(search, surviving, np.arange(len(block)), k=wanted.k, first_depth=first_depth)

    def search_again(self, number: int, chosen: Array, wanted: Wanted) -> Hits:
        """Search with some rows of one block of queries."""
        block = self.blocks[number]
        plan = [(InMemory(block.load().take(chosen), chosen + block.start), self.partners(number))]
        ((_part, hits),) = self.run(plan, wanted, ResultLimit(None))
        return hits._replace(query=chosen[hits.query])

    def report_undefined(self) -> None:
        """Say how many rows of each table could match nothing. An index said so when it was built."""
        for side in dict.fromkeys([self.queries, self.corpus]):
            if side.index is None:
                blocks = self.blocks if side is self.queries else self.corpus_blocks
                report_undefined(side.type.name, sum(self.undefined.get(block.block, 0) for block in blocks))
