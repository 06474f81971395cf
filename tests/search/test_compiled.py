"""What the kernels compile to, and the private parts of Numba that `kernels.jit` relies on."""

import platform
import re

import numba
import numpy as np
import pytest

from simsearch.kernels import cpu, jit, tile

MULTIPLY = re.compile(r"\b(vpdpbusd|vpmaddubsw|sdot)\b")
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qdv]\d+\b.*\[sp\b")


def innermost_loops(assembly):
    """Yield each stretch of code from a label to a jump back to it, with no label in between."""
    for label, block in re.findall(r"^(\.?LBB\w+):(.*?)(?=^\.?LBB\w+:|\Z)", assembly, re.MULTILINE | re.DOTALL):
        if back := re.search(rf"{re.escape(label)}\b", block):
            yield block[: back.end()]


@pytest.mark.skipif(cpu.instruction_set() is None, reason="needs the int8 screen")
@pytest.mark.parametrize("name", ["wide_tile", "panel_tile", "wide_leading_tile"])
def test_a_tile_keeps_its_sums_in_registers(name):
    emitted, matrix, numbers = getattr(tile, name), np.zeros((8, 64), np.float32), np.zeros(8, np.int64)
    operands = np.zeros((4, 64, 16), np.float32), 0, 4, matrix, numbers, 0, 6, matrix[0]
    options = (8, 30, numbers) if "leading" in name else (matrix, numbers, -1, 0, 0)
    caller = numba.njit(lambda operands, options: emitted(operands, *options), boundscheck=False)
    caller(operands, options)
    loops = [loop for loop in innermost_loops(caller.inspect_asm(caller.signatures[0])) if MULTIPLY.search(loop)]
    assert loops
    for loop in loops:
        assert not VECTOR_ON_STACK.search(loop), loop


def test_the_spill_check_sees_a_spill():
    for spill in "vmovdqa64 %zmm3, 64(%rsp)", "vpdpbusd (%rsp), %ymm1, %ymm2", "str q7, [sp, #16]":
        (loop,) = innermost_loops(f".LBB0_1:\n\t{spill}\n\tjne .LBB0_1\n\tret\n.LBB0_2:\n\tret\n")
        assert VECTOR_ON_STACK.search(loop)


@pytest.mark.skipif(platform.machine() not in ("arm64", "aarch64"), reason="needs an ARM CPU")
@pytest.mark.parametrize(("name", "has_dot"), [("neoverse-n1", True), ("apple-m1", True), ("cortex-a72", False)])
def test_an_arm_cpu_is_known_to_have_sdot_by_its_name(name, has_dot, monkeypatch):
    monkeypatch.setattr(cpu, "compile_target", lambda: (jit.compile_target()[0], name, ""))
    assert ("dotprod" in cpu.features.__wrapped__()) == has_dot


def test_the_compile_target_is_the_one_asked_for():
    triple, name, features = jit.compile_target()
    assert triple.startswith((platform.machine().lower(), "x86_64", "aarch64"))
    assert name == (numba.config.CPU_NAME or name)
    assert all(flag[0] in "+-" for flag in features.split(",") if flag)


def fill(out):
    out[0] = 7


def fill_through_scratch(out):
    out[0] = np.full(3, 7).max()


@pytest.mark.parametrize(("compile_", "function"), [(jit.kernel, fill), (jit.allocating_kernel, fill_through_scratch)])
def test_a_kernel_is_cached_until_any_kernel_source_changes(compile_, function, tmp_path, monkeypatch):
    def is_loaded():
        kernel, out = compile_(function), np.zeros(1)
        kernel(out)
        assert out[0] == 7
        return bool(kernel.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert not is_loaded()
    assert [path.suffix for path in tmp_path.rglob("*.nb*")] == [".nbc"]  # no index file, which processes could cross
    assert is_loaded()
    edited = jit._SOURCES.copy()
    edited.update(b"an edit to a helper in another file")
    monkeypatch.setattr(jit, "_SOURCES", edited)
    assert not is_loaded()
