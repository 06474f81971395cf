"""A corpus's int8 codes, packed for the tile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.quantise import BYTE_LEVELS, FINE_LEVELS, HUGE, MOST_FINE_WIDTH, TERMS, code_rows
from simsearch.kernels.tile import PANEL_ROWS
from simsearch.search.rows import Rows

_CENTRE_SAMPLE = 63
_STRETCH_NUMBERS = 1 << 19


def matrix_of(rows: Rows, numbers: Array) -> Array:
    """Return these rows, without a copy if they are consecutive."""
    is_run = numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[1:] > numbers[:-1]).all()
    return rows.take(slice(numbers[0], numbers[-1] + 1) if is_run else numbers).matrix


def sample_of(rows: Rows, order: Array, count: int) -> Array:
    """Return up to `count` rows, one from each even stretch of `order`. Even steps could fall in with a pattern."""
    edges = np.linspace(0, len(order), min(len(order), count) + 1).astype(np.int64)
    return matrix_of(rows, order[edges[:-1] + np.arange(len(edges) - 1) ** 2 * 40_503 % 65_537 % np.diff(edges)])


def centre_of(rows: Rows, order: Array) -> Array:
    """Return the median of a sample of rows, which one odd row cannot move as it would a mean."""
    sample = sample_of(rows, order, _CENTRE_SAMPLE)
    centre: Array = np.sort(sample.T, axis=1)[None, :, len(sample) // 2].astype(np.float64)
    return frozen(centre if np.square(centre).sum() < HUGE**2 else np.zeros_like(centre))


def pack(
    rows: Rows,
    order: Array,
    words: int,
    code_stretch: Callable[[Array, Array, slice], None],
    numbers: int = _STRETCH_NUMBERS,
) -> Array:
    """Return codes in panels. `code_stretch(coded, matrix, panels)` fills in those of about `numbers` numbers."""
    packed = rows.allocate((-(-len(order) // PANEL_ROWS), words, PANEL_ROWS), np.dtype(np.float32))

    def fill(span: tuple[int, int]) -> None:
        first, stop = span
        coded = np.zeros(((stop - first) * PANEL_ROWS, words), np.float32)
        code_stretch(coded, matrix_of(rows, order[first * PANEL_ROWS : stop * PANEL_ROWS]), slice(first, stop))
        packed.view(np.uint32)[first:stop] = coded.view(np.uint32).reshape(-1, PANEL_ROWS, words).transpose(0, 2, 1)

    parallel.run(fill, parallel.spans(len(packed), max(6, numbers // PANEL_ROWS // max(rows.width, 16))))
    return frozen(packed)


def byte_levels(*, of_queries: bool) -> tuple[float, float]:
    """Return the largest code, and the offset that is added to each. Those of a corpus are the same on every CPU."""
    isa = instruction_set()
    return (float(isa.query_levels), float(isa.query_offset)) if isa and of_queries else (BYTE_LEVELS, 0.0)


class Codes(NamedTuple):
    packed: Array
    centre: Array  # centring keeps the bound tight for models whose vectors share a direction
    is_unit: bool  # whether the rows were coded as of unit length

    @property
    def is_fine(self) -> bool:
        return bool(self.centre.shape[1] <= MOST_FINE_WIDTH)

    def of_queries(self, matrix: Array, *, cosine: bool) -> tuple[Array, Array]:
        """Return the queries' codes and bases."""
        coded, bases = np.zeros((len(matrix), self.packed.shape[1]), np.float32), np.empty((len(matrix), 3))
        levels = (FINE_LEVELS, 0.0) if self.is_fine else byte_levels(of_queries=True)
        code_rows(coded, bases, matrix, self.centre, *levels, cosine, self.is_unit)
        return coded, bases


def code(rows: Rows, order: Array) -> Codes:
    """Return the codes of the rows numbered in `order`."""
    centre, is_unit, is_fine = centre_of(rows, order), rows.metric == "cosine", rows.width <= MOST_FINE_WIDTH
    words, levels = (rows.width, FINE_LEVELS) if is_fine else (-(-rows.width // 4), BYTE_LEVELS)

    def code_stretch(coded: Array, matrix: Array, _panels: slice) -> None:
        code_rows(coded, np.empty((len(matrix), 3)), matrix, centre, levels, 0.0, is_unit, is_unit)

    return Codes(pack(rows, order, TERMS + words, code_stretch), centre, is_unit)
