"""Files that hold only a matrix: NumPy's .npy and TEXMEX's .fvecs."""

import os
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.kernels.jit import Array
from simsearch.search.rows import MOST_WIDTH
from simsearch.tables.batches import Batches, reading
from simsearch.tables.inputs import UNNAMED

_BATCH_BYTES = 8 << 20


def _open_matrix(file: str, shape: tuple[int, ...], read_rows: Callable[[int, int], Array]) -> Batches:
    rows, width = shape
    if width > MOST_WIDTH:
        raise LimitError(f"{file} holds vectors of width {width:,}, and the limit is {MOST_WIDTH:,}; is it transposed?")

    def frame(start: int, stop: int) -> pl.DataFrame:
        matrix = read_rows(start, stop)
        # A copy, so that no result depends on the file staying as it is.
        return pl.Series(UNNAMED, np.array(matrix, matrix.dtype.newbyteorder("="), order="C")).to_frame()

    def read() -> Iterator[pl.DataFrame]:
        step = max(1, _BATCH_BYTES // (4 * width))
        for start in range(0, rows, step):
            yield frame(start, start + step)

    return Batches(frame(0, 0).schema, read)


def open_npy(file: str) -> Batches:
    def mapped() -> Array:  # mapped anew for each batch, so that the pages read do not stay resident
        with reading(file, "a .npy file of numbers"):
            matrix: Array = np.lib.format.open_memmap(file, mode="r")
        return matrix[None] if matrix.ndim == 1 else matrix

    matrix = mapped()
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu" or matrix.dtype.itemsize > 8 or not matrix.shape[1]:
        raise SchemaError(f"{file} should hold a matrix of numbers; found {matrix.dtype} of shape {matrix.shape}")
    return _open_matrix(file, matrix.shape, lambda start, stop: mapped()[start:stop])


def open_fvecs(file: str) -> Batches:
    """Each row is its width as an int32, then that many float32."""
    with open(file, "rb") as stream:
        width = int.from_bytes(stream.read(4), "little", signed=True)
    row_bytes = 4 * (1 + width)
    if width < 1 or os.path.getsize(file) % row_bytes:
        raise StorageError(f"{file} is cut short, or is not .fvecs: its size does not fit rows of width {width}")

    def read_rows(start: int, stop: int) -> Array:
        words = np.fromfile(file, "<i4", (stop - start) * (1 + width), offset=start * row_bytes).reshape(-1, 1 + width)
        if (wrong := words[:, 0] != width).any():
            row = int(wrong.argmax())
            raise StorageError(
                f"{file} should hold vectors of width {width}; found {words[row, 0]} at row {start + row}"
            )
        return words[:, 1:].view("<f4")

    return _open_matrix(file, (os.path.getsize(file) // row_bytes, width), read_rows)
