"""From scored, labelled pairs to a labeler."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simsearch.errors import DataError, Option, OptionError
from simsearch.kernels.jit import Array
from simsearch.labeling.calibration.bounds import certify_missed, certify_precision
from simsearch.labeling.calibration.labeler import Labeler, report_on
from simsearch.labeling.calibration.sampling import hold_out, read_holdout
from simsearch.labeling.calibration.scored import ScoredPairs
from simsearch.options import finite_number, whole_number
from simsearch.tables.inputs import TableLike

DEFAULT_MAX_MISSED = 0.05
REVERSED_DEVIATIONS = 4  # labels that have nothing to do with the score get this far once in 30,000 times


class _Thresholds(NamedTuple):
    match: float | None  # as closeness
    non_match: float | None
    notes: list[str]


def calibrate(
    scored: TableLike,
    score: str = "score",
    label: str = "label",
    *,
    precision: float | None = None,
    max_missed: float | None = None,
    confidence: float = 0.9,
    higher_is_closer: bool = True,
    holdout: float | TableLike = 0.25,
    start: int | None = None,
    seed: int = 0,
) -> Labeler:
    """Choose thresholds from scored, labelled pairs.

    Without `precision`, one threshold gives the best F1. With it there are two, and what lies between is left for
    review. The guarantees hold for pairs drawn like these (see `sample_pairs`), if `fit` did not see these.
    A side that the data cannot support labels nothing, and `labeler.report` says why.

    Args:
        scored: The pairs, as a table or a path. Unlabelled pairs are left out. A pair whose score is null, NaN or
            infinite plays no part in the choice, and counts in the report as one that got no label.
        score: The column of scores.
        label: The column of labels: 1 or true for a match; 0, -1 or false for a non-match; null for unlabelled.
        precision: The least share of automatic matches that are true matches. None chooses the best F1 instead.
        max_missed: The greatest share of true matches that become automatic non-matches; None means 0.05.
            It needs `precision`.
        confidence: The chance that a guarantee holds, for each of the two.
        higher_is_closer: False if the score is a distance. Scores that plainly run the other way are an error.
        holdout: The share of the pairs that is kept back for the report, or another table to report on.
        start: Test precision from this many of the closest pairs only. None tests from several depths, and needs no
            tuning. A number voids the guarantee unless it is chosen before the labels are seen.
        seed: Decides which pairs are kept back.

    Returns:
        A `Labeler` with the thresholds and a report.

    Examples:
        >>> import polars as pl
        >>> calibrate(pl.DataFrame({"score": [1.0, 0.75, 0.25, 0.0], "label": [1, 1, 0, 0]}), holdout=0)
        Labeler(match=0.5, non_match=0.5, higher_is_closer=True)
    """
    risk = 1 - _fraction("confidence", confidence)
    if precision is None and (max_missed is not None or start is not None):
        raise OptionError(
            Option("max_missed"), " and ", Option("start"), " need ", Option("precision"), ", such as 0.95"
        )
    pairs = ScoredPairs.read(scored, score, label, higher_is_closer=higher_is_closer)
    if not len(pairs):
        raise DataError(f"no row has both a label in column {label!r} and a score in column {score!r}")
    _require_direction(pairs, score, higher_is_closer)

    holdout = read_holdout(holdout)
    if isinstance(holdout, float):
        # The bounds need a split that ignores the labels. Best F1 does better with each label split evenly.
        held = hold_out(pairs.labels if precision is None else np.zeros_like(pairs.labels), holdout, seed)
        choosing, testing = pairs.take(~held), pairs.take(held)
    else:
        choosing, testing = pairs, ScoredPairs.read(holdout, score, label, higher_is_closer=higher_is_closer)

    if precision is None:
        chosen = _best_f1(choosing, label)
    else:
        chosen = _guaranteed(
            choosing,
            _fraction("precision", precision),
            DEFAULT_MAX_MISSED if max_missed is None else _fraction("max_missed", max_missed),
            risk,
            None if start is None else whole_number("start", start),
        )
    match, non_match = (t if t is None or higher_is_closer else 0 - t for t in (chosen.match, chosen.non_match))
    labeler = Labeler(match, non_match, higher_is_closer=higher_is_closer)
    basis = f"Chosen on {len(choosing):,} pairs, of which {choosing.matches:,} match."
    return replace(labeler, report=replace(report_on(labeler, testing), notes=(basis, *chosen.notes)))


def _fraction(option: str, value: object) -> float:
    number = finite_number(option, value)
    if not 0 < number < 1:
        raise OptionError(Option(option), f" must be above 0 and below 1; found {value!r}")
    return number


def _require_direction(pairs: ScoredPairs, score: str, higher_is_closer: bool) -> None:
    """Refuse a distance given as a similarity, or the reverse, by a rank-sum test."""
    others = len(pairs) - pairs.matches
    tied_ranks = pairs.cuts - (np.diff(pairs.cuts, prepend=0) - 1) / 2
    excess = (tied_ranks * np.diff(pairs.found[pairs.cuts], prepend=0)).sum() - pairs.matches * (len(pairs) + 1) / 2
    deviation = math.sqrt(pairs.matches * others * (len(pairs) + 1) / 12)
    wholly_reversed = min(pairs.matches, others) > 1 and excess == pairs.matches * others / 2
    if wholly_reversed or excess > REVERSED_DEVIATIONS * deviation:
        side, kind = ("lower", "distance") if higher_is_closer else ("higher", "similarity")
        raise DataError(
            f"matches have {side} values than non-matches in column {score!r}; if it holds a {kind}, pass ",
            Option(f"higher_is_closer={not higher_is_closer}"),
        )


def _best_f1(pairs: ScoredPairs, label: str) -> _Thresholds:
    if pairs.matches in (0, len(pairs)):
        found = "matches" if pairs.matches else "non-matches"
        raise DataError(f"a threshold needs both matches and non-matches; column {label!r} has only {found}")
    count = _count_of_best_f1(pairs, pairs.cuts)
    last, following = pairs.closeness[count - 1], pairs.closeness[min(count, len(pairs) - 1)]
    middle = last / 2 + following / 2
    threshold = float(middle if following < middle <= last else last)
    return _Thresholds(threshold, threshold, ["The threshold gives the best F1 there, and carries no guarantee."])


def _count_of_best_f1(pairs: ScoredPairs, counts: Array) -> int:
    return int(counts[pairs.f1(counts).argmax()])


def _guaranteed(pairs: ScoredPairs, precision: float, max_missed: float, risk: float, start: int | None) -> _Thresholds:
    accepted, spared = certify_precision(pairs, precision, risk, start), certify_missed(pairs, max_missed, risk)
    sure = f"With {100 * (1 - risk):g}% confidence, automatic"
    notes = [
        f"No automatic matches: {accepted.refusal}."
        if accepted.refusal
        else f"{sure} matches have a precision of at least {precision:g}.",
        f"No automatic non-matches: {spared.refusal}."
        if spared.refusal
        else f"{sure} non-matches lose at most {max_missed:g} of the true matches.",
    ]
    non_match = None if spared.refusal else float(pairs.closeness[spared.counts[0]])
    if accepted.refusal:
        return _Thresholds(None, non_match, notes)

    # The accepted thresholds hold all at once, so the labels may choose among them.
    if non_match is not None and len(meeting_both := accepted.counts[accepted.counts >= spared.counts[0]]):
        threshold = float(pairs.closeness[_count_of_best_f1(pairs, meeting_both) - 1])
        return _Thresholds(threshold, threshold, notes)
    strictest_with_most_matches = accepted.counts[pairs.found[accepted.counts].argmax()]
    return _Thresholds(float(pairs.closeness[strictest_with_most_matches - 1]), non_match, notes)
