"""The one loop: search each part of a corpus, and merge what the parts find.

A part is a segment of an index, a block of a table, or some cells of a partitioned table. Queries come in parts too.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from simsearch.errors import LimitError, Option
from simsearch.kernels.jit import Array
from simsearch.options import whole_number
from simsearch.search.hits import Hits, merge
from simsearch.search.keyed_rows import KeyedRows

DEFAULT_LIMIT = 50_000_000
_BYTES_PER_PAIR = 64  # what one pair may take before it counts as more than one

# Which rows a query may match: any; or, where queries and corpus are one table, those before it, after it, or both.
Scope = Literal["any", "earlier", "later", "others"]


class Searchable(Protocol):
    @property
    def numbers(self) -> slice | Array:
        """The rows' numbers in the whole table, in ascending order. A removed row repeats the number before it."""

    @property
    def options(self) -> Mapping[str, Any]:
        """What every search of this part is told, such as which of its rows are removed."""

    def load(self) -> KeyedRows:
        """Read the rows."""


class InMemory(NamedTuple):
    """A part whose rows are read already."""

    rows: KeyedRows
    numbers: slice | Array
    options: Mapping[str, Any] = {}

    def load(self) -> KeyedRows:
        return self.rows


def row_numbers(part: Searchable, rows: Array | None = None) -> Array:
    """Return the table's numbers for these rows of a part, or for all of them."""
    numbers = part.numbers
    if isinstance(numbers, slice):
        return np.arange(numbers.start, numbers.stop) if rows is None else rows + int(numbers.start)
    return (numbers if rows is None else numbers[rows]).astype(np.int64)


def row_count(part: Searchable) -> int:
    return int(part.numbers.stop - part.numbers.start) if isinstance(part.numbers, slice) else len(part.numbers)


def _places(part: Searchable, numbers: Array) -> Array:
    """Return where each of the table's rows is in a part. For a row that is not there, the place lies outside it."""
    if isinstance(part.numbers, slice):
        return numbers - int(part.numbers.start)
    places = np.searchsorted(part.numbers, numbers)
    return np.where(part.numbers.take(places, mode="clip") == numbers, places, -1) if len(part.numbers) else places


class ResultLimit:
    """Counts pairs as they are found, and refuses a result that grows past the limit.

    `slack` is how many times each pair may be counted. `pair_bytes` is what one takes, if the result is held in memory.
    """

    def __init__(self, most: int | None, option: str = "max_pairs", *, slack: int = 1, pair_bytes: int = 0) -> None:
        self._option, self._pair_bytes = option, max(pair_bytes, _BYTES_PER_PAIR)
        self._most = None
        if most is not None:
            # Wide pairs count for more, but only against a limit that is large enough to be about memory.
            most = whole_number(option, most, least=0)
            self._most = min(most, max(most, DEFAULT_LIMIT) * _BYTES_PER_PAIR // self._pair_bytes)
        self._is_by_size = self._most != most
        self.left = None if self._most is None else self._most * slack

    def error(self) -> LimitError:
        size = f" of {self._pair_bytes:,} bytes each" if self._is_by_size else ""
        return LimitError(
            f"there are more than {self._most:,} {self._option.removeprefix('max_')}{size}; use a stricter threshold "
            f"or a smaller k, dedupe first if many rows are copies, or raise ",
            Option(self._option),
        )

    def require_room(self, pairs: int) -> None:
        if self.left is not None and pairs > self.left:
            raise self.error()

    def add(self, pairs: int) -> None:
        self.require_room(pairs)
        if self.left is not None:
            self.left -= pairs


class _TooManyHits(LimitError):
    """One step alone passed what was left of the limit."""


class Wanted(NamedTuple):
    """What to find. Arrays are by the tables' row numbers, and each step gets its own share of them."""

    k: int | None = None
    threshold: float | None = None
    scope: Scope = "any"
    skip: Array | None = None  # for each query, a corpus row to leave out, or -1
    per_query: Mapping[str, Array] = {}  # such as `ceilings`
    per_row: Mapping[str, Array] = {}  # such as `allowed`
    method: Callable[..., Hits] = KeyedRows.search  # takes the corpus, the queries and the options, and must pickle


class Step(NamedTuple):
    """One part of the queries against one part of the corpus. It can be pickled if they can."""

    queries: Searchable
    corpus: Searchable
    search: Callable[[KeyedRows, KeyedRows], Hits]  # takes the loaded corpus and queries


Plan = Iterable[tuple[Searchable, Sequence[Searchable]]]  # each part of the queries, with at least one of the corpus
Runner = Callable[[Iterator[tuple[Any, Step]]], Iterator[tuple[Any, Hits]]]  # yields each step's tag and hits, in order


def run_here(steps: Iterator[tuple[Any, Step]]) -> Iterator[tuple[Any, Hits]]:
    return ((tag, step.search(step.corpus.load(), step.queries.load())) for tag, step in steps)


def _guarded(method: Callable[..., Hits], options: dict[str, Any], corpus: KeyedRows, queries: KeyedRows) -> Hits:
    try:
        return method(corpus, queries, **options)
    except LimitError as error:
        if options["max_hits"] is None:
            raise
        raise _TooManyHits(str(error)) from None


def _step(queries: Searchable, corpus: Searchable, wanted: Wanted, floors: Array | None, max_hits: int | None) -> Step:
    options: dict[str, Any] = {"k": wanted.k, "threshold": wanted.threshold, "max_hits": max_hits, **corpus.options}
    for name, values in wanted.per_query.items():
        options[name] = values[queries.numbers]
    for name, values in wanted.per_row.items():
        own = values[corpus.numbers]
        options[name] = own if options.get(name) is None else own & options[name]
    if floors is not None:
        options["floors"] = np.maximum(floors, options.get("floors", -np.inf))
    if wanted.skip is not None:
        options["skip"] = _places(corpus, wanted.skip[queries.numbers])
    if wanted.scope != "any":
        # Only a part that holds some of the queries needs a rule. The plan leaves out those on the wrong side.
        own = _places(corpus, row_numbers(queries))
        if ((own >= 0) & (own < row_count(corpus))).any():
            options[{"earlier": "before", "later": "after", "others": "skip"}[wanted.scope]] = own
    return Step(queries, corpus, partial(_guarded, wanted.method, options))


class BestHits:
    """The hits so far of one part of the queries."""

    def __init__(self, query_count: int, k: int | None) -> None:
        self._query_count, self._k = query_count, k
        self._found: list[Hits] = []
        self.count = 0

    def add(self, hits: Hits) -> int:
        """Take in sorted hits among other rows, and return how many more there now are."""
        before = self.count
        if len(hits.row):
            self._found.append(hits)
            self.count = before + len(hits.row) if self._k is None else len(self.hits().row)
        return self.count - before

    def hits(self) -> Hits:
        if len(self._found) > 1:
            self._found = [merge(self._found, self._query_count, self._k)]
        return self._found[0] if self._found else Hits.empty()

    def floors(self) -> Array | None:
        """Return the score that each query's next hit has to reach, which lets the screen prune from the start."""
        return self.hits().kth_scores(self._query_count, self._k) if self._k and self._found else None


def search_parts(
    plan: Plan, wanted: Wanted, limit: ResultLimit, run: Runner = run_here
) -> Iterator[tuple[Searchable, Hits]]:
    """Yield each part of the queries with its hits. A hit's query counts within the part, its row within the table."""

    def steps() -> Iterator[tuple[Any, Step]]:
        for queries, parts in plan:
            best = BestHits(row_count(queries), wanted.k)
            for place, corpus in enumerate(parts, 1):
                # Under k, new hits may only replace those that were counted already.
                max_hits = None if limit.left is None else limit.left + (0 if wanted.k is None else best.count)
                step = _step(queries, corpus, wanted, best.floors(), max_hits)
                yield (queries, corpus, best, place == len(parts)), step

    try:
        for (queries, corpus, best, is_last), hits in run(steps()):
            limit.add(best.add(Hits(hits.query, row_numbers(corpus, hits.row), hits.score)))
            if is_last:
                yield queries, best.hits()
    except _TooManyHits:
        raise limit.error() from None


def search_all(queries: KeyedRows, parts: Sequence[Searchable], wanted: Wanted, limit: ResultLimit) -> Hits:
    """Return the hits of queries that are in memory."""
    ((_queries, hits),) = search_parts([(InMemory(queries, slice(0, len(queries))), parts)], wanted, limit)
    return hits
