"""Tables as a job opens them: within its memory, and with copies in its folder."""

from collections.abc import Iterable, Sequence

import polars as pl

from simsearch.jobs.job import Job
from simsearch.tables import inputs
from simsearch.tables.blocks import Table
from simsearch.tables.inputs import TableLike


def spill(job: Job, frames: Iterable[pl.DataFrame], name: str) -> Table:
    """Write one or more frames to the job's folder, a file each."""
    return inputs.spill(frames, f"{job.folder}/{name}", job.memory, resumable=job.durable)


def open_table(job: Job, data: TableLike, vectors: Sequence[str] | None = ()) -> Table:
    if isinstance(data, Table):
        return data
    source, name = inputs.open_source(data, vectors[0] if vectors else None), f"input-{job.input_count}"
    if job.output is not None:
        source.check_output(job.output.path)
    return inputs.open_table(
        source, vectors, memory=job.memory, scratch=lambda: f"{job.folder}/{name}", resumable=job.durable
    )
