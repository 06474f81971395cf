"""Measures that multiply their operands by a weight matrix first, a cache-sized tile at a time."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from simsearch import parallel
from simsearch.kernels import product, rowwise
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import loadable

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_NOTHING = frozen(np.empty(0, np.uint8))
_TILE_BYTES = 288 << 10
_LEAST_TILE_ROWS = 16 * product.TILE_ROWS  # enough to pay for reading weights that outgrow the cache
# Float32 loses nothing to underflow in a row that reaches this.
_SMALLEST_SAFE = 1e-25
# A result this much shorter than is usual for its input has lost too many digits to cancellation to give an angle.
_MOST_CANCELLATION = 0.1
# Outside these widths a triangular form saves too little, or takes too long to find.
_TRIANGULAR_WIDTHS = range(128, 1025)


class LinearMap:
    """x @ weight + bias, with the weights laid out for the kernel on first use."""

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        self.depth, self.width = len(weight), int(weight.shape[1])
        self._weight, self._bias = weight, np.zeros(self.width, weight.dtype) if bias is None else bias
        self._layouts: dict[np.dtype[Any], tuple[int, Array, Array, tuple[float, float]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._weight, self._bias)  # a layout suits only the CPU that it was made for

    @cached_property
    def fits_float32(self) -> bool:
        peaks = np.maximum(np.abs(self._weight).max(axis=0), np.abs(self._bias))
        return bool(((peaks == 0) | ((peaks > _SMALLEST_SAFE) & (peaks < 1 / _SMALLEST_SAFE))).all())

    def _for_float32(self, weight_and_bias: Array) -> tuple[Array, tuple[float, float]]:
        """Return the matrix to multiply by, and the floors under which `product.multiply` doubts a row."""
        return weight_and_bias, (_SMALLEST_SAFE, 0.0)

    def apply(
        self, matrix: Array, dtype: np.dtype[Any], doubtful: Array, soon: tuple[Array, Array] = (_NOTHING, _NOTHING)
    ) -> Array:
        """Return the mapped rows. Mark in `doubtful` those near the limits of `dtype`; in float64, NaN if past them."""
        if dtype not in self._layouts:
            stacked = np.vstack([self._weight, self._bias])
            stacked, floors = (
                self._for_float32(stacked) if dtype == _SINGLE else (stacked, (rowwise.SMALLEST_SAFE, 0.0))
            )
            self._layouts[dtype] = stacked.shape[1], *product.pack(stacked, dtype), floors
        width, panels, zero_rows, floors = self._layouts[dtype]
        if matrix.dtype != dtype:
            matrix, stored = np.empty(matrix.shape, dtype), matrix
            product.convert(matrix, loadable(stored))
        mapped = np.empty((len(matrix), width), dtype)
        if product.multiply(mapped, doubtful, frozen(matrix), panels, zero_rows, floors, soon) and dtype == _DOUBLE:
            mapped[~np.isfinite(mapped).all(axis=1)] = np.nan
        return mapped

    def in_float64(self, matrix: Array) -> Array:
        return self.apply(matrix, _DOUBLE, np.zeros(len(matrix), bool))


class AnglePreservingMap(LinearMap):
    """The same map up to a rotation, which is all that a cosine needs.

    Any matrix is L @ Q, for a triangular L and a Q that keeps lengths and angles. Multiplying by L is half the work.
    """

    def _for_float32(self, weight_and_bias: Array) -> tuple[Array, tuple[float, float]]:
        if self.depth in _TRIANGULAR_WIDTHS and 2 * self.width >= self.depth:
            weight_and_bias = np.transpose(np.linalg.qr(weight_and_bias.T.astype(np.float64), mode="r"))
        bias_norm, weight_norm = (
            math.sqrt(np.square(part, dtype=_DOUBLE).sum()) for part in (self._bias, self._weight)
        )
        usual_gain = weight_norm / math.sqrt(self.depth)
        return weight_and_bias, (_SMALLEST_SAFE + _MOST_CANCELLATION * bias_norm, _MOST_CANCELLATION * usual_gain)

    def apply(
        self, matrix: Array, dtype: np.dtype[Any], doubtful: Array, soon: tuple[Array, Array] = (_NOTHING, _NOTHING)
    ) -> Array:
        if dtype == _SINGLE:
            return super().apply(matrix, dtype, doubtful, soon)
        mapped = super().apply(matrix, dtype, doubtful := np.zeros(len(matrix), bool), soon)
        if len(rows := np.flatnonzero(doubtful)):  # near float64's limits; scaling by a power of two keeps angles
            x = np.column_stack([matrix[rows].astype(dtype), np.full(len(rows), float(self._bias.any()))])
            with np.errstate(all="ignore"):
                x = np.ldexp(x, -np.frexp(np.abs(x).max(axis=1, keepdims=True))[1])
            mapped[rows] = self._with_bias_as_input.in_float64(x)
        return mapped

    @cached_property
    def _with_bias_as_input(self) -> LinearMap:
        return LinearMap(np.vstack([self._weight, self._bias]))


def keep(out: Array, mapped: Array) -> None:
    """The `finish` whose result is the mapped rows."""
    with np.errstate(over="ignore", under="ignore"):
        out[:] = mapped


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
    if dtype == _SINGLE and not all(linear.fits_float32 for linear in used):
        dtype = _DOUBLE
    step = _TILE_BYTES // (max(max(linear.depth, linear.width) for linear in used) * dtype.itemsize)
    step = max(_LEAST_TILE_ROWS, step - step % product.TILE_ROWS)
    doubtful = np.zeros(len(out), bool)

    raw = [frozen(matrix.view(np.uint8)) for matrix in operands]
    as_it_is = raw[maps.index(None)] if None in maps else _NOTHING

    def mapped(position: int, start: int, stop: int) -> Array:
        linear, rows = maps[position], operands[position][start:stop]
        if linear is None:
            return rows
        # What is read next: this operand's next tile, and this tile of one that goes to `finish` as it is.
        soon = raw[position][stop : stop + step].ravel(), as_it_is[start:stop].ravel()
        return linear.apply(rows, dtype, doubtful[start:stop], soon)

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
