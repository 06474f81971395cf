"""Each row's best k among the other rows, exactly, from half of the comparisons."""

import math
from typing import Any

import numpy as np

from simsearch.errors import LimitError
from simsearch.pairing.cells import Cells
from simsearch.search.corpus import Corpus
from simsearch.search.hits import Hits, merge
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.kmeans import directions, kmeans
from simsearch.search.rows import Rows
from simsearch.search.run import search

LEAST_ROWS = 40_000  # with fewer, finding the floors costs more than it saves
_VISITS = 4  # cells per row in the rough search
_MOST_HITS_PER_MATCH = 6


def best_among_others(corpus: KeyedRows, queries: KeyedRows, **options: Any) -> Hits:
    """One step of a table's search against itself, which takes the shorter way when a block meets itself."""
    k, max_hits = options["k"], options["max_hits"]
    if corpus is queries and queries.groups is None and k and (max_hits is None or k * len(queries) <= max_hits):
        hits = from_half_of_the_pairs(queries.rows, k, options["threshold"])
        if hits is not None:
            return hits
    return corpus.search(queries, **options)


def from_half_of_the_pairs(rows: Rows, k: int, threshold: float | None) -> Hits | None:
    """Return what a search that skips each row's own would; or None for rows that this way does not suit.

    A rough search gives each row a floor that its k-th score is sure to reach. A pair then matters only if it reaches
    the lower of its two floors. With the rows in order of falling floor, that is the later row's, so each row needs to
    look only at those before it.
    """
    count, everyone = len(rows), np.arange(len(rows))
    if count < LEAST_ROWS:
        return None
    cell_count = math.isqrt(count)
    sample = directions(rows.matrix[np.random.default_rng(0).choice(count, 24 * cell_count, replace=False)])
    cells = Cells(kmeans(sample.take(np.flatnonzero(sample.defined)), cell_count, rounds=0), None, _VISITS)
    if len(cells.centroids) < cell_count:
        return None
    rough = KeyedRows(rows, cells=cells.of(rows, visiting=True))
    floors = rough.search(rough, k=k, threshold=threshold, skip=everyone).kth_scores(count, k)
    del rough

    order = np.argsort(-floors, kind="stable")
    ordered, most = rows.take(order), _MOST_HITS_PER_MATCH * (k + 2) * count
    try:
        hits = search(
            Corpus(ordered), ordered, threshold=threshold, floors=floors[order], before=everyone, max_hits=most
        )
    except LimitError:  # crowds of copies, which all reach each other's floor
        return None
    forward = Hits(order[hits.query], order[hits.row], hits.score)
    backward = Hits(forward.row, forward.query, forward.score).take(forward.score >= floors[forward.row])
    return merge([forward, backward], count, k)
