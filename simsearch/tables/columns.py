"""The one rule for finding columns: by a name that a person typed, or by what they hold."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple, TypeAlias

import polars as pl

from simsearch.errors import DataError, Option, SchemaError, require_columns
from simsearch.tables.exported import MISSING
from simsearch.tables.parsing import PACKED_CHOICES, holds_numbers, holds_vectors, is_spark_vector, storage_type

SAMPLE_ROWS = 100
_BLANK = {*MISSING, "[]", "{}"}
_OPENS_A_VECTOR = re.compile(
    r"""(?: (?:np\.)?array\( | tensor\( | DenseVector\( | \[\d+:\d+\]= )?  [\[{(]{1,2} \s*
        (?: np\.\w+\( | "type": |
            [+-]? (?: \.?\d[\d.e+-]* | nan | inf | infinity | null | none ) (?: [\s,] | :\S+(?:,|/\d) ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_PROSE_FOLLOWS = re.compile(r"[\]})]\s+\w")  # as in "[1, 2] Smith et al."
_BARE_FRACTIONS = re.compile(r"-?\d\.\d[\de-]*[,; ]+-?\d\.\d")
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]+")
_BASE64 = re.compile(r"(?:[a-z0-9+/]{4})+(?:[a-z0-9+/]{3}=|[a-z0-9+/]{2}==)?|[01]{8,}", re.IGNORECASE)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_column(name: str, present: Collection[str]) -> str:
    """Return the column that `name` means: itself, or else the only one that differs just in letter case."""
    is_open = isinstance(name, str) and name not in present
    alike = [column for column in present if _folded(column) == _folded(name)] if is_open else []
    if len(alike) > 1:
        raise SchemaError(f"{name!r} could mean {' or '.join(map(repr, alike))}; type it as one of those")
    if not alike:
        require_columns([name], present)
    return alike[0] if alike else name


def named(name: str, present: Collection[str]) -> str | None:
    """Like `find_column`, for a column that may be absent."""
    return find_column(name, present) if _folded(str(name)) in map(_folded, present) else None


def column(name: str) -> pl.Expr:
    """Like `pl.col`, which takes some names for patterns."""
    return pl.selectors.by_name(name).as_expr()


def _is_wrapper(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_nested()


def _paths(path: tuple[str, ...], dtype: pl.DataType) -> Iterator[tuple[str, ...]]:
    if _is_wrapper(dtype):
        yield from _paths(path, dtype.inner)  # type: ignore[attr-defined]
    elif isinstance(dtype, pl.Struct) and not is_spark_vector(dtype):
        for field in dtype.fields:
            yield from _paths((*path, field.name), field.dtype)  # type: ignore[arg-type]
    else:
        yield path


def leaves(schema: pl.Schema) -> dict[str, tuple[str, ...]]:
    """Return where vectors could lie, by dotted name: each column, or each field inside it."""
    nested = {".".join(path): path for name, dtype in schema.items() for path in _paths((name,), dtype)}
    return nested | {name: (name,) for name in schema if name in nested}


def leaf_values(values: pl.Series, path: tuple[str, ...], first_row: int = 0) -> pl.Series:
    """Follow a path from its column, through structs and lists of one element."""
    name, fields, values = ".".join(path), list(path[1:]), values.alias("")  # Polars takes some names for patterns
    while fields or _is_wrapper(values.dtype):
        if isinstance(values.dtype, pl.Struct):
            values = values.struct.unnest()[fields.pop(0)].alias("")
            continue
        values = values.cast(pl.List(values.dtype.inner))  # type: ignore[attr-defined]
        if (several := values.list.len() > 1).any():
            row = several.arg_true()[0]
            found = f"{len(values[row])} at row {first_row + row}"
            raise DataError(f"column {name!r} should hold one vector a row; found {found}. Explode it first")
        values = values.list.first()
    return values.alias(name)


def looks_like_vector(cell: str) -> bool:
    return bool(_OPENS_A_VECTOR.match(cell)) and not _PROSE_FOLLOWS.search(cell)


# "quoted" is lists of numbers as strings, and "encoded" is bytes or base64. "unclear" is any other that may be vectors.
Form: TypeAlias = Literal["fractions", "integers", "whole text", "quoted", "encoded", "unclear"]


class Candidate(NamedTuple):
    name: str
    form: Form
    width: int
    is_nested: bool


def _judge(values: pl.Series) -> tuple[Form | None, int]:
    """Return the form of the vectors that a column's first rows hold, if any, and about how wide they are."""
    dtype, goes_on, values = storage_type(values.dtype), len(values) >= SAMPLE_ROWS, values.drop_nulls()
    if holds_vectors(dtype) and dtype.inner.is_integer():  # type: ignore[attr-defined]
        return "integers", max(map(len, values.head(8).to_list()), default=0)
    if holds_numbers(dtype) and dtype.inner != pl.Null:  # type: ignore[attr-defined]
        return "fractions", len(values[0]) if len(values) else 0
    if is_spark_vector(dtype):
        return "fractions", 1 << 30
    if dtype == pl.List(pl.String):
        numbers = values.explode().drop_nulls().cast(pl.Float64, strict=False)
        return "quoted" if 2 * numbers.count() > len(numbers) else None, 0
    if dtype != pl.String:
        return "encoded" if values.dtype == pl.Binary else None, 0
    cells = [cell for text in values.to_list() if (cell := text.strip())[:8].lower() not in _BLANK]
    if 2 * sum(looks_like_vector(cell[:200]) for cell in cells) >= len(cells) > 0:
        width = len(cells[0].replace(",", " ").split())
        return "fractions" if any("." in cell for cell in cells) else "whole text", width
    if all(map(_BARE_FRACTIONS.match, cells)) and (cells or goes_on):
        return "unclear", 0
    is_base64 = len(set(map(len, cells))) == 1 and all(map(_BASE64.fullmatch, cells))
    is_hash = all(map(_HEXADECIMAL.fullmatch, cells)) and any(cell.strip("01") for cell in cells)
    return "encoded" if is_base64 and not is_hash else None, 0


def candidates(sample: pl.DataFrame) -> list[Candidate]:
    """Return the columns and fields of a table's first rows that could hold vectors."""
    found = []
    for name, path in leaves(sample.schema).items():
        try:
            form, width = _judge(leaf_values(sample[path[0]], path).alias(""))
        except DataError:  # several to a row
            form, width = "unclear" if "Float" in str(sample[path[0]].dtype) else None, 0
        if form is not None:
            found.append(Candidate(name, form, width, len(path) > 1 or _is_wrapper(sample[name].dtype)))
    return found


def likeliest(found: list[Candidate], count: int, *, packed: bool) -> list[Candidate]:
    """Return the candidates that no likelier ones rule out, given that `count` columns are wanted.

    Integers tend to be tags or token ids, so fractions come first. But integers that are wider than those may be a
    quantised embedding beside a few coordinates, and then both stay.
    """

    def having(*forms: str) -> list[Candidate]:
        return [each for each in found if each.form in forms]

    if packed and (codes := having("integers", "whole text", "encoded")):
        return codes
    fractions = [each for each in having("fractions") if not each.is_nested]
    fractions = fractions if len(fractions) >= count else having("fractions")
    if len(fractions) >= count:
        widest = max(each.width for each in fractions)
        rivals = [each for each in having("integers") if each.width > widest and not each.is_nested]
    else:
        rivals = having("integers", "whole text", "quoted")
        rivals += having("encoded", "unclear") if rivals else []
    return [each for each in found if each in fractions or each in rivals]


def choose_vectors(sample: pl.DataFrame, options: Collection[str], *, packed: bool) -> list[str]:
    """Return a column of vectors for each of `options`, the keywords that were left out, or ask for them."""
    found = candidates(sample)
    names = [each.name for each in likeliest(found, len(options), packed=packed)]
    keywords = [part for option in options for part in (" and ", Option(f"{option}="))][1:]
    if len(names) > len(options):
        raise SchemaError(f"several columns hold vectors: {', '.join(map(repr, names))}; choose with ", *keywords)
    if len(names) < len(options):
        lack = f"only {names[0]!r} holds" if names else "no column holds"
        encoded = [each.name for each in found if each.form == "encoded" and not packed]
        advice = [f". If {encoded[-1]!r} encodes them, say how with ", *PACKED_CHOICES] if encoded else []
        listed = f". The columns are {', '.join(map(repr, sample.columns))}"
        raise SchemaError(f"{lack} vectors like [0.1, 0.2]; name them with ", *keywords, *advice, listed)
    return names
