"""A saved matcher: safetensors, with its settings, a format version and a checksum in the metadata."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from simsearch.atomic import replacing
from simsearch.errors import StorageError
from simsearch.labeling.matching.comparison import Learned, Signal
from simsearch.labeling.matching.model import Belief
from simsearch.measures.weights import checksum
from simsearch.tables.store import PathLike

FORMAT, VERSION = "simsearch-matcher", 1


class Settings(NamedTuple):
    """Each list has an entry for each table."""

    on: list[list[str]]
    id: list[str | None]
    by: list[list[str]]
    relation: str


class Saved(NamedTuple):
    settings: Settings
    learned: Learned
    signals: list[Signal]
    belief: Belief


def write(path: PathLike, saved: Saved) -> None:
    kinds, whole_record, statistics, feature_scales = saved.learned
    tensors = {"weights": saved.belief.weights, "precision": saved.belief.precision}
    tensors |= {f"{name}/{field}": values for field, found in statistics.items() for name, values in found.items()}
    tensors = {name: values.copy(order="C") for name, values in tensors.items()}
    model = saved.settings._asdict() | {"kinds": kinds, "whole_record": whole_record, "features": feature_scales}
    model |= {"signals": saved.signals, "single": saved.belief.single}
    header = {"version": VERSION, "model": model, "checksum": checksum(tensors, model)}
    with replacing(path) as aside:
        aside.write_bytes(safetensors.numpy.save(tensors, {FORMAT: json.dumps(header)}))


def read(path: PathLike) -> Saved:
    file = Path(path).expanduser()
    file.open("rb").close()  # an OSError that names the cause
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            header = json.loads(stored.metadata()[FORMAT])
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        version, model = header["version"], header["model"]
        if version == VERSION and header["checksum"] != checksum(tensors, model):
            raise ValueError("its contents do not match their checksum")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged, or is not a saved matcher: {error}") from None
    if version != VERSION:
        raise StorageError(f"{path} has format version {version!r}, and this simsearch reads only {VERSION}")
    belief = Belief(tensors.pop("weights"), tensors.pop("precision"), tuple(model["single"]))
    statistics: dict[str, dict[str, Any]] = {}
    for key, values in tensors.items():
        name, field = key.split("/", 1)
        statistics.setdefault(field, {})[name] = values
    settings = Settings(*(model[name] for name in Settings._fields))
    learned = Learned(model["kinds"], model["whole_record"], statistics, model["features"])
    return Saved(settings, learned, [Signal(*signal) for signal in model["signals"]], belief)
