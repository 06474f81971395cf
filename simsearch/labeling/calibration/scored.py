"""Scored, labelled pairs, ranked from the closest to the furthest."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.search.rows import report_undefined
from simsearch.tables.inputs import TableLike, open_source
from simsearch.vectors.labels import read_labels


def require_scores(name: str, dtype: pl.DataType) -> None:
    if not dtype.is_numeric() and dtype != pl.Null:
        remedy = "; cast it, such as to pl.Float64" * (dtype == pl.String)
        raise SchemaError(f"column {name!r} should hold scores (numbers); found {dtype}{remedy}")


@dataclass(frozen=True)
class ScoredPairs:
    """Pairs by falling `closeness`, which is the score, or minus the score for a distance."""

    closeness: Array  # in the column's own precision, so that thresholds compare as they do in Polars
    similar: Array
    # The labels of the pairs whose score is undefined. They choose no threshold, but a report counts them.
    unscored: Array = field(default_factory=lambda: np.zeros(0, bool))

    @classmethod
    def ranked(cls, closeness: Array, similar: Array) -> "ScoredPairs":
        """Sorting each label's scores and merging the two runs is several times as fast as one `argsort`."""
        runs = [np.sort(-closeness.compress(chosen)) for chosen in (similar, ~similar)]
        distances = np.concatenate(runs)
        order = np.argsort(distances, kind="stable")
        return cls(-distances[order], order < len(runs[0]))

    @classmethod
    def read(cls, data: TableLike, score: str, label: str, *, higher_is_closer: bool) -> "ScoredPairs":
        """Read two columns of a table, leaving out unlabelled pairs."""
        source = open_source(data)
        score, label = source.numbers(score), source.labels(label)
        frame = source.frame([score, label])
        column = frame[score]
        require_scores(score, column.dtype)
        scores = (column if column.dtype.is_float() else column.cast(pl.Float64)).to_numpy()
        similar, labelled = read_labels(f"column {label!r}", frame[label])
        usable = labelled & np.isfinite(scores)
        report_undefined(f"column {score!r}", int(labelled.sum() - usable.sum()))
        pairs = cls.ranked((scores if higher_is_closer else -scores)[usable], similar[usable])
        return cls(pairs.closeness, pairs.similar, np.sort(similar[labelled & ~usable]))

    def __len__(self) -> int:
        return len(self.closeness)

    def take(self, mask: Array) -> "ScoredPairs":
        """Return the pairs chosen by a mask over `labels`."""
        rows = np.flatnonzero(mask[: len(self)])
        return ScoredPairs(self.closeness[rows], self.similar[rows], self.unscored[mask[len(self) :]])

    @cached_property
    def labels(self) -> Array:
        """The labels of the scored pairs, then those of the unscored."""
        return np.concatenate([self.similar, self.unscored])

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
        if not (all_matches := self.labels.sum()):
            return None
        found = self.found[self.cuts]
        return float(np.diff(found, prepend=0) @ (found / self.cuts) / all_matches)
