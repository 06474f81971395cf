"""CSV and TSV, which PyArrow reads strictly and as text."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator

import polars as pl
import pyarrow as pa
import pyarrow.csv

from simsearch.errors import LimitError, SchemaError, StorageError
from simsearch.expr.exported import excerpt
from simsearch.tables.batches import Batches, ahead, reading
from simsearch.tables.columns import looks_like_vector
from simsearch.tables.dialect import Dialect, find_dialect
from simsearch.tables.formulas import Restorer
from simsearch.tables.inputs import frame_of
from simsearch.tables.text import MOST_ROW_BYTES, open_bytes

_IF_A_TITLE = "if that line is a title, say with skip_rows how many lines lie above the header"


def _cells(file: str, encoding: str, dialect: Dialect, block_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows from the header on."""
    ragged: list[pyarrow.csv.InvalidRow] = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t{dialect.separator}"):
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
                    skip_rows=dialect.skip_rows,
                    autogenerate_column_names=True,
                    encoding=encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.separator,
                    quote_char=dialect.quotes and '"',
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
                    f"{file}: line {row.number} has {row.actual_columns} cell(s): {excerpt(row.text)}. "
                    f"A cell that holds {dialect.separator!r} needs quotes, with no space before them. "
                    f"The header, on line {dialect.skip_rows + 1}, has {row.expected_columns}; {_IF_A_TITLE}"
                ) from None
            if "Empty CSV" in str(error) or "Could not skip" in str(error):  # or else the block is too small
                return
            if "UTF8" in str(error):
                raise UnicodeError from None
            if "straddl" in str(error):
                limit = f"{MOST_ROW_BYTES >> 20} MiB"
                raise LimitError(f"{file}: a row is over the limit of {limit}, or a quote is never closed") from None
            raise


def _rows(file: str, encoding: str, dialect: Dialect) -> Generator[pl.DataFrame, None, None]:
    """PyArrow reads 32 blocks ahead, and a row must fit in one. So blocks grow only when the caller or a row asks."""
    done = 0
    for size, block_bytes in enumerate([MOST_ROW_BYTES // 32, MOST_ROW_BYTES // 4, MOST_ROW_BYTES]):
        repeated = done
        try:
            for batch in _cells(file, encoding, dialect, block_bytes):
                frame, repeated = pl.DataFrame(batch.slice(min(repeated, len(batch)))), max(0, repeated - len(batch))
                done += len(frame)
                yield _without_blank_rows(frame)
                if size == 0 and done > 1:
                    break
            else:
                if done:
                    return
        except LimitError:
            if block_bytes == MOST_ROW_BYTES:
                raise


def _without_blank_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """In a single column, "" is how pandas writes a missing value, and dropping it would renumber the rows below."""
    return rows.filter(pl.any_horizontal(pl.all().str.contains(r"\S" if rows.width > 1 else r"\S|^$")))


def _column_names(file: str, header: pl.Series) -> list[str]:
    names = [name.strip() for name in header.fill_null("")]
    if vector := next((name for name in names if looks_like_vector(name)), None):
        raise SchemaError(f"{file} needs a header row that names every column; found {excerpt(vector)} in its place")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SchemaError(f"{file} has two columns named {repeated[0]!r}; rename one")
    return names


def open_delimited(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Batches:
    with reading(file, "CSV"):
        dialect = find_dialect(file, usual_separator, encoding, skip_rows)
    first = next(filter(len, _rows(file, encoding, dialect)), None)
    if first is None:
        return Batches(pl.Schema(), lambda: iter(()))
    restored = Restorer(file)
    names = _column_names(file, restored(pl.Series(first.row(0), dtype=pl.String)))
    if dialect.skip_rows and skip_rows is None:
        logging.getLogger("simsearch").info("%s: the header is on line %d", file, dialect.skip_rows + 1)

    def named(rows: pl.DataFrame) -> pl.DataFrame:
        kept = []
        for place, (column, name) in enumerate(zip(rows, names, strict=True), 1):
            if name or place == 1:  # pandas and R leave their index unnamed; any other such column must be padding
                kept.append(restored(column).alias(name))
            elif column.str.contains(r"\S").any():
                raise SchemaError(
                    f"{file}: column {place} has values but no name in the header {excerpt(','.join(names))}; "
                    f"name it, or {_IF_A_TITLE}"
                )
        return frame_of(kept)

    def read() -> Iterator[pl.DataFrame]:
        for number, rows in enumerate(filter(len, ahead(_rows(file, encoding, dialect)))):
            yield named(rows if number else rows[1:])

    return Batches(named(first[1:]).schema, read)
