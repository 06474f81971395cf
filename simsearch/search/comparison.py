"""How a measure is searched: through the screen where it is an inner product, or else by scoring every pair.

Hits hold *closeness*, a float32 that is highest for the best match. It is the inner product itself, or a distance
with its sign changed. `Comparison.scores` turns it into what the user sees.
"""

import pickle
from functools import partial
from typing import Any

import numpy as np

from simsearch.errors import Option, OptionError
from simsearch.kernels.jit import Array
from simsearch.measures.base import Measure
from simsearch.measures.inner_product import Transform
from simsearch.measures.plain import Cosine, Dot, Euclidean
from simsearch.options import finite_number
from simsearch.search.by_distance import DistanceSearch
from simsearch.search.every_pair import EveryPairSearch, closeness_of_pairs
from simsearch.search.keyed_rows import Arrange, for_the_screen
from simsearch.search.rows import Rows, read_rows, refuse_codes
from simsearch.search.run import cosine_threshold
from simsearch.vectors.base import Block, Vectors, VectorType
from simsearch.vectors.results import allocate

FIRST, SECOND = 0, 1  # a measure's operands
_MEASURE_OF_METRIC: dict[str, Measure] = {"cosine": Cosine(), "dot": Dot(), "euclidean": Euclidean()}
_INFINITY_BITS = 0x7F800000


def check_measure(measure: object) -> Measure:
    if measure is None:
        return Cosine()
    if not isinstance(measure, Measure) or len(measure.vector_operands) != 2 or measure.labelled or measure.score_shape:
        raise OptionError(
            Option("measure"), f" should give one score for two vectors, as Cosine() does; found {measure!r}"
        )
    return measure


class _Transformed(Vectors):
    """A column seen through a measure's transform, a block at a time."""

    copies = True

    def __init__(self, source: Vectors, width: int, first_row: int | None, transform: Transform) -> None:
        self._source, self._width, self._first_row, self._transform = source, width, first_row, transform
        probe = transform(np.zeros((1, width), source.type.dtype))
        self.type = source.type._replace(dtype=probe.dtype, width=probe.shape[1])
        self.rows, self.shape, self.row_bytes = source.rows, source.shape, source.row_bytes + probe.nbytes

    def block(self, start: int, stop: int) -> Block:
        matrix, valid = self._source.block_of_width(start, stop, self._width, first_row=self._first_row)
        is_finite = np.asarray(np.isfinite(matrix).all(axis=1))
        with np.errstate(all="ignore"):
            mapped = np.ascontiguousarray(self._transform(matrix))
        return Block(mapped, is_finite if valid is None else valid & is_finite)


class Comparison:
    """A measure, ready to search with. `width` is that of its first operand."""

    def __init__(self, measure: Measure, width: int, screened: bool = True) -> None:
        self.measure, self._width = measure, width
        self.form = form = measure.inner_product(width) if screened else None
        self.metric = None if form is None else form.metric
        self.symmetric = measure.symmetric if form is None else form.first == form.second
        self.is_cosine = form is not None and form.metric == "cosine" and form.finish is None
        self._on_rows = measure if form is None else _MEASURE_OF_METRIC[form.metric]  # what `read`'s rows are scored by
        self._check_direction()

    def _check_direction(self) -> None:
        """The search finds the highest products or the least distances, so those must be the best scores."""
        far, near = self.scores(np.array([-1, 0] if self.metric == "euclidean" else [0, 1], np.float32))
        if self.form is not None and (near < far if self.measure.higher_is_closer else near > far):
            raise OptionError(
                f"{type(self.measure).__name__} has higher_is_closer = {self.measure.higher_is_closer}, but its "
                "inner_product gives closer rows a worse score; correct that flag, or the metric or finish"
            )

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle  # a user's measure may hold a lambda, which a process pool could not send

        return _unpickled, (cloudpickle.dumps(self.measure), self._width, self.form is not None)

    def transform(self, operand: int) -> Transform | None:
        return None if self.form is None else (self.form.first, self.form.second)[operand]

    def read(self, vectors: Vectors, operand: int, width: int | None, first_row: int | None = 0) -> Rows:
        """Convert a column that has this width, or no vector at all, into rows to search or to search with."""
        if width is None:
            return Rows(np.empty((vectors.rows, 0), np.float32), np.zeros(vectors.rows, bool), "dot")
        if (transform := self.transform(operand)) is not None:
            if self.metric == "cosine":
                refuse_codes(vectors, width, first_row)
            vectors = _Transformed(vectors, width, first_row, transform)
            width = vectors.type.width
        if self.metric in ("cosine", "dot"):
            return read_rows(vectors, self.metric, width=width, first_row=first_row)
        dtype = np.promote_types(vectors.type.dtype, np.float32)  # these rows are scored as they are, so lose nothing
        return read_rows(
            vectors, "dot", width=width, first_row=first_row, allocate=lambda *shape: allocate(shape, dtype)
        )

    def row_bytes(self, column: VectorType, operand: int) -> int:
        """Return the memory that one row takes once it is read and arranged, less its codes."""
        width = column.width or 1
        if column.width and (transform := self.transform(operand)) is not None:
            width = max(width, transform(np.zeros((1, width), np.float32)).shape[1])
        return 4 * width if self.metric in ("cosine", "dot") else (4 + max(4, column.dtype.itemsize)) * width

    def arranger(self, operand: int) -> Arrange:
        """Return how the rows of one operand are prepared to be searched by those of the other."""
        if self.metric is None:
            return partial(self._every_pair, operand == FIRST)
        return DistanceSearch if self.metric == "euclidean" else for_the_screen

    def _every_pair(self, rows_go_first: bool, rows: Rows, groups: Array | None) -> EveryPairSearch:
        return EveryPairSearch(self.measure, rows, groups, rows_go_first=rows_go_first)

    def closeness(self, first: Rows, first_rows: Array, second: Rows, second_rows: Array) -> Array:
        """Return what a search would give for these pairs of defined rows."""
        return closeness_of_pairs(self._on_rows, first.matrix, first_rows, second.matrix, second_rows)

    def scores(self, closeness: Array) -> Array:
        """Return the measure's own scores, as float32."""
        values = closeness if self._on_rows.higher_is_closer else 0 - closeness
        if self.form is None or self.form.finish is None:
            return values
        with np.errstate(all="ignore"):
            return np.asarray(self.form.finish(values)).astype(np.float32)

    def least_closeness(self, scores: Array) -> Array:
        """Return the least closeness whose score is as good as each of these float32 scores."""
        sign = np.float32(1 if self.measure.higher_is_closer else -1)
        if self.form is None or self.form.finish is None:
            return np.asarray(sign * scores)
        # Bisect over all float32 numbers, in order. No distance is negative.
        low = np.full(scores.shape, -_INFINITY_BITS)
        high = np.full(scores.shape, 1 if self.metric == "euclidean" else _INFINITY_BITS)
        widest = 1 if self.metric == "cosine" else np.inf  # `finish` need not be defined beyond a cosine's range
        while (low < high).any():
            middle = (low + high) >> 1
            tried = _nth_float(middle).clip(-widest, widest)
            reaches = sign * self.scores(tried) >= sign * scores
            low, high = np.where(reaches, low, np.minimum(middle + 1, high)), np.where(reaches, middle, high)
        return _nth_float(low)

    def threshold(self, threshold: float) -> float:
        """Check a user's threshold, and return it as a closeness."""
        if self.is_cosine:
            return cosine_threshold(threshold)
        with np.errstate(over="ignore"):
            least = float(self.least_closeness(np.array([finite_number("threshold", threshold)]).astype(np.float32))[0])
        widest = 2.0 if self.metric == "cosine" else 1e300  # a search takes no infinite threshold
        return min(max(least, -widest), widest)


def _nth_float(places: Array) -> Array:
    """Return the float32 numbers that lie so many steps above zero, or below it."""
    return np.copysign(np.abs(places).astype(np.int32).view(np.float32), places.astype(np.float32))


def _unpickled(measure: bytes, *arguments: Any) -> Comparison:
    return Comparison(pickle.loads(measure), *arguments)
