"""Codes of the rows' leading dimensions, which rule out most rows for a fraction of the arithmetic.

Real embeddings keep most of their variance along a few principal axes. A score is at most its part along the first of
those, plus the product of the two lengths that are left. That holds for any orthonormal axes, so rows or queries unlike
the sample that chose them cost speed and never an answer. `kernels.quantise` has the bound, `kernels.scan` the walk.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import LANES
from simsearch.kernels.quantise import DEPTH_TERMS, HUGE, NORM, REACH, TERMS, add_depth_terms, code_rows
from simsearch.kernels.scan import STRETCH_PANELS, Shortcut
from simsearch.measures.linear import LinearMap
from simsearch.search.codes import Codes, byte_levels, pack, sample_of
from simsearch.search.rows import Rows

WIDTHS = range(96, 4097)  # narrower rows have little to skip, and the axes of wider ones take too long to find
_SHARES = (1 / 12, 1 / 8, 1 / 6, 1 / 4, 1 / 3, 5 / 12, 1 / 2)  # of the width, to which a query can read
# The axes come from one row in so many, within limits that are rows for each dimension. Threads share its parts.
_SAMPLE_STRIDE, _LEAST_SAMPLE, _MOST_SAMPLE, _SAMPLE_PARTS = 12, 8, 30, 8
_SMALL_SAMPLE = 96
_CACHED_NUMBERS = 1 << 17  # so many stay in the second-level cache from one step of coding to the next
_ROWS_PER_NEIGHBOUR = 2_000  # with fewer, the cut-offs stay too low
_FIRST_MARGIN = 2.7  # in standard deviations of a query's scores


def product(matrix: Array, weight: LinearMap) -> Array:
    """Multiply on this thread alone, in float32."""
    return weight.apply(matrix, np.dtype(np.float32), np.zeros(len(matrix), bool))


def offsets(matrix: Array, centre: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.subtract(matrix, centre.astype(np.float32))


def _dimensions(width: int, share: float) -> int:
    return LANES * max(1, round(share * width / LANES))


class Use(NamedTuple):
    """A kind of search: the share of the width that it needs coded, and about what share of its cost that saves."""

    share: float
    saving: float

    def dimensions(self, width: int) -> int:
        return _dimensions(width, self.share)

    def row_cost(self, width: int) -> int:
        """Return the cost of coding one row or query, in int8 products of one query with one row."""
        return int(width * self.share * 4) + 200


FOR_DUPLICATES, FOR_NEIGHBOURS = Use(1 / 4, 0.7), Use(1 / 2, 0.35)


def fitting_cost(width: int) -> int:
    """Return the cost of finding the axes, in the same unit."""
    return 300 * width**2


def _directions(rows: Rows, order: Array, centre: Array, count: int) -> tuple[Array, float]:
    """Return a sample of rows as unit vectors from the centre, so that none dominates, and their usual length."""
    sample = offsets(sample_of(rows, order, count), centre)
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("rw,rw->r", sample, sample))
    usable = (lengths > 1 / HUGE) & (lengths < HUGE)
    return sample[usable] / lengths[usable, None], float(np.median(lengths))


class Outlook:
    """What a small sample says of the searches that leading codes would help."""

    def __init__(self, rows: Rows, order: Array, centre: Array) -> None:
        sample, self._length = _directions(rows, order, centre, _SMALL_SAMPLE)
        self._centre, self._is_uneven = centre[0], False
        if len(sample) > 1:
            cosines = product(sample, LinearMap(sample.T))[np.triu_indices(len(sample), 1)]
            self._is_uneven = float(cosines.var()) * rows.width > 1.8  # 1 if all directions are alike, about 3 for text

    def helps_to_find(self, k: int, rows: float) -> bool:
        return self._is_uneven and rows >= _ROWS_PER_NEIGHBOUR * k

    def use_for(self, queries: Array, cutoffs: Array, k: int | None, pairs: int) -> Use | None:
        some, cosine = slice(None, None, 1 + len(queries) // _SMALL_SAMPLE), -1.0
        if cutoffs[some].max() > -np.inf:  # how close a row must be to pass, as seen from the centre
            with np.errstate(all="ignore"):
                lengths = np.linalg.norm(queries[some] - self._centre, axis=1) * self._length
                cosines = (cutoffs[some] - np.einsum("qw,w->q", queries[some], self._centre)) / lengths
            cosine = np.sort(cosines)[len(cosines) // 2]
        if cosine > (0.7 if self._is_uneven else 0.85):
            return FOR_DUPLICATES
        if cosine > (0.4 if self._is_uneven else 0.7) or (k and self.helps_to_find(k, pairs / len(queries))):
            return FOR_NEIGHBOURS
        return None


class Leading:
    """`arrays` are plain, and the same on every CPU."""

    NAMES = ("axes", "drift", "deviation", "leading", "reaches")

    def __init__(self, arrays: dict[str, Array], centre: Array) -> None:
        self.arrays, self._centre, self._centre_norm = arrays, centre, math.sqrt(np.square(centre).sum())
        self._axes, self.dimensions = LinearMap(arrays["axes"]), int(arrays["axes"].shape[1])
        levels = np.unique([_dimensions(centre.shape[1], share) for share in _SHARES])
        self._depths = frozen(levels[levels <= self.dimensions] // 4)  # in words
        self._origin = frozen(np.zeros((1, self.dimensions)))
        self._drift = float(arrays["drift"][0])
        self._words = int(TERMS + self._depths[-1] + DEPTH_TERMS * len(self._depths))

    @classmethod
    def fit(cls, rows: Rows, order: Array, codes: Codes, count: int) -> "Leading":
        """Find the first `count` axes, and code the rows along them."""
        width = rows.width
        sampled = int(np.clip(len(order) // _SAMPLE_STRIDE, _LEAST_SAMPLE * width, _MOST_SAMPLE * width))

        def moments(span: tuple[int, int]) -> tuple[Array, float]:
            sample, length = _directions(rows, order[slice(*span)], codes.centre, sampled // _SAMPLE_PARTS)
            return sample.T @ sample, length

        parts = min(_SAMPLE_PARTS, len(order))
        edges = [len(order) * part // parts for part in range(parts + 1)]
        with parallel.serial_blas():
            sums, lengths = zip(*parallel.run(moments, list(pairwise(edges))), strict=True)
            variances, axes = np.linalg.eigh(sum(sums))
            axes = np.ascontiguousarray(axes[:, : -count - 1 : -1])
            skew = float(np.linalg.norm(axes.T.astype(np.float64) @ axes - np.eye(count)))
        # The axes lie within `skew` of orthonormal ones. Each coordinate is a float32 sum of `width` products.
        drift = skew + math.sqrt(count) * (width + 4) * 2.0**-24 * 1.01 * (1 + skew)
        deviation = min(sorted(lengths)[parts // 2], HUGE) * float(np.linalg.norm(variances) / max(1, variances.sum()))
        leading = cls({"axes": axes, "drift": np.array([drift]), "deviation": np.array([deviation])}, codes.centre)

        def code_stretch(coded: Array, matrix: Array, panels: slice) -> None:
            terms = codes.packed[panels, :TERMS].transpose(0, 2, 1).reshape(-1, TERMS)
            leading._code(coded[: len(matrix)], matrix, np.array(terms, order="C"), of_queries=False)

        packed = leading.arrays["leading"] = pack(rows, order, leading._words, code_stretch, _CACHED_NUMBERS)
        reaches = packed[:: 1 + len(packed) // 256, TERMS + count // 4 + REACH :: DEPTH_TERMS, 0]
        leading.arrays["reaches"] = frozen(np.sort(reaches, axis=0)[len(reaches) // 2])
        return leading

    def _code(self, coded: Array, matrix: Array, terms: Array, *, of_queries: bool) -> None:
        coordinates, unused = frozen(product(offsets(matrix, self._centre), self._axes)), np.empty((len(matrix), 3))
        code_rows(coded, unused, coordinates, self._origin, *byte_levels(of_queries=of_queries), False, False)
        add_depth_terms(coded, coordinates, terms, self._depths, self._drift, self._centre_norm)

    def of_queries(self, queries: Array, whole_codes: Array) -> tuple[Array, Array]:
        """Return the queries' leading codes, and about how much each one's scores vary."""
        coded = np.empty((len(queries), self._words), np.float32)
        self._code(coded, queries, whole_codes, of_queries=True)
        return coded, whole_codes[:, NORM] * self.arrays["deviation"]

    def shortcut(self, coded: Array, deviations: Array) -> Shortcut:
        """Return what one thread's scan needs to read the leading codes first."""
        count, packed, reaches = len(coded), self.arrays["leading"], self.arrays["reaches"]
        of_queries = np.full(count, _FIRST_MARGIN), np.empty(count, np.int64), np.empty(count, np.int64)
        of_panels = np.empty(STRETCH_PANELS, np.int64), np.empty(STRETCH_PANELS, np.int64)
        results = np.empty((count, 2), np.int64)
        return Shortcut(packed, coded, self._depths, reaches, deviations, *of_queries, *of_panels, results)
