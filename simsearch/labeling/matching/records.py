"""The one or two tables that are matched: their ids, fields and keys, and pairs of their rows as users see them."""

from collections.abc import Collection

import numpy as np
import polars as pl

from simsearch.errors import DataError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.fields import is_vectors
from simsearch.tables.cells import as_type
from simsearch.tables.keys import as_stored, check_ids, common_type
from simsearch.tables.source import Source

SUFFIXES = ("_a", "_b")


class Records:
    """The right table's rows are numbered after the left's. `on`, `ids` and `by` have an entry for each table.

    `others` are more columns to read, by their names plus `_a` or `_b`.
    """

    def __init__(
        self,
        sources: list[Source],
        field_names: list[str],
        on: list[list[str]],
        ids: list[str | None],
        by: list[list[str]],
        others: Collection[str],
    ) -> None:
        on, by = (
            [list(map(source.column, names)) for source, names in zip(sources, lists, strict=True)]
            for lists in (on, by)
        )
        ids = list(map(Source.ids, sources, ids))
        sources[0].meet(by[0], sources[-1], by[-1])
        tables: list[pl.DataFrame] = []
        for side, (source, id) in enumerate(zip(sources, ids, strict=True)):
            source.find_vectors()
            source.keys(by[side])
            suffixes = SUFFIXES if len(sources) == 1 else [SUFFIXES[side]]
            wanted = [name for name in source.stored if any(name + suffix in others for suffix in suffixes)]
            tables.append(source.frame([*on[side], *by[side], *wanted, *([] if id is None else [id])]))
            if id is not None:
                with source.blamed():
                    check_ids(tables[-1][id])
        self.tables, self._others = tables, others
        self.rows = sum(map(len, tables))
        self.first_rows = [0, len(tables[0])][: len(tables)]
        self.ids = [
            pl.Series(np.arange(len(table))) if id is None else table[id].rechunk()
            for table, id in zip(tables, ids, strict=True)
        ]
        self.keys = [[table[key] for key in keys] for table, keys in zip(tables, by, strict=True)]
        for ours, theirs in zip(self.keys[0], self.keys[-1], strict=True):
            common_type(f"the left column {ours.name!r}", ours.dtype, f"the right column {theirs.name!r}", theirs.dtype)
        self.fields = {  # the columns lose their names, since Polars takes some names for patterns
            field: [table[name].alias("") for table, name in zip(tables, names, strict=True)]
            for field, *names in zip(field_names, *on, strict=True)
        }

    def split(self, values: Array) -> list[Array]:
        """Cut an array with an entry for each record into one for each table."""
        return np.split(values, self.first_rows[1:])

    def _own_rows(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a, b - self.first_rows[-1]

    def named(self, a: Array, b: Array) -> pl.DataFrame:
        a, b = self._own_rows(a, b)
        return pl.DataFrame({"id_a": self.ids[0][a], "id_b": self.ids[-1][b]})

    def values(self, a: Array, b: Array) -> dict[str, tuple[pl.Series, pl.Series]]:
        """Return both records' values in each field, but for vectors."""
        a, b = self._own_rows(a, b)
        return {
            name: (columns[0][a], columns[-1][b])
            for name, columns in self.fields.items()
            if not any(is_vectors(column) for column in columns)
        }

    def shown(self, a: Array, b: Array) -> pl.DataFrame:
        columns = self.named(a, b).to_dict()
        for name, both in self.values(a, b).items():
            stem = "id_field" if name == "id" else name
            columns |= {stem + suffix: column for suffix, column in zip(SUFFIXES, both, strict=True)}
        return pl.DataFrame(columns)

    def side_by_side(self, a: Array, b: Array) -> pl.DataFrame:
        """Return the other columns of both records, by their names plus `_a` or `_b`."""
        columns = {"": pl.Series(a)}
        for table, at, suffix in zip((self.tables[0], self.tables[-1]), self._own_rows(a, b), SUFFIXES, strict=True):
            columns |= {each.name + suffix: each[at] for each in table if each.name + suffix in self._others}
        return pl.DataFrame(columns)

    def rows_of(self, given: pl.Series, side: int, wanted: Array) -> Array:
        ids = self.ids[side]
        given = given.zip_with(pl.Series(wanted), given.clear(len(given)))  # an error then names the user's own row
        if given.dtype == ids.dtype == pl.String:  # a space that crept in, unless it is part of the id
            given = given.zip_with(given.is_in(ids.implode()).fill_null(True), given.str.strip_chars())
        try:
            typed = as_stored(as_type(ids.dtype, given), ids.dtype)
        except SchemaError:
            raise SchemaError(f"column {given.name!r} should hold {ids.dtype} ids; found {given.dtype}") from None
        known = ids.to_frame("id").with_row_index("row")
        rows = typed.to_frame("id").join(known, on="id", how="left", maintain_order="left")["row"]
        if (unknown := rows.is_null().to_numpy() & wanted).any():
            row = int(unknown.argmax())
            table = "the table" if len(self.tables) == 1 else f"the {'right' if side else 'left'} table"
            raise DataError(f"column {given.name!r} should hold ids of {table}; found {given[row]!r} at row {row}")
        return rows.filter(wanted).to_numpy().astype(np.int64) + self.first_rows[side]

    def find(self, id_a: pl.Series, id_b: pl.Series, wanted: Array) -> tuple[Array, Array]:
        """Return the pairs that the wanted rows of these ids name. Within one table, either id may come first."""
        a, b = self.rows_of(id_a, 0, wanted), self.rows_of(id_b, -1, wanted)
        if (a == b).any():
            row = int(np.flatnonzero(wanted)[(a == b).argmax()])
            raise DataError(f"a pair needs two records; found {id_a[row]!r} twice at row {row}")
        return np.minimum(a, b), np.maximum(a, b)
