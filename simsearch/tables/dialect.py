"""Where a CSV file's header is, and how its cells are separated and quoted."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from simsearch.errors import LimitError, Option, StorageError
from simsearch.tables import store
from simsearch.tables.columns import looks_like_vector
from simsearch.tables.exported import excerpt, is_number

SAY_SKIP_ROWS = "say with ", Option("skip_rows"), " how many lines lie above the header"

_SEPARATORS = "\t;,|"  # the first that fits wins
_HEAD_CHARACTERS = 130_000  # under the csv module's limit for a cell
_MOST_TITLES = 100
_BLOCK_CHARACTERS = 1 << 20


class Dialect(NamedTuple):
    file: str
    encoding: str
    skip_rows: int  # lines above the first row
    separator: str
    first: list[str]  # the cells of that row
    quotes: bool = True  # if not, a quote is text like any other
    second: Sequence[str] = ()  # the cells of the next row
    is_typed: bool = False  # by a person or a spreadsheet, whose rows of empty cells are mere spacing


class _Split(NamedTuple):
    separator: str
    cells: list[str]
    below: list[str]  # the next row that is not empty


class _StrayQuoteError(StorageError):
    pass


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline="")


def _split(lines: list[str], usual: str) -> _Split:
    """Split the first line by a separator that gives the next row as many cells, or else by the commonest."""
    splits = []
    for separator in _SEPARATORS:
        rows = (row for row in csv.reader(lines, delimiter=separator) if "".join(row).strip())
        splits.append(split := _Split(separator, next(rows, []), next(rows, [])))
        cuts_quotes = any(f'{other}"' in cell for cell in split.cells for other in _SEPARATORS)
        if 1 < len(split.cells) == len(split.below) and not cuts_quotes:
            return split
    best = max(splits, key=lambda split: len(split.cells))
    return best if len(best.cells) > 1 else splits[_SEPARATORS.index(usual)]


def _find_header(file: str, lines: list[str], usual: str) -> int:
    """The header is the first line with text beyond its first cell, unless an empty line sets that apart as a title."""
    filled = [number for number, line in enumerate(lines) if line.strip(f' "\r\n{_SEPARATORS}')][:_MOST_TITLES]
    for place, number in enumerate(filled):
        separator, cells, below = _split(lines[number:], usual)
        if place and looks_like_vector(lines[number].lstrip('"')):  # a value, in a file of one column
            break
        if not "".join(cells[1:]).strip() or (cells[0].startswith("#") and len(cells) != len(below)):
            continue
        following = filled[place + 1 : place + 3]
        if len(following) == 2 and following[0] - number > following[1] - following[0]:
            header = _split(lines[following[0] :], usual)
            is_unlike = (header.separator, len(header.cells)) != (separator, len(cells))
            if is_unlike and 1 < len(header.cells) == len(header.below) and not any(map(is_number, header.cells)):
                continue
        # Lines of one word, with no gap below them, may be a header and its first values.
        if 0 < place == number and not any(set(line.strip()) & {" ", "#", "=", separator} for line in lines[:number]):
            if any(map(is_number, cells)) or (separator == "|" and not any(map(looks_like_vector, below))):
                break
            if place > 1 or not below:
                either = f"line {number + 1} is either the header, or a value in a file of one column"
                raise StorageError(f"{file}: {either}; ", *SAY_SKIP_ROWS)
        return number
    return 0


def _stray_quote(text: str, separator: str) -> int | None:
    """Return where the first cell starts that opens with a quote and does not end with its closing one."""
    edges, end = f"\r\n{separator}", 0
    while (start := text.find('"', end)) >= 0:
        end = start + 1
        if start and text[start - 1] not in edges:  # as in: 5" nail
            continue
        while (end := text.find('"', end) + 1) and text.startswith('"', end):
            end += 1
        if not end or text[end : end + 80].lstrip(" ")[:1] not in edges:
            return start
        # Only among commas do vectors need quotes. Elsewhere, two stray quotes may enclose whole rows.
        if separator != "," and "\n" in (cell := text[start:end]) and separator in cell:
            parts = cell.replace("\n", separator).split(separator)
            if any(looks_like_vector(part) and ("." in part or "e-" in part) for part in parts):
                return start
    return None


def row_blocks(dialect: Dialect) -> Iterator[str]:
    """Yield the text from the first row on, in blocks of whole rows. PyArrow would let a stray quote swallow rows."""
    held, stray, to_skip = "", None, dialect.skip_rows
    for block in store.line_blocks(dialect.file, dialect.encoding, _BLOCK_CHARACTERS, newline=""):
        if to_skip:
            skipped = list(islice(_lines(block), to_skip))
            block, to_skip = block[sum(map(len, skipped)) :], to_skip - len(skipped)
        held += block
        stray = _stray_quote(held, dialect.separator) if dialect.quotes else None
        if stray is None:
            yield held
            held = ""
        elif len(held) - stray > store.MOST_ROW_BYTES:
            break
    if stray is not None:
        cell = f"{dialect.file}: the cell that starts {excerpt(held[stray : stray + 40].splitlines()[0])}"
        if dialect.separator != "\t" and held.find('"', stray + 1) < 0 and len(held) - stray > store.MOST_ROW_BYTES:
            raise LimitError(f"{cell} is over the limit of {store.MOST_ROW_BYTES >> 20} MiB, or is never closed")
        raise _StrayQuoteError(
            f'{cell} does not end with its closing quote; was the file cut short? A quote within quotes is written ""'
        )


def find_dialect(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Dialect:
    head = next(store.line_blocks(file, encoding, _HEAD_CHARACTERS, newline=""), "")
    if "\0" in head[:4]:  # UTF-16 that passes for UTF-8
        raise UnicodeError
    lines = list(_lines(head[:_HEAD_CHARACTERS]))
    above = _find_header(file, lines, usual_separator) if skip_rows is None else skip_rows
    above += next((count for count, line in enumerate(lines[above:]) if line.strip(f" \r\n{_SEPARATORS}")), 0)
    separator, first, second = _split(lines[above:], usual_separator)
    has_gaps = len(first) > 1 and [] in list(csv.reader(lines[above:], delimiter=separator))[:-1]
    is_typed = above > 0 or has_gaps or "\r\r\n" in head
    dialect = Dialect(file, encoding, above, separator, first, second=second, is_typed=is_typed)
    if separator == "\t":  # many tab-separated files quote nothing
        try:
            sum(map(len, row_blocks(dialect)))
        except _StrayQuoteError:
            return dialect._replace(quotes=False, first=lines[above].rstrip("\r\n").split(separator))
    return dialect
