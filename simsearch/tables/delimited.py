"""CSV, TSV and word2vec's text, which PyArrow reads strictly and as text."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, islice

import polars as pl
import pyarrow as pa
import pyarrow.csv

from simsearch.errors import Option, SchemaError, StorageError
from simsearch.tables import store
from simsearch.tables.blocks import UNNAMED, frame_of
from simsearch.tables.cells import as_numbers, is_formula
from simsearch.tables.columns import looks_like_vector
from simsearch.tables.dialect import SAY_SKIP_ROWS, Dialect, find_dialect, row_blocks
from simsearch.tables.exported import excerpt, is_number
from simsearch.tables.source import Batches

_BLOCKS_IN_A_BATCH = 8
_log = logging.getLogger("simsearch")


def _parse(dialect: Dialect, text: str, rows_above: int) -> pl.DataFrame:
    content, names = text.encode(), [str(place) for place in range(1, len(dialect.first) + 1)]
    ragged: list[pyarrow.csv.InvalidRow] = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t{dialect.separator}"):
            ragged.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char=dialect.quotes and '"',
            newlines_in_values=True,
            ignore_empty_lines=len(names) > 1,
            invalid_row_handler=judge,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    for row in ragged:
        raise StorageError(
            f"{dialect.file}: line {dialect.skip_rows + rows_above + row.number} has {row.actual_columns} cell(s): "
            f"{excerpt(row.text)}. A cell that holds {dialect.separator!r} needs quotes, with no space before them. "
            f"The header, on line {dialect.skip_rows + 1}, has {len(names)}; if that line is a title, ",
            *SAY_SKIP_ROWS,
        )
    return pl.DataFrame(table)


def _rows(dialect: Dialect, *, has_header: bool, numbered: bool) -> Iterator[pl.DataFrame]:
    """A program writes a row of nulls as empty cells, so that row is kept where row numbers matter.

    In a single column it is an empty line, which a person may as well have typed. pandas writes "" there.
    """
    done, has_gap, is_single = 0, False, len(dialect.first) == 1
    keeps_empty = numbered and not dialect.is_typed
    is_filled = pl.any_horizontal(pl.all().str.contains(r"\S|^$" if is_single else r"\S")).fill_null(False)
    with store.reading(dialect.file, "CSV"):
        for text in filter(None, row_blocks(dialect)):
            rows = _parse(dialect, text, done)
            rows, done = rows.slice(int(has_header and not done)), done + len(rows)
            filled = rows.select(is_filled).to_series()
            if keeps_empty and is_single:
                if (has_gap and filled.any()) or not filled.is_sorted(descending=True):
                    raise StorageError(
                        f"{dialect.file} has an empty line between its rows, which may or may not count in the row "
                        'numbers; delete it, or write "" on it for a missing value'
                    )
                has_gap |= not filled.all()
            yield rows if keeps_empty and not is_single else rows.filter(filled)


def _ahead(blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Read the next few blocks while the caller works on these."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(list, islice(blocks, _BLOCKS_IN_A_BATCH))
        while some := coming.result():
            coming = thread.submit(list, islice(blocks, _BLOCKS_IN_A_BATCH))
            yield pl.concat(some)


def _without_padding(dialect: Dialect, rows: pl.DataFrame, names: Sequence[str]) -> Iterator[tuple[str, pl.Series]]:
    for place, (name, cells) in enumerate(zip(names, rows, strict=True), 1):
        if name or place == 1:  # pandas and R leave their index unnamed
            yield name, cells
        elif cells.str.contains(r"\S").any():
            raise SchemaError(
                f"{dialect.file}: column {place} has values but no name in the header {excerpt(','.join(names))}; "
                "name it, or if that line is a title, ",
                *SAY_SKIP_ROWS,
            )


def _unmarked(texts: pl.Series) -> pl.Series:
    return texts.str.strip_prefix("'").zip_with(is_formula(texts), texts)


def _open_named(dialect: Dialect) -> Batches:
    file, names = dialect.file, [name.strip() for name in _unmarked(pl.Series(dialect.first))]
    if vector := next((name for name in names if looks_like_vector(name)), None):
        raise SchemaError(f"{file} needs a header row that names every column; found {excerpt(vector)} in its place")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SchemaError(f"{file} has two columns named {repeated[0]!r}; rename one")

    @cache
    def is_marked(place: str) -> bool:
        """Say whether a column's apostrophes are the marks that `write` adds. They are not if a formula lacks one."""
        formulas = pl.concat(
            rows[place].filter(is_formula(rows[place])) for rows in _rows(dialect, has_header=True, numbered=False)
        )
        if has_marks := formulas.str.starts_with("'").all():
            _log.warning(
                "%s: dropped the ' that marks a formula as text, from cells such as %s; if it is part of the text, "
                "double it, or use .parquet or .jsonl",
                *(file, excerpt(formulas[0])),
            )
        return has_marks

    def restored(cells: pl.Series) -> pl.Series:
        has_marks = is_formula(cells.filter(cells.str.starts_with("'"))).any()
        return _unmarked(cells) if has_marks and is_marked(cells.name) else cells

    def read(numbered: bool) -> Iterator[pl.DataFrame]:
        blocks = _rows(dialect, has_header=True, numbered=numbered)
        for rows in chain(islice(blocks, 1), _ahead(blocks)):  # the first comes alone, for those who only sample
            yield frame_of(restored(cells).alias(name) for name, cells in _without_padding(dialect, rows, names))

    return Batches(pl.Schema({name: pl.String for place, name in enumerate(names) if name or not place}), read)


def _open_dimensions(dialect: Dialect, id_name: str | None) -> Batches:
    """Read a file that has no header but a column for each dimension, and perhaps one of ids before them."""
    names = [f"column {place}" if cell.strip() else "" for place, cell in enumerate(dialect.first, 1)]
    ids = {} if id_name is None else {id_name: pl.String()}

    def read(numbered: bool) -> Iterator[pl.DataFrame]:
        done = 0
        for rows in _rows(dialect, has_header=False, numbered=numbered):
            columns = [cells for _name, cells in _without_padding(dialect, rows, names)]
            matrix = frame_of(as_numbers(cells, done) for cells in columns[len(ids) :]).to_numpy(order="c")
            yield frame_of([*(columns[0].alias(name) for name in ids), pl.Series(UNNAMED, matrix)])
            done += len(rows)

    return Batches(pl.Schema(ids | {UNNAMED: pl.Array(pl.Float64, sum(map(bool, names)) - len(ids))}), read)


def open_delimited(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Batches:
    dialect = find_dialect(file, usual_separator, encoding, skip_rows)
    cells, above = [cell.strip() for cell in dialect.first if cell.strip()], dialect.skip_rows
    if not cells:
        return Batches(pl.Schema(), lambda _numbered: iter(()))
    if len(cells) > 1 and dialect.first[0].strip() and all(map(is_number, cells[1:])):
        counts_up = any(cells == [str(start + place) for place in range(len(cells))] for start in (0, 1))
        if counts_up and skip_rows is None and "." in "".join(dialect.second):  # as pandas numbers its columns
            raise StorageError(
                f"{file}: line {above + 1} is either a vector or a header; set ",
                Option("skip_rows"),
                f" to {above} to read it, or to {above + 1} to leave it out",
            )
        if is_number(cells[0]):
            return _open_dimensions(dialect, None)
        if len(cells) > 2 and not all(map(str.isdigit, cells[1:])):
            return _open_dimensions(dialect, "id")
    if above and skip_rows is None:
        _log.info("%s: the header is on line %d", file, above + 1)
    return _open_named(dialect)


def open_word_vectors(file: str, encoding: str) -> Batches:
    """Each line is a word and its numbers, with spaces between them. A first line may give the two counts."""
    lines = [line.split(" ") for line in next(store.line_blocks(file, encoding, 1 << 16), "").split("\n")[:2]]
    has_counts = len(lines) == len(counts := " ".join(lines[0]).split()) == 2 and all(map(str.isdigit, counts))
    first = lines[has_counts]
    if len(first) < 2 or not all(map(is_number, filter(None, first[1:]))):
        raise ValueError("a line should be a word, and then numbers")
    return _open_dimensions(Dialect(file, encoding, int(has_counts), " ", first, quotes=False, is_typed=True), "word")
