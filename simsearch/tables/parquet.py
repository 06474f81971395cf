"""Parquet files as one table, read by row group."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from simsearch import parallel
from simsearch.errors import DataError, SchemaError, StorageError
from simsearch.kernels.jit import Array
from simsearch.tables import store
from simsearch.tables.blocks import Block, Result, Table, frame_of, project
from simsearch.tables.keys import widen, widened
from simsearch.tables.paths import partition_values
from simsearch.tables.store import PathLike, is_url, reading

_BATCH_BYTES = 4 << 20  # PyArrow decodes fastest in batches that stay in the cache
_MISREAD_BY_POLARS = ("INT96", "JSON", "UUID", "INTERVAL")  # it clips the first to the year 2262


class Shard(NamedTuple):
    """One file. Polars is the faster reader, but decodes a row group whole and on all its threads."""

    path: str
    stamp: str
    reader: Literal["polars", "pyarrow", "either"]
    uuids: tuple[str, ...] = ()  # the columns that are read as text, since Polars has no such type
    counter: tuple[str, int, int] | None = None  # the name, start and step of an index that pandas did not store
    partition: pl.DataFrame | None = None  # one row: the columns that folder names such as "year=2024" give


def uuid_text(values: pl.Series) -> pl.Series:
    digits = values.alias("").bin.encode("hex")
    return digits.str.replace(r"(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-").alias(values.name)


def frame_from_arrow(table: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    """Polars would leave UUIDs as bytes."""
    frame = pl.DataFrame(pl.from_arrow(table, rechunk=False))
    return frame_of(
        uuid_text(column) if dtype == pa.uuid() else column
        for column, dtype in zip(frame, table.schema.types, strict=True)
    )


def _open(path: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        store.open_file(path),
        buffer_size=_BATCH_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",
        arrow_extensions_enabled=False,
    )


def _scan(path: str) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


class Piece(NamedTuple):
    """Consecutive rows of one file: whole row groups, or a part of one that is too large to hold."""

    shard: Shard
    groups: range
    groups_start: int  # the file's row at which the first group starts
    skip: int
    rows: int
    whole: bool


class _Cursor:
    """Decodes row groups in small batches, and remembers its place for the next part of the same group."""

    def __init__(self, piece: Piece, columns: Sequence[str], row_bytes: int) -> None:
        self.key = (piece.shard.path, piece.shard.stamp, piece.groups, tuple(columns))
        self.position = 0
        self._file = _open(piece.shard.path)
        self.rows = sum(self._file.metadata.row_group(group).num_rows for group in piece.groups)
        batch_rows = max(1, _BATCH_BYTES // row_bytes)
        threaded = parallel.thread_count() > 1
        self._batches = self._file.iter_batches(batch_rows, list(piece.groups), list(columns), use_threads=threaded)
        self._rest: pa.RecordBatch | None = None

    def advance(self, rows: int) -> Iterator[pa.RecordBatch]:
        stop = self.position + rows
        while self.position < stop:
            batch = self._rest if self._rest else next(self._batches, None)
            if batch is None:
                raise OSError("it holds fewer rows than its footer says")
            wanted, self._rest = (
                batch.slice(0, stop - self.position),
                batch.slice(min(len(batch), stop - self.position)),
            )
            self.position += len(wanted)
            yield wanted


class _Cursors(threading.local):
    def __init__(self) -> None:
        self.open: list[_Cursor] = []


_cursors = _Cursors()


def close_cursors() -> None:
    _cursors.open = []


def _decode_in_batches(piece: Piece, columns: Sequence[str], row_bytes: int) -> pl.DataFrame:
    key = (piece.shard.path, piece.shard.stamp, piece.groups, tuple(columns))
    usable = [cursor for cursor in _cursors.open if cursor.key == key and cursor.position <= piece.skip]
    cursor = max(usable, key=lambda cursor: cursor.position) if usable else _Cursor(piece, columns, row_bytes)
    _cursors.open = [other for other in _cursors.open if other is not cursor][-3:]
    for _skipped in cursor.advance(piece.skip - cursor.position):
        pass
    table = pa.Table.from_batches(list(cursor.advance(piece.rows)))
    if cursor.position < cursor.rows:
        _cursors.open.append(cursor)
    return pl.DataFrame(pl.from_arrow(table, rechunk=False))


def _decode(piece: Piece, columns: Sequence[str], row_bytes: int) -> pl.DataFrame:
    suits_polars = piece.whole and parallel.thread_count() >= pl.thread_pool_size()
    if piece.shard.reader == "pyarrow" or (piece.shard.reader == "either" and not suits_polars):
        return _decode_in_batches(piece, columns, row_bytes)
    rows = _scan(piece.shard.path).slice(piece.groups_start + piece.skip, piece.rows)
    return rows.select(pl.selectors.by_name(columns)).collect()


@dataclass(frozen=True, eq=False)
class ParquetBlock(Block):
    pieces: Sequence[Piece]
    schema: pl.Schema
    row_bytes: int

    def _read_piece(self, piece: Piece, columns: Sequence[str]) -> pl.DataFrame:
        shard, found = piece.shard, dict[str, pl.Series]()
        if shard.partition is not None:
            found |= {column.name: column.new_from_index(0, piece.rows) for column in shard.partition}
        if shard.counter is not None:
            name, start, step = shard.counter
            found[name] = pl.Series(name, start + step * (piece.groups_start + piece.skip + np.arange(piece.rows)))
        with reading(shard.path, "Parquet"):
            if store.stamp(shard.path) != shard.stamp:
                raise StorageError(f"{shard.path} changed while it was being read, or this machine does not see it")
            if stored := [name for name in columns if name not in found]:
                for column in _decode(piece, stored, self.row_bytes):
                    found[column.name] = uuid_text(column) if column.name in shard.uuids else column
            return frame_of(widen(shard.path, self.schema[name], found[name]) for name in columns)

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        if not self.pieces or not columns:
            return project(self.schema.to_frame(), columns)
        return pl.concat([self._read_piece(piece, columns) for piece in self.pieces], rechunk=False)

    def apply(self, columns: Sequence[str], work: Callable[[pl.DataFrame, int], Result]) -> Result:
        frame = self.read(columns)
        try:
            return work(frame, self.start)
        except (SchemaError, DataError):
            for piece, stop in zip(self.pieces, accumulate(piece.rows for piece in self.pieces), strict=True):
                try:
                    work(frame.slice(stop - piece.rows, piece.rows), piece.groups_start + piece.skip)
                except (SchemaError, DataError) as error:
                    raise error.prefixed(f"{piece.shard.path}: ") from None
            raise


class _Footer(NamedTuple):
    shard: Shard
    schema: pl.Schema
    group_rows: list[int]
    decoded_bytes: int


def pandas_counter(schema: pa.Schema, count_rows: Callable[[], int]) -> tuple[str, int, int] | None:
    """pandas stores a named range as three numbers. They are stale if another tool has since changed the rows."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        is_named_range = (
            isinstance(index, dict) and isinstance(index["name"], str) and index["name"] not in schema.names
        )
        if is_named_range and len(range(index["start"], index["stop"], index["step"])) == count_rows():
            return index["name"], index["start"], index["step"]
    return None


def _footer(path: str) -> _Footer:
    with reading(path, "Parquet"):
        stamp = store.stamp(path)
        try:
            with _open(path) as file:
                footer, arrow = file.metadata, file.schema_arrow
        except pa.ArrowNotImplementedError:  # such as Polars' Int128
            rows = _scan(path).select(pl.len()).collect().item()
            return _Footer(Shard(path, stamp, "polars"), _scan(path).collect_schema(), [rows], store.info(path).size)
        columns = [footer.schema.column(number) for number in range(footer.num_columns)]
        types = {kind for column in columns for kind in (column.physical_type, column.logical_type.type)}
        needs_pyarrow = is_url(path) or not types.isdisjoint(_MISREAD_BY_POLARS)
        schema = pl.DataFrame(arrow.empty_table()).schema if needs_pyarrow else _scan(path).collect_schema()
    uuids = tuple(column.path for column in columns if column.logical_type.type == "UUID" and column.path in schema)
    counter = pandas_counter(arrow, lambda: footer.num_rows)
    schema = pl.Schema(schema | dict.fromkeys(uuids, pl.String) | ({counter[0]: pl.Int64} if counter else {}))
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)  # repeats are stored once
    shard = Shard(path, stamp, "pyarrow" if needs_pyarrow else "either", uuids, counter)
    return _Footer(shard, schema, [group.num_rows for group in groups], size)


class ParquetTable(Table):
    """`root` is the folder below which folder names give columns. `visit` reads up to `visit_bytes` at a time."""

    in_memory = False

    def __init__(self, paths: Sequence[str], *, visit_bytes: int, root: PathLike | None = None) -> None:
        footers = parallel.run(_footer, paths)
        footers = [footer for footer in footers if footer.schema] or footers[:1]  # Spark leaves empty parts
        stored = footers[0].schema
        for footer in footers[1:]:
            stored = widened(stored, footer.shard.path, footer.schema)
        self._is_uniform = all(footer.schema == stored for footer in footers)
        self._shards = [footer.shard for footer in footers]
        keys = partition_values([shard.path for shard in self._shards], root, stored)
        if keys.width:
            self._shards = [shard._replace(partition=keys[place]) for place, shard in enumerate(self._shards)]
        self.schema = pl.Schema(stored | keys.schema)
        self._group_rows = [footer.group_rows for footer in footers]
        self.rows = sum(map(sum, self._group_rows))
        self.row_bytes = max(1, sum(footer.decoded_bytes for footer in footers) // max(1, self.rows))
        self.visit_bytes = visit_bytes

    @property
    def _visit_rows(self) -> int:
        return max(1, self.visit_bytes // self.row_bytes)

    def _pieces(self, most_rows: int) -> Iterator[Piece]:
        for shard, sizes in zip(self._shards, self._group_rows, strict=True):
            for group, (size, stop) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
                count = -(-size // most_rows)
                for number in range(count):
                    skip, end = size * number // count, size * (number + 1) // count
                    yield Piece(shard, range(group, group + 1), stop - size, skip, end - skip, whole=count == 1)

    def blocks(self, most_rows: int) -> Iterator[Block]:
        start, rows, pieces = 0, 0, list[Piece]()
        for piece in self._pieces(most_rows):
            if rows + piece.rows > most_rows:
                yield ParquetBlock(start, start + rows, pieces, self.schema, self.row_bytes)
                start, rows, pieces = start + rows, 0, []
            rows += piece.rows
            if pieces and (last := pieces[-1]).shard is piece.shard and last.whole and piece.whole:
                pieces[-1] = last._replace(
                    groups=range(last.groups.start, piece.groups.stop), rows=last.rows + piece.rows
                )
            else:
                pieces.append(piece)
        yield ParquetBlock(start, start + rows, pieces, self.schema, self.row_bytes)

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr([(shard.path, shard.stamp) for shard in self._shards]).encode())

    def check_unchanged(self) -> None:
        for shard in self._shards:
            if store.stamp(shard.path) != shard.stamp:
                raise StorageError(f"{shard.path} changed while it was being read; run the job again")

    def visit(self, rows: Array, columns: Sequence[str]) -> Iterator[tuple[Array, pl.DataFrame, Array]]:
        blocks = list(self.blocks(self._visit_rows))
        owners = np.searchsorted([block.stop for block in blocks], rows, side="right")
        order = np.argsort(owners, kind="stable")
        for block, places in zip(blocks, np.split(order, np.bincount(owners).cumsum()), strict=False):
            if len(places):
                yield places, block.read(columns), rows[places] - block.start

    def batches(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        try:
            yield from (block.read(columns) for block in self.blocks(self._visit_rows))
        finally:
            close_cursors()

    def head(self, rows: int) -> pl.DataFrame:
        try:
            return super().head(rows)
        finally:
            close_cursors()

    def lazy(self) -> pl.LazyFrame | None:
        if not self._is_uniform or any(shard.reader == "pyarrow" or shard.counter for shard in self._shards):
            return None
        if self._shards[0].partition is None:
            return pl.scan_parquet([shard.path for shard in self._shards], glob=False, hive_partitioning=False)
        return pl.concat(
            _scan(shard.path).with_columns(pl.lit(key[0], key.dtype).alias(key.name) for key in shard.partition)
            for shard in self._shards
            if shard.partition is not None
        )
