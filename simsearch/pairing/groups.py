"""`groups`: from scored pairs to entities."""

import numpy as np
import polars as pl

from simsearch.errors import DataError, Option, OptionError, SchemaError, require_columns
from simsearch.kernels.jit import Array
from simsearch.kernels.linkage import link_by_average
from simsearch.options import finite_number
from simsearch.pairing.assign import first_partners
from simsearch.pairing.pair_table import (
    id_columns,
    in_one_type,
    is_from_two_tables,
    is_one_table,
    numbered,
    numbers_of,
    scores_of,
)
from simsearch.tables.cells import as_type
from simsearch.tables.inputs import TableLike, read_frame
from simsearch.tables.keys import check_ids

# Gains are whole numbers of these steps, so that their sums are exact in any order.
_GAIN_STEPS = 2**26


def link(a: Array, b: Array, scores: pl.Series, threshold: float, count: int, sources: Array) -> Array:
    """Return each record's group, as the number of its first member."""
    threshold = pl.Series([threshold]).cast(scores.dtype).item()  # it applies to a score as reported
    pairs = pl.DataFrame({"a": np.minimum(a, b), "b": np.maximum(a, b), "score": scores.cast(pl.Float64)})
    pairs = pairs.drop_nulls().group_by("a", "b").agg(pl.col("score").max())
    a, b, values = (column.to_numpy() for column in pairs)
    reach = max(1.0, values.max(initial=1.0)) - threshold  # an unlisted pair lies this far below the threshold
    step = max(reach, 2.0**-40) / _GAIN_STEPS
    gains = np.floor((values - threshold) / step).clip(min=-(2.0**40)) + _GAIN_STEPS
    links = np.stack([np.concatenate([b, a]), np.concatenate([a, b])])
    order = pl.Series(links[1]).arg_sort().to_numpy()  # each row's links then lie together in memory
    links, gains, rows = links.take(order, axis=1), np.tile(gains, 2)[order], np.empty((6, count), np.int64)
    link_by_average(links, gains, float(_GAIN_STEPS), sources, np.zeros(count, bool), rows)
    return np.asarray(rows[0])


def _read_previous(previous: TableLike) -> tuple[pl.DataFrame, int]:
    """Return the earlier ids and groups, and the first group number that they leave free."""
    table = read_frame(previous)
    require_columns(["id", "group"], table.columns)
    check_ids(table["id"])
    numbers = [as_type(pl.Int64(), table[name]) for name in ("group", "previous_group") if name in table]
    if not numbers[0].dtype.is_integer() or numbers[0].has_nulls():
        raise SchemaError("column 'group' of previous should hold a whole number in every row, as `groups` gives")
    numbers = [column.cast(pl.Int64) for column in numbers]
    free = int(pl.concat(numbers).drop_nulls().to_numpy().max(initial=-1)) + 1
    return pl.DataFrame({"id": table["id"], "previous_group": numbers[0]}), free


def _inherit(found: pl.DataFrame, previous: pl.DataFrame, free: int) -> pl.DataFrame:
    """Give each earlier number to the group with most of its members, and new numbers to the other groups."""
    found = found.join(previous, on="id", how="left", maintain_order="left")
    claims = found.drop_nulls().group_by("group", "previous_group").len()
    claims = claims.sort("len", "previous_group", "group", descending=[True, False, False])
    claims = claims.filter(first_partners(numbered(claims["group"], claims["previous_group"], False), (True, True)))
    kept = pl.col("group").replace_strict(
        claims["group"], claims["previous_group"], default=None, return_dtype=pl.Int64
    )
    new = pl.when(kept.is_null()).then("group").rank("dense").cast(pl.Int64) + (free - 1)
    return found.with_columns(group=pl.coalesce(kept, new))


def _refuse_shared_ids(id_a: pl.Series, id_b: pl.Series) -> None:
    if len(shared := id_a.filter(id_a.is_in(id_b.implode()))):
        raise OptionError(
            f"{shared[0]!r} is in both {id_a.name!r} and {id_b.name!r}; if it can mean two records, make the two "
            "tables' ids differ with a prefix, and if it cannot, pass ",
            Option("same_table=True"),
        )


def groups(
    pairs: TableLike,
    threshold: float = 0.5,
    *,
    records: TableLike | None = None,
    id: str = "id",
    source: str | None = None,
    previous: TableLike | None = None,
    score: str = "score",
    left_id: str | None = None,
    right_id: str | None = None,
    same_table: bool | None = None,
) -> pl.DataFrame:
    """Gather the records that are the same thing into groups, without chaining unlike records together.

    Two groups merge while the mean score of all the pairs between them reaches `threshold` (average linkage). A pair
    that is not listed counts as being as far below the threshold as a score of 1 is above it: 0 for a threshold of
    0.5, and 0.8 for 0.9. The result does not depend on the order of the rows.

    Args:
        pairs: Scored pairs from a matcher, `join` or `pairs`, as a table or a path. Higher scores are closer.
        threshold: The least mean score between two groups that merge.
        records: A table of every record, so that one without a pair gets a group of its own. By default the records
            are those in `pairs`.
        id: The column of ids in `records`.
        source: A column of `records`. A group then holds at most one record with each of its values.
        previous: An earlier result. Each of its group numbers stays with the group that has most of its members, and
            new groups get higher numbers. Without `records`, an earlier record that is in no pair stays where it was.
        score: The column of scores.
        left_id: The first column of ids in `pairs`. By default `id_a`, or `id` in the result of `join`.
        right_id: The second column of ids. By default `id_b`, or `left_id` plus "_right".
        same_table: Whether an id means the same record in both columns; if not, an id that is in both is an error. By
            default it does not for `join` and a matcher of two tables. Otherwise it does if `records` is given, or if
            the pairs come from a matcher of one table or look like the result of `pairs`.

    Returns:
        `id` and `group`, a number, sorted by id. With `previous` there is also `previous_group`, which is null for a
        new record. A group whose records have several previous groups is a merge.

    Examples:
        >>> scored = pl.DataFrame({"id_a": ["a", "b"], "id_b": ["b", "c"], "score": [0.9, 0.8]})
        >>> groups(scored).rows()
        [('a', 0), ('b', 0), ('c', 1)]
    """
    threshold = finite_number("threshold", threshold)
    if source is not None and records is None:
        raise OptionError("source names a column of records; pass that table as records=")
    table = read_frame(pairs)
    columns, scores = list(id_columns(table, left_id, right_id)), scores_of(table, score)
    if records is not None:
        known = read_frame(records, list({id, id if source is None else source}))
        check_ids(known[id])
        columns.append(known[id])
    earlier, free = (None, 0) if previous is None else _read_previous(previous)
    id_a, id_b, *others = in_one_type(columns if earlier is None else [*columns, earlier["id"]])
    if (itself := id_a == id_b).any():
        raise DataError(
            f"row {itself.arg_max()} pairs {id_a.filter(itself)[0]!r} with itself; if the ids are those of two tables, "
            "make them differ with a prefix, and otherwise drop such rows"
        )
    if same_table is None and not is_from_two_tables(table, id_a, id_b):
        same_table = records is not None or is_one_table(table, id_a, id_b)
    if not same_table:
        _refuse_shared_ids(id_a, id_b)
    listed = pl.concat([id_a, id_b]).drop_nulls().unique()
    ids = (listed if records is None else others[0]).sort().alias("id")
    if records is not None and len(unknown := listed.filter(~listed.is_in(ids.implode()))):
        raise DataError(f"column {id!r} of records should hold every id of the pairs; it lacks {unknown.sort()[0]!r}")
    sources = np.zeros(0, np.int64)
    if source is not None:
        ranks = known[source].gather(others[0].arg_sort()).rank("dense")
        sources = ranks.fill_null(0).to_numpy().astype(np.int64) - 1

    whole = id_a.is_not_null() & id_b.is_not_null()
    a, b = np.split(numbers_of(pl.concat([id_a.filter(whole), id_b.filter(whole), ids]))[: 2 * whole.sum()], 2)
    firsts = link(a, b, scores.filter(whole), threshold, len(ids), sources)
    found = pl.DataFrame({"id": ids, "group": numbers_of(pl.Series(firsts))})
    if earlier is None:
        return found
    earlier = earlier.with_columns(id=others[-1])
    found = _inherit(found, earlier, free)
    if records is not None:
        return found
    # An absent record follows its group, also into a merge.
    moves = found.drop_nulls().group_by("previous_group", "group").len().sort("len", "group", descending=[True, False])
    moves = moves.unique("previous_group", keep="first").drop("len")
    absent = earlier.join(found, on="id", how="anti").join(moves, on="previous_group", how="left")
    absent = absent.select("id", pl.coalesce("group", "previous_group"), "previous_group")
    return pl.concat([found, absent]).sort("id")
