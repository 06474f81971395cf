"""`join`, `pairs`, `dedupe` and `cluster`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import typer
from typer import Argument, Option

import simsearch as ss
from simsearch.cli.declare import (
    JOB,
    By,
    File,
    Id,
    K,
    MaxPairs,
    Measure,
    NewScore,
    On,
    Recall,
    Threshold,
    Where,
    column_option,
    columns_option,
    command,
    given,
)
from simsearch.cli.scoring import open_measure
from simsearch.errors import OptionError

if TYPE_CHECKING:
    from simsearch.cli.run import Run

commands = typer.Typer()

Candidates: TypeAlias = Annotated[
    int | None, Option(metavar="N", help="Score only this many of each row's nearest by cosine.")
]
Mutual: TypeAlias = Annotated[bool, Option("--mutual", help="Keep a pair only if each is among the other's best k.")]


def _measure(name: str | None) -> Any:
    return None if name is None else open_measure(name)


@command(commands, "join left.parquet right.parquet --on emb -k 5 -o matches.parquet", JOB)
def join(
    run: "Run",
    left: Annotated[str, Argument(metavar="LEFT", help="The rows to find matches for.")],
    right: Annotated[str, Argument(metavar="RIGHT", help="The rows to search: a table or an index.")],
    on: On = None,
    left_on: Annotated[str | None, column_option("The left side's vectors, if the names differ.")] = None,
    right_on: Annotated[str | None, column_option("The right side's vectors.")] = None,
    k: K = None,
    threshold: Threshold = None,
    by: By = None,
    left_by: Annotated[list[str] | None, columns_option("The left side's keys, if the names differ.")] = None,
    right_by: Annotated[list[str] | None, columns_option("The right side's keys.")] = None,
    how: Annotated[
        Literal["inner", "left", "semi", "anti"],
        Option(case_sensitive=False, metavar="KIND", help="inner, left, semi (rows with a match) or anti (without)."),
    ] = "inner",
    mutual: Mutual = False,
    where: Where = None,
    measure: Measure = None,
    candidates: Candidates = None,
    recall: Recall = 1.0,
    vectors: Annotated[bool, Option("--vectors", help="Keep the vector columns.")] = False,
    suffix: Annotated[str, Option(metavar="TEXT", help="Ends a right name that the left has too.")] = "_right",
    score: NewScore = "score",
    rank: Annotated[str, Option("--rank", metavar="NAME", help="What to call the rank column.")] = "rank",
    max_pairs: MaxPairs = None,
) -> None:
    """Match each left row with its most similar right rows: the best 5, unless told otherwise."""
    queries = run.read(left)
    corpus = run.read_index(right) if run.is_index(right) else run.read(right)
    left_keys, right_keys = run.columns(left_by or by, queries.schema), run.columns(right_by or by, corpus.schema)
    if where is not None and not run.is_index(right):
        raise OptionError("--where filters an index; build one from the right side with `simsearch index build`")
    options = given(left_on=left_on or on, right_on=right_on or on, where=run.condition(where, corpus.schema))
    options |= given(left_by=left_keys, right_by=right_keys, measure=_measure(measure), max_pairs=max_pairs)
    options |= given(k=k, threshold=threshold, how=how, mutual=mutual, candidates=candidates, recall=recall)
    options |= given(vectors=vectors, suffix=suffix, score=score, rank=rank)
    run.deliver_job(partial(ss.join, queries, corpus, **options))


@command(commands, "pairs products.parquet --on emb --id sku --threshold 0.9 -o pairs.parquet", JOB)
def pairs(
    run: "Run",
    file: File,
    on: On = None,
    id: Id = None,
    k: K = None,
    threshold: Threshold = None,
    columns: Annotated[list[str] | None, columns_option("Add these columns of both rows.")] = None,
    by: By = None,
    mutual: Mutual = False,
    measure: Measure = None,
    candidates: Candidates = None,
    recall: Recall = 1.0,
    score: NewScore = "score",
    max_pairs: MaxPairs = None,
) -> None:
    """List the similar rows within one table, each pair once."""
    data = run.read(file)
    options = given(on=on, id=id, by=run.columns(by, data.schema), columns=run.columns(columns, data.schema))
    options |= given(k=k, threshold=threshold, mutual=mutual, measure=_measure(measure), candidates=candidates)
    options |= given(recall=recall, score=score, max_pairs=max_pairs)
    run.deliver_job(partial(ss.pairs, data, **options))


@command(commands, "dedupe docs.parquet --on emb --id doc --threshold 0.95 -o marked.parquet", JOB)
def dedupe(
    run: "Run",
    file: File,
    threshold: Annotated[float, Option(metavar="SCORE", help="The least score of a duplicate, inclusive.")],
    on: On = None,
    id: Id = None,
    by: By = None,
    order_by: Annotated[list[str] | None, columns_option("Rows that sort first survive.")] = None,
    descending: Annotated[bool, Option("--descending", help="Reverse that order.")] = False,
    components: Annotated[bool, Option("--components", help="Group all rows that a chain of matches links.")] = False,
    against: Annotated[str | None, Option(metavar="INDEX", help="Earlier rows, which count as kept.")] = None,
    against_by: Annotated[list[str] | None, columns_option("That index's keys, if the names differ.")] = None,
    measure: Measure = None,
    recall: Recall = 1.0,
    duplicate_of: Annotated[str, Option(metavar="NAME", help="What to call that column.")] = "duplicate_of",
    score: NewScore = "score",
    max_pairs: MaxPairs = None,
) -> None:
    """Mark each row that repeats an earlier one. Rows with no duplicate_of are the ones to keep."""
    data = run.read(file)
    options = given(on=on, id=id, by=run.columns(by, data.schema), against_by=against_by)
    if against is not None:
        history = run.read_index(against)
        options |= given(against=history, against_by=run.columns(against_by or by, history.schema))
    options |= given(order_by=run.columns(order_by, data.schema), descending=descending)
    options |= given(components=components, recall=recall)
    options |= given(measure=_measure(measure), duplicate_of=duplicate_of, score=score, max_pairs=max_pairs)
    run.deliver_job(partial(ss.dedupe, data, threshold=threshold, **options))


@command(commands, "cluster docs.parquet --on emb -k 1000 -o clustered.parquet", JOB)
def cluster(
    run: "Run",
    file: File,
    k: Annotated[int, Option("-k", metavar="N", help="The number of clusters.")],
    on: On = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of the training sample.")] = 0,
    cluster: Annotated[str, Option(metavar="NAME", help="What to call the cluster column.")] = "cluster",
    score: NewScore = "score",
) -> None:
    """Group the rows into clusters by cosine, and give each its cluster and its cosine to the centroid."""
    run.deliver_job(partial(ss.cluster, run.read(file), on, k=k, seed=seed, cluster=cluster, score=score))
