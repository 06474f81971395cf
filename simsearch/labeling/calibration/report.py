"""How well a pair of thresholds labels pairs whose labels are known."""

from dataclasses import dataclass, field

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.scored import ScoredPairs

HISTOGRAM_BINS, CURVE_POINTS = 40, 200


@dataclass(frozen=True)
class Curves:
    """What `Labeler.plot` draws. Its size does not grow with the number of pairs."""

    edges: list[float]
    matches: list[int]
    non_matches: list[int]
    recall: list[float]
    precision: list[float]


@dataclass(frozen=True)
class Report:
    """How well a labeler does on pairs whose labels are known. A figure that those pairs cannot give is None.

    Attributes:
        pairs: The number of labelled pairs.
        matches: How many of them truly match.
        precision: The share of automatic matches that are true matches.
        recall: The share of true matches that are labelled true. One that is left for review, or has no score, is not.
        f1: The harmonic mean of precision and recall.
        average_precision: How well the score itself ranks the pairs, whatever the thresholds.
        missed: The share of true matches that are labelled false.
        review_share: The share of pairs that get no label.
        notes: What is guaranteed, or why a side labels nothing.
        curves: What `Labeler.plot` draws.
    """

    pairs: int
    matches: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None
    missed: float | None
    review_share: float | None
    notes: tuple[str, ...] = ()
    curves: Curves | None = field(default=None, repr=False)

    @property
    def unscored_matches(self) -> int:
        """How many true matches have no score, such as those that were never candidates."""
        return self.matches - (sum(self.curves.matches) if self.curves else 0)

    @property
    def scope(self) -> str:
        """Which true matches the figures cover, in the words of the report's and the chart's title."""
        if count := self.unscored_matches:
            return f"counting {count:,} unscored match{'es' * (count != 1)} as not found"
        return "among the candidates only"

    def __str__(self) -> str:
        figures = {
            "precision": self.precision,
            "recall": self.recall,
            "F1": self.f1,
            "average precision": self.average_precision,
            "matches missed": self.missed,
            "left for review": self.review_share,
        }
        lines = [f"  {name:<18}{'n/a' if value is None else f'{value:.3f}'}" for name, value in figures.items()]
        kind = "held-out pairs" if self.notes else "pairs"  # only `calibrate` writes notes
        heading = f"On {self.pairs:,} {kind}, of which {self.matches:,} match ({self.scope}):"
        return "\n".join([*self.notes, *([heading, *lines] if self.pairs else ["No pairs were held out to test on."])])


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _curves(pairs: ScoredPairs, scores: Array) -> Curves:
    edges = np.histogram_bin_edges(scores, HISTOGRAM_BINS)
    counts = pairs.cuts
    if len(counts) > CURVE_POINTS:  # evenly in recall, which is the axis
        levels = np.linspace(1, pairs.matches, CURVE_POINTS)
        counts = np.unique(counts[np.searchsorted(pairs.found[counts], levels[levels <= pairs.matches])])
    if not pairs.matches:
        counts = counts[:0]
    return Curves(
        edges.tolist(),
        np.histogram(scores[pairs.similar], edges)[0].tolist(),
        np.histogram(scores[~pairs.similar], edges)[0].tolist(),
        (pairs.found[counts] / max(1, pairs.labels.sum())).tolist(),
        (pairs.found[counts] / counts).tolist(),
    )


def make_report(pairs: ScoredPairs, scores: Array, accepted: Array, rejected: Array) -> Report:
    """`scores` are the pairs' own, and the masks say which of them were labelled true and false."""
    accepted_count, right = int(accepted.sum()), int(pairs.similar[accepted].sum())
    size, matches = len(pairs.labels), int(pairs.labels.sum())
    return Report(
        pairs=size,
        matches=matches,
        precision=_share(right, accepted_count),
        recall=_share(right, matches),
        f1=_share(2 * right, accepted_count + matches),
        average_precision=pairs.average_precision(),
        missed=_share(int(pairs.similar[rejected].sum()), matches),
        review_share=_share(size - accepted_count - int(rejected.sum()), size),
        curves=_curves(pairs, scores.astype(np.float64)) if len(pairs) else None,
    )
