"""Choosing the cells of a partitioned job, by measuring the job's own recall on a sample.

Each corpus row lives in the cell of its nearest centroid. Each query visits its own nearest cell, and those that are
nearly as near. A pair is found if the query visits the row's cell.
"""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.pairing.table_search import TableSearch
from simsearch.search.copies import first_copies
from simsearch.search.corpus import Corpus
from simsearch.search.driver import InMemory, ResultLimit, Wanted
from simsearch.search.hits import Hits
from simsearch.search.keyed_rows import KeyedRows
from simsearch.search.kmeans import directions, kmeans, nearest_centroids
from simsearch.search.reach import surely_reached
from simsearch.search.rows import Rows
from simsearch.search.run import search as search_rows

_SAMPLED_PER_CELL, _SAMPLE_QUERIES = 32, 2_000
_THRESHOLD_DEPTH, _HITS_PER_QUERY = 64, 10  # matches looked for under a threshold alone; and kept as evidence
_VISIT_CAPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_HITS_PER_STRATUM, _MOST_STRATA = 1_000, 8

# Rough costs, in comparisons of one query with one row. They only choose between exact and partitioned work.
_SPILL_COST, _VISIT_COST, _SET_UP_COST = 3_000, 300, 100_000_000
_ROWS_PER_BUCKET = 125_000  # as under the default memory, since the choice must not depend on the actual one
_PRUNED_SHARE, _UNSCREENED_COST = 0.5, 30  # an exact search under a threshold skips work; a plain measure costs more
_LOADING_SHARE = 0.02  # of an exact search: reading its blocks, which `by` does not save

_log = logging.getLogger("simsearch")


@dataclass(frozen=True)
class Cells:
    centroids: Array
    centre: Array | None  # directions are taken from here, for a measure that does not care where the origin is
    most_visits: int = 1
    margin: float = math.inf  # a query visits the cells whose cosine is within this of its nearest

    def directions(self, rows: Rows) -> Rows:
        if rows.metric == "cosine":
            return rows
        return directions(rows.matrix if self.centre is None else rows.matrix - self.centre.astype(rows.matrix.dtype))

    def ranked(self, unit: Rows, count: int) -> tuple[Array, Array]:
        """Return each row's nearest cells, and their cosines. A row with no direction gets the first cell alone."""
        hits = nearest_centroids(self.centroids, unit, count)
        cells, cosines = np.full((len(unit), count), -1, np.int32), np.full((len(unit), count), -2, np.float32)
        cells[:, 0], cosines[:, 0], places = 0, 0, hits.ranks() - 1
        cells[hits.query, places], cosines[hits.query, places] = hits.row, hits.score
        return cells, cosines

    def of(self, rows: Rows, *, visiting: bool) -> Array:
        """Return each row's own cell, then those that it visits, padded with -1. An undefined row has none."""
        cells, cosines = self.ranked(self.directions(rows), self.most_visits if visiting else 1)
        return np.where(rows.defined[:, None] & (cosines[:, :1] - cosines <= self.margin), cells, np.int32(-1))


class _Evidence(NamedTuple):
    """The exact matches of the sample queries, and how far a query has to look to find each.

    `place` and `gap` have a second row, for the other end of each pair, if a pair can be found from both ends.
    """

    query: Array
    weight: Array  # how many of the query's matches it stands for
    place: Array  # of the other row's cell among the nearest, from 0
    gap: Array  # how much less near that cell is than the nearest

    def recalls(self, most_visits: int, margin: float) -> tuple[Array, Array]:
        """Return the share found and the number of matches of each query that has any."""
        is_found = ((self.place < most_visits) & (self.gap <= margin)).any(axis=0)
        matches = np.bincount(self.query, self.weight)
        return np.bincount(self.query, self.weight * is_found)[matches > 0] / matches[matches > 0], matches[matches > 0]


def _surely_reached(recalls: Array, matches: Array, standard_errors: float) -> float:
    """Return a recall that the whole job is very likely to reach, by the row and by the pair."""
    return min(surely_reached(recalls, weights, standard_errors) for weights in (None, matches))


def _distinct(rows: KeyedRows) -> Array:
    """Copies always share a cell, so they say nothing about recall, and would crowd out the rows that do."""
    return np.flatnonzero(rows.rows.defined & (first_copies(rows.rows.matrix, rows.groups) == np.arange(len(rows))))


def _share_with_equal_keys(rows: KeyedRows, queries: KeyedRows) -> float:
    if rows.groups is None or (asked := rows.key_groups_of(queries)) is None:
        return 1.0
    sizes = np.bincount(rows.groups[rows.groups >= 0], minlength=asked.max() + 1)
    return float(sizes[asked[asked >= 0]].sum() / (len(rows) * len(queries)))


class CellChooser:
    """`both_ways` says that the table meets itself, and a pair counts whichever of its rows finds it."""

    def __init__(self, search: TableSearch, wanted: Wanted, recall: float, *, both_ways: bool) -> None:
        self._search, self._wanted, self._recall, self._both_ways = search, wanted, recall, both_ways
        self._query_count, self._row_count = search.queries.table.rows, search.corpus.table.rows
        self._pair_cost = _UNSCREENED_COST if search.comparison.metric is None else 1.0
        # Assigning rows costs more with more cells, and searching within them less.
        balance = 2 * self._query_count * self._row_count / max(1, self._query_count + self._row_count)
        self._cell_count = max(2, round(1.5 * math.sqrt(balance)))
        self._least_measured = 10 / (1 - recall)  # queries with a match; fewer say too little
        self._sample_size = max(_SAMPLE_QUERIES, min(10 * _SAMPLE_QUERIES, round(50 / (1 - recall))))

    def _saving(self, visits: float, rows_met: float, key_share: float = 1.0) -> float:
        """Return the exact search's cost less the partitioned one's, if a query visits this many cells and rows."""
        queries, rows = self._query_count, self._row_count
        exact = queries * rows * (self._pair_cost * key_share + _LOADING_SHARE) / (2 if self._both_ways else 1)
        exact *= 1 if self._wanted.threshold is None else _PRUNED_SHARE
        spills = min(visits, 1 + rows / _ROWS_PER_BUCKET)
        per_query = (
            self._cell_count + spills * _SPILL_COST + visits * _VISIT_COST + rows_met * self._pair_cost * key_share
        )
        per_row = 0 if self._search.queries is self._search.corpus else self._cell_count + _SPILL_COST
        return exact - queries * per_query - rows * per_row

    def choose(self) -> tuple[Cells, Array] | None:
        """Return the cells and about how many rows each has; or None if an exact search is as quick."""
        search, least_rows = self._search, max(self._row_count / self._cell_count, 4 * (self._wanted.k or 0))
        measuring = _SET_UP_COST + self._sample_size * self._row_count * self._pair_cost
        if self._saving(1, least_rows) < measuring:
            return None
        training, numbers, queries = self._samples()
        key_share = _share_with_equal_keys(training, queries)
        if self._saving(1, least_rows, key_share) < measuring or len(trained := _distinct(training)) < self._cell_count:
            return None

        is_about_origin = search.comparison.metric in ("cosine", "dot")
        cells = Cells(np.empty(0), None if is_about_origin else np.median(training.rows.matrix[trained[:1024]], axis=0))
        everyone = cells.directions(training.rows)
        unit = everyone.take(trained[everyone.defined[trained]])
        cells = replace(cells, centroids=kmeans(unit, self._cell_count, rounds=1))
        if len(cells.centroids) < 2:
            return None
        homes = cells.ranked(everyone, 1)[0][training.rows.defined, 0]
        sizes = np.bincount(homes, minlength=len(cells.centroids)) * (self._row_count / len(training))

        asked = _distinct(queries)
        order = asked[np.argsort(numbers[asked])]
        chosen = self._least_overlap(cells, sizes, unit, numbers[order], queries.take(order), key_share)
        return None if chosen is None else (chosen, sizes)

    def _samples(self) -> tuple[KeyedRows, Array, KeyedRows]:
        """Return corpus rows to train on, and the numbers and rows of some queries. One table is read only once."""
        search, count = self._search, _SAMPLED_PER_CELL * self._cell_count
        if search.queries is search.corpus:
            numbers, rows = search.corpus.sample(count + self._sample_size, 0, search.comparison, search.operand)
            queries, training = np.split(np.arange(len(rows)), [self._sample_size])
            return rows.take(training), numbers[queries], rows.take(queries)
        _numbers, rows = search.corpus.sample(count, 0, search.comparison, 1 - search.operand)
        return rows, *search.queries.sample(self._sample_size, 1, search.comparison, search.operand)

    def _least_overlap(
        self, cells: Cells, sizes: Array, training: Rows, numbers: Array, queries: KeyedRows, key_share: float
    ) -> Cells | None:
        """Return the cheapest cap and margin on visits that reach the recall; None if an exact search is cheaper."""
        caps = [cap for cap in _VISIT_CAPS if cap == 1 or self._saving(cap, cap * np.median(sizes), key_share) > 0]
        unit = cells.directions(queries.rows)
        nearest, cosines = cells.ranked(unit, min(caps[-1], len(sizes)))
        gaps, evidence = cosines[:, :1] - cosines, self._evidence(cells, training, numbers, queries, nearest, cosines)
        if not len(evidence.query):
            return None
        # The recall must hold along the table too, and among the queries that lie far from every centroid. The worst of
        # several such strata needs less of a margin than the whole does.
        measured, count = np.unique(evidence.query), min(_MOST_STRATA, max(1, len(evidence.query) // _HITS_PER_STRATUM))
        in_order, by_nearness = np.arange(len(measured)), np.argsort(cosines[measured, 0])
        strata = [(in_order, 2.5), *((own, 1.0) for own in np.array_split(in_order, count))]
        strata += [(own, 0.0) for own in np.array_split(by_nearness, 1 + count // 4)]

        def is_enough(cap: int, margin: float) -> bool:
            recalls, matches = evidence.recalls(cap, margin)
            return all(_surely_reached(recalls[own], matches[own], errors) >= self._recall for own, errors in strata)

        options = []
        margins = np.unique(np.append(evidence.gap[np.isfinite(evidence.gap)], 0))
        for cap in (cap for cap in caps if is_enough(cap, margins[-1])):
            margin = float(margins[bisect_left(margins, True, key=partial(is_enough, cap))])
            is_visited = (gaps[:, :cap] <= margin) & (nearest[:, :cap] >= 0)
            visits, rows_met = is_visited.sum() / len(gaps), sizes[nearest[:, :cap][is_visited]].sum() / len(gaps)
            unused_visits = self._query_count * (cap - visits)  # these cells are still ranked and stored
            saving = self._saving(visits, rows_met, key_share) - unused_visits * _VISIT_COST
            options.append((saving, cap, margin, visits))
        if not options or max(options)[0] <= 0:
            return None
        _saving, cap, margin, visits = max(options)
        recall = float(evidence.recalls(cap, margin)[0].mean())
        _log.info(
            "compared rows within %s cells, of which each row visited %.1f; the recall on a sample was %.3f",
            *(f"{len(sizes):,}", visits, recall),
            extra={"cells": len(sizes), "visits": visits, "sample_recall": recall},
        )
        return replace(cells, most_visits=min(cap, len(sizes)), margin=margin)

    def _evidence(
        self, cells: Cells, training: Rows, numbers: Array, queries: KeyedRows, nearest: Array, cosines: Array
    ) -> _Evidence:
        """Search exactly with the sample queries, and note where each match's cell stands among the nearest."""
        search, wanted = self._search, self._wanted
        depth = wanted.k or _THRESHOLD_DEPTH
        exact = wanted._replace(k=depth, method=wanted.method if wanted.k else KeyedRows.search)
        hits = Hits.empty()
        if not self._matches_are_rare(training, queries.rows):
            ((_part, hits),) = search.run(
                [(InMemory(queries, numbers), search.parts)], exact, ResultLimit(None), "sample"
            )
        counts = np.bincount(hits.query, minlength=len(queries))
        hits = hits.take(np.lexsort((np.random.default_rng(0).random(len(hits.row)), hits.query)))
        hits = hits.take(hits.ranks() <= _HITS_PER_QUERY)
        unit, partners = cells.directions(queries.rows), np.empty((len(hits.row), training.width), np.float32)
        for places, rows, own in search.corpus.visit(search.job, hits.row, search.comparison, 1 - search.operand):
            partners[places] = cells.directions(rows).matrix[own]
        is_telling = (partners != unit.matrix[hits.query]).any(axis=1)
        query, partners = hits.query[is_telling], partners[is_telling]
        weight = (counts / np.minimum(counts, _HITS_PER_QUERY).clip(1))[query]

        if wanted.threshold is not None:
            is_unmeasured = (counts == depth) & (wanted.k is None)  # these have more matches, which are harder to find
            if len(np.unique(query)) < self._least_measured:
                is_unmeasured[:] = True
            imagined = self._hardest_matches(unit, np.flatnonzero(is_unmeasured), training)
            query, partners = np.append(query, imagined[0]), np.concatenate([partners, imagined[1]])
            weight = np.append(weight, counts[imagined[0]].clip(1))

        theirs, their_cosines = cells.ranked(directions(partners), nearest.shape[1] if self._both_ways else 1)
        ends = [_standing(theirs[:, 0], nearest[query], cosines[query])]
        ends += [_standing(nearest[query, 0], theirs, their_cosines)] if self._both_ways else []
        return _Evidence(query, weight, *np.stack(ends, axis=1))

    def _matches_are_rare(self, training: Rows, queries: Rows) -> bool:
        """Say whether the training rows show that a search of all rows would find too few matches to measure."""
        if self._wanted.threshold is None or self._search.comparison.metric != "cosine":
            return False
        found = len(search_rows(Corpus(training), queries, k=1, threshold=self._wanted.threshold).row)
        return (found + 3) * self._row_count / len(training) < self._least_measured  # 3 more may have been missed

    def _hardest_matches(self, unit: Rows, chosen: Array, training: Rows) -> tuple[Array, Array]:
        """Imagine a match for each chosen query that only just reaches the threshold, towards a row that does not."""
        threshold = self._wanted.threshold if self._search.comparison.metric == "cosine" else None
        ceilings = np.full(len(chosen), min(0.9999, 1 if threshold is None else threshold), np.float32)
        hits: Hits = search_rows(Corpus(training), unit.take(chosen), k=1, ceilings=ceilings)
        ours, theirs = unit.matrix[chosen[hits.query]], training.matrix[hits.row]
        if threshold is not None and len(hits.row):
            cosine = min(1.0, max(-1.0, threshold))
            sideways = directions(theirs - hits.score[:, None] * ours).matrix
            theirs = cosine * ours + math.sqrt(1 - cosine**2) * sideways
        return chosen[hits.query], theirs


def _standing(cell: Array, nearest: Array, cosines: Array) -> Array:
    """Return the place and the gap of each row's `cell` among its nearest; infinite where it is not among them."""
    place = (nearest == cell[:, None]).argmax(axis=1)
    at = np.arange(len(cell)), place
    return np.where(nearest[at] == cell, [place, cosines[:, 0] - cosines[at]], np.inf)
