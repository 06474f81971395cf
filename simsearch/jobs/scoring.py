"""Row-wise scores over files."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import polars as pl

from simsearch.errors import Option, OptionError, require_columns, require_unused
from simsearch.expr.plan import arrow_type
from simsearch.jobs.job import Job, Task
from simsearch.jobs.output import write_part
from simsearch.jobs.parts import Part
from simsearch.measures.base import Measure
from simsearch.measures.bound import BoundMeasure, check_operand_count, read_constant
from simsearch.options import DEFAULT_MEMORY
from simsearch.progress import progress
from simsearch.search.rows import report_undefined
from simsearch.tables.blocks import Block, Columns, column_list, project
from simsearch.tables.cells import as_labels
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.parquet import ParquetTable
from simsearch.tables.store import PathLike

_COPIES_OF_A_BLOCK = 16  # as stored, decoded and encoded again, and a few while the parts are joined into one file


class Scoring:
    """Adds a measure's score to each batch of a table, having checked the operands against its schema."""

    def __init__(
        self, schema: pl.Schema, measure: Measure, operands: Sequence[Any], score: str, columns: Columns = None
    ) -> None:
        self.score = score
        self.kept = schema.names() if columns is None else list(dict.fromkeys(column_list("columns", columns)))
        self._names = [operand for operand in operands if isinstance(operand, str)]
        if not self._names:
            raise OptionError("at least one operand must be a column name")
        require_columns(self._names + self.kept, schema)
        require_unused([score], self.kept, option="score")
        self._has_labels = measure.labelled and isinstance(operands[-1], str)
        empty = iter(self._operands(schema.to_frame(), 0))
        typed = [
            (operand, arrow_type(operand, next(empty).dtype))
            if isinstance(operand, str)
            else read_constant(measure, position, operand)
            for position, operand in enumerate(operands)
        ]
        self._bound = BoundMeasure(measure, typed)

    def _operands(self, batch: pl.DataFrame, first_row: int) -> list[pl.Series]:
        *others, last = (batch[name] for name in self._names)
        return [*others, as_labels(last, first_row) if self._has_labels else last]

    def __call__(self, batch: pl.DataFrame, first_row: int) -> pl.DataFrame:
        scores = self._bound.score(self._operands(batch, first_row), first_row=first_row)
        return project(batch, self.kept).hstack([pl.Series(self.score, scores)])

    def write(self, block: Block, path: str) -> Part:
        write_part(block.apply(list(dict.fromkeys(self._names + self.kept)), self), path)
        return {}


def score(
    data: TableLike,
    measure: Measure,
    *operands: Any,
    label: Any = None,
    out: PathLike,
    columns: Columns = None,
    score: str = "score",
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> int:
    """Score each row of a table, and write the result to a file.

    This is `.sim.score` as a job: it works within a memory budget, runs on any executor, and resumes if it is stopped.

    Args:
        data: Any table, such as a frame or a path.
        measure: What to compute, such as `Cosine()`.
        operands: The measure's operands, each a column's name or a constant vector.
        label: For a loss that takes labels, their column or one constant label. Text such as "yes" is understood.
        out: The file to write, or a folder of Parquet files if the name ends in a slash.
        columns: The columns to keep. By default all are kept.
        score: The name of the new column.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks. By default they are kept beside `out`.

    Returns:
        The number of rows written.

    Examples:
        >>> import simsearch as ss
        >>> ss.score(pl.DataFrame({"a": [[3.0, 4.0]]}), ss.Cosine(), "a", [1, 0], out="scored.parquet")
        1
        >>> pl.read_parquet("scored.parquet").rows()
        [([3.0, 4.0], 0.6)]
    """
    operands += () if label is None else (label,)
    check_operand_count(measure, len(operands))
    vector_count = len(measure.vector_operands)
    source = open_source(data, next((name for name in operands if isinstance(name, str)), None))
    named = (source.vectors(each) if isinstance(each, str) else each for each in operands[:vector_count])
    operands = (*named, *operands[vector_count:])

    with Job("score", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        if job.output is None:
            raise OptionError("score needs ", Option("out"), "; to score in memory, use the expression .sim.score")
        table = job.open(source)
        scoring = Scoring(table.schema, measure, operands, score, columns)
        job.depends_on(measure, operands, scoring.kept, score)
        blocks = job.cut(table, job.memory // (_COPIES_OF_A_BLOCK * max(1, table.row_bytes)))
        paths = [f"{job.parts_folder}/{number}.parquet" for number in range(len(blocks))]
        missing = [number for number in range(len(blocks)) if f"{number}.parquet" not in job.finished]
        tasks = (Task(None, partial(scoring.write, blocks[n], paths[n])) for n in missing)
        with progress("Scoring", len(missing)) as advance:
            for _done in job.map(enumerate(tasks)):
                advance(1)
        job.check_inputs()
        written = ParquetTable(paths, visit_bytes=job.memory)
        nulls = sum(batch[score].null_count() for batch in written.batches([score]))
        job.output.publish(paths)
        report_undefined(f"column {score!r}", nulls)
        return table.rows
