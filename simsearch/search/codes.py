"""A corpus's int8 codes, packed for the tile."""

from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.quantise import BYTE_LEVELS, FINE_LEVELS, HUGE, MOST_FINE_WIDTH, TERMS, code_rows
from simsearch.kernels.tile import PANEL_ROWS, instruction_set
from simsearch.vectors.results import allocate

_CENTRE_SAMPLE = 63


def _centre(matrix: Array, order: Array) -> Array:
    """Return the median of a sample of rows, which one odd row cannot move as it would a mean."""
    sample = matrix[order[np.linspace(0, len(order) - 1, min(len(order), _CENTRE_SAMPLE)).astype(np.int64)]]
    centre: Array = np.sort(sample.T, axis=1)[None, :, len(sample) // 2].astype(np.float64)
    return centre if np.square(centre).sum() < HUGE**2 else np.zeros_like(centre)


class Codes(NamedTuple):
    packed: Array
    centre: Array  # centring keeps the bound tight for models whose vectors share a direction
    query_levels: float


def code(matrix: Array, order: Array, *, bytes_only: bool = False) -> Codes:
    """Return the codes of `matrix[order]`."""
    isa = instruction_set()
    assert isa is not None
    centre, width = _centre(matrix, order), matrix.shape[1]
    if width <= MOST_FINE_WIDTH and not bytes_only:
        words, levels, query_levels = TERMS + width, FINE_LEVELS, FINE_LEVELS
    else:
        words, levels, query_levels = TERMS + -(-width // 4), BYTE_LEVELS, float(isa.query_levels)
    packed = allocate((-(-len(order) // PANEL_ROWS), words, PANEL_ROWS), np.dtype(np.float32))

    def pack(span: tuple[int, int]) -> None:
        first, stop = span
        coded = np.zeros(((stop - first) * PANEL_ROWS, words), np.float32)
        code_rows(coded, frozen(matrix), frozen(order[first * PANEL_ROWS : stop * PANEL_ROWS]), centre, levels)
        packed.view(np.uint32)[first:stop] = coded.view(np.uint32).reshape(-1, PANEL_ROWS, words).transpose(0, 2, 1)

    parallel.run(pack, parallel.spans(len(packed), max(1, 8192 // words)))
    return Codes(packed, centre, query_levels)
