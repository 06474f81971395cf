"""JSON Lines, typed from every line and not only the first; and JSON documents, which are read as such lines."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import polars as pl

from simsearch import parallel
from simsearch.errors import SchemaError, StorageError
from simsearch.tables import store
from simsearch.tables.blocks import UNNAMED
from simsearch.tables.exported import excerpt
from simsearch.tables.source import Batches

_BLOCK_CHARACTERS, _BLOCKS_IN_A_BATCH = 1 << 20, 8
_EXACT_FLOATS = 2**53
_HALF_A_CHARACTER = re.compile(r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])")  # which Polars would read as NUL

Blocks = Callable[[], Iterator[tuple[int, str]]]  # whole lines, with the number of the first


def _file_blocks(file: str, encoding: str) -> Iterator[tuple[int, str]]:
    line = 1
    with store.reading(file, "JSON Lines"):
        for block in store.line_blocks(file, encoding, _BLOCK_CHARACTERS):
            if not block.isspace():
                yield line, block
            line += block.count("\n")


def _is_list_of(value: Any, kinds: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, kinds) for each in value)


def _holds_list(value: Any) -> bool:
    return any(map(_holds_list, value.values())) if isinstance(value, dict) else isinstance(value, list) and bool(value)


def _rows_under_a_key(file: str, document: dict[str, Any]) -> list[Any]:
    """An object wraps one array of rows, or has an array for each column, or else is itself the only row."""
    arrays = {key: value for key, value in document.items() if _holds_list(value)}
    tables = [key for key, value in arrays.items() if _is_list_of(value, dict | list)]
    if len(arrays) == len(tables) == 1:
        return list(arrays[tables[0]])
    is_columns = all(isinstance(value, list) for value in arrays.values()) and len(set(map(len, arrays.values()))) == 1
    if is_columns and any(_is_list_of(value, list) for value in arrays.values()):
        return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    if len(tables) > 1 and len(tables) == len(arrays):
        raise SchemaError(f"{file} has arrays under {tables[0]!r} and {tables[1]!r}; save the one with the rows alone")
    if any("0" in value for value in (document, *arrays.values()) if isinstance(value, dict)):
        raise SchemaError(f"{file} keys its rows by number, as pandas does; save it with orient='records'")
    return [document]


def _document_rows(file: str, encoding: str) -> list[Any] | None:
    """Return the rows of a file that is one array, alone or under one key; None if it is JSON Lines."""
    with store.open_text(file, encoding) as text:
        first = next(filter(str.strip, text), "{}")
        with suppress(json.JSONDecodeError):
            if next(filter(str.strip, iter(text.readline, "")), None) and isinstance(json.loads(first), dict):
                return None
    with store.open_text(file, encoding) as text:
        document = json.loads(text.read().strip() or "[]")
    if isinstance(document, dict):
        document = _rows_under_a_key(file, document)
    if not isinstance(document, list):
        raise ValueError("it should be an array of objects")
    return [{UNNAMED: row} if isinstance(row, list) else row for row in document]


def _finite(value: Any) -> Any:
    """Turn the NaN that Python writes into null, and likewise an infinity in a list, whose vector is undefined."""
    if isinstance(value, list):
        return [None if each in (float("inf"), float("-inf")) else _finite(each) for each in value]
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if value != value else value


def _as_strict_json(file: str, start: int, block: str) -> bytes:
    """Name the first line that is no JSON object, or holds what a table cannot."""
    records = []
    for number, line in enumerate(block.split("\n"), start):
        try:
            if line.strip():
                if not isinstance(record := json.loads(line), dict):
                    raise ValueError(f"found a {type(record).__name__}")
                records.append(json.dumps(_finite(record), ensure_ascii=False, allow_nan=False).encode())
        except UnicodeError:
            raise StorageError(f"{file}: line {number} has half of a \\u pair; was its text cut short?") from None
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise StorageError(
                f"{file}: line {number} is not one JSON object, as JSON Lines needs: {excerpt(line)} ({cause})"
            ) from None
    return b"\n".join(records)


def _floats(values: pl.Series) -> Iterator[pl.Series]:
    if isinstance(values.dtype, pl.Struct):
        for field in values.struct.unnest():
            yield from _floats(field)
    elif isinstance(values.dtype, pl.List):
        yield from _floats(values.alias("").explode())
    elif values.dtype == pl.Float64:
        yield values.alias("")


def _require_unrounded(file: str, block: str, frame: pl.DataFrame) -> None:
    """One fraction makes a key's values floats, which cannot hold every large integer, such as an id."""
    for values in frame if len(frame) else ():
        large = {number for floats in _floats(values) for number in floats.filter(floats.abs() >= _EXACT_FLOATS)}
        for record in map(json.loads, filter(str.strip, block.split("\n"))) if large else ():
            integers: list[str] = []
            json.loads(json.dumps(record.get(values.name)), parse_int=integers.append)
            for digits in integers:
                if float(digits) in large and float(digits) != int(digits):
                    raise SchemaError(
                        f"{file}: key {values.name!r} mixes fractions with {digits}, which a float rounds"
                    )


def _read_block(file: str, schema: pl.Schema | None, numbered_block: tuple[int, str]) -> pl.DataFrame:
    """Without a schema, return an empty frame that has the block's."""

    def read(lines: bytes) -> pl.DataFrame:
        frame = pl.scan_ndjson(lines, schema=schema, infer_schema_length=None)
        return frame.collect() if schema else frame.collect_schema().to_frame()

    start, block = numbered_block
    try:
        is_suspect = "\\" in block and _HALF_A_CHARACTER.search(block)
        frame = read(_as_strict_json(file, start, block) if is_suspect else block.encode())
    except pl.exceptions.PolarsError:
        frame = read(_as_strict_json(file, start, block))
    _require_unrounded(file, block, frame)
    return frame


@contextmanager
def _one_type_a_key(file: str) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"{file}: each key should hold one type on every line: {store.first_line(error)}") from None


def _batches(file: str, blocks: Blocks, schema: pl.Schema | None) -> Iterator[pl.DataFrame]:
    remaining = blocks()
    while some := list(islice(remaining, _BLOCKS_IN_A_BATCH)):
        with _one_type_a_key(file):
            batch = pl.concat(parallel.run(partial(_read_block, file, schema), some), how="diagonal_relaxed")
        yield batch


def _unsigned(dtype: Any) -> Any:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _unsigned(field.dtype) for field in dtype.fields})
    return pl.List(_unsigned(dtype.inner)) if isinstance(dtype, pl.List) else pl.UInt64 if dtype == pl.Int128 else dtype


def open_json(file: str, encoding: str) -> Batches:
    blocks: Blocks = partial(_file_blocks, file, encoding)
    if ".json" in PurePath(file.lower()).suffixes[-2:] and (rows := _document_rows(file, encoding)) is not None:
        texts = [(at + 1, "\n".join(map(json.dumps, rows[at : at + 128]))) for at in range(0, len(rows), 128)]
        blocks = texts.__iter__
    with _one_type_a_key(file):
        found = pl.concat([pl.DataFrame(), *_batches(file, blocks, None)], how="diagonal_relaxed").schema
    # Polars reads any integer past Int64 as Int128, which few other tools can open.
    narrowed = {name: _unsigned(dtype) for name, dtype in found.items() if _unsigned(dtype) != dtype}
    for batch in _batches(file, blocks, found) if narrowed else ():
        for name, dtype in list(narrowed.items()):
            if not batch[name].cast(dtype, strict=False).cast(found[name]).equals(batch[name]):
                del narrowed[name]
    schema = pl.Schema(found | narrowed)
    return Batches(schema, lambda _numbered: _batches(file, blocks, schema))
