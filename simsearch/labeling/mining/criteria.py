"""The options that say which rows `mine_negatives` returns."""

from dataclasses import dataclass

import numpy as np

from simsearch.errors import OptionError
from simsearch.kernels.jit import Array
from simsearch.labeling.mining.positives import Positives
from simsearch.labeling.mining.records import GOLDEN_RATIO, Anchors
from simsearch.options import finite_number, whole_number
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

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            if value is not None and abs(finite_number(option, value)) > 2:  # a percentage would leave no negatives
                raise OptionError(f"{option} is on the cosine's scale, so 5% is 0.05; found {value!r}")
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise OptionError(f"min_score ({self.min_score}) is above max_score ({self.max_score})")

    @property
    def floor(self) -> float:
        return -np.inf if self.min_score is None else float(self.min_score)

    def ceilings(self, positives: Positives, anchors: Anchors, shown: Hits) -> Array:
        ceiling = min(positives.below_copies, np.float32(1 if self.max_score is None else self.max_score))
        ceilings = np.full(len(anchors.rows), ceiling, np.float32)
        if self.margin is None and self.relative_margin is None:
            return ceilings
        weakest = positives.weakest(anchors, shown).astype(np.float64)
        gaps = np.full(len(weakest), -np.inf if self.margin is None else self.margin, np.float64)
        if self.relative_margin is not None:
            gaps = np.maximum(gaps, np.abs(weakest) * self.relative_margin)
        exact = np.minimum(weakest - gaps, ceilings)
        rounded = exact.astype(np.float32)
        return np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
