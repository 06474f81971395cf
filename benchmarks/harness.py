"""Times each contender in a process of its own, checks that the answers agree, and prints a table."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

REPEAT_SECONDS = 1.0


@dataclass
class Contender:
    """`prepare()` does the untimed set-up, and returns the call to time."""

    name: str
    prepare: Callable[[], Callable[[], Any]]
    answer: Callable[[Any], Any] = lambda result: result  # turns the call's result into what `compare` takes
    ours: bool = False
    rival: bool = True  # false for a line that is only for reference, such as the memory read speed
    env: dict[str, str] = field(default_factory=dict)
    once: bool = False  # too slow to warm up and repeat


@dataclass
class Case:
    """One piece of work. `compare(first answer, other answer)` returns a short remark, or raises AssertionError."""

    work: str
    contenders: list[Contender]
    compare: Callable[[Any, Any], str]


class Measured(NamedTuple):
    seconds: float
    extra_bytes: int
    answer: Any


def best_blas() -> dict[str, str]:
    """Return the setting that makes FAISS's bundled OpenBLAS use this CPU's best kernel."""
    return {"OPENBLAS_CORETYPE": "SkylakeX" if "avx512f" in Path("/proc/cpuinfo").read_text() else "Haswell"}


def status_bytes(name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _release_freed_memory() -> None:
    """Otherwise a call could reuse what its warm-up freed, and seem to need nothing. Polars has no such call."""
    gc.collect()
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)


def measure(contender: Contender) -> Measured:
    """Return the best time of a warmed-up call, and how far one call raised the resident memory."""
    call = contender.prepare()
    if not contender.once:
        call()
    _release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, started = status_bytes("VmRSS"), time.perf_counter()
    result = call()
    times = [time.perf_counter() - started]
    extra_bytes = status_bytes("VmHWM") - resident
    while not contender.once and (sum(times) < REPEAT_SECONDS or (len(times) < 3 and times[0] < 2)):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return Measured(min(times), max(0, extra_bytes), contender.answer(result))


def cases_of(suite: str) -> list[Case]:
    return list(importlib.import_module(f"benchmarks.{suite}").cases())


def _measure_by_number(suite: str, case: int, contender: int) -> Measured:
    return measure(cases_of(suite)[case].contenders[contender])


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999 else f"{seconds * scale:.0f} {unit}"


def run_suite(suite: str, only: str) -> None:
    """Print a Markdown table. A ratio is the fastest peer's time over that line's."""
    print(f"\n## {suite.removeprefix('suite_')}\n")
    print("| Work | Contender | Time | Ratio | Extra memory | Answer |\n|---|---|--:|--:|--:|---|")
    for number, case in enumerate(cases_of(suite)):
        if not re.search(only, case.work):
            continue
        results = []
        for place, contender in enumerate(case.contenders):
            with _environment(contender.env), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append((contender, process.submit(_measure_by_number, suite, number, place).result()))
        peers = [result.seconds for contender, result in results if contender.rival and not contender.ours]
        for place, (contender, result) in enumerate(results):
            ratio = f"{min(peers) / result.seconds:.2f}x" if peers and contender.ours else ""
            remark = "" if result.answer is None else case.compare(results[0][1].answer, result.answer)
            cells = [case.work if place == 0 else "", contender.name, _duration(result.seconds), ratio]
            print(f"| {' | '.join(cells)} | {result.extra_bytes / 1e6:.0f} MB | {remark} |", flush=True)
