"""`join`: match each row of one table with similar rows of another."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, get_args

import polars as pl

from simsearch.errors import OptionError, require_choice
from simsearch.index.index import Index
from simsearch.jobs.job import Job
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.measures.base import Measure
from simsearch.measures.plain import Cosine, Dot
from simsearch.pairing.indexed import index_columns, index_frame, index_matches, load_if_index, require_lengths
from simsearch.pairing.layout import How, Layout, Naming
from simsearch.pairing.limit import MAX_PAIRS, PairLimit
from simsearch.pairing.matching import Wanted
from simsearch.pairing.ranking import Ranking, mutual_matches, ranked_matches
from simsearch.pairing.sides import check_sides, open_side
from simsearch.tables.blocks import Columns, Table, column_list
from simsearch.tables.paths import PathLike

DEFAULT_K = 5
_WRITTEN_SHARE = 4  # of the memory budget: one frame of the result on its way to the output


def _per_side(option: str, both: Any, left: Any, right: Any) -> tuple[Any, Any]:
    if both is not None and left is not None and right is not None:
        raise OptionError(f"{option} has no effect beside both left_{option} and right_{option}")
    return both if left is None else left, both if right is None else right


def join(
    left: Any,
    right: Any,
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
    max_pairs: int | None = MAX_PAIRS,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> Any:
    """Match each left row with its best `k` right rows, with all that reach `threshold`, or with the best that do.

    Either side is a frame, a lazy frame, Arrow data, a matrix or a path; the right one may also be an `Index` or the
    path of one, which `where` can filter. The result has both sides' columns, `score` and `rank`, in the order of the
    left rows and then best first. With `out` it is written there, and the number of rows is returned.

    k: 5 by default; 1 with `mutual`; no limit with `threshold`.
    by: compare only rows whose keys are equal, and not null.
    how: "left" also keeps rows without a match; "semi" and "anti" give just the left rows with one, or without.
    mutual: keep a pair only if each row is among the other's best `k`.
    measure: the cosine by default. `Dot()` and a `Projection` are searched directly; any other measure re-ranks each
        row's nearest `candidates`.
    vectors: keep the vector columns.
    max_pairs: a larger result is refused, never cut short.

    >>> import simsearch as ss
    >>> offers = pl.DataFrame({"offer": ["a"], "emb": [[3.0, 4.0]]})
    >>> products = pl.DataFrame({"sku": [7, 8, 9], "emb": [[4.0, -3.0], [6.0, 8.0], [-3.0, -4.0]]})
    >>> ss.join(offers, products, on="emb", k=1).rows(named=True)
    [{'offer': 'a', 'sku': 8, 'score': 1.0, 'rank': 1}]
    """
    require_choice("how", how, get_args(How))
    left_keys, right_keys = (column_list("by", keys) for keys in _per_side("by", by, left_by, right_by))
    if len(left_keys) != len(right_keys):
        raise OptionError(f"both sides need as many `by` columns; found {left_keys} and {right_keys}")
    left_on, right_on = _per_side("on", on, left_on, right_on)
    preferred, right = None, load_if_index(right)
    if isinstance(right, Index):
        own_measure = Dot() if right.metric == "dot" else Cosine()
        measure, preferred = own_measure if measure is None else measure, right.on
    elif where is not None:
        raise OptionError("where applies to an Index on the right; filter a table before joining it")

    k = DEFAULT_K if k is None and threshold is None and not mutual else k
    ranking, limit = Ranking.checked(k, threshold, recall, mutual, measure, candidates), PairLimit(max_pairs)
    if how in ("semi", "anti"):  # one match decides, and no pair is returned
        limit = PairLimit(None)
        if not mutual:
            ranking = replace(ranking, k=1, candidates=None if ranking.reranker is None else ranking.depth)
    if not isinstance(suffix, str):
        raise OptionError(f"suffix should be text; found {suffix!r}")
    naming = Naming(how, vectors, suffix, score, rank)

    with Job("join", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        reading: dict[str, Any] = {"measure": measure, "metric": ranking.metric, "hits_per_row": ranking.depth}
        sides = [queries := open_side(job, left, left_on, preferred=preferred, by=left_keys, name="left", **reading)]
        if isinstance(right, Index) and measure is not None and (mutual or vectors or measure != own_measure):
            require_lengths(right, measure, queries)
            right, right_on = index_frame(right, where)  # more than an index answers, so its rows serve as a table
        table: Table
        if isinstance(right, Index):
            snapshot, wanted = right.snapshot, Wanted(ranking.k, ranking.threshold)
            table, right_on = index_columns(snapshot), None
            found = index_matches(job, queries, snapshot, wanted, limit, snapshot.passing(where), right_keys)
        else:
            reading["hits_per_row"] = ranking.depth if mutual else None
            right = queries.again(left, right_on) if right is left else right
            corpus = open_side(job, right, right_on, by=right_keys, name="right", whole=recall < 1, **reading)
            sides.append(corpus)
            check_sides(queries, corpus)
            table, right_on = corpus.table, corpus.on
            found = (mutual_matches if mutual else ranked_matches)(job, queries, corpus, ranking, limit)
        layout = Layout(naming, queries, table, right_on, right_keys)
        most_bytes = None if out is None else job.memory // _WRITTEN_SHARE
        reported = ((block, hits._replace(score=ranking.signed(hits.score))) for block, hits in found)
        result = job.deliver(frame for block, hits in reported for frame in layout.frames(block, hits, most_bytes))
        for side in sides:
            side.report_undefined()
        return result
