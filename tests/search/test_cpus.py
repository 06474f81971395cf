"""The property tests again, compiled for lesser CPUs and with every access checked against its array's bounds."""

import os
import subprocess
import sys

import pytest

from simsearch.kernels import cpu

AVX2 = "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"
TARGETS = {
    "avxvnni": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": f"{AVX2},+avxvnni"},
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": AVX2},
    "sse2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse,+sse2"},
}
PROPERTIES = [
    "tests/search/test_exact.py",
    "tests/search/test_leading.py",
    "tests/index/test_recall.py",
    "-k",
    "brute or rules or every_depth or widest or odd_widths",
]


def run_python(arguments, settings):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("feature", TARGETS)
def test_a_lesser_cpu_gives_the_same_answers(feature):
    if feature not in cpu.features():
        pytest.skip(f"this CPU has no {feature}")
    chosen = "from simsearch.kernels.cpu import instruction_set as chosen; print(chosen() and chosen().feature)"
    assert run_python(["-c", chosen], TARGETS[feature]).strip() == ("None" if feature == "sse2" else feature)
    run_python(["-m", "pytest", "-q", *PROPERTIES], TARGETS[feature])


OVERRUN = """
import numpy as np, pytest
from simsearch.kernels.scores import dot
with pytest.raises(IndexError):
    dot(np.empty((1, 3)), np.ones((2, 20)), np.ones((2, 20)), 1.0)
"""


def test_no_kernel_reads_past_a_buffer():
    run_python(["-c", OVERRUN], {"NUMBA_BOUNDSCHECK": "1"})  # the check does reach our own instructions
    run_python(["-m", "pytest", "-q", *PROPERTIES], {"NUMBA_BOUNDSCHECK": "1"})
