"""A table of pairs, whether it came from a matcher, `join` or `pairs`: its ids, whose they are, and its scores."""

from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import DataError, OptionError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.tables.cells import as_numbers, as_type
from simsearch.tables.columns import find_column, named
from simsearch.tables.keys import common_type, require_plain

_JOIN_SUFFIX = "_right"
_JUDGED_PAIRS = 100_000


class Numbered(NamedTuple):
    """Pairs of numbers, in which one number means one record."""

    a: Array
    b: Array
    records: int


def id_columns(table: pl.DataFrame, left_id: str | None, right_id: str | None) -> tuple[pl.Series, pl.Series]:
    """Return the named columns; by default `id_a` and `id_b`, or those that `join` makes of a shared id column."""
    names = table.columns
    if left_id is None and right_id is not None:
        raise OptionError("right_id needs left_id as well")
    if left_id is None and named("id_a", names):
        left_id, right_id = "id_a", "id_b"
    elif left_id is None:
        twins = [name for name in names if name + _JOIN_SUFFIX in names]
        if "id" not in twins and (not twins or twins != names[:1]):
            listed = ", ".join(map(repr, names))
            raise SchemaError(f"name the two id columns with left_id= and right_id=; the columns are {listed}")
        left_id = "id" if "id" in twins else twins[0]
    right_id = left_id + _JOIN_SUFFIX if right_id is None else right_id
    left_id, right_id = find_column(left_id, names), find_column(right_id, names)
    for name in (left_id, right_id):
        require_plain(name, table.schema[name])
    return table[left_id], table[right_id]


def stated_same_table(table: pl.DataFrame) -> bool | None:
    """Return what a matcher's column `same_table` says, or None if there is none."""
    if not named("same_table", table.columns):
        return None
    stated = as_type(pl.Boolean(), table[find_column("same_table", table.columns)])
    return stated.all() if stated.dtype == pl.Boolean and stated.count() else None


def _has_a_cycle(id_a: pl.Series, id_b: pl.Series) -> bool:
    graph = TopologicalSorter[object]()
    for a, b in zip(id_a[:_JUDGED_PAIRS], id_b[:_JUDGED_PAIRS], strict=True):
        graph.add(b, a)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False


def is_one_table(table: pl.DataFrame, id_a: pl.Series, id_b: pl.Series) -> bool | None:
    """Return whether both columns name the rows of one table, or None if nothing tells.

    `pairs` puts the earlier row first, so its pairs never form a cycle.
    """
    if (stated := stated_same_table(table)) is not None:
        return stated
    if id_a.name.lower() != "id_a" or id_a.dtype != id_b.dtype or id_a.dtype.is_nested() or (id_a == id_b).any():
        return False
    if id_a.dtype == pl.String:
        a, b = (ids.cast(pl.Float64, strict=False) for ids in (id_a, id_b))
        if not a.count():  # two tables often count their rows alike, but seldom give different things the same name
            return None if _has_a_cycle(id_a, id_b) else True
        id_a, id_b = (a, b) if a.count() + b.count() == id_a.count() + id_b.count() else (id_a, id_b)
    if (id_a < id_b).all():
        return True
    return False if _has_a_cycle(id_a, id_b) else None


def is_from_two_tables(table: pl.DataFrame, id_a: pl.Series, id_b: pl.Series) -> bool:
    """Return whether the pairs are known to come from `join`, or from a matcher of two tables."""
    return stated_same_table(table) is False or id_b.name == id_a.name + _JOIN_SUFFIX


def scores_of(table: pl.DataFrame, score: str) -> pl.Series:
    """Return the scores as floats, with null where one is undefined."""
    scores = as_numbers(table[find_column(score, table.columns)])
    if not (scores.dtype.is_numeric() or scores.dtype == pl.Null):
        raise SchemaError(f"column {score!r} should hold scores; found {scores.dtype}")
    scores = scores if scores.dtype.is_float() else scores.cast(pl.Float64)
    if scores.is_infinite().any():
        raise DataError(f"column {score!r} should hold finite scores; row {scores.is_infinite().arg_max()} does not")
    return scores.fill_nan(None)


def in_one_type(columns: list[pl.Series]) -> list[pl.Series]:
    """Give columns of the same ids one type. Those read from a CSV file are text, and take the others' type."""
    filled = [column for column in columns if column.count()] or columns
    first = next((column for column in filled if column.dtype != pl.String), filled[0])
    dtype = first.dtype
    if not isinstance(dtype, pl.Categorical | pl.Enum):
        columns = [as_type(dtype, column) for column in columns]
    for column in columns:
        if column.count():
            dtype = common_type(f"column {first.name!r}", dtype, f"column {column.name!r}", column.dtype)
    return [column.cast(pl.String if isinstance(dtype, pl.Categorical | pl.Enum) else dtype) for column in columns]


def numbers_of(ids: pl.Series) -> Array:
    """Number the distinct ids from 0, in their sorted order."""
    if ids.dtype == pl.String:  # sorting just the distinct ones is several times as fast
        return ids.cast(pl.Enum(ids.unique().sort())).to_physical().to_numpy().astype(np.int64)
    return ids.rank("dense").to_numpy().astype(np.int64) - 1


def numbered(id_a: pl.Series, id_b: pl.Series, same_table: bool) -> Numbered:
    if same_table:
        a, b = np.split(numbers_of(pl.concat(in_one_type([id_a, id_b]))), 2)
    else:
        a, b = numbers_of(id_a), numbers_of(id_b)
        b += a.max(initial=-1) + 1
    return Numbered(a, b, int(max(a.max(initial=-1), b.max(initial=-1))) + 1)
