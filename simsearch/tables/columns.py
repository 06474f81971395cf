"""Finding a column by a name that a person typed, and finding and converting the columns that hold vectors."""

import re
import unicodedata
from collections.abc import Collection

import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.expr.exported import MISSING
from simsearch.expr.parse import can_parse, is_spark_vector, parse, parse_series
from simsearch.tables.inputs import holds_vectors

_BLANK = {*MISSING, "[]", "{}"}
_OPENS_A_VECTOR = re.compile(
    r"""(?: (?:np\.)?array\( | tensor\( | DenseVector\( | \[\d+:\d+\]= )?  [\[{(]{1,2} \s*
        (?: np\.\w+\( | "type": |
            [+-]? (?: \.?\d[\d.e+-]* | nan | inf | infinity | null | none ) (?: [\s,] | :\S+(?:,|/\d) ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_PROSE_FOLLOWS = re.compile(r"[\]})]\s+\w")  # as in "[1, 2] Smith et al."


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column(name: str, present: Collection[str]) -> str:
    """Return the column that `name` means: itself, or else the only one that differs just in letter case."""
    if name in present:
        return name
    alike = [column for column in present if _folded(column) == _folded(name)]
    if len(alike) > 1:
        raise SchemaError(f"{name!r} could mean {' or '.join(map(repr, alike))}; type it as one of those")
    if not alike:
        require_columns([name], present)
    return alike[0]


def column(name: str) -> pl.Expr:
    """Like `pl.col`, which takes some names for patterns."""
    return pl.selectors.by_name(name).as_expr()


def looks_like_vector(cell: str) -> bool:
    return bool(_OPENS_A_VECTOR.match(cell)) and not _PROSE_FOLLOWS.search(cell)


def text_vector_columns(sample: pl.DataFrame) -> tuple[list[str], list[str]]:
    """Return the text columns whose cells are mostly numbers in brackets: those with fractions, and those without."""
    whole: list[str] = []
    fractional: list[str] = []
    for cells in sample.select(pl.selectors.by_dtype(pl.String).str.strip_chars().str.head(200)):
        filled = [cell for cell in cells.to_list() if cell and cell.lower() not in _BLANK]
        if 2 * sum(map(looks_like_vector, filled)) >= len(filled) > 0:
            (fractional if any("." in cell for cell in filled) else whole).append(cells.name)
    return fractional, whole


def stored_vector_columns(schema: pl.Schema) -> list[str]:
    return [name for name, dtype in schema.items() if holds_vectors(dtype) or is_spark_vector(dtype)]


def _to_convert(schema: pl.Schema, names: Collection[str]) -> list[str]:
    for name in names:
        if name in schema and not can_parse(schema[name]):
            raise SchemaError(f"column {name!r} should hold vectors; found {schema[name]}")
    return [name for name, dtype in schema.items() if name in names and not holds_vectors(dtype)]


def with_vectors(frame: pl.LazyFrame, names: Collection[str]) -> pl.LazyFrame:
    """Convert these columns, unless they hold vectors already."""
    parsed = [parse(column(name)) for name in _to_convert(frame.collect_schema(), names)]
    return frame.with_columns(parsed) if parsed else frame


def convert_vectors(batch: pl.DataFrame, names: Collection[str], first_row: int = 0) -> pl.DataFrame:
    """`with_vectors` for one batch, which need not have all the columns."""
    parsed = [parse_series(batch[name], first_row) for name in _to_convert(batch.schema, names)]
    return batch.with_columns(parsed) if parsed else batch
