"""Candidate pairs of records, and the signals of any pair."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.labeling.matching.candidates import Side, search
from simsearch.labeling.matching.fields import Field, Kind, Signals, TextField, VectorField, make_field, whole_record
from simsearch.labeling.matching.records import Records

WHOLE_RECORD = "(whole record)"
_PAIRS_AT_ONCE = 1 << 15


class Signal(NamedTuple):
    field: str
    name: str


class Learned(NamedTuple):
    """What a comparison takes from its tables, and a saved model keeps so that its signals mean the same later."""

    kinds: dict[str, Kind]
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
        kinds = records.kinds() if earlier is None else earlier.kinds
        statistics = {} if earlier is None else earlier.statistics

        def prepare(name: str) -> Field | None:
            if name == WHOLE_RECORD:
                typed = [(kinds[each], columns) for each, columns in records.fields.items()]
                return whole_record(typed, statistics.get(name, {}))
            return make_field(kinds[name], records.fields[name], statistics.get(name, {}))

        names = [WHOLE_RECORD, *records.fields]
        self._fields = {name: field for name, field in zip(names, parallel.run(prepare, names), strict=True) if field}
        self.a, self.b, self.candidate_notes = self._find_candidates(single, recall)
        scales = self._feature_scales() if earlier is None else earlier.feature_scales
        self.learned = Learned(kinds, {name: field.statistics for name, field in self._fields.items()}, scales)
        self.names = list(self._signals(self.a[:0], self.b[:0]))

    def kind(self, field: str) -> str:
        return self.learned.kinds.get(field, "the short fields as one text" if field == WHOLE_RECORD else "feature")

    def _find_candidates(self, single: tuple[bool, bool], recall: float) -> tuple[Array, Array, list[str]]:
        records, found, notes = self.records, [], []
        searchable: Sequence[Array | None]
        for name, field in self._fields.items():
            if isinstance(field, VectorField):
                columns, searchable, by = field.columns, [None, None], f"the vectors in {name!r}"
            elif name == WHOLE_RECORD and isinstance(field, TextField):
                grams = field.tokens["grams"]
                columns = [pl.Series(part) for part in records.split(grams.sketch())]
                searchable, by = records.split(grams.has_any), "the text's character 3-grams"
            else:
                continue
            sides = list(map(Side, records.first_rows, columns, searchable, records.keys, single))
            a, b, note = search(sides, recall, deepen=name == WHOLE_RECORD or WHOLE_RECORD not in self._fields)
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
        """Return a row for each of `names`, and a column for each pair."""
        out = np.empty((len(self.names), len(a)), np.float32)

        def fill(span: tuple[int, int]) -> None:
            part = slice(*span)
            for row, values in enumerate(self._signals(a[part], b[part]).values()):
                out[row, part] = values

        parallel.run(fill, parallel.spans(len(a), _PAIRS_AT_ONCE))
        return out
