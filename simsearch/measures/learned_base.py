"""What the learned measures share: equality, pickling, files and state dicts."""

import dataclasses
import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from simsearch.errors import OptionError, StorageError
from simsearch.kernels.jit import Array
from simsearch.measures import plain
from simsearch.measures.base import Measure
from simsearch.measures.weights import State, read_file, write_file


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Learned(Measure):
    """A measure with weights."""

    settings: ClassVar[tuple[str, ...]] = ()  # the fields that a state dict cannot tell

    @abstractmethod
    def state_dict(self) -> dict[str, Array]:
        """Export the weights.

        Returns:
            The arrays, under the names and in the layout that `from_state_dict` takes.

        Examples:
            >>> import simsearch as ss
            >>> list(ss.Bilinear.random(2).state_dict())
            ['weight_matrix', 'bias']
        """

    @classmethod
    @abstractmethod
    def _from_state(cls, state: State, settings: dict[str, Any]) -> Self:
        """Build the measure, taking out of `settings` those that it uses."""

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, ArrayLike], *, prefix: str = "", **settings: Any) -> Self:
        """Build the measure from PyTorch's weights, without importing PyTorch.

        Args:
            state_dict: Tensors or arrays by name. AllenNLP's leading underscores are ignored.
            prefix: Picks one module of a whole model, such as "head". The default takes the top level.
            **settings: What a state dict does not hold, which must all be stated: `activation` (even if it is None) for
                `Bilinear` and `Trilinear`; `num_heads` and `inner` for `MultiHead`. For an `inner` with weights, pass
                its class and its own settings.

        Returns:
            The measure.

        Examples:
            >>> import simsearch as ss
            >>> state = {"head.weight_matrix": [[2.0]], "head.bias": [1.0]}
            >>> ss.Bilinear.from_state_dict(state, prefix="head", activation=None)([3], [4])
            25.0
        """
        measure = cls._build(State(state_dict, prefix), settings)
        if settings:
            raise OptionError(f"this {cls.__name__} has no setting {', '.join(map(repr, settings))}")
        return measure

    @classmethod
    def _build(cls, state: State, settings: dict[str, Any]) -> Self:
        if missing := [f"{name}=" for name in cls.settings if name not in settings]:
            raise OptionError(f"a state dict does not tell all about a {cls.__name__}; pass {' and '.join(missing)}")
        return cls._from_state(state, settings)

    def has_weights_of(self, state: State) -> bool:
        return self._from_state(state, {name: getattr(self, name) for name in self.settings}) == self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the measure as a safetensors file. A callable activation cannot be saved.

        Args:
            path: Where to write. An earlier file stays whole if this fails.

        Examples:
            >>> import simsearch as ss
            >>> ss.Bilinear.random(2, activation="tanh").save("head.safetensors")
            >>> ss.Bilinear.load("head.safetensors")
            Bilinear(weight=<2 x 2>, bias=0.0, activation='tanh')
        """
        write_file(path, self.state_dict(), _describe(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, prefix: str = "", **settings: Any) -> Self:
        """Read what `save` wrote, or a state dict in a safetensors file.

        Args:
            path: The file. Its tensors may be float16, bfloat16, float32 or float64.
            prefix: Picks one module of a whole model, such as "head". The default takes the top level.
            **settings: For a state dict, as in `from_state_dict`. A file from `save` needs none.

        Returns:
            The measure.

        Examples:
            >>> import simsearch as ss
            >>> ss.Bilinear.random(2, activation="tanh").save("head.safetensors")
            >>> ss.Bilinear.load("head.safetensors")
            Bilinear(weight=<2 x 2>, bias=0.0, activation='tanh')
        """
        tensors, description = read_file(path)
        if description is None:
            if cls is Learned:
                raise StorageError(
                    f"{path} is a plain state dict, which does not say what measure it is; "
                    "load it with its class, such as simsearch.Bilinear.load(path, activation=None), and save that"
                )
            return cls.from_state_dict(tensors, prefix=prefix, **settings)
        measure = _restore(description, State(tensors, prefix))
        if not isinstance(measure, cls):
            raise StorageError(f"{path} holds a {type(measure).__name__}, not a {cls.__name__}")
        for name, value in settings.items():
            if name not in measure.settings or getattr(measure, name) != value:
                raise OptionError(f"{path} holds {measure!r}, which does not have {name}={value!r}")
        return measure

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._fields().values())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            np.array_equal(value, getattr(other, name)) for name, value in self._fields().items()
        )

    def __hash__(self) -> int:
        return hash((type(self), *[np.shape(value) for value in self._fields().values()]))

    def __repr__(self) -> str:
        shown = [
            f"{name}=<{' x '.join(map(str, value.shape))}>" if isinstance(value, np.ndarray) else f"{name}={value!r}"
            for name, value in self._fields().items()
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


INNER_PREFIX = "internal_similarity"


def _kinds() -> dict[str, Any]:
    """Return the measures that a file may name. A user's own subclass is not among them."""
    own = [kind for kind in Learned.__subclasses__() if kind.__module__.startswith(f"{__package__}.")]
    kinds: list[type] = [plain.Cosine, plain.Dot, plain.Euclidean, plain.Manhattan, *own]
    return {kind.__name__: kind for kind in kinds}


def _describe(measure: Any) -> dict[str, Any]:
    kind = type(measure).__name__
    if _kinds().get(kind) is not type(measure):
        raise OptionError(f"{kind} is not one of simsearch's similarities, so it cannot be saved")
    names = measure.settings if isinstance(measure, Learned) else vars(measure)
    settings = {name: getattr(measure, name) for name in names}
    if callable(settings.get("activation")):
        raise OptionError("a callable activation cannot be saved; name one, or save with none and apply it afterwards")
    if "inner" in settings:
        settings["inner"] = _describe(settings["inner"])
    return {"kind": kind, "settings": settings}


def _restore(description: Mapping[str, Any], state: State) -> Any:
    kind, settings = _kinds().get(description["kind"]), dict(description["settings"])
    if kind is None:
        raise StorageError(f"this simsearch has no measure {description['kind']!r}")
    if "inner" in settings:
        settings["inner"] = _restore(settings["inner"], state.under(INNER_PREFIX))
    return kind._build(state, settings) if issubclass(kind, Learned) else kind(**settings)
