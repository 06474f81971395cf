"""Masks, with a bit for each row of a tile."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import emit
from simsearch.kernels.emit import INT64
from simsearch.kernels.jit import instruction
from simsearch.kernels.tile import TILE_SLOTS


@instruction
def lowest_bit(typing: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, given: builder.cttz(given[0], cgutils.true_bit)


@instruction
def bit_count(typing: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, given: builder.ctpop(given[0])


@instruction
def lanes_reaching(typing: Any, uppers: Any, least: Any) -> Any:
    """Return a bit for each of one query's upper bounds that is at least `least`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit.address(context, builder, uppers, arguments[0], [INT64(0)], INT64(TILE_SLOTS))
        bounds = emit.load(builder, pointer, ir.VectorType(ir.FloatType(), TILE_SLOTS))
        return builder.bitcast(builder.fcmp_ordered(">=", bounds, emit.splat(builder, arguments[1], TILE_SLOTS)), INT64)

    return types.int64(uppers, types.float32), generate
