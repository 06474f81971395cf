"""Labels: 1 or true is similar; -1, 0 or false is dissimilar; null is unlabelled."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import DataError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.vectors.arrays import as_numbers
from simsearch.vectors.arrow import as_chunked, bits, contiguous, is_arrow, numbers_of, valid_rows
from simsearch.vectors.base import Block, Vectors, VectorType, at_row

_EXPECTED = "should hold labels (1 or true for similar; -1, 0 or false for dissimilar)"


def no_labels(name: str, found: object) -> SchemaError:
    return SchemaError(f"{name} {_EXPECTED}; found {found}")


def label_type(name: str, arrow_type: pa.DataType) -> VectorType:
    kinds = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_null)
    if not any(is_kind(arrow_type) for is_kind in kinds):
        raise no_labels(name, arrow_type)
    return VectorType(name, np.dtype(bool), 1)


class Labels(Vectors):
    """Labels, read like vectors of width 1 that are true for a similar pair. In a NumPy array, NaN is unlabelled."""

    row_bytes, copies = 1, False

    def __init__(self, name: str, value: Any, *, first_row: int | None = 0) -> None:
        self.first_row = first_row
        if is_arrow(value):
            column = as_chunked(value)
            self.type = label_type(name, column.type)
            self.shape = (len(column),)
            self._values: Any = column
        else:
            array = as_numbers(name, value)
            if array.dtype.kind not in "bfiu":
                raise no_labels(name, array.dtype)
            self.type = VectorType(name, np.dtype(bool), 1, constant=array.ndim == 0)
            self.shape = array.shape
            self._values = array.reshape(-1)
        self.rows = math.prod(self.shape)

    def broadcast_to(self, shape: tuple[int, ...]) -> "Labels":
        numbers, valid = self._numbers(0, self.rows)
        numbers = numbers if valid is None else np.where(valid, numbers, np.nan)
        return Labels(self.type.name, np.broadcast_to(numbers.reshape(self.shape), shape))

    def _numbers(self, start: int, stop: int) -> tuple[Array, Array | None]:
        values = self._values[start:stop]
        if isinstance(values, np.ndarray):
            return values, values == values if values.dtype.kind == "f" else None
        array = contiguous(values)
        valid = valid_rows(array)
        if array.null_count == len(array):
            return np.zeros(len(array), bool), valid
        return bits(array, 1) if pa.types.is_boolean(array.type) else numbers_of(array), valid

    def block(self, start: int, stop: int) -> Block:
        numbers, valid = self._numbers(start, stop)
        if numbers.dtype == bool:
            return Block(np.ascontiguousarray(numbers).reshape(-1, 1), valid)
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
        numbers, valid = self._numbers(0, self.rows)
        if numbers.dtype.kind in "bu":
            return
        zeros, minus_ones = numbers == 0, numbers == -1
        if valid is not None:
            zeros, minus_ones = zeros & valid, minus_ones & valid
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
