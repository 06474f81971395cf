"""Rows spilled by cell. Neighbouring cells form a bucket that fits in memory, and a row is written once per bucket.

Each block of a table writes one piece per bucket and role. A part for the search driver is some of a bucket's pieces.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import polars as pl
import xxhash

from simsearch import parallel
from simsearch.errors import Option, StorageError
from simsearch.jobs.parts import Part
from simsearch.kernels.jit import Array
from simsearch.pairing.cells import Cells
from simsearch.pairing.sides import LastLoaded, VectorBlock
from simsearch.search.keyed_rows import Arrange, KeyedRows
from simsearch.search.kmeans import kmeans, nearest_centroids
from simsearch.search.rows import Metric, Rows
from simsearch.tables import store
from simsearch.vectors.results import allocate

HOME, VISITING = 0, 1  # a row's role in a bucket: its own cell is there, or only cells that it visits
_FILES_PER_BLOCK = 4  # so that several threads can write
_WRITTEN_BYTES = 1 << 20  # at a time, which stays in the cache from gathering to writing
_BRANCHES = 4


def buckets_of_cells(centroids: Array, sizes: Array, most_rows: int) -> Array:
    """Return each cell's bucket. Cells near each other share one, so that a row visits few buckets."""

    def nearby_first(cells: Array) -> Array:
        if sizes[cells].sum() <= most_rows / 2 or len(cells) <= 4 * _BRANCHES:
            return cells
        own = Rows(centroids[cells], np.ones(len(cells), bool), "cosine")
        labels = nearest_centroids(kmeans(own, _BRANCHES), own).row
        if not labels.any():
            return cells
        return np.concatenate([nearby_first(cells[labels == label]) for label in np.unique(labels)])

    order, buckets = nearby_first(np.arange(len(sizes))), np.empty(len(sizes), np.int64)
    count = -(-sizes.sum() // most_rows)
    buckets[order] = (np.cumsum(sizes[order]) - sizes[order] / 2) * count // (sizes.sum() + 1)
    return buckets


def spill_block(block: VectorBlock, cells: Cells, buckets: Array, visiting: bool, path: str) -> Part:
    """Assign one block's rows to cells, and write its pieces. Return what is needed to find them."""
    loaded = block.load()
    rows, own_cells = loaded.rows, cells.of(loaded.rows, visiting=visiting)
    own_buckets = np.where(own_cells < 0, -1, buckets[own_cells])
    members, columns = np.nonzero(own_cells >= 0)
    visited = own_buckets[members, columns]
    # A piece's kind is twice its bucket plus its role. Sorting by kind and row also brings repeats together.
    entries = np.sort((2 * visited + (visited != own_buckets[members, 0])) << 32 | members)
    kinds, members = np.divmod(entries[np.diff(entries, prepend=-1) != 0], 1 << 32)
    kinds, starts = np.unique(kinds, return_index=True)
    pieces = np.split(members, starts[1:])
    offsets, key_bytes, checksums = np.zeros((3, len(kinds)), np.uint64)

    def write(file_number: int) -> None:
        step = max(1, _WRITTEN_BYTES // rows.matrix[:1].nbytes)
        with store.create_file(f"{path}-{file_number}.rows") as file:
            for number in range(file_number, len(kinds), _FILES_PER_BLOCK):
                piece, digest, offsets[number] = pieces[number], xxhash.xxh3_64(), file.tell()
                keys = b"" if loaded.keys is None else loaded.keys[piece].write_ipc(None).getvalue()
                in_bucket = np.where(own_buckets[piece] == kinds[number] // 2, own_cells[piece], np.int32(-1))
                vectors = (rows.matrix.take(piece[at : at + step], axis=0).data for at in range(0, len(piece), step))
                for content in chain(vectors, [in_bucket.data, memoryview(keys)]):
                    digest.update(content)
                    file.write(content)
                key_bytes[number], checksums[number] = len(keys), digest.intdigest()

    parallel.run(write, range(min(_FILES_PER_BLOCK, len(kinds))))
    return {
        "rows": members.astype(np.uint32),
        "pieces": np.stack([kinds.astype(np.uint64), starts.astype(np.uint64), offsets, key_bytes, checksums], axis=1),
        "layout": np.array([rows.width, rows.matrix.itemsize, own_cells.shape[1], rows.metric == "cosine"]),
        "undefined": np.array(rows.undefined),
    }


class Piece(NamedTuple):
    path: str
    rows: int
    offset: int
    key_bytes: int
    checksum: int


@dataclass(frozen=True, eq=False)
class BucketPart:
    numbers: Array = field(repr=False)
    pieces: Sequence[Piece]
    layout: Sequence[int]  # as `spill_block` returns it
    arrange: Arrange
    last_loaded: LastLoaded
    options = MappingProxyType[str, object]({})

    def load(self) -> KeyedRows:
        return self.last_loaded.get(self, self._read)

    def _read(self) -> KeyedRows:
        width, itemsize, visits, is_cosine = self.layout
        stops = np.cumsum([piece.rows for piece in self.pieces]).tolist()
        matrix, cells = allocate((stops[-1], width), np.dtype(f"f{itemsize}")), np.empty((stops[-1], visits), np.int32)

        def read(number: int) -> pl.DataFrame | None:
            piece, digest, keys = self.pieces[number], xxhash.xxh3_64(), bytearray(self.pieces[number].key_bytes)
            own = slice(stops[number] - piece.rows, stops[number])
            if not store.info(piece.path).is_file:
                raise StorageError(
                    f"this machine does not see {piece.path}; give a ", Option("work_dir"), " that every worker shares"
                )
            with store.open_file(piece.path) as file:
                file.seek(piece.offset)
                for target in (matrix[own].data.cast("B"), cells[own].data.cast("B"), memoryview(keys)):
                    digest.update(target[: file.readinto(target) if len(target) else 0])
            if digest.intdigest() != piece.checksum:
                raise StorageError(f"{piece.path} is damaged; delete the job's parts, and run it again")
            return pl.read_ipc(io.BytesIO(keys)) if keys else None

        keys = [frame for frame in parallel.run(read, range(len(stops))) if frame is not None]
        metric: Metric = "cosine" if is_cosine else "dot"
        rows = Rows(matrix, np.ones(len(matrix), bool), metric)
        return KeyedRows(rows, pl.concat(keys) if keys else None, self.arrange, cells)


class SpilledTable:
    """Gathers what `spill_block` returns, block after block, into parts of at most `most_rows`."""

    def __init__(self, arrange: Arrange, most_rows: int) -> None:
        self._arrange, self._most_rows = arrange, most_rows
        self._runs: dict[int, list[list[tuple[Array, Piece]]]] = {}
        self._layout: list[int] = []

    def add(self, block: VectorBlock, path: str, part: Part) -> None:
        self._layout, pieces = part["layout"].tolist(), part["pieces"].tolist()
        numbers = np.split(part["rows"] + np.uint32(block.start), [start for _kind, start, *_rest in pieces[1:]])
        for number, (kind, _start, *where) in enumerate(pieces):
            runs, own = self._runs.setdefault(kind, []), numbers[number]
            if not runs or sum(piece.rows for _numbers, piece in runs[-1]) + len(own) > self._most_rows:
                runs.append([])
            runs[-1].append((own, Piece(f"{path}-{number % _FILES_PER_BLOCK}.rows", len(own), *where)))

    def parts(self, bucket: int, role: int, last_loaded: LastLoaded) -> list[BucketPart]:
        return [
            BucketPart(
                np.concatenate([own for own, _piece in run]),
                [piece for _own, piece in run],
                self._layout,
                self._arrange,
                last_loaded,
            )
            for run in self._runs.get(2 * bucket + role, [])
        ]
