"""JSON Lines, typed from every line and not only the first."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import polars as pl

from simsearch import parallel
from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.expr.exported import excerpt
from simsearch.tables.batches import Batches, first_line, reading
from simsearch.tables.text import MOST_ROW_BYTES, line_blocks

_BLOCK_CHARACTERS, _BLOCKS_IN_A_BATCH = 1 << 20, 8
_EXACT_FLOATS = 2**53


def _blocks(file: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield whole lines, with the number of the first."""
    line = 1
    with reading(file, "JSON Lines"):
        for block in line_blocks(file, encoding, _BLOCK_CHARACTERS):
            if len(block) - block.rfind("\n", 0, -1) - 1 >= MOST_ROW_BYTES:
                line += block.count("\n", 0, -1)
                raise LimitError(f"{file}: line {line} is over the limit of {MOST_ROW_BYTES >> 20} MiB")
            if not block.isspace():
                yield line, block
            line += block.count("\n")


def _as_strict_json(file: str, start: int, block: str) -> bytes:
    """Name the first line that is no JSON object, and turn the NaN and Infinity that Python writes into null."""
    records = []
    for number, line in enumerate(block.split("\n"), start):
        try:
            record = json.loads(line, parse_constant=lambda _name: None) if line.strip() else None
            if line.strip() and not isinstance(record, dict):
                raise ValueError(f"found a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise StorageError(
                f"{file}: line {number} is not one JSON object, as JSON Lines needs: {excerpt(line)} ({cause})"
            ) from None
        records += [] if record is None else [json.dumps(record)]
    return "\n".join(records).encode()


def _require_unrounded(file: str, block: str, frame: pl.DataFrame) -> None:
    """One fraction makes a key's values floats, which cannot hold every large integer, such as an id."""
    for values in frame:
        if values.dtype == pl.Float64 and (abs(values.to_numpy()) >= _EXACT_FLOATS).any():
            for record in map(json.loads, filter(str.strip, block.split("\n"))):
                if isinstance(value := record.get(values.name), int) and float(value) != value:
                    raise SchemaError(f"{file}: key {values.name!r} mixes fractions with {value}, which a float rounds")


def _read_block(file: str, start: int, block: str, schema: pl.Schema | None) -> pl.DataFrame:
    """Without a schema, return an empty frame that has the block's."""

    def read(lines: bytes) -> pl.DataFrame:
        frame = pl.scan_ndjson(lines, schema=schema, infer_schema_length=None)
        return frame.collect() if schema else frame.collect_schema().to_frame()

    try:
        frame = read(block.encode())
    except pl.exceptions.PolarsError:
        frame = read(_as_strict_json(file, start, block))
    _require_unrounded(file, block, frame)
    return frame


def _batches(file: str, encoding: str, schema: pl.Schema | None) -> Iterator[pl.DataFrame]:
    blocks = _blocks(file, encoding)
    while some := list(islice(blocks, _BLOCKS_IN_A_BATCH)):
        with _one_type_a_key(file):
            batch = pl.concat(
                parallel.run(lambda block: _read_block(file, *block, schema), some), how="diagonal_relaxed"
            )
        yield batch


@contextmanager
def _one_type_a_key(file: str) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"{file}: each key should hold one type on every line: {first_line(error)}") from None


def open_jsonl(file: str, encoding: str) -> Batches:
    with _one_type_a_key(file):
        schema = pl.concat([pl.DataFrame(), *_batches(file, encoding, None)], how="diagonal_relaxed").schema
    return Batches(schema, lambda: _batches(file, encoding, schema))
