"""`scan`: any accepted file as a lazy frame."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import polars as pl
import pyarrow as pa

from simsearch.errors import StorageError
from simsearch.options import whole_number
from simsearch.tables.batches import Batches, reading
from simsearch.tables.columns import column, find_column, stored_vector_columns, text_vector_columns, with_vectors
from simsearch.tables.delimited import open_delimited
from simsearch.tables.jsonl import open_jsonl
from simsearch.tables.matrices import open_fvecs, open_npy
from simsearch.tables.paths import Kind, PathLike, is_url, locate, partition_values
from simsearch.tables.shards import widen, widened
from simsearch.tables.text import check_encoding

Opened: TypeAlias = pl.LazyFrame | Batches

_SAMPLE_ROWS = 100


def _open_ipc(file: str) -> Opened:
    """Read either of Arrow's layouts: the file, or the stream that Hugging Face datasets keep."""
    with open(file, "rb") as stream:
        if stream.read(6) == b"ARROW1":
            return pl.scan_ipc(file, glob=False, hive_partitioning=False)

    def read() -> Iterator[pl.DataFrame]:
        with reading(file, "Arrow IPC"), pa.OSFile(file) as source:
            yield from map(pl.DataFrame, pa.ipc.open_stream(source))

    with pa.OSFile(file) as source:
        return Batches(pl.DataFrame(pa.ipc.open_stream(source).schema.empty_table()).schema, read)


def _open_file(file: str, kind: Kind, encoding: str, skip_rows: int | None) -> Opened:
    table: Opened
    with reading(file, {"parquet": "Parquet", "ipc": "Arrow IPC"}.get(kind, f"a .{kind} file")):
        match kind:
            case "parquet":
                table = pl.scan_parquet(file, glob=False, hive_partitioning=False)
            case "ipc":
                table = _open_ipc(file)
            case "jsonl":
                table = open_jsonl(file, encoding)
            case "csv" | "tsv":
                table = open_delimited(file, "," if kind == "csv" else "\t", encoding, skip_rows)
            case "npy":
                table = open_npy(file)
            case "fvecs":
                table = open_fvecs(file)
        table.collect_schema()
    return table


def _combine(tables: dict[str, Opened], kind: Kind, folder: Path | None) -> Opened:
    schemas = {file: table.collect_schema() for file, table in tables.items()}
    stored = next(iter(schemas.values()))
    for file, schema in schemas.items():
        stored = widened(stored, file, schema, same_names=kind != "jsonl")
    keys = [key for key in partition_values(list(tables), folder) if key.name not in stored]
    if not keys and len(tables) == 1:
        return next(iter(tables.values()))
    if not keys and kind == "parquet" and all(schema == stored for schema in schemas.values()):
        return pl.scan_parquet(list(tables), glob=False, hive_partitioning=False)

    def conform(frame: pl.LazyFrame, place: int, file: str) -> pl.LazyFrame:
        frame = frame.with_columns(
            column(name).map_batches(partial(widen, file, stored[name]), stored[name], is_elementwise=True)
            for name, dtype in schemas[file].items()
            if dtype != stored[name]
        )
        frame = pl.concat([stored.to_frame().lazy(), frame], how="diagonal")
        return frame.with_columns(pl.lit(key[place], key.dtype).alias(key.name) for key in keys)

    def read() -> Iterator[pl.DataFrame]:
        for place, (file, table) in enumerate(readers.items()):
            yield from (conform(batch.lazy(), place, file).collect() for batch in table.read())

    readers = {file: table for file, table in tables.items() if isinstance(table, Batches)}
    if len(readers) < len(tables):
        return pl.concat(conform(table.lazy(), place, file) for place, (file, table) in enumerate(tables.items()))
    return Batches(pl.Schema(stored | {key.name: key.dtype for key in keys}), read)


def open_table(path: PathLike, *, encoding: str = "utf-8", skip_rows: int | None = None) -> Opened:
    """Open what `scan` does, and convert nothing."""
    encoding = check_encoding(encoding)
    if skip_rows is not None:
        skip_rows = whole_number("skip_rows", skip_rows, least=0)
    kind, files, folder = locate(path)
    if is_url(path):
        return pl.scan_parquet(files[0]) if kind == "parquet" else pl.scan_ipc(files[0])
    opened = {file: _open_file(file, kind, encoding, skip_rows) for file in files}
    filled = {file: table for file, table in opened.items() if table.collect_schema()}  # Spark leaves empty parts
    if not filled:
        raise StorageError(f"{files[0]} is empty{' below the lines skipped' if skip_rows else ''}")
    return _combine(filled, kind, folder)


def find_vector_columns(table: Opened) -> list[str]:
    """Return the columns that hold vectors in any form, judging text by its first rows."""
    schema = table.collect_schema()
    stored, sample = stored_vector_columns(schema), pl.DataFrame()
    if isinstance(table, Batches) and pl.String in schema.dtypes():
        sample = next(filter(len, table.read()), sample).head(_SAMPLE_ROWS)
    elif pl.String in schema.dtypes():
        sample = table.lazy().select(pl.selectors.by_dtype(pl.String)).head(_SAMPLE_ROWS).collect()
    fractional, whole = text_vector_columns(sample)
    found = stored + fractional or whole  # lists of whole numbers tend to be tags or token ids
    return [name for name in schema if name in found]


def scan(
    path: PathLike, *, vectors: str | Sequence[str] | None = None, encoding: str = "utf-8", skip_rows: int | None = None
) -> pl.LazyFrame:
    """Read a file, folder or glob lazily: Parquet, Arrow IPC, JSON Lines, CSV, TSV, .npy or .fvecs, by file ending.

    `vectors` names the columns to convert as `.sim.parse()` does, in any letter case. By default they are Spark's
    vector structs and the text columns that look like vectors. Every other cell of a CSV file stays text, as typed.
    A matrix file has the one column "vector". `encoding` is that of a text file, and `skip_rows` the number of lines
    above a CSV file's header, which is otherwise worked out.

    >>> path = getfixture("tmp_path") / "items.csv"
    >>> _ = path.write_text("id;emb\\n007;[1.5, 2]\\n")
    >>> scan(path).collect().rows()
    [('007', [1.5, 2.0])]
    """
    table = open_table(path, encoding=encoding, skip_rows=skip_rows)
    if vectors is None:
        names = find_vector_columns(table)
    else:
        names = [
            find_column(name, table.collect_schema()) for name in ([vectors] if isinstance(vectors, str) else vectors)
        ]
    return table.lazy(names) if isinstance(table, Batches) else with_vectors(table, names)
