"""From a user's search options to a snapshot's hits, and from hits to a frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch.errors import OptionError, SchemaError, require_columns, require_unused
from simsearch.index.snapshot import Snapshot
from simsearch.kernels.jit import Array
from simsearch.search.hits import Hits
from simsearch.search.rows import Rows, read_rows, report_undefined
from simsearch.tables.inputs import Input, read_input

DEFAULT_K = 10
MAX_HITS = 50_000_000
_HITS = pa.schema({"query": pa.int64(), "id": pa.int64(), "score": pa.float32(), "rank": pa.uint32()})
_NO_POSITIONS = pl.Series(dtype=pl.Int64)

Keys = str | Sequence[str] | Mapping[str, str]
Columns = str | pl.Expr | Sequence[str | pl.Expr]


def default_k(k: int | None, threshold: float | None) -> int | None:
    """A threshold alone has no cap, so that no match is dropped unasked."""
    return DEFAULT_K if k is None and threshold is None else k


def read_queries(snapshot: Snapshot, queries: Any, on: str | None) -> tuple[Input, Rows]:
    given = read_input(queries, on, name="the queries", preferred=snapshot.settings.on)
    rows = read_rows(given.vectors, snapshot.settings.metric, width=snapshot.width)
    report_undefined(f"{given.vectors.type.name} of the queries" if given.on else "the query set", rows.undefined)
    return given, rows


def as_ids(ids: Any) -> pl.Series:
    """Read one id, or a collection of them."""
    if isinstance(ids, pl.Series):
        return ids
    if isinstance(ids, str | bytes | dict) or not hasattr(ids, "__iter__"):
        ids = [ids]
    try:
        return pl.Series("id", list(ids) if isinstance(ids, set | frozenset) else ids)
    except (TypeError, OverflowError) as error:
        raise SchemaError(f"the ids should be of one type: {str(error).splitlines()[0]}") from None


def _table_of(given: Input, option: str, advice: str = "") -> pl.DataFrame:
    if given.others is None:
        raise OptionError(f"{option} names a column, but the queries came without a table{advice}")
    return given.others


def query_keys(snapshot: Snapshot, given: Input, by: Keys) -> pl.DataFrame:
    """Return the queries' key columns, under the index's names for them."""
    names = dict(by) if isinstance(by, Mapping) else {name: name for name in ([by] if isinstance(by, str) else by)}
    if not names:
        raise OptionError("by must name at least one column")
    table = _table_of(given, "by")
    require_columns(names, table.columns)
    require_columns(names.values(), snapshot.kept_schema)
    return pl.DataFrame({theirs: table[ours] for ours, theirs in names.items()})


def own_positions(snapshot: Snapshot, given: Input, exclude: Any) -> Array:
    if isinstance(exclude, str):
        table = _table_of(given, "exclude", f"; to leave out one id, pass [{exclude!r}]")
        require_columns([exclude], table.columns)
        exclude = table[exclude]
    ids = as_ids(exclude)
    if len(ids) != given.vectors.rows:
        raise OptionError(f"exclude must give one id per query; found {len(ids):,} for {given.vectors.rows:,}")
    return snapshot.positions_of(ids)


def _kept_columns(snapshot: Snapshot, columns: Columns, positions: pl.Series) -> list[pl.Series]:
    wanted = columns if isinstance(columns, list | tuple) else [columns]
    if all(isinstance(name, str) and name in snapshot.kept_schema for name in wanted):
        return [snapshot.table.get_column(str(name))[positions] for name in dict.fromkeys(wanted)]  # with no query
    return snapshot.select(columns, positions).get_columns()


def check_columns(snapshot: Snapshot, columns: Columns | None) -> None:
    if columns is not None:
        names = [column.name for column in _kept_columns(snapshot, columns, _NO_POSITIONS)]
        require_unused(_HITS.names, names, "ask for it as pl.col(name).alias(another_name)")


def hits_frame(snapshot: Snapshot, hits: Hits, columns: Columns | None) -> pl.DataFrame:
    frame = pl.DataFrame(pa.RecordBatch.from_arrays([*hits, hits.ranks()], schema=_HITS))
    if columns is not None:
        frame = frame.with_columns(_kept_columns(snapshot, columns, frame.to_series(1)))
    return frame if snapshot.ids_are_positions else frame.replace_column(1, snapshot.ids[frame.to_series(1)])


def mean_recall(found: Hits, true: Hits, query_count: int) -> float:
    """Return the mean share of true hits found, over the queries that have any. A tie with a true hit is as good."""
    least = np.full(query_count, np.inf, np.float32)
    np.minimum.at(least, true.query, true.score)
    right = np.bincount(found.query[found.score >= least[found.query]], minlength=query_count)
    wanted = np.bincount(true.query, minlength=query_count)
    return float((right[wanted > 0] / wanted[wanted > 0]).mean()) if len(true.row) else 1.0
