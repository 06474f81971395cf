"""Small pieces of LLVM code that the intrinsics share."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def call(builder: Any, name: str, returns: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def vector_suffix(vector: Any) -> str:
    """Return how LLVM spells a vector type in an intrinsic's name."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def pick(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Return these lanes of the two vectors, which are numbered as one."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def shuffle(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    return pick(builder, vector, vector, lanes)


def splat(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, INT32(0))
    return shuffle(builder, single, [0] * count)


def shape(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return cgutils.unpack_tuple(builder, context.make_array(array_type)(context, builder, array).shape)


def address(context: Any, builder: Any, array_type: Any, array: Any, indices: Sequence[Any], extent: Any) -> Any:
    """Point at `array[indices]`. With NUMBA_BOUNDSCHECK set, check that `extent` elements from there are inside."""
    struct = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, struct, list(indices))
    if context.enable_boundscheck:
        item_size = INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        distance = builder.sub(builder.ptrtoint(pointer, INT64), builder.ptrtoint(struct.data, INT64))
        first = builder.sdiv(distance, item_size)
        outside = builder.or_(
            builder.icmp_signed("<", first, INT64(0)),
            builder.icmp_signed(">", builder.add(first, extent), struct.nitems),
        )
        with builder.if_then(outside, likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("a vector instruction is out of bounds",))
    return pointer


def load(builder: Any, pointer: Any, loaded_type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, loaded_type.as_pointer()), align=1)


def store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def is_contiguous(array_type: Any) -> bool:
    return isinstance(array_type, types.Array) and array_type.layout == "C"


def multiply_add(builder: Any, x: Any, y: Any, total: Any) -> Any:
    return call(builder, f"llvm.fmuladd.{vector_suffix(x.type)}", x.type, [x, y, total])
