"""Totals of sixteen rows at once.

Adding up one row's lanes is a long chain of shuffles, which is most of the work on a narrow row. A sheet collects the
lanes of sixteen rows, and adds them up together in the order that `lanes.total` uses.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import emit
from simsearch.kernels.jit import instruction
from simsearch.kernels.lanes import LANES, LANES_TYPE

_HALF = LANES // 2
_LINE = ir.VectorType(ir.DoubleType(), _HALF)
_SHEET = types.CPointer(types.float64)


def _line(builder: Any, sheet: Any, number: Any) -> Any:
    return builder.gep(builder.bitcast(sheet, _LINE.as_pointer()), [number])


@instruction
def new_sheet(typing: Any, count: Any) -> Any:
    """Return a sheet on the stack, for the caller to `put` the first `count` lines on. The others hold zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lines = cgutils.alloca_once(builder, _LINE, LANES)
        with cgutils.for_range(builder, emit.INT64(LANES), start=arguments[0]) as loop:
            builder.store(_LINE(None), _line(builder, lines, loop.index))
        return builder.bitcast(lines, ir.DoubleType().as_pointer())

    return _SHEET(types.int64), generate


@instruction
def put(typing: Any, sheet: Any, number: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        halves = [emit.shuffle(builder, arguments[2], range(start, start + _HALF)) for start in (0, _HALF)]
        builder.store(builder.fadd(*halves), _line(builder, *arguments[:2]))

    return types.void(_SHEET, types.int64, LANES_TYPE), generate


@instruction
def totals(typing: Any, sheet: Any) -> Any:
    """Return each line's total, in the lane of its number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lines = [builder.load(_line(builder, arguments[0], emit.INT64(number))) for number in range(LANES)]
        half = _HALF
        while half := half // 2:  # two lines become one, in which each row has half as many partial sums
            lower = [lane for lane in range(LANES) if not lane & half]
            upper = [lane + half for lane in lower]
            pairs = zip(lines[::2], lines[1::2], strict=True)
            lines = [builder.fadd(emit.pick(builder, x, y, lower), emit.pick(builder, x, y, upper)) for x, y in pairs]
        return emit.pick(builder, lines[0], lines[1], list(range(LANES)))

    return LANES_TYPE(_SHEET), generate
