"""`.sim.parse()`: a column of exported vectors as a column of numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import polars as pl

from simsearch.errors import require_choice
from simsearch.expr.plan import BatchFunction, elementwise
from simsearch.options import whole_number
from simsearch.tables.parsing import Packed, Parser, check_packed


def _run(parser: Parser, columns: Sequence[pl.Series]) -> pl.Series:
    return parser(*columns)


def _plan(parser: Parser, inputs: list[tuple[str, pl.DataType]]) -> tuple[BatchFunction, pl.DataType]:
    return partial(_run, parser), parser.result(*inputs[0])


def parse(cells: Any, *, dtype: Any = None, width: int | None = None, packed: Packed | None = None) -> pl.Expr:
    check_packed(packed)
    if dtype is not None:
        require_choice("dtype", dtype, (pl.Float32, pl.Float64))
    if width is not None:
        width = whole_number("width", width)
    column = pl.col(cells) if isinstance(cells, str) else cells if isinstance(cells, pl.Expr) else pl.lit(cells)
    rows = column.is_null().cum_count() - 1
    return elementwise([column, rows], partial(_plan, Parser(dtype, width, packed)))
