"""A table that is open but not yet read: its columns are chosen here, and converted as its batches go by."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple, Self, TypeAlias, overload

import polars as pl
from polars.io.plugins import register_io_source

from simsearch.errors import OptionError, SimsearchError
from simsearch.tables import cells
from simsearch.tables.blocks import Table, frame_of, project
from simsearch.tables.columns import (
    SAMPLE_ROWS,
    candidates,
    choose_vectors,
    find_column,
    leaf_values,
    leaves,
    likeliest,
    named,
)
from simsearch.tables.parsing import Packed, Parser, holds_vectors
from simsearch.tables.rereading import SCANNED_PATH, check_outside, check_query
from simsearch.tables.sealed import SEALED, unseal
from simsearch.tables.store import PathLike

Conversion: TypeAlias = Callable[[pl.Series, int], pl.Series]  # takes a batch's column, and its first row's number

_QUERY_ROWS = 4096
_UNTYPED = ("csv", "tsv", "xlsx")


class Batches(NamedTuple):
    """A file that can only be read from start to end, any number of times."""

    schema: pl.Schema
    read: Callable[[bool], Iterator[pl.DataFrame]]  # is told whether row numbers serve as ids


def _read_vectors(path: tuple[str, ...], parser: Parser, values: pl.Series, first_row: int) -> pl.Series:
    return parser(leaf_values(values, path, first_row), first_row)


class Source:
    """A method that takes a column's name returns the table's own spelling of it, and notes how it is to be read."""

    def __init__(
        self,
        origin: Table | Batches | pl.LazyFrame,
        *,
        path: str | None = None,
        kind: str | None = None,
        packed: Packed | None = None,
    ) -> None:
        self.origin, self.path, self.kind, self.packed = origin, path, kind, packed
        self.name = path  # for messages
        self.stored = origin.collect_schema() if isinstance(origin, pl.LazyFrame) else origin.schema
        self.numbered = False  # whether row numbers serve as ids, so that a CSV file's empty rows count
        self.conversions: dict[str, tuple[str, Conversion]] = {}  # each with the stored column that it reads
        # Copies share the rest.
        self.used: list[str] = []  # the columns that were taken as vectors, scores or labels
        self._counted = [origin.rows] if isinstance(origin, Table) else []
        self._started: list[Iterator[pl.DataFrame]] = []  # a query that was sampled, and is not to be run again

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.conversions = dict(self.conversions)
        return twin

    @property
    def rows(self) -> int | None:
        """None until a text file or a query has been read to its end."""
        return self._counted[-1] if self._counted else None

    @property
    def schema(self) -> pl.Schema:
        """The columns as they will be read."""
        return self._convert(self.stored.to_frame(), self._names(None), 0).schema if self.conversions else self.stored

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the file's name before an error about its contents."""
        try:
            yield
        except SimsearchError as error:
            is_named = self.name is None or PurePath(self.name).name in str(error)
            if is_named or isinstance(error, OptionError):
                raise
            raise error.prefixed(f"{self.name}: ") from None

    def check_output(self, out: PathLike) -> None:
        """Refuse an output that the next run would read as more of this input."""
        if isinstance(self.origin, pl.LazyFrame):
            check_query(out, self.origin)
        elif self.path is not None:
            check_outside(out, self.path)

    @overload
    def column(self, name: str) -> str: ...
    @overload
    def column(self, name: str | None) -> str | None: ...
    def column(self, name: str | None) -> str | None:
        with self.blamed():
            return None if name is None else find_column(name, self._names(None))

    def ids(self, name: str | None) -> str | None:
        """Name the ids, or say with None that row numbers stand for them."""
        self.numbered = name is None
        return self.column(name)

    def vectors(self, name: str | None, *, preferred: str | None = None, option: str = "on") -> str:
        """Without a name, take `preferred` if it is there, or else the only column that holds vectors."""
        if name is None and preferred not in self.stored and preferred not in leaves(self.stored):
            return self.vector_columns([option])[0]
        name = str(preferred) if name is None else name
        if not isinstance(name, str) or name not in self.stored or not self._is_ready(self.stored[name]):
            with self.blamed():
                name = self._plan_vectors(name, option)
        self.used.append(name)
        return name

    def _is_ready(self, dtype: pl.DataType) -> bool:
        """`packed` applies to every input of a command, so one that holds floats already is left alone."""
        if self.packed in ("float32", "float16", "bfloat16"):
            return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float()
        return self.packed is None and holds_vectors(dtype)

    def _plan_vectors(self, name: str, option: str) -> str:
        paths = {column: (column,) for column in self.stored} | leaves(self.stored)
        name = find_column(name, paths if "." in str(name) else self.stored)
        if any(path[0] == name and len(path) > 1 for path in paths.values()):  # a struct, with the vectors inside
            [name] = choose_vectors(project(self._sample(), [name]), [option], packed=bool(self.packed))
        if not self._is_ready(self.stored[paths[name][0]]):
            self.conversions[name] = paths[name][0], partial(_read_vectors, paths[name], Parser(packed=self.packed))
            self._convert(self.stored.to_frame(), [name], 0)  # refuses a type that cannot hold vectors
        return name

    def vector_columns(self, options: Sequence[str]) -> list[str]:
        """Find a column of vectors for each of `options`, the keywords that would have named them."""
        with self.blamed():
            return [self.vectors(name) for name in choose_vectors(self._sample(), options, packed=bool(self.packed))]

    def find_vectors(self) -> list[str]:
        """Find whichever columns hold vectors, if any do."""
        if self.packed:
            return self.vector_columns(["vectors"])
        found = likeliest(candidates(self._sample()), 1, packed=False)
        has_rival = any(each.form in ("integers", "encoded") for each in found)  # which is for the user to settle
        sure = [each for each in found if each.form == "fractions" or (each.form == "whole text" and not has_rival)]
        return [self.vectors(each.name) for each in sure]

    def _from_text(self, name: str, convert: Conversion) -> str:
        name = self.column(name)
        if self.stored.get(name) == pl.String:
            self.conversions[name] = name, convert
        return name

    def numbers(self, name: str) -> str:
        """An answer sheet has no column of scores, but holds them sealed."""
        if (codes := named(SEALED, self.stored)) and not named(name, self._names(None)):
            self.conversions[name] = codes, partial(unseal, name)
        self.used.append(name := self._from_text(name, cells.as_numbers))
        return name

    def labels(self, name: str) -> str:
        self.used.append(name := self._from_text(name, cells.as_labels))
        return name

    def keys(self, names: Sequence[str]) -> None:
        """Name the `by` keys, once `meet` has given them their types."""
        for name in names:
            if self.kind in _UNTYPED and self.column(name) not in self.conversions:
                self._from_text(name, cells.as_keys)

    def like(self, name: str, dtype: pl.DataType) -> str:
        """Name a column that is to meet one of this type. CSV has no types, and JSON none for dates, so they adapt."""
        if dtype != pl.String and (self.kind in _UNTYPED or (self.kind == "json" and dtype.is_temporal())):
            return self._from_text(name, partial(cells.as_type, dtype))
        return self.column(name)

    def meet(self, keys: Sequence[str], other: "Source | Mapping[str, pl.DataType]", other_keys: Sequence[str]) -> None:
        """Give keys the types of those they are compared with, in another source or in a schema."""
        for ours, theirs in zip(keys, other_keys, strict=False):
            if isinstance(other, Source):
                self.like(ours, other.schema[other.column(theirs)])
                other.like(theirs, self.schema[self.column(ours)])
            else:
                self.like(ours, other[find_column(theirs, other)])

    def _names(self, columns: Sequence[str] | None) -> list[str]:
        return list(dict.fromkeys([*self.stored, *self.conversions] if columns is None else columns))

    def _stored_batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        if self._started:
            return self._started.pop()
        if isinstance(self.origin, pl.LazyFrame):  # in chunks of one size, so that every run cuts alike
            return iter(self.origin.select(pl.selectors.by_name(columns)).collect_batches(chunk_size=_QUERY_ROWS))
        return self.origin.batches(columns) if isinstance(self.origin, Table) else self.origin.read(self.numbered)

    def _sample(self) -> pl.DataFrame:
        others = [dtype for dtype in self.stored.values() if not (dtype.is_numeric() or dtype.is_temporal())]
        if len(others) == 1 and holds_vectors(others[0]):  # there is nothing to choose between
            return self.stored.to_frame()
        if isinstance(self.origin, Table):
            return self.origin.head(SAMPLE_ROWS)
        batches = self._stored_batches(self.stored.names())
        first = next(filter(len, batches), self.stored.to_frame())
        if isinstance(self.origin, pl.LazyFrame):
            self._started.append(chain([first], batches))
        return first.head(SAMPLE_ROWS)

    def _convert(self, batch: pl.DataFrame, names: list[str], first_row: int) -> pl.DataFrame:
        def read(name: str) -> pl.Series:
            stored, convert = self.conversions.get(name, (name, None))
            return batch[name] if convert is None else convert(batch[stored], first_row).alias(name)

        return batch if not self.conversions and batch.columns == names else frame_of(map(read, names))

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield at least one batch of these columns, or of all."""
        names, first_row = self._names(columns), 0
        stored = [self.conversions[name][0] if name in self.conversions else name for name in names]
        with self.blamed():
            for batch in filter(len, self._stored_batches(list(dict.fromkeys(stored)))):
                yield self._convert(batch, names, first_row)
                first_row += len(batch)
            if not first_row:
                yield self._convert(self.stored.to_frame(), names, 0)
        self._counted.append(first_row)

    def frame(self, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Read these columns whole, or all."""
        first, *others = self.batches(columns)
        return pl.concat([first, *others]) if others else first

    def lazy(self) -> pl.LazyFrame:
        if not self.conversions and not self._started:
            native = self.origin.lazy() if isinstance(self.origin, Table | pl.LazyFrame) else None
            if native is not None:
                return native
        return lazy_batches(self.schema, self.batches, self.path)


def lazy_batches(
    schema: pl.Schema, read: Callable[[list[str] | None], Iterator[pl.DataFrame]], path: str | None = None
) -> pl.LazyFrame:
    """Return a lazy frame whose rows come from `read(columns)`, which reads `path` if there is one."""

    def source(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        rows = 0
        for batch in read(columns or None):
            batch = batch if limit is None else batch.head(limit - rows)
            rows += len(batch)
            batch = batch if predicate is None else batch.filter(predicate)
            yield batch.select([]) if columns == [] else batch
            if limit is not None and rows >= limit:
                return

    setattr(source, SCANNED_PATH, path)
    return register_io_source(source, schema=schema, is_pure=True)
