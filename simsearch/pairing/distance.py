"""Finding the nearest rows by Euclidean distance with a search by dot product.

-|q - x|² / 2 = q·x - |q|² / 2 - |x|² / 2, which is the dot product of (q, 1, -|q|² / 2) and (x, -|x|² / 2, 1).
The terms cancel for vectors far from the origin, so each squared length is kept as the sum of two float32 numbers.
"""

import numpy as np

from simsearch.errors import DataError
from simsearch.search.rows import Rows

_MOST_SQUARED_LENGTH = 1e37  # so that no sum of the terms leaves float32


def as_corpus(name: str, rows: Rows) -> Rows:
    squares = np.einsum("rw,rw->r", rows.matrix, rows.matrix, dtype=np.float64)
    if squares.max(initial=0) > _MOST_SQUARED_LENGTH:
        raise DataError(f"{name} has a vector that is too long for a search by distance, which works in float32")
    first = (squares / -2).astype(np.float32)
    tail = np.stack([first, squares / -2 - first, rows.defined, rows.defined], axis=1, dtype=np.float32)
    return Rows(np.hstack([rows.matrix, tail]), rows.defined, "dot")


def as_queries(corpus: Rows) -> Rows:
    matrix = corpus.matrix.copy()
    matrix[:, -4:] = corpus.matrix[:, [-2, -1, -4, -3]]
    return Rows(matrix, corpus.defined, "dot")
