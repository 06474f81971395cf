"""Files whose columns differ in type, as one table."""

from contextlib import suppress

import polars as pl

from simsearch.errors import SchemaError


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
