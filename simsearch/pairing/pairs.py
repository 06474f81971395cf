"""`pairs`: similar rows within one table."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from typing import Unpack, overload

import numpy as np
import polars as pl

from simsearch.errors import OptionError, require_columns, require_unused
from simsearch.jobs.job import Job
from simsearch.jobs.sorting import sorted_frames
from simsearch.measures.base import Measure
from simsearch.options import DEFAULT_MEMORY
from simsearch.pairing.ranking import RankedSearch, Ranking, RankingOptions
from simsearch.pairing.sides import Data, VectorBlock, ids_at, open_side, source_of
from simsearch.search.driver import DEFAULT_LIMIT, ResultLimit
from simsearch.search.hits import Hits
from simsearch.tables.blocks import Columns, column_list
from simsearch.tables.store import PathLike


def _unordered(block: VectorBlock, hits: Hits, table_rows: int) -> pl.DataFrame:
    ends = hits.query + block.start, hits.row
    a, b = (end(*ends).astype(np.min_scalar_type(table_rows)) for end in (np.minimum, np.maximum))  # sorts faster
    return pl.DataFrame({"cost": -hits.score, "a": a, "b": b})


def _each_once(frames: Iterable[pl.DataFrame], mutual: bool, limit: ResultLimit) -> Iterator[pl.DataFrame]:
    """Drop the repeats of pairs that both rows found, or under `mutual` keep only those. Sorting put them together."""
    for frame in frames:
        a, b = frame["a"].to_numpy(), frame["b"].to_numpy()
        is_second = np.zeros(len(a), bool)
        is_second[1:] = (a[1:] == a[:-1]) & (b[1:] == b[:-1])
        kept = frame[np.flatnonzero(is_second == mutual)]
        limit.add(kept.height)
        yield kept


class PairsOptions(RankingOptions, total=False):
    id: str | None
    columns: Columns


@overload
def pairs(data: Data, on: str | None = None, *, out: None = None, **options: Unpack[PairsOptions]) -> pl.DataFrame: ...
@overload
def pairs(data: Data, on: str | None = None, *, out: PathLike, **options: Unpack[PairsOptions]) -> int: ...
def pairs(
    data: Data,
    on: str | None = None,
    *,
    k: int | None = None,
    threshold: float | None = None,
    id: str | None = None,
    columns: Columns = None,
    by: Columns = None,
    mutual: bool = False,
    measure: Measure | None = None,
    candidates: int | None = None,
    recall: float = 1.0,
    score: str = "score",
    max_pairs: int | None = DEFAULT_LIMIT,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> pl.DataFrame | int:
    """Find the similar rows within one table, and list each pair once.

    Args:
        data: A frame, a lazy frame, Arrow data, a matrix, a path or an `Index`.
        on: The column of vectors. It can be left out where only one column holds vectors.
        k: List a pair if either row is among the other's best `k`. Give this, `threshold` or both.
        threshold: The least score that counts as a match, inclusive. For a distance, the greatest.
        id: A column of unique ids. Row numbers by default.
        columns: Further columns to return for both rows, with `_a` and `_b` added to their names.
        by: Key columns. Only rows with equal keys are compared, and a missing key equals nothing.
        mutual: List a pair only if both rows are among the other's best `k`, which then defaults to 1.
        measure: Any measure with one score for two vectors; the cosine by default. The earlier row is its first
            operand.
        candidates: Score only this many of each row's nearest, as in `join`. By default the search is exact.
        recall: Below 1, the share of the exact pairs to find. Large jobs then compare only nearby rows.
        score: The name of the score column.
        max_pairs: A larger result is refused, never cut short, as in `join`. None is no limit.
        out: A file or folder to write the result to.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks and spilled rows. By default beside `out`, or in the temporary folder.

    Returns:
        `id_a` (the earlier row), `id_b` and `score`, best first. With `out`, the number of rows written.

    Examples:
        >>> import simsearch as ss
        >>> items = pl.DataFrame({"sku": ["x", "y", "z"], "emb": [[3.0, 4.0], [4.0, -3.0], [6.0, 8.0]]})
        >>> ss.pairs(items, on="emb", threshold=0.9, id="sku").rows(named=True)
        [{'id_a': 'x', 'id_b': 'z', 'score': 1.0}]
    """
    ranking = Ranking.checked(k, threshold, mutual, measure, candidates, recall)
    if ranking.k is None and threshold is None:
        raise OptionError("pairs needs k, threshold or both")
    extra = list(dict.fromkeys(column_list("columns", columns)))
    names = ["id_a", "id_b"]
    for name in extra:
        require_unused([f"{name}_a"], names, "leave it out of columns, or rename it")
        names += [f"{name}_a", f"{name}_b"]
    require_unused([score], names, option="score")

    with Job("pairs", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        source = source_of(data, on)
        id, side = source.ids(id), open_side(job, source, on, by)
        require_columns(extra, side.table.schema)
        ids, search = side.read_ids(id), RankedSearch(job, ranking, side, side)
        final_limit = ResultLimit(max_pairs, pair_bytes=2 * side.gathered_bytes(extra) if out is None else 0)
        is_half = ranking.k is None and candidates is None  # a threshold alone needs only half of the comparisons
        one_way_limit = ResultLimit(max_pairs, slack=2)  # both rows may find a pair
        found = search.earlier(final_limit) if is_half else search.others(one_way_limit)
        ordered = sorted_frames(job, (_unordered(*each, side.table.rows) for each in found), ["cost", "a", "b"])

        def named(frame: pl.DataFrame) -> pl.DataFrame:
            rows = np.concatenate([frame["a"].to_numpy(), frame["b"].to_numpy()], dtype=np.int64)
            both = [ids_at(ids, rows), *side.table.take(rows, extra)]
            halves = (half for column in both for half in (column[: frame.height], column[frame.height :]))
            scores = pl.Series(search.comparison.scores(-frame["cost"].to_numpy()))
            return pl.DataFrame([*map(pl.Series.alias, halves, names), scores.alias(score)])

        most_rows = max(1, job.memory // (16 * max(1, side.table.row_bytes))) if extra and out else 1 << 62
        unique = ordered if is_half else _each_once(ordered, ranking.mutual, final_limit)
        parts = (frame.slice(start, most_rows) for frame in unique for start in range(0, frame.height or 1, most_rows))
        result = job.deliver(map(named, parts))
        search.report_undefined()
        return result
