"""Answer sheets: pairs of records laid out for a person, who fills in the column `label`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from simsearch.errors import OptionError, SimsearchError
from simsearch.tables.blocks import frame_of
from simsearch.tables.cells import as_numbers
from simsearch.tables.columns import named
from simsearch.tables.parsing import holds_vectors
from simsearch.tables.paths import kind_of
from simsearch.tables.read import open_path
from simsearch.tables.sealed import SEALED, seal
from simsearch.tables.store import PathLike
from simsearch.tables.write import as_flat_types, as_json_types, write

SHEET_KINDS = ("csv", "tsv", "xlsx")
IDS, NOT_FIELDS = ("id_a", "id_b"), ("purpose", "label", SEALED)
# Excel saves CSV in a regional encoding. That garbles only fields which are not read back, or an id, which is refused.
ENCODING = "utf-8:replace"
_TEXTS = (pl.String, pl.Categorical, pl.Enum)
_MOST_CHARACTERS = 16_000  # a cell of Excel holds twice as many, and counts an emoji as two


class Field(NamedTuple):
    name: str
    columns: list[str]  # the left record's and the right one's, or one column that has no partner


def fields_of(columns: Sequence[str]) -> list[Field]:
    """Pair `title_a` with `title_b`, as the matcher and `pairs` name them, and `title` with `join`'s `title_right`."""
    fields, partners = [], set[str]()
    for name in columns:
        stem = name.removesuffix("_a")
        if stem != name and f"{stem}_b" in columns:
            field = Field(stem, [name, f"{stem}_b"])
        else:
            field = Field(name, [name, f"{name}_right"] if f"{name}_right" in columns else [name])
        if name not in partners:
            fields.append(field)
            partners.update(field.columns[1:])
    return [field for field in fields if field.columns[0] not in partners]


def as_sheet(pairs: pl.DataFrame, score: str | None = None, *, vectors: bool = False) -> pl.DataFrame:
    """Put the fields side by side, then `purpose` and `label`. The rank is dropped, and the score is sealed."""
    score = score and named(score, pairs.columns)
    purpose, label = (named(name, pairs.columns) for name in ("purpose", "label"))
    hidden = (score, score and "rank", purpose, label, SEALED)
    shown = [each.name for each in pairs if each.name not in hidden and (vectors or not holds_vectors(each.dtype))]
    columns = [pairs[name] for field in fields_of(shown) for name in field.columns]
    columns = [each.cast(pl.String) if each.name in IDS and each.dtype.is_integer() else each for each in columns]
    columns.append(pairs[purpose] if purpose else pl.Series("purpose", ["teach"] * len(pairs), pl.String))
    columns.append(pairs[label] if label else pl.Series("label", dtype=pl.String).clear(len(pairs)))
    if score or SEALED in pairs:
        columns.append(seal(as_numbers(pairs[score])) if score else pairs[SEALED])
    return frame_of(columns)


def as_texts(sheet: pl.DataFrame) -> pl.DataFrame:
    """Spell every cell as a CSV file does."""
    flat = as_flat_types(as_json_types(sheet).lazy())
    return flat.select(pl.all().cast(pl.String)).collect()


def shortened(sheet: pl.DataFrame) -> pl.DataFrame:
    """Cut the fields that are too long for a spreadsheet's cell. Only where the ids alone identify a pair."""
    return frame_of(
        each.alias("").str.head(_MOST_CHARACTERS).alias(each.name) if each.dtype == pl.String else each
        for each in sheet
    )


def write_sheet(sheet: pl.DataFrame, path: PathLike) -> None:
    """Excel takes CSV for UTF-8 only after a byte-order mark. Plain ASCII goes without, as it trips some programs."""
    texts = [pl.Series(sheet.columns), *(each.alias("").cast(pl.String) for each in sheet if each.dtype in _TEXTS)]
    write([sheet], path, bom=any(each.str.contains(r"[^\x00-\x7f]").any() for each in texts))


def check_unanswered(path: PathLike | None) -> None:
    """Refuse to write over a sheet that someone has filled in."""
    if path is None or kind_of(path) is None or not Path(path).expanduser().is_file():
        return
    answers = 0
    with suppress(SimsearchError):  # it is no sheet
        source = open_path(path, encoding=ENCODING)
        source.column("purpose")
        answers = source.frame([source.column("label")]).to_series().count()
    if answers:
        raise OptionError(f"{path} holds {answers:,} answer(s), which would be lost; write to another name")
