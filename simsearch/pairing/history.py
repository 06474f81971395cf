"""`dedupe(against=)`: a batch's matches among the earlier rows that an index holds.

The batch may have been added to the index already, wholly or in part, and the answer should not change then. So a
stored row that the batch repeats exactly, id and all, is left to be matched as a row of the batch. It counts as history
only for a row that is not stored itself and finds no other partner.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import Option, OptionError
from simsearch.index.as_table import as_index
from simsearch.jobs.job import Job
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.plain import Cosine, Dot
from simsearch.pairing.duplicates import Partners
from simsearch.pairing.sides import Side, compare, open_side
from simsearch.pairing.table_search import TableSearch
from simsearch.search.comparison import FIRST, SECOND, Comparison
from simsearch.search.driver import ResultLimit, Wanted
from simsearch.tables.blocks import Columns, column_list
from simsearch.tables.keys import common_type


class History(NamedTuple):
    ids: pl.Series  # the batch's, then the index's
    partners: Partners
    last_resorts: Partners  # among the stored rows that the batch repeats

    @property
    def has_partner(self) -> Array:
        return np.asarray((self.partners.row >= 0) | (self.last_resorts.row >= 0))

    def combined(self, in_batch: Partners) -> Partners:
        """Return each row's partner as a place in `ids`. Stored rows are the earlier ones, so they win ties."""
        is_stored = (self.partners.row >= 0) & (self.partners.closeness >= in_batch.closeness)
        is_last_resort = ~is_stored & (in_batch.row < 0) & (self.last_resorts.row >= 0)
        for chosen, stored in ((is_stored, self.partners), (is_last_resort, self.last_resorts)):
            in_batch.row[chosen] = stored.row[chosen] + len(in_batch.row)
            in_batch.closeness[chosen] = stored.closeness[chosen]
        return in_batch


def _stored_unchanged(job: Job, batch: Side, stored: Side, own_rows: Array, metric: str) -> Array:
    """Return which rows of the batch the index holds, with the same id and the same vector."""
    as_stored, is_same = Comparison(Cosine() if metric == "cosine" else Dot(), 1), np.zeros(len(own_rows), bool)
    for block in batch.blocks(job, as_stored, FIRST):
        if len(known := np.flatnonzero(own_rows[block.numbers] >= 0)) and batch.type.width == stored.type.width:
            theirs = stored.take(own_rows[block.numbers][known], as_stored, FIRST).rows
            is_same[known + block.start] = (block.load().rows.take(known).matrix == theirs.matrix).all(axis=1)
    return is_same


def search_history(
    job: Job, batch: Side, id: str | None, against: object, by: Columns, measure: Measure, threshold: float
) -> History:
    if (index := as_index(against)) is None:
        raise OptionError(Option("against"), f" should be an Index, or the path of a saved one; found {against!r:.80}")
    if index.id is None:
        raise OptionError(
            Option("against"),
            " needs an index built with ",
            Option("id="),
            ", to tell its rows from those of the batch",
        )
    keys = list(batch.keys) if by is None else column_list("against_by", by)
    if len(keys) != len(batch.keys):
        raise OptionError(
            Option("by"), " and ", Option("against_by"), f" need as many columns; found {list(batch.keys)} and {keys}"
        )
    stored, ids = open_side(job, index, None, keys, name="index's"), batch.read_ids(id or index.id)
    assert ids is not None
    assert stored.index is not None
    stored_ids = stored.index.ids()
    dtype = common_type(f"column {ids.name!r}", ids.dtype, f"the index's column {index.id!r}", stored_ids.dtype)
    search = TableSearch(job, compare(job, measure, stored, batch), batch, stored, operand=SECOND, name="history")

    own_rows = stored.index.rows_of(ids)
    is_unchanged = _stored_unchanged(job, batch, stored, own_rows, index.metric)
    is_repeated = np.zeros(len(stored_ids), bool)
    is_repeated[own_rows[is_unchanged]] = True

    def best_among(allowed: Array, asking: Array) -> Partners:
        partners = Partners.none(len(own_rows))
        if allowed.any() and asking.any():
            floors = np.where(asking, -np.inf, np.inf).astype(np.float32)
            per_row = {} if allowed.all() else {"allowed": allowed}
            wanted = Wanted(1, threshold, skip=own_rows, per_query={"floors": floors}, per_row=per_row)
            for block, hits in search.matches(wanted, ResultLimit(None)):
                partners.record(hits, block.start)
        return partners

    partners = best_among(~is_repeated, np.ones(len(own_rows), bool))
    last_resorts = best_among(is_repeated, ~is_unchanged & (partners.row < 0))
    return History(pl.concat([ids.cast(dtype), stored_ids.cast(dtype).alias(ids.name)]), partners, last_resorts)
