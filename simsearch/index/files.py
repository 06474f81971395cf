"""An index as a folder. A save adds files for what has changed, and replacing the manifest makes them the index."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import xxhash
from filelock import FileLock

from simsearch import atomic
from simsearch.errors import StorageError
from simsearch.index import format_1, segment_files
from simsearch.index.mapped import gather_rows
from simsearch.index.segment import Arrays, SavedAs, Segment
from simsearch.index.segment_files import Entry, checked_path, damaged, write_small_array
from simsearch.index.snapshot import Settings, Snapshot
from simsearch.search.rows import Rows

FORMAT_VERSION = 2
MANIFEST, LOCK = "simsearch-index.json", "simsearch-index.lock"
_DATA_FILE = re.compile(
    r"(vectors|columns|arrays|removed|sample|rows)-[0-9a-f]{16}\.\w+"
    rf"|\.({re.escape(MANIFEST)}|(removed|sample)-[0-9a-f]{{16}}\.npy)\.\w+\.part"
)


@dataclass
class History:
    """What an `Index` object has read and written, by which a save knows if it would undo another's."""

    identity: str = field(default_factory=lambda: secrets.token_hex(8))  # the same through every update of one build
    loaded_from: Path | None = None
    checksums: dict[Path, str] = field(default_factory=dict)  # of each folder's manifest, as last seen

    def require_current(self, folder: Path, manifest: Entry) -> None:
        is_ours = folder == self.loaded_from or manifest.get("identity") == self.identity
        if is_ours and self.checksums.get(folder, manifest["checksum"]) != manifest["checksum"]:
            raise StorageError(
                f"the index at {folder} has changed since this copy of it was loaded or saved, and saving would undo "
                "that; load it again and repeat the update, or let writers take turns with Index.editing(path)"
            )


def is_saved(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


def _checksum_of(manifest: Entry) -> str:
    fields = {name: value for name, value in manifest.items() if name != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def read_manifest(folder: Path) -> Entry:
    folder.stat()  # a missing path is the usual FileNotFoundError
    if not is_saved(folder):
        raise StorageError(f"{folder} is not a simsearch index: it has no {MANIFEST}")
    try:
        manifest: Entry = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged(folder, f"{MANIFEST} cannot be read") from None
    if is_newer:
        raise StorageError(
            f"the index at {folder} has format version {manifest['format_version']}, which is newer than this "
            f"simsearch reads ({FORMAT_VERSION}); upgrade simsearch"
        )
    if manifest.get("checksum") != _checksum_of(manifest):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def _names_in(manifest: object) -> Iterator[str]:
    """Yield every file that a manifest of any version mentions."""
    if isinstance(manifest, dict) and isinstance(manifest.get("name"), str):
        yield manifest["name"]
    elif isinstance(manifest, dict | list):
        for part in manifest.values() if isinstance(manifest, dict) else manifest:
            yield from _names_in(part)


def _remove_unused(folder: Path) -> None:
    """Remove what earlier, failed or killed saves left. A process that has such a file mapped keeps its pages."""
    try:
        used = set(_names_in(read_manifest(folder)))
    except StorageError:
        if (folder / MANIFEST).exists():
            return  # newer or damaged, so there is no telling which files it needs
        used = set()
    for name in set(filter(_DATA_FILE.fullmatch, os.listdir(folder))) - used:
        with suppress(OSError):
            (folder / name).unlink()


def _require_replaceable(folder: Path) -> None:
    """Accept a new path, an index, an empty folder, or what a killed first save left."""
    if not folder.exists() or is_saved(folder):
        return
    if not folder.is_dir() or not all(map(_DATA_FILE.fullmatch, set(os.listdir(folder)) - {LOCK, MANIFEST})):
        raise StorageError(f"{folder} exists and is not an index, so it was left alone; save to another path")


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the folder, once no other thread or process is writing to it. The same thread may enter again."""
    folder = Path(path).expanduser().resolve()
    _require_replaceable(folder)
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    with FileLock(folder / LOCK, is_singleton=True):
        _remove_unused(folder)
        try:
            yield folder
        finally:
            _remove_unused(folder)
            if is_new and os.listdir(folder) == [LOCK]:  # nothing was saved
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    folder.rmdir()


def publish(folder: Path, settings: Settings, segments: list[Entry], next_row_number: int, history: History) -> None:
    """Make these segments the folder's index."""
    sample = settings.sample
    manifest = {
        "format_version": FORMAT_VERSION,
        "identity": history.identity,
        "metric": settings.metric,
        "on": settings.on,
        "recall": settings.recall,
        "next_row_number": next_row_number,
        "sample": None if sample is None else write_small_array(folder, "sample", sample.matrix[sample.defined]),
        "segments": segments,
    }
    checksum = _checksum_of(manifest)
    atomic.flush_to_disk(folder)
    with atomic.replacing(folder / MANIFEST) as aside:
        aside.write_text(json.dumps(manifest | {"checksum": checksum}) + "\n")
    history.checksums[folder] = checksum


def _stamps(folder: Path, entry: Entry) -> list[tuple[int, int]] | None:
    """Return what changes when a segment's files do; None if one is gone."""
    with suppress(FileNotFoundError):
        stats = [(folder / name).stat() for name in segment_files.file_names(entry)]
        return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return None


def _save_segment(folder: Path, segment: Segment, version: int) -> Entry:
    """Write a segment, or just note its removed rows if the folder has it already."""
    saved, live = segment.saved_as.get(folder), segment.is_live(version)
    if saved is None or saved.stamps is None or saved.stamps != _stamps(folder, saved.entry):
        entry = segment_files.write_segment(folder, segment, live)
        saved = segment.saved_as[folder] = SavedAs(entry, version, _stamps(folder, entry))
    removed = np.flatnonzero(~live[segment.is_live(saved.version)]).astype(np.uint32)
    return saved.entry | {"removed": write_small_array(folder, "removed", removed) if len(removed) else None}


def save(snapshot: Snapshot, folder: Path, history: History) -> None:
    """Save to a folder that `writing` has given."""
    manifest = None
    with suppress(StorageError):  # a new or damaged folder holds no update to lose
        manifest = read_manifest(folder)
    if manifest is not None:
        history.require_current(folder, manifest)
    segments = [_save_segment(folder, segment, snapshot.version) for segment in snapshot.segments]
    publish(folder, snapshot.settings, segments, snapshot.next_row_number, history)


class Packed(NamedTuple):
    """An index's live rows, to be pickled."""

    settings: Settings
    segments: list[tuple[Rows, bytes, dict[str, Arrays]]]  # the vectors, the columns and the search arrays
    next_row_number: int


def pack(snapshot: Snapshot) -> Packed:
    segments = []
    for segment, live in zip(snapshot.segments, snapshot.live, strict=True):
        kept = segment if live is None else segment.keeping(live, segment.rows.take(live))
        segments.append((kept.rows, segment_files.as_arrow(kept.table), kept.search_arrays()))
    return Packed(snapshot.settings, segments, snapshot.next_row_number)


def unpack(packed: Packed) -> Snapshot:
    segments = tuple(
        Segment(gather_rows([(rows, np.arange(len(rows)))], rows.width), pl.read_ipc(columns), **arrays)
        for rows, columns, arrays in packed.segments
    )
    return Snapshot(packed.settings, segments, (0,) * len(segments), packed.next_row_number)


def _read(folder: Path, manifest: Entry, mmap: bool) -> Snapshot:
    metric, sample, segments, removed = manifest["metric"], None, [], []
    if manifest["sample"]:
        matrix = np.load(checked_path(folder, manifest["sample"]))
        sample = Rows(matrix, np.ones(len(matrix), bool), metric)
    for entry in manifest["segments"]:
        stamps = _stamps(folder, entry)
        segment = segment_files.read_segment(folder, entry, metric, mmap)
        segment.saved_as[folder] = SavedAs(entry, 0, stamps)
        rows = np.load(checked_path(folder, entry["removed"])) if entry["removed"] else np.empty(0, np.uint32)
        segment.removed_in[rows] = 1
        segments.append(segment)
        removed.append(len(rows))
    settings = Settings(metric, manifest["on"], manifest["recall"], sample)
    return Snapshot(settings, tuple(segments), tuple(removed), manifest["next_row_number"], version=1)


def load(path: str | os.PathLike[str], mmap: bool) -> tuple[Snapshot, History]:
    folder = Path(path).expanduser().resolve()
    manifest = read_manifest(folder)
    while True:
        try:
            snapshot = (format_1.read if manifest["format_version"] == 1 else _read)(folder, manifest, mmap)
        except (StorageError, OSError):
            read_before, manifest = manifest, read_manifest(folder)
            if manifest == read_before:  # otherwise a save replaced the files while they were being read
                raise
        else:
            identity = manifest.get("identity", manifest["checksum"][:16])
            return snapshot, History(identity, folder, {folder: manifest["checksum"]})
