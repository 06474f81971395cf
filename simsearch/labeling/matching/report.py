"""What a matcher has found and how, in words."""

import math
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.labeling.matching.answers import NO, UNSURE, YES
from simsearch.labeling.matching.audit import CONFIDENCE
from simsearch.labeling.matching.comparison import WHOLE_RECORD, Comparison
from simsearch.labeling.matching.model import SIGNAL_STEP
from simsearch.labeling.matching.outcome import Outcome

_LEAST_SPREAD = 0.01
_ROLES = ((0.3, "counts most"), (0.1, "counts a good deal"), (0.02, "counts a little"), (0.0, "hardly counts"))


@dataclass(frozen=True, eq=False)
class MatchReport:
    """What a matcher has found and how. Printing it gives all this in sentences.

    Attributes:
        matches: How many rows `matches()` has.
        precision_at_least: With 90% confidence, at least this share of them is right. None without a current audit.
        audited: How many matches that audit drew.
        audit_errors: How many of them were not confirmed: answered no or unsure, or skipped.
        yes: How many pairs were answered yes, in teaching or in audits.
        no: How many were answered no.
        unsure: How many were answered unsure.
        candidates: How many pairs the search found. No other pair can match, unless an answer says so.
        candidate_notes: How they were chosen.
        fields: `field`, its `kind`, and its `share` of the evidence that sets the matches apart from near misses.
    """

    matches: int
    precision_at_least: float | None
    audited: int
    audit_errors: int
    yes: int
    no: int
    unsure: int
    candidates: int
    candidate_notes: tuple[str, ...]
    fields: pl.DataFrame = field(repr=False)

    def __str__(self) -> str:
        lines = [f"Matches: {self.matches:,}. Answers: {self.yes:,} yes, {self.no:,} no, {self.unsure:,} unsure."]
        if self.precision_at_least is None:
            lines.append("The precision of these matches has not been audited.")
        else:
            lines.append(
                f"With {CONFIDENCE:.0%} confidence, at least {math.floor(1000 * self.precision_at_least) / 10:g}% of "
                f"the matches are right: an audit confirmed {self.audited - self.audit_errors:,} of {self.audited:,}. "
                "It does not say how many were missed."
            )
        lines.append(f"Pairs compared: {self.candidates:,}. They were chosen")
        lines += [f"  {note}" for note in self.candidate_notes]
        lines.append("What sets the matches apart from near misses:")
        for place, (name, kind, share) in enumerate(self.fields.rows()):
            role = next(words for least, words in _ROLES[place > 0 :] if share >= least)
            lines.append(f"  {name} ({kind}) {role}: {share:.0%} of the evidence")
        return "\n".join(lines)


def typical_signals(outcome: Outcome) -> tuple[Array, Array]:
    """Return the mean signals of the matches, and of as many of the likeliest other pairs."""
    matches = outcome.matches[outcome.matches < outcome.scored_count]
    others = np.setdiff1d(np.arange(outcome.scored_count), matches, assume_unique=True)
    evidence = outcome.log_odds[others] - outcome.rivals[others]
    near_misses = others[np.argsort(-evidence, kind="stable")[: len(matches)]]
    high, low = (
        outcome.signals[:, each].sum(axis=1, dtype=float) / max(1, len(each)) for each in (matches, near_misses)
    )
    return high * SIGNAL_STEP, low * SIGNAL_STEP


def evidence_by_field(
    comparison: Comparison, weights: Array, signals: Array, usual: Array, spread: Array
) -> dict[str, float]:
    """Add up, by field, the evidence in how `signals` differ from `usual` ones.

    That of the whole record goes to its fields: first by how alike each is, and the rest by how much text each has.
    `spread` is how the matches' signals differ from the near misses'.
    """
    offsets = signals - usual
    fields = np.array([signal.field for signal in comparison.names])
    evidence, is_whole, parts = weights * offsets, fields == WHOLE_RECORD, comparison.parts_of_whole()
    if (present := parts * (signals != 0)).any() or (present := parts).any():
        whole, credits = evidence[is_whole].sum(), np.zeros(len(parts))
        if (telling := parts * (spread > 0)) @ spread > _LEAST_SPREAD:
            credits = telling * offsets * (weights @ (spread * is_whole)) / (telling @ spread)
        evidence += credits + (whole - credits.sum()) * present / present.sum()
        evidence, fields = evidence[~is_whole], fields[~is_whole]
    return {name: float(evidence[fields == name].sum()) for name in dict.fromkeys(fields.tolist())}


def make_report(comparison: Comparison, outcome: Outcome) -> MatchReport:
    high, low = typical_signals(outcome)
    gains = evidence_by_field(comparison, outcome.belief.weights[:-3], high, low, high - low)
    total = sum(max(0.0, gain) for gain in gains.values()) or 1.0
    kinds = {WHOLE_RECORD: "text", **comparison.learned.kinds}
    rows = [(name, kinds.get(name, "feature"), max(0.0, gain) / total) for name, gain in gains.items()]
    fields = pl.DataFrame(rows, ["field", "kind", "share"], orient="row")
    audit, matches = outcome.audit, len(outcome.matches)
    yes, no, unsure = (int((outcome.answers.verdicts == verdict).sum()) for verdict in (YES, NO, UNSURE))
    return MatchReport(
        matches=matches,
        precision_at_least=None if audit is None or not matches else 1 - audit.most_wrong / matches,
        audited=0 if audit is None else len(audit.drawn),
        audit_errors=0 if audit is None else int((~audit.confirmed).sum()),
        yes=yes,
        no=no,
        unsure=unsure,
        candidates=len(comparison.a),
        candidate_notes=tuple(comparison.candidate_notes),
        fields=fields.sort("share", descending=True, maintain_order=True),
    )
