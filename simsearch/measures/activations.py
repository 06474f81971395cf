"""What a learned measure may apply to its raw score."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from simsearch.errors import OptionError, require_choice
from simsearch.kernels.jit import Array
from simsearch.measures.inner_product import InnerProduct, Transform

Activation: TypeAlias = str | Callable[[Array], ArrayLike] | None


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
_KEEP_ORDER = (None, "sigmoid", "tanh", "relu")  # GELU dips below zero, and a callable may do anything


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


def activated_product(
    first: Transform, second: Transform | None, activation: Activation, bias: float
) -> InnerProduct | None:
    """Return `activation(first(a) · second(b) + bias)` as an inner product, if the activation keeps the order."""

    def finish(products: Array) -> Array:
        scores = np.empty(len(products))
        fill_activated(scores, activation, bias, lambda raw: np.copyto(raw, products))
        return scores

    return InnerProduct(first, second, finish=finish) if activation in _KEEP_ORDER else None
