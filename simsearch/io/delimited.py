"""CSV and TSV. DuckDB's sniffer finds the separator and the header; PyArrow reads the rows, strictly and as text."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.csv

from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.expr.parse import excerpt
from simsearch.io.batches import Batches, one_ahead, reading
from simsearch.io.columns import looks_like_vector
from simsearch.io.text import MOST_ROW_BYTES, as_text, open_bytes

_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 20, 200
_VECTOR = re.compile(r"\[[^][\"]*+\]|\{[^{}\"]*+\}")
_MASK = "\ufffc"  # stands for a vector in the sample
_SNIFF = """select SkipRows, len(Columns) from sniff_csv($file, delim=$separator, quote=$quote, escape=$quote,
    strict_mode=not $ragged, ignore_errors=$ragged, comment='', all_varchar=true)"""
# From the strictest reading on. Many tab-separated files quote nothing; a ragged row is for the reader to name.
_READINGS = [('"', False), ("", False), ('"', True)]


class Layout(NamedTuple):
    separator: str
    quote: str
    skip_rows: int  # lines above the header
    encoding: str


def _sample(file: str, encoding: str) -> str:
    """Return the first lines, with the vectors masked, since their commas would mislead the sniffer."""
    with open_bytes(file) as (stream, _report):
        head = as_text(stream, encoding).read(_SAMPLE_CHARACTERS)
    lines = _VECTOR.sub(lambda found: _MASK if looks_like_vector(found[0][:200]) else found[0], head).split("\n")
    is_cut = len(head) == _SAMPLE_CHARACTERS or len(lines) > _SAMPLE_LINES
    sample = "".join(f"{line if line.strip(' ') else ''}\n" for line in lines[: -1 if is_cut else None][:_SAMPLE_LINES])
    while is_cut and sample.count('"') % 2:  # it ends inside a quoted cell
        sample = sample[: sample.rfind("\n", 0, sample.rfind('"')) + 1]
    return sample


def _sniff(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Layout:
    """Ask about each separator in turn: left to choose, DuckDB skips the header if the text below is full of commas."""
    import duckdb

    sample = "\n".join(_sample(file, encoding).split("\n")[skip_rows:])
    separators = [separator for separator in dict.fromkeys(usual_separator + ",;\t|") if separator in sample]
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as database:
        (copy := Path(folder, "sample.csv")).write_text(sample, "utf-8", newline="")
        fits = []
        for separator in separators:
            for quote, ragged in _READINGS:
                asked = {"file": str(copy), "separator": separator, "quote": quote, "ragged": ragged}
                with suppress(duckdb.Error):
                    [(skipped, columns)] = database.execute(_SNIFF, asked).fetchall()
                    skips_data = _MASK in "".join(sample.split("\n")[:skipped])
                    if columns > 1 and not skips_data and (quote or separator == "\t"):
                        layout = Layout(separator, quote, skipped if skip_rows is None else skip_rows, encoding)
                        fits.append(((ragged, skipped, -columns), layout))
                        break
    return min(fits, key=itemgetter(0))[1] if fits else Layout(usual_separator, '"', skip_rows or 0, encoding)


def _cells(file: str, layout: Layout, block_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows from the header on."""
    ragged: list[pyarrow.csv.InvalidRow] = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t{layout.separator}"):
            return "skip"
        ragged.append(row)
        return "error"

    with reading(file, "CSV"), open_bytes(file) as (stream, report):
        try:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=block_bytes,
                    skip_rows=layout.skip_rows,
                    autogenerate_column_names=True,
                    encoding=layout.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.separator,
                    quote_char=layout.quote or False,
                    newlines_in_values=True,
                    invalid_row_handler=judge,
                ),
                pyarrow.csv.ConvertOptions(
                    default_column_type=pa.string(),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
            for batch in reader:
                yield batch
                report()
        except pa.ArrowInvalid as error:
            if ragged:
                row = ragged[0]
                raise StorageError(
                    f"{file}: line {row.number} has {row.actual_columns} cell(s), but the header has "
                    f"{row.expected_columns}: {excerpt(row.text)}; a cell that holds {layout.separator!r} needs quotes"
                ) from None
            if "Empty CSV" in str(error):
                return
            if "UTF8" in str(error):
                raise UnicodeError from None
            if "straddl" in str(error):
                limit = f"{MOST_ROW_BYTES >> 20} MiB"
                raise LimitError(f"{file}: a row is over the limit of {limit}, or a quote is never closed") from None
            raise


def _rows(file: str, layout: Layout) -> Generator[pl.DataFrame, None, None]:
    """Yield the rows that are not blank. PyArrow reads 32 blocks ahead, so blocks are large only if a row needs it."""
    done = 0
    for block_bytes in (MOST_ROW_BYTES // 4, MOST_ROW_BYTES):
        repeated = done
        try:
            for batch in _cells(file, layout, block_bytes):
                frame, repeated = pl.DataFrame(batch.slice(min(repeated, len(batch)))), max(0, repeated - len(batch))
                done += len(frame)
                yield frame.filter(pl.any_horizontal(pl.all().str.contains(r"\S")))
            return
        except LimitError:
            if block_bytes == MOST_ROW_BYTES:
                raise


def _check_quotes(file: str, rows: pl.DataFrame, separator: str) -> None:
    """Where vectors need no quotes, a stray one in the last column swallows the next rows without any other sign."""
    vector = r"\[ ?-?\d+\.\d*[^\]\n]*\]"
    cells = rows.to_series(-1).alias("cells")
    swallowed = cells.str.contains(rf"\n(?:[^\n]*[{separator}])?{vector}[{separator}]")
    if swallowed.any():
        start = excerpt('"' + cells.filter(swallowed)[0][:30])
        raise StorageError(f"{file}: the quote at {start} is not closed, so that cell holds later rows; remove it")


def _column_names(file: str, header: tuple[str | None, ...]) -> list[str]:
    names = [(cell or "").strip() for cell in header]
    if vector := next((name for name in names if looks_like_vector(name)), None):
        raise SchemaError(f"{file} needs a header row that names every column; found {excerpt(vector)} in its place")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SchemaError(f"{file} has two columns named {repeated[0]!r}; rename one")
    return names


def open_delimited(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Batches:
    with reading(file, "CSV"):
        layout = _sniff(file, usual_separator, encoding, skip_rows)
    first = next((frame for frame in _rows(file, layout) if len(frame)), None)
    if first is None:
        return Batches(pl.Schema(), lambda: iter(()))
    # A spreadsheet pads a title with empty cells, so that the sniffer takes it for the header.
    is_wide = first.select(pl.any_horizontal(False, pl.nth(range(1, first.width)).str.contains(r"\S"))).to_series()
    titles = 0 if skip_rows is not None else is_wide.fill_null(False).arg_max() or 0
    names = _column_names(file, first.row(titles))
    if layout.skip_rows and skip_rows is None:
        logging.getLogger("simsearch").info("%s: the header is on line %d", file, layout.skip_rows + 1)
    # pandas and R leave the first column, their index, unnamed. Any other unnamed column must be padding.
    kept = {old: name for place, (old, name) in enumerate(zip(first.columns, names, strict=True)) if name or not place}

    def named(rows: pl.DataFrame) -> pl.DataFrame:
        for place, column in enumerate(rows, 1):
            if column.name not in kept and column.str.contains(r"\S").any():
                raise SchemaError(
                    f"{file}: column {place} has values but no name in the header {excerpt(','.join(names))}; "
                    "name it, or if that line is a title, say with skip_rows how many lines lie above the header"
                )
        if layout.separator != ",":
            _check_quotes(file, rows, layout.separator)
        return rows.select(list(kept)).rename(kept)

    def read() -> Iterator[pl.DataFrame]:
        for number, frame in enumerate(filter(len, one_ahead(_rows(file, layout)))):
            yield named(frame if number else frame[titles + 1 :])

    return Batches(named(first[titles + 1 :]).schema, read)
