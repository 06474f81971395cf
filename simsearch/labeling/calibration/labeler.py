"""Two thresholds that turn scores into labels."""

import json
import math
import os
from dataclasses import KW_ONLY, asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from simsearch.atomic import replacing
from simsearch.errors import Option, OptionError, StorageError, require_unused
from simsearch.expr.plan import with_dtypes
from simsearch.labeling.calibration.report import Curves, Report, make_report
from simsearch.labeling.calibration.scored import ScoredPairs, require_scores
from simsearch.options import finite_number
from simsearch.tables.columns import column
from simsearch.tables.inputs import TableLike, open_source
from simsearch.vectors.labels import read_labels

if TYPE_CHECKING:
    import altair

FORMAT, VERSION = "simsearch-labeler", 1
MOST_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Labeler:
    """Two thresholds that turn scores into labels. Make one with `calibrate` or `from_thresholds`.

    A pair is labelled true if its score reaches `match`, else false if it is no closer than `non_match`, else null for
    review. Both thresholds are inclusive.

    Args:
        match: The threshold for true. None labels nothing true.
        non_match: The threshold for false. None labels nothing false.
        higher_is_closer: False if the score is a distance.
        report: `calibrate`'s figures on the held-out pairs, and its notes on what is guaranteed. None if the thresholds
            were given.

    Examples:
        >>> labeler = Labeler.from_thresholds(0.9, 0.5)
        >>> pl.DataFrame({"score": [0.9, 0.7, 0.5]}).select(labeler.label("score")).to_series().to_list()
        [True, None, False]
    """

    match: float | None
    non_match: float | None
    _: KW_ONLY
    higher_is_closer: bool = True
    report: Report | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.higher_is_closer, bool):
            raise OptionError(Option("higher_is_closer"), f" must be True or False; found {self.higher_is_closer!r}")
        for name in ("match", "non_match"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, finite_number(name, getattr(self, name)))
        if self.match is not None and self.non_match is not None and not self._reaches(self.match, self.non_match):
            side, remedy = ("below", "distances") if self.higher_is_closer else ("above", "similarities")
            raise OptionError(
                *(Option("match"), f" ({self.match}) is {side} ", Option("non_match"), f" ({self.non_match}); "),
                *(f"for {remedy}, pass ", Option(f"higher_is_closer={not self.higher_is_closer}")),
            )

    @classmethod
    def from_thresholds(
        cls, match: float, non_match: float | None = None, *, higher_is_closer: bool = True
    ) -> "Labeler":
        """Make a labeler from given thresholds, without calibration.

        Args:
            match: A score that reaches this is labelled true.
            non_match: A score that is no closer than this is labelled false. None labels every other score false, and
                leaves nothing for review.
            higher_is_closer: False if the score is a distance.

        Returns:
            The labeler.

        Examples:
            >>> print(Labeler.from_thresholds(0.4, 0.9, higher_is_closer=False))
            match:     score <= 0.4
            non-match: score >= 0.9
        """
        return cls(match, match if non_match is None else non_match, higher_is_closer=higher_is_closer)

    def __str__(self) -> str:
        closer, further = (">=", "<=") if self.higher_is_closer else ("<=", ">=")
        further = further[0] if self.match == self.non_match else further
        lines = [
            f"{name + ':':<11}{'none' if threshold is None else f'score {sign} {threshold:.6g}'}"
            for name, sign, threshold in (("match", closer, self.match), ("non-match", further, self.non_match))
        ]
        return "\n".join(lines if self.report is None else [*lines, str(self.report)])

    def _reaches(self, score: Any, threshold: Any) -> Any:
        return score >= threshold if self.higher_is_closer else score <= threshold

    def _verdicts(self, scores: Any) -> tuple[Any, Any]:
        """Return which finite scores, in an array or an expression, are within each threshold. A match comes first."""
        never = math.inf if self.higher_is_closer else -math.inf
        accepted = self._reaches(scores, never if self.match is None else self.match)
        return accepted, self._reaches(-never if self.non_match is None else self.non_match, scores)

    def label(self, score: str | pl.Expr = "score") -> pl.Expr:
        """Label a column of scores.

        Args:
            score: The column's name, or a numeric expression.

        Returns:
            A Boolean expression named "label". It is null for review, and for a null, NaN or infinite score.

        Examples:
            >>> frame = pl.DataFrame({"score": [0.9, 0.1, None]})
            >>> frame.select(Labeler.from_thresholds(0.5).label())["label"].to_list()
            [True, False, None]
        """
        if not isinstance(score, str | pl.Expr):
            raise OptionError(f"label takes a column's name or a Polars expression; found {type(score).__name__}")
        scores = column(score) if isinstance(score, str) else score
        return with_dtypes([scores], self._label_typed).alias("label")

    def _label_typed(self, inputs: list[pl.Expr], named: list[tuple[str, pl.DataType]]) -> pl.Expr:
        [scores], [(name, dtype)] = inputs, named
        require_scores(name, dtype)
        scores = scores if dtype.is_float() else scores.cast(pl.Float64)
        accepted, rejected = self._verdicts(scores)
        is_finite = scores.is_between(-math.inf, math.inf, "none")  # several times as fast as `is_finite`
        return pl.when(is_finite & (accepted | rejected)).then(accepted)

    def evaluate(self, scored: TableLike, score: str = "score", label: str = "label") -> Report:
        """Report on other scored, labelled pairs.

        Args:
            scored: The pairs, as a table or a path. To count the true matches that were never candidates, include them
                with a null score.
            score: The column of scores.
            label: The column of known labels.

        Returns:
            The figures. A match without a score counts against recall.

        Examples:
            >>> pairs = pl.DataFrame({"score": [0.9, 0.1, None], "label": [1, 0, 1]})
            >>> Labeler.from_thresholds(0.5).evaluate(pairs).recall
            0.5
        """
        return report_on(self, ScoredPairs.read(scored, score, label, higher_is_closer=self.higher_is_closer))

    def disagreements(
        self, scored: TableLike, score: str = "score", label: str = "label", *, output: str = "gap"
    ) -> pl.DataFrame:
        """Find the rows whose given label is the opposite of this labeler's, which are worth a second look.

        Args:
            scored: The pairs, as a table or a path.
            score: The column of scores.
            label: The column of known labels.
            output: The name of the new column, which says how far each score is past the threshold.

        Returns:
            Those rows with the new column, the furthest first.

        Examples:
            >>> pairs = pl.DataFrame({"score": [0.75, 0.25, 0.0], "label": [0, 0, 1]})
            >>> Labeler.from_thresholds(0.5).disagreements(pairs).rows()
            [(0.0, 1, 0.5), (0.75, 0, 0.25)]
        """
        source = open_source(scored)
        source.find_vectors()
        score, label = source.numbers(score), source.labels(label)
        require_unused([output], source.schema, option="output")
        frame = source.frame()
        similar, labelled = read_labels(f"column {label!r}", frame[label])
        ours = self.label(score)
        passed = pl.when(ours).then(pl.lit(self.match, pl.Float64)).otherwise(pl.lit(self.non_match, pl.Float64))
        return (
            frame.filter(pl.Series(labelled), ours != pl.Series(similar))
            .with_columns((column(score) - passed).abs().alias(output))
            .sort(output, descending=True, maintain_order=True)
        )

    def plot(
        self, scored: TableLike | None = None, score: str = "score", label: str = "label"
    ) -> "altair.HConcatChart":
        """Draw score histograms by label with the thresholds, and the precision-recall curve.

        It needs the `plot` extra.

        Args:
            scored: The pairs to draw, as a table or a path. None draws those of the labeler's own report.
            score: The column of scores.
            label: The column of known labels.

        Returns:
            An Altair chart, which a notebook shows and its `save` method writes.

        Examples:
            >>> pairs = pl.DataFrame({"score": [0.9, 0.1], "label": [1, 0]})
            >>> Labeler.from_thresholds(0.5).plot(pairs).save("labeler.html")
        """
        report = self.report if scored is None else self.evaluate(scored, score, label)
        if report is None or report.curves is None:
            raise OptionError("there are no held-out pairs to draw; pass scored, labelled pairs to plot()")
        try:
            from simsearch.labeling.calibration.chart import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}; install simsearch[plot] to draw charts", name=error.name) from None
        return draw(report, report.curves, self.match, self.non_match)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the thresholds and the report as JSON.

        Args:
            path: Where to write. An earlier file stays whole if this fails.

        Examples:
            >>> Labeler.from_thresholds(0.9, 0.5).save("labeler.json")
            >>> Labeler.load("labeler.json")
            Labeler(match=0.9, non_match=0.5, higher_is_closer=True)
        """
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2, allow_nan=False)
        with replacing(path) as aside:
            aside.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Labeler":
        """Read a saved labeler.

        Args:
            path: A file that `save` wrote.

        Returns:
            The labeler, with its report.

        Examples:
            >>> Labeler.from_thresholds(0.9, 0.5).save("labeler.json")
            >>> Labeler.load("labeler.json")
            Labeler(match=0.9, non_match=0.5, higher_is_closer=True)
        """
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
        try:
            if len(content) > MOST_FILE_BYTES:
                raise ValueError(f"it is over {MOST_FILE_BYTES >> 20} MB")
            stored = json.loads(content)
            if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
                raise ValueError(f'its "format" is not "{FORMAT}"')
            if (version := stored.pop("version", None)) == VERSION:
                return cls(report=_read_report(stored.pop("report", None)), **stored)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise StorageError(f"{path} is damaged, or is not a saved labeler: {error}") from None
        raise StorageError(f"{path} has format version {version!r}, and this simsearch reads only {VERSION}")


def report_on(labeler: Labeler, pairs: ScoredPairs) -> Report:
    scores = pairs.closeness if labeler.higher_is_closer else -pairs.closeness
    with np.errstate(over="ignore"):  # a threshold is rounded to the scores' type
        accepted, rejected = labeler._verdicts(scores)
    return make_report(pairs, scores, accepted, rejected & ~accepted)


def _read_report(stored: dict[str, Any] | None) -> Report | None:
    if stored is None:
        return None
    notes, curves = stored.pop("notes"), stored.pop("curves")
    return Report(**stored, notes=tuple(notes), curves=curves and Curves(**curves))
