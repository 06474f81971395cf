"""`write`: a table to a file that appears only when it is whole."""

import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from queue import Full, Queue
from typing import Any, BinaryIO

import polars as pl

from simsearch.atomic import replacing
from simsearch.errors import DataError, OptionError, SchemaError
from simsearch.tables.cells import without_formulas
from simsearch.tables.columns import column
from simsearch.tables.parsing import holds_vectors
from simsearch.tables.paths import Kind, kind_of
from simsearch.tables.source import lazy_batches
from simsearch.tables.store import PathLike, is_url
from simsearch.tables.xlsx import MOST_ROWS, require_openpyxl, write_xlsx

_ENDINGS = [".parquet", ".pq", ".arrow", ".ipc", ".feather", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx"]
_SCRATCH_GROUP_BYTES = 16 << 20
_GROUP_NUMBERS = 2 << 20
_USUAL_WIDTH = 512


def check_output(path: PathLike) -> Kind:
    """Return the kind of file that `path` asks for. Call it before long work, to fail early."""
    given, kind = os.fspath(path), kind_of(path)
    if kind is None or Path(given).suffix.lower() not in _ENDINGS:
        raise OptionError(f"{given}: the file ending should say what to write: {', '.join(_ENDINGS)}")
    if kind == "xlsx":
        require_openpyxl(path)
        if is_url(path):
            raise OptionError(f"{given}: .xlsx is written only to a disk")
    if not is_url(path):
        check_destination(path)
    return kind


def check_destination(path: PathLike) -> None:
    given, target = os.fspath(path), Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
    if target.exists() and not target.is_file():
        raise OptionError(f"{given} is not a regular file, so it cannot be replaced")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The folder does not exist", given)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), given)


def _group_rows(schema: pl.Schema) -> int:
    """Size row groups by their numbers: writers and readers hold several at once."""
    widths = (
        dtype.size if isinstance(dtype, pl.Array) else _USUAL_WIDTH if isinstance(dtype, pl.List) else 4
        for dtype in schema.dtypes()
    )
    return min(max(_GROUP_NUMBERS // max(1, sum(widths)), 256), 1 << 17)


def _json_ready(values: pl.Expr, dtype: Any) -> pl.Expr | None:
    """Return what to write in place of these values, or None if they can stay."""
    if isinstance(dtype, pl.BaseExtension):
        inner = _json_ready(stored := values.ext.storage(), dtype.ext_storage())
        return stored if inner is None else inner
    if isinstance(dtype, pl.List | pl.Array):
        inner = _json_ready(pl.element(), dtype.inner)
        return None if inner is None else values.cast(pl.List(dtype.inner)).list.eval(inner)
    if isinstance(dtype, pl.Map):
        inner = _json_ready(values.map.entries(), pl.List(pl.Struct({"key": dtype.key, "value": dtype.value})))
        return None if inner is None else inner.list.to_map()
    if isinstance(dtype, pl.Struct):
        fields = [_json_ready(pl.field(field.name), field.dtype) for field in dtype.fields]
        changed = [field for field in fields if field is not None]
        return values.struct.with_fields(changed) if changed else None
    return values.bin.encode("base64") if dtype == pl.Binary else None


def as_json_types(frame: pl.DataFrame) -> pl.DataFrame:
    """Unwrap extension types, and spell bytes in base64."""
    columns = [_json_ready(column(name), dtype) for name, dtype in frame.schema.items()]
    return frame.with_columns(values for values in columns if values is not None)


def as_flat_types(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Spell vectors and other nested values as JSON, and durations as ISO 8601."""
    schema = frame.collect_schema()

    def as_json(name: str) -> pl.Expr:
        wrapped = pl.struct(column(name).alias("v")).struct.json_encode()
        return pl.when(column(name).is_not_null()).then(wrapped.str.slice(len('{"v":')).str.head(-1)).alias(name)

    return frame.with_columns(
        *(as_json(name) for name, dtype in schema.items() if dtype.is_nested()),
        *(column(name).dt.to_string() for name, dtype in schema.items() if dtype == pl.Duration),
    )


def _has_infinity(values: pl.Series) -> bool:
    if isinstance(values.dtype, pl.Struct):
        return any(_has_infinity(field.alias("")) for field in values.struct.unnest())
    if isinstance(values.dtype, pl.List | pl.Array):
        return _has_infinity(values.explode())
    return values.dtype.is_float() and values.is_infinite().any()


def for_text(frame: pl.DataFrame, *, is_json: bool = True) -> pl.DataFrame:
    """Spell the types that JSON lacks, and refuse an infinity, which would become null. CSV's nested cells are JSON."""
    frame = as_json_types(frame)
    for values in frame:
        if (is_json or values.dtype.is_nested()) and _has_infinity(values.alias("")):
            raise DataError(f"column {values.name!r} holds an infinity, which JSON cannot; write .parquet or .arrow")
    return frame


def _sink(frame: pl.LazyFrame, target: str | BinaryIO, kind: Kind, bom: bool) -> None:
    schema = frame.collect_schema()
    if kind == "parquet":
        has_vectors = any(map(holds_vectors, schema.dtypes()))  # on which zstd takes twice as long, to save 8%
        frame.sink_parquet(target, row_group_size=_group_rows(schema), compression="snappy" if has_vectors else "zstd")
    elif kind == "ipc":
        frame.sink_ipc(target, record_batch_size=_group_rows(schema), compat_level=pl.CompatLevel.oldest())
    elif kind == "json":
        frame.sink_ndjson(target)
    elif kind == "xlsx":
        write_xlsx(as_flat_types(frame).head(MOST_ROWS + 1).collect(), target)
    else:
        null = '""' if len(schema) == 1 else ""  # an empty line would not count as a row
        as_flat_types(frame).sink_csv(
            target, separator="," if kind == "csv" else "\t", null_value=null, include_bom=bom
        )


def _sink_batches(batches: Iterator[pl.DataFrame], target: str | BinaryIO, kind: Kind, bom: bool) -> None:
    """Make the batches on this thread, which sees Ctrl-C and has the caller's thread limit, while Polars writes."""
    first = next(batches, None)
    if first is None:
        raise SchemaError("there are no batches to write; give at least one, which may be empty")
    waiting: Queue[pl.DataFrame | CancelledError | None] = Queue(maxsize=1)

    def receive(_columns: object) -> Iterator[pl.DataFrame]:
        while (batch := waiting.get()) is not None:
            if isinstance(batch, CancelledError):
                raise batch
            yield batch

    def send(batch: pl.DataFrame | CancelledError | None) -> None:
        while not writing.done():
            with suppress(Full):
                return waiting.put(batch, timeout=0.05)

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(_sink, lazy_batches(first.schema, receive), target, kind, bom)
        try:
            for batch in chain([first], batches):
                if batch.schema != first.schema:
                    raise SchemaError(f"batches should share one schema; found {first.schema}, then {batch.schema}")
                for group in batch.iter_slices(_group_rows(first.schema)):  # Polars queues by count, not by size
                    send(group)
                if writing.done():
                    break
            send(None)
            writing.result()
        except BaseException:
            send(CancelledError())
            raise


def write(batches: Iterable[pl.DataFrame], path: PathLike, *, bom: bool = False) -> None:
    """Write one or more frames of one schema as Parquet, Arrow IPC, JSON Lines, CSV, TSV or .xlsx, by file ending.

    The file is written aside and renamed when complete, so `path` may be one of the inputs, and a failure leaves it as
    it was. `bom` starts CSV and TSV with a byte-order mark.
    """
    kind = check_output(path)
    if kind not in ("parquet", "ipc"):
        batches = (for_text(batch, is_json=kind == "json") for batch in batches)
    if kind in ("csv", "tsv"):
        batches = without_formulas(batches, os.fspath(path))
    if is_url(path):  # an object store shows an upload only once it is complete
        _sink_batches(iter(batches), os.fspath(path), kind, bom)
        return
    # Given a name, a query that has failed may still create the file, after it was cleared away.
    with replacing(path) as aside, aside.open("wb") as file:
        _sink_batches(iter(batches), file, kind, bom)


def write_scratch(frame: pl.DataFrame, path: str, group_bytes: int, *, statistics: bool = False) -> None:
    """Write rows that only this attempt will read back."""
    group_rows = max(1, min(group_bytes, _SCRATCH_GROUP_BYTES) * frame.height // max(1, int(frame.estimated_size())))
    frame.write_parquet(
        path, compression="uncompressed", row_group_size=group_rows, statistics=statistics, mkdir=not is_url(path)
    )
