"""Finding columns in a table that a person made, and reading text cells as what they stand for."""

import re
import unicodedata
from collections.abc import Collection

import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.expr.parse import can_parse, is_spark_vector, is_vector, parse

_SAMPLE_ROWS = 100
_BLANK = {"", "[]", "{}", "null", "none", "nan", "na"}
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


def _looks_like_vector(cell: str) -> bool:
    return bool(_OPENS_A_VECTOR.match(cell)) and not _PROSE_FOLLOWS.search(cell)


def text_vector_columns(frame: pl.LazyFrame) -> list[str]:
    """Return the text columns whose first cells are mostly numbers in brackets.

    Lists of whole numbers, which tend to be tags or token ids, count only if there are no other vectors.
    """
    schema = frame.collect_schema()
    names = [name for name, dtype in schema.items() if dtype == pl.String]
    if not names:
        return []
    whole: list[str] = []
    fractional: list[str] = []
    for cells in frame.select(column(name).str.head(200) for name in names).head(_SAMPLE_ROWS).collect():
        filled = [cell.strip() for cell in cells.to_list() if cell and cell.strip().lower() not in _BLANK]
        if 2 * sum(map(_looks_like_vector, filled)) >= len(filled) > 0:
            (fractional if any("." in cell for cell in filled) else whole).append(cells.name)
    return fractional or ([] if stored_vector_columns(schema) else whole)


def stored_vector_columns(schema: pl.Schema) -> list[str]:
    return [name for name, dtype in schema.items() if is_vector(dtype) or is_spark_vector(dtype)]


def with_vectors(frame: pl.LazyFrame, names: Collection[str], first_row: int = 0) -> pl.LazyFrame:
    """Convert these columns, unless they hold vectors already."""
    schema = frame.collect_schema()
    for name in names:
        if not can_parse(schema[name]):
            raise SchemaError(f"column {name!r} should hold vectors; found {schema[name]}")
    parsed = [parse(column(name), first_row=first_row) for name in dict.fromkeys(names) if not is_vector(schema[name])]
    return frame.with_columns(parsed) if parsed else frame
