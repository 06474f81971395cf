"""Vectors along the last axis of an array."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.vectors.arrow import ArrowVectors, as_chunked, is_arrow, no_vectors
from simsearch.vectors.base import Block, Vectors, VectorType


def as_numbers(name: str, value: Any) -> Array:
    """Return an array of floats or integers, with NaN for None and for masked elements."""
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(value.dtype if value.dtype.kind == "f" else np.float32), np.nan)
    if hasattr(value, "detach"):  # a PyTorch tensor, which NumPy refuses if it has a gradient, or is bfloat16
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())  # unpacks rows that are arrays
        if array.dtype == object:
            if any(isinstance(element, str | bytes) for element in array.flat):
                raise TypeError("found text")
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise SchemaError(f"{name} should be numbers in rows of one width: {error}") from None
    return array


class ArrayVectors(Vectors):
    """An array's vectors, in C order. Anything but a plain matrix is gathered a block at a time."""

    def __init__(self, name: str, value: Any) -> None:
        array = as_numbers(name, value)
        if array.dtype.kind not in "fiu" or array.dtype.itemsize > 8 or array.ndim == 0:
            raise no_vectors(name, array.dtype if array.ndim else repr(value))
        self.shape, width = array.shape[:-1], array.shape[-1]
        self.type = VectorType(name, array.dtype.newbyteorder("="), width, constant=array.ndim == 1)
        self.rows = math.prod(self.shape)
        self.row_bytes = width * array.itemsize
        self.copies = not (array.flags.c_contiguous and array.dtype.isnative)
        self.array = array.reshape(self.rows, width) if array.flags.c_contiguous or array.ndim == 1 else array

    def broadcast_to(self, shape: tuple[int, ...]) -> "ArrayVectors":
        width = self.array.shape[-1]
        return ArrayVectors(self.type.name, np.broadcast_to(self.array.reshape(*self.shape, width), (*shape, width)))

    def block(self, start: int, stop: int) -> Block:
        rows = slice(start, stop) if self.array.ndim == 2 else np.unravel_index(np.arange(start, stop), self.shape)
        matrix = np.ascontiguousarray(self.array[rows], self.type.dtype)
        return Block(matrix, None if self.type.width else np.zeros(stop - start, bool))


def constant_vector(value: Any) -> ArrayVectors:
    """Read one vector, given flat or as a single row."""
    name = "the constant vector"
    array = np.array(as_numbers(name, value))  # a copy, since it is kept
    if array.ndim != 1 and array.shape[:-1] != (1,):
        found = f"shape {array.shape}" if array.ndim else repr(value)
        raise SchemaError(f"an operand should be a column or one constant vector; found {found}")
    return ArrayVectors(name, array.reshape(-1))


def as_vectors(name: str, value: Any) -> ArrowVectors | ArrayVectors:
    """Read a column of vectors (Polars, Arrow, pandas), or else an array."""
    if is_arrow(value) and len(getattr(value, "shape", (0,))) == 1:
        try:
            column = as_chunked(value)
        except pa.ArrowException as error:
            raise no_vectors(name, error) from None
        is_one_vector = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        return ArrayVectors(name, column) if is_one_vector else ArrowVectors(name, column)
    try:
        return ArrayVectors(name, value)
    except SchemaError as error:
        with suppress(pa.ArrowException, SchemaError, TypeError, OverflowError):
            return ArrowVectors(name, pa.array(value))  # some rows are None or empty, or they differ in width
        raise error
