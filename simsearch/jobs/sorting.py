"""Sorting more rows than fit in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import polars as pl

from simsearch.jobs.job import Job
from simsearch.tables.blocks import gathered
from simsearch.tables.write import write_scratch

_SORTED_SHARE = 8  # of the memory budget: a run, and the copies that sorting it makes
_SAMPLES_PER_RUN = 64


def sorted_frames(job: Job, frames: Iterable[pl.DataFrame], keys: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the rows of one or more frames in order of `keys`. Rows that share the first key are in one frame.

    Runs are sorted and written out, then read back a range of the first key at a time.
    """
    run_bytes = job.memory // _SORTED_SHARE
    runs = gathered(frames, run_bytes)
    first, second = next(runs), next(runs, None)
    if second is None:
        yield first.sort(keys)
        return

    run_rows = max(
        1, int(run_bytes * (first.height + second.height) / (first.estimated_size() + second.estimated_size()))
    )
    stride = max(1, run_rows // _SAMPLES_PER_RUN)
    runs = chain([first, second], runs)
    del first, second
    paths, samples = [], []
    for number, run in enumerate(runs):
        ordered = run.sort(keys[0])
        paths.append(f"{job.folder}/runs/{number}.parquet")
        write_scratch(ordered, paths[-1], max(run_bytes // _SAMPLES_PER_RUN, 1 << 16), statistics=True)
        samples.append(ordered[keys[0]].gather_every(stride))
    cuts = pl.concat(samples).sort().gather_every(run_rows // stride).unique(maintain_order=True)
    scan, key = pl.scan_parquet(paths, glob=False, hive_partitioning=False), pl.col(keys[0])
    for low, high in pairwise([*cuts, None]):
        yield scan.filter(key >= low, True if high is None else key < high).collect().sort(keys)
