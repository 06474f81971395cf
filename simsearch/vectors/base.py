"""What every source of vectors offers: a type that is known up front, and blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.kernels.operands import Operand, Picked

# A view costs nothing, so it can be long enough to hide Python's overhead. A copy should stay in the cache.
VIEW_BYTES, COPY_BYTES = 32 << 20, 4 << 20
MOST_BLOCK_ROWS = 1 << 17
WORTH_A_THREAD_BYTES = 8 << 20
LEAST_ROW_BYTES = 64  # a narrower row takes as long to score
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class VectorType(NamedTuple):
    """What a schema says about an operand."""

    name: str  # as error messages call it: "column 'a'"
    dtype: np.dtype[Any]
    width: int | None  # None where only the rows can tell
    constant: bool = False


def score_dtype(types: Sequence[VectorType]) -> np.dtype[Any]:
    """Return float64 if a column is float64, else float32. Constants count only when there is no column."""
    deciding = [vector_type for vector_type in types if not vector_type.constant] or types
    return _FLOAT64 if any(vector_type.dtype == _FLOAT64 for vector_type in deciding) else _FLOAT32


class Block(NamedTuple):
    """Rows of one width. What `matrix` holds in a row that is not valid is arbitrary."""

    matrix: Array  # C-contiguous, and never written to
    valid: Array | None = None  # false for a null or empty row, or one with a null element; None if all are valid

    @property
    def widths(self) -> Array:
        return np.broadcast_to(self.matrix.shape[1], len(self.matrix))

    def pick(self, rows: Array) -> Operand:
        """Return these rows. A block of one row stands for all."""
        count, width = self.matrix.shape
        return Picked(self.matrix.reshape(1, -1), rows * width, width) if count > 1 else self.matrix


class RaggedBlock(NamedTuple):
    """Rows of a List column that are not evenly spaced, because some are null or differ in width."""

    values: Array
    starts: Array
    widths: Array
    valid: Array

    def pick(self, rows: Array) -> Operand:
        """Return these rows, which are valid and share a width."""
        return Picked(self.values[None], self.starts[rows], int(self.widths[rows[0]]))


class Vectors(ABC):
    """A column of vectors, from any source."""

    type: VectorType
    rows: int
    shape: tuple[int, ...]  # of the rows, which lie along several axes in some arrays
    row_bytes: int  # on average
    copies: bool  # whether reading a block converts it

    @abstractmethod
    def block(self, start: int, stop: int) -> Block | RaggedBlock:
        """Return the rows from `start` to `stop`."""

    def broadcast_to(self, shape: tuple[int, ...]) -> "Vectors":
        """Repeat the rows as NumPy would, to fill a larger shape."""
        raise SchemaError(f"{self.type.name} is a column, which cannot broadcast to {shape}; make it a NumPy array")

    def edges(self) -> list[int]:
        """Return the rows that a block should not span."""
        return []

    def first_width(self) -> int | None:
        """Return the width of the first vector; None if the column holds none, and its type does not say."""
        return self.type.width

    def block_of_width(self, start: int, stop: int, width: int, *, first_row: int | None = 0) -> Block:
        """Like `block`, for callers that need one width throughout."""
        block = self.block(start, stop)
        if isinstance(block, Block) and block.matrix.shape[1] == width:
            return block
        valid = np.ones(stop - start, bool) if block.valid is None else block.valid
        if len(wrong := np.flatnonzero(valid & (block.widths != width))):
            found = f"{block.widths[wrong[0]]}{at_row(first_row, start + wrong[0])}"
            raise SchemaError(f"{self.type.name} should hold vectors of width {width}; found {found}")
        if not valid.any():
            return Block(np.zeros((stop - start, width), self.type.dtype), valid)
        return Block(np.asarray(block.pick(np.where(valid, np.arange(stop - start), valid.argmax()))), valid)


def at_row(first_row: int | None, row: int) -> str:
    """Name a row for an error message, if it is known where the batch starts."""
    return "" if first_row is None else f" at row {first_row + row}"


def block_spans(columns: Sequence[Vectors], rows: int, cost: int = 0) -> list[tuple[int, int]]:
    """Cut `rows` rows of these columns into the (start, stop) of blocks, which make good tasks for the pool.

    `cost` is how many bytes could be read in the time that one row takes, for work that is more than reading.
    """
    whole = [column for column in columns if column.rows == rows]
    row_bytes = max(1, sum([column.row_bytes for column in whole]))
    inner_edges = [edge for column in whole for edge in column.edges()]
    worth_a_thread = max(WORTH_A_THREAD_BYTES // max(row_bytes, cost, LEAST_ROW_BYTES), 1)
    if 0 < rows <= worth_a_thread and not inner_edges:
        return [(0, rows)]
    limit = COPY_BYTES if any(column.copies for column in whole) else VIEW_BYTES
    share = max(worth_a_thread, -(-rows // parallel.thread_count()))
    most = max(1, min(limit // row_bytes, MOST_BLOCK_ROWS, share))
    edges = sorted({0, rows, *inner_edges})
    return [
        (edge + start, edge + stop)
        for edge, next_edge in pairwise(edges)
        for start, stop in parallel.spans(next_edge - edge, most)
    ]
