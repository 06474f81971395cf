"""The Arrow scorer."""

from collections.abc import Iterator

import pyarrow as pa
from numpy.typing import ArrayLike

from simsearch.errors import OptionError, SchemaError, require_columns, require_unused
from simsearch.measures.base import Measure
from simsearch.measures.bound import BoundMeasure, check_operand_count, read_constant
from simsearch.vectors.arrow import ArrowData


class BatchScorer:
    """Appends a measure's score to Arrow data.

    It can be pickled, shared between threads, and used in a forked process.

    Args:
        measure: A built-in measure, a learned one or your own.
        *operands: The measure's operands, in its order. Each is a column name or a constant, and at least one is a
            column.
        label: The label of a loss, as a column name or a constant. None if the measure has none, or it is the last
            operand.
        output: The name of the new column.

    Examples:
        >>> import pyarrow as pa, simsearch as ss
        >>> scorer = ss.BatchScorer(ss.Cosine(), "a", [1, 0])
        >>> scorer(pa.table({"a": [[3.0, 4.0], None]}))["score"].to_pylist()
        [0.6, None]
    """

    def __init__(
        self, measure: Measure, *operands: ArrayLike, label: str | int | None = None, output: str = "score"
    ) -> None:
        operands += () if label is None else (label,)
        check_operand_count(measure, len(operands))
        self.measure, self.output = measure, output
        self._columns = [operand for operand in operands if isinstance(operand, str)]
        if not self._columns:
            raise OptionError("at least one operand must be a column name")
        self._operands = [
            operand if isinstance(operand, str) else read_constant(measure, position, operand)
            for position, operand in enumerate(operands)
        ]

    def __repr__(self) -> str:
        operands = ", ".join(repr(operand) if isinstance(operand, str) else "constant" for operand in self._operands)
        return f"BatchScorer({self.measure!r}, {operands}, output={self.output!r})"

    def __call__(self, data: ArrowData) -> pa.RecordBatch | pa.Table | pa.RecordBatchReader:
        """Score Arrow data.

        Args:
            data: A `RecordBatch`, a `Table`, or anything else that exports an Arrow stream, such as a reader, a DuckDB
                relation or a Polars frame.

        Returns:
            The input's columns, not copied, then the score. A batch gives a batch and a table a table. Any other stream
            gives a `RecordBatchReader` that scores each batch as it is read.

        Examples:
            >>> import simsearch as ss
            >>> BatchScorer(ss.Dot(), "a", "a")(pa.table({"a": [[3, 4]]})).to_pylist()
            [{'a': [3, 4], 'score': 25.0}]
        """
        if isinstance(data, pa.RecordBatch | pa.Table):
            return self._append(self._bind(data.schema), data, first_row=0)
        try:
            reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        except (TypeError, pa.ArrowInvalid) as error:
            raise SchemaError(f"expected an Arrow batch, table or stream; found {type(data).__name__}") from error
        bound = self._bind(reader.schema)
        schema = reader.schema.append(pa.field(self.output, bound.arrow_type))
        return pa.RecordBatchReader.from_batches(schema, self._stream(bound, reader))

    def _bind(self, schema: pa.Schema) -> BoundMeasure:
        names = schema.names
        require_columns(self._columns, names)
        require_unused([self.output], names, option="output")
        for name in self._columns:
            if names.count(name) > 1:
                raise SchemaError(f"{names.count(name)} columns are named {name!r}")
        operands = [(name, schema.field(name).type) if isinstance(name, str) else name for name in self._operands]
        return BoundMeasure(self.measure, operands)

    def _append(
        self, bound: BoundMeasure, data: pa.RecordBatch | pa.Table, *, first_row: int
    ) -> pa.RecordBatch | pa.Table:
        scores = bound.score([data.column(name) for name in self._columns], first_row=first_row)
        return data.append_column(self.output, scores)

    def _stream(self, bound: BoundMeasure, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        first_row = 0
        for batch in reader:
            yield self._append(bound, batch, first_row=first_row)
            first_row += batch.num_rows
