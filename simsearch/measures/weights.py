"""Weights as users hold them: arrays, PyTorch tensors, state dicts and files.

A saved measure is a safetensors file, with the kind, the settings and a format version in its metadata.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import ArrayLike

from simsearch import atomic
from simsearch.errors import DataError, SchemaError, StorageError
from simsearch.kernels.jit import Array
from simsearch.options import whole_number
from simsearch.vectors.arrays import as_numbers

VERSION = 1
_METADATA_KEY = "simsearch"
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_MOST_KEYS_SHOWN = 12


def read_weights(name: str, value: ArrayLike, *shapes: tuple[int | str, ...]) -> Array:
    """Return a read-only float32 or float64 copy that has one of the shapes. A word there stands for any length."""
    array = as_numbers(name, value)
    if array.dtype.kind not in "fiu":
        raise SchemaError(f"{name} should hold numbers; found {array.dtype}")
    if not array.size or not any(_has_shape(array, shape) for shape in shapes):
        expected = " or ".join(str(shape).replace("'", "") for shape in shapes)
        raise SchemaError(f"{name} should have shape {expected}; found {array.shape}")
    array = np.array(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, order="C")
    if not (finite := np.isfinite(array)).all():
        place = tuple(np.argwhere(~finite)[0].tolist())
        raise DataError(f"{name} should be finite; found {array[place]}" + (f" at {list(place)}" if place else ""))
    array.setflags(write=False)
    return array


def _has_shape(array: Array, shape: tuple[int | str, ...]) -> bool:
    return array.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == found for wanted, found in zip(shape, array.shape, strict=True)
    )


def read_scalar_bias(value: ArrayLike | None) -> float:
    return 0.0 if value is None else float(read_weights("bias", value, (), (1,)).item())


def read_weight_and_bias(weight: ArrayLike, bias: ArrayLike | None) -> tuple[Array, Array | None]:
    matrix = read_weights("weight", weight, ("width", "projected width"))
    return matrix, None if bias is None else read_weights("bias", bias, matrix.shape[1:])


def xavier(seed: int, *shapes: tuple[int, int]) -> list[Array]:
    """Return a Xavier-uniform matrix of each shape."""
    generator = np.random.default_rng(whole_number("seed", seed, least=0))
    limits = [math.sqrt(6 / sum(whole_number("a width", length) for length in shape)) for shape in shapes]
    return [
        generator.uniform(-limit, limit, shape).astype(np.float32) for limit, shape in zip(limits, shapes, strict=True)
    ]


def _plain(key: str) -> str:
    return ".".join(part.lstrip("_") for part in key.split(".") if part)


class State:
    """The entries of a state dict under a prefix. AllenNLP's leading underscores are ignored."""

    def __init__(self, entries: Mapping[str, ArrayLike], prefix: str = "") -> None:
        if not isinstance(entries, Mapping):
            found = type(entries).__name__
            raise SchemaError(f"expected a state dict, such as module.state_dict(); found {found}")
        self._entries, self._prefix = entries, prefix
        start = _plain(prefix) and f"{_plain(prefix)}."
        plain = {_plain(str(key)): key for key in entries}
        self.keys = {name.removeprefix(start): key for name, key in plain.items() if name.startswith(start)}

    def under(self, prefix: str) -> "State":
        return State(self._entries, f"{self._prefix}.{prefix}")

    def read(self, name: str, *shapes: tuple[int | str, ...]) -> Array:
        if name not in self.keys:
            keys = [repr(key) for key in self._entries]
            keys.sort(key=lambda key: name not in key)
            shown = ", ".join(keys[:_MOST_KEYS_SHOWN]) + (", ..." if len(keys) > _MOST_KEYS_SHOWN else "")
            wanted = _plain(f"{self._prefix}.{name}")
            raise SchemaError(f"the state dict has no {wanted!r} (is prefix= right?); its keys are {shown or 'none'}")
        return read_weights(repr(self.keys[name]), self._entries[self.keys[name]], *shapes)


class _Tensors(Mapping[str, Array]):
    """Decodes a tensor when it is asked for, since a whole model's file holds others, of any type."""

    def __init__(self, data: bytes) -> None:
        self._raw = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]

    def __getitem__(self, name: str) -> Array:
        dtype, shape, data = (self._raw[name][part] for part in ("dtype", "shape", "data"))
        if dtype == "BF16":  # the upper half of a float32
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
        if dtype not in _FLOATS:
            raise SchemaError(f"{name!r} should be float16, bfloat16, float32 or float64; found {dtype}")
        return np.frombuffer(data, _FLOATS[dtype]).reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._raw))

    def __len__(self) -> int:
        return len(self._raw)


def checksum(tensors: Mapping[str, Array], description: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()


def write_file(path: str | os.PathLike[str], tensors: Mapping[str, Array], description: Mapping[str, Any]) -> None:
    header = {"version": VERSION, "measure": description, "checksum": checksum(tensors, description)}
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic.replacing(path) as aside:
        aside.write_bytes(safetensors.numpy.save(contiguous, {_METADATA_KEY: json.dumps(header)}))


def read_file(path: str | os.PathLike[str]) -> tuple[Mapping[str, Array], dict[str, Any] | None]:
    """Return the tensors, and the measure's description; None if the file is a plain state dict."""
    data = Path(path).expanduser().read_bytes()
    try:
        tensors = _Tensors(data)
    except safetensors.SafetensorError as error:
        raise StorageError(
            f"{path} is damaged, or is not a safetensors file ({error}); "
            "for a file from torch.save, pass the loaded dict to from_state_dict"
        ) from None
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if _METADATA_KEY not in metadata:
        return tensors, None
    try:
        header = json.loads(metadata[_METADATA_KEY])
        if header["version"] != VERSION:
            raise StorageError(f"{path} has format version {header['version']}; this simsearch reads {VERSION}")
        if header["checksum"] == checksum(tensors, header["measure"]):
            return tensors, header["measure"]
    except (json.JSONDecodeError, KeyError, TypeError):
        pass
    raise StorageError(f"{path} is damaged: its contents do not match their checksum")
