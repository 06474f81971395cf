"""Hard negatives for training."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from simsearch.errors import OptionError, require_choice
from simsearch.io.paths import PathLike
from simsearch.jobs.job import Job
from simsearch.jobs.memory import DEFAULT_MEMORY
from simsearch.kernels.jit import Array
from simsearch.labeling.negatives import Anchors, Hunt, Known
from simsearch.labeling.positives import ClassPositives, ListedPositives, Positives, Records
from simsearch.labeling.tuples import as_pairs, as_triplets
from simsearch.measures.learned import Projection
from simsearch.options import finite_number, whole_number
from simsearch.pairing.sides import check_sides, open_side
from simsearch.progress import progress
from simsearch.search.hits import Hits, merge
from simsearch.search.training import check_recall

COPY_THRESHOLD = 0.999999  # a cosine of 1, within its stated error
_HELD_SHARE = 16  # of the memory budget, for the positives' vectors; reading them makes a few copies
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
    choice = _Choice(n, skip, n if sample_from is None else sample_from, seed)
    bounds = _Bounds(min_score, max_score, margin, relative_margin, copy_threshold)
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
        raise OptionError("give either a table of positives or a class column as label=, and not both")

    with Job("mine_negatives", out=out, memory=memory) as job:
        left = open_side(job, anchors, anchor_on or on, measure=measure, name="anchors", hits_per_row=2 * choice.depth)
        if corpus is None or (corpus is anchors and anchor_on == corpus_on):
            corpus, on = left.table, on or left.on
        right = open_side(job, corpus, corpus_on or on, measure=measure, name="corpus")
        check_sides(left, right)
        sides = (
            Records(left, anchor_id or id, labels[0], texts[0]),
            Records(right, corpus_id or id, labels[1], texts[1]),
        )
        source: Positives = (
            ClassPositives(*sides, copy_threshold)
            if positives is None
            else ListedPositives(*sides, copy_threshold, positives, positive_columns)
        )
        miner = _Miner(source, choice, bounds, recall, job.memory)
        shape = as_triplets if output == "triplets" else as_pairs
        result = job.deliver(shape(*sides, *found, details=details) for found in miner.batches())
    miner.report()
    return result


@dataclass(frozen=True)
class _Choice:
    """Which of an anchor's ranked negatives are returned."""

    n: int
    skip: int
    pool: int
    seed: int

    def __post_init__(self) -> None:
        whole_number("sample_from", self.pool, least=whole_number("n", self.n))
        whole_number("skip", self.skip, least=0)
        whole_number("seed", self.seed, least=0)

    @property
    def depth(self) -> int:
        return self.skip + self.pool

    def apply(self, hits: Hits) -> Hits:
        hits = hits.take(hits.ranks() > self.skip)
        if self.pool == self.n:
            return hits
        order = np.lexsort((self._lots(hits), hits.query))
        return hits.take(np.sort(order[hits.ranks() <= self.n]))

    def _lots(self, hits: Hits) -> Array:
        """Return a random number per hit that depends on nothing but its rows and the seed (SplitMix64's mixer)."""
        lots: Array = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        for rows in (hits.query, hits.row):
            lots = lots + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
                lots = (lots ^ (lots >> np.uint64(shift))) * np.uint64(factor)
        return lots


@dataclass(frozen=True)
class _Bounds:
    """The scores that a negative may have."""

    min_score: float | None
    max_score: float | None
    margin: float | None
    relative_margin: float | None
    copy_threshold: float

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            if value is not None:
                finite_number(option, value)
        if not 0 < finite_number("copy_threshold", self.copy_threshold) <= 1:
            raise OptionError(f"copy_threshold must be above 0 and at most 1; found {self.copy_threshold!r}")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise OptionError(f"min_score ({self.min_score}) is above max_score ({self.max_score})")

    @property
    def floor(self) -> float:
        return -np.inf if self.min_score is None else float(np.clip(self.min_score, -2, 2))

    def ceilings(self, positives: Positives, anchors: Anchors, known: Known) -> Array:
        below_copies = np.nextafter(np.float32(self.copy_threshold), np.float32(0))
        ceiling = below_copies if self.max_score is None else np.clip(self.max_score, -2, float(below_copies))
        ceilings = np.full(len(anchors.rows), ceiling, np.float32)
        if self.margin is None and self.relative_margin is None:
            return ceilings
        weakest = positives.weakest(anchors, known).astype(np.float64)
        gaps = np.full(len(weakest), -np.inf if self.margin is None else self.margin, np.float64)
        if self.relative_margin is not None:
            gaps = np.maximum(gaps, np.abs(weakest) * self.relative_margin)
        exact = np.clip(weakest - gaps, -2, ceilings)
        rounded = exact.astype(np.float32)
        return np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)


class _Miner:
    def __init__(self, positives: Positives, choice: _Choice, bounds: _Bounds, recall: float, memory: int) -> None:
        self.positives, self.choice, self.bounds, self.recall, self.memory = positives, choice, bounds, recall, memory
        self.anchors, self.corpus = positives.anchors, positives.corpus
        self.most_vectors = max(1, memory // _HELD_SHARE // (4 * self.corpus.side.reading.width))
        self.has_positive = np.zeros(len(self.anchors.ids), bool)
        self.has_enough = np.zeros(len(self.anchors.ids), bool)

    def batches(self) -> Iterator[tuple[Hits, Hits]]:
        """Yield positives and negatives, at least once, with the tables' own row numbers."""
        yield Hits.empty(), Hits.empty()
        if self.anchors.side.width is None or self.corpus.side.width is None:
            return
        hashes = self.anchors.text_hashes
        with progress("Mining", len(self.anchors.ids)) as advance:
            for block in filter(len, self.anchors.side.blocks):
                rows = block.load().rows
                self.anchors.side.undefined[block.start] = rows.undefined
                for start, stop in self.positives.spans(block.start, block.stop, self.most_vectors):
                    own = rows.take(slice(start - block.start, stop - block.start))
                    groups = self.positives.groups[start:stop]
                    yield self._mine(Anchors(start, own, groups, None if hashes is None else hashes[start:stop]))
                    advance(stop - start)

    def _mine(self, anchors: Anchors) -> tuple[Hits, Hits]:
        source, count = self.positives, len(anchors.rows)
        shown = source.find(anchors)
        known, ceilings = source.barred(anchors, shown), self.bounds.ceilings(source, anchors, shown)
        pending, negatives = np.unique(shown.hits.query), Hits.empty()
        while len(pending):
            hunt = Hunt(
                anchors=anchors,
                known=known,
                depth=min(self.choice.depth, len(self.corpus.ids)),
                floor=self.bounds.floor,
                ceilings=ceilings,
                copy_threshold=source.copy_threshold,
                classes=source.corpus_classes,
                text_hashes=self.corpus.text_hashes,
                barred_texts=source.barred_texts,
                recall=self.recall,
                memory=self.memory,
            )
            found = hunt.run(self.corpus.side, pending)
            # An anchor with a negative that turns out to copy another row of its class starts again, knowing that row.
            overlooked = source.overlooked(anchors, found, self.most_vectors)
            pending = np.unique(overlooked.query)
            negatives = merge([negatives, found.take(~np.isin(found.query, pending))], count, None)
            if len(pending):
                both = merge([known.hits.take(np.isin(known.hits.query, pending)), overlooked], count, None)
                known = source.known(anchors, both.query, both.row)

        positives, negatives = (hits._replace(query=hits.query + anchors.start) for hits in (shown.hits, negatives))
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
