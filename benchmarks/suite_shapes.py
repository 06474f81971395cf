"""Cosine on other sizes, widths, dtypes and layouts than those it was first tuned on."""

from collections.abc import Iterator

from benchmarks.harness import Case
from benchmarks.suite_rowwise import Work, arrays, dataframes


def cases() -> Iterator[Case]:
    shapes = [(1, 768), (1_000, 768), (1_000_000, 3), (1_500_000, 50), (1_000_000, 100), (100_000, 768), (25_000, 3072)]
    plain = [Work(*shape) for shape in shapes] + [Work(100_000, 768, dtype=d) for d in ("float16", "float64", "int8")]
    for work in plain:
        yield dataframes(work, every_peer=False)
        yield arrays(work)
    for layout in "List", "1% nulls", "List, 1% nulls", "5,000 chunks":
        yield dataframes(Work(100_000, 768, layout=layout), every_peer=False)
