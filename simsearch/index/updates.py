"""Removing and appending rows, in amortised time that follows the change."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import DataError
from simsearch.index import flat
from simsearch.index.building import new_segment, report_undefined_rows, table_with_ids
from simsearch.index.mapped import MappedRows, gather_rows, spill_rows, stretch_rows
from simsearch.index.segment import Segment
from simsearch.index.snapshot import Snapshot
from simsearch.kernels.jit import Array
from simsearch.search.rows import Rows, read_rows
from simsearch.tables.inputs import Input
from simsearch.tables.keys import check_ids, conform

# A segment is rewritten once it is down to this share of the rows it was built with.
LEAST_LIVE_SHARE = 0.8
# Each segment is more than this many times the next, so there are few, and a row is copied only a few times.
GROWTH = 3
# The next save has to write again whatever was merged. So a merge that would disturb more than this share of the saved
# rows waits until there are too many segments, each of which adds to the time of a search.
MOST_DISTURBED_SHARE, MOST_SEGMENTS = 0.015, 6
# In a mapped index, a new segment with more than this share of the rows goes to a temporary file.
MOST_HELD_SHARE = 0.025


class _Part(NamedTuple):
    rows: Rows
    table: pl.DataFrame
    live_count: int
    segment: Segment | None  # None for rows that are new

    @property
    def can_stay(self) -> bool:
        """Whether this is a segment that still has enough of its rows."""
        return self.segment is not None and self.live_count >= LEAST_LIVE_SHARE * len(self.segment)

    @property
    def saved_count(self) -> int:
        """How many rows no save need write again, unless they are merged."""
        return self.live_count if self.can_stay and self.segment is not None and self.segment.saved_as else 0


def append(before: Snapshot, given: Input, publish: Callable[[Snapshot], None], *, replace: bool) -> None:
    table, positions = table_with_ids(given, before.id_name, before.next_row_number), np.empty(0, np.int64)
    if before.id_name is not None:
        check_ids(table.to_series())
    table = conform(table, before.schema)
    rows = read_rows(given.vectors, before.settings.metric, width=before.width, allocate=flat.allocate)
    if before.id_name is not None:
        positions = before.positions_of(table.to_series())
    if not replace and (positions >= 0).any():
        row = int((positions >= 0).argmax())
        raise DataError(f"id {table[row, 0]!r} at row {row} is in the index already; use upsert to replace it")
    apply(before, positions, (rows, table), publish)
    report_undefined_rows(given, rows)


def apply(
    before: Snapshot, positions: Array, added: tuple[Rows, pl.DataFrame] | None, publish: Callable[[Snapshot], None]
) -> int:
    """Publish `before` without the rows at `positions` (-1 is none), and with `added`. Return how many were removed.

    The marks carry the next version, so no snapshot sees them until then. If anything fails, they are taken back.
    """
    removals = np.unique(positions[positions >= 0])
    version = before.version + 1
    owners = np.searchsorted(before.starts, removals, "right") - 1
    marks = [removals[owners == number] - before.starts[number] for number in range(len(before.segments))]
    after = None
    try:
        parts = []
        for segment, removed, rows in zip(before.segments, before.removed, marks, strict=True):
            segment.removed_in[rows] = version
            parts.append(_Part(segment.rows, segment.table, len(segment) - removed - len(rows), segment))
        if added is not None:
            parts.append(_Part(*added, len(added[0]), None))
        width = max(part.rows.width for part in parts)
        settled = [_settle(before, run, width) for run in _runs(parts)]
        segments, removed_counts = zip(*settled, strict=True)
        next_row_number = before.next_row_number + (0 if added is None else len(added[0]))
        after = Snapshot(before.settings, segments, removed_counts, next_row_number, version)
    finally:
        if after is None:
            for segment, rows in zip(before.segments, marks, strict=True):
                segment.removed_in[rows] = 0
        else:
            publish(after)
    return len(removals)


def _runs(parts: list[_Part]) -> list[list[_Part]]:
    """Group the parts that should merge. Only neighbours do, so that row order holds."""
    parts = [part for part in parts if part.live_count] or parts[-1:]
    runs = _merged(parts, most_saved_rows=MOST_DISTURBED_SHARE * _live_count(parts))
    return runs if len(runs) <= MOST_SEGMENTS else _merged(parts, most_saved_rows=math.inf)


def _live_count(run: list[_Part]) -> int:
    return sum(part.live_count for part in run)


def _merged(parts: list[_Part], most_saved_rows: float) -> list[list[_Part]]:
    runs: list[list[_Part]] = []
    for part in parts:
        run = [part]
        while runs and _live_count(runs[-1]) <= GROWTH * _live_count(run):
            if sum(p.saved_count for p in runs[-1] + run) > most_saved_rows:
                break
            run = runs.pop() + run
        runs.append(run)
    return runs


def _spill_folder(before: Snapshot, row_count: int, width: int) -> Path | None:
    """Return where a new segment of this size is kept, or None for memory."""
    if row_count <= max(stretch_rows(width), MOST_HELD_SHARE * len(before)):
        return None
    return next((segment.rows.folder for segment in before.segments if isinstance(segment.rows, MappedRows)), None)


def _settle(before: Snapshot, run: list[_Part], width: int) -> tuple[Segment, int]:
    """Return the run as one segment, and how many of its rows are removed."""
    first, folder = run[0], _spill_folder(before, _live_count(run), width)
    if len(run) == 1 and first.rows.width == width:
        if first.segment is None and folder is None:
            return new_segment(before.settings, first.rows, first.table.rechunk()), 0
        if first.segment is not None and first.can_stay:
            return first.segment, len(first.segment) - first.live_count

    parts, tables = [], []
    for rows, table, live_count, segment in run:
        chosen = np.arange(len(rows)) if segment is None else np.flatnonzero(segment.is_live(before.version + 1))
        parts.append((rows, chosen))
        tables.append(table if live_count == len(rows) else table[chosen])
    merged = gather_rows(parts, width) if folder is None else spill_rows(parts, width, folder)
    return new_segment(before.settings, merged, pl.concat(tables, how="vertical_relaxed", rechunk=True)), 0
