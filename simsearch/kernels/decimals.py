"""Reads plain text cells such as `[1.5, -2e-3]`, and leaves any other cell to the caller."""

from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numba import types

from simsearch.kernels.jit import Array, frozen, helper, instruction, kernel
from simsearch.kernels.masks import lowest_bit

U = np.uint64
MOST_DIGITS = 19  # what a uint64 always holds
MOST_EXPONENT = 250  # keeps every term of `_scale` clear of overflow and underflow
_TAB, _RETURN, _SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _E = b"\t\r +,-.0e"
_OPEN_ROUND, _CLOSE_ROUND, _OPEN_SQUARE, _CLOSE_SQUARE, _OPEN_CURLY, _CLOSE_CURLY = b"()[]{}"
_LOWER_CASE = 0x20
_TENS = 10 ** np.arange(8, dtype=U)
_NP_FLOAT = int.from_bytes(b"np.float", "little")
_BITS_32, _BITS_64 = int.from_bytes(b"32(", "little"), int.from_bytes(b"64(", "little")


@cache
def powers_of_ten() -> Array:
    """Return each power of ten as the nearest float64 and what that misses."""
    exact = [Fraction(10) ** exponent for exponent in range(-MOST_EXPONENT, MOST_EXPONENT + 1)]
    return frozen(np.array([(float(power), float(power - Fraction(float(power)))) for power in exact]))


@instruction
def _fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    return types.float64(types.float64, types.float64, types.float64), lambda _c, builder, _s, args: builder.fma(*args)


@helper
def _scale(digits: Any, power: float, power_rest: float) -> float:
    """Return `digits * (power + power_rest)` correctly rounded, or NaN if it is too near a tie to be sure.

    The product is carried in two floats, to within 2**-102 of its size.
    """
    high = np.float64(digits)
    low = np.float64(np.int64(digits - U(high)))
    product = high * power
    rest = _fma(high, power, -product) + (high * power_rest + low * power)
    doubt = product * 2.0**-96
    rounded: float = product + (rest + doubt)
    return rounded if rounded == product + (rest - doubt) else np.nan


@helper
def _byte(text: Array, at: int, end: int) -> Any:
    return np.int64(text[U(at)]) if at < end else 0


@helper
def _word(text: Array, at: int) -> Any:
    """Return eight bytes, first byte lowest. The compiler makes this one load."""
    word = U(0)
    for place in range(8):
        word |= U(text[U(at) + U(place)]) << U(8 * place)
    return word


@helper
def _skip_spaces(text: Array, at: int, end: int) -> int:
    while _byte(text, at, end) == _SPACE or U(_byte(text, at, end) - _TAB) <= U(_RETURN - _TAB):
        at += 1
    return at


@helper
def _append_digits(text: Array, at: int, end: int, digits: Any) -> tuple[int, Any]:
    while U(_byte(text, at, end) - _ZERO) <= U(9):
        digits = digits * U(10) + U(_byte(text, at, end) - _ZERO)
        at += 1
    return at, digits


@helper
def _eight_digits(word: Any) -> Any:
    """Merge neighbouring bytes into pairs, then fours, then one number."""
    word = (word * U(10 << 8 | 1) >> U(8)) & U(0x00FF00FF00FF00FF)
    word = (word * U(100 << 16 | 1) >> U(16)) & U(0x0000FFFF0000FFFF)
    return word * U(10**4 << 32 | 1) >> U(32)


@helper
def _append_many_digits(text: Array, at: int, end: int, digits: Any) -> tuple[int, Any]:
    """Like `_append_digits`, eight at a time. The last few take no loop, whose end the CPU could not predict."""
    while at + 8 <= end:
        word = _word(text, at) ^ U(0x3030303030303030)
        others = (word | (word + U(0x7676767676767676))) & U(0x8080808080808080)
        if others:
            count = U(lowest_bit(others)) >> U(3)
            last = word << U(8) << (U(56) - U(8) * count)  # in two steps, since a shift by 64 is undefined
            return at + int(np.int64(count)), digits * _TENS[count] + _eight_digits(last)
        digits = digits * U(10**8) + _eight_digits(word)
        at += 8
    return _append_digits(text, at, end, digits)


@helper
def _read_number(text: Array, at: int, end: int, powers: Array) -> tuple[int, float]:
    """Return where the number ends, and its value: NaN if there is none, or it needs more care."""
    negative = int(_byte(text, at, end) == _MINUS)
    first = at + negative
    at, digits = _append_digits(text, first, end, U(0))
    count, exponent = at - first, 0
    if _byte(text, at, end) == _POINT:
        point = at + 1
        at, digits = _append_many_digits(text, point, end, digits)
        count, exponent = count + at - point, point - at
    if count == 0:
        return at, np.nan
    while count > MOST_DIGITS:  # leading zeros take no room
        byte = _byte(text, first, end)
        if byte != _ZERO and byte != _POINT:
            return at, np.nan
        count -= byte == _ZERO
        first += 1
    if _byte(text, at, end) | _LOWER_CASE == _E:
        sign = _byte(text, at + 1, end)
        first = at + 1 + ((sign == _MINUS) | (sign == _PLUS))
        at, written = _append_digits(text, first, end, U(0))
        if not 0 < at - first < 5:
            return at, np.nan
        exponent += -int(np.int64(written)) if sign == _MINUS else int(np.int64(written))
    if abs(exponent) > MOST_EXPONENT:
        return at, np.nan
    power = U(exponent + MOST_EXPONENT)
    return at, _scale(digits, powers[power, 0], powers[power, 1]) * (1.0 - 2.0 * negative)


@helper
def _read_cell(text: Array, at: int, end: int, powers: Array, numbers: Array, filled: int) -> int:
    """Append a cell's numbers and return how many `numbers` now holds, or -1 if the cell is not plain."""
    at = _skip_spaces(text, at, end)
    opener = _byte(text, at, end)
    if opener == _OPEN_SQUARE:
        closer = _CLOSE_SQUARE
    elif opener == _OPEN_CURLY:
        closer = _CLOSE_CURLY
    elif opener == _OPEN_ROUND:
        closer = _CLOSE_ROUND
    else:
        return -1
    at = _skip_spaces(text, at + 1, end)
    commas = spaces = False
    while True:
        wrapped = at + 11 <= end and _word(text, at) == U(_NP_FLOAT)
        if wrapped:
            bits = _word(text, at + 3) >> U(40)
            if bits != U(_BITS_32) and bits != U(_BITS_64):
                return -1
            at += 11
        at, number = _read_number(text, at, end, powers)
        if np.isnan(number) or (wrapped and _byte(text, at, end) != _CLOSE_ROUND):
            return -1
        numbers[U(filled)] = number
        filled += 1
        after = at + wrapped
        at = _skip_spaces(text, after, end)
        byte = _byte(text, at, end)
        if byte == _COMMA:
            commas = True
            at = _skip_spaces(text, at + 1, end)
        elif byte == closer:
            return filled if _skip_spaces(text, at + 1, end) == end and not (commas and spaces) else -1
        elif at > after:
            spaces = True
        else:
            return -1


@kernel
def read_plain_cells(text: Array, cell_offsets: Array, powers: Array, numbers: Array, offsets: Array) -> None:
    """Fill a list column's `numbers` and `offsets`; a cell that is not plain gets no numbers.

    `numbers` needs room for one number to every two bytes of text.
    """
    offsets[0] = filled = 0
    for row in range(len(cell_offsets) - 1):
        filled = max(filled, _read_cell(text, cell_offsets[row], cell_offsets[row + 1], powers, numbers, filled))
        offsets[row + 1] = filled
