"""Ids and keys: which types can meet, in a comparison or in one table, and numbering the rows with equal keys."""

from contextlib import suppress
from functools import cached_property, reduce
from operator import or_
from typing import cast

import numpy as np
import polars as pl

from simsearch.errors import DataError, SchemaError, require_columns
from simsearch.kernels.jit import Array
from simsearch.tables.blocks import frame_of

_MISSING_KEYS = ["", "null", "NULL", "nan", "NaN", "N/A", "#N/A", "<NA>", "\\N"]


def check_ids(ids: pl.Series) -> None:
    """Refuse a null or repeated id."""
    name, ids = ids.name, ids.alias("id")  # Polars reads some names as patterns
    if ids.dtype == pl.Object:
        raise SchemaError(f"column {name!r} should hold ids; found Python objects")
    ids = ids.fill_nan(None) if ids.dtype.is_float() else ids
    if ids.has_nulls():
        raise DataError(f"column {name!r} should hold an id in every row; found null at row {ids.is_null().arg_max()}")
    if len(ids) > 1 and ids.n_unique() < len(ids):
        row = int((~ids.is_first_distinct()).arg_true()[0])
        raise DataError(f"column {name!r} should hold each id once; found {ids[row]!r} again at row {row}")


def _family(dtype: pl.DataType) -> object:
    if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return "text"
    if isinstance(dtype, pl.List | pl.Array):
        return "list", _family(dtype.inner)  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct):
        return [(field.name, _family(field.dtype)) for field in dtype.fields]  # type: ignore[arg-type]
    return "number" if dtype.is_numeric() else dtype.base_type()


def as_stored(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Cast to a stored column's type, with null where that would change the value. "007" never becomes 7."""
    if values.dtype == dtype:
        return values
    if values.null_count() == len(values):
        return pl.Series(values.name, dtype=dtype).clear(len(values))
    if _family(values.dtype) != _family(dtype):
        raise SchemaError(f"column {values.name!r} should be {dtype}, as in the index; found {values.dtype}")
    cast = values.alias("").cast(dtype, strict=False)
    unchanged = cast.cast(values.dtype, strict=False).eq_missing(values.alias(""))
    return cast.zip_with(unchanged, cast.clear(len(cast))).alias(values.name)


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Give new rows the index's columns, refusing whatever would lose data. An all-null column has no type yet."""
    require_columns(schema, frame.columns)
    if extra := [name for name in frame.columns if name not in schema]:
        raise SchemaError(f"the index has no column {extra[0]!r}; drop it, or build a new index")
    columns = [frame[name] if dtype == pl.Null else as_stored(frame[name], dtype) for name, dtype in schema.items()]
    for column in columns:
        if column.null_count() > frame[column.name].null_count():
            row = int((column.is_null() & frame[column.name].is_not_null()).arg_true()[0])
            found = f"{frame[column.name][row]!r} at row {row}"
            raise DataError(f"column {column.name!r} should fit {column.dtype}, as in the index; found {found}")
    return frame_of(columns)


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


def _wider_type(first: pl.DataType, second: pl.DataType) -> pl.DataType | None:
    pair = [first, second]
    if sum(isinstance(each, pl.List) for each in pair) == 1:  # as Lists, the rows tell their own widths
        pair = [pl.List(each.inner) if isinstance(each, pl.Array) else each for each in pair]
    if first.is_temporal() != second.is_temporal() and pl.Null not in pair:  # Polars would turn dates into numbers
        return None
    if len({each.shape for each in pair if isinstance(each, pl.Array)}) < 2:
        with suppress(pl.exceptions.PolarsError):
            return pl.concat([pl.DataFrame(schema={"": each}) for each in pair], how="vertical_relaxed").dtypes[0]
    return None


def widened(schema: pl.Schema, file: str, found: pl.Schema, *, same_names: bool = True) -> pl.Schema:
    """Return types that hold both the earlier files' columns and this one's."""
    if same_names and found.keys() != schema.keys():
        raise SchemaError(f"{file} has the columns {found.names()}, but the files before it have {schema.names()}")
    types = dict(schema)
    for name, dtype in found.items():
        if (earlier := types.setdefault(name, dtype)) != dtype:
            if (wider := _wider_type(earlier, dtype)) is None:
                raise SchemaError(f"{file} has {dtype} in column {name!r}, but the files before it have {earlier}")
            types[name] = wider
    return pl.Schema(types)


def widen(file: str, dtype: pl.DataType, column: pl.Series) -> pl.Series:
    """Give a file's column the type of the whole table, unless that would round a time, or an integer such as an id."""
    if column.dtype == dtype:
        return column
    cast = column.cast(dtype)
    may_round = column.dtype.is_integer() or column.dtype.is_temporal()
    if may_round and not cast.cast(column.dtype, strict=False).equals(column):
        raise SchemaError(f"{file} has values in column {column.name!r} that do not fit {dtype}, as in other files")
    return cast


def _missing_as_null(keys: pl.Series) -> pl.Series:
    """Most writers have their own spelling of a missing key. "NA" and "None" are left alone, as they are also names."""
    if keys.dtype.is_float():
        return keys.fill_nan(None)
    if _family(keys.dtype) == "text":
        is_missing = keys.cast(pl.String).str.strip_chars().is_in(_MISSING_KEYS).fill_null(False)
    elif keys.dtype == pl.Binary:
        is_missing = (keys.bin.size() == 0).fill_null(False)
    elif isinstance(keys.dtype, pl.Struct):  # as with several key columns, one missing part is enough
        parts = (_missing_as_null(field.alias("")).is_null() for field in keys.struct.unnest())
        is_missing = reduce(or_, parts, keys.is_null())
    else:
        return keys
    return keys.zip_with(~is_missing, keys.clear(len(keys))) if is_missing.any() else keys


class Groups:
    """Gives each distinct row of key columns a number."""

    def __init__(self, keys: pl.DataFrame) -> None:
        self._keys = keys

    def _by_place(self, keys: pl.DataFrame) -> pl.DataFrame:
        typed = map(as_stored, keys, self._keys.dtypes)
        return frame_of(_missing_as_null(column.alias(str(place))) for place, column in enumerate(typed))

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
