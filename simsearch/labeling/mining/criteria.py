"""The options that say which rows `mine_negatives` returns."""

from dataclasses import dataclass

import numpy as np

from simsearch.errors import Option, OptionError
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.records import GOLDEN_RATIO
from simsearch.options import finite_number, whole_number
from simsearch.search.comparison import Comparison
from simsearch.search.hits import Hits


@dataclass(frozen=True)
class Choice:
    """Which of an anchor's ranked negatives are returned."""

    n: int
    skip: int
    pool: int
    seed: int

    def __post_init__(self) -> None:
        whole_number("sample_from", self.pool, least=whole_number("n", self.n))
        whole_number("skip", self.skip, least=0)
        whole_number("seed", self.seed, least=0)

    @property
    def depth(self) -> int:
        return self.skip + self.pool

    def apply(self, hits: Hits) -> Hits:
        hits = hits.take(hits.ranks() > self.skip)
        if self.pool == self.n:
            return hits
        order = np.lexsort((self._lots(hits), hits.query))
        return hits.take(np.sort(order[hits.ranks() <= self.n]))

    def _lots(self, hits: Hits) -> Array:
        """Return a random number per hit that depends on nothing but its rows and the seed (SplitMix64's mixer)."""
        lots: Array = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        for rows in (hits.query, hits.row):
            lots = lots + rows.astype(np.uint64) * GOLDEN_RATIO
            for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
                lots = (lots ^ (lots >> np.uint64(shift))) * np.uint64(factor)
        return lots


@dataclass(frozen=True)
class Bounds:
    """The scores that a negative may have."""

    min_score: float | None
    max_score: float | None
    margin: float | None
    relative_margin: float | None

    def check(self, comparison: Comparison) -> None:
        for option, value in vars(self).items():
            is_share = comparison.is_cosine or option == "relative_margin"
            if value is not None and abs(finite_number(option, value)) > 2 and is_share:  # it would leave no negatives
                raise OptionError(f"{option} is on the cosine's scale, so 5% is 0.05; found {value!r}")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise OptionError(
                Option("min_score"), f" ({self.min_score}) is above ", Option("max_score"), f" ({self.max_score})"
            )

    def limits(self, comparison: Comparison, positives: Hits, anchor_count: int) -> tuple[Array, Array]:
        """Return the least and the greatest closeness of each anchor's negatives. One without positives gets none."""
        sign = 1 if comparison.measure.higher_is_closer else -1  # signed scores are highest for the closest
        low = -np.inf if self.min_score is None else self.min_score
        high = np.inf if self.max_score is None else self.max_score
        with np.errstate(over="ignore"):
            worst, best = np.sort(sign * np.array([low, high]).astype(np.float32))
        least = comparison.least_closeness(np.array([sign * worst]))[0]
        floors = np.full(anchor_count, np.inf, np.float32)
        floors[positives.query] = least

        highest = np.full(anchor_count, best, np.float32)
        if self.margin is not None or self.relative_margin is not None:
            weakest = positives.take(np.diff(positives.query, append=-1) != 0)
            scores = sign * comparison.scores(weakest.score).astype(np.float64)
            gaps = np.full(len(scores), -np.inf if self.margin is None else self.margin, np.float64)
            if self.relative_margin is not None:
                gaps = np.maximum(gaps, np.abs(scores) * self.relative_margin)
            exact = np.minimum(scores - gaps, best)
            rounded = exact.astype(np.float32)
            highest[weakest.query] = np.where(rounded > exact, _below(rounded), rounded)
        elif best == np.inf:
            return floors, highest
        too_high = -_below(-highest)  # the next score up; the ceiling lies just under the closeness that reaches it
        return floors, _below(comparison.least_closeness(sign * too_high))


def _below(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.nextafter(values, np.float32(-np.inf)))
