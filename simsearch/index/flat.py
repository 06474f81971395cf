"""A FAISS flat inner-product index, and NumPy's view of its vectors."""

from typing import Any

import faiss
import numpy as np

from simsearch.kernels.jit import Array


class _Storage:
    """The base of a view: it keeps the index, and so the memory, alive."""

    def __init__(self, index: Any, writable: bool) -> None:
        self.index = index
        address = int(index.codes.data())
        self.__array_interface__ = {
            "version": 3,
            "shape": (index.ntotal, index.d),
            "typestr": np.dtype(np.float32).str,
            "data": (address, not writable),
        }


def vectors_of(index: Any, *, writable: bool = False) -> Array:
    """Return a view that is valid as long as nothing is added to the index, or removed."""
    if not index.ntotal * index.d:
        return np.empty((index.ntotal, index.d), np.float32)
    return np.asarray(_Storage(index, writable))


def allocate(rows: int, width: int) -> Array:
    """Return the vectors of a new FAISS index, to be filled in place."""
    index = faiss.IndexFlatIP(width)
    index.codes.resize(rows * width * 4)
    index.ntotal = rows
    return vectors_of(index, writable=True)


def index_holding(matrix: Array) -> Any:
    """Return the FAISS index whose vectors these are, or else a new one with a copy of them."""
    base: Any = matrix
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, _Storage) and base.index.ntotal == len(matrix):
        return base.index
    index = faiss.IndexFlatIP(matrix.shape[1])
    if matrix.size:
        index.add(matrix)
    return index
