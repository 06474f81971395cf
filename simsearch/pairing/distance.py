"""Finding the nearest rows by Euclidean distance with a search by dot product.

-|q - x|² / 2 = q·x - |q|² / 2 - |x|² / 2, which is the dot product of (q, s, -|q|² / 2s) and (x, -|x|² / 2s, s).
The terms cancel for vectors far from the origin, so each squared length is kept as the sum of two float32 numbers.
The larger is spread over several columns, and s makes those about as large as the vectors' own elements: one large
column would take all the levels of the int8 screen. Powers of two keep the scores the same for any s.
"""

import math

import numpy as np

from simsearch.errors import DataError
from simsearch.kernels.jit import Array
from simsearch.search.rows import Rows, squared_lengths

_SHARES = 8
_LARGEST_ELEMENT, _LEAST_SCALE = 1e16, 2.0**-6  # so that no term leaves float32


def require_short(name: str, rows: Rows) -> None:
    if max(rows.matrix.max(initial=0), -rows.matrix.min(initial=0)) > _LARGEST_ELEMENT:
        raise DataError(f"{name} has a vector that is too long for a search by distance, which works in float32")


def _half_squares(rows: Rows) -> Array:
    return squared_lengths(rows.matrix) / 2


def scale_for(corpus: Rows) -> float:
    sample = np.sort(_half_squares(corpus.take(slice(None, None, 1 + len(corpus) // 256))))
    typical = math.sqrt(sample[len(sample) * 3 // 4] / _SHARES)  # one long row would move a mean
    return float(2.0 ** round(math.log2(max(typical, _LEAST_SCALE))))


def extended(rows: Rows, scale: float, *, as_queries: bool) -> Rows:
    whole = _half_squares(rows) / -scale
    share = (whole / _SHARES).astype(np.float32)
    lengths = np.stack([share] * _SHARES + [whole - _SHARES * share], axis=1, dtype=np.float32)
    scales = np.broadcast_to(np.float32(scale) * rows.defined[:, None], lengths.shape)
    tail = [scales, lengths] if as_queries else [lengths, scales]
    return Rows(np.hstack([rows.matrix, *tail]), rows.defined, "dot")
