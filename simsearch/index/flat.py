"""A segment's vectors are a FAISS `IndexFlatIP`. All that simsearch knows of its private layout is in this file."""

import struct
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.product import aligned

# Serialised, a flat index is this header and then its vectors.
_HEADER = struct.Struct("<4siqqq?iq")
HEADER_BYTES = _HEADER.size
_UNUSED, _INNER_PRODUCT = 1 << 20, 0


class _Storage:
    """The base of a view: it keeps the index, and so the memory, alive."""

    def __init__(self, index: Any, image: Array | None) -> None:
        self.index, self.image = index, image
        self.__array_interface__ = {
            "version": 3,
            "shape": (index.ntotal, index.d),
            "typestr": np.dtype(np.float32).str,
            "data": (int(index.codes.data()), image is None or not image.flags.writeable),
        }


def header(rows: int, width: int) -> bytes:
    return _HEADER.pack(b"IxFI", width, rows, _UNUSED, _UNUSED, True, _INNER_PRODUCT, rows * width)


def byte_count(rows: int, width: int) -> int:
    return HEADER_BYTES + 4 * rows * width


def vectors_of(index: Any, image: Array | None = None) -> Array:
    """Return a view that is valid as long as nothing is added to the index, or removed."""
    if not index.ntotal * index.d:
        return np.empty((index.ntotal, index.d), np.float32)
    return np.asarray(_Storage(index, image))


def open_in_place(image: Array) -> Array:
    """Open the bytes of a serialised index without copying or reading its vectors, and return a view of those."""
    import faiss  # not before an index is made: on macOS its OpenMP clashes with PyTorch's

    return vectors_of(faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(image), len(image))), image)


def allocate(rows: int, width: int) -> Array:
    """Return the vectors of a new index, starting on a cache line, to be filled in place.

    The memory is NumPy's, which comes in huge pages and so fills several times faster than FAISS's own.
    """
    padding = CACHE_LINE - HEADER_BYTES
    image = aligned((padding + byte_count(rows, width),), np.dtype(np.uint8))[padding:]
    image[:HEADER_BYTES] = np.frombuffer(header(rows, width), np.uint8)
    return open_in_place(image)
