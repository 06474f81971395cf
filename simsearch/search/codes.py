"""A corpus's int8 codes, packed for the tile."""

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.product import aligned
from simsearch.kernels.quantise import HUGE, SLACK, TERMS, quantise
from simsearch.kernels.tile import PANEL_ROWS, TILE_ROWS, instruction_set

ROW_LEVELS = 127
_CENTRE_SAMPLE = 255


def _centre(matrix: Array, order: Array) -> Array:
    """Return the median of a sample of rows, which one odd row cannot move as it would a mean."""
    sample = matrix[order[np.linspace(0, len(order) - 1, min(len(order), _CENTRE_SAMPLE)).astype(np.int64)]]
    centre: Array = np.sort(sample.T, axis=1)[None, :, len(sample) // 2].astype(np.float64)
    return centre if np.square(centre).sum() < HUGE**2 else np.zeros_like(centre)


class Codes:
    """The codes of `matrix[order]`. Centring them keeps the bound tight for models whose vectors share a direction."""

    def __init__(self, matrix: Array, order: Array) -> None:
        isa = instruction_set()
        assert isa is not None
        self._query_levels = float(isa.query_levels)
        self._centre = _centre(matrix, order)
        self._centre_squares = float(np.square(self._centre).sum())
        self.centre_slack = SLACK * self._centre_squares
        self.words = TERMS + -(-matrix.shape[1] // 4)

        panels = -(-len(order) // PANEL_ROWS)
        # A tile may start at any panel, so the last is followed by enough empty ones.
        self.packed = aligned((panels + TILE_ROWS // PANEL_ROWS - 1, self.words, PANEL_ROWS), np.dtype(np.float32))
        self.packed[panels:] = 0

        def pack(span: tuple[int, int]) -> None:
            first, stop = span
            coded = np.zeros(((stop - first) * PANEL_ROWS, self.words), np.float32)
            rows = frozen(order[first * PANEL_ROWS : stop * PANEL_ROWS])
            quantise(coded.view(np.uint8), coded, frozen(matrix), rows, self._centre, float(ROW_LEVELS), 0.0, 0.0)
            words = coded.view(np.uint32).reshape(-1, PANEL_ROWS, self.words)
            self.packed.view(np.uint32)[first:stop] = words.transpose(0, 2, 1)

        parallel.run(pack, parallel.spans(panels, max(1, 8192 // self.words)))

    def code_queries(self, matrix: Array, rows: Array) -> Array:
        coded, levels = np.empty((len(rows), self.words), np.float32), self._query_levels
        shift = self._centre_squares + self.centre_slack  # turns μ·u into an upper bound on q·μ
        quantise(coded.view(np.uint8), coded, frozen(matrix), frozen(rows), self._centre, levels, levels + 1, shift)
        return coded
