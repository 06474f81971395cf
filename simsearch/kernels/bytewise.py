"""Products of 8-bit rows, in integer arithmetic. The sums are those of the float64 lanes, and come sooner."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import emit
from simsearch.kernels.jit import instruction
from simsearch.kernels.lanes import AHEAD_BYTES, LANES, LANES_TYPE, load_stored, prefetch

_STEP = 4 * LANES
_WIDEST = 2**31 // 255**2 * LANES // 2  # no int32 sum overflows in a row this wide


def _both_bytes(a: Any, b: Any) -> bool:
    return {a.dtype, b.dtype} <= {types.int8, types.uint8}


@instruction
def are_bytes(typing: Any, a: Any, b: Any) -> Any:
    """Say whether `byte_product_lanes` may be called. For other dtypes, what this guards is compiled away."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _both_bytes(a, b):
            return cgutils.false_bit
        return builder.icmp_signed("<=", emit.shape(context, builder, a, arguments[0])[1], emit.INT64(_WIDEST))

    return types.boolean(a, b), generate


@instruction
def byte_product_lanes(typing: Any, a: Any, b: Any) -> Any:
    """Return lanes whose totals are x·y, x·x and y·y, for x = a[0] and y = b[0]."""
    returns = types.UniTuple(LANES_TYPE, 3)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _both_bytes(a, b):
            return context.get_constant_null(returns)

        def load(matrix_type: Any, matrix: Any, start: Any) -> Any:
            pointer = emit.address(context, builder, matrix_type, matrix, [emit.INT64(0), start], emit.INT64(0))
            prefetch(builder, builder.gep(pointer, [emit.INT64(AHEAD_BYTES)]))
            return load_stored(context, builder, matrix_type, [matrix, emit.INT64(0), start], _STEP)

        def widen(matrix_type: Any, stored: Any) -> Any:
            extend = builder.sext if matrix_type.dtype.signed else builder.zext
            return extend(stored, ir.VectorType(emit.INT32, _STEP))

        def add_neighbours(vector: Any) -> Any:
            return builder.add(*[emit.shuffle(builder, vector, range(odd, vector.type.count, 2)) for odd in (0, 1)])

        sums = [cgutils.alloca_once_value(builder, ir.VectorType(emit.INT32, _STEP // 2)(None)) for _ in range(3)]
        width = emit.shape(context, builder, a, arguments[0])[1]
        with cgutils.for_range_slice(builder, emit.INT64(0), width, emit.INT64(_STEP)) as (start, _number):
            x, y = load(a, arguments[0], start), load(b, arguments[1], start)
            x, y = widen(a, x), widen(b, y)  # only after the loads' branches does LLVM see a 16-bit multiply
            for total, factors in zip(sums, [(x, y), (x, x), (y, y)], strict=True):
                builder.store(builder.add(builder.load(total), add_neighbours(builder.mul(*factors))), total)
        halves = [[emit.shuffle(builder, builder.load(s), range(h, h + LANES)) for h in (0, LANES)] for s in sums]
        lanes = [builder.sitofp(builder.add(*pair), context.get_value_type(LANES_TYPE)) for pair in halves]
        return context.make_tuple(builder, returns, lanes)

    return returns(a, b), generate
