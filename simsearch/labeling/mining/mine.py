"""Hard negatives for training."""

import logging
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import polars as pl

from simsearch.errors import OptionError, require_choice
from simsearch.jobs.job import Job
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.labeling.mining.classes import ClassPositives
from simsearch.labeling.mining.criteria import Bounds, Choice
from simsearch.labeling.mining.listed import ListedPositives, read_pairs
from simsearch.labeling.mining.negatives import Hunt
from simsearch.labeling.mining.positives import Positives
from simsearch.labeling.mining.records import Anchors, Records
from simsearch.labeling.mining.tuples import as_pairs, as_triplets
from simsearch.measures.learned import Projection
from simsearch.options import finite_number
from simsearch.pairing.sides import check_sides, open_side
from simsearch.progress import progress
from simsearch.search.hits import Hits
from simsearch.search.training import check_recall
from simsearch.tables.paths import PathLike

COPY_THRESHOLD = 0.999999  # a cosine of 1, within its stated error
_NAMED_ANCHORS = 5


def mine_negatives(
    anchors: Any,
    corpus: Any = None,
    positives: Any = None,
    *,
    on: str | None = None,
    id: str | None = None,
    label: str | None = None,
    text: str | None = None,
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
    measure: Projection | None = None,
    recall: float = 1.0,
    memory: int | str = DEFAULT_MEMORY,
    out: PathLike | None = None,
) -> Any:
    """Find each anchor's `n` closest corpus rows that are not its positives, copies of them, or copies of itself.

    The search goes as deep as it has to. Anchors that still fall short, or have no positive, are named in a warning.
    Each table is a frame, a lazy frame, anything that exports Arrow, or a path; without `corpus`, the anchors serve.

    Args:
        positives: A table of anchor ids and corpus ids, in columns `anchor` and `positive`, or in `positive_columns`.
        label: A class column, in place of `positives`. The result shows each anchor's nearest row of its own class.
        text: Gives texts in place of ids, and no scores, which is the table that sentence-transformers trains on.
        output: "triplets" has each positive with each negative. "pairs" has each of them once, labelled 1 or 0.
        details: With `text`, keep the ids and scores too.
        min_score, max_score: Inclusive bounds on a negative's cosine.
        margin, relative_margin: How far a negative must be below the weakest positive: as a score, or a share of it.
        skip: How many of the hardest negatives to pass over, since they may be matches that nobody labelled.
        sample_from: Draw the `n` at random, by `seed`, from this many of the hardest.
        copy_threshold: The cosine from which two rows are copies. Rows with the same `text` are copies too.
        measure: A fitted `Projection`, to mine by in place of the plain cosine.
        out: Write the result to this path, and return the number of rows.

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
        raise OptionError(f"copy_threshold must be above 0 and at most 1; found {copy_threshold!r}")
    recall = check_recall(recall)
    if measure is not None and not isinstance(measure, Projection):
        raise OptionError(f"measure must be a Projection, since no other can be searched; found {measure!r}")
    labels, texts = (anchor_label or label, corpus_label or label), (anchor_text or text, corpus_text or text)
    for option, names in (("label", labels), ("text", texts)):
        if any(names) and not all(names):
            raise OptionError(
                f"both sides need a {option} column: give {option}=, or anchor_{option} and corpus_{option}"
            )
    if any(labels) == (positives is not None):
        raise OptionError("give either a table as positives= or a class column as label=, and not both")

    with Job("mine_negatives", out=out, memory=memory) as job:
        left = open_side(job, anchors, anchor_on or on, measure=measure, name="anchors", hits_per_row=2 * choice.depth)
        corpus_on = corpus_on or on
        if corpus is None or corpus is anchors:
            corpus, corpus_on = left.again(anchors, corpus_on), corpus_on or left.on
        right = open_side(job, corpus, corpus_on, measure=measure, name="corpus")
        check_sides(left, right)
        sides = (
            Records(left, anchor_id or id, labels[0], texts[0]),
            Records(right, corpus_id or id, labels[1], texts[1]),
        )
        source: Positives
        if positives is None:
            source = ClassPositives(*sides, copy_threshold, job.memory)
        else:
            listed = read_pairs(positives, positive_columns, *sides)
            source = ListedPositives(*sides, copy_threshold, job.memory, *listed)
        miner = _Miner(source, choice, bounds, recall)
        shape = as_triplets if output == "triplets" else as_pairs
        result = job.deliver(shape(*sides, *found, details=details) for found in miner.batches())
    miner.report()
    return result


class _Miner:
    def __init__(self, positives: Positives, choice: Choice, bounds: Bounds, recall: float) -> None:
        self.positives, self.choice, self.bounds, self.recall = positives, choice, bounds, recall
        self.anchors, self.corpus = positives.anchors, positives.corpus
        self.has_positive, self.has_enough = np.zeros((2, len(self.anchors)), bool)

    def batches(self) -> Iterator[tuple[Hits, Hits]]:
        """Yield positives and negatives, at least once, with the tables' own row numbers."""
        if not all(len(each) and each.side.width for each in (self.anchors, self.corpus)):
            yield Hits.empty(), Hits.empty()
            return
        with progress("Mining", len(self.anchors)) as advance:
            for block in self.anchors.side.blocks:
                rows = block.load().rows
                self.anchors.side.undefined[block.start] = rows.undefined
                for start, stop in self.positives.spans(block.start, block.stop):
                    own = rows.take(slice(start - block.start, stop - block.start))
                    groups, hashes = self.positives.groups[start:stop], self.anchors.text_hashes[start:stop]
                    yield self._mine(Anchors(start, own, groups, hashes))
                    advance(stop - start)

    def _mine(self, anchors: Anchors) -> tuple[Hits, Hits]:
        shown, known = self.positives.find(anchors)
        depth, ceilings = min(self.choice.depth, len(self.corpus)), self.bounds.ceilings(self.positives, anchors, shown)
        hunt = Hunt(self.positives, anchors, depth, self.bounds.floor, ceilings, self.recall)
        negatives = hunt.run(np.unique(shown.query), known)
        positives, negatives = (hits._replace(query=hits.query + anchors.start) for hits in (shown, negatives))
        negatives = self.choice.apply(negatives)
        self.has_positive[positives.query] = True
        self.has_enough[negatives.query[negatives.ranks() == self.choice.n]] = True
        return positives, negatives

    def report(self) -> None:
        self.anchors.side.report_undefined()
        self.corpus.side.report_undefined()
        short = f"fewer than {self.choice.n} negatives"
        for chosen, fault, attribute in (
            (~self.has_positive, "no usable positive, and no rows in the result", "skipped_anchors"),
            (self.has_positive & ~self.has_enough, short, "short_anchors"),
        ):
            if len(ids := self.anchors.ids.filter(pl.Series(chosen))):
                named = ", ".join(map(repr, ids.head(_NAMED_ANCHORS))) + ", ..." * (len(ids) > _NAMED_ANCHORS)
                counted = f"{len(ids):,} of {len(chosen):,} anchors {'has' if len(ids) == 1 else 'have'}"
                logging.getLogger("simsearch").warning("%s %s: %s", counted, fault, named, extra={attribute: ids})
