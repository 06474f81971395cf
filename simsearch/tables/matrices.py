"""Files of bare arrays: NumPy's, safetensors, and those of the nearest-neighbour benchmarks."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.kernels.jit import Array
from simsearch.tables.blocks import UNNAMED, frame_of
from simsearch.tables.exported import MOST_WIDTH
from simsearch.tables.source import Batches
from simsearch.tables.store import reading

_BATCH_BYTES = 8 << 20
_ELEMENTS = {".fvecs": "<f4", ".bvecs": "u1", ".fbin": "<f4", ".i8bin": "i1", ".u8bin": "u1"}


def _column(name: str, array: Array) -> pl.Series:
    """Copy, so that no result depends on the file staying as it is."""
    return pl.Series(name, np.array(array, array.dtype.newbyteorder("="), order="C"))


def _open_matrix(file: str, read_rows: Callable[[int, int], Array], rows: int) -> Batches:
    empty = read_rows(0, 0)
    if empty.ndim != 2 or empty.dtype.kind not in "fiu" or empty.dtype.itemsize > 8 or not empty.shape[1]:
        shape = (rows, *empty.shape[1:])
        raise SchemaError(f"{file} should hold a matrix of numbers; found {empty.dtype} of shape {shape}")
    if (width := empty.shape[1]) > MOST_WIDTH:
        raise LimitError(f"{file} holds vectors of width {width:,}, and the limit is {MOST_WIDTH:,}; is it transposed?")

    def read(_numbered: bool) -> Iterator[pl.DataFrame]:
        step = max(1, _BATCH_BYTES // (4 * width))
        for start in range(0, rows, step):
            with reading(file, "a matrix"):
                batch = _column(UNNAMED, read_rows(start, min(start + step, rows))).to_frame()
            yield batch

    return Batches(_column(UNNAMED, empty).to_frame().schema, read)


def open_npy(file: str) -> Batches:
    def mapped() -> Array:  # mapped anew for each batch, so that the pages read do not stay resident
        return np.atleast_2d(np.lib.format.open_memmap(file, mode="r"))

    return _open_matrix(file, lambda start, stop: mapped()[start:stop], len(mapped()))


def open_vecs(file: str) -> Batches:
    """Each row is its width as an int32, then that many numbers."""
    with open(file, "rb") as stream:
        width, size = int.from_bytes(stream.read(4), "little", signed=True), os.path.getsize(file)
    element = np.dtype(_ELEMENTS[Path(file).suffix.lower()])
    if width < 1 or size % (4 + width * element.itemsize):
        raise StorageError(f"{file} is cut short, or has another format: its size does not fit rows of width {width}")
    row_type = np.dtype([("width", "<i4"), ("vector", element, (width,))])

    def read_rows(start: int, stop: int) -> Array:
        rows = np.fromfile(file, row_type, stop - start, offset=start * row_type.itemsize)
        if (wrong := rows["width"] != width).any():
            found = f"{rows['width'][wrong][0]} at row {start + wrong.argmax()}"
            raise StorageError(f"{file} should hold vectors of width {width}; found {found}")
        return np.asarray(rows["vector"])

    return _open_matrix(file, read_rows, size // row_type.itemsize)


def open_bin(file: str) -> Batches:
    """The number of rows and their width, each as a uint32, and then the matrix."""
    rows, width = np.fromfile(file, "<u4", 2).tolist()
    element = np.dtype(_ELEMENTS[Path(file).suffix.lower()])
    if os.path.getsize(file) != 8 + rows * width * element.itemsize:
        raise StorageError(f"{file} is cut short, or has another format: its size does not fit {rows} rows of {width}")
    return _open_matrix(file, lambda start, stop: np.memmap(file, element, "r", 8, (rows, width))[start:stop], rows)


def _open_arrays(file: str, arrays: Mapping[str, Array]) -> Batches:
    """A single array is the matrix. Several are the columns of a table, such as ids beside their vectors."""
    if len(arrays) == 1:
        matrix = np.atleast_2d(next(iter(arrays.values())))
        return _open_matrix(file, lambda start, stop: matrix[start:stop], len(matrix))
    if len({array.shape[:1] for array in arrays.values()}) != 1 or any(a.ndim not in (1, 2) for a in arrays.values()):
        shapes = ", ".join(f"{name!r} {array.shape}" for name, array in arrays.items())
        raise SchemaError(f"{file} should hold one matrix, or arrays with as many rows each; found {shapes or 'none'}")
    frame = frame_of(_column(name, array) for name, array in arrays.items())
    return Batches(frame.schema, lambda _numbered: iter([frame]))


def open_npz(file: str) -> Batches:
    with open(file, "rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
        if {"format", "shape", "data"} <= arrays.keys():
            raise SchemaError(f"{file} holds a SciPy sparse matrix; save its .toarray() with np.save")
        return _open_arrays(file, dict(arrays))


def open_safetensors(file: str) -> Batches:
    import safetensors

    def as_array(dtype: str, shape: list[int], data: bytes) -> Any:
        if dtype == "BF16":  # which NumPy lacks
            return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
        return np.frombuffer(data, "?" if dtype == "BOOL" else f"<{dtype[0].lower()}{int(dtype[1:]) // 8}").reshape(
            shape
        )

    try:
        tensors = safetensors.deserialize(Path(file).read_bytes())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    return _open_arrays(file, {name: as_array(**tensor) for name, tensor in sorted(tensors)})
