"""Seeded draws of pairs."""

import os
from numbers import Real

import numpy as np
import polars as pl

from simsearch.errors import DataError, Option, OptionError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.options import whole_number
from simsearch.tables.columns import column
from simsearch.tables.inputs import TableLike, open_source
from simsearch.tables.source import Source

# These describe a pair without identifying it, and change when pairs are scored or labelled again.
_CHANGING_COLUMNS = ("score", "rank", "label")


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, least=0))


def read_holdout(holdout: float | TableLike) -> float | Source:
    """Return the share of the pairs to hold out, or the table that stands in for them."""
    if holdout is not None and not isinstance(holdout, int | float | Real):
        return open_source(holdout)
    if holdout is None or not 0 <= float(holdout) < 1:
        raise OptionError(Option("holdout"), f" must be a table, or a share from 0 to below 1; found {holdout!r}")
    return float(holdout)


def hold_out(strata: Array, share: float, seed: int) -> Array:
    """Return a mask of `share` of the true rows and `share` of the false ones, rounded down."""
    random, held = _generator(seed), np.zeros(len(strata), bool)
    for rows in (np.flatnonzero(strata), np.flatnonzero(~strata)):
        held[random.choice(rows, int(share * len(rows)), replace=False)] = True
    return held


def _shuffled(count: int, stop: int, seed: int) -> Array:
    """Return the first `stop` rows of a Fisher-Yates shuffle, storing only the rows that it moves."""
    order = _generator(seed).integers(np.arange(min(stop, count)), count).tolist()
    moved: dict[int, int] = {}
    for place, other in enumerate(order):
        order[place], moved[other] = moved.get(other, other), moved.get(place, place)
    return np.array(order, np.int64)


def _without(candidates: pl.LazyFrame, earlier: pl.LazyFrame) -> pl.LazyFrame:
    """Drop the candidates that are in an earlier draw, which may have come back from a spreadsheet as text."""
    earlier_names = earlier.collect_schema().names()
    keys = {
        name: dtype for name, dtype in identifying_columns(candidates.collect_schema()).items() if name in earlier_names
    }
    if not keys:
        raise SchemaError(Option("exclude"), " shares no id or text column with the candidates; keep the ids in both")
    key = pl.struct(column(name).cast(dtype, strict=False) for name, dtype in keys.items())
    drawn = earlier.select(key.alias("pair")).collect().to_series()
    was_drawn = key.is_in(drawn.implode())
    if len(drawn) and not candidates.select(was_drawn.any()).collect().item():
        raise DataError(
            Option("exclude"),
            f" has none of the candidates, judging by the columns {', '.join(map(repr, keys))}; "
            "if some of these have changed, pass only its id columns",
        )
    return candidates.filter(~was_drawn)


def identifying_columns(schema: pl.Schema) -> dict[str, pl.DataType]:
    """Return the columns that tell pairs apart, each with the type to compare it in."""
    return {
        name: pl.String() if dtype in (pl.Categorical, pl.Enum) else dtype
        for name, dtype in schema.items()
        if name not in _CHANGING_COLUMNS
        and (dtype.is_integer() or dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary))
    }


def sample_pairs(
    candidates: TableLike, n: int, *, exclude: TableLike | None = None, skip: int = 0, seed: int = 0
) -> pl.DataFrame:
    """Draw candidates for people to label, each with the same chance, as `calibrate`'s guarantees require.

    Args:
        candidates: The pairs, as a table or a path. Of a lazy frame only the drawn rows are kept in memory, and its
            row order must be repeatable.
        n: How many pairs to draw. If fewer are left, all of them are drawn.
        exclude: Pairs that must not be drawn, such as an earlier draw; None allows all. The candidates may have been
            sorted or scored again since. A pair is recognised by the integer and text columns that both tables have,
            other than `score`, `rank` and `label`.
        skip: Leave out this many pairs from the start of the draw, to read one long draw in pages. That takes the
            same rows in the same order each time; `exclude` does not.
        seed: Decides the draw.

    Returns:
        The drawn rows in random order, so a draw that is labelled from the top and left unfinished is still fair.

    Examples:
        >>> candidates = pl.DataFrame({"id_a": range(100), "id_b": range(100, 200)})
        >>> first = sample_pairs(candidates, 60)
        >>> second = sample_pairs(candidates.reverse(), 60, exclude=first)
        >>> len(second), len(second.join(first, on="id_a"))
        (40, 0)
    """
    n, skip = whole_number("n", n, least=0), whole_number("skip", skip, least=0)
    source = open_source(candidates)
    if isinstance(candidates, str | os.PathLike):
        source.find_vectors()
    frame = source.lazy() if exclude is None else _without(source.lazy(), open_source(exclude).lazy())
    drawn = _shuffled(frame.select(pl.len()).collect().item(), skip + n, seed)[skip:]
    position = "#" * (1 + max(map(len, frame.collect_schema()), default=0))  # longer than any column's name
    wanted = pl.col(position).is_in(pl.Series(drawn, dtype=pl.get_index_type()).implode())
    in_file_order = frame.with_row_index(position).filter(wanted).drop(position).collect()
    return in_file_order[drawn.argsort().argsort()]
