"""Measures that multiply their operands by a weight matrix first, a cache-sized tile at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.kernels import product
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import loadable

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_TILE_BYTES = 288 << 10
_LEAST_TILE_ROWS = 16 * product.TILE_ROWS  # enough to pay for reading weights that outgrow the cache
# Float32 loses nothing to underflow in a row that reaches this.
_SMALLEST_SAFE = 1e-25


class LinearMap:
    """x @ weight + bias, with the weights laid out for the kernel on first use."""

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        self.depth, self.width = weight.shape
        self._weight, self._bias = weight, np.zeros(self.width, weight.dtype) if bias is None else bias
        peaks = np.maximum(np.abs(weight).max(axis=0), np.abs(self._bias))
        self.fits_float32 = bool(((peaks == 0) | ((peaks > _SMALLEST_SAFE) & (peaks < 1 / _SMALLEST_SAFE))).all())
        self._packed: dict[np.dtype[Any], tuple[Array, Array]] = {}

    def apply(self, matrix: Array, dtype: np.dtype[Any], doubtful: Array) -> Array:
        """Return the mapped rows, NaN if not finite. Mark in `doubtful` those that float32 may have spoiled."""
        if dtype not in self._packed:
            self._packed[dtype] = product.pack(np.vstack([self._weight, self._bias]), dtype)
        if matrix.dtype != dtype:
            matrix, stored = np.empty(matrix.shape, dtype), matrix
            product.convert(matrix, loadable(stored))
        mapped = np.empty((len(matrix), self.width), dtype)
        floors = (_SMALLEST_SAFE if dtype == _SINGLE else 0.0, 0.0)
        if product.multiply(mapped, doubtful, frozen(matrix), *self._packed[dtype], floors) and dtype == _DOUBLE:
            mapped[~np.isfinite(mapped).all(axis=1)] = np.nan
        return mapped


def fill_mapped(
    out: Array,
    operands: Sequence[Array],
    maps: Sequence[LinearMap | None],
    finish: Callable[..., None],
    dtype: np.dtype[Any],
) -> None:
    """Call `finish(out, *mapped operands)` tile by tile. An operand whose map is None is passed as it is.

    The products are in `dtype`. Rows that leave float32's range are done again in float64.
    """
    used = [linear for linear in maps if linear is not None]
    if not all(linear.fits_float32 for linear in used):
        dtype = _DOUBLE
    step = _TILE_BYTES // (max(max(linear.depth, linear.width) for linear in used) * dtype.itemsize)
    step = max(_LEAST_TILE_ROWS, step - step % product.TILE_ROWS)
    doubtful = np.zeros(len(out), bool)

    def mapped(position: int, start: int, stop: int) -> Array:
        linear, rows = maps[position], operands[position][start:stop]
        return rows if linear is None else linear.apply(rows, dtype, doubtful[start:stop])

    singles = {position: mapped(position, 0, 1) for position, matrix in enumerate(operands) if len(matrix) == 1}
    doubtful[:] = doubtful[0]
    for start in range(0, len(out), step):
        parallel.checkpoint()
        tiles = [singles[p] if p in singles else mapped(p, start, start + step) for p in range(len(operands))]
        finish(out[start : start + step], *tiles)

    if dtype == _SINGLE:
        again = np.flatnonzero(doubtful)
        for start in range(0, len(again), step):
            rows = again[start : start + step]
            part = out[rows]
            fill_mapped(part, [m[rows] if len(m) > 1 else m for m in operands], maps, finish, _DOUBLE)
            out[rows] = part
