"""What a learned measure may apply to its raw score."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from simsearch.errors import OptionError, require_choice
from simsearch.kernels.jit import Array

Activation: TypeAlias = str | Callable[[Array], Any] | None


def _sigmoid(x: Array) -> Any:
    with np.errstate(over="ignore", under="ignore"):
        return 1.0 / (1.0 + np.exp(-x))


def _gelu(x: Array) -> Any:
    from scipy.special import ndtr  # slow to import

    return np.maximum(x, -40.0) * ndtr(x)  # ndtr is 0 below -40, and -inf * 0 would be NaN


_NAMED: dict[str, Callable[[Array], Any]] = {
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0.0),
    "gelu": _gelu,
}


def checked_activation(activation: Activation) -> Activation:
    if activation is not None and not callable(activation):
        require_choice("activation", activation, list(_NAMED))
    return activation


def fill_activated(out: Array, activation: Activation, bias: float, fill_raw: Callable[[Array], None]) -> None:
    """Write `activation(raw + bias)`, which is rounded only once. A callable never sees an undefined row."""
    if activation is None and not bias:
        fill_raw(out)
        return
    scores = np.empty(len(out))
    fill_raw(scores)
    scores += bias
    if isinstance(activation, str):
        scores = _NAMED[activation](scores)
    elif activation is not None and (defined := scores == scores).any():
        raw = scores[defined]
        activated = np.asarray(activation(raw))
        if activated.shape != raw.shape:
            raise OptionError(f"the activation should keep the shape {raw.shape}; it returned shape {activated.shape}")
        scores[defined] = activated
    with np.errstate(over="ignore", under="ignore"):
        out[:] = scores
