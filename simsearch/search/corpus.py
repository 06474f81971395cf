"""Rows arranged for searching."""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simsearch.errors import LimitError
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.tile import instruction_set
from simsearch.search.codes import Codes, code
from simsearch.search.rows import Rows, squared_lengths

MOST_CORPUS_ROWS = 2**31 - 1
TINY_PAIRS = 256  # so few are scored without a screen


class Slots(NamedTuple):
    order: Array  # each slot's row
    bounds: Array  # each group's first slot, then the end


def _lay_out(defined: Array, groups: Array | None) -> Slots:
    order = np.flatnonzero(defined if groups is None else defined & (groups >= 0))
    sizes = [len(order)] if groups is None else np.bincount(groups[order], minlength=1)
    if groups is not None and len(sizes) > 1:
        order = np.sort((groups[order].astype(np.int64) << 32) | order) & 0xFFFFFFFF
    return Slots(order.astype(np.int32), np.concatenate([[0], np.cumsum(sizes)]))


class Corpus:
    """Immutable rows, with the defined ones laid out in slots, group after group.

    `groups` gives each row's group, or -1 to leave it out.
    """

    def __init__(self, rows: Rows, groups: Array | Slots | None = None) -> None:
        if len(rows) > MOST_CORPUS_ROWS:
            raise LimitError(f"one block of a search takes at most {MOST_CORPUS_ROWS:,} rows; found {len(rows):,}")
        order, self.bounds = groups if isinstance(groups, Slots) else _lay_out(rows.defined, groups)
        self.rows, self.order = rows, frozen(order)
        self._codes: Codes | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Corpus, (self.rows, Slots(self.order, self.bounds))

    def groups(self) -> Array:
        groups = np.full(len(self.rows), -1, np.int32)
        groups[self.order] = np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))
        return groups

    def restricted(self, allowed: Array) -> "Corpus":
        """Return the allowed rows alone, in the same groups, sharing the matrix."""
        slots = np.flatnonzero(allowed if self.ascending and len(self.order) == len(allowed) else allowed[self.order])
        return Corpus(self.rows, Slots(self.order[slots], slots.searchsorted(self.bounds)))

    @property
    def ascending(self) -> bool:
        """Whether slots follow row order throughout. Within a group they always do."""
        return len(self.bounds) == 2

    @property
    def has_codes(self) -> bool:
        return self._codes is not None

    @property
    def codes(self) -> Codes:
        if self._codes is None:
            with self._lock:
                self._codes = self._codes or code(self.rows.matrix, self.order)
        return self._codes

    def prepare(self) -> None:
        """Make now, on all threads, the codes that a search would otherwise make first."""
        if instruction_set() is not None and len(self.order) > TINY_PAIRS:
            _ = self.codes

    @property
    def nbytes(self) -> int:
        """The memory beside that of the rows, which other corpora may share."""
        codes = 0 if self._codes is None else self._codes.packed.nbytes
        return int(self.order.nbytes + codes)

    @cached_property
    def _lengths(self) -> Array:
        lengths: Array = np.sqrt(squared_lengths(self.rows.matrix))
        return lengths

    def longest(self, rows: Array) -> float:
        return 1.0 if self.rows.metric == "cosine" else float(self._lengths[rows].max())
