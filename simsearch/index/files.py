"""An index as a folder. Each save writes files of its own, and replacing the manifest is what makes them the index."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import faiss
import polars as pl
import safetensors.numpy
import xxhash
from filelock import FileLock

from simsearch import atomic
from simsearch.errors import SchemaError, StorageError
from simsearch.index import flat
from simsearch.index.contents import Contents

FORMAT_VERSION = 1
MANIFEST, LOCK = "simsearch-index.json", "simsearch-index.lock"
_ENDINGS = {"vectors": "faiss", "rows": "arrow", "arrays": "safetensors"}
_DATA_FILE = re.compile(rf"({'|'.join(_ENDINGS)})-[0-9a-f]{{16}}\.\w+|\.{re.escape(MANIFEST)}\.\w+\.part")


def is_saved(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _checksum_of(manifest: dict[str, Any]) -> str:
    fields = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _require_replaceable(folder: Path) -> None:
    """Accept a new path, an index, an empty folder, or what a killed first save left."""
    if not folder.exists() or is_saved(folder):
        return
    if not folder.is_dir() or any(
        not _DATA_FILE.fullmatch(name) for name in set(os.listdir(folder)) - {LOCK, MANIFEST}
    ):
        raise StorageError(f"{folder} exists and is not an index, so it was left alone; save to another path")


def _write(path: Path, write_to: Callable[[Any], object]) -> dict[str, Any]:
    # Through a Python file, since FAISS's own writer can return normally from a short write.
    with path.open("xb") as file:
        write_to(file)
    atomic.flush_to_disk(path)
    return {"name": path.name, "bytes": path.stat().st_size, "xxh3_128": _file_checksum(path)}


def _write_vectors(contents: Contents, file: Any) -> None:
    faiss.write_index(flat.index_holding(contents.matrix), faiss.PyCallbackIOWriter(file.write, 1 << 22))


def save(contents: Contents, path: str | os.PathLike[str]) -> None:
    if objects := [name for name, dtype in contents.table.schema.items() if dtype == pl.Object]:
        raise SchemaError(f"column {objects[0]!r} holds Python objects, which cannot be saved")
    folder = Path(path).expanduser()
    _require_replaceable(folder)
    folder.mkdir(exist_ok=True)
    writers: dict[str, Callable[[Any], object]] = {
        "vectors": lambda file: _write_vectors(contents, file),
        "rows": contents.table.write_ipc,
        "arrays": lambda file: file.write(safetensors.numpy.save(contents.arrays)),
    }
    with FileLock(folder / LOCK):
        _remove_unused(folder)
        try:
            token = secrets.token_hex(8)
            files = {
                role: _write(folder / f"{role}-{token}.{_ENDINGS[role]}", write) for role, write in writers.items()
            }
            manifest = {"format_version": FORMAT_VERSION, **contents.description, "files": files}
            atomic.flush_to_disk(folder)
            with atomic.replacing(folder / MANIFEST) as aside:
                aside.write_text(json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=2) + "\n")
        finally:
            _remove_unused(folder)


def _remove_unused(folder: Path) -> None:
    """Remove what earlier, failed or killed saves left. A process that has such a file mapped keeps its pages."""
    try:
        used = {file["name"] for file in _read_manifest(folder)["files"].values()}
    except StorageError:
        if (folder / MANIFEST).exists():
            return  # newer or damaged, so there is no telling which files it needs
        used = set()
    for name in set(filter(_DATA_FILE.fullmatch, os.listdir(folder))) - used:
        with suppress(OSError):
            (folder / name).unlink()


def _damaged(folder: Path, how: str) -> StorageError:
    return StorageError(f"the index at {folder} is damaged: {how}; restore it or build it again")


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not is_saved(folder):
        raise StorageError(f"{folder} is not a simsearch index: it has no {MANIFEST}")
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, f"{MANIFEST} cannot be read") from None
    if is_newer:
        raise StorageError(
            f"the index at {folder} has format version {manifest['format_version']}, which is newer than this "
            f"simsearch reads ({FORMAT_VERSION}); upgrade simsearch"
        )
    if manifest.get("checksum") != _checksum_of(manifest):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def _read(folder: Path, manifest: dict[str, Any], mmap: bool) -> Contents:
    paths = {}
    for role, file in manifest["files"].items():
        path = paths[role] = folder / Path(file["name"]).name
        if not path.is_file():
            raise _damaged(folder, f"{path.name} is missing")
        if path.stat().st_size != file["bytes"] or _file_checksum(path) != file["xxh3_128"]:
            raise _damaged(folder, f"{path.name} does not match its checksum")
    table, matrix = pl.read_ipc(paths["rows"].read_bytes()), flat.read(paths["vectors"], mmap)
    return Contents(manifest, table, matrix, safetensors.numpy.load(paths["arrays"].read_bytes()))


def load(path: str | os.PathLike[str], mmap: bool) -> Contents:
    folder = Path(path).expanduser()
    folder.stat()  # a missing path is the usual FileNotFoundError
    manifest = _read_manifest(folder)
    while True:
        try:
            return _read(folder, manifest, mmap)
        except (StorageError, OSError, RuntimeError):
            read_before, manifest = manifest, _read_manifest(folder)
            if manifest == read_before:  # otherwise a save replaced the files while they were being read
                raise
