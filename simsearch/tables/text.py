"""Opening text files."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from simsearch.errors import OptionError
from simsearch.progress import progress
from simsearch.tables.paths import compression_of

MOST_ROW_BYTES = 8 << 20


def check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise OptionError(f"encoding {encoding!r} is not known; try utf-8, utf-16 or cp1252") from None


@contextmanager
def open_bytes(file: str) -> Iterator[tuple[pa.NativeFile, Callable[[], None]]]:
    """Yield the file's bytes, decompressed, and a function that reports how far reading has come."""
    with pa.OSFile(file) as raw, progress(f"Reading {os.path.basename(file)}", raw.size()) as advance:
        reported = 0

        def report() -> None:
            nonlocal reported
            position = os.lseek(raw.fileno(), 0, os.SEEK_CUR)
            advance(position - reported)
            reported = position

        yield pa.input_stream(raw, compression=compression_of(file)), report


def line_blocks(file: str, encoding: str, characters: int) -> Iterator[str]:
    """Yield whole lines, without the byte-order mark, and with every kind of line end as a newline."""
    with open_bytes(file) as (stream, report):
        text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
        while start := text.read(characters):
            yield start + text.readline(MOST_ROW_BYTES)
            report()
