"""From a user's search options to a snapshot's hits, and from hits to a frame."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from polars._plr import PyDataFrame, PySeries

from simsearch.errors import Option, OptionError, SchemaError, require_columns, require_unused
from simsearch.index.snapshot import Columns, Snapshot
from simsearch.kernels.jit import Array
from simsearch.search.hits import Hits
from simsearch.search.rows import Rows, read_plain_vector, read_rows, report_undefined
from simsearch.tables.blocks import column_list
from simsearch.tables.inputs import TableLike, read_input
from simsearch.tables.keys import require_plain

DEFAULT_K = 10
_HIT_COLUMNS = ("query", "id", "score", "rank")
_NO_POSITIONS = pl.Series(dtype=pl.UInt32)

Keys = str | Sequence[str] | Mapping[str, str]
Ids = Hashable | Iterable[Any]  # one id, or a collection of them


def default_k(k: int | None, threshold: float | None) -> int | None:
    """A threshold alone has no cap, so that no match is dropped unasked."""
    return DEFAULT_K if k is None and threshold is None else k


def _key_names(by: Keys) -> dict[str, str]:
    return dict(by) if isinstance(by, Mapping) else {name: name for name in ([by] if isinstance(by, str) else by)}


def _met_types(snapshot: Snapshot, by: Keys | None, exclude: Ids | None) -> dict[str, pl.DataType]:
    """Return the index's types for the queries' key and id columns, which a CSV file's text is then read as."""
    types = {exclude: snapshot.ids.dtype} if isinstance(exclude, str) else {}
    if by is not None:
        require_columns(_key_names(by).values(), snapshot.kept_schema)
        types |= {ours: snapshot.kept_schema[theirs] for ours, theirs in _key_names(by).items()}
    return types


def read_queries(
    snapshot: Snapshot, queries: TableLike, on: str | None, by: Keys | None = None, exclude: Ids | None = None
) -> tuple[pl.DataFrame | None, Rows]:
    """Return the queries' other columns, if they are a table, and their vectors."""
    like = _met_types(snapshot, by, exclude)
    if on is None and (rows := read_plain_vector(queries, snapshot.settings.metric, snapshot.width)) is not None:
        return None, rows
    keys = [] if by is None else list(_key_names(by))
    given = read_input(queries, on, name="the queries", preferred=snapshot.settings.on, like=like, keys=keys)
    rows = read_rows(given.vectors, snapshot.settings.metric, width=snapshot.width)
    report_undefined(f"{given.vectors.type.name} of the queries" if given.on else "the query set", rows.undefined)
    return given.others, rows


def as_ids(ids: Ids) -> pl.Series:
    if isinstance(ids, pl.Series):
        return ids
    if isinstance(ids, pl.Expr):
        raise OptionError("expected ids; found an expression. Give a filter as ", Option("where="))
    many: Any = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes | dict) else [ids]
    try:
        return pl.Series("id", list(many) if isinstance(many, set | frozenset) else many)
    except (TypeError, OverflowError) as error:
        raise SchemaError(f"the ids should be of one type: {str(error).splitlines()[0]}") from None


def _table_of(others: pl.DataFrame | None, option: str, advice: str = "") -> pl.DataFrame:
    if others is None:
        raise OptionError(Option(option), f" names a column, but the queries came without a table{advice}")
    return others


def query_keys(others: pl.DataFrame | None, by: Keys) -> pl.DataFrame:
    """Return the queries' key columns, under the index's names for them."""
    names = _key_names(by)
    if not names:
        raise OptionError(Option("by"), " must name at least one column")
    table = _table_of(others, "by")
    require_columns(names, table.columns)
    return pl.DataFrame({theirs: table[ours] for ours, theirs in names.items()})


def own_positions(snapshot: Snapshot, others: pl.DataFrame | None, exclude: Ids, query_count: int) -> Array:
    if isinstance(exclude, str):
        table = _table_of(others, "exclude", f"; to leave out one id, pass [{exclude!r}]")
        require_columns([exclude], table.columns)
        exclude = table[exclude]
    ids = as_ids(exclude)
    if len(ids) != query_count:
        raise OptionError(Option("exclude"), f" must give one id per query; found {len(ids):,} for {query_count:,}")
    return snapshot.positions_of(ids)


def documents(snapshot: Snapshot, distinct: str | Sequence[str]) -> pl.DataFrame:
    """Return the columns that name the document at each position."""
    names = column_list("distinct", distinct)
    if not names:
        raise OptionError(Option("distinct"), " must name at least one column")
    require_columns(names, snapshot.kept_schema)
    for name in names:
        require_plain(name, snapshot.kept_schema[name])
    return pl.DataFrame([snapshot.table.get_column(name).alias(str(place)) for place, name in enumerate(names)])


def _kept_columns(snapshot: Snapshot, columns: Columns, positions: pl.Series) -> list[pl.Series]:
    wanted = columns if isinstance(columns, list | tuple) else [columns]
    if all(isinstance(name, str) and name in snapshot.kept_schema for name in wanted):  # even "*" is then a name
        return [snapshot.table.get_column(str(name))[positions] for name in dict.fromkeys(wanted)]
    return snapshot.select(columns, positions).get_columns()


def check_columns(snapshot: Snapshot, columns: Columns) -> None:
    names = [column.name for column in _kept_columns(snapshot, columns, _NO_POSITIONS)]
    require_unused(_HIT_COLUMNS, names, "ask for it as pl.col(name).alias(another_name)")


def hits_frame(snapshot: Snapshot, hits: Hits, columns: Columns | None) -> pl.DataFrame:
    """Polars' private constructors are used, since the public ones take as long as one query's whole search."""
    ids = PySeries.new_i64("id", hits.row, False) if snapshot.ids_are_positions else snapshot.ids[_positions(hits)]._s
    query, score = PySeries.new_i64("query", hits.query, False), PySeries.new_f32("score", hits.score, False)
    frame = pl.DataFrame._from_pydf(PyDataFrame([query, ids, score, PySeries.new_u32("rank", hits.ranks(), False)]))
    if columns is None:
        return frame
    kept = _kept_columns(snapshot, columns, _positions(hits))
    return frame.hstack([column.new_from_index(0, len(frame)) if len(column) == 1 else column for column in kept])


def _positions(hits: Hits) -> pl.Series:
    return pl.Series._from_pyseries(PySeries.new_u32("", hits.row.astype(np.uint32), False))


def mean_recall(found: Hits, true: Hits, query_count: int) -> float:
    """Return the mean share of true hits found, over the queries that have any. A tie with a true hit is as good."""
    least = np.full(query_count, np.inf, np.float32)
    np.minimum.at(least, true.query, true.score)
    right = np.bincount(found.query[found.score >= least[found.query]], minlength=query_count)
    wanted = np.bincount(true.query, minlength=query_count)
    return float((right[wanted > 0] / wanted[wanted > 0]).mean()) if len(true.row) else 1.0
