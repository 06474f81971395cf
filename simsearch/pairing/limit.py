"""The limit on the number of pairs in a result."""

from simsearch.errors import LimitError
from simsearch.options import whole_number

MAX_PAIRS = 50_000_000


class TooManyHits(LimitError):
    """One task alone passed what was left of the limit."""


class PairLimit:
    """Counts pairs as they are found. `slack` is how many times each may be counted."""

    def __init__(self, max_pairs: int | None, *, slack: int = 1) -> None:
        self.max_pairs = None if max_pairs is None else whole_number("max_pairs", max_pairs, least=0)
        self.left = None if self.max_pairs is None else self.max_pairs * slack

    def error(self) -> LimitError:
        return LimitError(
            f"there are more than {self.max_pairs:,} pairs; use a stricter threshold or a smaller k, "
            "dedupe first if many rows are copies, or raise max_pairs"
        )

    def add(self, pairs: int) -> None:
        if self.left is not None:
            self.left -= pairs
            if self.left < 0:
                raise self.error()
