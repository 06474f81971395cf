"""Labels: 1 or true is similar; -1, 0 or false is dissimilar; null is unlabelled."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import DataError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.vectors.arrays import as_numbers
from simsearch.vectors.arrow import as_chunked, is_arrow, valid_rows
from simsearch.vectors.base import Block, Vectors, VectorType

_EXPECTED = "should hold labels (1 or true for similar; -1, 0 or false for dissimilar)"


def label_type(name: str, arrow_type: pa.DataType) -> VectorType:
    kinds = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_null)
    if not any(is_kind(arrow_type) for is_kind in kinds):
        raise SchemaError(f"{name} {_EXPECTED}; found {arrow_type}")
    return VectorType(name, np.dtype(bool), 1)


def at_row(first_row: int | None, row: int) -> str:
    """Name a row for an error message, if it is known where the batch starts."""
    return "" if first_row is None else f" at row {first_row + row}"


class Labels(Vectors):
    """Labels, read like vectors of width 1 that are true for a similar pair. In a NumPy array, NaN is unlabelled."""

    row_bytes, copies = 1, False

    def __init__(self, name: str, value: Any, *, first_row: int | None = 0) -> None:
        self.first_row = first_row
        if is_arrow(value):
            column = as_chunked(value)
            self.type = label_type(name, column.type)
            self.shape: tuple[int, ...] = (len(column),)
            self._values: Any = column
        else:
            array = as_numbers(name, value)
            if array.dtype.kind not in "bfiu":
                raise SchemaError(f"{name} {_EXPECTED}; found {array.dtype}")
            self.type = VectorType(name, np.dtype(bool), 1, constant=array.ndim == 0)
            self.shape = array.shape
            self._values = array.reshape(-1)
        self.rows = math.prod(self.shape)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Labels":
        if self.rows in (1, math.prod(shape)):
            return self
        return Labels(self.type.name, np.broadcast_to(as_numbers("", self._values).reshape(self.shape), shape))

    def _numbers(self, start: int, stop: int) -> tuple[Array, Array | None]:
        values = self._values[start:stop]
        if isinstance(values, np.ndarray):
            return values, values == values if values.dtype.kind == "f" else None
        array = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        return as_numbers(self.type.name, array.to_numpy(zero_copy_only=False)), valid_rows(array)

    def block(self, start: int, stop: int) -> Block:
        numbers, valid = self._numbers(start, stop)
        similar = numbers == 1
        known = similar | (numbers == 0) | (numbers == -1)
        if valid is not None:
            known |= ~valid
        if not known.all():
            row = int(known.argmin())
            raise DataError(f"{self.type.name} {_EXPECTED}; found {numbers[row]}{at_row(self.first_row, start + row)}")
        return Block(similar.reshape(-1, 1), valid)

    def require_one_convention(self) -> None:
        """Refuse both 0 and -1, since one of them then means something other than dissimilar."""
        numbers, _valid = self._numbers(0, self.rows)
        zeros, minus_ones = numbers == 0, numbers == -1
        if zeros.any() and minus_ones.any():
            raise DataError(
                f"{self.type.name} holds both 0 (row {zeros.argmax()}) and -1 (row {minus_ones.argmax()}); "
                "use one of them for dissimilar pairs, and null for unlabelled ones"
            )


def read_labels(name: str, value: Any) -> tuple[Array, Array]:
    """Return `(similar, labelled)`, a boolean per row each, for a whole column."""
    labels = Labels(name, value)
    labels.require_one_convention()
    similar, labelled = labels.block(0, labels.rows)
    return similar[:, 0], np.ones(labels.rows, bool) if labelled is None else labelled
