"""What the review page asks for a matcher, and how it tells that the matches have settled."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import polars as pl

from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.answers import AUDIT, TEACH
from simsearch.labeling.matching.audit import CONFIDENCE
from simsearch.labeling.matching.mistaken_ids import check_ids_fit_fields
from simsearch.labeling.matching.records import Records
from simsearch.labeling.matching.report import MatchReport
from simsearch.options import whole_number
from simsearch.review.server import serve
from simsearch.review.session import Plan
from simsearch.tables.sheets import IDS, as_sheet, as_texts, shortened
from simsearch.tables.store import PathLike

_ANSWER_COLUMNS = [*IDS, "purpose", "label"]
_QUEUE = 25
_STEP, _STEPS_SHOWN = 10, 12  # the matches are compared every so many answers
# They have settled when the last steps together changed so few of them, after enough answers to mean something.
_CALM_STEPS, _CALM_SHARE, _LEAST_ANSWERS = 3, 0.005, 50

Rows: TypeAlias = tuple[tuple[Any, ...], ...]


class Taught(Protocol):
    def matches(self) -> pl.DataFrame: ...
    def ask(self, n: int) -> pl.DataFrame: ...
    def audit(self, n: int) -> pl.DataFrame: ...
    @property
    def report(self) -> MatchReport: ...


def _rows(answers: pl.DataFrame) -> Rows:
    return tuple(answers.select(_ANSWER_COLUMNS).with_columns(pl.col("purpose").fill_null(TEACH)).rows())


class MatchQuestioner:
    """`taught` returns a new matcher that knows these answers too. So everything here follows from the file alone."""

    kind: Literal["matches", "pairs"] = "matches"

    def __init__(self, taught: Callable[[pl.DataFrame], Taught], records: Records, audit_size: int) -> None:
        self._records, self._audit_size = records, audit_size
        self._seen: dict[tuple[Any, ...], None] = {}  # every pair that the file has held
        self._checked_before: dict[int, int] = {}  # by the teaching: how many audit answers are not of its audit
        self._taught = lru_cache(1)(lambda rows: taught(self.lesson(rows)))
        self._matches_after = lru_cache(2 * _STEPS_SHOWN)(self._match_hashes)
        first = _as_questions(self._taught(()).ask(1))
        self.columns, self.identity = first.columns, list(IDS)
        try:
            self.show(first.with_columns(label=pl.lit("yes")))
        except SchemaError:
            types = " and ".join(dict.fromkeys(str(ids.dtype) for ids in records.ids))
            raise SchemaError(
                f"a sheet holds ids as text, which cannot stand for {types}; convert them first"
            ) from None

    def lesson(self, rows: Rows) -> pl.DataFrame:
        """The matcher may have learned the file beforehand, so its pairs are first withdrawn."""
        withdrawn = [(*pair, TEACH, "undo") for pair in list(self._seen)]
        return pl.DataFrame([*withdrawn, *rows], dict.fromkeys(_ANSWER_COLUMNS, pl.String), orient="row")

    def _match_hashes(self, rows: Rows) -> Array:
        return np.asarray(self._taught(rows).matches().select(IDS).hash_rows().to_numpy())

    def _fields(self, pairs: pl.DataFrame, wanted: Array) -> pl.DataFrame:
        return self._records.shown(*self._records.find(pairs["id_a"], pairs["id_b"], wanted))

    def show(self, answers: pl.DataFrame) -> pl.DataFrame:
        check_ids_fit_fields(answers, self._records, is_answered := answers["label"].is_not_null().to_numpy())
        return _as_questions(self._fields(answers, is_answered))

    def plan(self, answers: pl.DataFrame, auditing: bool) -> Plan:
        rows = _rows(answers)
        self._seen |= dict.fromkeys(row[:2] for row in rows)
        teaching = tuple(row for row in rows if row[2] != AUDIT and row[3] != "unsure")
        facts = self._trend(teaching)
        matcher = self._taught(rows)
        report = matcher.report
        facts |= {"matches": report.matches, "auditSize": self._audit_size}
        if not auditing:
            return Plan(_as_questions(matcher.ask(_QUEUE)), facts=facts)
        # Among an earlier audit's answers, the matcher recognises a new audit only after several. So count them here.
        checked = sum(purpose == AUDIT for _, _, purpose, _ in rows)
        earlier = self._checked_before.setdefault(hash(teaching), checked - report.audited)
        done = max(report.audited, min(checked - earlier, self._audit_size - 1))
        questions = matcher.audit(self._audit_size).head(max(0, self._audit_size - done))
        if questions.is_empty():  # a bound that is watched as it moves invites stopping at a lucky moment
            facts["verdict"] = _verdict(report)
        return Plan(_as_questions(questions), done + len(questions), facts)

    def _trend(self, teaching: Rows) -> dict[str, Any]:
        """Count the matches that came or went with each of the latest steps of teaching."""
        steps = len(teaching) // _STEP
        stages = [self._matches_after(teaching[: step * _STEP]) for step in range(steps + 1)[-_STEPS_SHOWN - 1 :]]
        changes = [len(np.setxor1d(before, after, assume_unique=True)) for before, after in pairwise(stages)]
        recent = changes[-_CALM_STEPS:]
        return {
            "changes": changes,
            "step": _STEP,
            "recentAnswers": _STEP * len(recent),
            "recentChanges": sum(recent),
            "settled": len(teaching) >= _LEAST_ANSWERS and sum(recent) <= _CALM_SHARE * len(stages[-1]),
        }

    def result(self, answers: pl.DataFrame) -> pl.DataFrame:
        matches = self._taught(_rows(answers)).matches()
        return self._fields(matches, np.ones(len(matches), bool)).hstack(matches.drop(IDS))


def review(
    taught: Callable[[pl.DataFrame], Taught], records: Records, answers: PathLike, audit: int, port: int
) -> pl.DataFrame:
    """Run the page, and return what the matcher has to learn to agree with it."""
    questioner = MatchQuestioner(taught, records, whole_number("audit", audit))
    return questioner.lesson(_rows(serve(questioner, answers, port)))


def _as_questions(pairs: pl.DataFrame) -> pl.DataFrame:
    return shortened(as_texts(as_sheet(pairs)))


def _verdict(report: MatchReport) -> dict[str, str]:
    if report.precision_at_least is None:
        said = "Every match has been answered already." if report.matches else "There are no matches."
        return {"headline": "Nothing to audit", "sentence": said}
    share = f"{math.floor(1000 * report.precision_at_least) / 10:g}%"
    return {
        "headline": f"At least {share} right",
        "sentence": f"You confirmed {report.audited - report.audit_errors:,} of {report.audited:,} matches drawn at "
        f"random. So with {CONFIDENCE:.0%} confidence, at least {share} of the {report.matches:,} matches are right. "
        "This does not say how many were missed.",
    }
