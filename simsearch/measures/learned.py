"""Similarities with trained weights."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from simsearch.errors import OptionError, SchemaError
from simsearch.kernels import scores
from simsearch.kernels.jit import Array
from simsearch.kernels.lanes import loadable
from simsearch.kernels.operands import Operand, as_operand
from simsearch.kernels.product import aligned
from simsearch.measures.activations import Activation, activated_product, checked_activation, fill_activated
from simsearch.measures.base import Measure, require_widths, takes_picked
from simsearch.measures.inner_product import InnerProduct
from simsearch.measures.learned_base import INNER_PREFIX, Learned
from simsearch.measures.linear import AnglePreservingMap, LinearMap, fill_mapped, keep
from simsearch.measures.operations import Project
from simsearch.measures.plain import Cosine, Dot
from simsearch.measures.weights import State, read_scalar_bias, read_weight_and_bias, read_weights, xavier
from simsearch.options import whole_number
from simsearch.vectors.base import VectorType

_DOT, _COSINE = Dot(), Cosine()


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Bilinear(Learned):
    """The learned similarity activation(xᵀWy + bias), of two vectors that may differ in width.

    Args:
        weight: W, of shape (width of x, width of y).
        bias: A number that is added before the activation.
        activation: "sigmoid", "tanh", "relu", "gelu" (the exact form), or None for none. Or a function from a float64
            array to one of the same shape, which is called on a block of rows at a time, from several threads.

    Examples:
        >>> Bilinear([[1, 0, 2], [0, 1, 0]], bias=0.5)([1, 2], [3, 4, 5])
        21.5
    """

    weight: Array
    bias: float
    activation: Activation
    settings = ("activation",)

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = 0.0, activation: Activation = None) -> None:
        weight = read_weights("weight", weight, ("width of a", "width of b"))
        self._set(weight=weight, bias=read_scalar_bias(bias), activation=checked_activation(activation))

    @classmethod
    def random(cls, width_a: int, width_b: int | None = None, *, activation: Activation = None, seed: int = 0) -> Self:
        """Make a measure with Xavier-uniform weights and no bias.

        Args:
            width_a: The width of the first operand.
            width_b: The width of the second. None means `width_a`.
            activation: Applied to the score, as in the constructor. None applies nothing.
            seed: Decides the weights.

        Returns:
            The measure.

        Examples:
            >>> Bilinear.random(4, 2).weight.shape
            (4, 2)
        """
        return cls(xavier(seed, (width_a, width_a if width_b is None else width_b))[0], 0.0, activation)

    def state_dict(self) -> dict[str, Array]:
        return {"weight_matrix": self.weight, "bias": np.array([self.bias])}

    @classmethod
    def _from_state(cls, state: State, settings: dict[str, Any]) -> Self:
        is_module = "weight" in state.keys and "weight_matrix" not in state.keys  # torch.nn.Bilinear
        shape = ("width of a", "width of b")
        weight = state.read("weight", (1, *shape))[0] if is_module else state.read("weight_matrix", shape)
        bias = 0.0 if is_module and "bias" not in state.keys else state.read("bias", (), (1,))
        return cls(weight, bias, settings.pop("activation"))

    @property
    def multiplications(self) -> int:
        return self.weight.size

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("Bilinear", types, self.weight.shape)

    @cached_property
    def _maps(self) -> tuple[LinearMap, LinearMap]:
        """From each operand to the vector whose dot product with the other is the raw score."""
        return LinearMap(self.weight), LinearMap(self.weight.T)

    def fill(self, out: Array, *operands: Array) -> None:
        def fill_raw(raw: Array) -> None:
            fill_mapped(raw, operands, [self._maps[0], None], _DOT.fill, out.dtype)

        fill_activated(out, self.activation, self.bias, fill_raw)

    def inner_product(self, width: int) -> InnerProduct | None:
        return activated_product(self._maps[0].in_float64, None, self.activation, self.bias)

    def with_constant(self, position: int, vector: Array) -> Callable[..., None]:
        mapped = self._maps[position].in_float64(vector)
        folded = aligned(mapped.shape, mapped.dtype)  # every row reads it
        folded[:] = mapped

        @takes_picked
        def fill(out: Array, *operands: Operand) -> None:
            fill_activated(out, self.activation, self.bias, lambda raw: _DOT.fill(raw, operands[1 - position], folded))

        return fill


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Trilinear(Learned):
    """The learned similarity activation(wᵀ[x, y, x * y] + bias).

    Args:
        weight: w, a vector three times as long as x.
        bias: A number that is added before the activation.
        activation: "sigmoid", "tanh", "relu", "gelu" (the exact form), or None for none. Or a function from a float64
            array to one of the same shape, which is called on a block of rows at a time, from several threads.

    Examples:
        >>> Trilinear([1, 0, 0, 1, 10, 10])([1, 2], [3, 4])
        115.0
    """

    weight: Array
    bias: float
    activation: Activation
    settings = ("activation",)

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = 0.0, activation: Activation = None) -> None:
        weight = read_weights("weight", weight, ("3 x width",))
        if len(weight) % 3:
            raise SchemaError(f"weight should be three times as long as the vectors; found length {len(weight)}")
        self._set(weight=weight, bias=read_scalar_bias(bias), activation=checked_activation(activation))

    @classmethod
    def random(cls, width: int, *, activation: Activation = None, seed: int = 0) -> Self:
        """Make a measure with Xavier-uniform weights and no bias.

        Args:
            width: The width of the operands.
            activation: Applied to the score, as in the constructor. None applies nothing.
            seed: Decides the weights.

        Returns:
            The measure.

        Examples:
            >>> Trilinear.random(4).weight.shape
            (12,)
        """
        return cls(xavier(seed, (1, 3 * whole_number("width", width)))[0][0], 0.0, activation)

    def state_dict(self) -> dict[str, Array]:
        return {"weight_vector": self.weight, "bias": np.array([self.bias])}

    @classmethod
    def _from_state(cls, state: State, settings: dict[str, Any]) -> Self:
        return cls(
            state.read("weight_vector", ("3 x width",)), state.read("bias", (), (1,)), settings.pop("activation")
        )

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("Trilinear", types, [len(self.weight) // 3] * 2)

    @cached_property
    def _thirds(self) -> Array:
        return loadable(self.weight.reshape(3, -1).astype(np.float64))

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        a, b = map(as_operand, operands)
        fill_activated(out, self.activation, self.bias, lambda raw: scores.trilinear(raw[None], a, b, self._thirds))

    def inner_product(self, width: int) -> InnerProduct | None:
        of_x, of_y, of_both = self._thirds

        def first(x: Array) -> Array:
            return np.column_stack([x * of_both + of_y, 4 * (x * of_x).sum(axis=1)])

        def second(y: Array) -> Array:
            return np.column_stack([y, np.full(len(y), 0.25, np.float32)])  # a 1 would dwarf the other elements

        return activated_product(first, second, self.activation, self.bias)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Projection(Learned):
    """The cosine of two vectors after the same linear map: of xW + bias and yW + bias.

    Args:
        weight: W, of shape (width, projected width).
        bias: A vector of the projected width. None adds nothing.

    Examples:
        >>> Projection([[1, 0], [0, 1], [0, 0]])([3, 4, 9], [4, 3, -9])
        0.96
    """

    weight: Array
    bias: Array | None

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        weight, bias = read_weight_and_bias(weight, bias)
        self._set(weight=weight, bias=bias)

    @classmethod
    def random(cls, width: int, projected: int | None = None, *, seed: int = 0) -> Self:
        """Make a measure with Xavier-uniform weights and a zero bias.

        Args:
            width: The width of the operands.
            projected: The width after the map. None means `width`.
            seed: Decides the weights.

        Returns:
            The measure.

        Examples:
            >>> Projection.random(4, 2).weight.shape
            (4, 2)
        """
        (weight,) = xavier(seed, (width, width if projected is None else projected))
        return cls(weight, np.zeros_like(weight[0]))

    def state_dict(self) -> dict[str, Array]:
        return {"weight": self.weight.T} | ({} if self.bias is None else {"bias": self.bias})

    @classmethod
    def _from_state(cls, state: State, settings: dict[str, Any]) -> Self:
        weight = state.read("weight", ("projected width", "width"))  # torch.nn.Linear's layout
        return cls(weight.T, state.read("bias", weight.shape[:1]) if "bias" in state.keys else None)

    @property
    def multiplications(self) -> int:
        return self.weight.size

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("Projection", types, [len(self.weight)] * 2)

    @cached_property
    def project(self) -> Project:
        """The map itself. Call it on an array or a column, for xW + bias as an array.

        An undefined row is all NaN. The plain cosine of projected vectors is this measure.

        Examples:
            >>> Projection([[1], [10]], bias=[0.5]).project([[1, 2], [3, 4]]).tolist()
            [[21.5], [43.5]]
        """
        return Project(self.weight, self.bias)

    @cached_property
    def _map(self) -> LinearMap:
        return AnglePreservingMap(self.weight, self.bias)

    def fill(self, out: Array, *operands: Array) -> None:
        fill_mapped(out, operands, [self._map] * 2, _COSINE.fill, out.dtype)

    def inner_product(self, width: int) -> InnerProduct:
        is_linear = self.bias is None or not self.bias.any()
        return InnerProduct(self.project, self.project, "cosine", ignores_length=is_linear)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class MultiHead(Learned):
    """Several similarities at once: project x and y, cut each into equal parts, and score each pair of parts.

    The result is an Array column, or a trailing axis, with a score for each head.

    Args:
        projection_a: The matrix that x is multiplied by, of shape (width, projected width).
        projection_b: The same for y.
        num_heads: The number of parts. It divides both projected widths.
        inner: Scores each pair of parts. It is any measure that gives one score for two vectors, learned ones included.

    Examples:
        >>> MultiHead(np.eye(4), np.eye(4), 2)([1, 2, 3, 4], [1, 1, 1, 1]).tolist()
        [3.0, 7.0]
    """

    projection_a: Array
    projection_b: Array
    num_heads: int
    inner: Measure
    settings = ("num_heads", "inner")

    def __init__(self, projection_a: ArrayLike, projection_b: ArrayLike, num_heads: int, inner: Measure = _DOT) -> None:
        num_heads = whole_number("num_heads", num_heads)
        if not isinstance(inner, Measure) or len(inner.vector_operands) != 2 or inner.labelled or inner.score_shape:
            raise OptionError(f"inner should give one score for two vectors, as simsearch.Dot() does; found {inner!r}")
        heads = []
        for name, value in {"projection_a": projection_a, "projection_b": projection_b}.items():
            weight = read_weights(name, value, ("width", "projected width"))
            if weight.shape[1] % num_heads:
                raise OptionError(f"{num_heads} heads do not divide the {weight.shape[1]} columns of {name}")
            heads.append(VectorType(f"a head of {name}", weight.dtype, weight.shape[1] // num_heads))
            self._set(**{name: weight})
        inner.check_widths(heads)
        self._set(num_heads=num_heads, inner=inner, higher_is_closer=inner.higher_is_closer)

    @classmethod
    def random(
        cls,
        width_a: int,
        width_b: int | None = None,
        *,
        num_heads: int,
        projected_a: int | None = None,
        projected_b: int | None = None,
        inner: Measure = _DOT,
        seed: int = 0,
    ) -> Self:
        """Make a measure with Xavier-uniform projections.

        Args:
            width_a: The width of the first operand.
            width_b: The width of the second. None means `width_a`.
            num_heads: The number of parts.
            projected_a: The width of the first projection. None means `width_a`.
            projected_b: The width of the second projection. None means `width_b`.
            inner: Scores each pair of parts; the dot product by default.
            seed: Decides the weights.

        Returns:
            The measure.

        Examples:
            >>> MultiHead.random(8, num_heads=4)(np.ones(8), np.ones(8)).shape
            (4,)
        """
        width_b = width_a if width_b is None else width_b
        shape_a = width_a, width_a if projected_a is None else projected_a
        shape_b = width_b, width_b if projected_b is None else projected_b
        projection_a, projection_b = xavier(seed, shape_a, shape_b)
        return cls(projection_a, projection_b, num_heads, inner)

    def state_dict(self) -> dict[str, Array]:
        inner = self.inner.state_dict() if isinstance(self.inner, Learned) else {}
        own = {"tensor_1_projection": self.projection_a, "tensor_2_projection": self.projection_b}
        return own | {f"{INNER_PREFIX}.{name}": tensor for name, tensor in inner.items()}

    @classmethod
    def _from_state(cls, state: State, settings: dict[str, Any]) -> Self:
        a, b = (state.read(f"tensor_{side}_projection", ("width", "projected width")) for side in (1, 2))
        num_heads, inner, inner_state = settings.pop("num_heads"), settings.pop("inner"), state.under(INNER_PREFIX)
        if isinstance(inner, type) and issubclass(inner, Learned):
            inner = inner._build(inner_state, settings)
        elif inner_state.keys and not (isinstance(inner, Learned) and inner.has_weights_of(inner_state)):
            raise OptionError(
                f"inner={inner!r} would ignore the weights under {INNER_PREFIX!r}; "
                "pass their class and its settings, such as inner=simsearch.Bilinear, activation=None"
            )
        return cls(a, b, num_heads, inner)

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.num_heads,)

    @property
    def multiplications(self) -> int:
        return self.projection_a.size + self.projection_b.size

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("MultiHead", types, [len(self.projection_a), len(self.projection_b)])

    @cached_property
    def _maps(self) -> list[LinearMap]:
        return [LinearMap(self.projection_a), LinearMap(self.projection_b)]

    def _fill_heads(self, out: Array, *projected: Array) -> None:
        whole = [side if len(side) == len(out) else side.repeat(len(out), axis=0) for side in projected]
        self.inner.fill(out.reshape(-1), *[side.reshape(out.size, -1) for side in whole])

    def fill(self, out: Array, *operands: Array) -> None:
        fill_mapped(out, operands, self._maps, self._fill_heads, out.dtype)

    def with_constant(self, position: int, vector: Array) -> Callable[..., None]:
        if type(self.inner) is not Dot:
            return self.fill
        projected = self._maps[position].in_float64(vector)
        other = (self.projection_b, self.projection_a)[position]
        weight = np.empty((len(other), self.num_heads))  # each head is now a plain dot product with one of its columns
        self._fill_heads(weight, other, projected)
        if not np.isfinite(weight).all():
            return self.fill
        folded = [LinearMap(weight)]
        return lambda out, *operands: fill_mapped(out, [operands[1 - position]], folded, keep, out.dtype)


def load_measure(path: str | os.PathLike[str]) -> Learned:
    """Open a saved measure of any kind."""
    return Learned.load(path)
