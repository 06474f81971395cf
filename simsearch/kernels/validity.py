"""Finding the rows that hold a null element."""

from simsearch.kernels.jit import Array, kernel


@kernel
def clear_rows_with_nulls(valid: Array, bitmap: Array, first_bits: Array, widths: Array) -> None:
    """Set `valid[row]` to false where the row's stretch of an Arrow validity bitmap has a zero."""
    for row in range(len(valid)):
        if not valid[row] or widths[row] == 0:
            continue
        first, last = first_bits[row], first_bits[row] + widths[row] - 1
        before, after = (1 << (first & 7)) - 1, (0xFE << (last & 7)) & 0xFF
        if first >> 3 == last >> 3:
            bits = bitmap[first >> 3] | before | after
        else:
            bits = (bitmap[first >> 3] | before) & (bitmap[last >> 3] | after)
            for byte in bitmap[(first >> 3) + 1 : last >> 3]:
                bits &= byte
        valid[row] = bits == 0xFF
