"""A search under `recall < 1`: both tables are spilled by cell, and rows are compared only within a cell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from simsearch.tables import store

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
            if cuts[number] < cuts[number + 1]:
                held.append(hits.take(slice(cuts[number], cuts[number + 1])))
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


class _Bucket(NamedTuple):
    rows: Sequence[Searchable]  # of the corpus
    residents: Sequence[Searchable]  # the queries whose own cell is here
    visitors: Sequence[Searchable]


class Partition:
    """The two tables of a search, arranged by cell. They are spilled unless the corpus is a single block."""

    def __init__(self, search: TableSearch, cells: Cells, sizes: Array) -> None:
        self._search, job = search, search.job
        self._folder = None
        if len(search.corpus_blocks) > 1:
            self._folder = f"{job.parts_folder if job.durable else job.folder}/{search.name}-cells"
        self._buckets = self._in_place(cells) if self._folder is None else self._spilled(cells, sizes)
        for blocks in (search.blocks, search.corpus_blocks):
            blocks[0].last_loaded.entry = None

    def _in_place(self, cells: Cells) -> list[_Bucket]:
        def in_cells(blocks: list[VectorBlock], visiting: bool) -> list[Searchable]:
            reading, last_loaded = replace(blocks[0].reading, cells=partial(cells.of, visiting=visiting)), LastLoaded()
            return [replace(block, reading=reading, last_loaded=last_loaded) for block in blocks]

        search, queries = self._search, in_cells(self._search.blocks, True)
        rows = queries if search.queries is search.corpus else in_cells(search.corpus_blocks, False)
        return [_Bucket(rows, queries, [])]

    def _spilled(self, cells: Cells, sizes: Array) -> list[_Bucket]:
        search, most_rows = self._search, max(map(len, self._search.corpus_blocks))
        buckets = buckets_of_cells(cells.centroids, sizes, max(1, int(most_rows * _PLANNED_SHARE)))

        def spill(blocks: list[VectorBlock], name: str, visiting: bool) -> SpilledTable:
            table = SpilledTable(search.comparison.arranger(1 - search.operand), max(map(len, blocks)))
            paths = {block: f"{self._folder}/{name}-{block.start}" for block in blocks}

            def task(block: VectorBlock) -> tuple[VectorBlock, Task]:
                call = partial(spill_block, block, cells, buckets, visiting, paths[block])
                return block, Task(f"{search.name}-cells/{name}-{block.start}", call)

            with search.job.progress("Partitioning", len(blocks)) as advance:
                for block, part in search.job.map(map(task, blocks)):
                    table.add(block, paths[block], part)
                    search.undefined[block.block] = int(part["undefined"])
                    advance(1)
            return table

        queries = spill(search.blocks, "queries", True)
        corpus = queries if search.queries is search.corpus else spill(search.corpus_blocks, "corpus", False)
        of_corpus, of_queries, found = LastLoaded(), LastLoaded(), []
        for bucket in range(buckets.max() + 1):
            rows = corpus.parts(bucket, HOME, of_corpus)
            residents = rows if corpus is queries and len(rows) == 1 else queries.parts(bucket, HOME, of_queries)
            found.append(_Bucket(rows, residents, queries.parts(bucket, VISITING, of_queries)))
        return found

    def close(self) -> None:
        """Free the memory and the disk for the result."""
        self._buckets = []
        if self._folder is not None:
            store.remove_folder(self._folder)

    def _plan(self, wanted: Wanted, own_part_only: bool) -> Iterator[tuple[Searchable, list[Searchable]]]:
        """Under k, every query searches its own bucket first, so that its floor is high when it visits the others."""
        floors, allowed = wanted.per_query.get("floors"), wanted.per_row.get("allowed")
        for roles in [[HOME], [VISITING]] if wanted.k else [[HOME, VISITING]]:
            for rows, *queries in self._buckets:
                rows = [part for part in rows if allowed is None or allowed[part.numbers].any()]
                if own_part_only:
                    yield from ((part, [part]) for part in rows)
                elif rows:
                    parts = (part for role in roles for part in queries[role])
                    yield from (
                        (part, rows) for part in parts if floors is None or (floors[part.numbers] < np.inf).any()
                    )

    def hits(self, wanted: Wanted, limit: ResultLimit, stage: str, *, own_part_only: bool = False) -> Iterator[Hits]:
        """Yield hits bucket by bucket, with the tables' own row numbers. A query may have some in each."""
        search, floors = self._search, None
        if wanted.k is not None:
            floors = np.array(wanted.per_query.get("floors", np.full(search.queries.table.rows, -np.inf, np.float32)))
            wanted = wanted._replace(per_query={**wanted.per_query, "floors": floors})
        plan = list(self._plan(wanted, own_part_only))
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
        searched = wanted._replace(scope="others") if both_ways else wanted
        chosen = CellChooser(self, searched, self._recall, both_ways=both_ways).choose()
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
        partition.close()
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
