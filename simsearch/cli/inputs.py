"""What a command reads: tables and saved indexes, with the columns that the command line names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import polars as pl

import simsearch as ss
from simsearch.cli.messages import describe
from simsearch.errors import DataError, LimitError, OptionError, SchemaError, StorageError, require_columns
from simsearch.progress import progress
from simsearch.tables import cells
from simsearch.tables.batches import Batches
from simsearch.tables.columns import column, convert_vectors, find_column
from simsearch.tables.parquet import ParquetTable
from simsearch.tables.paths import TEXT_KINDS, is_url, locate
from simsearch.tables.read import find_vector_columns, open_table

BLOCK_BYTES = 17 << 20  # just over the row groups that jobs write, which Polars then reads whole


class Source:
    """Each method that takes a column name returns the source's own spelling of it, and passes None through."""

    path: str
    name: str  # for messages
    schema: pl.Schema

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the source's name before an error about its contents."""
        try:
            yield
        except (SchemaError, DataError, LimitError, StorageError, pl.exceptions.PolarsError) as error:
            kind = StorageError if isinstance(error, pl.exceptions.PolarsError) else type(error)
            message = describe(error).replace(self.path, self.name)
            raise kind(message if self.name in message else f"{self.name}: {message}") from error

    def column(self, name: str | None) -> Any:
        with self.blamed():
            return name if name is None else find_column(name, self.schema)

    def columns(self, names: Sequence[str] | None) -> Any:
        """Names come as repeated options, or with commas between them."""
        return names and [
            self.column(part) for name in names for part in ([name] if name in self.schema else name.split(","))
        ]

    def like(self, name: str, dtype: pl.DataType) -> str:
        """Name a column that is to meet one of this type."""
        return str(self.column(name))

    def meet(self, keys: Sequence[str] | None, other: "Source", other_keys: Sequence[str] | None) -> tuple[Any, Any]:
        """Name columns that are compared with those of another source."""
        ours, theirs = self.columns(keys), other.columns(other_keys)
        if len(ours or []) != len(theirs or []):
            raise OptionError(f"both sides need as many key columns; found {ours or []} and {theirs or []}")
        for our, their in zip(ours or [], theirs or [], strict=True):
            self.like(our, other.schema[their])
            other.like(their, self.schema[our])
        return ours, theirs


class SavedIndex(Source):
    def __init__(self, path: str) -> None:
        self.path = self.name = path
        self.index = ss.Index.load(path, mmap=True)
        self.schema = self.index.schema

    @property
    def id_type(self) -> pl.DataType:
        return pl.Int64() if self.index.id is None else self.schema[self.index.id]

    def table(self) -> "ss.Index":
        return self.index

    def condition(self, sql: str | None) -> pl.Expr | None:
        if sql is None:
            return None
        try:
            condition = pl.sql_expr(sql)
            with self.blamed():
                require_columns(condition.meta.root_names(), self.schema)
            self.schema.to_frame(eager=True).clear(1).filter(condition)
        except pl.exceptions.PolarsError as error:
            remedy = "; text, such as a CSV file's cells, needs a cast: price::float < 10" * ("string" in str(error))
            raise OptionError(f"cannot use --where {sql!r}: {describe(error)}{remedy}") from error
        return condition


class Input(Source):
    def __init__(self, path: str, name: str, **reading: Any) -> None:
        self.path, self.name, self._source = path, name, locate(path)
        self._vectors: list[str] = []
        self._conversions: dict[str, Callable[[pl.Series, int], pl.Series]] = {}
        with self.blamed():
            self._table = open_table(path, **reading)
            self.schema = self._table.collect_schema()
            # Counted now, before the output can take the file's place; or else as it is read.
            is_cheap = isinstance(self._table, pl.LazyFrame)
            self.rows: int | None = self._table.lazy().select(pl.len()).collect().item() if is_cheap else None

    def vector_columns(self, count: int, options: str) -> list[str]:
        """Return the vector columns, of which there must be `count`, or else `options` has to name them."""
        with self.blamed():
            names = find_vector_columns(self._table)
            names = names or [name for name, dtype in self.schema.items() if dtype == pl.List(pl.String)]
            if len(names) > count:
                raise SchemaError(f"several columns hold vectors: {', '.join(map(repr, names))}; choose with {options}")
            if len(names) < count:
                lack = f"only {names[0]!r} holds" if names else "no column holds"
                listed = ", ".join(map(repr, self.schema))
                raise SchemaError(f"{lack} vectors like [0.1, 0.2]; name them with {options}. The columns are {listed}")
        return [self.vectors(name) for name in names]

    def vectors(self, name: str | None, option: str = "--on", *, preferred: str | None = None) -> str:
        """Without a name, take `preferred` if it is there, or else the only column that holds vectors."""
        if name is None and preferred not in self.schema:
            return self.vector_columns(1, option)[0]
        self._vectors.append(found := self.column(preferred if name is None else name))
        return str(found)

    def _converted(self, name: str, convert: Callable[[pl.Series, int], pl.Series]) -> str:
        found: str = self.column(name)
        if self.schema[found] == pl.String:
            self._conversions[found] = convert
        return found

    def numbers(self, name: str) -> str:
        return self._converted(name, cells.as_numbers)

    def labels(self, name: str) -> str:
        return self._converted(name, cells.as_labels)

    def like(self, name: str, dtype: pl.DataType) -> str:
        """A CSV file's columns have no type of their own, and JSON has none for dates, so they take this one."""
        kind = self._source.kind
        if dtype != pl.String and (kind in ("csv", "tsv") or (kind == "jsonl" and dtype.is_temporal())):
            return self._converted(name, partial(cells.as_type, dtype))
        return super().like(name, dtype)

    def _convert(self, batch: pl.DataFrame, first_row: int) -> pl.DataFrame:
        converted = [convert(batch[name], first_row) for name, convert in self._conversions.items() if name in batch]
        return convert_vectors(batch.with_columns(converted), self._vectors, first_row)

    def _blocks(self, names: list[str]) -> Iterator[pl.DataFrame]:
        kind, files, folder = self._source
        if isinstance(self._table, Batches):
            yield from (batch[names] for batch in self._table.read())
        elif kind != "parquet" or is_url(self.path):
            yield from self._table.select(map(column, names)).collect_batches(chunk_size=4096)
        else:  # by block, because Polars reads several row groups ahead, whatever their size
            yield from ParquetTable(files, visit_bytes=BLOCK_BYTES, root=folder).batches(names)

    def batches(self, doing: str, names: Sequence[str | None] | None = None) -> Iterator[tuple[pl.DataFrame, int]]:
        """Yield at least one batch of all the columns or these, each with the number of its first row."""
        wanted, first_row = [name for name in dict.fromkeys(names or self.schema) if name is not None], 0
        shows_its_own = self._source.kind in TEXT_KINDS  # progress, in bytes
        with self.blamed(), nullcontext(lambda rows: None) if shows_its_own else progress(doing, self.rows) as advance:
            for batch in filter(len, self._blocks(wanted)):
                yield self._convert(batch, first_row), first_row
                first_row += len(batch)
                advance(len(batch))
            if not first_row:
                yield self._convert(self.schema.to_frame(eager=True)[wanted], 0), 0
        self.rows = first_row

    def frame(self, names: Sequence[str | None] | None = None, *, rename: Sequence[str] = ()) -> pl.DataFrame:
        """Read all the columns or these, which `rename` can give the spelling that another table has."""
        frame = pl.concat(batch for batch, _first_row in self.batches(f"Reading {self.name}", names))
        return frame.rename({old: new for old, new in zip(names or (), rename, strict=False) if old is not None})

    def converted_schema(self) -> pl.Schema:
        with self.blamed():
            return self._convert(self.schema.to_frame(eager=True), 0).schema

    def lazy(self) -> pl.LazyFrame:
        reading = f"Reading {self.name}"
        return Batches(self.converted_schema(), lambda: (batch for batch, _first_row in self.batches(reading))).lazy()

    def table(self) -> str | pl.LazyFrame:
        """Return what the streaming functions take. Given Parquet's path, they read it in place, and can resume."""
        lazy = self.lazy()
        return self.path if self._source.kind == "parquet" and not self._conversions else lazy
