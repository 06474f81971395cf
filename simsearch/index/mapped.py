"""Vectors that stay in a file: writing them a stretch at a time, and checking each row as it is read back."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from simsearch import parallel
from simsearch.index import flat
from simsearch.kernels.checksums import check_rows, fill_checksums
from simsearch.kernels.jit import Array, frozen
from simsearch.search.rows import Metric, Rows

STRETCH_BYTES = 8 << 20  # how much is copied at once; a smaller array is not worth a file
_FEW_ROWS = 16  # so few are read as a search would, and stay mapped
_LARGEST_PAGE = 2 << 20


def map_file(file: IO[bytes], *, writable: bool = False, scattered: bool = False) -> Array:
    """Return a file's bytes. They stay valid after it is closed, replaced or deleted."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    if scattered and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # or each row that is not cached would bring its neighbours from the disk
    return np.frombuffer(mapping, np.uint8)


def release(array: Array, start: int = 0, stop: int | None = None) -> None:
    """Unmap the pages around these bytes of an array's file, if it has one. The system keeps them if it has room."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, memoryview) and isinstance(base.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        first = start - start % _LARGEST_PAGE
        base.obj.madvise(mmap.MADV_DONTNEED, first, (len(base) if stop is None else stop + _LARGEST_PAGE) - first)


def scratch_file(folder: Path) -> IO[bytes]:
    """Return a file that vanishes with the process. The usual temporary folder is often small, or held in memory."""
    return tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None)


def stretch_rows(width: int) -> int:
    return max(1, STRETCH_BYTES // (4 * width or 1))


def check_all(matrix: Array, checksums: Array) -> None:
    def check(span: tuple[int, int]) -> None:
        check_rows(matrix, checksums, np.arange(*span))

    parallel.run(check, parallel.spans(len(matrix), stretch_rows(matrix.shape[1])))


class RowFacts(NamedTuple):
    """What a file of vectors does not say about its rows."""

    defined: Array
    checksums: Array


class MappedRows(Rows):
    """Rows in a file of `folder`. It is mapped twice: for a search's scattered reads, and for passes over many rows."""

    def __init__(self, file: IO[bytes], facts: RowFacts, metric: Metric, folder: Path) -> None:
        self._scattered = map_file(file, scattered=True)
        super().__init__(flat.open_in_place(self._scattered), facts.defined, metric)
        self.checksums, self.folder = frozen(facts.checksums), folder
        self._image = map_file(file)
        self._in_order = frozen(flat.open_in_place(self._image))
        self._all_checked = False
        self._allocated: WeakValueDictionary[int, Array] = WeakValueDictionary()

    @property
    def matrix(self) -> Array:
        if not self._all_checked:
            check_all(self._in_order, self.checksums)
            self._all_checked = True
        return self._in_order

    def take(self, rows: Array | slice) -> Rows:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        defined = self.defined[rows]  # which also refuses a row that is not there
        matrix = np.empty((len(rows), self.width), np.float32)
        self.copy_into(matrix, rows)
        return Rows(matrix, defined, self.metric)

    def copy_into(self, out: Array, rows: Array) -> None:
        rows = np.array(rows, np.int64)
        if len(rows) <= _FEW_ROWS:
            self.check(rows)
            out[:] = self.unchecked[rows]
            return
        order, row_bytes = np.argsort(rows, kind="stable"), 4 * self.width
        stretches = rows[order] // stretch_rows(self.width)
        for places in np.split(order, np.flatnonzero(np.diff(stretches)) + 1):
            stretch = rows[places]
            check_rows(self._in_order, self.checksums, stretch)
            out.view(np.uint8)[places] = self._in_order.view(np.uint8)[stretch]  # unaligned floats copy slowly
            release(self._image, int(stretch[0]) * row_bytes, flat.byte_count(int(stretch[-1]) + 1, self.width))
        for array in list(self._allocated.values()):
            release(array)

    def release(self) -> None:
        release(self._scattered)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an array for codes of these rows. A large one lies in a file too, and is released as rows are read."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < STRETCH_BYTES:
            return np.zeros(shape, dtype)
        with scratch_file(self.folder) as file:
            for start in range(0, size, STRETCH_BYTES):  # on a full disk, filling a sparse file would be a crash
                file.write(bytes(min(STRETCH_BYTES, size - start)))
            file.flush()
            content = map_file(file, writable=True)
        self._allocated[id(content)] = content
        return content.view(dtype).reshape(shape)


def in_stretches(parts: Sequence[tuple[Rows, Array]]) -> Iterator[Rows]:
    """Yield the chosen rows of each part, which must be ascending, a few megabytes at a time."""
    for rows, chosen in parts:
        for span in parallel.spans(len(chosen), stretch_rows(rows.width)):
            yield rows.take(slice(*span) if len(chosen) == len(rows) else chosen[slice(*span)])


def write_rows(file: IO[bytes], stretches: Iterable[Rows], width: int) -> RowFacts:
    """Write a FAISS flat index. `width` is 0 if only the rows can tell; any before it is known are zeros."""
    count, defined, checksums = 0, [np.empty(0, bool)], [np.empty(0, np.uint32)]
    for rows in stretches:
        width = width or rows.width
        defined.append(rows.defined)
        checksums.append(np.empty(len(rows), np.uint32))
        fill_checksums(checksums[-1], rows.matrix)
        file.seek(flat.byte_count(count, width))
        file.write(rows.matrix.reshape(-1).data)
        count += len(rows)
    file.truncate(flat.byte_count(count, width))
    file.seek(0)
    file.write(flat.header(count, width))
    file.flush()
    return RowFacts(np.concatenate(defined), np.concatenate(checksums))


def gather_rows(parts: Sequence[tuple[Rows, Array]], width: int) -> Rows:
    """Copy the chosen rows of each part, in order, into a new FAISS index in memory."""
    matrix, start = flat.allocate(sum(len(chosen) for _rows, chosen in parts), width), 0
    for rows, chosen in parts:
        copies = matrix[start : start + len(chosen)]
        if rows.width:
            rows.copy_into(copies, chosen)
        else:
            copies.fill(0)  # undefined rows, from before any vector had told the width
        start += len(chosen)
    return Rows(matrix, np.concatenate([rows.defined[chosen] for rows, chosen in parts]), parts[0][0].metric)


def spill_rows(parts: Sequence[tuple[Rows, Array]], width: int, folder: Path) -> Rows:
    """Like `gather_rows`, but into a temporary file."""
    with scratch_file(folder) as file:
        return MappedRows(file, write_rows(file, in_stretches(parts), width), parts[0][0].metric, folder)
