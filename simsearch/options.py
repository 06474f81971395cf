"""Checks of numeric options."""

import math
from numbers import Integral, Real

from simsearch.errors import OptionError


def whole_number(option: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{option} must be a whole number of at least {least}; found {value!r}")
    return int(value)


def finite_number(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OptionError(f"{option} must be a finite number; found {value!r}")
    return float(value)
