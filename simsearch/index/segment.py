"""A run of an index's rows. Its vectors and columns never change; removing a row only marks it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.lists import ListedCorpus, Lists
from simsearch.search.rows import Rows
from simsearch.search.run import search

Arrays = Mapping[str, Array]
_ROW_BITS = np.uint64(0xFFFF_FFFF)


class SavedAs(NamedTuple):
    """A segment's files in one folder."""

    entry: dict[str, Any]  # in the manifest
    version: int  # they hold the rows that were live in this version
    stamps: object  # their sizes and times, which show if they were touched since


class Segment:
    """`lists` and `codes` are arrays that `search/` has named. They are first read by the first search."""

    def __init__(
        self, rows: Rows, table: pl.DataFrame, *, lists: Arrays | None = None, codes: Arrays | None = None
    ) -> None:
        self.rows = rows
        self.table = table  # the ids, then the kept columns
        self._lists, self._codes = lists or {}, codes or {}
        self._ids = table.to_series().alias("id")
        # The version of the index that removed each row, or 0. Every snapshot can then share this one array.
        self.removed_in = np.zeros(len(table), np.uint32)
        self.saved_as: dict[Path, SavedAs] = {}
        self._grouping: tuple[tuple[str, ...], KeyedRows] | None = None

    @cached_property
    def corpus(self) -> Corpus:
        if self.lists is not None:
            return ListedCorpus(self.rows, self.lists)
        corpus = Corpus(self.rows)
        if not corpus.adopt_codes(dict(self._codes)):
            corpus.prepare()
        return corpus

    @cached_property
    def lists(self) -> Lists | None:
        return Lists(self._lists) if self._lists else None

    def search_arrays(self) -> dict[str, Arrays]:
        """Return the `lists` and `codes` to make this segment again with."""
        return {"lists": dict(self._lists), "codes": {} if self._lists else self.corpus.export_codes()}

    def keeping(self, live: Array, rows: Rows) -> "Segment":
        """Return a segment that answers as the live rows of this one do. `rows` is a copy of those."""
        lists = None if self.lists is None else self.lists.keeping(live, rows).arrays
        return Segment(rows, self.table[np.flatnonzero(live)], lists=lists)

    def verify(self) -> None:
        """Read whatever is mapped, which checks it."""
        _ = dict(self._lists), dict(self._codes), self.rows.matrix

    def __len__(self) -> int:
        return len(self.removed_in)

    @property
    def nbytes(self) -> int:
        marks = self.removed_in.nbytes if self.removed_in.any() else 0  # zeros that were never written take no memory
        arrays = self.rows.nbytes + marks + (self._by_hash.nbytes if "_by_hash" in vars(self) else 0)
        grouped = 0 if self._grouping is None else self.rows.unchecked.nbytes // 4  # its own codes
        return int(arrays + self.corpus.nbytes + grouped + self.table.estimated_size())

    def is_live(self, version: int, rows: Array | slice = slice(None)) -> Array:
        removed_in = self.removed_in[rows]
        live: Array = (removed_in == 0) | (removed_in > version)
        return live

    @cached_property
    def _by_hash(self) -> Array:
        """Sorted keys, each the upper half of an id's hash and then its row."""
        keys: Array = self._ids.hash().to_numpy() & ~_ROW_BITS
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        return keys

    def find(self, ids: pl.Series, hashes: Array) -> tuple[Array, Array]:
        """Return the places among `ids` of those that are stored here, and their rows."""
        keys = self._by_hash
        firsts = keys.searchsorted(hashes & ~_ROW_BITS)
        counts = keys.searchsorted(hashes | _ROW_BITS, "right") - firsts
        places = np.repeat(np.arange(len(ids)), counts)
        if not len(places):
            return places, places
        slots = firsts[places] + np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
        rows = (keys[slots] & _ROW_BITS).view(np.int64)
        same = ids[places].eq_missing(self._ids[rows]).to_numpy()
        return places[same], rows[same]

    def keyed_by(self, names: Sequence[str]) -> KeyedRows:
        """Return the rows with these columns as their keys. The latest grouping is kept for the next search."""
        if not names:
            return KeyedRows(self.rows, None, lambda rows, groups: partial(search, self.corpus))
        grouping = self._grouping
        if grouping is None or grouping[0] != tuple(names):
            keys = pl.DataFrame({str(place): self.table.get_column(name) for place, name in enumerate(names)})
            grouping = self._grouping = tuple(names), KeyedRows(self.rows, keys)
        return grouping[1]
