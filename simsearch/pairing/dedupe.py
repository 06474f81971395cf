"""`dedupe`: mark the rows that repeat another."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import OptionError, require_columns, require_unused
from simsearch.index.index import Index
from simsearch.jobs.job import Job
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.jobs.sorting import sorted_frames
from simsearch.jobs.sources import spill
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.learned import Projection
from simsearch.measures.plain import Cosine
from simsearch.pairing.components import component_partners
from simsearch.pairing.greedy import Partners, greedy_partners
from simsearch.pairing.indexed import History, history_matches, load_if_index
from simsearch.pairing.limit import MAX_PAIRS, PairLimit
from simsearch.pairing.sides import Side, ids_at, open_side, read_ids
from simsearch.search.run import cosine_threshold
from simsearch.search.training import check_recall
from simsearch.tables.blocks import Columns, FrameTable, Table, column_list, with_gaps
from simsearch.tables.cells import as_sort_key
from simsearch.tables.keys import require_plain
from simsearch.tables.paths import PathLike


def _priority(table: Table, names: list[str], descending: bool | Sequence[bool]) -> Array:
    """Return the rows, those that should survive first. Nulls and NaN come last, and ties keep their order."""
    require_columns(names, table.schema)
    for name in names:
        require_plain(name, table.schema[name])
    if np.shape(descending) not in ((), (len(names),)):
        raise OptionError(f"descending should be one flag, or one for each column of order_by; found {descending!r}")
    frame = table.read(list(dict.fromkeys(names)))
    keys = pl.DataFrame({str(place): as_sort_key(frame[name]) for place, name in enumerate(names)})
    flags = np.full(len(names), descending, bool).tolist()
    order = pl.arg_sort_by(keys.columns, descending=flags, nulls_last=True, maintain_order=True)
    return keys.fill_nan(None).select(order).to_series().to_numpy().astype(np.int64)


def _reordered(job: Job, side: Side, order: Array, places: Array) -> Table:
    """Return the columns that the search needs, in `order`."""
    columns = side.reading.columns

    def checked(frame: pl.DataFrame, first_row: int) -> pl.DataFrame:
        if not isinstance(frame[side.on].dtype, pl.Array):
            side.reading.rows(frame[side.on], first_row)  # an error should name the row where the user has it
        return frame

    frames = (block.block.apply(columns, checked) for block in side.blocks)
    if side.table.in_memory:
        return FrameTable(pl.concat(frames)[order])
    place = "place" + "_" * max(map(len, columns))
    placed = (
        frame.hstack([pl.Series(place, places[block.start : block.stop])])
        for block, frame in zip(side.blocks, frames, strict=True)
    )
    return spill(job, (frame.drop(place) for frame in sorted_frames(job, placed, [place])), "ordered")


def _marked(
    side: Side, ids: pl.Series | None, partners: Partners, history: History | None, names: list[str]
) -> Iterator[pl.DataFrame]:
    for block in side.blocks:
        own = slice(block.start, block.stop)
        rows, scores = partners.row[own], partners.score[own]
        partner_ids = ids_at(ids, with_gaps(rows, rows < 0))
        if history is not None:  # its rows are the earlier ones, so they win ties
            old_ids = history.ids[own]
            partner_ids = pl.select(
                pl.when(pl.Series(scores > history.scores[own])).then(partner_ids).otherwise(old_ids)
            ).to_series()
            scores = np.maximum(scores, history.scores[own])
        marks = [partner_ids, with_gaps(scores, scores == -np.inf)]
        yield block.block.read(side.table.schema.names()).hstack(list(map(pl.Series.alias, marks, names)))


def dedupe(
    data: Any,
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
    max_pairs: int | None = MAX_PAIRS,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> Any:
    """Return every row, in order, with `duplicate_of` and `score`, which are null for a row that is kept.

    A row is a duplicate when its cosine with an earlier kept row reaches `threshold`, and it points to the best such
    row. Ids default to row numbers. With `out` the result is written there, and the number of rows is returned.

    order_by: rows that sort first survive, rather than those that come first.
    components: group all rows that a chain of matches connects, and keep the first of each group.
    against: an index of earlier rows, which count as kept, or its path. Its rows that have an id of this batch are
        ignored, so the answer stays the same once the batch has been added to it.
    against_by: the index's keys, if their names differ from `by`.
    measure: a `Projection` to apply first.

    >>> import simsearch as ss
    >>> docs = pl.DataFrame({"doc": ["x", "y", "z"], "emb": [[3.0, 4.0], [4.0, -3.0], [6.0, 8.0]]})
    >>> ss.dedupe(docs, on="emb", threshold=0.95, id="doc").drop("emb").rows()
    [('x', None, None), ('y', None, None), ('z', 'x', 1.0)]
    """
    threshold, recall, limit = cosine_threshold(threshold), check_recall(recall), PairLimit(max_pairs)
    if order_by is None and np.any(descending):
        raise OptionError("descending needs order_by")
    if not isinstance(measure, Cosine | Projection | None):
        raise OptionError(f"dedupe takes the cosine or a Projection; for {measure!r}, use pairs")
    if against is not None and components:
        raise OptionError("components cannot be combined with against: an index does not record its rows' groups")
    if against is None and against_by is not None:
        raise OptionError("against_by needs against")

    with Job("dedupe", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        reading: dict[str, Any] = {"measure": measure, "by": by, "whole": recall < 1}
        side = searched = open_side(job, data, on, **reading)
        require_unused([score], side.table.schema, "choose another with score=")
        require_unused([duplicate_of], [*side.table.schema, score], "choose another with duplicate_of=")
        history, dropped = None, np.zeros(side.table.rows, bool)
        if against is None:
            ids = read_ids(side.table, id)
        else:
            ids, history = history_matches(job, side, id, load_if_index(against), against_by, threshold)
            dropped = history.scores > -np.inf

        order = None
        if names := column_list("order_by", order_by):
            order = _priority(side.table, names, descending)
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            searched, dropped = open_side(job, _reordered(job, side, order, places), side.on, **reading), dropped[order]
        job.depends_on(threshold, recall, bool(components), np.packbits(dropped).tobytes())
        if components:
            partners = component_partners(job, searched, threshold, recall, limit)
        else:
            partners = greedy_partners(job, searched, threshold, recall, dropped)
        if order is not None:
            partners = Partners(np.where(partners.row < 0, -1, order[partners.row])[places], partners.score[places])

        result = job.deliver(_marked(side, ids, partners, history, [duplicate_of, score]))
        searched.report_undefined()
        return result
