"""`assign`: at most one partner for each row."""

from typing import Literal

import numpy as np
import polars as pl

from simsearch.errors import Option, OptionError, require_choice
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.linkage import keep_partners
from simsearch.options import finite_number
from simsearch.pairing.pair_table import Numbered, id_columns, is_one_table, numbered, scores_of
from simsearch.tables.inputs import TableLike, read_frame

Relation = Literal["1:1", "m:1", "1:m", "m:m"]


def single_sides(relation: str, same_table: bool) -> tuple[bool, bool]:
    """Return whether a left row has at most one partner, and whether a right row has."""
    require_choice("relation", relation, ("1:1", "m:1", "1:m", "m:m"))
    if same_table and relation in ("m:1", "1:m"):
        raise OptionError(f"within one table, relation must be '1:1' or 'm:m'; found {relation!r}")
    return relation[2] == "1", relation[0] == "1"


def first_partners(pairs: Numbered, single: tuple[bool, bool]) -> Array:
    """Return which pairs to keep, of some that are in order of preference."""
    kept = np.empty(len(pairs.a), bool)
    keep_partners(frozen(pairs.a), frozen(pairs.b), *single, np.zeros(pairs.records, bool), kept)
    return kept


def assign(
    pairs: TableLike,
    relation: Relation = "1:1",
    *,
    threshold: float | None = None,
    score: str = "score",
    higher_is_closer: bool = True,
    left_id: str | None = None,
    right_id: str | None = None,
    same_table: bool | None = None,
) -> pl.DataFrame:
    """Keep at most one partner for each row.

    Pairs are taken best first, and one is dropped if either of its rows has a partner already. So a row whose first
    choice is taken gets its next one. Ties go to the earlier pair. A pair with a null id or score is dropped.

    Args:
        pairs: Scored pairs from a matcher, `join` or `pairs`, as a table or a path.
        relation: "1:1" limits both sides. "m:1" gives each left row one partner, which others may share. "1:m" does
            that for each right row, and "m:m" limits neither.
        threshold: The worst score to keep. By default any score will do.
        score: The column of scores.
        higher_is_closer: False if the scores are distances.
        left_id: The column of left ids. By default `id_a`, or `id` in the result of `join`.
        right_id: The column of right ids. By default `id_b`, or `left_id` plus "_right".
        same_table: Whether both columns name rows of one table, so that a row has one partner in all. By default a
            matcher's column `same_table` says; without it, they do if they look like the result of `pairs`. Where that
            is unclear and the result depends on it, an error asks.

    Returns:
        The rows of `pairs` that are kept, in their order, with all their columns.

    Examples:
        >>> scored = pl.DataFrame({"id_a": [1, 2, 2], "id_b": ["x", "x", "y"], "score": [0.9, 0.8, 0.7]})
        >>> assign(scored).rows()
        [(1, 'x', 0.9), (2, 'y', 0.7)]
    """
    table = read_frame(pairs)
    (id_a, id_b), scores = id_columns(table, left_id, right_id), scores_of(table, score)
    if same_table is None:
        same_table = relation == "1:1" and is_one_table(table, id_a, id_b)
    single = single_sides(relation, bool(same_table))
    usable = id_a.is_not_null() & id_b.is_not_null() & scores.is_not_null()
    if threshold is not None:
        threshold = finite_number("threshold", threshold)
        usable &= scores >= threshold if higher_is_closer else scores <= threshold
    rows = usable.arg_true().to_numpy()
    order = pl.DataFrame({"score": scores.filter(usable)}).with_row_index()
    best_first = order.sort("score", descending=higher_is_closer, maintain_order=True)["index"].to_numpy()

    def kept(same_table: bool) -> Array:
        a, b, records = numbered(id_a.filter(usable), id_b.filter(usable), same_table)
        tried = best_first[(a != b)[best_first]]  # no row is its own partner
        return rows.take(np.sort(tried[first_partners(Numbered(a[tried], b[tried], records), single)]))

    chosen = kept(bool(same_table))
    if same_table is None and not np.array_equal(chosen, kept(True)):
        raise OptionError(
            f"columns {id_a.name!r} and {id_b.name!r} share ids; say whether they name the rows of one table with ",
            Option("same_table="),
        )
    return table[chosen]
