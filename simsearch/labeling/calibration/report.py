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
    """Figures on pairs that did not choose the thresholds. One that those pairs cannot give is None."""

    pairs: int
    matches: int
    precision: float | None  # of the automatic matches
    recall: float | None  # the share of true matches that are labelled true; one left for review is not
    f1: float | None
    average_precision: float | None  # of the score itself, whatever the thresholds
    missed: float | None  # the share of true matches that are labelled false
    review_share: float | None
    notes: tuple[str, ...] = ()  # what is guaranteed, or why a side labels nothing
    curves: Curves | None = field(default=None, repr=False)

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
        heading = f"On {self.pairs:,} held-out pairs, of which {self.matches:,} match:"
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
        (pairs.found[counts] / max(1, pairs.matches)).tolist(),
        (pairs.found[counts] / counts).tolist(),
    )


def make_report(pairs: ScoredPairs, scores: Array, accepted: Array, rejected: Array) -> Report:
    """`scores` are the pairs' own, and the masks say which of them were labelled true and false."""
    accepted_count, right = int(accepted.sum()), int(pairs.similar[accepted].sum())
    return Report(
        pairs=len(pairs),
        matches=pairs.matches,
        precision=_share(right, accepted_count),
        recall=_share(right, pairs.matches),
        f1=_share(2 * right, accepted_count + pairs.matches),
        average_precision=pairs.average_precision(),
        missed=_share(int(pairs.similar[rejected].sum()), pairs.matches),
        review_share=_share(len(pairs) - accepted_count - int(rejected.sum()), len(pairs)),
        curves=_curves(pairs, scores.astype(np.float64)) if len(pairs) else None,
    )
