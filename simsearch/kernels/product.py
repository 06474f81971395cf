"""Rows times a weight matrix.

BLAS is no substitute: its thread count belongs to the whole process, and its sums depend on how many rows it is given.
Here each output is one chain of multiply-adds in the order of the inputs, whatever the batch.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit
from simsearch.kernels.jit import Array, frozen, helper, instruction, kernel
from simsearch.kernels.lanes import CACHE_LINE, LANES, first_lanes, least, load, prefetch, store
from simsearch.kernels.rowwise import peak, products

TILE_ROWS = 6


def _panel_bytes() -> int:
    """Return the width of a tile whose sums stay in registers: 24 of them with AVX-512 or NEON, 12 with AVX2."""
    return 256 if "avx512f" in cpu.features() else 64


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an empty array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def pack(weight_and_bias: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Cut a matrix, whose last row is the bias, into panels of columns. Also return the zero rows atop each panel."""
    depth, width = weight_and_bias.shape
    columns = _panel_bytes() // dtype.itemsize
    padded = np.pad(weight_and_bias, [(0, 0), (0, -width % columns)])
    panels = aligned((padded.shape[1] // columns, depth, columns), dtype)
    panels[...] = padded.reshape(depth, -1, columns).transpose(1, 0, 2)
    zero_rows = panels.any(axis=2).argmax(axis=1)
    zero_rows[0] = 0  # one panel reads the whole input row, so that a NaN in it shows
    return frozen(panels), frozen(zero_rows)


@instruction
def _tile(typing: Any, out: Any, x: Any, row: Any, panels: Any, panel: Any, first: Any, soon: Any) -> Any:
    """Write one panel's columns for TILE_ROWS rows from `row`, leaving out the inputs before `first`.

    Meanwhile ask for memory that is needed soon. `soon` is two addresses, each followed by its bytes for each input.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out_value, x_value, first_row, panels_value, panel_number, first_input, wanted = arguments
        wanted = cgutils.unpack_tuple(builder, wanted)
        columns = _panel_bytes() * 8 // x.dtype.bitwidth
        vector = ir.VectorType(context.get_data_type(x.dtype), columns)
        suffix, one = emit.vector_suffix(vector), emit.INT64(1)
        count, depth = emit.shape(context, builder, x, x_value)
        width = emit.shape(context, builder, out, out_value)[1]

        def weights(index: Any) -> Any:
            place = [panel_number, index, emit.INT64(0)]
            pointer = emit.address(context, builder, panels, panels_value, place, emit.INT64(columns))
            return emit.load(builder, pointer, vector)

        # Past the end, the last row is done again.
        rows = [
            least(builder, builder.add(first_row, emit.INT64(step)), builder.sub(count, one))
            for step in range(TILE_ROWS)
        ]
        inputs = [emit.address(context, builder, x, x_value, [each, emit.INT64(0)], depth) for each in rows]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, depth, start=first_input) as loop:
            for address, stride in wanted[:2], wanted[2:]:
                ahead = builder.add(address, builder.mul(stride, loop.index))
                prefetch(builder, builder.inttoptr(ahead, emit.BYTE.as_pointer()))
            line = weights(loop.index)
            for start, total in zip(inputs, sums, strict=True):
                factor = emit.splat(builder, builder.load(builder.gep(start, [loop.index])), columns)
                terms = [factor, line, builder.load(total)]
                builder.store(emit.call(builder, f"llvm.fmuladd.{suffix}", vector, terms), total)

        first_column = builder.mul(panel_number, emit.INT64(columns))
        kept = least(builder, builder.sub(width, first_column), emit.INT64(columns))
        mask, bias = first_lanes(builder, kept, columns), weights(depth)
        for each, total in zip(rows, sums, strict=True):
            pointer = emit.address(context, builder, out, out_value, [each, first_column], kept)
            stored = [builder.fadd(builder.load(total), bias), pointer, emit.INT32(1), mask]
            emit.call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), stored)

    usable = out.dtype == x.dtype == panels.dtype and all(map(emit.is_contiguous, (out, x, panels)))
    signature = types.void(out, x, types.int64, panels, types.int64, types.int64, types.UniTuple(types.int64, 4))
    return (signature, generate) if usable else None


@kernel
def convert(out: Array, x: Array) -> None:
    for row in range(len(x)):
        for start in range(0, x.shape[1], LANES):
            store(out, row, start, load(x, row, start))


@helper
def _norm(matrix: Array, row: int) -> float:
    return math.sqrt(products(matrix, row, matrix, row, 1.0, 1.0)[1])


@kernel
def multiply(out: Array, doubtful: Array, x: Array, panels: Array, zero_rows: Array, floors: Any, soon: Any) -> int:
    """Write `x @ weight + bias`. Mark and count the rows that are not finite, or whose size is under a floor.

    The floor is `floors[0]` plus `floors[1]` times the input row's norm. `soon` is two stretches of bytes that the
    caller reads next, which come into the cache while the multipliers are busy.
    """
    depth, steps = x.shape[1], x.shape[1] * len(panels) * -(-len(x) // TILE_ROWS)
    one, other = np.int64(soon[0].ctypes.data), np.int64(soon[1].ctypes.data)
    one_stride, other_stride = -(-len(soon[0]) // steps), -(-len(soon[1]) // steps)
    for panel in range(len(panels)):
        for row in range(0, len(x), TILE_ROWS):
            _tile(out, x, row, panels, panel, zero_rows[panel], (one, one_stride, other, other_stride))
            one, other = one + one_stride * depth, other + other_stride * depth
    count = 0
    for row in range(len(x)):
        if floors[1]:
            sound = floors[0] + floors[1] * _norm(x, row) <= _norm(out, row) < math.inf
        else:
            sound = floors[0] <= peak(out, row)
        if not sound:
            doubtful[row] = True
            count += 1
    return count
