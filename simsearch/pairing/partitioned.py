"""A search under `recall < 1`: both tables are spilled by cell, and rows are compared only within a cell."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from simsearch.errors import LimitError, StorageError
from simsearch.jobs.job import Job, Task
from simsearch.jobs.parts import load_part, save_part
from simsearch.kernels.jit import Array
from simsearch.pairing.buckets import HOME, VISITING, SpilledTable, buckets_of_cells, spill_block
from simsearch.pairing.cells import CellChooser, Cells
from simsearch.pairing.sides import LastLoaded, Side, VectorBlock
from simsearch.pairing.table_search import Matches, TableSearch
from simsearch.search.comparison import Comparison
from simsearch.search.driver import ResultLimit, Searchable, Wanted, row_count, row_numbers
from simsearch.search.hits import Hits, best, concatenate

_LEAST_TASKS = 16  # on an executor, so that a small job still uses every worker
_PLANNED_SHARE = 0.85  # of a part's rows, since the cells' sizes are only estimates
_HELD_SHARE = 4  # of the memory budget, for hits on their way back into the order of the queries


class _HitsByBlock:
    """Puts hits that arrive bucket by bucket back with their blocks, through the job's folder if they are many."""

    def __init__(self, job: Job, blocks: list[VectorBlock], name: str) -> None:
        self._job, self._name, self._starts = job, name, [block.start for block in blocks]
        self._held: list[list[Hits]] = [[] for _block in blocks]
        self._held_bytes = self._rounds_written = 0

    def _path(self, number: int, round: int) -> str:
        return f"{self._job.folder}/hits/{self._name}-{number}-{round}.npz"

    def add(self, hits: Hits) -> None:
        if (np.diff(hits.query) < 0).any():
            hits = hits.take(np.argsort(hits.query))
        cuts = [*np.searchsorted(hits.query, self._starts), len(hits.query)]
        for number, held in enumerate(self._held):
            held += [hits.take(slice(cuts[number], cuts[number + 1]))] if cuts[number] < cuts[number + 1] else []
        self._held_bytes += sum(column.nbytes for column in hits)
        if self._held_bytes > self._job.memory // _HELD_SHARE:
            for number, held in enumerate(self._held):
                save_part(self._path(number, self._rounds_written), concatenate(held)._asdict())
                held.clear()
            self._held_bytes, self._rounds_written = 0, self._rounds_written + 1

    def pop(self, number: int) -> Hits:
        """Return one block's hits, unsorted, with the queries counted from its start."""
        found, self._held[number] = self._held[number], []
        for round in range(self._rounds_written):
            if (part := load_part(self._path(number, round))) is None:
                raise StorageError(f"{self._path(number, round)} is damaged; run the job again")
            found.append(Hits(**part))
        hits = concatenate(found)
        return hits._replace(query=hits.query - self._starts[number])


class Partition:
    """The two tables of a search, spilled by cell."""

    def __init__(self, search: TableSearch, cells: Cells, sizes: Array) -> None:
        self._search, self._is_self = search, search.queries is search.corpus
        most_rows = max(map(len, search.corpus_blocks))
        buckets = buckets_of_cells(cells.centroids, sizes, max(1, int(most_rows * _PLANNED_SHARE)))
        self._bucket_count = int(buckets.max()) + 1
        self._queries = self._corpus = self._spilled(search.blocks, cells, buckets, "queries", visiting=True)
        if not self._is_self:
            self._corpus = self._spilled(search.corpus_blocks, cells, buckets, "corpus", visiting=False)

    def _spilled(
        self, blocks: list[VectorBlock], cells: Cells, buckets: Array, name: str, *, visiting: bool
    ) -> SpilledTable:
        search, job, name = self._search, self._search.job, f"{self._search.name}-{name}"
        folder = job.parts_folder if job.durable else job.folder
        table = SpilledTable(search.comparison.arranger(1 - search.operand), max(map(len, blocks)))
        paths = [f"{folder}/{name}-{number}" for number in range(len(blocks))]
        tasks = (
            ((block, path), Task(path.rpartition("/")[2], partial(spill_block, block, cells, buckets, visiting, path)))
            for block, path in zip(blocks, paths, strict=True)
        )
        with job.progress("Partitioning", len(blocks)) as advance:
            for (block, path), part in job.map(tasks):
                table.add(block, path, part)
                search.undefined[block] = int(part["undefined"])
                advance(1)
        blocks[0].last_loaded.entry = None
        return table

    def _plan(self, wanted: Wanted, *, own_part_only: bool = False) -> list[tuple[Searchable, list[Searchable]]]:
        """Under k, every query searches its own bucket first, so that its floor is high when it visits the others."""
        floors, allowed = wanted.per_query.get("floors"), wanted.per_row.get("allowed")
        of_corpus, of_queries = LastLoaded(), LastLoaded()
        plan: list[tuple[int, Searchable, list[Searchable]]] = []
        for bucket in range(self._bucket_count):
            homes = self._corpus.parts(bucket, HOME, of_corpus)
            corpus: list[Searchable] = [part for part in homes if allowed is None or allowed[part.numbers].any()]
            for role in (HOME,) if own_part_only else (HOME, VISITING):
                shares_rows = self._is_self and role == HOME and (own_part_only or len(homes) == 1)
                for part in homes if shares_rows else self._queries.parts(bucket, role, of_queries):
                    if corpus and (floors is None or (floors[part.numbers] < np.inf).any()):
                        plan.append((role if wanted.k else HOME, part, [part] if own_part_only else corpus))
        return [(part, corpus) for _wave, part, corpus in sorted(plan, key=lambda entry: entry[0])]

    def hits(self, wanted: Wanted, limit: ResultLimit, stage: str, *, own_part_only: bool = False) -> Iterator[Hits]:
        """Yield hits bucket by bucket, with the tables' own row numbers. A query may have some in each."""
        search, floors = self._search, None
        if wanted.k is not None:
            floors = np.array(wanted.per_query.get("floors", np.full(search.queries.table.rows, -np.inf, np.float32)))
            wanted = wanted._replace(per_query={**wanted.per_query, "floors": floors})
        plan = self._plan(wanted, own_part_only=own_part_only)
        work = sum(row_count(queries) * row_count(part) for queries, corpus in plan for part in corpus)
        with search.job.progress("Searching", work) as advance:
            for part, hits in search.run(plan, wanted, limit, stage, advance):
                if floors is not None:
                    floors[part.numbers] = np.maximum(floors[part.numbers], hits.kth_scores(row_count(part), wanted.k))
                yield Hits(row_numbers(part, hits.query), hits.row, hits.score)


def later_first(hits: Hits) -> Hits:
    return Hits(np.maximum(hits.query, hits.row), np.minimum(hits.query, hits.row), hits.score)


def each_pair_once(hits: Hits, query_count: int, k: int | None = None) -> Hits:
    """Sort hits, and keep one of a pair that both its rows found."""
    hits = best(hits, query_count, k)
    return hits.take((np.diff(hits.query, prepend=-1) != 0) | (np.diff(hits.row, prepend=-1) != 0))


class PartitionedSearch(TableSearch):
    """Finds the share `recall` of the matches. It is exact where that is 1, or where partitions would not pay."""

    def __init__(
        self, job: Job, comparison: Comparison, queries: Side, corpus: Side, recall: float, **options: Any
    ) -> None:
        # An index has a recall of its own, and only a symmetric measure lets a row be both operands at once.
        has_index = queries.index is not None or corpus.index is not None
        self._recall = 1.0 if has_index or (queries is corpus and not comparison.symmetric) else recall
        least_blocks = _LEAST_TASKS if self._recall < 1 and job.executor is not None else 1
        super().__init__(job, comparison, queries, corpus, least_blocks=least_blocks, **options)

    def partition(self, wanted: Wanted) -> Partition | None:
        """Spill the tables by cell, if that pays. For the scope "earlier", search with "others" and `later_first`."""
        if self._recall == 1 or None in (widths := (self.queries.type.width, self.corpus.type.width)):
            return None
        if self.comparison.form is None and widths[0] != widths[1]:
            return None
        both_ways = wanted.scope == "earlier"
        chosen = CellChooser(
            self, wanted._replace(scope="others") if both_ways else wanted, self._recall, both_ways=both_ways
        ).choose()
        return None if chosen is None else Partition(self, *chosen)

    def matches(self, wanted: Wanted, limit: ResultLimit) -> Matches:
        if (partition := self.partition(wanted)) is None:
            yield from super().matches(wanted, limit)
            return
        both_ways, found = wanted.scope == "earlier", _HitsByBlock(self.job, self.blocks, self.name)
        rough_limit = ResultLimit(limit.left if wanted.k is None else None, slack=2)
        try:
            for hits in partition.hits(wanted._replace(scope="others") if both_ways else wanted, rough_limit, "cells"):
                found.add(later_first(hits) if both_ways else hits)
        except LimitError:
            raise limit.error() from None
        for number, block in enumerate(self.blocks):
            hits = self._refilled(number, each_pair_once(found.pop(number), len(block), wanted.k), wanted)
            limit.add(len(hits.row))
            yield block, hits

    def _refilled(self, number: int, hits: Hits, wanted: Wanted) -> Hits:
        """Search exactly for the rows whose cells held fewer than the k matches that were asked for."""
        block = self.blocks[number]
        if wanted.k is None or wanted.threshold is not None:
            return hits
        is_short = np.bincount(hits.query, minlength=len(block)) < wanted.k
        if "floors" in wanted.per_query:
            is_short &= wanted.per_query["floors"][block.numbers] == -np.inf
        if not is_short.any() or not len(short := np.flatnonzero(is_short & block.load().rows.defined)):
            return hits
        found = [hits.take(~is_short[hits.query]), self.search_again(number, short, wanted)]
        return best(concatenate(found), len(block), wanted.k)
