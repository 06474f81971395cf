"""Where a CSV file's header is, and how its cells are separated and quoted."""

import re
from typing import NamedTuple

from simsearch.errors import StorageError
from simsearch.expr.exported import excerpt
from simsearch.io.text import MOST_ROW_BYTES, line_blocks

_SEPARATORS = "\t;,|"  # the first of two that are as frequent wins
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_ENCLOSED = re.compile(rf"(?<![^\n {_SEPARATORS}]){_QUOTED}?|\[[^]\n]*+\]?|\{{[^}}\n]*+\}}?")
_HOLDS_ROWS = r'"(?=[^"\n]*+\n)[^"]*?(?:\t\[ ?-?\d+\.\d|\.\d++\]\t)'  # lines, and a vector beside a tab
_BLOCK_CHARACTERS = 1 << 16


class Dialect(NamedTuple):
    skip_rows: int  # lines above the header
    separator: str
    quotes: bool  # if not, a quote is text like any other


def _find_header(head: str, usual_separator: str) -> tuple[int, str]:
    """The header is the first line with text beyond its first cell, and its commonest separator is the file's."""
    bare = _ENCLOSED.sub(lambda found: (" " if found[0] == '""' else "x") * len(found[0]), head)
    for line in re.finditer(".+", bare):
        # Below the first line, a bar is more likely part of an id in a file of one column.
        separator = max(_SEPARATORS[: -1 if line.start() else None], key=line[0].count)
        if line[0].partition(separator)[2].strip(f" {separator}"):
            return head.count("\n", 0, line.start()), separator
    return 0, usual_separator


def _stray_quote(file: str, encoding: str, skip_rows: int, separator: str) -> str:
    """Return the text from the first quote that opens a cell and does not close it, which PyArrow lets pass."""
    edge = rf"\n{separator}"
    cell = rf"{_QUOTED} *+(?![^{edge}])"
    if separator == "\t":  # one stray quote may close another, rows later
        cell = f"(?={cell})(?!{_HOLDS_ROWS}){cell}"
    sound = re.compile(rf'(?:[^"]++|(?<=[^{edge}])"|{cell})*+')
    unsettled = ""
    for number, block in enumerate(line_blocks(file, encoding, _BLOCK_CHARACTERS)):
        text = unsettled + (block if number else block.split("\n", skip_rows)[-1])
        if '"' in text:
            unsettled = text[found.end() :] if (found := sound.match(text)) else text
            # Where most rows have a quoted cell, a later stray quote makes a row of the wrong length.
            is_mostly_quoted = 2 * (text.count('\n"') + text.count(f'{separator}"')) > text.count("\n")
            if len(unsettled) > MOST_ROW_BYTES or (is_mostly_quoted and not unsettled):
                break
    return unsettled


def find_dialect(file: str, usual_separator: str, encoding: str, skip_rows: int | None) -> Dialect:
    head = next(line_blocks(file, encoding, _BLOCK_CHARACTERS), "")
    if skip_rows is None:
        skip_rows, separator = _find_header(head, usual_separator)
    else:
        header = head.split("\n", skip_rows)[-1].lstrip("\n").partition("\n")[0]
        separator = _find_header(header, usual_separator)[1]
    stray = _stray_quote(file, encoding, skip_rows, separator).partition("\n")[0]
    if len(stray) >= MOST_ROW_BYTES:  # for the reader to refuse
        stray = ""
    if stray and separator != "\t":  # many tab-separated files quote nothing
        raise StorageError(
            f"{file}: the cell that starts {excerpt(stray[:40])} does not end with its closing quote; "
            'was the file cut short? A quote within quotes is written ""'
        )
    return Dialect(skip_rows, separator, not stray)
