"""A lazy frame over a reader that yields batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from simsearch.errors import SimsearchError, StorageError

BATCH_BYTES = 8 << 20


def scan_batches(read: Callable[[], Iterator[pl.DataFrame]], schema: pl.Schema) -> pl.LazyFrame:
    def source(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        for batch in read():
            if limit is not None:
                batch = batch.head(limit)
                limit -= len(batch)
            if predicate is not None:
                batch = batch.filter(predicate)
            yield batch if columns is None else batch.select(pl.selectors.by_name(columns))
            if limit == 0:
                return

    return register_io_source(source, schema=schema, is_pure=True)


@contextmanager
def reading(file: str, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises about its contents."""
    try:
        yield
    except SimsearchError:
        raise
    except UnicodeError:
        raise StorageError(
            f"{file} is not in the expected text encoding; save it as UTF-8, or give its encoding (cp1252, utf-16, ...)"
        ) from None
    except (pl.exceptions.PolarsError, pa.ArrowException, ValueError, EOFError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, file) from None
        raise StorageError(f"{file} is damaged, or is not {kind}: {str(error).partition(chr(10))[0][:200]}") from None
