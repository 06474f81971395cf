"""A run of an index's rows. Its vectors and columns never change; removing a row only marks it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from simsearch.index import flat
from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus
from simsearch.search.rows import Rows
from simsearch.tables.inputs import frame_of
from simsearch.tables.keys import Groups


class Segment:
    def __init__(self, corpus: Corpus, table: pl.DataFrame) -> None:
        self.corpus = corpus
        self.table = table  # the ids, then the kept columns
        self._ids = table.to_series().alias("id")
        # The version of the index that removed each row, or 0. Every snapshot can then share this one array.
        self.removed_in = np.zeros(len(table), np.int64)
        self._grouping: tuple[list[str], Groups, Corpus] | None = None

    def __len__(self) -> int:
        return len(self.removed_in)

    @property
    def nbytes(self) -> int:
        arrays = self.corpus.rows.matrix.nbytes + self.corpus.rows.defined.nbytes + self.removed_in.nbytes
        grouped = 0 if self._grouping is None else self._grouping[2].nbytes
        return int(arrays + self.corpus.nbytes + grouped + self.table.estimated_size())

    def is_live(self, version: int, rows: Array | slice = slice(None)) -> Array:
        removed_in = self.removed_in[rows]
        live: Array = (removed_in == 0) | (removed_in > version)
        return live

    @cached_property
    def _by_hash(self) -> tuple[Array, Array]:
        hashes = self._ids.hash().to_numpy()
        order = np.argsort(hashes)
        return hashes[order], order

    def find(self, ids: pl.Series, hashes: Array) -> tuple[Array, Array]:
        """Return the places among `ids` of those that are stored here, and their rows."""
        stored, order = self._by_hash
        firsts = np.searchsorted(stored, hashes)
        counts = np.searchsorted(stored, hashes, "right") - firsts
        places = np.repeat(np.arange(len(ids)), counts)
        if not len(places):
            return places, places
        rows = order[firsts[places] + np.arange(len(places)) - (np.cumsum(counts) - counts)[places]]
        same = ids[places].eq_missing(self._ids[rows]).to_numpy()
        return places[same], rows[same]

    def grouped_like(self, keys: pl.DataFrame) -> tuple[Corpus, Array]:
        """Return the rows grouped by these columns, and the group of each row of `keys`. A null key has none."""
        names, grouping = keys.columns, self._grouping
        if grouping is None or grouping[0] != names:
            stored = frame_of(map(self.table.get_column, names))
            groups = Groups(stored)
            grouping = self._grouping = names, groups, Corpus(self.corpus.rows, groups.of(stored))
        return grouping[2], grouping[1].of(keys)


def gather_rows(parts: Sequence[tuple[Rows, Array]], width: int) -> Rows:
    """Copy the chosen rows of each part, in order, into a new FAISS index."""
    matrix, start = flat.allocate(sum(len(chosen) for _rows, chosen in parts), width), 0
    for rows, chosen in parts:
        copies = matrix[start : start + len(chosen)]
        if rows.width:
            rows.matrix.take(chosen, axis=0, out=copies, mode="clip")  # the default mode copies twice
        else:
            copies.fill(0)  # undefined rows, from before any vector had told the width
        start += len(chosen)
    return Rows(matrix, np.concatenate([rows.defined[chosen] for rows, chosen in parts]), parts[0][0].metric)
