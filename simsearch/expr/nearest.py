"""An index search as an expression."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch import parallel
from simsearch.errors import OptionError
from simsearch.expr.plan import BatchFunction, arrow_type, elementwise
from simsearch.index.index import Index
from simsearch.index.querying import default_k
from simsearch.search.rows import read_rows, require_width
from simsearch.search.run import check_options
from simsearch.vectors.arrow import ArrowVectors, vector_type

_ANY_SERIES = pl.Series([0])


class _Nearest:
    """Holds the index as it was when the expression was made, so that every batch sees the same rows."""

    def __init__(self, index: Index, k: int | None, threshold: float | None, where: pl.Expr | None) -> None:
        self.snapshot, self.k, self.threshold, self.where = index.snapshot, k, threshold, where
        self.allowed = self.snapshot.passing(where)
        self._interrupts = 0

    def __reduce__(self) -> tuple[object, ...]:
        return _Nearest, (Index(self.snapshot), self.k, self.threshold, self.where)

    def plan(self, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
        name, dtype = inputs[0]
        require_width(vector_type(f"column {name!r}", arrow_type(name, dtype)), self.snapshot.width)
        return self.search, pl.List(pl.Struct({"id": self.snapshot.ids.dtype, "score": pl.Float32}))

    def _stop_if_interrupted(self, earlier_interrupts: int) -> bool:
        """Python sees Ctrl-C only on the main thread, which is waiting in Polars. But any Polars call then raises it.

        That lasts until the query returns, which one failed batch can bring about. So the others are told here.
        """
        try:
            _ANY_SERIES.sum()
        except KeyboardInterrupt:
            self._interrupts += 1
        if self._interrupts > earlier_interrupts:
            raise KeyboardInterrupt
        return False

    def search(self, columns: Sequence[pl.Series]) -> pl.Series:
        snapshot, (column,) = self.snapshot, columns
        vectors = ArrowVectors(f"column {column.name!r}", column)
        queries = read_rows(vectors, snapshot.settings.metric, width=snapshot.width, first_row=None)
        with parallel.abandoned_when(partial(self._stop_if_interrupted, self._interrupts)):
            hits = snapshot.search(queries, k=self.k, threshold=self.threshold, allowed=self.allowed)

        # Arrow cuts the lists and Polars fills them, since not every id type survives a trip through Arrow.
        offsets = np.searchsorted(hits.query, np.arange(len(queries) + 1))
        structs = pa.StructArray.from_arrays([hits.row, hits.score], ["id", "score"])
        lists = pl.Series(column.name, pa.LargeListArray.from_arrays(offsets, structs, mask=pa.array(~queries.defined)))
        if snapshot.ids_are_positions:
            return lists
        return lists.list.eval(pl.element().struct.with_fields(id=pl.lit(snapshot.ids).gather(pl.field("id"))))


def nearest(vectors: pl.Expr, index: Index, k: int | None, threshold: float | None, where: pl.Expr | None) -> pl.Expr:
    if not isinstance(index, Index):
        raise OptionError(f"expected a simsearch.Index; found {type(index).__name__}")
    check_options(k, threshold, index.metric)
    return elementwise([vectors], _Nearest(index, default_k(k, threshold), threshold, where).plan)
