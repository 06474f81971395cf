"""Tables that a Python reader yields a batch at a time."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice
from typing import NamedTuple

import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError
from polars.io.plugins import register_io_source

from simsearch.errors import SimsearchError, StorageError
from simsearch.tables.columns import convert_vectors
from simsearch.tables.paths import is_url

_BATCHES_AHEAD = 4


def ahead(batches: Generator[pl.DataFrame, None, None]) -> Iterator[pl.DataFrame]:
    """Read the next batches while the caller works on this one. The first comes alone, for those who only sample."""
    with closing(batches), ThreadPoolExecutor(1) as thread:
        yield from islice(batches, 1)
        coming = deque(thread.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, batches, None))
            yield batch


class Batches(NamedTuple):
    """A table that can be read any number of times. It has the two methods of a lazy frame that need no reading."""

    schema: pl.Schema
    read: Callable[[], Iterator[pl.DataFrame]]

    def collect_schema(self) -> pl.Schema:
        return self.schema

    def lazy(self, vectors: Collection[str] = ()) -> pl.LazyFrame:
        """The reader converts `vectors` itself, so that an error stops it: Polars would go on reading ahead."""

        def source(
            columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
        ) -> Iterator[pl.DataFrame]:
            first_row = 0
            for whole in self.read():
                batch = whole if limit is None else whole.head(limit - first_row)
                batch = batch if columns is None else batch.select(pl.selectors.by_name(columns))
                batch = convert_vectors(batch, vectors, first_row)
                yield batch if predicate is None else batch.filter(predicate)
                first_row += len(whole)
                if limit is not None and first_row >= limit:
                    return

        return register_io_source(source, schema=convert_vectors(self.schema.to_frame(), vectors).schema, is_pure=True)


def first_line(error: BaseException) -> str:
    """Return what a library says went wrong, without the advice and query plan that follow."""
    return str(error).strip().partition("\n")[0][:200]


@contextmanager
def reading(file: str, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises about its contents."""
    try:
        yield
    except (SimsearchError, MemoryError):
        raise
    except UnicodeError:
        raise StorageError(
            f"{file} is not in the expected text encoding; save it as UTF-8, or give its encoding (cp1252, utf-16, ...)"
        ) from None
    except (PolarsError, PanicException, pa.ArrowException, ValueError, EOFError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, file) from None
        cause = "cannot be read as" if is_url(file) else "is damaged, or is not"
        raise StorageError(f"{file} {cause} {kind}: {first_line(error)}") from None
