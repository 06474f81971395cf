"""JSON Lines, typed from every line and not only the first."""

import json
from collections.abc import Iterator

import polars as pl

from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.io.batches import BATCH_BYTES, Batches, reading
from simsearch.io.text import MOST_ROW_BYTES, as_text, open_bytes


def _blocks(file: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield whole lines, with the number of the first."""
    with reading(file, "JSON Lines"), open_bytes(file) as (stream, report):
        text, line = as_text(stream, encoding), 1
        while start := text.read(BATCH_BYTES // 2):
            block = start + text.readline(MOST_ROW_BYTES)
            if len(block) - block.rfind("\n", 0, -1) - 1 >= MOST_ROW_BYTES:
                line += block.count("\n", 0, -1)
                raise LimitError(f"{file}: line {line} is over the limit of {MOST_ROW_BYTES >> 20} MiB")
            if not block.isspace():
                yield line, block
            line += block.count("\n")
            report()


def _as_strict_json(file: str, first_line: int, block: str) -> bytes:
    """Name the first line that is no JSON object, and turn the NaN and Infinity that Python writes into null."""
    records = []
    for number, line in enumerate(block.split("\n"), first_line):
        try:
            record = json.loads(line, parse_constant=lambda _name: None) if line.strip() else None
            if line.strip() and not isinstance(record, dict):
                raise ValueError(f"found a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg.lower()}, character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise StorageError(f"{file}: line {number} is not one JSON object, as JSON Lines needs ({cause})") from None
        records += [] if record is None else [json.dumps(record)]
    return "\n".join(records).encode()


def _read_block(file: str, first_line: int, block: str, schema: pl.Schema | None) -> pl.DataFrame:
    """Without a schema, return an empty frame that has the block's."""

    def read(lines: bytes) -> pl.DataFrame:
        frame = pl.scan_ndjson(lines, schema=schema, infer_schema_length=None)
        return frame.collect() if schema else frame.collect_schema().to_frame()

    try:
        return read(block.encode())
    except pl.exceptions.PolarsError:
        lines = _as_strict_json(file, first_line, block)
    try:
        return read(lines)
    except pl.exceptions.PolarsError as error:
        raise _mixed_types(file, error) from None


def _mixed_types(file: str, error: Exception) -> SchemaError:
    return SchemaError(f"{file}: each key should hold one type on every line: {str(error).splitlines()[0]}")


def open_jsonl(file: str, encoding: str) -> Batches:
    shapes = [_read_block(file, *block, None) for block in _blocks(file, encoding)]
    try:
        schema = pl.concat(shapes or [pl.DataFrame()], how="diagonal_relaxed").schema
    except pl.exceptions.PolarsError as error:
        raise _mixed_types(file, error) from None
    return Batches(schema, lambda: (_read_block(file, *block, schema) for block in _blocks(file, encoding)))
