"""Scored, labelled pairs, ranked from the closest to the furthest."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.io.cells import as_labels, as_numbers
from simsearch.io.read import scan
from simsearch.kernels.jit import Array
from simsearch.search.rows import report_undefined
from simsearch.vectors.labels import read_labels


def as_lazy(data: Any) -> pl.LazyFrame:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data.lazy()
    if isinstance(data, str | os.PathLike):
        return scan(data)
    if not hasattr(data, "__arrow_c_stream__"):
        raise SchemaError(f"expected a Polars frame, a path or a table that exports Arrow; found {type(data).__name__}")
    return pl.DataFrame(data).lazy()


def collect_columns(data: Any, readers: Mapping[str, Callable[[pl.Series], pl.Series] | None]) -> pl.DataFrame:
    """Return the named columns. The cells of a CSV file are text, so the columns go through their readers."""
    lazy = as_lazy(data)
    require_columns(readers, lazy.collect_schema().names())
    frame = lazy.select(pl.selectors.by_name(*readers)).collect()
    return frame.with_columns(read(frame[name]) for name, read in readers.items() if read)


@dataclass(frozen=True)
class ScoredPairs:
    """Pairs by falling `closeness`, which is the score, or minus the score for a distance."""

    closeness: Array  # in the column's own precision, so that thresholds compare as they do in Polars
    similar: Array

    @classmethod
    def read(cls, data: Any, score: str, label: str, *, higher_is_closer: bool) -> "ScoredPairs":
        """Leave out unlabelled pairs, and those whose score is undefined."""
        frame = collect_columns(data, {score: as_numbers, label: as_labels})
        column = frame[score]
        if not column.dtype.is_numeric():
            raise SchemaError(f"column {score!r} should hold scores (numbers); found {column.dtype}")
        scores = (column if column.dtype.is_float() else column.cast(pl.Float64)).to_numpy()
        similar, labelled = read_labels(f"column {label!r}", frame[label])
        usable = labelled & np.isfinite(scores)
        report_undefined(f"column {score!r}", int(labelled.sum() - usable.sum()))
        closeness = scores[usable] if higher_is_closer else -scores[usable]
        order = np.argsort(-closeness, kind="stable")
        return cls(closeness[order], similar[usable][order])

    def __len__(self) -> int:
        return len(self.closeness)

    def take(self, mask: Array) -> "ScoredPairs":
        return ScoredPairs(self.closeness[mask], self.similar[mask])

    @cached_property
    def matches(self) -> int:
        return int(self.similar.sum())

    @cached_property
    def cuts(self) -> Array:
        """How many pairs reach each distinct score: the only counts that a threshold can select."""
        return np.flatnonzero(np.append(self.closeness[1:] != self.closeness[:-1], len(self) > 0)) + 1

    @cached_property
    def found(self) -> Array:
        """`found[n]` is the number of matches among the closest n pairs."""
        return np.concatenate([[0], np.cumsum(self.similar)])

    def f1(self, counts: Array) -> Array:
        scores: Array = 2 * self.found[counts] / (counts + self.matches)
        return scores

    def average_precision(self) -> float | None:
        if not self.matches:
            return None
        found = self.found[self.cuts]
        return float(np.diff(found, prepend=0) @ (found / self.cuts) / self.matches)
