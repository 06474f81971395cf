"""`dedupe`: mark the rows that repeat another."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Required, Unpack, overload

import numpy as np
import polars as pl

from simsearch.errors import Option, OptionError, require_columns, require_unused
from simsearch.index.as_table import as_index
from simsearch.index.index import Index
from simsearch.jobs.job import Job, JobOptions
from simsearch.jobs.sorting import sorted_frames
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.options import DEFAULT_MEMORY
from simsearch.pairing.components import partners_by_component
from simsearch.pairing.duplicates import Partners, partners_in_order
from simsearch.pairing.history import search_history
from simsearch.pairing.partitioned import PartitionedSearch
from simsearch.pairing.sides import Data, compare, ids_at, open_side, source_of
from simsearch.pairing.table_search import TableSearch
from simsearch.search.comparison import SECOND, check_measure
from simsearch.search.driver import DEFAULT_LIMIT, ResultLimit
from simsearch.search.training import check_recall
from simsearch.tables.blocks import Block, Columns, FrameTable, Table, column_list, with_gaps
from simsearch.tables.cells import as_sort_key
from simsearch.tables.inputs import spill
from simsearch.tables.keys import require_plain
from simsearch.tables.store import PathLike


def _priority(table: Table, names: list[str], descending: bool | Sequence[bool]) -> Array:
    """Return the rows, those that should survive first. Nulls and NaN come last, and ties keep their order."""
    require_columns(names, table.schema)
    for name in names:
        require_plain(name, table.schema[name])
    if np.shape(descending) not in ((), (len(names),)):
        raise OptionError(
            Option("descending"),
            " should be one flag, or one for each column of ",
            Option("order_by"),
            f"; found {descending!r}",
        )
    frame = table.read(list(dict.fromkeys(names)))
    keys = pl.DataFrame({str(place): as_sort_key(frame[name]) for place, name in enumerate(names)})
    flags = np.full(len(names), descending, bool).tolist()
    order = pl.arg_sort_by(keys.columns, descending=flags, nulls_last=True, maintain_order=True)
    return keys.fill_nan(None).select(order).to_series().to_numpy().astype(np.int64)


def _reordered(search: TableSearch, order: Array, places: Array) -> Table:
    """Return the columns that the search needs, in `order`."""
    job, side, reading = search.job, search.queries, search.blocks[0].reading
    columns = reading.columns

    def checked(frame: pl.DataFrame, first_row: int) -> pl.DataFrame:
        if not isinstance(frame[side.on].dtype, pl.Array):
            reading.rows(frame[side.on], first_row)  # an error should name the row where the user has it
        return frame

    frames = (block.block.apply(columns, checked) for block in search.blocks)
    if side.table.in_memory:
        return FrameTable(pl.concat(frames)[order])
    place = "place" + "_" * max(map(len, columns))  # longer than any column's name
    placed = (
        frame.hstack([pl.Series(place, places[block.numbers])])
        for block, frame in zip(search.blocks, frames, strict=True)
    )
    ordered = (frame.drop(place) for frame in sorted_frames(job, placed, [place]))
    return spill(ordered, f"{job.folder}/ordered", job.memory, resumable=job.durable)


def _marks(
    search: TableSearch, ids: pl.Series | None, partners: Partners, names: list[str]
) -> Iterator[tuple[Block, list[pl.Series]]]:
    for block in search.blocks:
        rows, scores = partners.row[block.numbers], search.comparison.scores(partners.closeness[block.numbers])
        marks = [ids_at(ids, with_gaps(rows, rows < 0)), with_gaps(scores, (rows < 0) | np.isnan(scores))]
        yield block.block, list(map(pl.Series.alias, marks, names))


class DedupeOptions(JobOptions, total=False):
    threshold: Required[float]
    id: str | None
    by: Columns
    order_by: Columns
    descending: bool | Sequence[bool]
    components: bool
    against: Index | PathLike | None
    against_by: Columns
    measure: Measure | None
    recall: float
    duplicate_of: str
    score: str
    max_pairs: int | None


@overload
def dedupe(
    data: Data, on: str | None = None, *, out: None = None, **options: Unpack[DedupeOptions]
) -> pl.DataFrame: ...
@overload
def dedupe(data: Data, on: str | None = None, *, out: PathLike, **options: Unpack[DedupeOptions]) -> int: ...
def dedupe(
    data: Data,
    on: str | None = None,
    *,
    threshold: float,
    id: str | None = None,
    by: Columns = None,
    order_by: Columns = None,
    descending: bool | Sequence[bool] = False,
    components: bool = False,
    against: Index | PathLike | None = None,
    against_by: Columns = None,
    measure: Measure | None = None,
    recall: float = 1.0,
    duplicate_of: str = "duplicate_of",
    score: str = "score",
    max_pairs: int | None = DEFAULT_LIMIT,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> pl.DataFrame | int:
    """Mark the rows that repeat an earlier one.

    A row is a duplicate when it reaches `threshold` against an earlier row that was kept, and it points to the best
    such row. So no two kept rows match, and every duplicate has a kept match.

    Args:
        data: A frame, a lazy frame, Arrow data, a matrix, a path or an `Index`.
        on: The column of vectors. It can be left out where only one column holds vectors.
        threshold: The least score of a duplicate, inclusive. For a distance, the greatest.
        id: The column of unique ids that `duplicate_of` refers to. Row numbers by default.
        by: Key columns. Only rows with equal keys are compared, and a missing key equals nothing.
        order_by: Rows that sort first by these columns count as earlier, and so survive. Nulls and NaN come last, and
            text that holds numbers sorts as numbers.
        descending: Sort from the largest, as one flag or one for each column of `order_by`.
        components: Group all rows that a chain of matches connects, and keep the first of each group. A row's score
            is against that first row, so it may be under the threshold.
        against: An `Index` built with `id=`, or its path. Its rows count as earlier and kept. It is not changed, and
            running the same batch again after adding its rows to the index gives the same answer.
        against_by: The index's key columns, if their names differ from `by`.
        measure: Any measure with one score for two vectors; the cosine by default. The earlier row is its first
            operand.
        recall: Below 1, the share of the matching pairs to find. Large jobs then compare only nearby rows. A missed
            match keeps a row; no row is ever marked without a kept match.
        duplicate_of: The name of the column that holds the partner's id.
        score: The name of the score column.
        max_pairs: The most pairs to hold at once: one per duplicate with `components`, and a few per row with
            `recall`. None is no limit.
        out: A file or folder to write the result to.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks and spilled rows. By default beside `out`, or in the temporary folder.

    Returns:
        Every row and column in the input's order, plus `duplicate_of` and `score`, which are null for a row that is
        kept. With `out`, the number of rows written.

    Examples:
        >>> import simsearch as ss
        >>> docs = pl.DataFrame({"doc": ["x", "y", "z"], "emb": [[3.0, 4.0], [4.0, -3.0], [6.0, 8.0]]})
        >>> ss.dedupe(docs, on="emb", threshold=0.95, id="doc").drop("emb").rows()
        [('x', None, None), ('y', None, None), ('z', 'x', 1.0)]
    """
    measure, recall, limit = check_measure(measure), check_recall(recall), ResultLimit(max_pairs)
    if order_by is None and np.any(descending):
        raise OptionError(Option("descending"), " needs ", Option("order_by"))
    if against is not None and components:
        raise OptionError(
            Option("components"),
            " cannot be combined with ",
            Option("against"),
            ": an index does not record its rows' groups",
        )
    if against is None and against_by is not None:
        raise OptionError(Option("against_by"), " needs ", Option("against"))

    with Job("dedupe", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        source, index = source_of(data, on), as_index(against)
        if index is not None and index.id is not None:
            against, id = index, source.like(id or index.id, index.schema[index.id])
            keys = column_list("by", by)
            source.meet(keys, index.schema, column_list("against_by", against_by) or keys)
        id, side = source.ids(id), open_side(job, source, on, by)
        require_unused([score], side.table.schema, option="score")
        require_unused([duplicate_of], [*side.table.schema, score], option="duplicate_of")
        comparison = compare(job, measure, side, side)
        least = comparison.threshold(threshold)
        as_given = search = PartitionedSearch(job, comparison, side, side, recall, operand=SECOND)
        history = None if against is None else search_history(job, side, id, against, against_by, measure, least)
        ids = side.read_ids(id) if history is None else history.ids
        may_keep = np.ones(side.table.rows, bool) if history is None else ~history.has_partner

        order = None
        if names := column_list("order_by", order_by):
            order = _priority(side.table, names, descending)
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            ordered = open_side(job, _reordered(as_given, order, places), side.on, by)
            search = PartitionedSearch(job, comparison, ordered, ordered, recall, operand=SECOND)
            may_keep = may_keep[order]
        job.depends_on(least, recall, bool(components), np.packbits(may_keep).tobytes())
        if components:
            partners = partners_by_component(search, least)
            limit.add(int(np.count_nonzero(partners.row >= 0)))
        else:
            partners = partners_in_order(search, least, may_keep, limit)
        if order is not None:  # back to the input's order
            partners = Partners(np.where(partners.row < 0, -1, order[partners.row])[places], partners.closeness[places])
        if history is not None:
            partners = history.combined(partners)

        result = job.deliver_extended(side.table, _marks(as_given, ids, partners, [duplicate_of, score]))
        search.report_undefined()
        return result
