"""The weights file: safetensors, with the kind, the settings and a format version in its metadata."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from simsearch import atomic
from simsearch.errors import SchemaError, StorageError
from simsearch.kernels.jit import Array

VERSION = 1
_METADATA_KEY = "simsearch"
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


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


def write(path: str | os.PathLike[str], tensors: Mapping[str, Array], description: Mapping[str, Any]) -> None:
    header = {"version": VERSION, "measure": description, "checksum": checksum(tensors, description)}
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic.replacing(path) as aside:
        aside.write_bytes(safetensors.numpy.save(contiguous, {_METADATA_KEY: json.dumps(header)}))


def read(path: str | os.PathLike[str]) -> tuple[Mapping[str, Array], dict[str, Any] | None]:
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
