"""The files of one segment: its vectors, its columns, and the arrays that a search needs."""

import hashlib
import io
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from simsearch import atomic
from simsearch.errors import SchemaError, StorageError
from simsearch.index import flat, mapped
from simsearch.index.mapped import MappedRows, RowFacts
from simsearch.index.segment import Segment
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import CACHE_LINE
from simsearch.kernels.list_scan import Coded
from simsearch.kernels.product import aligned
from simsearch.progress import progress
from simsearch.search.rows import Metric, Rows

Entry = dict[str, Any]  # what the manifest says of a file, or of a segment
COLUMN_FILE_BYTES = 64 << 20  # each such file is made in memory


def damaged(folder: Path, how: str) -> StorageError:
    return StorageError(f"the index at {folder} is damaged: {how}; restore it or build it again")


def _mismatch(path: Path) -> StorageError:
    return damaged(path.parent, f"{path.name} does not match its checksum")


def _checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checked_path(folder: Path, entry: Entry) -> Path:
    """Return a file's path, having checked its size, and its checksum if it has one for the whole."""
    path = folder / Path(entry["name"]).name
    if not path.is_file():
        raise damaged(folder, f"{path.name} is missing")
    if path.stat().st_size != entry["bytes"] or ("xxh3_128" in entry and _checksum_of(path) != entry["xxh3_128"]):
        raise _mismatch(path)
    return path


def file_names(entry: Entry) -> list[str]:
    """Return the files of a segment that stay the same when its rows are removed."""
    return [file["name"] for file in (entry["vectors"], entry["arrays"], *entry["columns"])]


@contextmanager
def _new_file(folder: Path, role: str, ending: str) -> Iterator[tuple[IO[bytes], Entry]]:
    path = folder / f"{role}-{secrets.token_hex(8)}.{ending}"
    entry: Entry = {"name": path.name}
    with path.open("x+b") as file:
        yield file, entry
    atomic.flush_to_disk(path)
    entry["bytes"] = path.stat().st_size


def write_small_array(folder: Path, role: str, array: Array) -> Entry:
    """Write a .npy file that is named after its content, unless it is there already."""
    np.save(buffer := io.BytesIO(), array)
    content = buffer.getvalue()
    checksum = xxhash.xxh3_128_hexdigest(content)
    path = folder / f"{role}-{checksum[:16]}.npy"
    if not (path.is_file() and path.read_bytes() == content):
        with atomic.replacing(path) as aside:
            aside.write_bytes(content)
    return {"name": path.name, "bytes": len(content), "xxh3_128": checksum}


def write_vectors(folder: Path, stretches: Iterable[Rows], width: int, metric: Metric) -> tuple[Entry, MappedRows]:
    with _new_file(folder, "vectors", "faiss") as (file, entry):
        return entry, MappedRows(file, mapped.write_rows(file, stretches, width), metric, folder)


def as_arrow(table: pl.DataFrame) -> bytes:
    if objects := [name for name, dtype in table.schema.items() if dtype == pl.Object]:
        raise SchemaError(f"column {objects[0]!r} holds Python objects, which cannot be saved")
    # Newer Arrow strings are views, and would bring along the text of rows that were filtered out or removed.
    return table.write_ipc(None, compat_level=pl.CompatLevel.oldest(), record_batch_size=max(1, len(table))).getvalue()


def write_columns(folder: Path, table: pl.DataFrame) -> list[Entry]:
    entries, step = [], max(1, int(len(table) * COLUMN_FILE_BYTES // max(1, table.estimated_size())))
    for start in range(0, len(table) or 1, step):
        content = as_arrow(table[start : start + step])
        with _new_file(folder, "columns", "arrow") as (file, entry):
            file.write(content)
        entries.append(entry | {"xxh3_128": xxhash.xxh3_128_hexdigest(content)})
    return entries


def finish_segment(folder: Path, vectors: Entry, columns: list[Entry], rows: MappedRows, segment: Segment) -> Entry:
    """Write the arrays one after another, each on a cache line and with a checksum. Return the segment's entry."""
    groups = {"rows": RowFacts(rows.defined, rows.checksums)._asdict(), **segment.search_arrays()}
    with _new_file(folder, "arrays", "bin") as (file, entry):
        for group, arrays in groups.items():
            entry[group] = {name: _write_array(file, array) for name, array in arrays.items()}
    return {"rows": len(rows), "width": rows.width, "vectors": vectors, "columns": columns, "arrays": entry}


def _write_array(file: IO[bytes], array: Array) -> Entry:
    offset, checksum, content = file.tell(), xxhash.xxh3_128(), np.ravel(array).view(np.uint8)
    pieces = [content[start : start + mapped.STRETCH_BYTES] for start in range(0, len(content), mapped.STRETCH_BYTES)]
    for piece in [*pieces, np.zeros(-len(content) % CACHE_LINE, np.uint8)]:
        file.write(piece.data)
        checksum.update(piece.data)
        mapped.release(piece)
    return {"dtype": array.dtype.str, "shape": list(array.shape), "offset": offset, "xxh3_128": checksum.hexdigest()}


def write_segment(folder: Path, segment: Segment, live: Array) -> Entry:
    """Write the live rows, a stretch at a time."""
    chosen, whole = np.flatnonzero(live), bool(live.all())

    def stretches() -> Iterator[Rows]:
        with progress("Saving", len(chosen)) as advance:
            for stretch in mapped.in_stretches([(segment.rows, chosen)]):
                yield stretch
                advance(len(stretch))

    columns = write_columns(folder, segment.table if whole else segment.table[chosen])
    vectors, rows = write_vectors(folder, stretches(), segment.rows.width, segment.rows.metric)
    return finish_segment(folder, vectors, columns, rows, segment if whole else segment.keeping(live, rows))


class _SavedArrays(Mapping[str, Array]):
    """Arrays that are checked when they are asked for, so that opening an index need not read its codes."""

    def __init__(self, path: Path, content: Array, entries: dict[str, Entry]) -> None:
        self._path, self._content, self._entries = path, content, entries

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        start, size = entry["offset"], math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize
        padded = self._content[start : start + size + -size % CACHE_LINE]
        if xxhash.xxh3_128_hexdigest(padded.data) != entry["xxh3_128"]:
            raise _mismatch(self._path)
        return padded[:size].view(entry["dtype"]).reshape(entry["shape"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _read_into(array: Array, file: IO[bytes]) -> Array:
    file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
    return array


def read_columns(paths: Iterable[Path], mmap: bool) -> pl.DataFrame:
    def read(path: Path) -> pl.DataFrame:
        if mmap:
            with path.open("rb") as file, suppress(pa.ArrowNotImplementedError):  # PyArrow has no 128-bit integers
                content = mapped.map_file(file)
                table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
                frame = pl.DataFrame(dict(zip(table.column_names, pl.DataFrame(table), strict=True)))
                mapped.release(content)  # Polars has read through any text
                return frame
        return pl.read_ipc(path.read_bytes())

    return pl.concat(map(read, paths), how="vertical_relaxed", rechunk=False)


def read_vectors(path: Path, width: int, facts: RowFacts, metric: Metric, mmap: bool) -> Rows:
    with path.open("rb") as file:
        if file.read(flat.HEADER_BYTES) != flat.header(len(facts.defined), width):
            raise _mismatch(path)
        if mmap:
            return MappedRows(file, facts, metric, path.parent)
        rows = Rows(_read_into(flat.allocate(len(facts.defined), width), file), facts.defined, metric)
    try:
        mapped.check_all(rows.matrix, facts.checksums)
    except StorageError:
        raise _mismatch(path) from None
    return rows


def read_segment(folder: Path, entry: Entry, metric: Metric, mmap: bool) -> Segment:
    path = checked_path(folder, entry["arrays"])
    size = entry["arrays"]["bytes"]
    with path.open("rb") as file:
        is_mapped = mmap and size >= mapped.STRETCH_BYTES  # each mapping holds a file descriptor
        content = mapped.map_file(file) if is_mapped else frozen(_read_into(aligned((size,), np.dtype(np.uint8)), file))

    def arrays(group: str) -> Mapping[str, Array]:
        saved = _SavedArrays(path, content, entry["arrays"][group])
        return saved if is_mapped else dict(saved)

    facts = RowFacts(**arrays("rows"))
    rows = read_vectors(checked_path(folder, entry["vectors"]), entry["width"], facts, metric, mmap)
    table = read_columns([checked_path(folder, file) for file in entry["columns"]], mmap)
    # Lists only speed a search up. With some of their arrays missing, it is exact.
    lists = arrays("lists") if entry["arrays"]["lists"].keys() >= set(Coded._fields) else None
    return Segment(rows, table, lists=lists, codes=arrays("codes"))
