"""Each anchor's closest rows among those that may be negatives."""

from functools import partial
from typing import Any

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.labeling.mining.criteria import Bounds
from simsearch.labeling.mining.positives import Positives
from simsearch.labeling.mining.records import text_keys
from simsearch.pairing.table_search import Matches
from simsearch.search.copies import first_copies, first_few
from simsearch.search.driver import Wanted
from simsearch.search.hits import Hits, merge
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.repeated_search import best_surviving

_MOST_SPARE_HITS = 28  # asked for in the first round; they cost far less than a second one
_SAMPLE_STRIDE, _SAMPLED_CROWD = 61, 3  # finding copies takes a pass over the block, so a sample decides whether to
_WORTH_A_SEARCH = 4_000  # hits on rows of one class, which a search for that class's anchors alone filters out


def hardest_negatives(positives: Positives, bounds: Bounds, depth: int) -> Matches:
    """Yield each block of anchors with their best `depth` negatives."""
    search, shown, classes = positives.copies.search, positives.shown, positives.corpus_classes
    floors, ceilings = bounds.limits(search.comparison, shown, search.queries.table.rows)
    per_query = {"floors": floors, "ceilings": np.minimum(ceilings, positives.copies.ceiling)}
    per_row = {"kinds": positives.copies.corpus.text_hashes}
    in_the_way = shown.query[shown.score <= per_query["ceilings"][shown.query]]
    spare = min(_MOST_SPARE_HITS, int(np.bincount(in_the_way, minlength=1).max()) + 1)
    if classes is not None:
        per_query["classes"], spare = positives.groups, 1
        per_row = {"kinds": text_keys(classes, per_row["kinds"]), "row_classes": classes}
        if (classes < 0).any():  # an unlabelled row may be of any class
            per_row["allowed"] = classes >= 0
    wanted = Wanted(depth, per_query=per_query, per_row=per_row, method=partial(_candidates, depth))
    return search.surviving_matches(wanted, positives.may_be_negatives, spare)


def _candidates(depth: int, corpus: KeyedRows, queries: KeyedRows, *, kinds: Array, **options: Any) -> Hits:
    """One step of the search. Rows with one vector and one kind are interchangeable, so `depth` of them are enough."""
    if not len(corpus) * corpus.rows.width:
        return Hits.empty()
    sample = corpus.rows.take(slice(None, None, _SAMPLE_STRIDE))
    if np.bincount(first_copies(sample.matrix)).max() >= _SAMPLED_CROWD:
        kinds = kinds.view(np.int64) if corpus.groups is None else text_keys(corpus.groups, kinds.view(np.uint64) * 3)
        masks = [mask for name in ("allowed", "live") if (mask := options.get(name)) is not None]
        usable = np.logical_and.reduce(masks) if masks else None
        options["allowed"] = first_few(first_copies(corpus.rows.matrix, kinds), depth, usable)
    return _of_other_classes(corpus, queries, **options) if "classes" in options else corpus.search(queries, **options)


def _of_other_classes(
    corpus: KeyedRows, queries: KeyedRows, *, k: int, classes: Array, row_classes: Array, **options: Any
) -> Hits:
    """Return each query's best `k` rows outside its class. Where a class fills the first hits, it is filtered out."""
    first_depth, allowed = k + _MOST_SPARE_HITS, options.pop("allowed", None)

    def search(chosen: Array, depth: int) -> Hits:
        if depth == first_depth:
            return corpus.search_some(queries, chosen, k=depth, allowed=allowed, **options)
        ours = classes[chosen]
        common = np.flatnonzero(np.bincount(ours) * depth >= _WORTH_A_SEARCH)
        found = [corpus.search_some(queries, chosen[~np.isin(ours, common)], k=depth, allowed=allowed, **options)]
        for own in common:
            others = (row_classes != own) & (True if allowed is None else allowed)
            found.append(corpus.search_some(queries, chosen[ours == own], k=k, allowed=others, **options))
        return merge(found, len(queries), None)

    def survivors(hits: Hits) -> Hits:
        return hits.take(row_classes[hits.row] != classes[hits.query])

    return best_surviving(search, survivors, np.flatnonzero(options["floors"] < np.inf), k=k, first_depth=first_depth)
