"""`join`: match each row of one table with similar rows of another."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Unpack, get_args, overload

import polars as pl

from simsearch.errors import Option, OptionError, require_choice
from simsearch.index.as_table import as_index
from simsearch.jobs.job import Job
from simsearch.measures.base import Measure
from simsearch.measures.plain import Dot
from simsearch.options import DEFAULT_MEMORY
from simsearch.pairing.join_columns import How, JoinColumns, Naming
from simsearch.pairing.ranking import RankedSearch, Ranking, RankingOptions
from simsearch.pairing.sides import Data, open_side, per_side, source_of
from simsearch.search.driver import DEFAULT_LIMIT, ResultLimit
from simsearch.tables.blocks import Columns, column_list
from simsearch.tables.store import PathLike

DEFAULT_K = 5
_WRITTEN_SHARE = 4  # of the memory budget: one frame of the result on its way to the output


class JoinOptions(RankingOptions, total=False):
    left_on: str | None
    right_on: str | None
    left_by: Columns
    right_by: Columns
    how: How
    where: pl.Expr | None
    vectors: bool
    suffix: str
    rank: str | None


@overload
def join(
    left: Data, right: Data, on: str | None = None, *, out: None = None, **options: Unpack[JoinOptions]
) -> pl.DataFrame: ...
@overload
def join(left: Data, right: Data, on: str | None = None, *, out: PathLike, **options: Unpack[JoinOptions]) -> int: ...
def join(
    left: Data,
    right: Data,
    on: str | None = None,
    *,
    left_on: str | None = None,
    right_on: str | None = None,
    k: int | None = None,
    threshold: float | None = None,
    by: Columns = None,
    left_by: Columns = None,
    right_by: Columns = None,
    how: How = "inner",
    mutual: bool = False,
    where: pl.Expr | None = None,
    measure: Measure | None = None,
    candidates: int | None = None,
    recall: float = 1.0,
    vectors: bool = False,
    suffix: str = "_right",
    score: str = "score",
    rank: str | None = "rank",
    max_pairs: int | None = DEFAULT_LIMIT,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> pl.DataFrame | int:
    """Match each left row with the most similar right rows.

    Args:
        left: A frame, a lazy frame, Arrow data, a matrix, a path or an `Index`.
        right: The same. An `Index` is searched as it was built, with its own metric and recall.
        on: The column of vectors on both sides. It can be left out where only one column holds vectors.
        left_on: The left column of vectors, if the two names differ.
        right_on: The right column of vectors.
        k: The most matches for a left row. The default is 5; or 1 with `mutual`; or no limit with `threshold`.
        threshold: The least score that counts as a match, inclusive. For a distance, the greatest.
        by: Key columns. Only rows with equal keys are compared, and a missing key equals nothing.
        left_by: The left key columns, if their names differ.
        right_by: The right key columns.
        how: "inner" gives the matches. "left" also keeps the left rows without one. "semi" and "anti" give just the
            left rows that have a match, or have none, with all their columns.
        mutual: Keep a pair only if each row is among the other's best `k`.
        where: A filter on the columns of an `Index` on the right.
        measure: Any measure with one score for two vectors; the cosine by default. The left row is its first operand.
        candidates: Score only this many of each row's nearest by cosine (by Euclidean distance, for `Euclidean` and
            `Manhattan`). This speeds up a slow measure, and can miss matches. By default the search is exact.
        recall: Below 1, the share of the exact matches to find. Large jobs then compare only nearby rows.
        vectors: Keep the columns of vectors in the result.
        suffix: Added to the name of a right column that the left side has too.
        score: The name of the score column.
        rank: The name of the column that numbers each row's matches from 1. None leaves it out.
        max_pairs: A larger result is refused, never cut short. None is no limit. Without `out`, a result is also
            refused once it takes 64 bytes times this number, or 3.2 GB if that is more.
        out: A file or folder to write the result to.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks and spilled rows. By default beside `out`, or in the temporary folder.

    Returns:
        Both sides' columns, `score` and `rank`, in the order of the left rows and then best first. With `out`, the
        number of rows written.

    Examples:
        >>> import simsearch as ss
        >>> offers = pl.DataFrame({"offer": ["a"], "emb": [[3.0, 4.0]]})
        >>> products = pl.DataFrame({"sku": [7, 8, 9], "emb": [[4.0, -3.0], [6.0, 8.0], [-3.0, -4.0]]})
        >>> ss.join(offers, products, on="emb", k=1).rows(named=True)
        [{'offer': 'a', 'sku': 8, 'score': 1.0, 'rank': 1}]
    """
    require_choice("how", how, get_args(How))
    left_keys, right_keys = (column_list("by", keys) for keys in per_side("by", by, left_by, right_by))
    if len(left_keys) != len(right_keys):
        raise OptionError(f"both sides need as many `by` columns; found {left_keys} and {right_keys}")
    if not isinstance(suffix, str):
        raise OptionError(Option("suffix"), f" should be text; found {suffix!r}")
    left_on, right_on = per_side("on", on, left_on, right_on)
    index = as_index(right)
    if index is not None and index.metric == "dot" and measure is None:
        measure = Dot()
    k = DEFAULT_K if k is None and threshold is None and not mutual else k
    ranking = Ranking.checked(k, threshold, mutual, measure, candidates, recall)
    returns_pairs = how in ("inner", "left")
    if not returns_pairs and not mutual:
        ranking = replace(ranking, k=1)  # one match decides

    with Job("join", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        queries = source_of(left, left_on)
        corpus = None  # one object on both sides is opened once, since it may be a stream
        if right is not left or index is not None:
            corpus = source_of(right if index is None else index, right_on, where)
            queries.meet(left_keys, corpus, right_keys)
        ours = open_side(job, queries, left_on, left_keys, name="left", preferred=None if index is None else index.on)
        theirs = open_side(job, corpus or source_of(ours.table, None, where), right_on, right_keys, name="right")
        search = RankedSearch(job, ranking, ours, theirs)
        columns = JoinColumns(Naming(how, vectors, suffix, score, rank), ours, theirs)
        limit = ResultLimit(max_pairs, pair_bytes=columns.pair_bytes if out is None else 0)
        most_bytes = None if out is None else job.memory // _WRITTEN_SHARE
        result = job.deliver(
            frame
            for block, hits in job.counted_first(search.across(limit if returns_pairs else ResultLimit(None)))
            for frame in columns.frames(block, hits._replace(score=search.comparison.scores(hits.score)), most_bytes)
        )
        search.report_undefined()
        return result
