from collections.abc import Callable, Mapping

import polars as pl

from simsearch.tables.blocks import frame_of
from simsearch.tables.inputs import TableLike, open_source, read_frame


def as_table(data: TableLike) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data
    source = open_source(data)
    if source.path is None:
        return source.frame()
    if not source.used:
        source.find_vectors()
    return source.lazy()


def read_columns(data: TableLike, readers: Mapping[str, Callable[[pl.Series], pl.Series] | None]) -> pl.DataFrame:
    frame = read_frame(as_table(data), list(readers))
    return frame_of(read(frame[name]) if read else frame[name] for name, read in readers.items())
