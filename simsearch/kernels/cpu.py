"""What the CPU that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a lesser one."""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

from simsearch.kernels import emit
from simsearch.kernels.jit import compile_target

_BYTE_PRODUCT = """
define i32 @product(<16 x i8> %x, <16 x i8> %y) {
  %wide_x = sext <16 x i8> %x to <16 x i32>
  %wide_y = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %wide_x, %wide_y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def _is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


@cache
def features() -> frozenset[str]:
    triple, name, flags = compile_target()
    listed = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if _is_arm():  # a CPU's name can imply features that are not listed, so see what LLVM makes of a dot product
        machine = binding.Target.from_triple(triple).create_target_machine(name, flags)
        if "sdot" in machine.emit_assembly(binding.parse_assembly(_BYTE_PRODUCT)):
            listed.add("dotprod")
    return frozenset(listed)


def converts_float16() -> bool:
    return "f16c" in features() or _is_arm()


def _as_bytes(builder: Any, *vectors: Any) -> list[Any]:
    return [builder.bitcast(words, ir.VectorType(emit.BYTE, 4 * words.type.count)) for words in vectors]


def vpdpbusd(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return emit.call(builder, name, sums.type, [sums, unsigned, signed])  # newer LLVMs turn the words to bytes


def _vpmaddubsw(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    pairs_type = ir.VectorType(ir.IntType(16), 16)
    pairs = emit.call(builder, "llvm.x86.avx2.pmadd.ub.sw", pairs_type, _as_bytes(builder, unsigned, signed))
    return builder.add(sums, emit.call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, [pairs, pairs_type([1] * 16)]))


def _sdot(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, [sums, *_as_bytes(builder, x, y)])


class InstructionSet(NamedTuple):
    """A way to multiply a query's bytes by those of several rows."""

    feature: str
    accumulate: Callable[..., Any]  # adds four byte products to each lane
    lanes: int
    most_sums: int  # how many vectors of sums the registers hold, beside the operands
    most_row_vectors: int
    query_levels: int
    query_offset: int  # added to a query's codes where the instruction takes them unsigned


_INSTRUCTION_SETS = (
    InstructionSet("avx512vnni", vpdpbusd, 16, most_sums=24, most_row_vectors=4, query_levels=127, query_offset=128),
    InstructionSet("avxvnni", vpdpbusd, 8, most_sums=12, most_row_vectors=2, query_levels=127, query_offset=128),
    # vpmaddubsw saturates at 16 bits, which two products of 7-bit queries cannot reach.
    InstructionSet("avx2", _vpmaddubsw, 8, most_sums=8, most_row_vectors=4, query_levels=63, query_offset=64),
    InstructionSet("dotprod", _sdot, 4, most_sums=24, most_row_vectors=4, query_levels=127, query_offset=0),
)


@cache
def instruction_set() -> InstructionSet | None:
    return next((candidate for candidate in _INSTRUCTION_SETS if candidate.feature in features()), None)
