"""A checksum for each stored row, so that a mapped index can check just the rows that it reads."""

import numpy as np

from simsearch.errors import StorageError
from simsearch.kernels.jit import Array, helper, kernel

NO_CHECKSUMS = np.frombuffer(b"", np.uint32)  # for rows that need no check; read-only, like the real ones
DAMAGED_ROW = "a mapped index is damaged: a stored vector does not match its checksum; restore it or build it again"


@helper
def _checksum(matrix: Array, row: int) -> np.uint32:
    """Sum the mixed bits of each number, times an odd factor for its column. A change to any one number shows.

    This is part of the index's file format.
    """
    total, factor, numbers = np.uint32(0), np.uint32(0x9E3779B1), matrix[row]
    for column in range(len(numbers)):
        bits = np.float32(numbers[column]).view(np.uint32)
        total = np.uint32(total + np.uint32(bits ^ (bits >> np.uint32(15))) * factor)
        factor = np.uint32(factor + np.uint32(0x3C6EF362))
    return total


@helper
def require_intact(matrix: Array, checksums: Array, row: int) -> None:
    """Call this for each row of `Rows.unchecked` that a kernel reads, whether or not the row becomes a hit."""
    if len(checksums) and _checksum(matrix, row) != checksums[row]:
        raise StorageError(DAMAGED_ROW)


@kernel
def check_rows(matrix: Array, checksums: Array, rows: Array) -> None:
    for row in rows:
        require_intact(matrix, checksums, row)


@kernel
def fill_checksums(checksums: Array, matrix: Array) -> None:
    for row in range(len(matrix)):
        checksums[row] = _checksum(matrix, row)
