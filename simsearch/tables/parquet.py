"""Parquet files as one table, read by row group."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from simsearch import parallel
from simsearch.errors import DataError, SchemaError, StorageError
from simsearch.kernels.jit import Array
from simsearch.tables import store
from simsearch.tables.batches import reading
from simsearch.tables.blocks import Block, Result, Table, project
from simsearch.tables.inputs import frame_of
from simsearch.tables.paths import PathLike, is_url, partition_values
from simsearch.tables.shards import widen, widened

_BATCH_BYTES = 4 << 20  # PyArrow decodes fastest in batches that stay in the cache


class Shard(NamedTuple):
    path: str
    stamp: str
    partition: pl.DataFrame | None  # one row: the columns that folder names such as "year=2024" give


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
        self._file = pq.ParquetFile(
            store.open_file(piece.shard.path),
            buffer_size=_BATCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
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
    """Polars is the faster, but decodes a row group whole and on all its threads."""
    path = piece.shard.path
    if not piece.whole or is_url(path) or parallel.thread_count() < pl.thread_pool_size():
        return _decode_in_batches(piece, columns, row_bytes)
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return scan.slice(piece.groups_start, piece.rows).select(pl.selectors.by_name(columns)).collect()


@dataclass(frozen=True, eq=False)
class ParquetBlock(Block):
    pieces: Sequence[Piece]
    schema: pl.Schema
    row_bytes: int

    def _read_piece(self, piece: Piece, columns: Sequence[str]) -> pl.DataFrame:
        path, stamp, partition = piece.shard
        stored = [name for name in columns if partition is None or name not in partition.columns]
        with reading(path, "Parquet"):
            if store.stamp(path) != stamp:
                raise StorageError(f"{path} changed while it was being read, or this machine does not see it")
            found = _decode(piece, stored, self.row_bytes).get_columns() if stored else []
            found += [] if partition is None else [column.new_from_index(0, piece.rows) for column in partition]
            frame = frame_of(found)
            return frame_of(widen(path, self.schema[name], frame[name]) for name in columns)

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
                    raise type(error)(f"{piece.shard.path}: {error}") from None
            raise


def _footer(path: str) -> tuple[str, Any]:
    with reading(path, "Parquet"):
        stamp = store.stamp(path)
        with store.open_file(path) as file:
            return stamp, pq.read_metadata(file)


def _schema(path: str, footer: Any) -> pl.Schema:
    with reading(path, "Parquet"):
        if is_url(path):
            return pl.DataFrame(footer.schema.to_arrow_schema().empty_table()).schema
        return pl.scan_parquet(path, glob=False, hive_partitioning=False).collect_schema()


def _partitions(paths: Sequence[str], root: PathLike | None, stored: pl.Schema) -> Sequence[pl.DataFrame | None]:
    values = partition_values(list(paths), root)
    names = [name for name in values.columns if name not in stored]
    return list(project(values, names).iter_slices(1)) if names else [None] * len(paths)


class ParquetTable(Table):
    """`root` is the folder below which folder names give columns. `visit` reads up to `visit_bytes` at a time."""

    in_memory = False

    def __init__(self, paths: Sequence[str], *, visit_bytes: int, root: PathLike | None = None) -> None:
        footers = parallel.run(_footer, paths)
        filled = [place for place, (_stamp, footer) in enumerate(footers) if footer.num_columns] or [0]
        paths, footers = [paths[place] for place in filled], [footers[place] for place in filled]
        self.schema = _schema(paths[0], footers[0][1])
        for path, (_stamp, footer) in zip(paths, footers, strict=True):
            if not footer.schema.equals(footers[0][1].schema) or footer.metadata != footers[0][1].metadata:
                self.schema = widened(self.schema, path, _schema(path, footer))
        partitions = _partitions(paths, root, self.schema)
        if partitions[0] is not None:
            self.schema = pl.Schema({**self.schema, **partitions[0].schema})

        self._shards = [
            Shard(path, footer[0], part) for path, footer, part in zip(paths, footers, partitions, strict=True)
        ]
        groups = [[footer.row_group(group) for group in range(footer.num_row_groups)] for _stamp, footer in footers]
        self._group_rows = [[group.num_rows for group in own] for own in groups]
        self.rows = sum(map(sum, self._group_rows))
        self.row_bytes = max(1, sum(_decoded_bytes(group) for own in groups for group in own) // max(1, self.rows))
        self._visit_rows = max(1, visit_bytes // self.row_bytes)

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

    def read(self, columns: Sequence[str]) -> pl.DataFrame:
        return pl.concat(self.batches(columns))


def _decoded_bytes(group: Any) -> int:
    """Estimate a row group's size in memory. Its stored size says too little where values repeat."""
    chunks = [group.column(number) for number in range(group.num_columns)]
    return sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
