"""Results on standard output: a table for a person, JSON Lines for a program."""

import io
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import polars as pl

from simsearch import parallel
from simsearch.cli.messages import counted, printable
from simsearch.tables.write import as_json_types, for_text

SHOWN_ROWS, SHOWN_CHARACTERS = 30, 200
HELD_BYTES = 32 << 20  # a mistake found before this much is made leaves no partial output
_PART_BYTES = 1 << 19


def _cell(value: Any, dtype: pl.DataType) -> str:
    if value is None:
        return "null"
    if isinstance(value, list) and isinstance(dtype, pl.List | pl.Array):
        inner = dtype.inner if isinstance(dtype.inner, pl.DataType) else dtype.inner()
        if len(value) > 4:
            first = f"{value[0]:.3g}" if isinstance(value[0], float) else _cell(value[0], inner)
            return f"[{first}, … ×{len(value)}]"  # noqa: RUF001
        return f"[{', '.join(_cell(element, inner) for element in value)}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e4 else repr(value)
    return printable(str(value)[:SHOWN_CHARACTERS])


def _column(series: pl.Series) -> list[str]:
    """Return the name and the cells, with decimal points lined up."""
    cells = [_cell(value, series.dtype) for value in series.to_list()]
    if series.dtype.is_float():
        parts = [cell.partition(".") for cell in cells]
        decimals = max((len(fraction) for _whole, _point, fraction in parts if fraction.isdigit()), default=0)
        plain = re.compile(r"-?\d+(\.\d+)?")
        cells = [f"{float(cell):.{decimals}f}" if plain.fullmatch(cell) else cell for cell in cells]
    return [printable(series.name), *cells]


def _fit(widths: list[int], least: list[int], room: int) -> list[int]:
    """Narrow the widest columns until all fit, or none can give more."""
    widths = list(widths)
    while sum(widths) > room and (loose := [place for place, width in enumerate(widths) if width > least[place]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def print_table(batches: Iterable[pl.DataFrame]) -> None:
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    head, rows = pl.DataFrame(), 0
    for batch in batches:
        if rows < SHOWN_ROWS:
            head = pl.concat([head, batch.head(SHOWN_ROWS - rows)]) if head.width else batch.head(SHOWN_ROWS)
        rows += len(batch)
    head = as_json_types(head)
    columns = [(series, _column(series)) for series in head]

    console, hidden = Console(highlight=False), 0
    while True:
        natural = [max(map(cell_len, texts)) for _series, texts in columns]
        least = [
            w if series.dtype.is_numeric() else min(w, 12) for w, (series, _) in zip(natural, columns, strict=True)
        ]
        room = console.width - 3 * (len(columns) - 1)
        if sum(least) <= room or len(columns) < 3:
            break
        del columns[(len(columns) - 1) // 2]  # ids tend to come first, and scores last
        hidden += 1

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for (series, texts), width in zip(columns, _fit(natural, least, room), strict=True):
        table.add_column(
            Text(texts[0]), justify="right" if series.dtype.is_numeric() else "left", width=width, no_wrap=True
        )
    for row in range(len(head)):
        table.add_row(*(Text(texts[row + 1], "dim" if series[row] is None else "") for series, texts in columns))
    console.print(table)
    left_out = [counted(n, f"more {noun}") for n, noun in ((rows - len(head), "row"), (hidden, "column")) if n]
    if left_out:
        console.print(Text(f"… {' and '.join(left_out)}; use -o or a pipe for everything", "dim"))


def _json_lines(part: pl.DataFrame) -> memoryview:
    part.write_ndjson(lines := io.BytesIO())
    return lines.getbuffer()


def print_json_lines(batches: Iterable[pl.DataFrame]) -> None:
    """A late failure ends with a line that is not JSON: in the middle of a pipeline, no one sees our status."""
    held, made = list[memoryview](), 0
    try:
        for batch in map(for_text, batches):
            rows = 1 + int(_PART_BYTES * len(batch) / (1 + batch.estimated_size()))
            for parts in batch.iter_slices(rows * 4 * parallel.thread_count()):
                lines = parallel.run(_json_lines, list(parts.iter_slices(rows)))
                held, made = held + lines, made + sum(map(len, lines))
                if made > HELD_BYTES:
                    sys.stdout.buffer.writelines(held)
                    held = []
    except Exception:
        if made > HELD_BYTES:
            with suppress(OSError):
                sys.stdout.buffer.write(b"incomplete: simsearch failed after this row\n")
        raise
    sys.stdout.buffer.writelines(held)
