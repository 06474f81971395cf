"""An index's state at one moment. A position numbers the rows of all its segments, removed ones included."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import Option, OptionError, SchemaError
from simsearch.index.mapped import gather_rows
from simsearch.index.segment import Segment
from simsearch.kernels.jit import Array, frozen
from simsearch.search import run
from simsearch.search.driver import DEFAULT_LIMIT, InMemory, ResultLimit, Wanted, search_all
from simsearch.search.hits import Hits, concatenate
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.repeated_search import MOST_HITS_AT_ONCE, best_surviving, in_pieces
from simsearch.search.rows import Metric, Rows
from simsearch.search.schedule import Engine
from simsearch.tables.blocks import UNNAMED
from simsearch.tables.keys import as_stored
from simsearch.vectors.arrow import bits

ROW_NUMBER = "__row_number__"  # the id column of an index that was given none
_REMEMBERED_FILTERS = 4  # each takes a byte a row
_FIRST_ROWS_PER_DOCUMENT = 8

Columns = str | pl.Expr | Sequence[str | pl.Expr]


class Settings(NamedTuple):
    metric: Metric
    on: str | None
    recall: float  # the target
    sample: Rows | None  # queries to measure recall on


def _best_of_each(documents: pl.DataFrame, hits: Hits) -> Hits:
    """Keep a query's first hit in each document. A row with a null is a document of its own."""
    keys = documents[pl.Series(hits.row.astype(np.uint32))]
    is_first = keys.hstack([pl.Series("query", hits.query)]).to_struct().is_first_distinct()
    for key in keys:
        if key.has_nulls():
            is_first |= key.is_null()
    return hits.take(is_first.to_numpy())


def _fingerprint(where: pl.Expr) -> bytes | None:
    """Return what is equal for equal filters; None if this one might give another answer next time."""
    try:
        serialised = where.meta.serialize()
    except pl.exceptions.ComputeError:  # it holds a function that cannot be pickled
        return None
    return None if b"AnonymousFunction" in serialised or b"Random" in serialised else serialised


@dataclass(frozen=True, eq=False)
class Snapshot:
    settings: Settings
    segments: tuple[Segment, ...]  # at least one, oldest first
    removed: tuple[int, ...]  # how many rows of each segment
    next_row_number: int
    version: int = 0
    _filters: dict[bytes, Array] = field(default_factory=dict)  # the latest masks, oldest first

    def __len__(self) -> int:
        return int(self.starts[-1]) - sum(self.removed)

    @cached_property
    def width(self) -> int:
        return max(segment.rows.width for segment in self.segments)

    @cached_property
    def schema(self) -> pl.Schema:
        return self.segments[-1].table.schema  # in older segments, a column may still be all nulls and untyped

    @cached_property
    def kept_schema(self) -> pl.Schema:
        return self.kept_columns.schema

    @cached_property
    def id_name(self) -> str | None:
        name = next(iter(self.schema))
        return None if name == ROW_NUMBER else name

    @property
    def vector_name(self) -> str:
        return UNNAMED if self.settings.on is None else self.settings.on

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *map(len, self.segments)])

    @cached_property
    def live(self) -> list[Array | None]:
        """Each segment's mask of rows that are not removed; None where all are there."""
        pairs = zip(self.segments, self.removed, strict=True)
        return [segment.is_live(self.version) if removed else None for segment, removed in pairs]

    def _is_live(self) -> Array:
        return np.concatenate([segment.is_live(self.version) for segment in self.segments])

    @property
    def live_positions(self) -> Array:
        return np.flatnonzero(self._is_live())

    @cached_property
    def table(self) -> pl.DataFrame:
        """The id and columns at each position."""
        return pl.concat([segment.table for segment in self.segments], how="vertical_relaxed", rechunk=False)

    @cached_property
    def ids(self) -> pl.Series:
        return self.table.to_series().alias("id")

    @cached_property
    def ids_are_positions(self) -> bool:
        return ROW_NUMBER in self.schema and self.next_row_number == self.starts[-1]

    @cached_property
    def kept_columns(self) -> pl.DataFrame:
        """The columns that users know of, at each position."""
        return self.table if self.id_name is not None else self.table.drop(ROW_NUMBER)

    def only_live(self, by_position: pl.DataFrame) -> pl.DataFrame:
        return by_position.filter(self._live_flags) if any(self.removed) else by_position

    def as_column(self, rows: Rows) -> pl.Series:
        """Return stored vectors as users see them."""
        if not rows.width:
            return pl.Series(self.vector_name, dtype=pl.List(pl.Float32)).clear(len(rows))
        vectors = pl.Series(self.vector_name, rows.matrix)
        return vectors.zip_with(pl.Series(rows.defined), vectors.clear(len(rows))) if rows.undefined else vectors

    @cached_property
    def _live_flags(self) -> pl.Series:
        return pl.Series(self._is_live())

    def rows_at(self, positions: Array) -> Rows:
        """Copy the vectors at these positions, which must be ascending."""
        pieces = np.split(positions, np.searchsorted(positions, self.starts[1:-1]))
        parts = zip(self.segments, pieces, self.starts, strict=False)
        return gather_rows([(segment.rows, piece - start) for segment, piece, start in parts], self.width)

    def live_rows(self) -> Rows:
        whole = len(self.segments) == 1 and not self.removed[0]
        return self.segments[0].rows if whole else self.rows_at(self.live_positions)

    def positions_of(self, ids: pl.Series) -> Array:
        """Return the position of each id; -1 if it is not in the index."""
        if not len(self):
            return np.full(len(ids), -1)
        ids = as_stored(ids.alias(self.id_name or "id"), self.ids.dtype).alias("id")
        hashes, positions = ids.hash().to_numpy(), np.full(len(ids), -1)
        for segment, start in zip(self.segments, self.starts, strict=False):
            places, rows = segment.find(ids, hashes)
            live = segment.is_live(self.version, rows)
            positions[places[live]] = rows[live] + start
        return positions

    def passing(self, where: pl.Expr | None) -> Array | None:
        """Return which positions pass a filter. A service asks the same one many times, so the latest are kept."""
        if where is None:
            return None
        if not isinstance(where, pl.Expr):
            raise OptionError(Option("where"), f" must be a Polars expression; found {where!r}")
        key = _fingerprint(where)
        if key is None:
            return self._evaluate(where)
        if (allowed := self._filters.get(key)) is None:
            allowed = self._filters[key] = frozen(self._evaluate(where))
            for oldest in list(self._filters)[:-_REMEMBERED_FILTERS]:
                self._filters.pop(oldest, None)
        return allowed

    def _evaluate(self, where: pl.Expr) -> Array:
        """A filter sees all the live rows and no others, so it may aggregate. Null does not pass."""
        result = self.select(where)
        if result.dtypes not in ([pl.Boolean()], [pl.Null()]) or len(result) not in (1, len(self)):
            raise SchemaError(
                Option("where"), f" should give one Boolean per row; found {len(result):,} rows of {result.dtypes}"
            )
        flags = result.to_series()
        if flags.has_nulls() or flags.dtype == pl.Null:
            flags = flags.cast(pl.Boolean).fill_null(False)
        passes = bits(flags.to_arrow(), 1) if len(flags) else np.empty(0, bool)  # several times faster than to_numpy
        if len(passes) == self.starts[-1]:
            return passes
        allowed = np.zeros(self.starts[-1], bool)
        allowed[self._is_live()] = passes
        return allowed

    def select(self, expressions: Columns, positions: pl.Series | None = None) -> pl.DataFrame:
        """Run a user's expressions over the live rows, or else gather just the columns they need at `positions`."""
        try:
            if positions is None and not any(self.removed):
                return self.kept_columns.select(expressions)
            table = self.kept_columns.lazy()
            rows = table.filter(self._live_flags) if positions is None else table.select(pl.all().gather(positions))
            return rows.select(expressions).collect(engine="in-memory")
        except pl.exceptions.ColumnNotFoundError as error:
            kept = ", ".join(map(repr, self.kept_schema)) or "none"
            raise SchemaError(f"{str(error).split(';')[0]}; the index's columns are {kept}") from None
        except (pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError, pl.exceptions.SchemaError) as error:
            raise SchemaError(
                f"the expression does not fit the index's columns: {str(error).splitlines()[0]}"
            ) from None

    def parts(self, keys: Sequence[str] = (), allowed: Array | None = None, **options: Any) -> list[InMemory]:
        """Return the segments as parts for the search driver. `allowed` and the parts' row numbers are by position."""
        parts = []
        for segment, live, (start, stop) in zip(self.segments, self.live, pairwise(self.starts.tolist()), strict=True):
            # No removed row passes a filter, so one mask is enough.
            own = {"live": live, **options} if allowed is None else {"allowed": allowed[start:stop], **options}
            parts.append(InMemory(segment.keyed_by(keys), slice(start, stop), own))
        return parts

    def search(
        self,
        queries: Rows,
        *,
        k: int | None,
        threshold: float | None = None,
        allowed: Array | None = None,
        keys: pl.DataFrame | None = None,
        skip: Array | None = None,
        documents: pl.DataFrame | None = None,
        max_hits: int | None = DEFAULT_LIMIT,
        engine: Engine = "auto",
        exact: bool = False,
    ) -> Hits:
        """Search every segment. `allowed`, `skip`, `documents` and the hits' rows are by position."""
        run.check_options(k, threshold, queries.metric, engine)
        k, limit = k and int(k), ResultLimit(max_hits, "max_hits")
        is_sure_of_k = threshold is None and keys is None and documents is None
        if k and limit.left is not None and len(queries) * k > limit.left and is_sure_of_k:
            found_by_each = min(k, self._defined_count(allowed) - (skip is not None))
            if (len(queries) - queries.undefined) * found_by_each > limit.left:
                raise limit.error()  # now, rather than after finding that many
        if len(self.segments) == 1 and keys is None and documents is None:
            # There is nothing to merge, and the driver would take half as long again as one query's search.
            corpus, live = self.segments[0].corpus, self.live[0] if allowed is None else None
            return run.search(
                corpus, queries, k=k, threshold=threshold, allowed=allowed, live=live, skip=skip,
                max_hits=limit.left, engine=engine, exact=exact,
            )  # fmt: skip
        parts = self.parts(() if keys is None else keys.columns, allowed, engine=engine, exact=exact)
        keyed, wanted = KeyedRows(queries, keys), Wanted(k, threshold, skip=skip)
        if documents is not None:
            return _search_documents(keyed, parts, wanted, limit, documents)
        return search_all(keyed, parts, wanted, limit)

    def _defined_count(self, allowed: Array | None) -> int:
        defined = np.concatenate([segment.rows.defined for segment in self.segments])
        return int(np.count_nonzero(defined & (self._is_live() if allowed is None else allowed)))

    @property
    def undefined(self) -> int:
        return len(self) - self._defined_count(None)


def _search_documents(
    queries: KeyedRows, parts: list[InMemory], wanted: Wanted, limit: ResultLimit, documents: pl.DataFrame
) -> Hits:
    """Return the best row of each of the best documents, searching deeper where the nearest rows hold too few."""

    def search(chosen: Array, depth: int | None, max_hits: int | None = None) -> Hits:
        own = wanted._replace(k=depth, skip=None if wanted.skip is None else wanted.skip[chosen])
        hits = search_all(queries.take(chosen), parts, own, ResultLimit(max_hits))
        return hits._replace(query=chosen[hits.query])

    k, best_of_each, found = wanted.k and min(wanted.k, max(1, len(documents))), partial(_best_of_each, documents), []
    if k is None:
        pieces = map(best_of_each, in_pieces(lambda chosen, most: search(chosen, None, most), np.arange(len(queries))))
    else:
        deepen = partial(best_surviving, search, best_of_each, k=k, first_depth=_FIRST_ROWS_PER_DOCUMENT * k)
        spans = parallel.spans(len(queries), max(1, MOST_HITS_AT_ONCE // k))
        pieces = map(deepen, (np.arange(*span) for span in spans))
    for hits in pieces:
        limit.add(len(hits.row))
        found.append(hits)
    return concatenate(found)
