"""Ids and keys: which types can meet, and numbering the rows that have equal keys."""

from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.tables.inputs import as_stored


def require_plain(name: str, dtype: pl.DataType) -> None:
    if dtype == pl.Object:
        raise SchemaError(f"column {name!r} holds Python objects, which cannot be compared; convert it")


def common_type(left_name: str, left: pl.DataType, right_name: str, right: pl.DataType) -> pl.DataType:
    """Return a type that holds the values of both columns, or raise `SchemaError` if they cannot be compared."""
    if left == right or pl.Null in (left, right):
        return right if left == pl.Null else left
    if left.is_integer() and right.is_integer():
        return pl.Int128() if {left, right} & {pl.UInt64(), pl.Int128()} else pl.Int64()
    if left.is_float() and right.is_float():
        return pl.Float64()
    if all(isinstance(dtype, pl.String | pl.Categorical | pl.Enum) for dtype in (left, right)):
        return pl.String()
    raise SchemaError(f"{left_name} is {left} but {right_name} is {right}; cast one of them")


class Groups:
    """Gives each distinct row of key columns a number."""

    def __init__(self, keys: pl.DataFrame) -> None:
        self._keys = keys

    def _by_place(self, keys: pl.DataFrame) -> pl.DataFrame:
        typed = map(as_stored, keys, self._keys.dtypes)
        return pl.DataFrame({str(place): column for place, column in enumerate(typed)})

    @cached_property
    def _distinct(self) -> pl.LazyFrame:
        return self._by_place(self._keys).unique(maintain_order=True).with_row_index("group").lazy()

    @cached_property
    def _range(self) -> tuple[int, int] | None:
        """Return the bounds of a single key whose integers are close enough together to number the groups."""
        if self._keys.width > 1 or not (key := self._keys.to_series()).dtype.is_integer():
            return None
        low, high = cast(tuple[int, int], (key.min(), key.max()))
        return (low, high) if key.count() and high - low < 2 * len(key) and abs(low) < 2**62 else None

    def of(self, keys: pl.DataFrame) -> Array:
        """Return the group of each row, or -1. Columns are matched by place. As in a join, null equals nothing."""
        if pl.Null in self._keys.dtypes:
            return np.full(len(keys), -1)
        keys = self._by_place(keys)
        if self._range is not None:
            low, high = self._range
            key = keys.to_series().cast(pl.Int64, strict=False)
            values = (key.fill_null(low - 1) if key.has_nulls() else key).to_numpy()
            return np.asarray(values.clip(low - 1, high + 1) - low)  # one past the last group is an empty one
        joined = keys.lazy().join(self._distinct, on=keys.columns, how="left", maintain_order="left")
        groups = joined.select(pl.col("group").cast(pl.Int64).fill_null(-1))
        return groups.collect(engine="in-memory").to_series().to_numpy()
