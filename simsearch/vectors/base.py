"""What every source of vectors offers: a type that is known up front, and blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from simsearch import parallel
from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array

# A view costs nothing, so it can be long enough to hide Python's overhead. A copy should stay in the cache.
VIEW_BYTES, COPY_BYTES = 16 << 20, 1 << 20
MOST_BLOCK_ROWS = 1 << 17
WORTH_A_THREAD_BYTES = 3 << 20


class VectorType(NamedTuple):
    """What a schema says about an operand."""

    name: str  # as error messages call it: "column 'a'"
    dtype: np.dtype[Any]
    width: int | None  # None where only the rows can tell
    constant: bool = False


def score_dtype(types: Sequence[VectorType]) -> np.dtype[Any]:
    """Return float64 if a column is float64, else float32. Constants count only when there is no column."""
    deciding = [vector_type for vector_type in types if not vector_type.constant] or types
    return np.dtype(np.float64 if any(vector_type.dtype == np.float64 for vector_type in deciding) else np.float32)


class Block(NamedTuple):
    """Rows of one width. What `matrix` holds in a row that is not valid is arbitrary."""

    matrix: Array  # C-contiguous, and never written to
    valid: Array | None = None  # false for a null or empty row, or one with a null element; None if all are valid

    @property
    def widths(self) -> Array:
        return np.broadcast_to(self.matrix.shape[1], len(self.matrix))

    def take(self, rows: Array) -> Array:
        return self.matrix[rows] if len(self.matrix) > 1 else self.matrix


class RaggedBlock(NamedTuple):
    """Rows of a List column that differ in width."""

    values: Array
    starts: Array
    widths: Array
    valid: Array | None

    def take(self, rows: Array) -> Array:
        """Return valid rows that share a width, as a matrix."""
        matrix: Array = sliding_window_view(self.values, int(self.widths[rows[0]]))[self.starts[rows]]
        return matrix


class Vectors(ABC):
    """A column of vectors, from any source."""

    type: VectorType
    rows: int
    row_bytes: int  # on average
    copies: bool  # whether reading a block converts it

    @abstractmethod
    def block(self, start: int, stop: int) -> Block | RaggedBlock:
        """Return the rows from `start` to `stop`."""

    def edges(self) -> list[int]:
        """Return the rows that a block should not span."""
        return []

    def first_width(self) -> int | None:
        """Return the width of the first vector; None if the column holds none, and its type does not say."""
        return self.type.width

    def block_of_width(self, start: int, stop: int, width: int) -> Block:
        """Like `block`, for callers that need one width throughout."""
        block = self.block(start, stop)
        if isinstance(block, Block) and block.matrix.shape[1] == width:
            return block
        wrong = np.flatnonzero((block.widths != width) & (True if block.valid is None else block.valid))
        if len(wrong):
            found = f"{block.widths[wrong[0]]} at row {start + wrong[0]}"
            raise SchemaError(f"{self.type.name} should hold vectors of width {width}; found {found}")
        return Block(np.zeros((stop - start, width), self.type.dtype), np.zeros(stop - start, bool))


def block_spans(columns: Sequence[Vectors], rows: int) -> list[tuple[int, int]]:
    """Cut `rows` rows of these columns into the (start, stop) of blocks, which make good tasks for the pool."""
    whole = [column for column in columns if column.rows == rows]
    row_bytes = max(1, sum(column.row_bytes for column in whole))
    limit = COPY_BYTES if any(column.copies for column in whole) else VIEW_BYTES
    share = max(WORTH_A_THREAD_BYTES // max(row_bytes, 256), -(-rows // parallel.thread_count()))
    most = max(1, min(limit // row_bytes, MOST_BLOCK_ROWS, share))
    edges = sorted({0, rows}.union(*[column.edges() for column in whole]))
    return [
        (edge + start, edge + stop)
        for edge, next_edge in pairwise(edges)
        for start, stop in parallel.spans(next_edge - edge, most)
    ]
