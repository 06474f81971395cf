"""Vectors as a search holds them."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from simsearch import parallel
from simsearch.errors import DataError, LimitError, SchemaError, require_choice
from simsearch.kernels.checksums import NO_CHECKSUMS, check_rows
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import loadable
from simsearch.kernels.storing import store_rows
from simsearch.tables.exported import MOST_WIDTH
from simsearch.tables.parsing import PACKED_CHOICES
from simsearch.vectors import results
from simsearch.vectors.base import Block, Vectors, VectorType, at_row, block_spans

Metric = Literal["cosine", "dot"]
_FLOAT32 = np.dtype(np.float32)
_SMALL_UNSIGNED = frozenset(map(np.dtype, (np.uint8, np.uint16)))
_NEVER_CODES = frozenset(map(np.dtype, (np.int8, np.float16, np.float32)))  # no reader widens unsigned codes to these
_JUDGED_ROWS, _LEAST_CODES = 64, 8


class Rows:
    """Float32 vectors: of unit length under cosine, and zeros where undefined.

    Those of a mapped index are checked for damage as they are read. `take` checks just its rows, and `matrix` checks
    them all once. Code that scores a few rows reads `unchecked`, and passes each to `check` or `require_intact`.
    """

    __slots__ = ("checksums", "defined", "metric", "unchecked", "width")

    def __init__(self, matrix: Array, defined: Array, metric: Metric) -> None:
        self.unchecked, self.checksums = frozen(matrix), NO_CHECKSUMS
        self.defined, self.metric = frozen(defined), metric
        self.width: int = matrix.shape[1]  # 0 if nothing has told it yet

    @property
    def matrix(self) -> Array:
        return self.unchecked

    def check(self, rows: Array) -> None:
        """Raise `StorageError` if one of these rows of `unchecked` is damaged."""
        if len(self.checksums):
            check_rows(self.unchecked, self.checksums, rows)

    def __reduce__(self) -> tuple[object, ...]:
        return Rows, (self.matrix, self.defined, self.metric)

    def __len__(self) -> int:
        return len(self.defined)

    @property
    def undefined(self) -> int:
        return len(self) - int(np.count_nonzero(self.defined))

    @property
    def nbytes(self) -> int:
        """The memory that the rows need. Mapped vectors need none."""
        return int(self.defined.nbytes + (self.checksums.nbytes or self.unchecked.nbytes))

    def take(self, rows: Array | slice) -> "Rows":
        return Rows(np.ascontiguousarray(self.matrix[rows]), np.ascontiguousarray(self.defined[rows]), self.metric)

    def copy_into(self, out: Array, rows: Array) -> None:
        # NumPy would first copy all the floats if they are unaligned, as in a file, or under its default mode.
        self.unchecked.view(np.uint8).take(rows, axis=0, out=out.view(np.uint8), mode="clip")

    def release(self) -> None:
        """If the rows are mapped, give back the pages that reading `unchecked` has brought in."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an empty array for codes of these rows, which lies in a file if they do."""
        return results.allocate(shape, np.dtype(dtype))


def squared_lengths(matrix: Array) -> Array:
    """Sum in float64, where no float32 row overflows."""
    squares: Array = np.einsum("rw,rw->r", matrix, matrix, dtype=np.float64)
    return squares


def _allocate(rows: int, width: int) -> Array:
    return results.allocate((rows, width), _FLOAT32)


def require_width(vector_type: VectorType, width: int | None) -> None:
    if width and vector_type.width not in (None, width):
        raise SchemaError(f"{vector_type.name} should hold vectors of width {width}; found {vector_type.width}")


def _look_like_codes(block: Block) -> bool:
    """JSON and CSV lose the unsigned type. But codes lie around the middle of its range, and counts do not."""
    rows = block.matrix[np.isfinite(block.matrix).all(axis=1) & (True if block.valid is None else block.valid)]
    if not (len(rows) and rows.min() >= 0 and rows.max() < 2**32 and (rows % 1 == 0).all()):
        return False
    top = next(2**bits for bits in (8, 16, 32) if rows.max() < 2**bits)
    return bool(np.median(np.abs(rows.mean(axis=1) / top - 0.5)) < 0.12)


def refuse_codes(vectors: Vectors, width: int, first_row: int | None) -> None:
    """Unsigned codes all point the same way, so by cosine all would look alike. The first rows decide."""
    dtype, count = vectors.type.dtype, 0 if first_row else min(vectors.rows, _JUDGED_ROWS)
    may_be_widened = count and width >= _LEAST_CODES and dtype not in _NEVER_CODES
    if dtype in _SMALL_UNSIGNED or (
        may_be_widened and _look_like_codes(vectors.block_of_width(0, count, width, first_row=first_row))
    ):
        raise SchemaError(
            f"{vectors.type.name} holds unsigned whole numbers, which usually encode other numbers; "
            "when reading or parsing it, say how with ",
            *PACKED_CHOICES,
        )


def read_rows(
    vectors: Vectors,
    metric: Any = "cosine",
    *,
    width: int | None = None,
    first_row: int | None = 0,
    span: tuple[int, int] | None = None,
    allocate: Callable[[int, int], Array] = _allocate,
) -> Rows:
    """Convert a column, or a `span` of it. Every vector must have one width: `width`, or else that of the first."""
    require_choice("metric", metric, ("cosine", "dot"))
    name = vectors.type.name
    require_width(vectors.type, width)
    width = width or vectors.first_width() or 0
    if width > MOST_WIDTH:
        raise LimitError(f"{name} has vectors of width {width:,}; a search takes at most {MOST_WIDTH:,}")
    if metric == "cosine":
        refuse_codes(vectors, width, first_row)
    first, end = span or (0, vectors.rows)
    matrix, defined = allocate(end - first, width), np.empty(end - first, bool)
    defined.fill(width > 0)

    def convert(block_span: tuple[int, int]) -> None:
        start, stop = block_span
        block, own = vectors.block_of_width(start, stop, width, first_row=first_row), slice(start - first, stop - first)
        if block.valid is not None:
            defined[own] = block.valid
        too_large = store_rows(matrix[own], defined[own], loadable(block.matrix), metric == "cosine")
        if too_large >= 0:
            row = at_row(first_row, start + too_large)
            raise DataError(f"{name} has a number{row} that is too large for float32, which a search works in")

    if width and (span or vectors.rows == 1):
        convert((first, end))
    elif width and vectors.rows:
        parallel.run(convert, block_spans([vectors], vectors.rows))
    return Rows(matrix, defined, metric)


def read_plain_vector(value: object, metric: Metric, width: int) -> Rows | None:
    """Read one float32 query as `read_rows` would, in a fifth of the time. Return None for anything else."""
    if (
        type(value) is not np.ndarray
        or value.dtype != _FLOAT32
        or value.shape not in ((width,), (1, width))
        or not width
    ):
        return None
    matrix, defined = np.empty((1, width), _FLOAT32), np.empty(1, bool)
    defined[0] = True
    store_rows(matrix, defined, frozen(np.ascontiguousarray(value).reshape(1, width)), metric == "cosine")
    return Rows(matrix, defined, metric) if defined[0] else None


def report_undefined(name: str, count: int) -> None:
    if count:
        logging.getLogger("simsearch").warning(
            "%s has %s undefined %s (null, empty, not finite, or zero under cosine), which will match nothing",
            *(name, f"{count:,}", "row" if count == 1 else "rows"),
            extra={"undefined_rows": count},
        )
