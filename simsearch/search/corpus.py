"""Rows arranged for searching."""

import threading
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.errors import LimitError
from simsearch.kernels.cpu import instruction_set
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.tile import PANEL_ROWS
from simsearch.search.codes import Codes, code, matrix_of
from simsearch.search.leading import FOR_DUPLICATES, FOR_NEIGHBOURS, WIDTHS, Leading, Outlook, Use, fitting_cost
from simsearch.search.rows import Rows

MOST_CORPUS_ROWS = 2**31 - 1
TINY_PAIRS = 256  # so few are scored without a screen
# Rough costs, in int8 products of one query with one row. They choose between ways that give the same answer.
READ_COST, EXACT_COST, CODING_COST, QUERY_COST = 15, 50, 300, 2_000
_CALL_COST = 100_000  # of using leading codes at all
_CODES_VERSION = 1  # of their layout and meaning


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
        self._leading: Leading | None = None
        self._lock = threading.RLock()
        # Codes, leading codes and parts are each made once the searches so far would have repaid them. Many small
        # searches then end up as fast as one large one.
        self.lost_without_codes = self.lost_without_parts = self._scanned = 0
        self.parts: list[Corpus] | None = None  # see `crowds`

    def __reduce__(self) -> tuple[object, ...]:
        return Corpus, (self.rows, Slots(self.order, self.bounds))

    def restricted(self, allowed: Array) -> "Corpus":
        """Return the allowed rows alone, in the same groups, sharing the matrix."""
        slots = np.flatnonzero(allowed if self.ascending and len(self.order) == len(allowed) else allowed[self.order])
        return self.at_slots(slots)

    def at_slots(self, slots: Array) -> "Corpus":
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
                self._codes = self._codes or code(self.rows, self.order)
        return self._codes

    @cached_property
    def _outlook(self) -> Outlook:
        return Outlook(self.rows, self.order, self.codes.centre)

    def leading_for(self, queries: Array, cutoffs: Array, k: int | None, pairs: int) -> Leading | None:
        """Return leading codes if they would help this search, and the work so far would have repaid them."""
        width, rows = self.rows.width, len(self.order)
        cost = pairs + READ_COST * min(pairs, rows)
        self._scanned += cost

        def repays(use: Use) -> bool:
            saved = use.saving * cost - use.row_cost(width) * len(queries) - _CALL_COST
            price = 0 if self._serves(use) else fitting_cost(width) + use.row_cost(width) * rows
            return saved * self._scanned > price * cost

        if width not in WIDTHS or not repays(FOR_DUPLICATES):  # the best case, which needs no look at the data
            return None
        use = self._outlook.use_for(queries, cutoffs, k, pairs)
        return self._leading_codes(use) if use and repays(use) else None

    def _serves(self, use: Use) -> bool:
        return self._leading is not None and self._leading.dimensions >= use.dimensions(self.rows.width)

    def _leading_codes(self, use: Use) -> Leading | None:
        with self._lock:
            if not self._serves(use):
                self._leading = Leading.fit(self.rows, self.order, self.codes, use.dimensions(self.rows.width))
            return self._leading

    def prepare(self, *, leading: bool = False) -> None:
        """Make the codes now, on all threads. With `leading`, make those too, if they would help to find neighbours."""
        if instruction_set() is None or len(self.order) <= TINY_PAIRS:
            return
        _ = self.codes
        if leading and self.rows.width in WIDTHS and self._outlook.helps_to_find(10, len(self.order)):
            self._leading_codes(FOR_NEIGHBOURS)

    def export_codes(self) -> dict[str, Array]:
        """Return the codes that have been made, as plain arrays that are the same on every CPU."""
        if self._codes is None:
            return {}
        arrays = {"version": np.array([_CODES_VERSION]), "centre": self._codes.centre, "packed": self._codes.packed}
        return arrays | (self._leading.arrays if self._leading else {})

    def adopt_codes(self, arrays: Mapping[str, Array]) -> bool:
        """Use, without a copy, what a corpus of the same rows exported. Return false if it is of another version."""
        if "version" not in arrays or arrays["version"].tolist() != [_CODES_VERSION]:
            return False
        packed, centre = frozen(arrays["packed"]), frozen(arrays["centre"])
        if len(packed) != -(-len(self.order) // PANEL_ROWS) or centre.shape != (1, self.rows.width):
            return False
        self._codes = Codes(packed, centre, self.rows.metric == "cosine")
        if "leading" in arrays:
            self._leading = Leading({name: frozen(arrays[name]) for name in Leading.NAMES}, centre)
        return True

    @property
    def nbytes(self) -> int:
        """The memory beside that of the rows, which other corpora may share."""
        own = self.order.nbytes + sum(array.nbytes for array in self.export_codes().values())
        return int(own + sum(part.nbytes for part in self.parts or ()))

    @cached_property
    def is_one_vector(self) -> bool:
        """Whether all the rows are copies of the first."""
        first, count = matrix_of(self.rows, self.order[:1]), len(self.order)
        stretches = (self.order[slice(*span)] for span in chain([(count - 1, count)], parallel.spans(count, 1024)))
        return all((matrix_of(self.rows, stretch) == first).all() for stretch in stretches)
