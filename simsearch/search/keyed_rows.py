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
    """A query meets only the rows whose keys equal its own. Key columns are matched by place."""

    def __init__(self, rows: Rows, keys: pl.DataFrame | None = None, arrange: Arrange = for_the_screen) -> None:
        self.rows, self.keys, self.arrange = rows, keys, arrange

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedRows, (self.rows, self.keys, self.arrange)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Array) -> "KeyedRows":
        """Return some rows, given in increasing order."""
        if len(which) == len(self):
            return self
        is_run = len(which) > 0 and which[-1] - which[0] == len(which) - 1
        rows = self.rows.take(slice(which[0], which[-1] + 1) if is_run else which)
        return KeyedRows(rows, None if self.keys is None else self.keys[which], self.arrange)

    @cached_property
    def _numbering(self) -> Groups | None:
        return None if self.keys is None else Groups(self.keys)

    def _groups_of(self, keys: pl.DataFrame | None) -> Array | None:
        return None if keys is None or self._numbering is None else self._numbering.of(keys)

    @cached_property
    def groups(self) -> Array | None:
        """A number for each row's keys, or -1 where one is missing; None without keys."""
        return self._groups_of(self.keys)

    @cached_property
    def _search(self) -> Callable[..., Hits]:
        return self.arrange(self.rows, self.groups)

    def search(self, queries: "KeyedRows", **options: Any) -> Hits:
        """Return the queries' hits among these rows. The options are those of `run.search`."""
        if not (len(self) * self.rows.width and len(queries) * queries.rows.width):
            return Hits.empty()
        groups = self.groups if queries is self else self._groups_of(queries.keys)
        return self._search(queries.rows, groups=groups, **options)

    def search_some(self, queries: "KeyedRows", chosen: Array, **options: Any) -> Hits:
        """Search with the `chosen` queries only. The options and the hits still count all of them."""
        hits = self.search(queries.take(chosen), **for_queries(options, chosen))
        return hits._replace(query=chosen[hits.query])


def for_queries(options: dict[str, Any], chosen: Array) -> dict[str, Any]:
    """Cut down those options of `run.search` that have a value per query."""
    per_query = ("groups", "floors", "ceilings", "skip", "after", "before")
    return options | {name: np.asarray(options[name])[chosen] for name in per_query if options.get(name) is not None}
