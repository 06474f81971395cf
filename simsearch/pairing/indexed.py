"""An `Index` as the right side of a join, or as the history of a dedupe. It is searched where it lives."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import LimitError, OptionError, SchemaError, require_columns
from simsearch.index.files import is_saved
from simsearch.index.index import Index
from simsearch.index.snapshot import ROW_NUMBER, Snapshot
from simsearch.jobs.job import Job
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.learned import Projection
from simsearch.measures.plain import Cosine
from simsearch.pairing.layout import ROW
from simsearch.pairing.limit import PairLimit
from simsearch.pairing.matching import Wanted, matches
from simsearch.pairing.sides import Side, VectorBlock, check_keys, check_sides, open_side, read_ids
from simsearch.search.hits import Hits
from simsearch.search.rows import squared_lengths
from simsearch.tables.blocks import Columns, FrameTable, column_list, with_gaps
from simsearch.tables.inputs import frame_of
from simsearch.tables.keys import common_type

_LENGTH_TOLERANCE = 0.01  # unit vectors that were rounded to 16 bits are within this


def load_if_index(data: Any) -> Any:
    return Index.load(data, mmap=True) if isinstance(data, str | os.PathLike) and is_saved(data) else data


def index_columns(snapshot: Snapshot) -> FrameTable:
    """Return the kept columns at each position; the row numbers if there is nothing else."""
    table = snapshot.table
    if ROW_NUMBER in table.columns:
        table = table.drop(ROW_NUMBER) if table.width > 1 else table.rename({ROW_NUMBER: ROW})
    return FrameTable(table)


def require_lengths(index: Index, measure: Measure, side: Side) -> None:
    """Refuse a measure that needs the lengths which a cosine index dropped, unless `side` shows them to be 1."""
    is_linear = isinstance(measure, Projection) and (measure.bias is None or not measure.bias.any())
    if index.metric != "cosine" or is_linear or isinstance(measure, Cosine):
        return
    as_given = replace(side.reading, metric="dot", projection=None)
    for block in side.blocks:
        matrix = block.block.apply(as_given.columns, as_given.load).rows.matrix
        lengths = np.sqrt(squared_lengths(matrix))
        if (abs(lengths[lengths > 0] - 1) > _LENGTH_TOLERANCE).any():
            raise OptionError(
                f"{type(measure).__name__} depends on the vectors' lengths, which a cosine index does not keep, and "
                f"those of {side.name}column {side.on!r} are not 1; use a table, or an index built with metric='dot'"
            )


def index_frame(index: Index, where: pl.Expr | None) -> tuple[pl.DataFrame, str]:
    """Return the rows that pass as an ordinary table, and the name of its vectors."""
    snapshot = index.snapshot
    vectors = Index(snapshot).to_frame()[:, -1]
    frame = index_columns(snapshot).frame[snapshot.live_positions].hstack([vectors])
    allowed = snapshot.passing(where)
    return frame if allowed is None else frame.filter(allowed[snapshot.live_positions]), vectors.name


def index_matches(
    job: Job, left: Side, snapshot: Snapshot, wanted: Wanted, limit: PairLimit, allowed: Array | None, keys: list[str]
) -> Iterator[tuple[VectorBlock, Hits]]:
    """Like `matches`. The hits' rows are positions in the index."""
    require_columns(keys, snapshot.kept_schema)
    if len(set(keys)) < len(keys):
        raise OptionError(f"by should name each column of the index once; found {keys}")
    check_keys(left, "the index's ", keys, snapshot.schema)
    if left.width and snapshot.width and left.width != snapshot.width:
        raise SchemaError(f"{left.name}column {left.on!r} has width {left.width}, but the index {snapshot.width}")

    with job.progress("Searching", left.table.rows) as advance:
        for block in left.blocks:
            hits, queries = Hits.empty(), block.load()
            left.undefined[block.start] = queries.rows.undefined
            named = None if queries.keys is None else frame_of(map(pl.Series.alias, queries.keys, keys))
            options: dict[str, Any] = {"k": wanted.k, "threshold": wanted.threshold, "max_hits": limit.left}
            try:
                if left.width:
                    hits = snapshot.search(queries.rows, allowed=allowed, keys=named, **options)
            except LimitError:
                raise limit.error() from None
            limit.add(len(hits.row))
            advance(len(block))
            yield block, hits


class History(NamedTuple):
    """Each row's best match in an index: null and -inf where it has none."""

    ids: pl.Series
    scores: Array


def history_matches(
    job: Job, side: Side, id: str | None, index: object, by: Columns, threshold: float
) -> tuple[pl.Series, History]:
    """Return the batch's ids, in a type that also holds the index's, and its matches among the index's other rows."""
    if not isinstance(index, Index):
        raise OptionError(f"against should be an Index, or the path of a saved one; found {index!r:.80}")
    if index.id is None:
        raise OptionError("against needs an index built with id=, to tell its rows from those of the batch")
    if index.metric != "cosine":
        raise OptionError(f"against needs an index whose metric is the cosine; found {index.metric!r}")
    keys = list(side.reading.keys) if by is None else column_list("against_by", by)
    if len(keys) != len(side.reading.keys):
        raise OptionError(f"by and against_by need as many columns; found {list(side.reading.keys)} and {keys}")

    snapshot, ids = index.snapshot, read_ids(side.table, id or index.id)
    assert ids is not None
    dtype = common_type(f"column {ids.name!r}", ids.dtype, f"the index's column {index.id!r}", snapshot.ids.dtype)
    own = snapshot.positions_of(ids)
    allowed = np.ones(len(snapshot.ids), bool)
    allowed[own[own >= 0]] = False

    wanted, old_ids = Wanted(1, threshold), snapshot.ids
    if side.reading.projection is None:
        found = index_matches(job, side, snapshot, wanted, PairLimit(None), None if allowed.all() else allowed, keys)
    else:
        require_lengths(index, side.reading.projection, side)
        frame, on = index_frame(Index(snapshot), None)
        frame = frame.filter(allowed[snapshot.live_positions])
        corpus = open_side(job, frame, on, measure=side.reading.projection, by=keys, name="index", whole=True)
        check_sides(side, corpus)
        found, old_ids = matches(job, side, corpus, wanted, stage=None), frame[index.id]

    rows, scores = np.full(len(ids), -1), np.full(len(ids), -np.inf, np.float32)
    for block, hits in found:
        rows[hits.query + block.start], scores[hits.query + block.start] = hits.row, hits.score
    return ids.cast(dtype), History(old_ids.gather(with_gaps(rows, rows < 0)).cast(dtype), scores)
