"""A FAISS flat inner-product index, and NumPy's view of its vectors."""

import struct
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.product import aligned

# In FAISS's file format, a flat index is a header and then its vectors.
_ROW_COUNT_AT, _NUMBER_COUNT_AT, _HEADER_BYTES = 8, 37, 45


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


def _image(size: int) -> Array:
    """Return room for a serialised index, with its vectors starting on a cache line."""
    return aligned((CACHE_LINE - _HEADER_BYTES + size,), np.dtype(np.uint8))[CACHE_LINE - _HEADER_BYTES :]


def _opened(image: Array) -> Any:
    """Open a serialised index in place. NumPy's memory comes in huge pages, which fill several times faster."""
    index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(image), len(image)))
    faiss.add_to_referenced_objects(index, image)
    return index


def allocate(rows: int, width: int) -> Array:
    """Return the vectors of a new FAISS index, to be filled in place."""
    image = _image(_HEADER_BYTES + rows * width * 4)
    image[:_HEADER_BYTES] = faiss.serialize_index(faiss.IndexFlatIP(width))
    struct.pack_into("=q", image.data, _ROW_COUNT_AT, rows)
    struct.pack_into("=q", image.data, _NUMBER_COUNT_AT, rows * width)
    return vectors_of(_opened(image), writable=True)


def read(path: Path, mmap: bool) -> Array:
    """Return the vectors of a saved FAISS index."""
    if mmap:
        return vectors_of(faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC))
    image = _image(path.stat().st_size)
    with path.open("rb") as file:
        size = file.readinto(image.data)
    return vectors_of(_opened(image[:size]))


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
