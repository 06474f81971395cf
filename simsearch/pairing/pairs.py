"""`pairs`: similar rows within one table."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import OptionError, require_columns, require_unused
from simsearch.jobs.job import Job
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.jobs.sorting import sorted_frames
from simsearch.measures.base import Measure
from simsearch.pairing.limit import MAX_PAIRS, PairLimit
from simsearch.pairing.ranking import Ranking, ranked_matches
from simsearch.pairing.sides import VectorBlock, ids_at, open_side, read_ids
from simsearch.search.hits import Hits
from simsearch.tables.blocks import Columns, column_list
from simsearch.tables.paths import PathLike


def _unordered(block: VectorBlock, hits: Hits, table_rows: int) -> pl.DataFrame:
    ends = hits.query + block.start, hits.row
    a, b = (end(*ends).astype(np.min_scalar_type(table_rows)) for end in (np.minimum, np.maximum))  # sorts faster
    return pl.DataFrame({"cost": -hits.score, "a": a, "b": b})


def _each_once(frames: Iterable[pl.DataFrame], mutual: bool, limit: PairLimit) -> Iterator[pl.DataFrame]:
    """A pair that both its rows found has one score, so sorting made the two neighbours. Keep one of them."""
    for frame in frames:
        a, b = frame["a"].to_numpy(), frame["b"].to_numpy()
        is_second = np.zeros(len(a), bool)
        is_second[1:] = (a[1:] == a[:-1]) & (b[1:] == b[:-1])
        kept = frame[np.flatnonzero(is_second == mutual)]
        limit.add(kept.height)
        yield kept


def pairs(
    data: Any,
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
    max_pairs: int | None = MAX_PAIRS,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> Any:
    """Return each row with its best `k` other rows, with all that reach `threshold`, or with the best that do.

    Each pair is listed once, best first, as `id_a` (the earlier row), `id_b` and `score`. Ids default to row numbers.
    `columns` adds those columns of both rows, ending in `_a` and `_b`. The other options are those of `join`.

    >>> import simsearch as ss
    >>> items = pl.DataFrame({"sku": ["x", "y", "z"], "emb": [[3.0, 4.0], [4.0, -3.0], [6.0, 8.0]]})
    >>> ss.pairs(items, on="emb", threshold=0.9, id="sku").rows(named=True)
    [{'id_a': 'x', 'id_b': 'z', 'score': 1.0}]
    """
    ranking = Ranking.checked(k, threshold, recall, mutual, measure, candidates)
    if ranking.k is None and threshold is None:
        raise OptionError("pairs needs k, threshold or both")
    extra = list(dict.fromkeys(column_list("columns", columns)))
    names = ["id_a", "id_b"]
    for name in extra:
        require_unused([f"{name}_a"], names, "leave it out of columns, or rename it")
        names += [f"{name}_a", f"{name}_b"]
    require_unused([score], names, "choose another with score=")

    with Job("pairs", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        side = open_side(
            job, data, on, measure=measure, metric=ranking.metric, by=by, hits_per_row=ranking.depth, whole=recall < 1
        )
        require_columns(extra, side.table.schema)
        ids = read_ids(side.table, id)
        is_half = ranking.depth is None  # a threshold alone needs only half of the comparisons
        limit = PairLimit(None if mutual else max_pairs, slack=1 if is_half else 2)
        found = ranked_matches(job, side, side.twin(), ranking, limit, "earlier" if is_half else "others")
        ordered = sorted_frames(job, (_unordered(*each, side.table.rows) for each in found), ["cost", "a", "b"])

        def named(frame: pl.DataFrame) -> pl.DataFrame:
            rows = np.concatenate([frame["a"].to_numpy(), frame["b"].to_numpy()], dtype=np.int64)
            both = [ids_at(ids, rows), *side.table.take(rows, extra)]
            halves = (half for column in both for half in (column[: frame.height], column[frame.height :]))
            scores = pl.Series(ranking.signed(-frame["cost"].to_numpy()))
            return pl.DataFrame([*map(pl.Series.alias, halves, names), scores.alias(score)])

        most_rows = max(1, job.memory // (16 * max(1, side.table.row_bytes))) if extra and out else 1 << 62
        unique = ordered if is_half else _each_once(ordered, ranking.mutual, PairLimit(max_pairs))
        parts = (frame.slice(start, most_rows) for frame in unique for start in range(0, frame.height or 1, most_rows))
        result = job.deliver(map(named, parts))
        side.report_undefined()
        return result
