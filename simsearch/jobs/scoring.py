"""Row-wise scores over files."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import polars as pl

from simsearch.errors import OptionError, require_columns, require_unused
from simsearch.expr.plan import arrow_type
from simsearch.jobs.job import Job, Task
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.jobs.output import write_part
from simsearch.jobs.parts import Part
from simsearch.jobs.sources import open_table
from simsearch.measures.base import Measure
from simsearch.measures.bound import BoundMeasure, check_operand_count, read_constant
from simsearch.progress import progress
from simsearch.search.rows import report_undefined
from simsearch.tables.blocks import Block, Columns, column_list, project
from simsearch.tables.cells import as_labels
from simsearch.tables.parquet import ParquetTable
from simsearch.tables.paths import PathLike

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
        require_unused([score], self.kept, "choose another with score=")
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
    data: Any,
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
    """Write a table's columns and then a measure's score to `out`, and return the number of rows.

    This is `.sim.score` as a job: it runs on `executor`, and resumes if it is stopped. The operands follow the
    measure, each a column name or a constant. `columns` names the columns to keep, if not all.

    >>> import simsearch as ss
    >>> out = getfixture("tmp_path") / "scored.parquet"
    >>> ss.score(pl.DataFrame({"a": [[3.0, 4.0]]}), ss.Cosine(), "a", [1, 0], out=out)
    1
    >>> pl.read_parquet(out).rows()
    [([3.0, 4.0], 0.6)]
    """
    operands += () if label is None else (label,)
    check_operand_count(measure, len(operands))
    vector_names = [name for name in operands[: len(measure.vector_operands)] if isinstance(name, str)]

    with Job("score", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        if job.output is None:
            raise OptionError("score needs out; to score in memory, use the expression .sim.score")
        table = open_table(job, data, vector_names)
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
