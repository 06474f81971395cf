"""Where a CSV file's header is, and how its cells are separated and quoted."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from simsearch.errors import StorageError
from simsearch.expr.exported import excerpt
from simsearch.tables.text import MOST_ROW_BYTES, line_blocks

_SEPARATORS = "\t;,|"  # the first of two that are as frequent wins
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_ENCLOSED = re.compile(rf"(?<![^\n {_SEPARATORS}]){_QUOTED}?|\[[^]\n\t;|]*+\]?|\{{[^}}\n\t;|]*+\}}?")
_VECTOR = r"\[ ?-?\d++[.e][-+.,\de ]++\]"
_BLOCK_CHARACTERS = 1 << 16
_MOST_TITLES_A_ROW = 4  # more lines than this above the header, for each row below it, may be rows themselves


class Dialect(NamedTuple):
    skip_rows: int  # lines above the header
    separator: str
    quotes: bool  # if not, a quote is text like any other


class _Line(NamedTuple):
    start: int
    text: str
    below: str  # the next line that is not empty


def _bare_lines(text: str) -> Iterator[_Line]:
    """Yield the lines that are not empty, with what quotes and brackets enclose blotted out."""
    bare = _ENCLOSED.sub(lambda found: (" " if found[0] == '""' else "x") * len(found[0]), text)
    return (_Line(found.start(), found[1], found[2]) for found in re.finditer(r"(.+)(?=\n*(.*))", bare))


def _separator_of(line: str, below: str, separators: str = _SEPARATORS) -> str:
    """Prefer one that the next line has as often, since a column's name may hold others; then the commonest."""
    return max(separators, key=lambda each: (0 < line.count(each) == below.count(each), line.count(each)))


def _is_title(head: str, line: _Line, following: _Line, separator: str) -> bool:
    """Tell a title such as "Export, March" by the empty line between it and a header that fits the next line."""
    theirs = _separator_of(following.text, following.below)
    is_set_apart = [head.startswith("\n\n", each.start + len(each.text)) for each in (line, following)] == [True, False]
    is_unlike = line.text.count(separator) != following.text.count(separator)
    are_alike = 0 < following.text.count(theirs) == following.below.count(theirs)
    has_names = all(any(map(str.isalpha, cell)) for cell in following.text.split(theirs))
    return is_set_apart and is_unlike and are_alike and has_names


def _find_header(file: str, head: str, usual_separator: str) -> tuple[int, str]:
    """The header is the first line with text beyond its first cell, but for titles."""
    lines = list(_bare_lines(head))
    for above, (line, following) in enumerate(pairwise([*lines, _Line(0, "", "")])):
        # Below the first line, a bar is more likely part of an id in a file of one column.
        separator = _separator_of(line.text, line.below, _SEPARATORS[: -1 if line.start else None])
        if not line.text.partition(separator)[2].strip(f" {separator}") or _is_title(head, line, following, separator):
            continue
        skip_rows = head.count("\n", 0, line.start)
        if above > _MOST_TITLES_A_ROW * (len(lines) - above - 1) and len(head) < _BLOCK_CHARACTERS:
            raise StorageError(
                f"{file}: line {skip_rows + 1} is either the header, or a value in a file of one column; "
                "say with skip_rows how many lines lie above the header"
            )
        return skip_rows, separator
    return 0, usual_separator


def _stray_quote(file: str, encoding: str, skip_rows: int, separator: str) -> str:
    """Return the text from the first quote that opens a cell and does not close it, which PyArrow lets pass."""
    edge, between = rf"\n{separator}", re.escape(separator)
    cell = rf"{_QUOTED} *+(?![^{edge}])"
    if separator != ",":  # vectors need no quotes, so one stray quote may close another, rows later
        holds_rows = rf'"(?=[^"\n]*+\n)[^"]*?(?:{between}{_VECTOR}[{edge}]|\n{_VECTOR}{between})'
        cell = f"(?={cell})(?!{holds_rows}){cell}"
    sound = re.compile(rf'(?:[^"]++|(?<=[^{edge}])"|{cell})*+')
    unsettled = ""
    for number, block in enumerate(line_blocks(file, encoding, _BLOCK_CHARACTERS)):
        text = unsettled + (block if number else block.split("\n", skip_rows)[-1])
        if '"' in text:
            unsettled = text[found.end() :] if (found := sound.match(text)) else text
            if len(unsettled) > MOST_ROW_BYTES:
                break
    return unsettled


def find_dialect(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Dialect:
    head = next(line_blocks(file, encoding, _BLOCK_CHARACTERS), "")
    if skip_rows is None:
        skip_rows, separator = _find_header(file, head, usual_separator)
    else:
        _start, header, below = next(_bare_lines(head.split("\n", skip_rows)[-1]), (0, "", ""))
        separator = _separator_of(header, below)
        separator = separator if separator in header else usual_separator
    stray = _stray_quote(file, encoding, skip_rows, separator).partition("\n")[0]
    if len(stray) >= MOST_ROW_BYTES:  # for the reader to refuse
        stray = ""
    if stray and separator != "\t":  # many tab-separated files quote nothing
        raise StorageError(
            f"{file}: the cell that starts {excerpt(stray[:40])} does not end with its closing quote; "
            'was the file cut short? A quote within quotes is written ""'
        )
    return Dialect(skip_rows, separator, not stray)
