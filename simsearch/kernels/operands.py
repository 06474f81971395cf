"""How a score kernel finds the rows of an operand, which is a matrix or `Picked` rows.

A matrix of a single row stands for every row.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import emit, lanes
from simsearch.kernels.jit import Array, frozen, instruction, kernel, one_row
from simsearch.kernels.lanes import LANES, LANES_TYPE

# Under this width it is quicker to walk down the columns than along each row.
NARROW = 7


class Picked(NamedTuple):
    """Some rows of one width, left where they lie. `np.asarray` copies them into a matrix."""

    values: Array  # a matrix of one long row
    starts: Array
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.width

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        matrix = np.empty(self.shape, self.values.dtype)
        _copy_rows(matrix.view(np.uint8), frozen(self.values[0].view(np.uint8)), self.starts * matrix.itemsize)
        return matrix


Operand: TypeAlias = Array | Picked


@kernel
def _copy_rows(out: Array, data: Array, starts: Array) -> None:
    for row in range(len(out)):
        source = data[starts[row] :]
        for byte in range(out.shape[1]):
            out[row, byte] = source[byte]


def as_operand(rows: Operand) -> Operand:
    """Return rows as the kernels take them."""
    return rows._replace(values=lanes.loadable(rows.values)) if isinstance(rows, Picked) else lanes.loadable(rows)


class _Rows:
    """Emits the addresses of an operand's rows."""

    def __init__(self, context: Any, builder: Any, operand_type: Any, operand: Any) -> None:
        self._context, self._builder, self._type = context, builder, operand_type
        if isinstance(operand_type, types.Array):
            self._matrix = operand
            self.count, self.width = emit.shape(context, builder, operand_type, operand)
            self.stride = builder.select(builder.icmp_signed(">", self.count, emit.INT64(1)), self.width, emit.INT64(0))
        else:
            self._matrix, self._starts, self.width = cgutils.unpack_tuple(builder, operand)
            (self.count,) = emit.shape(context, builder, operand_type[1], self._starts)
            self.stride = emit.INT64(-1)  # they have none

    def address(self, row: Any, column: Any, extent: Any) -> Any:
        context, builder = self._context, self._builder
        if isinstance(self._type, types.Array):
            start = builder.mul(row, self.stride)
        else:
            start = builder.load(emit.address(context, builder, self._type[1], self._starts, [row], emit.INT64(1)))
        place = [emit.INT64(0), builder.add(start, column)]
        return emit.address(context, builder, _matrix_type(self._type), self._matrix, place, extent)


def _matrix_type(operand_type: Any) -> Any:
    return operand_type if isinstance(operand_type, types.Array) else operand_type[0]


@instruction
def row_of(typing: Any, operand: Any, number: Any) -> Any:
    """Return that row as a matrix of one row."""
    matrix_type = _matrix_type(operand)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = _Rows(context, builder, operand, arguments[0])
        pointer = rows.address(arguments[1], emit.INT64(0), rows.width)
        return one_row(context, builder, matrix_type, pointer, rows.width)

    return (matrix_type(operand, types.int64), generate) if emit.is_contiguous(matrix_type) else None


@instruction
def load_down(typing: Any, operand: Any, first: Any, column: Any) -> Any:
    """Return that column of LANES rows from `first`. Lanes past the last row hold any number."""
    matrix_type = _matrix_type(operand)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows, (first_row, column_number) = _Rows(context, builder, operand, arguments[0]), arguments[1:]
        element = lanes.element_type(context, matrix_type)
        result = cgutils.alloca_once(builder, ir.VectorType(element, LANES))
        one_by_one, done = builder.append_basic_block(), builder.append_basic_block()

        # A shuffle needs its stride at compile time, so each has a case. Its load reaches into the row after the last.
        left = builder.sub(rows.count, first_row)
        is_inside = builder.icmp_signed(">", left, emit.INT64(LANES))
        is_inside = builder.or_(is_inside, builder.icmp_signed("==", rows.stride, emit.INT64(0)))
        extent = builder.select(is_inside, builder.mul(rows.stride, emit.INT64(LANES)), emit.INT64(1))
        pointer = rows.address(first_row, column_number, extent)
        cases = builder.switch(builder.select(is_inside, rows.stride, emit.INT64(-1)), one_by_one)
        for stride in range(NARROW):
            cases.add_case(emit.INT64(stride), case := builder.append_basic_block())
            builder.position_at_end(case)
            stretch = emit.load(builder, pointer, ir.VectorType(element, max(1, stride * LANES)))
            builder.store(emit.shuffle(builder, stretch, [number * stride for number in range(LANES)]), result)
            builder.branch(done)

        builder.position_at_end(one_by_one)
        with cgutils.for_range(builder, lanes.least(builder, left, emit.INT64(LANES))) as loop:
            row = builder.add(first_row, loop.index)
            number = emit.load(builder, rows.address(row, column_number, emit.INT64(1)), element)
            builder.store(builder.insert_element(builder.load(result), number, loop.index), result)
        builder.branch(done)
        builder.position_at_end(done)
        return lanes.widen(builder, builder.load(result), matrix_type.dtype)

    return (LANES_TYPE(operand, types.int64, types.int64), generate) if emit.is_contiguous(matrix_type) else None


@kernel
def clear_rows_with_nulls(valid: Array, bitmap: Array, first_bits: Array, widths: Array) -> None:
    """Set `valid[row]` to false where the row's stretch of an Arrow validity bitmap has a zero."""
    for row in range(len(valid)):
        if not valid[row] or widths[row] == 0:
            continue
        first, last = first_bits[row], first_bits[row] + widths[row] - 1
        before, after = (1 << (first & 7)) - 1, (0xFE << (last & 7)) & 0xFF
        if first >> 3 == last >> 3:
            bits = bitmap[first >> 3] | before | after
        else:
            bits = (bitmap[first >> 3] | before) & (bitmap[last >> 3] | after)
            for byte in bitmap[(first >> 3) + 1 : last >> 3]:
                bits &= byte
        valid[row] = bits == 0xFF
