"""`evaluate`: found pairs against the true ones."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from simsearch.errors import DataError, LimitError, Option, OptionError
from simsearch.options import whole_number
from simsearch.pairing.pair_table import id_columns, in_one_type, stated_same_table
from simsearch.search.driver import DEFAULT_LIMIT
from simsearch.tables.cells import as_labels, as_type
from simsearch.tables.inputs import TableLike, read_frame
from simsearch.tables.keys import check_ids
from simsearch.vectors.labels import read_labels

_PAIR = ["a", "b"]
_USUAL_DEPTHS = (1, 3, 5, 10, 20, 50, 100)
_BEYOND_CHANCE = 10


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How well some found pairs agree with all the true ones. Printing it gives a summary.

    Attributes:
        precision: The share of the found pairs that are true; 0 if none was found.
        recall: The share of the true pairs that were found.
        f1: The harmonic mean of the two.
        found: How many distinct pairs were found.
        gold: How many are true.
        missed: The rows of the gold table that were not found.
        false_matches: The rows of the found table that are not true.
        same_table: Whether a pair counted in either order.
        recall_at: For each of some depths k, the mean share of a left row's true partners that rank k or better.
        mrr: The mean of 1 / the rank of a left row's first true partner, or of 0 if none was found.
        ndcg: The mean normalised discounted cumulative gain, down to the greatest depth in `recall_at`.
            These three are None without ranks. Their means are over every left row in the gold table.
    """

    precision: float
    recall: float
    f1: float
    found: int
    gold: int
    missed: pl.DataFrame = field(repr=False)
    false_matches: pl.DataFrame = field(repr=False)
    same_table: bool
    recall_at: dict[int, float] | None = None
    mrr: float | None = None
    ndcg: float | None = None

    def __str__(self) -> str:
        lines = [
            f"Precision {self.precision:.3f}, recall {self.recall:.3f}, F1 {self.f1:.3f}, over all {self.gold:,} gold "
            f"pairs{', in either order' if self.same_table else ''}.",
            f"Found: {self.found:,}. False: {len(self.false_matches):,}. Missed: {len(self.missed):,}.",
        ]
        if self.recall_at:
            recalls = ", ".join(f"recall@{depth} {share:.3f}" for depth, share in self.recall_at.items())
            lines.append(f"MRR {self.mrr:.3f}, nDCG@{max(self.recall_at)} {self.ndcg:.3f}, {recalls}.")
        return "\n".join(lines)


def _holds_groups(table: pl.DataFrame) -> bool:
    return {"id", "group"} <= set(table.columns) and not {"id_a", "id_right"} & set(table.columns)


def _pairs_within(groups: pl.DataFrame) -> pl.DataFrame:
    check_ids(groups["id"])
    sizes = groups["group"].drop_nulls().unique_counts().cast(pl.Int64)
    if (count := (sizes * (sizes - 1) // 2).sum()) > DEFAULT_LIMIT:
        raise LimitError(f"the groups hold {count:,} pairs, and at most {DEFAULT_LIMIT:,} can be evaluated")
    members = groups.select("id", "group").with_row_index()
    both = members.join(members, on="group", maintain_order="left_right").filter(
        pl.col("index") < pl.col("index_right")
    )
    return both.select(id_a="id", id_b="id_right", group="group")


def _is_reversed_by_design(found: pl.DataFrame, gold: pl.DataFrame) -> bool:
    """Return whether gold pairs are found in the other order far more often than two tables' ids would by chance."""
    both = pl.concat([found.select(_PAIR), gold.select(_PAIR)])
    if both["a"].dtype != both["b"].dtype or (both["a"] == both["b"]).any():
        return False
    false, missed = found.join(gold, on=_PAIR, how="anti"), gold.join(found, on=_PAIR, how="anti")
    turned = len(false.join(missed, left_on=_PAIR, right_on=_PAIR[::-1], how="semi"))
    id_count = pl.concat(both.get_columns()).n_unique() if turned else 0
    return turned * id_count**2 > _BEYOND_CHANCE * len(false) * len(missed)


def _ranked(found: pl.DataFrame, gold: pl.DataFrame, depth: int) -> dict[str, Any]:
    hits = gold.join(found, on=_PAIR, how="left")
    rank, depths = pl.col("rank"), [*(each for each in _USUAL_DEPTHS if each < depth), depth]
    ideal = pl.int_range(1, pl.len() + 1)
    by_row = hits.group_by("a").agg(
        *(((rank <= each).sum() / pl.len()).alias(str(each)) for each in depths),
        mrr=(1 / rank.min()).fill_null(0),
        ndcg=(1 / (rank + 1).log(2)).sum() / ((ideal <= depth) / (ideal + 1).log(2)).sum(),
    )
    means = {column.name: float(column.sort().to_numpy().mean()) for column in by_row.drop("a")}
    return {"recall_at": {each: means[str(each)] for each in depths}, "mrr": means["mrr"], "ndcg": means["ndcg"]}


def evaluate(
    found: TableLike,
    gold: TableLike,
    *,
    k: int | None = None,
    left_id: str | None = None,
    right_id: str | None = None,
    same_table: bool | None = None,
) -> Evaluation:
    """Compare found pairs with the true ones. Every true pair counts, including those that no search retrieved.

    Args:
        found: Pairs from a matcher, `join` or `pairs`, as a table or a path; every row counts as a match. With a
            `rank` column, from 1 for each left row, the ranking is measured too. The `id` and `group` that `groups`
            returns stand for all the pairs within each group.
        gold: The true pairs, or true groups. If it has a `label` column, only the rows labelled similar count.
        k: Count only the found pairs of this rank or better. By default all count.
        left_id: The column of left ids. By default `id_a`, or `id` in the result of `join`. A table that lacks the
            named columns takes the default.
        right_id: The column of right ids. By default `id_b`, or `left_id` plus "_right".
        same_table: Whether both ids name rows of one table, so that a pair counts in either order. By default they do
            for groups, and a matcher's column `same_table` says. Without it, they do if unranked pairs turn up in the
            other order far more often than by chance.

    Returns:
        An `Evaluation`, with `precision`, `recall`, `f1`, `missed` and `false_matches`; with ranks also `recall_at`,
        `mrr` and `ndcg`.

    Examples:
        >>> found = pl.DataFrame({"id_a": [1, 2], "id_b": ["x", "y"]})
        >>> gold = pl.DataFrame({"id_a": [1, 3], "id_b": ["x", "z"]})
        >>> result = evaluate(found, gold)
        >>> result.f1, result.missed.rows()
        (0.5, [(3, 'z')])
    """
    found, gold = (read_frame(table) for table in (found, gold))
    if same_table is None:
        same_table = _holds_groups(found) or _holds_groups(gold) or stated_same_table(found)
    found, gold = (_pairs_within(table) if _holds_groups(table) else table for table in (found, gold))
    if "label" in gold:
        similar, labelled = read_labels("column 'label'", as_labels(gold["label"]))
        gold = gold.filter(similar & labelled)
    is_ranked = "rank" in found
    if k is not None and not is_ranked:
        raise OptionError(Option("k"), " needs a column 'rank' in the found pairs, as `join` gives")

    is_named = [left_id is None or left_id in table for table in (found, gold)]
    found_ids, gold_ids = (
        id_columns(table, left_id, right_id) if named or not any(is_named) else id_columns(table, None, None)
        for table, named in zip((found, gold), is_named, strict=True)
    )
    if same_table:
        found_a, gold_a, found_b, gold_b = in_one_type([found_ids[0], gold_ids[0], found_ids[1], gold_ids[1]])
    else:
        (found_a, gold_a), (found_b, gold_b) = (
            in_one_type(list(side)) for side in zip(found_ids, gold_ids, strict=True)
        )
    ours, true = pl.DataFrame({"a": found_a, "b": found_b}), pl.DataFrame({"a": gold_a, "b": gold_b})
    ours, true = ours.with_row_index().drop_nulls(), true.with_row_index().drop_nulls()
    if true.is_empty():
        raise DataError("gold holds no true pair")
    if is_ranked:
        ours = ours.with_columns(rank=as_type(pl.Int64(), found["rank"]).gather(ours["index"]))
        if len(ours) and (not ours["rank"].dtype.is_numeric() or ours["rank"].has_nulls() or (ours["rank"] < 1).any()):
            raise DataError("column 'rank' should count each left row's pairs from 1")
        depth = int(ours["rank"].to_numpy().max(initial=1)) if k is None else whole_number("k", k)
        ours = ours.filter(pl.col("rank") <= depth).sort("rank", maintain_order=True)
    ours, true = (table.unique(_PAIR, keep="first") for table in (ours, true))
    if same_table is None:
        same_table = not is_ranked and _is_reversed_by_design(ours, true)

    ranking = {}
    if is_ranked:
        partners = true.select(_PAIR)
        if same_table:
            partners = pl.concat([partners, partners.select(a="b", b="a")]).unique()
        ranking = _ranked(ours, partners, depth)
    if same_table:
        in_order = {"a": pl.min_horizontal(_PAIR), "b": pl.max_horizontal(_PAIR)}
        ours, true = (each.with_columns(**in_order).sort("index").unique(_PAIR, keep="first") for each in (ours, true))
    false, missed = ours.join(true, on=_PAIR, how="anti")["index"], true.join(ours, on=_PAIR, how="anti")["index"]
    correct = len(ours) - len(false)
    shares = correct / max(1, len(ours)), correct / len(true), 2 * correct / (len(ours) + len(true))
    return Evaluation(*shares, len(ours), len(true), gold[missed.sort()], found[false.sort()], same_table, **ranking)
