"""Which pairs are worth scoring: each record's nearest neighbours, by its text and by each vector column."""

from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from simsearch.kernels.jit import Array
from simsearch.pairing.join import join

# A light search goes half as deep, and from the smaller table only. A deep one goes further where neighbours crowd.
Effort = Literal["light", "usual", "deep"]

MOST_DEPTH, LARGE_DEPTH = 10, 5  # neighbours for each record of a small table, and of a large one
_SEARCH_MEMORY = "512MB"
_SMALL_SEARCH = 25_000  # pairs
# A record whose last neighbour is still this close may have many matches, and is searched again, deeper.
_CROWDED_COSINE, _DEEPER = 0.3, 4
_MOST_DEEP_PAIRS, _MOST_DEEP_PER_ROW = 150_000, 3


class Side(NamedTuple):
    """One table's part in a search."""

    first_row: int
    vectors: pl.Series
    searchable: Array  # which rows have a vector
    keys: list[pl.Series]
    single: bool  # a record has at most one partner

    def frame(self) -> pl.DataFrame:
        rows = np.arange(len(self.vectors)) + self.first_row
        frame = pl.DataFrame({"row": rows, "vector": self.vectors, **{str(n): key for n, key in enumerate(self.keys)}})
        return frame if self.searchable.all() else frame.filter(self.searchable)


class Found(NamedTuple):
    a: Array
    b: Array
    note: str


def _neighbours(ours: Side, theirs: Side, recall: float, effort: Effort) -> Found:
    queries, corpus, itself = ours.frame(), theirs.frame(), int(ours is theirs)
    by = [str(number) for number in range(len(ours.keys))]

    def nearest(queries: pl.DataFrame, depth: int) -> pl.DataFrame:
        hits = join(
            queries, corpus, "vector", k=depth + itself, by=by, recall=recall, max_pairs=None, memory=_SEARCH_MEMORY
        )
        return hits.select("row", "row_right", "score", pl.col("rank").cast(pl.Int64) - itself)

    wanted = max(_SMALL_SEARCH, LARGE_DEPTH * min(len(queries), len(corpus)))
    first_depth = depth = max(1, min(MOST_DEPTH, wanted // max(1, len(queries))) // (2 if effort == "light" else 1))
    parts, cut_short = [nearest(queries, depth)], ""
    while effort == "deep" and not ours.single and LARGE_DEPTH <= depth < len(corpus):
        crowded = parts[-1].filter(pl.col("rank") == depth, pl.col("score") >= _CROWDED_COSINE)["row"]
        if crowded.is_empty():
            break
        deeper = min(_DEEPER * depth, max(_MOST_DEEP_PAIRS, _MOST_DEEP_PER_ROW * len(queries)) // len(crowded))
        if deeper < 2 * depth:
            cut_short = f" ({len(crowded):,} records have further neighbours with a cosine over {_CROWDED_COSINE})"
            break
        hits = nearest(queries.filter(pl.col("row").is_in(crowded.implode())), depth := deeper)
        parts.append(hits.filter(pl.col("score") >= _CROWDED_COSINE))
    note = f"{first_depth} nearest" + f", or up to {depth} where many are close" * (depth > first_depth) + cut_short
    rows, others = pl.concat(parts).select("row", "row_right").to_numpy().T
    return Found(np.minimum(rows, others), np.maximum(rows, others), note)


def search(sides: list[Side], recall: float, effort: Effort) -> Found:
    """Return the pairs that either side finds, with repeats."""
    if len(sides) == 1:
        a, b, note = _neighbours(sides[0], sides[0], recall, effort)
        return Found(a[a != b], b[a != b], f"each record's {note}")
    order = sorted((0, 1), key=lambda side: len(sides[side].vectors))[:1] if effort == "light" else [0, 1]
    found = {("left", "right")[side]: _neighbours(sides[side], sides[1 - side], recall, effort) for side in order}
    firsts, seconds, _ = zip(*found.values(), strict=True)
    note = " and ".join(f"each {name} record's {each.note}" for name, each in found.items())
    return Found(np.concatenate(firsts), np.concatenate(seconds), note)
