"""What users hand to an index, as a column of vectors and a frame of everything else."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from simsearch.errors import DataError, OptionError, SchemaError, require_columns
from simsearch.vectors.arrays import ArrayVectors, as_vectors
from simsearch.vectors.arrow import ArrowVectors, as_chunked, is_arrow, no_vectors

UNNAMED = "vector"  # what a column of vectors is called when they came without a table


class Input(NamedTuple):
    vectors: ArrowVectors | ArrayVectors
    on: str | None  # None if there was no table, only vectors
    others: pl.DataFrame | None


def frame_of(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Keep every name as it is. From a list, Polars would rename a blank one."""
    return pl.DataFrame({column.name: column for column in columns})


def holds_vectors(dtype: pl.DataType) -> bool:
    if isinstance(dtype, pl.BaseExtension):
        dtype = dtype.ext_storage()  # type: ignore[assignment]
    return isinstance(dtype, pl.Array | pl.List) and (dtype.inner.is_float() or dtype.inner.is_integer())


def vector_column(schema: pl.Schema, on: str | None, preferred: str | None = None) -> str:
    """Return `on`, or else `preferred` if it is there, or else the only column of vectors."""
    if on is not None:
        require_columns([on], schema)
        return on
    if preferred is not None and preferred in schema:
        return preferred
    candidates = [name for name, dtype in schema.items() if holds_vectors(dtype)]
    if not candidates:
        raise SchemaError(f"no column holds vectors; the columns are {', '.join(map(repr, schema))}")
    if len(candidates) > 1:
        raise SchemaError(f"several columns hold vectors; choose one of {', '.join(map(repr, candidates))} with on=")
    return candidates[0]


def _import(data: Any) -> Any:
    """Return any table as a Polars frame, and an Arrow column as a chunked array."""
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if is_arrow(data) and not isinstance(data, pl.DataFrame):
        data = as_chunked(data)
        if pa.types.is_struct(data.type):
            return pl.from_arrow(pa.Table.from_struct_array(data), rechunk=False)
    return data


def read_input(data: Any, on: str | None, *, name: str, preferred: str | None = None) -> Input:
    """Read a frame, anything that exports Arrow, a matrix or one vector."""
    data = _import(data)
    if isinstance(data, pl.DataFrame):
        on = vector_column(data.schema, on, preferred)
        column, others = data.get_column(on), frame_of(column for column in data if column.name != on)
        if column.dtype == pl.Object:
            raise no_vectors(f"column {on!r}", pl.Object)
        return Input(ArrowVectors(f"column {on!r}", column), on, others)
    if on is not None:
        raise OptionError(f"on={on!r} names a column, but {name} came without a table")
    if isinstance(data, str | os.PathLike):
        raise SchemaError(f"{name} should be a table or a matrix; found {data!r}. To read a file, use ss.scan(path)")
    if isinstance(data, Mapping) or not (is_arrow(data) or hasattr(data, "__getitem__") or hasattr(data, "__array__")):
        raise SchemaError(f"{name} should be a table or a matrix; found {type(data).__name__}")
    vectors = as_vectors(name, data)
    if isinstance(vectors, ArrayVectors) and len(vectors.shape) > 1:
        raise SchemaError(f"{name} should be a matrix or one vector; found {len(vectors.shape) + 1} dimensions")
    if isinstance(vectors, ArrayVectors) and vectors.type.constant and not vectors.type.width:
        vectors = ArrowVectors(name, pa.nulls(0))  # [] is no vectors, not one empty vector
    return Input(vectors, None, None)


def as_frame(data: Any, name: str) -> pl.DataFrame:
    """Return what `read_input` takes as one frame. Bare vectors become the column `name`."""
    data = _import(data)
    if isinstance(data, pl.DataFrame):
        return data
    vectors = read_input(data, None, name="the vectors").vectors
    values = vectors.block(0, vectors.rows).matrix if isinstance(vectors, ArrayVectors) else vectors.column
    column = pl.Series(UNNAMED, values).alias(name)
    return (column.cast(pl.List(pl.Float32)) if column.dtype == pl.Null else column).to_frame()


def check_ids(ids: pl.Series) -> None:
    """Refuse a null or repeated id."""
    name, ids = ids.name, ids.alias("id")  # Polars reads some names as patterns
    if ids.dtype == pl.Object:
        raise SchemaError(f"column {name!r} should hold ids; found Python objects")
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
    cast = values.cast(dtype, strict=False)
    unchanged = cast.cast(values.dtype, strict=False).eq_missing(values)
    return cast.zip_with(unchanged, cast.clear(len(cast)))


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
