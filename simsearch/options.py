"""Checks of numeric options."""

import math
import re
from numbers import Integral, Real

from simsearch.errors import Option, OptionError

DEFAULT_MEMORY = "1GB"

_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}
_LEAST_BYTES = 1000  # a smaller number was surely meant in another unit


def whole_number(option: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise OptionError(Option(option), f" must be a whole number of at least {least}; found {value!r}")
    return int(value)


def finite_number(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OptionError(Option(option), f" must be a finite number; found {value!r}")
    return float(value)


def byte_count(memory: object) -> int:
    """Read a number of bytes, or a size as people write it.

    >>> byte_count("1.5 GB"), byte_count("2MiB")
    (1500000000, 2097152)
    """
    count = 0
    if isinstance(memory, Integral):
        count = int(memory)
    elif isinstance(memory, str) and (size := re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([a-z]*)\s*", memory.lower())):
        count = int(float(size[1]) * _UNITS.get(size[2].removesuffix("b") + "b", 0))
    if count < _LEAST_BYTES:
        raise OptionError(
            Option("memory"), f" should be a size such as '500MB' or '4GB', or a number of bytes; found {memory!r}"
        )
    return count
