"""Sixteen float64 numbers as one value, for kernels that walk along a row.

Rows of every dtype load into lanes, so float16 and integers need no widened copy, and no product of float32 numbers
overflows or rounds. Lanes are added in an order fixed here, so a sum of such products is the same on every CPU.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

from simsearch.kernels import cpu, emit
from simsearch.kernels.jit import Array, frozen, instruction

LANES = 16
CACHE_LINE = 64
AHEAD_BYTES = 4096
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_HALF_BITS = np.dtype([("float16", np.uint16)])


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Lanes")


LANES_TYPE = _LanesType()
register_model(_LanesType)(lambda manager, lanes_type: models.PrimitiveModel(manager, lanes_type, _VECTOR))


def loadable(matrix: Array) -> Array:
    """Return a C-contiguous matrix as `load` takes it. Numba has no float16, so that travels as a record of bits."""
    if matrix.dtype.char == "e":
        matrix = matrix.view(_HALF_BITS) if cpu.converts_float16() else matrix.astype(np.float32)
    return frozen(matrix)


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """Emit the conversion of stored elements to lanes."""
    if isinstance(dtype, types.Integer):
        return (builder.sitofp if dtype.signed else builder.uitofp)(stored, _VECTOR)
    if isinstance(dtype, types.Record):
        stored = builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES))
    return stored if dtype == types.float64 else builder.fpext(stored, _VECTOR)


def least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def first_lanes(builder: Any, kept: Any, count: int) -> Any:
    """Emit a mask of `count` lanes, of which the first `kept` are set."""
    numbers = ir.Constant(ir.VectorType(emit.INT32, count), list(range(count)))
    return builder.icmp_signed("<", numbers, emit.splat(builder, builder.trunc(kept, emit.INT32), count))


def prefetch(builder: Any, pointer: Any, *, level: int = 1) -> None:
    """Emit a request for a line of memory, into that level of the cache."""
    for_reading, locality, as_data = map(emit.INT32, (0, 4 - level, 1))
    operands = [builder.bitcast(pointer, emit.BYTE.as_pointer()), for_reading, locality, as_data]
    emit.call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)


def _access(
    context: Any,
    builder: Any,
    matrix_type: Any,
    place: Any,
    count: int,
    whole: Callable[..., Any],
    partial: Callable[..., Any],
) -> None:
    """Emit `whole(pointer)`, or `partial(pointer, mask)` where the row ends inside the lanes."""
    matrix, row, start = place
    width = emit.shape(context, builder, matrix_type, matrix)[1]
    left = builder.sub(width, start)
    is_whole = builder.icmp_signed(">=", left, emit.INT64(count))
    extent = builder.select(is_whole, emit.INT64(count), left)
    pointer = emit.address(context, builder, matrix_type, matrix, [row, start], extent)
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            whole(pointer)
        with otherwise:
            partial(pointer, first_lanes(builder, left, count))


def element_type(context: Any, matrix_type: Any) -> Any:
    return context.get_data_type(types.uint16 if isinstance(matrix_type.dtype, types.Record) else matrix_type.dtype)


def load_stored(context: Any, builder: Any, matrix_type: Any, place: Any, count: int) -> Any:
    """Emit a load of `count` stored elements from `(matrix, row, start)`, with zeros past the row's end."""
    stored = ir.VectorType(element_type(context, matrix_type), count)
    result = cgutils.alloca_once(builder, stored)
    masked = f"llvm.masked.load.{emit.vector_suffix(stored)}.p0"

    def partial(pointer: Any, mask: Any) -> None:
        builder.store(emit.call(builder, masked, stored, [pointer, emit.INT32(1), mask, stored(None)]), result)

    def whole(pointer: Any) -> None:
        builder.store(emit.load(builder, pointer, stored), result)

    _access(context, builder, matrix_type, place, count, whole, partial)
    return builder.load(result)


@instruction
def load(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """Return `matrix[row, start:start + LANES]`, with zeros past the row's end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return widen(builder, load_stored(context, builder, matrix, arguments, LANES), matrix.dtype)

    return (LANES_TYPE(matrix, types.int64, types.int64), generate) if emit.is_contiguous(matrix) else None


@instruction
def store(typing: Any, matrix: Any, row: Any, start: Any, lanes: Any) -> Any:
    """Round into `matrix[row, start:start + LANES]`, stopping at the row's end. Integers must be whole already."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored, value = ir.VectorType(context.get_data_type(matrix.dtype), LANES), arguments[3]
        if isinstance(matrix.dtype, types.Integer):
            value = builder.trunc(builder.fptosi(value, ir.VectorType(emit.INT32, LANES)), stored)
        elif matrix.dtype != types.float64:
            value = builder.fptrunc(value, stored)
        masked = f"llvm.masked.store.{emit.vector_suffix(stored)}.p0"

        def partial(pointer: Any, mask: Any) -> None:
            emit.call(builder, masked, ir.VoidType(), [value, pointer, emit.INT32(1), mask])

        _access(
            context, builder, matrix, arguments[:3], LANES, lambda pointer: emit.store(builder, value, pointer), partial
        )

    usable = emit.is_contiguous(matrix) and matrix.mutable
    return (types.void(matrix, types.int64, types.int64, LANES_TYPE), generate) if usable else None


@instruction
def store_past_cache(typing: Any, matrix: Any, row: Any, start: Any, lanes: Any) -> Any:
    """Like `store`, but without first reading the memory that it overwrites. Call `finish_stores` after the last.

    The lanes must all lie within the row, and start on a cache line.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored, value = ir.VectorType(context.get_data_type(matrix.dtype), LANES), arguments[3]
        value = value if matrix.dtype == types.float64 else builder.fptrunc(value, stored)
        pointer = emit.address(context, builder, matrix, arguments[0], arguments[1:3], emit.INT64(LANES))
        write = builder.store(value, builder.bitcast(pointer, stored.as_pointer()), align=CACHE_LINE)
        write.set_metadata("nontemporal", builder.module.add_metadata([emit.INT32(1)]))

    return types.void(matrix, types.int64, types.int64, LANES_TYPE), generate


@instruction
def finish_stores(typing: Any) -> Any:
    """Make what `store_past_cache` wrote visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@instruction
def read_ahead(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """Ask for the memory a little past `matrix[row, start]`, since the CPU's own guess stops at each page's end.

    This is a hint, which cannot fault past the end of the matrix.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit.address(context, builder, matrix, arguments[0], arguments[1:], emit.INT64(0))
        first_byte = builder.bitcast(pointer, emit.BYTE.as_pointer())
        lanes_bytes = LANES * context.get_abi_sizeof(context.get_data_type(matrix.dtype))
        for distance in range(AHEAD_BYTES, AHEAD_BYTES + lanes_bytes, CACHE_LINE):
            prefetch(builder, builder.gep(first_byte, [emit.INT64(distance)]))

    return types.void(matrix, types.int64, types.int64), generate


@instruction
def full(typing: Any, number: Any) -> Any:
    """Return the number in every lane."""
    return LANES_TYPE(types.float64), lambda context, builder, signature, given: emit.splat(builder, given[0], LANES)


def _lanewise(arity: int, generate: Callable[..., Any]) -> Any:
    return LANES_TYPE(*[LANES_TYPE] * arity), lambda context, builder, signature, arguments: generate(
        builder, *arguments
    )


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *lanes: emit.call(builder, f"llvm.{name}.{emit.vector_suffix(_VECTOR)}", _VECTOR, lanes)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@instruction
def add_product(typing: Any, x: Any, y: Any, total: Any) -> Any:
    """Return `x * y + total`."""
    return _lanewise(3, _llvm("fmuladd"))


@instruction
def magnitude(typing: Any, x: Any) -> Any:
    return _lanewise(1, _llvm("fabs"))


@instruction
def nearest_whole(typing: Any, x: Any) -> Any:
    return _lanewise(1, _llvm("rint"))


@instruction
def larger(typing: Any, x: Any, y: Any) -> Any:
    return _lanewise(2, _larger)


@instruction
def root(typing: Any, x: Any) -> Any:
    return _lanewise(1, _llvm("sqrt"))


@instruction
def if_less(typing: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` where x < y, and `otherwise` in the other lanes, which include those with a NaN."""
    return _lanewise(4, lambda builder, x, y, *choices: builder.select(builder.fcmp_ordered("<", x, y), *choices))


@instruction
def has_nan(typing: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("uno", *arguments * 2), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(LANES_TYPE), generate


@instruction
def lane(typing: Any, x: Any, number: Any) -> Any:
    return types.float64(LANES_TYPE, types.int64), lambda context, builder, signature, given: builder.extract_element(
        *given
    )


@instruction
def with_lane(typing: Any, x: Any, value: Any, number: Any) -> Any:
    signature = LANES_TYPE(LANES_TYPE, types.float64, types.int64)
    return signature, lambda context, builder, signature, given: builder.insert_element(*given)


def _folding(combine: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (lanes,) = arguments
        while (count := lanes.type.count) > 1:
            halves = range(count // 2), range(count // 2, count)
            lanes = combine(builder, *[emit.shuffle(builder, lanes, half) for half in halves])
        return builder.extract_element(lanes, emit.INT32(0))

    return types.float64(LANES_TYPE), generate


@instruction
def total(typing: Any, lanes: Any) -> Any:
    return _folding(ir.IRBuilder.fadd)


@instruction
def largest(typing: Any, lanes: Any) -> Any:
    return _folding(_larger)


def _define_operator(operation: Callable[..., Any], generate: Callable[..., Any]) -> None:
    type_callable(operation)(lambda typing: lambda x, y: LANES_TYPE if x == y == LANES_TYPE else None)
    lower_builtin(operation, _LanesType, _LanesType)(_lanewise(2, generate)[1])


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.iadd, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
