"""Candidate pairs of records, and the signals of any pair."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import DataError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.candidates import Effort, Side, search
from simsearch.labeling.matching.fields import (
    Field,
    Kind,
    NumberField,
    Signals,
    TextField,
    VectorField,
    kinds_of,
    make_field,
    short_fields,
    whole_record,
)
from simsearch.labeling.matching.model import SIGNAL_STEP
from simsearch.labeling.matching.records import Records
from simsearch.labeling.matching.text import Tokens

WHOLE_RECORD = "(whole record)"
_PAIRS_AT_ONCE = 1 << 15


class Signal(NamedTuple):
    field: str
    name: str


class Learned(NamedTuple):
    """What a comparison takes from its tables, and a saved model keeps so that its signals mean the same later."""

    kinds: dict[str, Kind]
    whole_record: list[str]  # its fields
    statistics: dict[str, dict[str, Array]]  # by field
    feature_scales: dict[str, tuple[float, float]]  # the mean and the spread of each of the user's features


class Comparison:
    """A pair is two row numbers `a` < `b`, in which the right table's rows follow the left's."""

    def __init__(
        self,
        records: Records,
        features: Mapping[str, pl.Expr],
        single: tuple[bool, bool],
        recall: float,
        earlier: Learned | None,
    ) -> None:
        self.records, self._features = records, features
        self._kinds = kinds = kinds_of(records.fields) if earlier is None else earlier.kinds
        statistics = {} if earlier is None else earlier.statistics

        short = short_fields(records.fields, kinds) if earlier is None else earlier.whole_record

        def prepare(name: str) -> Field:
            if name == WHOLE_RECORD:
                return whole_record([(kinds[each], records.fields[each]) for each in short], statistics.get(name, {}))
            return make_field(kinds[name], records.fields[name], statistics.get(name, {}))

        names = [WHOLE_RECORD, *records.fields] if short else list(records.fields)
        self._fields = dict(zip(names, parallel.run(prepare, names), strict=True))
        self.a, self.b, self.candidate_notes = self._find_candidates(single, recall)
        scales = self._feature_scales() if earlier is None else earlier.feature_scales
        self.learned = Learned(kinds, short, {name: field.statistics for name, field in self._fields.items()}, scales)
        self.names = list(self._signals(self.a[:0], self.b[:0]))

    def parts_of_whole(self) -> Array:
        """Return weights on the fields' own signals, which add up to something like the whole record's similarity."""
        parts = np.zeros(len(self.names))
        for name in self.learned.whole_record:
            if isinstance(field := self._fields[name], NumberField):
                parts[self.names.index(Signal(name, "digits"))] = field.spelling.weight
            elif isinstance(field, TextField):
                parts[self.names.index(Signal(name, "grams"))] = field.tokens["grams"].weight
        return parts / (parts.sum() or 1)

    def _searches(self) -> Iterator[tuple[str, list[pl.Series], list[Array], Effort]]:
        """Yield what each search goes by: its name, each table's vectors, which rows have any, and the effort."""
        whole, kinds = self._fields.get(WHOLE_RECORD), self._kinds
        texts: dict[str, tuple[Tokens, Effort]] = {}
        if isinstance(whole, TextField):
            texts["the whole record's character 3-grams"] = whole.tokens["grams"], "deep"
        # A short title is drowned out by a long list of actors, say, and the whole record leaves long text out.
        for kind, token_kind, words in (("text", "grams", "character 3-grams"), ("long text", "words", "words")):
            name = next((name for name in kinds if kinds[name] == kind), "")
            if not (isinstance(field := self._fields.get(name), TextField) and isinstance(whole, TextField)):
                continue
            if kind == "long text" or 2 * field.tokens["grams"].total < whole.tokens["grams"].total:
                texts[f"the {words} in {name!r}"] = field.tokens[token_kind], "light"
        for by, (tokens, effort) in texts.items():
            yield (
                by,
                list(map(pl.Series, self.records.split(tokens.sketch()))),
                self.records.split(tokens.has_any),
                effort,
            )
        for name, field in self._fields.items():
            if isinstance(field, VectorField):
                filled = [column.is_not_null().to_numpy() for column in field.columns]
                yield f"the vectors in {name!r}", field.columns, filled, "usual" if texts else "deep"
        numbers = [field.waves() for field in self._fields.values() if isinstance(field, NumberField)]
        if numbers and "text" not in kinds.values():
            waves, split = np.hstack(numbers), self.records.split
            yield (
                "the numbers and dates",
                list(map(pl.Series, split(waves))),
                split(np.abs(waves).sum(axis=1) > 0),
                "usual",
            )

    def _find_candidates(self, single: tuple[bool, bool], recall: float) -> tuple[Array, Array, list[str]]:
        records, found, notes = self.records, [], []
        for by, columns, searchable, effort in self._searches():
            sides = list(map(Side, records.first_rows, columns, searchable, records.keys, single))
            try:
                a, b, note = search(sides, recall, effort)
            except (SchemaError, DataError) as error:
                raise error.prefixed(f"searching by {by}: ") from None
            found.append(a * records.rows + b)
            notes.append(f"by {by}, {note}")
        a, b = np.divmod(pl.Series(np.concatenate(found)).unique().sort().to_numpy(), max(1, records.rows))
        return a, b, notes

    def _feature_values(self, a: Array, b: Array) -> dict[str, Array]:
        if not self._features:
            return {}
        try:
            values = self.records.side_by_side(a, b).with_columns(**self._features)
        except pl.exceptions.PolarsError as error:
            reason = str(error).splitlines()[0]
            raise SchemaError(f"features take each column's name plus _a or _b, such as 'price_a'; {reason}") from None
        for name in self._features:
            if not (values[name].dtype.is_numeric() or values[name].dtype == pl.Boolean):
                raise SchemaError(f"feature {name!r} should give numbers or Booleans; found {values[name].dtype}")
        return {name: values[name].cast(pl.Float64).to_numpy() for name in self._features}

    def _feature_scales(self) -> dict[str, tuple[float, float]]:
        step = 1 + len(self.a) // _PAIRS_AT_ONCE
        scales = {}
        for name, values in self._feature_values(self.a[::step], self.b[::step]).items():
            values = values[np.isfinite(values)]
            scales[name] = (float(values.mean()), float(values.std()) or 1.0) if len(values) else (0.0, 1.0)
        return scales

    def _signals(self, a: Array, b: Array) -> dict[Signal, Array]:
        by_field: dict[str, Signals] = {name: field.compare(a, b) for name, field in self._fields.items()}
        for name, values in self._feature_values(a, b).items():
            mean, spread = self.learned.feature_scales[name]
            present = np.isfinite(values)
            by_field[name] = {"value": np.where(present, np.tanh((values - mean) / spread / 2), 0), "missing": ~present}
        return {Signal(field, name): values for field, found in by_field.items() for name, values in found.items()}

    def signals(self, a: Array, b: Array) -> Array:
        """Return a row for each of `names`, and a column for each pair. They are whole numbers of `SIGNAL_STEP`."""
        out = np.empty((len(self.names), len(a)), np.int16)

        def fill(span: tuple[int, int]) -> None:
            part = slice(*span)
            for row, values in enumerate(self._signals(a[part], b[part]).values()):
                out[row, part] = np.rint(values * np.float32(1 / SIGNAL_STEP))

        parallel.run(fill, parallel.spans(len(a), _PAIRS_AT_ONCE))
        return out
