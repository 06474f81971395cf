"""One review: the question on show, the answers, and a thread that learns from them while the person reads on."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import polars as pl

from simsearch import progress
from simsearch.errors import OptionError
from simsearch.review.answer_file import AnswerFile, Row
from simsearch.tables.sheets import IDS, NOT_FIELDS, fields_of

LABELS = ("yes", "no", "unsure")


@dataclass(frozen=True)
class Plan:
    """What follows from the answers so far."""

    questions: pl.DataFrame  # the next ones, as text
    total: int | None = None  # how many there are in this stage, with those already answered; None if it is open-ended
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the page


class Questioner(Protocol):
    kind: Literal["matches", "pairs"]
    columns: list[str]  # of a question
    identity: list[str]  # those that tell one pair from another

    def plan(self, answers: pl.DataFrame, auditing: bool) -> Plan: ...

    def show(self, answers: pl.DataFrame) -> pl.DataFrame:
        """Return the records that these answers are about, as text. Raise if there are no such records."""

    def result(self, answers: pl.DataFrame) -> pl.DataFrame: ...


class Session:
    """Every tab sees the same session. Each public method returns something for the page, in JSON's types."""

    def __init__(self, questioner: Questioner, file: AnswerFile) -> None:
        self._questioner, self._file = questioner, file
        self._answers = file.answers()
        self._auditing = bool(self._answers) and [*self._answers.values()][-1]["purpose"] == "audit"
        with progress.hidden():
            self._adopt(questioner.plan(self.answers(), self._auditing))
        self._offered: dict[str, Row] = {}
        self._current: str | None = None  # stays until it is answered, whatever is learned meanwhile
        self._undo: list[tuple[Row, str | None]] = []  # each with the label that it had before
        self._changes = self._learned = 0
        self._failure: Exception | None = None
        self._is_open, self._turn = True, threading.Condition()
        self._learner = threading.Thread(target=self._learn, name="simsearch-review", daemon=True)
        self._learner.start()

    def close(self) -> None:
        with self._turn:
            self._is_open = False
            self._turn.notify_all()
        self._learner.join()

    def answers(self) -> pl.DataFrame:
        return self._file.table(list(self._answers.values()))

    def _adopt(self, plan: Plan) -> None:
        self._plan = plan
        self._queue = {self._file.key(row): row for row in plan.questions.iter_rows(named=True)}

    def _learn(self) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self._learned < self._changes or not self._is_open)
                if not self._is_open:
                    return
                changes, answers, auditing = self._changes, self.answers(), self._auditing
            plan = failure = None
            try:
                with progress.hidden():
                    plan = self._questioner.plan(answers, auditing)
            except Exception as error:  # the page shows it; the answers are safe
                failure = error
            with self._turn:
                if plan is not None and auditing == self._auditing:
                    self._adopt(plan)
                self._learned, self._failure = changes, failure
                self._turn.notify_all()

    def _changed(self) -> None:
        self._answers, self._changes = self._file.answers(), self._changes + 1
        self._turn.notify_all()

    def _catch_up(self) -> None:
        self._turn.wait_for(lambda: self._learned == self._changes or not self._is_open)

    def _notice_edits(self) -> None:
        if self._file.refresh():
            self._undo.clear()
            self._changed()

    def _waiting(self) -> list[str]:
        return [key for key in self._queue if key not in self._answers]

    def _pair(self, key: str, row: Row) -> dict[str, Any]:
        has_ids = set(IDS) <= set(row)
        names = [name for name in row if name not in NOT_FIELDS and not (has_ids and name in IDS)]
        fields = [{"name": name, "values": [row[each] for each in columns]} for name, columns in fields_of(names)]
        answer = self._answers.get(key, {})
        return {
            "key": key,
            "ids": [row[name] for name in IDS] if has_ids else None,
            "fields": fields,
            "label": answer.get("label"),
            "isAudit": (answer or row).get("purpose") == "audit",
        }

    def _shown(self, keys: list[str]) -> list[Row]:
        return self._questioner.show(self._file.table([self._answers[key] for key in keys])).to_dicts()

    def state(self) -> dict[str, Any]:
        with self._turn:
            self._notice_edits()
            if not self._waiting():
                self._catch_up()
            if self._failure is not None:
                raise self._failure
            waiting = self._waiting()
            if self._current is None or self._current in self._answers:
                self._current = next(iter(waiting), None)
                self._offered |= {key: self._queue[key] for key in waiting[:1]}
            labels = [row["label"] for row in self._answers.values()]
            return {
                "kind": self._questioner.kind,
                "file": self._file.path.name,
                "version": self._changes,
                "question": self._current and self._pair(self._current, self._offered[self._current]),
                "counts": {label: labels.count(label) for label in LABELS},
                "canUndo": bool(self._undo or self._answers),
                "auditing": self._auditing,
                "learning": self._learned < self._changes,
                "total": self._plan.total,
                "waiting": len(waiting),
                **self._plan.facts,
            }

    def _put(self, row: Row, label: str | None) -> None:
        was_taught = self._answers.get(self._file.key(row), {"purpose": "audit"})["purpose"] != "audit"
        self._file.put(row, label)
        self._changed()
        if self._auditing and was_taught:  # the audit is drawn anew
            self._current, self._queue = None, {}

    def answer(self, key: str, label: str) -> dict[str, Any]:
        """Answer a pair that was on show, or change an answer. Sending one twice does no harm."""
        with self._turn:
            self._notice_edits()
            row = self._answers.get(key) or self._offered.get(key)
            if row is None or label not in LABELS:
                raise OptionError("that is not an answer to a question of this review")
            if (before := self._answers.get(key, {}).get("label")) != label:
                self._put(row, label)
                self._undo.append((row, before))
            return self.state()

    def undo(self) -> dict[str, Any]:
        """Take back the last answer and ask again, or else restore the answer that it replaced."""
        with self._turn:
            self._notice_edits()
            if not (self._undo or self._answers):
                return self.state()
            row, before = self._undo[-1] if self._undo else ([*self._answers.values()][-1], None)
            key = self._file.key(row)
            question = self._shown([key])[0] | {"purpose": self._answers[key]["purpose"] or "teach"}
            self._put(row, before)
            del self._undo[-1:]
            if before is None:
                if (is_audit := question["purpose"] == "audit") != self._auditing:
                    self._auditing, self._queue = is_audit, {}
                self._current, self._offered[key] = key, question
            return self.state() | {"restored": before}

    def set_stage(self, auditing: bool) -> dict[str, Any]:
        with self._turn:
            if auditing != self._auditing and self._questioner.kind == "matches":
                self._auditing, self._current, self._queue = auditing, None, {}
                self._changed()
            return self.state()

    def history(self, label: str | None, start: int, count: int) -> dict[str, Any]:
        """Return some of the answers with this label, or with any, the latest first."""
        with self._turn:
            numbers = {key: number for number, key in enumerate(self._answers, 1)}
            keys = [key for key, row in reversed(self._answers.items()) if label in (None, row["label"])]
            page = keys[start : start + count]
            shown = zip(page, self._shown(page), strict=True)
            return {
                "total": len(keys),
                "pairs": [self._pair(key, row) | {"number": numbers[key]} for key, row in shown],
            }

    def result(self) -> pl.DataFrame:
        with self._turn:
            answers = self.answers()
        with progress.hidden():
            return self._questioner.result(answers)
