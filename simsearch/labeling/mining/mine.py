"""Hard negatives for training."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Literal, Unpack, overload

import numpy as np
import polars as pl

from simsearch.errors import Option, OptionError, require_choice
from simsearch.index.as_table import as_index
from simsearch.jobs.job import Job, JobOptions
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.criteria import Bounds, Choice
from simsearch.labeling.mining.listed import open_pairs, read_pairs
from simsearch.labeling.mining.negatives import hardest_negatives
from simsearch.labeling.mining.positives import ClassPositives, Copies, ListedPositives, Positives
from simsearch.labeling.mining.records import Records
from simsearch.labeling.mining.tuples import as_pairs, as_triplets, row_count
from simsearch.measures.base import Measure
from simsearch.measures.plain import Dot
from simsearch.options import DEFAULT_MEMORY, finite_number
from simsearch.pairing.partitioned import PartitionedSearch
from simsearch.pairing.sides import Data, compare, open_side, source_of
from simsearch.search.comparison import check_measure
from simsearch.search.driver import DEFAULT_LIMIT, ResultLimit
from simsearch.search.hits import Hits
from simsearch.search.training import check_recall
from simsearch.tables.blocks import Columns, column_list
from simsearch.tables.inputs import TableLike
from simsearch.tables.store import PathLike

COPY_THRESHOLD = 0.999999  # a cosine of 1, within its stated error
_NAMED_ANCHORS = 5


class MiningOptions(JobOptions, total=False):
    on: str | None
    id: str | None
    label: str | None
    text: str | None
    by: Columns
    n: int
    output: Literal["triplets", "pairs"]
    details: bool
    min_score: float | None
    max_score: float | None
    margin: float | None
    relative_margin: float | None
    skip: int
    sample_from: int | None
    seed: int
    copy_threshold: float
    positive_columns: tuple[str, str] | None
    anchor_on: str | None
    corpus_on: str | None
    anchor_id: str | None
    corpus_id: str | None
    anchor_label: str | None
    corpus_label: str | None
    anchor_text: str | None
    corpus_text: str | None
    measure: Measure | None
    recall: float
    max_pairs: int | None


@overload
def mine_negatives(
    anchors: Data,
    corpus: Data | None = None,
    positives: TableLike | None = None,
    *,
    out: None = None,
    **options: Unpack[MiningOptions],
) -> pl.DataFrame: ...
@overload
def mine_negatives(
    anchors: Data,
    corpus: Data | None = None,
    positives: TableLike | None = None,
    *,
    out: PathLike,
    **options: Unpack[MiningOptions],
) -> int: ...
def mine_negatives(
    anchors: Data,
    corpus: Data | None = None,
    positives: TableLike | None = None,
    *,
    on: str | None = None,
    id: str | None = None,
    label: str | None = None,
    text: str | None = None,
    by: Columns = None,
    n: int = 3,
    output: Literal["triplets", "pairs"] = "triplets",
    details: bool = False,
    min_score: float | None = None,
    max_score: float | None = None,
    margin: float | None = None,
    relative_margin: float | None = None,
    skip: int = 0,
    sample_from: int | None = None,
    seed: int = 0,
    copy_threshold: float = COPY_THRESHOLD,
    positive_columns: tuple[str, str] | None = None,
    anchor_on: str | None = None,
    corpus_on: str | None = None,
    anchor_id: str | None = None,
    corpus_id: str | None = None,
    anchor_label: str | None = None,
    corpus_label: str | None = None,
    anchor_text: str | None = None,
    corpus_text: str | None = None,
    measure: Measure | None = None,
    recall: float = 1.0,
    max_pairs: int | None = DEFAULT_LIMIT,
    out: PathLike | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: Executor | None = None,
    work_dir: PathLike | None = None,
) -> pl.DataFrame | int:
    """Find each anchor's `n` closest corpus rows that are not its positives, copies of them, or copies of itself.

    The search goes as deep as it has to. Anchors that still fall short, or have no positive, are named in a warning.

    Args:
        anchors: A frame, a lazy frame, Arrow data, a matrix, a path or an `Index`.
        corpus: The same. By default the anchors are their own corpus.
        positives: A table of anchor ids and corpus ids, every row of which is a match.
        on: The column of vectors. It can be left out where only one column holds vectors.
        id: The column of unique ids. Row numbers by default, or an index's own ids.
        label: A class column, in place of `positives`. Every corpus row of an anchor's class is a positive, and the
            result shows the nearest. A row without a class is never a negative.
        text: A text column. The result then has texts in place of ids and no scores, which is the table that
            sentence-transformers trains on.
        by: Key columns of both sides. An anchor is compared only with rows that have equal keys.
        n: The number of negatives for each anchor.
        output: "triplets" has each positive with each negative. "pairs" has each of them once, labelled 1 or 0.
        details: With `text`, keep the ids and scores too.
        min_score: The least score of a negative, inclusive.
        max_score: The greatest score of a negative, inclusive.
        margin: How much worse a negative must score than the weakest positive that is shown for its anchor.
        relative_margin: The same, as a share of that positive's score: 5% is 0.05.
        skip: How many of the hardest negatives to pass over, since they may be matches that nobody labelled.
        sample_from: Draw the `n` at random from this many of the hardest, after `skip`.
        seed: The seed of that draw.
        copy_threshold: The cosine from which two rows are copies. Under a distance, only equal vectors are. Rows with
            the same `text` are copies too.
        positive_columns: The two id columns of `positives`. By default they have the names of the two sides' id
            columns, or are `anchor` and `positive`.
        anchor_on: `on` for the anchors alone.
        corpus_on: `on` for the corpus alone.
        anchor_id: `id` for the anchors alone.
        corpus_id: `id` for the corpus alone.
        anchor_label: `label` for the anchors alone.
        corpus_label: `label` for the corpus alone.
        anchor_text: `text` for the anchors alone.
        corpus_text: `text` for the corpus alone.
        measure: Any measure with one score for two vectors; the cosine by default. The anchor is its first operand.
        recall: Below 1, the share of the closest rows to find. Large jobs then compare only nearby rows.
        max_pairs: Without `out`, a result of more rows is refused. None is no limit.
        out: A file or folder to write the result to.
        memory: The working memory of a task, as a size such as "4GB" or a number of bytes.
        executor: Where to run the tasks, such as a Dask client's executor. By default they run in this process.
        work_dir: Where to keep finished tasks and spilled rows. By default beside `out`, or in the temporary folder.

    Returns:
        Triplets have `anchor`, `positive`, `negative`, `positive_score` and `negative_score`. Pairs have `anchor`,
        `candidate`, `label` and `score`. With `out`, the number of rows written.

    Examples:
        >>> queries = pl.DataFrame({"id": ["q"], "emb": [[1.0, 0.0]]})
        >>> products = pl.DataFrame({"id": ["a", "b", "c"], "emb": [[4.0, 3.0], [3.0, 4.0], [0.0, 1.0]]})
        >>> known = pl.DataFrame({"anchor": ["q"], "positive": ["a"]})
        >>> mine_negatives(queries, products, known, on="emb", id="id", n=2)[:, :3].rows()
        [('q', 'a', 'b'), ('q', 'a', 'c')]
    """
    require_choice("output", output, ("triplets", "pairs"))
    choice = Choice(n, skip, n if sample_from is None else sample_from, seed)
    bounds = Bounds(min_score, max_score, margin, relative_margin)
    if not 0 < finite_number("copy_threshold", copy_threshold) <= 1:
        raise OptionError(Option("copy_threshold"), f" must be above 0 and at most 1; found {copy_threshold!r}")
    index = as_index(corpus)
    measure = Dot() if measure is None and index is not None and index.metric == "dot" else check_measure(measure)
    recall, limit = check_recall(recall), ResultLimit(max_pairs if out is None else None)
    labels, texts = (anchor_label or label, corpus_label or label), (anchor_text or text, corpus_text or text)
    for option, names in (("label", labels), ("text", texts)):
        if any(names) and not all(names):
            raise OptionError(
                f"both sides need a {option} column: give {option}=, or anchor_{option} and corpus_{option}"
            )
    if any(labels) == (positives is not None):
        raise OptionError(
            "give either a table as ",
            Option("positives="),
            " or a class column as ",
            Option("label="),
            ", and not both",
        )

    with Job("mine_negatives", out=out, memory=memory, executor=executor, work_dir=work_dir) as job:
        anchor_on, corpus_on, ids = anchor_on or on, corpus_on or on, [anchor_id or id, corpus_id or id]
        ours, is_one_table = source_of(anchors, anchor_on), corpus is None or corpus is anchors
        theirs = ours if corpus is None or is_one_table else source_of(corpus if index is None else index, corpus_on)
        ids, keys = [ours.ids(ids[0]), theirs.ids(ids[1])], column_list("by", by)
        ours.meet(keys, theirs, keys)
        if labels[0] and labels[1]:
            ours.meet([labels[0]], theirs, [labels[1]])
        listed = None if positives is None else open_pairs(positives, positive_columns, [ours, theirs], ids)
        left = open_side(job, ours, anchor_on, by, name="anchors", preferred=None if index is None else index.on)
        if is_one_table:  # which may be a stream, and so is not read again
            theirs, corpus_on = source_of(left.table, None), corpus_on or left.on
        right = open_side(job, theirs, corpus_on, by, name="corpus")
        comparison = compare(job, measure, left, right)
        bounds.check(comparison)
        sides = Records(left, ids[0], labels[0], texts[0]), Records(right, ids[1], labels[1], texts[1])
        search = PartitionedSearch(job, comparison, left, right, recall, hits_per_row=2 * choice.depth)
        job.depends_on(choice.depth, bounds, labels, texts, copy_threshold, recall)
        copies = Copies(search, *sides, copy_threshold)
        known: Positives
        known = ClassPositives(copies) if listed is None else ListedPositives(copies, *read_pairs(listed, *sides))
        if not keys and bounds == Bounds(None, None, None, None):
            limit.require_room(known.expected_rows(choice.n, choice.skip) // 2)  # half allows for copies and nulls
        has_enough = np.zeros(left.table.rows, bool)

        def mined() -> Iterator[tuple[Hits, Hits]]:
            for block, hits in hardest_negatives(known, bounds, choice.depth):
                negatives = choice.apply(hits._replace(query=hits.query + block.start))
                has_enough[negatives.query[negatives.ranks() == choice.n]] = True
                first, stop = np.searchsorted(known.shown.query, [block.start, block.start + len(block)])
                shown = known.shown.take(slice(first, stop))
                limit.add(row_count(output, shown, negatives))
                yield (
                    shown._replace(score=comparison.scores(shown.score)),
                    negatives._replace(score=comparison.scores(negatives.score)),
                )

        shape = as_triplets if output == "triplets" else as_pairs
        result = job.deliver(shape(*sides, *found, details=details) for found in job.counted_first(mined()))
    search.report_undefined()
    has_positive = np.bincount(known.shown.query, minlength=left.table.rows) > 0
    _warn(sides[0].ids, ~has_positive, "no usable positive, and no rows in the result", "skipped_anchors")
    _warn(sides[0].ids, has_positive & ~has_enough, f"fewer than {choice.n} negatives", "short_anchors")
    return result


def _warn(anchor_ids: pl.Series, chosen: Array, fault: str, attribute: str) -> None:
    if len(ids := anchor_ids.filter(pl.Series(chosen))):
        named = ", ".join(map(repr, ids.head(_NAMED_ANCHORS))) + ", ..." * (len(ids) > _NAMED_ANCHORS)
        counted = f"{len(ids):,} of {len(chosen):,} anchors {'has' if len(ids) == 1 else 'have'}"
        logging.getLogger("simsearch").warning("%s %s: %s", counted, fault, named, extra={attribute: ids})
