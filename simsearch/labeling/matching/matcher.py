"""`Matcher`: match records from a few answers."""

import copy
import logging
import threading
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import Option, OptionError, StorageError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching import model_file
from simsearch.labeling.matching.answers import AUDIT, SPELLINGS, TEACH, YES, Answers, read_answers
from simsearch.labeling.matching.audit import CONFIDENCE
from simsearch.labeling.matching.comparison import Comparison
from simsearch.labeling.matching.fields import as_text
from simsearch.labeling.matching.model import SIGNAL_STEP
from simsearch.labeling.matching.outcome import Outcome, missing_from
from simsearch.labeling.matching.records import Records
from simsearch.labeling.matching.report import MatchReport, evidence_by_field, make_report, typical_signals
from simsearch.labeling.matching.rivals import Graph
from simsearch.labeling.matching.settings import Features, choose_settings, name_features
from simsearch.labeling.matching.start import first_belief
from simsearch.options import finite_number, whole_number
from simsearch.pairing.assign import Relation, single_sides
from simsearch.parallel import serial_blas
from simsearch.tables.blocks import Columns
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.store import PathLike


class Matcher:
    """Find the records of two tables, or of one, that are the same thing, and learn from a few answers.

    It makes a first guess with no answers. `ask` gives the questions that would teach it most, `learn` takes the
    answers, and `audit` measures the result. The same tables, answers and seed always give the same result.

    Args:
        left: A table or a path.
        right: Another one. Leave it out to find the duplicates within `left`.
        on: The fields to compare: text, numbers, dates, categories or vectors, with missing values anywhere.
        left_on: The left table's fields, if their names differ. They pair up with `right_on` in order.
        right_on: The right table's fields.
        id: The column that names each record. By default ids are row numbers.
        left_id: The left table's id column, if the names differ.
        right_id: The right table's id column.
        by: Compare only records whose values in these columns are equal, and not null. By default any may match.
        left_by: The left table's `by` columns, if their names differ.
        right_by: The right table's `by` columns.
        relation: "1:1" if a record has at most one partner, "m:1" if only a left record has, and "1:m" if only a right
            one has. The default, "m:m", sets no limit.
        features: Your own signals, as Polars expressions in a list or by name. Each gives a number or a Boolean from
            any columns of the two records, whose names end in `_a` and `_b`.
        model: The path of a saved model to start from. The columns and the relation default to those it was made with.
        recall: Below 1, the search for candidates is approximate, as in `join`, and faster on large tables.
        seed: Decides the audit's draw, and the order of questions that are about equally good.

    Examples:
        >>> shop = pl.DataFrame({"sku": ["a", "b"], "title": ["Acme kettle KT-17 steel", "Bolt garden hose 20 m"]})
        >>> feed = pl.DataFrame({"sku": ["x", "y"], "title": ["BOLT hose, garden, 20 m", "Steel kettle KT17 by Acme"]})
        >>> matcher = Matcher(shop, feed, on="title", id="sku", relation="1:1")
        >>> sorted(matcher.matches().select("id_a", "id_b").rows())
        [('a', 'y'), ('b', 'x')]
    """

    def __init__(
        self,
        left: TableLike,
        right: TableLike | None = None,
        on: Columns = None,
        *,
        left_on: Columns = None,
        right_on: Columns = None,
        id: str | None = None,
        left_id: str | None = None,
        right_id: str | None = None,
        by: Columns = None,
        left_by: Columns = None,
        right_by: Columns = None,
        relation: Relation | None = None,
        features: Features = None,
        model: PathLike | None = None,
        recall: float = 1.0,
        seed: int = 0,
    ) -> None:
        self._seed = whole_number("seed", seed, least=0)
        saved = None if model is None else model_file.read(model)
        sources = [open_source(left)] if right is None else [open_source(left), open_source(right)]
        columns = {"on": (on, left_on, right_on), "id": (id, left_id, right_id), "by": (by, left_by, right_by)}
        self._settings = settings = choose_settings(sources, columns, relation, saved)
        single = single_sides(settings.relation, right is None)
        fields = (settings if saved is None else saved.settings).on[0]
        named = name_features(features, fields, saved)
        others = {name for feature in named.values() for name in feature.meta.root_names()}
        self._records = records = Records(sources, fields, settings.on, settings.id, settings.by, others)
        self._comparison = comparison = Comparison(records, named, single, recall, saved and saved.learned)
        self._graph = Graph(comparison.a, comparison.b, records.rows, records.first_rows[-1], single)
        self._signals = comparison.signals(comparison.a, comparison.b)
        if saved is not None and saved.signals != comparison.names:
            raise StorageError(f"{model} compares its fields in other ways than this simsearch does")
        with serial_blas():  # more threads only slow such small matrices down, and would change the sums
            self._prior = saved.belief if saved else first_belief(self._graph, self._signals, comparison.names)
        self._lock, self._drawn_keys = threading.Lock(), set[int]()
        self._outcome = self._outcome_of(Answers())

    def _outcome_of(self, answers: Answers) -> Outcome:
        graph, signals = self._graph, self._signals
        keys, taught = graph.a * graph.rows + graph.b, answers.teaching().keys
        if len(others := taught[missing_from(keys, taught)]):
            places, (a, b) = np.searchsorted(keys, others), np.divmod(others, graph.rows)
            signals = np.insert(signals, places, self._comparison.signals(a, b), axis=1)
            graph = graph._replace(a=np.insert(graph.a, places, a), b=np.insert(graph.b, places, b))
        with serial_blas():
            return Outcome(self._prior, graph, signals, answers, self._seed)

    def _scored(self, outcome: Outcome, places: Array) -> pl.DataFrame:
        ids = self._records.named(outcome.a[places], outcome.b[places])
        answered = outcome.verdicts[places] <= YES
        return ids.with_columns(score=outcome.scores(places), answered=answered, same_table=len(self._records.ids) == 1)

    def _questions(self, outcome: Outcome, places: Array, purpose: str) -> pl.DataFrame:
        shown = self._records.shown(outcome.a[places], outcome.b[places])
        return shown.with_columns(purpose=pl.lit(purpose), label=pl.lit(None, pl.String))

    def matches(self) -> pl.DataFrame:
        """Return the pairs that it takes for matches. An answer always overrides the model.

        Returns:
            `id_a`, `id_b`, `score`, `answered` and `same_table`, best first. The score is the model's estimate of the
            chance of a match, or 1 for a pair that was answered yes. `same_table` tells `groups`, `assign` and
            `evaluate` whether both ids name rows of one table.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> Matcher(names, on="name").matches().select("id_a", "id_b").rows()
            [(0, 2)]
        """
        outcome = self._outcome
        return self._scored(outcome, outcome.matches)

    def ask(self, n: int = 25) -> pl.DataFrame:
        """Return the unanswered pairs that would teach it most. They stay the same until `learn` takes answers.

        Args:
            n: How many. There are fewer if the candidates run out.

        Returns:
            `id_a`, `id_b`, both records' fields ending in `_a` and `_b` (vectors are left out), `purpose`, which is
            "teach", and an empty `label`.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> Matcher(names, on="name").ask(2).columns
            ['id_a', 'id_b', 'name_a', 'name_b', 'purpose', 'label']
        """
        outcome = self._outcome
        return self._questions(outcome, outcome.to_ask(whole_number("n", n)), TEACH)

    def audit(self, n: int = 150) -> pl.DataFrame:
        """Return a fair draw from the unanswered matches. Its answers give `report.precision_at_least`.

        They correct their own pairs and do not train the model. More teaching withdraws the bound, so audit last.

        Args:
            n: How many. Choose it before seeing the answers. There are fewer if the matches run out.

        Returns:
            The same columns as `ask`, with "audit" as the `purpose`.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> matcher = Matcher(names, on="name")
            >>> checked = matcher.audit().with_columns(label=True)
            >>> matcher.learn(checked).report.precision_at_least
            1.0
        """
        outcome = self._outcome
        places = outcome.to_audit(whole_number("n", n))
        with self._lock:
            self._drawn_keys.update((outcome.a[places] * outcome.rows + outcome.b[places]).tolist())
        return self._questions(outcome, places, AUDIT)

    def learn(self, answers: TableLike) -> "Matcher":
        """Add answers to what it knows. They may be about any pairs, and a later one replaces an earlier one.

        If any row is wrong, it raises an error and takes none of them.

        Args:
            answers: A table or a path with `id_a`, `id_b` and `label`. A label is yes, true or 1; no, false, 0 or -1;
                "unsure", which teaches nothing but is not asked again; or "undo", which withdraws the pair's answer.
                Rows with no label are skipped. `purpose` tells "audit" from "teach". Without it, only the pairs that
                this object's `audit` drew count as an audit.

        Returns:
            The matcher itself.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> answers = pl.DataFrame({"id_a": [0], "id_b": [2], "label": ["no"]})
            >>> len(Matcher(names, on="name").learn(answers).matches())
            0
        """
        with self._lock:
            known = self._outcome.answers
            later = read_answers(answers, self._records, self._drawn_keys | set(known.keys[known.is_audit].tolist()))
            self._outcome = self._outcome_of(known.updated(later))
            if len(later.teaching().keys):
                self._drawn_keys.clear()
        return self

    @property
    def answers(self) -> pl.DataFrame:
        """The latest answer about each pair: `id_a`, `id_b`, `purpose`, and `label` as "yes", "no" or "unsure".

        A new matcher of the same tables that learns this table is in the same state.
        """
        keys, verdicts, is_audit = self._outcome.answers
        ids = self._records.named(*np.divmod(keys, max(1, self._records.rows)))
        purposes = pl.Series([TEACH, AUDIT]).gather(is_audit.astype(int))
        return ids.with_columns(purpose=purposes, label=pl.Series(SPELLINGS).gather(verdicts))

    @property
    def report(self) -> MatchReport:
        """The counts, the audited precision, how candidates were chosen and what each field contributes."""
        return make_report(self._comparison, self._outcome)

    def pairs(self, precision: float | None = None) -> pl.DataFrame:
        """Return every candidate and every answered pair, with a label. An answer is its own pair's label.

        Args:
            precision: The least share of true labels that is right, with 90% confidence. `calibrate` finds the score
                that gives it from the audit; without an audit, only answers are true. A pair is false if its score is
                below 1 - precision, which is the model's estimate and no guarantee. The rest are null, for review.
                By default the matches are true and all other pairs false.

        Returns:
            `id_a`, `id_b`, `score`, `answered`, `same_table` and the Boolean `label`, best first.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> Matcher(names, on="name").pairs()["label"].head(2).to_list()
            [True, False]
        """
        outcome = self._outcome
        places = outcome.best_first(np.arange(len(outcome.a)))
        scored = self._scored(outcome, places).with_columns(label=np.isin(places, outcome.matches))
        if precision is None:
            return scored
        if not 0 < finite_number("precision", precision) < 1:
            raise OptionError(Option("precision"), f" must be above 0 and below 1; found {precision!r}")
        is_sure = pl.Series(outcome.log_odds[places] >= _certified_log_odds(outcome, precision))
        is_unlikely = ~pl.col("label") & (pl.col("score") < 1 - precision)
        return scored.with_columns(
            label=pl.when(pl.col("answered") | is_unlikely | (pl.col("label") & is_sure)).then("label")
        )

    def explain(self, id_a: Any, id_b: Any) -> pl.DataFrame:
        """Show how each field counts for or against one pair, which need not be a candidate.

        Args:
            id_a: The id of a left record.
            id_b: The id of a right record, or of another record in the one table.

        Returns:
            `field`, its `value_a` and `value_b` as text, and its `evidence`: positive for a match, negative against.
            Two more rows hold the evidence of the records' other pairs, and a baseline that is the same for all pairs.
            The column adds up to the log-odds of the model's score, which an answer overrides.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> Matcher(names, on="name").explain(0, 2)["field"].to_list()
            ['name', '(rival pairs)', '(baseline)']
        """
        outcome, records = self._outcome, self._records
        a, b = records.find(pl.Series("id_a", [id_a]), pl.Series("id_b", [id_b]), np.ones(1, bool))
        weights, (high, low) = outcome.belief.weights, typical_signals(outcome)
        middle = (high + low) / 2
        signals = self._comparison.signals(a, b)[:, 0] * SIGNAL_STEP
        evidence = evidence_by_field(self._comparison, weights[:-3], signals, middle, high - low)
        is_pair = ((outcome.a == a) & (outcome.b == b))[: outcome.scored_count]
        evidence["(rival pairs)"] = float(outcome.rivals[is_pair].sum())
        evidence["(baseline)"] = float(weights[-3] + weights[:-3] @ middle)
        values = {name: [as_text(cell)[0] for cell in cells] for name, cells in records.values(a, b).items()}
        rows = [(name, *values.get(name, (None, None)), amount) for name, amount in evidence.items()]
        schema = {"field": pl.String, "value_a": pl.String, "value_b": pl.String, "evidence": pl.Float64}
        return pl.DataFrame(rows, schema, orient="row")

    def save(self, path: PathLike) -> None:
        """Write the model, for `Matcher(new_left, right, model=path)`. It holds no ids and no answers.

        Args:
            path: The file to write, such as "matcher.safetensors". An earlier one is replaced whole.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> Matcher(names, on="name").save("names.safetensors")
            >>> len(Matcher(names, model="names.safetensors").matches())
            1
        """
        comparison = self._comparison
        model_file.write(
            path, model_file.Saved(self._settings, comparison.learned, comparison.names, self._outcome.belief)
        )

    def review(self, answers: PathLike, *, audit: int = 150, port: int = 0) -> "Matcher":
        """Serve a page on which a person answers the questions, and print its address. It needs the `review` extra.

        It returns when they choose Finish, or on Ctrl-C. The matcher then knows all the answers in the file.

        Args:
            answers: The sheet that each answer is saved to at once, such as "answers.csv". If it exists, the review
                goes on from its answers.
            audit: How many matches the page's audit checks.
            port: The port on 127.0.0.1. The default takes any free one.

        Returns:
            The matcher itself.

        Examples:
            >>> names = pl.DataFrame({"name": ["Ada Lovelace", "Alan Turing", "Lovelace, Ada", "Grace Hopper"]})
            >>> matches = Matcher(names, on="name").review(answers="answers.csv").matches()  # doctest: +SKIP
            Open http://127.0.0.1:...
        """
        from simsearch.labeling.matching.reviewing import review

        return self.learn(review(lambda given: copy.copy(self).learn(given), self._records, answers, audit, port))


def _certified_log_odds(outcome: Outcome, precision: float) -> float:
    """Return the log-odds from which the audit shows the matches to have this precision; infinity if it shows none."""
    from simsearch.labeling.calibration.calibrate import calibrate

    audit, threshold = outcome.audit, None
    if audit is not None:
        checked = pl.DataFrame({"score": outcome.log_odds[audit.drawn], "label": audit.confirmed})
        threshold = calibrate(checked, precision=precision, confidence=CONFIDENCE, holdout=0).match
    if threshold is None:
        remedy = "learn the answers to audit() first" if audit is None else "audit more pairs, or ask for less"
        logging.getLogger("simsearch").warning(
            "no audit shows a precision of %g, so only answers are true; %s", precision, remedy
        )
    return np.inf if threshold is None else threshold
