"""`cluster`: put rows that point the same way into groups."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Required, Unpack, overload

import numpy as np
import polars as pl

from simsearch.errors import require_unused
from simsearch.jobs.job import Job, JobOptions, Task
from simsearch.jobs.parts import Part
from simsearch.kernels.jit import Array
from simsearch.measures.plain import Cosine
from simsearch.options import DEFAULT_MEMORY, whole_number
from simsearch.pairing.sides import Data, Side, VectorBlock, compare, open_side
from simsearch.search.comparison import FIRST
from simsearch.search.kmeans import kmeans, nearest_centroids, unlike_rows
from simsearch.search.rows import Rows, report_undefined
from simsearch.tables.blocks import Block, with_gaps
from simsearch.tables.store import PathLike

_MOST_SAMPLED, _LEAST_SAMPLED = 128, 8  # rows per cluster
_LEAST_SAMPLE = 20_000
_ENOUGH_WORK = 50_000_000  # a smaller sample, in rows times clusters, gets more rounds


def _assign(block: VectorBlock, centroids: Array) -> Part:
    clusters, scores = np.full(len(block), -1), np.zeros(len(block), np.float32)
    if len(centroids):
        hits = nearest_centroids(centroids, block.load().rows)
        clusters[hits.query], scores[hits.query] = hits.row, hits.score
    return {"row": clusters, "score": scores}


def _train(job: Job, side: Side, blocks: list[VectorBlock], k: int, seed: int) -> Array:
    comparison = blocks[0].reading.comparison
    affordable = job.memory // (3 * comparison.row_bytes(side.type, FIRST))
    size = max(_LEAST_SAMPLED * k, min(max(_MOST_SAMPLED * k, _LEAST_SAMPLE), affordable))
    sample = side.sample(size, seed, comparison, FIRST)[1].rows
    sample = sample.take(np.flatnonzero(sample.defined)) if sample.undefined else sample
    if size < side.table.rows and len(unlike_rows([sample], k)) < k:  # mostly copies or nulls, so look further
        matrix = unlike_rows((block.load().rows for block in blocks), _LEAST_SAMPLED * k)
        sample = Rows(np.random.default_rng(seed).permutation(matrix), np.ones(len(matrix), bool), "cosine")
    with job.progress("Training", 1) as advance:
        rounds = min(10, max(2, _ENOUGH_WORK // max(1, k * len(sample))))
        return kmeans(sample, min(k, len(sample)), rounds=rounds, advance=advance)


class ClusterOptions(JobOptions, total=False):
    k: Required[int]
    seed: int
    cluster: str
    score: str


@overload
def cluster(
    data: Data, on: str | None = None, *, out: None = None, **options: Unpack[ClusterOptions]
) -> pl.DataFrame: ...
@overload
def cluster(data: Data, on: str | None = None, *, out: PathLike, **options: Unpack[ClusterOptions]) -> int: ...
def cluster(
    data: Data,
    on: str | None = None,
    *,
    k: int,
    seed: int = 0,
    cluster: str = "cluster",
    score: str = "score",
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> pl.DataFrame | int:
    """Group the rows into `k` clusters by cosine, with spherical k-means.

    The centroids are trained on a sample of up to 128 rows per cluster, or fewer if `memory` does not hold that many.
    Every row then goes to its nearest centroid, a block at a time, so the table may be larger than memory.

    Args:
        data: A frame, a lazy frame, Arrow data, a matrix, a path or an `Index`.
        on: The column of vectors. It can be left out where only one column holds vectors.
        k: The number of clusters. There are fewer only if the table has fewer distinct directions.
        seed: The seed of the sample. The same seed gives the same clusters on any number of threads.
        cluster: The name of the column that numbers the clusters from 0.
        score: The name of the column with each row's cosine to its centroid.
        out: A file or folder to write the result to.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks and spilled rows. By default beside `out`, or in the temporary folder.

    Returns:
        Every row and column in the input's order, plus `cluster` and `score`, which are null for an undefined vector.
        With `out`, the number of rows written.

    Examples:
        >>> import simsearch as ss
        >>> docs = pl.DataFrame({"doc": ["x", "y", "z"], "emb": [[1.0, 0.0], [0.0, 1.0], [0.9, 0.1]]})
        >>> ss.cluster(docs, on="emb", k=2).group_by("cluster", maintain_order=True).agg("doc")["doc"].to_list()
        [['x', 'z'], ['y']]
    """
    k, seed = whole_number("k", k), whole_number("seed", seed, least=0)
    with Job("cluster", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        side = open_side(job, data, on)
        require_unused([score], side.table.schema, option="score")
        require_unused([cluster], [*side.table.schema, score], option="cluster")
        comparison = compare(job, Cosine(), side, side)
        blocks = side.blocks(job, comparison, FIRST)
        job.depends_on(k, seed)
        centroids, undefined = _train(job, side, blocks, k, seed), []

        def columns() -> Iterator[tuple[Block, list[pl.Series]]]:
            tasks = ((block, Task(f"assign-{block.start}", partial(_assign, block, centroids))) for block in blocks)
            with job.progress("Assigning", side.table.rows) as advance:
                for block, part in job.map(tasks, here=side.index is not None):
                    is_undefined = part["row"] < 0
                    undefined.append(int(is_undefined.sum()))
                    advance(len(block))
                    clusters, scores = with_gaps(part["row"], is_undefined), with_gaps(part["score"], is_undefined)
                    yield block.block, [clusters.alias(cluster), scores.alias(score)]

        result = job.deliver_extended(side.table, columns())
        report_undefined(side.type.name, sum(undefined))
        return result
