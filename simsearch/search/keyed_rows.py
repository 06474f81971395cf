"""Rows in memory with their `by` keys: what one step of a search reads, on either side."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits
from simsearch.search.rows import Rows
from simsearch.search.run import search
from simsearch.tables.keys import Groups

# Prepares rows and their groups for searching. What it returns takes the queries and the options of `run.search`.
Arrange = Callable[[Rows, Array | None], Callable[..., Hits]]


def for_the_screen(rows: Rows, groups: Array | None) -> Callable[..., Hits]:
    return partial(search, Corpus(rows, groups))


class KeyedRows:
    """A query meets only the rows whose keys equal its own. Key columns are matched by place.

    With `cells`, it also meets only the rows that live in one of its cells. A row lives in the first of its own.
    """

    def __init__(
        self,
        rows: Rows,
        keys: pl.DataFrame | None = None,
        arrange: Arrange = for_the_screen,
        cells: Array | None = None,
    ) -> None:
        self.rows, self.keys, self.arrange, self.cells = rows, keys, arrange, cells

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedRows, (self.rows, self.keys, self.arrange, self.cells)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Array) -> "KeyedRows":
        is_run = len(which) > 0 and bool((np.diff(which) == 1).all())
        if is_run and len(which) == len(self):
            return self
        rows = self.rows.take(slice(which[0], which[-1] + 1) if is_run else which)
        keys = None if self.keys is None else self.keys[which]
        cells = None if self.cells is None else self.cells[which]
        return KeyedRows(rows, keys, self.arrange, cells)

    @cached_property
    def _numbering(self) -> Groups | None:
        return None if self.keys is None else Groups(self.keys)

    def key_groups_of(self, other: "KeyedRows") -> Array | None:
        """Number the keys of some rows as these rows' own are numbered; -1 where one is missing."""
        return None if other.keys is None or self._numbering is None else self._numbering.of(other.keys)

    def _keys_and_cells(self, other: "KeyedRows", cells: Array) -> Array:
        """Pack each row's key and each of its cells into one number; -1 where either is missing."""
        keys = self.key_groups_of(other)
        return cells if keys is None else np.where((cells < 0) | (keys[:, None] < 0), -1, keys[:, None] << 32 | cells)

    @cached_property
    def _occupied(self) -> Array:
        """The pairs of key and cell that some row lives in."""
        assert self.cells is not None
        return np.union1d(self._keys_and_cells(self, self.cells[:, :1]), [-1])

    def _groups_of(self, other: "KeyedRows", *, visiting: bool) -> Array | None:
        """Return the group that each row lives in, or, if `visiting`, all the groups that it searches."""
        if other.cells is None:
            return self.key_groups_of(other)
        groups = self._keys_and_cells(other, other.cells if visiting else other.cells[:, :1])
        if self.keys is not None:
            places = np.searchsorted(self._occupied, groups)
            groups = np.where(self._occupied.take(places, mode="clip") == groups, places - 1, -1)
        return groups if visiting else groups[:, 0]

    @cached_property
    def groups(self) -> Array | None:
        """A number for each row's keys and cell, or -1 where a key is missing; None without either."""
        return self._groups_of(self, visiting=False)

    @cached_property
    def _search(self) -> Callable[..., Hits]:
        return self.arrange(self.rows, self.groups)

    def search(self, queries: "KeyedRows", **options: Any) -> Hits:
        """Return the queries' hits among these rows. The options are those of `run.search`."""
        if not (len(self) * self.rows.width and len(queries) * queries.rows.width):
            return Hits.empty()
        groups = self.groups if queries is self and self.cells is None else self._groups_of(queries, visiting=True)
        return self._search(queries.rows, groups=groups, **options)

    def search_some(self, queries: "KeyedRows", chosen: Array, **options: Any) -> Hits:
        """Search with the `chosen` queries only, which are ascending. The options and hits still count all."""
        hits = self.search(queries.take(chosen), **for_queries(options, chosen))
        return hits._replace(query=chosen[hits.query])


def for_queries(options: dict[str, Any], chosen: Array) -> dict[str, Any]:
    """Cut down those options of `run.search` that have a value per query."""
    per_query = ("groups", "floors", "ceilings", "skip", "after", "before")
    return options | {name: np.asarray(options[name])[chosen] for name in per_query if options.get(name) is not None}
