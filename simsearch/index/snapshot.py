"""An index's state at one moment. A position numbers the rows of all its segments, removed ones included."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import OptionError, SchemaError
from simsearch.index.mapped import gather_rows
from simsearch.index.segment import Segment
from simsearch.kernels.jit import Array
from simsearch.search.driver import InMemory, ResultLimit, Wanted, search_all
from simsearch.search.hits import Hits
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.rows import Metric, Rows
from simsearch.search.run import check_options
from simsearch.search.schedule import Engine
from simsearch.tables.inputs import as_stored
from simsearch.vectors.arrow import bits

ROW_NUMBER = "__row_number__"  # the id column of an index that was given none


class Settings(NamedTuple):
    metric: Metric
    on: str | None
    recall: float  # the target
    sample: Rows | None  # queries to measure recall on


def _visible(table: pl.DataFrame) -> pl.DataFrame:
    """Return the columns that users know of."""
    return table.drop(ROW_NUMBER) if table.columns[0] == ROW_NUMBER else table


@dataclass(frozen=True, eq=False)
class Snapshot:
    settings: Settings
    segments: tuple[Segment, ...]  # at least one, oldest first
    removed: tuple[int, ...]  # how many rows of each segment
    next_row_number: int
    version: int = 0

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
        return _visible(self.segments[-1].table).schema

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *map(len, self.segments)])

    @cached_property
    def live(self) -> list[Array | None]:
        """Each segment's mask of rows that are not removed; None where all are there."""
        pairs = zip(self.segments, self.removed, strict=True)
        return [segment.is_live(self.version) if removed else None for segment, removed in pairs]

    @cached_property
    def live_positions(self) -> Array:
        return np.flatnonzero(np.concatenate([segment.is_live(self.version) for segment in self.segments]))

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
    def live_table(self) -> pl.DataFrame:
        return self.table[self.live_positions] if any(self.removed) else self.table

    @cached_property
    def _visible_live(self) -> pl.DataFrame:
        return _visible(self.live_table)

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
        name, dtype = next(iter(self.schema.items()))
        if not len(self):
            return np.full(len(ids), -1)
        ids = as_stored(ids.alias("id" if name == ROW_NUMBER else name), dtype).alias("id")
        hashes, positions = ids.hash().to_numpy(), np.full(len(ids), -1)
        for segment, start in zip(self.segments, self.starts, strict=False):
            places, rows = segment.find(ids, hashes)
            live = segment.is_live(self.version, rows)
            positions[places[live]] = rows[live] + start
        return positions

    def passing(self, where: pl.Expr | None) -> Array | None:
        """Return which positions pass a filter. It sees the whole table, so it may aggregate; null does not pass."""
        if where is None:
            return None
        if not isinstance(where, pl.Expr):
            raise OptionError(f"where must be a Polars expression; found {where!r}")
        result = self.select(where)
        if result.dtypes not in ([pl.Boolean()], [pl.Null()]) or len(result) not in (1, len(self)):
            raise SchemaError(f"where should give one Boolean per row; found {len(result):,} rows of {result.dtypes}")
        flags = result.to_series()
        if flags.has_nulls() or flags.dtype == pl.Null:
            flags = flags.cast(pl.Boolean).fill_null(False)
        passes = bits(flags.to_arrow(), 1) if len(flags) else np.empty(0, bool)  # several times faster than to_numpy
        if len(passes) == self.starts[-1]:
            return passes
        allowed = np.zeros(self.starts[-1], bool)
        allowed[self.live_positions] = passes
        return allowed

    def select(self, expressions: Any, positions: pl.Series | None = None) -> pl.DataFrame:
        """Run a user's expressions over the live rows, or else gather just the columns they need at `positions`."""
        try:
            if positions is None:
                return self._visible_live.select(expressions)
            gathered = _visible(self.table).lazy().select(pl.all().gather(positions))
            return gathered.select(expressions).collect(engine="in-memory")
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
            own = {"live": live, "allowed": None if allowed is None else allowed[start:stop], **options}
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
        max_hits: int | None = None,
        engine: Engine = "auto",
        exact: bool = False,
    ) -> Hits:
        """Search every segment. `allowed`, `skip` and the hits' rows are by position."""
        check_options(k, threshold, queries.metric, engine)
        parts = self.parts(() if keys is None else keys.columns, allowed, engine=engine, exact=exact)
        return search_all(
            KeyedRows(queries, keys), parts, Wanted(k, threshold, skip=skip), ResultLimit(max_hits, "max_hits")
        )
