"""Seeded draws of pairs."""

from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from simsearch.errors import OptionError
from simsearch.kernels.jit import Array
from simsearch.options import whole_number
from simsearch.tables.labelled import as_table


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, least=0))


def held_share(holdout: Any) -> float | None:
    """Return the share of the pairs to hold out; None if `holdout` is a table."""
    if holdout is not None and not isinstance(holdout, Real):
        return None
    if holdout is None or not 0 <= float(holdout) < 1:
        raise OptionError(f"holdout must be a table, or a share from 0 to below 1; found {holdout!r}")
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


def sample_pairs(candidates: Any, n: int, *, skip: int = 0, seed: int = 0) -> pl.DataFrame:
    """Draw `n` candidates for people to label, each with the same chance, as `calibrate`'s guarantees require.

    A seed shuffles the rows one way, and the result is `n` rows of that order after the first `skip`, or as many as
    are left. So `skip` gives a further draw that shares no row with the earlier ones: one for `fit`, one for
    `calibrate`. Of a lazy frame only the drawn rows are kept in memory; its row order must be repeatable.

    >>> candidates = pl.DataFrame({"id_a": range(100)})
    >>> first, second = sample_pairs(candidates, 60), sample_pairs(candidates, 60, skip=60)
    >>> len(first), len(second), first["id_a"].is_in(second["id_a"].implode()).any()
    (60, 40, False)
    """
    n, skip = whole_number("n", n, least=0), whole_number("skip", skip, least=0)
    frame = as_table(candidates)
    if isinstance(frame, pl.DataFrame):
        return frame[_shuffled(frame.height, skip + n, seed)[skip:]]
    drawn = _shuffled(frame.select(pl.len()).collect().item(), skip + n, seed)[skip:]
    position = "#" * (1 + max(map(len, frame.collect_schema()), default=0))  # longer than any column's name
    wanted = pl.col(position).is_in(pl.Series(drawn, dtype=pl.get_index_type()).implode())
    in_file_order = frame.with_row_index(position).filter(wanted).drop(position).collect()
    return in_file_order[drawn.argsort().argsort()]
