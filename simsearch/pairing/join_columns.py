"""The columns of a join's result."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl

from simsearch.errors import SchemaError, require_unused
from simsearch.index.as_table import ROW
from simsearch.kernels.jit import Array
from simsearch.pairing.sides import Side, VectorBlock
from simsearch.search.hits import Hits
from simsearch.tables.blocks import frame_of, with_gaps

How = Literal["inner", "left", "semi", "anti"]


@dataclass(frozen=True)
class Naming:
    """What the user asked for."""

    how: How
    vectors: bool
    suffix: str
    score: str
    rank: str | None


class JoinColumns:
    def __init__(self, naming: Naming, left: Side, right: Side) -> None:
        self._naming, self._right = naming, right.table
        keeps_vectors = naming.vectors or naming.how in ("semi", "anti")
        self._left = [name for name in left.table.schema if keeps_vectors or name != left.on]
        self._left_row = len(left.table.schema) == 1
        self._right_columns: list[str] = []
        self.pair_bytes = 0
        if naming.how in ("semi", "anti"):
            return

        shared = {key for key, other in zip(right.keys, left.keys, strict=True) if key == other}
        self._right_columns = [
            name for name in right.table.schema if (keeps_vectors or name != right.on) and name not in shared
        ]
        self._right_row = set(right.table.schema) <= {right.on, *shared}
        self.pair_bytes = left.gathered_bytes(self._left) + right.gathered_bytes(self._right_columns)
        self._written_bytes = left.table.row_bytes + right.table.row_bytes + 1
        left_names, right_names = [ROW] * self._left_row + self._left, [ROW] * self._right_row + self._right_columns
        renamed = [name + naming.suffix if name in left_names else name for name in right_names]
        names = left_names + renamed
        if clash := next((name for name in renamed if names.count(name) > 1), None):
            raise SchemaError(f"the result would have two columns named {clash!r}; choose another suffix")
        require_unused([naming.score], names, option="score")
        ranks = [] if naming.rank is None else [naming.rank]
        require_unused(ranks, [*names, naming.score], option="rank")
        self._names = [*names, naming.score, *ranks]

    def frames(self, block: VectorBlock, hits: Hits, most_bytes: int | None) -> Iterator[pl.DataFrame]:
        """Yield one block's share of the result, in frames of about `most_bytes`."""
        how, right, left = self._naming.how, self._right, block.block.read(self._left)

        def left_part(rows: Array) -> list[pl.Series]:
            numbers = [pl.Series(ROW, rows + block.start)] if self._left_row else []
            return numbers + (left[rows].get_columns() if self._left else [])

        has_match = np.zeros(len(block), bool)
        has_match[hits.query] = True
        if how in ("semi", "anti"):
            yield frame_of(left_part(np.flatnonzero(has_match == (how == "semi"))))
            return

        queries, places = hits.query, None  # for each row of the result: its left row, and its hit or -1
        if how == "left" and len(unmatched := np.flatnonzero(~has_match)):
            before = np.searchsorted(hits.query, unmatched)
            queries, places = np.insert(queries, before, unmatched), np.insert(np.arange(len(queries)), before, -1)
        ranks = [] if self._naming.rank is None else [hits.ranks()]
        step = max(1, len(queries) if most_bytes is None else most_bytes // self._written_bytes)
        for start, stop in pairwise([*range(0, len(queries) or 1, step), len(queries)]):
            own = slice(start, stop) if places is None else places[start:stop][places[start:stop] >= 0]
            rows = hits.row[own]
            matched = [pl.Series(rows)] * self._right_row + right.take(rows, self._right_columns).get_columns()
            matched += [pl.Series(values[own]) for values in (hits.score, *ranks)]
            if places is not None:
                is_hit = places[start:stop] >= 0
                spread = with_gaps(np.cumsum(is_hit) - 1, ~is_hit)
                matched = [column.alias("").gather(spread).alias(column.name) for column in matched]
            yield frame_of(map(pl.Series.alias, left_part(queries[start:stop]) + matched, self._names))
