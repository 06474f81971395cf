"""Fitting a matrix within the span of the records, where there are fewer of them than a vector has elements.

No gradient leaves that span, so the fit is the same, and its cost no longer grows with the square of the width.
"""

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.fitting.models import Pairs
from simsearch.labeling.fitting.training import serial_blas

_MOST_SHARE = 0.85  # of the width; a larger span does not repay finding it


def basis_of(pairs: Pairs) -> Array | None:
    """Return orthonormal columns that span the records, then one that stands for every other direction; or None."""
    a, b = pairs.a.records, pairs.b.records
    if a.shape[1] != b.shape[1] or len(a) + len(b) + 1 > _MOST_SHARE * a.shape[1]:
        return None
    with serial_blas():
        basis: Array = np.linalg.qr(np.vstack([a, b, np.ones_like(a[0])]).T).Q
    return basis


def within(basis: Array, pairs: Pairs) -> Pairs:
    a, b = (side._replace(records=side.records @ basis) for side in (pairs.a, pairs.b))
    return Pairs(a, b, pairs.similar, pairs.width)


def widened(basis: Array, matrix: Array) -> Array:
    """Return the full matrix that acts as this one does within the basis. Other directions are only scaled."""
    gain = matrix[-1, -1]
    full: Array = basis @ (matrix - gain * np.eye(len(matrix), dtype=matrix.dtype)) @ basis.T
    full.flat[:: len(full) + 1] += gain
    return full
