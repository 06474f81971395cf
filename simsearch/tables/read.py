"""Any accepted file, folder or glob as one table."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from simsearch.errors import Option, OptionError, StorageError
from simsearch.options import whole_number
from simsearch.tables import matrices
from simsearch.tables.blocks import Table, column_list, frame_of
from simsearch.tables.delimited import open_delimited, open_word_vectors
from simsearch.tables.jsonl import open_json
from simsearch.tables.keys import widen, widened
from simsearch.tables.parquet import ParquetTable, frame_from_arrow, pandas_counter
from simsearch.tables.parsing import Packed, check_packed
from simsearch.tables.paths import Dataset, Kind, kind_of, locate, partition_values
from simsearch.tables.rereading import SCANNED_PATH
from simsearch.tables.source import Batches, Source
from simsearch.tables.store import PathLike, is_url, reading
from simsearch.tables.xlsx import open_xlsx

BATCH_BYTES = 17 << 20  # just over the row groups that jobs write, which Polars then reads whole
_STORES = ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://", "file://")  # which PyArrow can list
_FORMATS = {"parquet": "Parquet", "ipc": "Arrow IPC", "json": "JSON", "csv": "CSV", "tsv": "TSV"}


def _open_ipc(file: str) -> Batches:
    """Read either of Arrow's layouts: the file, or the stream that Hugging Face datasets keep."""

    def reader(source: pa.NativeFile) -> pa.RecordBatchReader:
        if source.read_at(6, 0) != b"ARROW1":
            source.seek(0)
            return pa.ipc.open_stream(source)
        batches = pa.ipc.open_file(source)
        return pa.RecordBatchReader.from_batches(
            batches.schema, map(batches.get_batch, range(batches.num_record_batches))
        )

    def as_frame(batch: pa.RecordBatch | pa.Table, first_row: int) -> pl.DataFrame:
        columns = frame_from_arrow(batch).get_columns()
        if counter is not None:
            name, start, step = counter
            columns.append(pl.Series(name, start + step * (first_row + np.arange(len(batch)))))
        return frame_of(columns)

    def read(_numbered: bool) -> Iterator[pl.DataFrame]:
        first_row = 0
        with reading(file, "Arrow IPC"), pa.OSFile(file) as source:
            for batch in reader(source):
                yield as_frame(batch, first_row)
                first_row += len(batch)

    try:
        with pa.OSFile(file) as source:
            batches = reader(source)
            counter = pandas_counter(batches.schema, lambda: sum(map(len, batches)))
        return Batches(as_frame(batches.schema.empty_table(), 0).schema, read)
    except pa.ArrowNotImplementedError:  # such as Polars' Int128
        query = pl.scan_ipc(file, glob=False)
        return Batches(query.collect_schema(), lambda _numbered: iter(query.collect_batches()))


def _open_file(file: str, kind: Kind, encoding: str, skip_rows: int | None) -> Batches:
    with reading(file, _FORMATS.get(kind, f"a {Path(file).suffix} file")):
        match kind:
            case "csv" | "tsv":
                return open_delimited(file, "," if kind == "csv" else "\t", encoding, skip_rows)
            case "xlsx":
                return open_xlsx(file, skip_rows)
            case "vec":
                return open_word_vectors(file, encoding)
            case "json":
                return open_json(file, encoding)
            case "npy":
                return matrices.open_npy(file)
            case "npz":
                return matrices.open_npz(file)
            case "safetensors":
                return matrices.open_safetensors(file)
            case "vecs":
                return matrices.open_vecs(file)
            case "bin":
                return matrices.open_bin(file)
        return _open_ipc(file)


def _open_files(dataset: Dataset, encoding: str, skip_rows: int | None) -> Batches:
    opened = {file: _open_file(file, dataset.kind, encoding, skip_rows) for file in dataset.files}
    parts = {file: part for file, part in opened.items() if part.schema}  # Spark leaves empty ones
    if not parts:
        raise StorageError(f"{dataset.files[0]} is empty{' below the lines skipped' if skip_rows else ''}")
    stored = next(iter(parts.values())).schema
    for file, part in parts.items():
        stored = widened(stored, file, part.schema, same_names=dataset.kind != "json")
    keys = partition_values(list(parts), dataset.folder, stored)

    def read(numbered: bool) -> Iterator[pl.DataFrame]:
        for place, (file, part) in enumerate(parts.items()):
            for batch in part.read(numbered):
                columns = [
                    widen(file, dtype, batch[name]) if name in batch else pl.Series(name, dtype=dtype).clear(len(batch))
                    for name, dtype in stored.items()
                ]
                yield frame_of([*columns, *(key.new_from_index(place, len(batch)) for key in keys)])

    return Batches(pl.Schema(stored | keys.schema), read)


def open_path(
    path: PathLike, *, encoding: str = "utf-8", skip_rows: int | None = None, packed: Packed | None = None
) -> Source:
    """Open what `scan` does, and convert nothing yet."""
    given = os.fspath(path)
    check_packed(packed)
    try:
        "".encode(*encoding.split(":", 1))
    except LookupError:
        raise OptionError(Option("encoding"), f" {encoding!r} is not known; try utf-8, utf-16 or cp1252") from None
    if skip_rows is not None:
        skip_rows = whole_number("skip_rows", skip_rows, least=0)
    kind = kind_of(given.partition("?")[0]) or "parquet"
    if is_url(given) and (kind != "parquet" or not given.startswith(_STORES)):
        if kind not in ("parquet", "ipc"):
            raise OptionError(f"{given}: only Parquet and Arrow IPC are read from a URL; download the file first")
        with reading(given, _FORMATS[kind]):
            return Source((pl.scan_ipc if kind == "ipc" else pl.scan_parquet)(given), path=given, packed=packed)
    dataset = locate(path)
    origin: Table | Batches
    if dataset.kind == "parquet":
        origin = ParquetTable(dataset.files, visit_bytes=BATCH_BYTES, root=dataset.folder)
    else:
        origin = _open_files(dataset, encoding, skip_rows)
    return Source(origin, path=given, kind=dataset.kind, packed=packed)


def scan(
    path: PathLike,
    *,
    vectors: str | Sequence[str] | None = None,
    packed: Packed | None = None,
    encoding: str = "utf-8",
    skip_rows: int | None = None,
) -> pl.LazyFrame:
    """Read a file, a folder or a glob as a lazy frame.

    The file ending says what a file is: Parquet, Arrow IPC, JSON, CSV, TSV, .xlsx, or a matrix such as .npy or
    .fvecs, which has the one column "vector". Every cell of CSV or .xlsx that is no vector is text, as it was typed.

    Args:
        path: A file, a folder or a glob. Parquet and Arrow IPC may also be named by a URL.
        vectors: The columns to convert as `.sim.parse()` does, in any letter case. A dotted path such as
            "_source.emb" adds a column of that name. By default, whichever columns look like vectors are converted.
        packed: How bytes, base64 or integers encode the vectors, as in `.sim.parse()`. By default they are not decoded.
        encoding: That of a text file. The default is UTF-8, with or without a byte-order mark.
        skip_rows: The number of lines above a CSV file's header. By default it is worked out.

    Returns:
        A lazy frame with the rows of all the files, in the order of their names.

    Examples:
        >>> from pathlib import Path
        >>> path = Path("items.csv")
        >>> _ = path.write_text("id;emb\\n007;[1.5, 2]\\n")
        >>> scan(path).collect().rows()
        [('007', [1.5, 2.0])]
    """
    source = open_path(path, encoding=encoding, skip_rows=skip_rows, packed=packed)
    found = source.find_vectors() if vectors is None else list(map(source.vectors, column_list("vectors", vectors)))
    source.numbered = len(source.stored) > 1 or bool(found)  # a lone column of ids needs no row numbers
    frame = source.lazy()
    setattr(frame, SCANNED_PATH, source.path)
    return frame
