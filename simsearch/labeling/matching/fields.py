"""What kind of value each field holds, and the signals by which two such values are compared.

A field holds the left table's rows and then the right one's, so one row number names any record. A signal is about
1 in size, is the same in either order, and is 0 where a value is missing.
"""

from collections.abc import Mapping
from typing import Literal, Protocol

import numpy as np
import polars as pl

from simsearch.errors import SchemaError
from simsearch.expr.namespace import sim
from simsearch.kernels import tokens
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.text import Counts, Tokens, words_of
from simsearch.tables.exported import MISSING
from simsearch.tables.parsing import holds_vectors

Kind = Literal["vector", "text", "long text", "number", "date"]
Signals = dict[str, Array]
Statistics = dict[str, Array]  # what a field has counted in its tables, which a saved model keeps

LONG_TEXT_BYTES = 150  # on average; such a field is prose, in which character n-grams are noise
MOST_CHARACTERS = 2000  # of a cell that are compared
_PARSED_SHARE = 0.9  # of a text column's cells that must read as numbers or dates
_DISTINCT_SHARE = 0.3
_DATE_LAYOUTS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%B-%Y", "%B-%d-%Y")
_QUANTILES = 1024
_OCTAVES = 5
_VECTOR_BYTES_AT_ONCE = 8 << 20
_BENT = ("grams", "runs", "code grams contained", "words contained")
_TOKEN_KINDS = {
    "grams": tokens.GRAMS,
    "words": tokens.WORDS,
    "codes": tokens.CODES,
    "code grams": tokens.CODE_GRAMS,
    "numbers": tokens.NUMBERS,
    "runs": tokens.RUNS,
}


class Field(Protocol):
    statistics: Statistics

    def compare(self, a: Array, b: Array) -> Signals: ...


def is_vectors(column: pl.Series) -> bool:
    """Lists of whole numbers that differ in length are tags."""
    if isinstance(column.dtype, pl.List) and column.dtype.inner.is_integer():
        return len(set(column.list.len().unique()) - {0, None}) <= 1
    return holds_vectors(column.dtype)


def as_text(column: pl.Series) -> pl.Series:
    """Return any plain column as text, with null for a missing value. The float 1997.0 becomes "1997"."""
    if isinstance(column.dtype, pl.List | pl.Array):
        column = column.cast(pl.List(pl.String)).list.join(" ")
    elif column.dtype.is_float():
        column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    elif column.dtype == pl.Duration:
        column = column.dt.to_string()
    cells = column.cast(pl.String).str.strip_chars().str.head(MOST_CHARACTERS)
    return cells.set(cells.str.head(8).str.to_lowercase().is_in(MISSING).fill_null(False), None)


def _as_numbers(column: pl.Series) -> pl.Series:
    """Read numbers, also from text such as "$1,299.00" or "1.299,00 €". Anything else is null."""
    if not column.dtype.is_numeric():
        cells = as_text(column).str.replace_all(r"[\p{Sc}\s%']", "")
        has_decimal_comma = (
            cells.str.contains(r",(\d{1,2}|\d{4,})$").sum() > cells.str.contains(r"\.(\d{1,2}|\d{4,})$").sum()
        )
        cells = cells.str.replace_all(".", "", literal=True) if has_decimal_comma else cells
        column = cells.str.replace_all(",", "." if has_decimal_comma else "", literal=True)
    return column.cast(pl.Float64, strict=False)


def _as_dates(column: pl.Series) -> pl.Series:
    """Read text in the layout that fits most cells. If day first and month first fit as well, nothing is read."""
    if column.dtype in (pl.Date, pl.Datetime):
        return column
    cells = as_text(column).str.extract(r"^(\d{4}\W\d\d?\W\d\d?|\w{1,9}\W\w{1,9}\W{1,2}\d{4})(?:[ T]\d\d?:.*)?$")
    cells = cells.str.replace_all(r"\W+", "-")
    readings = (cells.str.to_date(layout, strict=False) for layout in _DATE_LAYOUTS)
    best, second = sorted(readings, key=pl.Series.null_count)[:2]
    return best.clear(len(best)) if best.count() == second.count() and not best.equals(second) else best


def _as_days(column: pl.Series) -> pl.Series:
    return _as_dates(column).cast(pl.Datetime("ms")).cast(pl.Int64) / 86_400_000


def _spelled(kind: Kind, column: pl.Series) -> pl.Series:
    """Return a column as text, in which equal numbers and dates read the same however they were written."""
    cells = as_text(column)
    if kind == "date":
        return _as_dates(column).cast(pl.Date).cast(pl.String).fill_null(cells)
    if kind != "number" or column.dtype.is_integer():
        return cells
    numbers = _as_numbers(column)
    return as_text(numbers).zip_with((numbers.abs() < 2**53).fill_null(False), cells)


def _kind_of(name: str, column: pl.Series) -> Kind | None:
    """Return None for a column with no value, which fits any kind."""
    dtype = column.dtype
    if is_vectors(column):
        return "vector"
    inner = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    if inner.is_nested() or inner in (pl.Object, pl.Binary):
        raise SchemaError(f"field {name!r} should hold text, numbers, dates or vectors; found {dtype}")
    filled = column.drop_nulls()
    sample = as_text(filled.gather_every(1 + len(filled) // 2000)).drop_nulls()
    if sample.is_empty():
        return None
    if dtype.is_nested():
        return "text"
    if dtype.is_numeric() or _as_numbers(sample).count() >= _PARSED_SHARE * len(sample):
        return "number"
    if _as_days(sample).count() >= _PARSED_SHARE * len(sample):
        return "date"
    return "long text" if sample.str.len_bytes().sum() > LONG_TEXT_BYTES * len(sample) else "text"


def _common_kind(name: str, columns: list[pl.Series]) -> Kind:
    """Return the kind that suits the field's column in each table."""
    kinds = {kind for column in columns if (kind := _kind_of(name, column))}
    if len(kinds) == 1:
        return kinds.pop()
    if "vector" in kinds:
        raise SchemaError(
            f"vectors can be compared only with vectors; {name!r} is {columns[0].dtype} and {columns[1].dtype}"
        )
    return "long text" if "long text" in kinds else "text"


def kinds_of(fields: Mapping[str, list[pl.Series]]) -> dict[str, Kind]:
    """Return each field's kind. Long text counts as short if no short text tells the records apart."""
    kinds = {name: _common_kind(name, columns) for name, columns in fields.items()}
    if "long text" not in kinds.values():
        return kinds
    short = pl.DataFrame([as_text(fields[name][0]) for name in kinds if kinds[name] == "text"])
    if short.width and short.n_unique() >= _DISTINCT_SHARE * len(short):
        return kinds
    return {name: "text" if kind == "long text" else kind for name, kind in kinds.items()}


def _where(present: Array, signals: Signals) -> Signals:
    """Centre similarities, so that a missing value counts as neither agreement nor disagreement."""
    return {name: (values - np.float32(0.5)) * present for name, values in signals.items()}


def _bends(signals: Signals, names: list[str]) -> Signals:
    """Give the high and the low values of some similarities a slope of their own."""
    high = {f"{name} high": 2 * np.maximum(0, signals[name] - np.float32(0.2)) for name in names}
    return high | {f"{name} low": 2 * np.minimum(0, signals[name] + np.float32(0.15)) for name in names}


class TextField:
    def __init__(self, cells: pl.Series, token_kinds: tuple[str, ...], earlier: Mapping[str, Array]) -> None:
        words = words_of(cells)
        self.tokens: dict[str, Tokens] = {}
        self.statistics: Statistics = {}
        for name in token_kinds:
            stored = earlier.get(name)
            counts = None if stored is None else Counts(int(stored[1, 0]), *stored[:, 1:])
            self.tokens[name] = Tokens(words, _TOKEN_KINDS[name], counts)
            rows, buckets, found = self.tokens[name].counts
            repeated = found > 1
            self.statistics[name] = np.hstack([[[0], [rows]], [buckets[repeated], found[repeated]]]).astype(np.uint32)

    def compare(self, a: Array, b: Array) -> Signals:
        signals: Signals = {}
        for name, found in self.tokens.items():
            overlap = found.compare(a, b)
            present, contained = overlap.lighter > 0, overlap.shared / (overlap.lighter + np.float32(1e-20))
            signals |= _where(present, {name: overlap.cosine, f"{name} contained": contained})
            signals |= _bends(signals, [each for each in _BENT if each in (name, f"{name} contained")])
            if name == "words":
                signals |= _where(present, {"equal": overlap.rarest_unshared == 0}) | {"missing": ~present}
            if name in ("words", "codes", "numbers"):
                signals[f"rare {name} shared"] = overlap.rarest_shared
                signals[f"{name} conflict"] = -overlap.conflict
                signals[f"{name} unshared"] = -overlap.rarest_unshared * present
            if len(self.tokens) == len(_TOKEN_KINDS):  # the whole record
                signals[f"{name} in common"] = np.log1p(overlap.shared) / 2
                signals[f"{name} left over"] = -np.log1p(np.maximum(0, overlap.lighter - overlap.shared)) / 2
                signals[f"{name} of these two only"] = np.minimum(1, 2 / found.rows_with(overlap.rarest_shared))
        return signals


class NumberField:
    """Numbers or dates. Two are close if few of the column's values lie between them, whatever the unit."""

    def __init__(self, columns: list[pl.Series], kind: Kind, earlier: Mapping[str, Array]) -> None:
        values = pl.concat(map(_as_days if kind == "date" else _as_numbers, columns)).to_numpy()
        self._present = np.isfinite(values)
        self._values = np.where(self._present, values, 0)
        quantiles = earlier.get("quantiles")
        if quantiles is None:
            ordered = np.sort(values[self._present])
            quantiles = ordered[:: 1 + len(ordered) // _QUANTILES].copy()
        self._below, self._up_to = (np.searchsorted(quantiles, self._values, side) for side in ("left", "right"))
        self._count = len(quantiles) + 16  # as if a tiny table had more values elsewhere
        self.spelling = Tokens(words_of(pl.concat(_spelled(kind, each) for each in columns)), tokens.GRAMS)
        self.statistics = {"quantiles": quantiles}

    def waves(self) -> Array:
        """Return a short vector for each row, whose cosine with another falls as their ranks move apart."""
        ranks = (self._below + self._up_to) / (2 * self._count)
        angles = np.pi * ranks[:, None] * 2.0 ** np.arange(_OCTAVES)
        return np.where(self._present[:, None], np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32), 0)

    def compare(self, a: Array, b: Array) -> Signals:
        x, y = self._values[a], self._values[b]
        between = np.maximum(self._up_to[a], self._up_to[b]) - np.minimum(self._below[a], self._below[b])
        larger = np.maximum(np.abs(x), np.abs(y))
        present = self._present[a] & self._present[b]
        similarities = {
            "equal": x == y,
            "near": np.log(self._count / (between + 1)) / np.log(self._count),
            "rank": 1 - between / self._count,
            "ratio": 1 - np.minimum(1, np.abs(x / 2 - y / 2) / np.maximum(larger / 2, 1e-300)),
            "digits": self.spelling.compare(a, b).cosine,
        }
        signals = _where(present, similarities)
        return signals | _bends(signals, ["ratio"]) | {"missing": ~present}


class VectorField:
    def __init__(self, columns: list[pl.Series]) -> None:
        self.columns = columns
        self.statistics: Statistics = {}

    def compare(self, a: Array, b: Array) -> Signals:
        left, right = self.columns[0], self.columns[-1]
        b = b - len(left) if len(self.columns) == 2 else b
        step = max(1, _VECTOR_BYTES_AT_ONCE * len(left) // max(1, int(left.estimated_size())))
        cosine = np.empty(len(a), np.float32)
        for start in range(0, len(a), step):
            part = slice(start, start + step)
            both = pl.DataFrame({"a": left.gather(a[part]), "b": right.gather(b[part])})
            cosine[part] = both.select(sim("a").cosine(pl.col("b"))).to_series().to_numpy()
        present = np.isfinite(cosine)
        # Models differ in how high their cosines run, and the log of the distance only shifts between them.
        closeness = -np.log(1.01 - np.where(present, cosine, 0)) / np.float32(np.log(100))
        return _where(present, {"cosine": np.nan_to_num(cosine), "closeness": closeness}) | {"missing": ~present}


def make_field(kind: Kind, columns: list[pl.Series], earlier: Mapping[str, Array]) -> Field:
    if kind == "vector":
        return VectorField(columns)
    if kind in ("number", "date"):
        return NumberField(columns, kind, earlier)
    return TextField(
        pl.concat(map(as_text, columns)), ("grams", "words") if kind == "text" else ("words", "codes"), earlier
    )


def short_fields(fields: Mapping[str, list[pl.Series]], kinds: Mapping[str, Kind]) -> list[str]:
    """Return the fields that make up the whole record: those that equal records spell alike."""

    def is_spelled_alike(name: str) -> bool:
        if kinds[name] == "number":
            return all((_as_numbers(column) % 1 == 0).all() for column in fields[name])
        return kinds[name] in ("text", "date")

    return list(filter(is_spelled_alike, fields))


def whole_record(fields: list[tuple[Kind, list[pl.Series]]], earlier: Mapping[str, Array]) -> TextField:
    """Return these fields as one text, in which a value is found even if it was typed in the wrong field."""
    texts = (pl.concat(_spelled(kind, column) for column in columns) for kind, columns in fields)
    cells = pl.DataFrame({str(place): text for place, text in enumerate(texts)})
    joined = cells.select(pl.concat_str(pl.all(), separator=" ", ignore_nulls=True)).to_series()
    return TextField(joined, tuple(_TOKEN_KINDS), earlier)
