"""Excel workbooks. As in a CSV file, every cell is read as text."""

import logging
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime, time
from importlib.util import find_spec
from typing import Any, BinaryIO

import polars as pl

from simsearch.errors import LimitError, OptionError, SchemaError
from simsearch.tables.blocks import frame_of
from simsearch.tables.source import Batches
from simsearch.tables.store import PathLike

MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS = 1_048_575, 16_384, 32_767
_EXACT_BELOW = 10**15  # Excel keeps 15 digits
_NARROWEST, _WIDEST = 10, 50

# A workbook spells a character that XML lacks as _x000B_, and so also an underscore that would start such a code.
_NEEDS_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CODE = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")


def require_openpyxl(path: PathLike) -> None:
    if not find_spec("openpyxl"):
        raise OptionError(f"{path}: .xlsx needs openpyxl; install simsearch[excel], or use .csv")


def _as_text(value: object) -> str | None:
    if isinstance(value, str):
        return _CODE.sub(lambda code: chr(int(code[1], 16)), value)
    if isinstance(value, int | float) and abs(value) >= _EXACT_BELOW:
        return f"{value:.14e}"  # its last digits are lost, so it must not pass for an id
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return None if value is None else str(value).lower().removesuffix(".0")


def _filled(cells: Iterable[str | None]) -> int:
    return sum(bool(cell and cell.strip()) for cell in cells)


def _read_rows(file: str) -> list[list[str | None]]:
    """Return the rows of the first visible worksheet that has any. A cover, with one column, is passed over."""
    from openpyxl import load_workbook

    with open(file, "rb") as stream, warnings.catch_warnings(action="ignore"):  # about styles that it does not know
        try:
            sheets = load_workbook(stream, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state too few rows
            used = [sheet for sheet in sheets if sheet.sheet_state == "visible" and any(map(any, sheet.values))]
            used.sort(key=lambda sheet: all(sum(cell is not None for cell in row) < 2 for row in sheet.values))
            rows = [list(map(_as_text, row)) for row in used[0].values] if used else []
        except (KeyError, SyntaxError) as error:  # a part is missing, or is not XML
            raise ValueError(error) from None
    if len(used) > 1:
        others = ", ".join(repr(sheet.title) for sheet in used[1:])
        logging.getLogger("simsearch").warning("%s: read the worksheet %r, and not %s", file, used[0].title, others)
    return rows


def open_xlsx(file: str, skip_rows: int | None) -> Batches:
    """Rows of one cell above the header are titles, and are skipped. A column with no name is called by its letter."""
    require_openpyxl(file)
    from openpyxl.utils import get_column_letter

    rows = [row for row in _read_rows(file)[skip_rows:] if _filled(row)]
    is_wide = [_filled(row) > 1 for row in rows]
    has_columns = sum(is_wide) >= max(2, len(rows) / 4)  # and is not one column with a few notes beside it
    if skip_rows is None and has_columns and (titles := is_wide.index(True)):
        logging.getLogger("simsearch").info("%s: skipped %d row(s) of one cell above the header", file, titles)
        rows = rows[titles:]
    columns = []
    for place in range(max(map(len, rows), default=0)):
        name, *cells = (row[place] if place < len(row) else None for row in rows)
        if _filled([name, *cells]):
            columns.append(pl.Series((name or "").strip() or get_column_letter(place + 1), cells, pl.String))
    if repeated := [name for name, count in Counter(column.name for column in columns).items() if count > 1]:
        raise SchemaError(f"{file} has two columns named {repeated[0]!r}; rename one")
    frame = frame_of(columns)
    return Batches(frame.schema, lambda _numbered: iter([frame]))


def _cell_values(column: pl.Series) -> list[Any]:
    """Return a column's values, as text where Excel would change them."""
    name, column = column.name, column.alias("")
    if column.dtype == pl.Float32:  # 0.1, and not 0.10000000149
        column = column.cast(pl.String).cast(pl.Float64)
    values = column.to_list()
    if column.dtype == pl.Boolean or (
        column.dtype == pl.Date and all(each >= date(1900, 3, 1) for each in values if each)
    ):
        return values
    if column.dtype.is_float():
        return [
            each if each is None or (math.isfinite(each) and abs(each) < _EXACT_BELOW) else str(each) for each in values
        ]
    if column.dtype.is_integer() and all(abs(each) < 10**11 for each in values if each):  # longer ones show as 1E+11
        return values
    texts = column.cast(pl.String)
    if (is_long := texts.str.len_chars() > MOST_CHARACTERS).any():
        raise LimitError(
            f"column {name!r} has over {MOST_CHARACTERS:,} characters at row {is_long.arg_max()}, "
            "which a cell of .xlsx cannot hold; write .csv or .parquet"
        )
    return texts.to_list()


def write_xlsx(frame: pl.DataFrame, target: str | BinaryIO) -> None:
    """Write flat columns. Text stays text, never a formula or a number, and an empty `label` gets a list of answers."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment, Font, NamedStyle, PatternFill
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    if len(frame) > MOST_ROWS or frame.width > MOST_COLUMNS:
        raise LimitError(f".xlsx holds at most {MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns; write .csv or .parquet")
    columns = list(map(_cell_values, frame))
    book, top = Workbook(write_only=True), Alignment(vertical="top", wrap_text=True)
    book.add_named_style(NamedStyle("header", Font(bold=True), PatternFill("solid", "E8ECF4"), number_format="@"))
    book.add_named_style(NamedStyle("text", Font(), alignment=top, number_format="@"))
    sheet = book.create_sheet("Sheet1")
    sheet.freeze_panes = "A2"
    for place, (name, values) in enumerate(zip(frame.columns, columns, strict=True), 1):
        letter, longest = get_column_letter(place), max(len(str(each)) for each in [name, *values[:200]])
        sheet.column_dimensions[letter].width = min(max(longest + 2, _NARROWEST), _WIDEST)
        if name == "label" and values and not frame[name].count():
            choices = DataValidation(
                "list", '"yes,no,unsure"', allow_blank=True, sqref=f"{letter}2:{letter}{len(frame) + 1}"
            )
            sheet.data_validations.append(choices)

    def cell(value: Any, style: str = "text") -> Any:
        if isinstance(value, float):  # openpyxl would round it to 16 digits
            made = WriteOnlyCell(sheet, repr(value))
            made.data_type = "n"
            return made
        if not isinstance(value, str):
            return value
        made = WriteOnlyCell(sheet, _NEEDS_CODE.sub(lambda found: f"_x{ord(found[0]):04X}_", value))
        made.data_type, made.style = "s", style
        return made

    sheet.append([cell(name, "header") for name in frame.columns])
    for row in zip(*columns, strict=True):
        sheet.append(list(map(cell, row)))
    book.save(target)
