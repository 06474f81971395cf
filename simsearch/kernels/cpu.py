"""What the CPU that Numba compiles for can do. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a lesser one."""

import platform
from functools import cache

from numba.core.registry import cpu_target


@cache
def features() -> frozenset[str]:
    _triple, _name, flags = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


def converts_float16() -> bool:
    return "f16c" in features() or platform.machine().lower() in ("arm64", "aarch64")
