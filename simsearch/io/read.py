"""`scan`: any accepted file as a lazy frame."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa

from simsearch.errors import SchemaError, StorageError
from simsearch.io.batches import reading, scan_batches
from simsearch.io.columns import find_column, stored_vector_columns, text_vector_columns, with_vectors
from simsearch.io.delimited import scan_delimited
from simsearch.io.jsonl import scan_jsonl
from simsearch.io.matrices import scan_fvecs, scan_npy
from simsearch.io.paths import Kind, PathLike, Source, is_url, locate, partition_values
from simsearch.io.text import check_encoding
from simsearch.options import whole_number


def _scan_ipc(file: str) -> pl.LazyFrame:
    """Read either of Arrow's layouts: the file, or the stream that Hugging Face datasets keep."""
    with open(file, "rb") as stream:
        if stream.read(6) == b"ARROW1":
            return pl.scan_ipc(file, glob=False, hive_partitioning=False)

    def read() -> Iterator[pl.DataFrame]:
        with reading(file, "Arrow IPC"), pa.OSFile(file) as source:
            yield from map(pl.DataFrame, pa.ipc.open_stream(source))

    with pa.OSFile(file) as source:
        return scan_batches(read, pl.DataFrame(pa.ipc.open_stream(source).schema.empty_table()).schema)


def _scan_file(file: str, kind: Kind, encoding: str, skip_rows: int | None) -> pl.LazyFrame:
    with reading(file, {"parquet": "Parquet", "ipc": "Arrow IPC"}.get(kind, f"a .{kind} file")):
        match kind:
            case "parquet":
                frame = pl.scan_parquet(file, glob=False, hive_partitioning=False)
            case "ipc":
                frame = _scan_ipc(file)
            case "jsonl":
                frame = scan_jsonl(file, encoding)
            case "csv" | "tsv":
                frame = scan_delimited(file, "," if kind == "csv" else "\t", encoding, skip_rows)
            case "npy":
                frame = scan_npy(file)
            case "fvecs":
                frame = scan_fvecs(file)
        frame.collect_schema()
    return frame


def _with_partitions(frames: dict[str, pl.LazyFrame], folder: Path | None) -> dict[str, pl.LazyFrame]:
    keys = partition_values(list(frames), folder)
    if not keys.width:
        return frames
    return {
        file: frame.with_columns(
            pl.lit(key[place], key.dtype).alias(key.name) for key in keys if key.name not in frame.collect_schema()
        )
        for place, (file, frame) in enumerate(frames.items())
    }


def _scan_source(source: Source, encoding: str, skip_rows: int | None) -> pl.LazyFrame:
    first = source.files[0]
    if is_url(first):
        return pl.scan_parquet(first) if source.kind == "parquet" else pl.scan_ipc(first)
    scanned = {file: _scan_file(file, source.kind, encoding, skip_rows) for file in source.files}
    plain = {file: frame for file, frame in scanned.items() if frame.collect_schema()}  # Spark leaves empty parts
    if not plain:
        raise StorageError(f"{first} is empty")
    frames = _with_partitions(plain, source.folder)
    (first, frame), *others = frames.items()
    if not others:
        return frame
    schemas = {file: frame.collect_schema() for file, frame in frames.items()}
    if source.kind == "parquet" and frames is plain and all(schema == schemas[first] for schema in schemas.values()):
        return pl.scan_parquet(list(frames), glob=False, hive_partitioning=False)
    shape = schemas[first].to_frame()
    for file, schema in schemas.items():
        try:
            if source.kind != "jsonl" and schema.keys() != schemas[first].keys():
                raise SchemaError(f"{file} has the columns {schema.names()}, but {first} has {schemas[first].names()}")
            shape = pl.concat([shape, schema.to_frame()], how="diagonal_relaxed")
        except pl.exceptions.PolarsError as error:
            raise SchemaError(f"{file} has other column types than {first}: {str(error).splitlines()[0]}") from None
    return pl.concat(frames.values(), how="diagonal_relaxed")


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
    if skip_rows is not None:
        skip_rows = whole_number("skip_rows", skip_rows, least=0)
    frame = _scan_source(locate(path), check_encoding(encoding), skip_rows)
    schema = frame.collect_schema()
    if vectors is None:
        return with_vectors(frame, [*stored_vector_columns(schema), *text_vector_columns(frame)])
    names = [vectors] if isinstance(vectors, str) else vectors
    return with_vectors(frame, [find_column(name, schema) for name in names])
