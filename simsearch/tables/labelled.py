"""Tables of labelled pairs, which are small enough to read whole."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.tables.inputs import frame_of
from simsearch.tables.read import scan


def as_table(data: Any) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data
    if isinstance(data, str | os.PathLike):
        return scan(data)
    if not hasattr(data, "__arrow_c_stream__"):
        raise SchemaError(f"expected a Polars frame, a path or a table that exports Arrow; found {type(data).__name__}")
    return pl.DataFrame(data)


def read_columns(data: Any, readers: Mapping[str, Callable[[pl.Series], pl.Series] | None]) -> pl.DataFrame:
    """Return the named columns. The cells of a CSV file are text, so the columns go through their readers."""
    table = as_table(data)
    require_columns(readers, table.collect_schema())
    frame = table.select(pl.selectors.by_name(*readers)).collect() if isinstance(table, pl.LazyFrame) else table
    return frame_of(read(frame[name]) if read else frame[name] for name, read in readers.items())
