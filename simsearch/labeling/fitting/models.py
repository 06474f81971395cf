"""The learnable measures as differentiable functions of a flat vector of parameters.

Parameters are a change from the start, so all zeros is cosine (after whitening, if any) and a penalty pulls back to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array

from simsearch import parallel
from simsearch.kernels.jit import Array
from simsearch.measures.learned import Bilinear, Projection, Trilinear
from simsearch.measures.learned_base import Learned

GATHER_BYTES = 1 << 18  # rows gathered at once stay in the cache
WORTH_A_THREAD = 20_000_000  # multiplications
WHITENING_POWER = 0.75  # 0.5 would equalise the directions; a little more also plays down the commonest
MOST_SPAN_SHARE = 0.85  # of the width; a larger span of the records does not repay finding it

Result = TypeVar("Result")
Backward = Callable[[Array], Array]  # from the loss's slope at each score to its gradient in the parameters


class Side(NamedTuple):
    """One side of the pairs. A record usually meets many others, and is multiplied by the weights only once."""

    records: Array  # distinct vectors, with a root mean square length of 1
    rows: Array  # each pair's record
    length: float  # what the vectors were divided by

    def take(self, pairs: Array) -> "Side":
        used, rows = np.unique(self.rows[pairs], return_inverse=True)
        return Side(self.records[used], rows, self.length)


class Pairs:
    def __init__(self, a: Side, b: Side, similar: Array, width: int | None = None) -> None:
        self.a, self.b, self.similar = a, b, similar
        self.width: int = width or a.records.shape[1]  # of the user's vectors, which `within_basis` may have shortened

    def take(self, mask: Array) -> "Pairs":
        return Pairs(self.a.take(mask), self.b.take(mask), self.similar[mask], self.width)

    def dots(self, a: Array, b: Array) -> Array:
        """Return each pair's dot product, given a vector for each record of each side."""
        out, step = np.empty(len(self.similar), a.dtype), max(1, GATHER_BYTES // a[0].nbytes)
        for start in range(0, len(out), step):
            part = slice(start, start + step)
            np.vecdot(a[self.a.rows[part]], b[self.b.rows[part]], out=out[part])
        return out

    def links(self, values: Array) -> csr_array:
        """Return a sparse matrix of one side's records by the other's, holding each pair's value."""
        shape = len(self.a.records), len(self.b.records)
        return csr_array((values.astype(self.a.records.dtype), (self.a.rows, self.b.rows)), shape=shape)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        moments = sum(side.records.T @ side.records for side in (self.a, self.b))
        strengths, directions = np.linalg.eigh(np.asarray(moments, np.float64))
        return np.maximum(strengths * self.width / (strengths.sum() or 1), 0), directions

    def whitening(self, damping: float) -> Array:
        """Return a matrix that shrinks the directions the records share, so that their details count for more."""
        strengths, directions = self._spectrum
        gains = (strengths + damping) ** -WHITENING_POWER
        gains /= np.sqrt(np.sum(strengths * gains**2) / self.width) or 1  # keeps the records' mean square length
        matrix: Array = ((directions * gains) @ directions.T).astype(self.a.records.dtype)
        return matrix


class Model(ABC):
    """A measure over fixed pairs, whose vectors are first multiplied by `whitening` if it is given."""

    metric: ClassVar[str] = "dot"  # how its vectors are read
    full_matrix: ClassVar[bool] = True

    def __init__(self, pairs: Pairs, whitening: Array | None = None) -> None:
        self.pairs, self.whitening = pairs, whitening
        self.a, self.b = (s.records if whitening is None else s.records @ whitening for s in (pairs.a, pairs.b))
        self.widths = self.a.shape[1], self.b.shape[1]
        self.size = self.widths[0] * self.widths[1]

    def _matrix(self, parameters: Array) -> Array:
        matrix = parameters.reshape(self.widths).astype(self.a.dtype)
        if self.widths[0] == self.widths[1]:  # otherwise there is no cosine to start from
            matrix.flat[:: self.widths[0] + 1] += 1
        return matrix

    @abstractmethod
    def forward(self, parameters: Array) -> tuple[Array, Backward]:
        """Return each pair's score, and the way back."""

    @abstractmethod
    def measure(self, parameters: Array) -> Learned:
        """Return the measure that gives those scores for the user's own vectors."""


class ProjectionModel(Model):
    metric = "cosine"

    def forward(self, parameters: Array) -> tuple[Array, Backward]:
        matrix = self._matrix(parameters)
        records = self.a, self.b

        def project(side: int) -> tuple[Array, Array]:
            projected = records[side] @ matrix
            lengths = np.sqrt(np.vecdot(projected, projected))[:, None]
            return np.divide(projected, lengths, out=projected), lengths

        units, lengths = zip(*self._for_each_side(project), strict=True)

        def backward(slopes: Array) -> Array:
            links = self.pairs.links(slopes)

            def gradient(side: int) -> Array:
                pull = (links.T if side else links) @ units[1 - side]
                pull -= units[side] * np.vecdot(pull, units[side])[:, None]  # a pull along a vector changes no cosine
                pull /= lengths[side]
                product: Array = records[side].T @ pull
                return product

            of_a, of_b = self._for_each_side(gradient)
            return np.ravel(of_a + of_b)

        return self.pairs.dots(*units), backward

    def _for_each_side(self, work: Callable[[int], Result]) -> list[Result]:
        is_large = len(self.a) * self.size > WORTH_A_THREAD
        return parallel.run(work, range(2)) if is_large else [work(0), work(1)]

    def measure(self, parameters: Array) -> Learned:
        matrix = self._matrix(parameters)
        return Projection(matrix if self.whitening is None else self.whitening @ matrix)


class BilinearModel(Model):
    def forward(self, parameters: Array) -> tuple[Array, Backward]:
        scores = self.pairs.dots(self.a @ self._matrix(parameters), self.b)
        return scores, lambda slopes: (self.a.T @ (self.pairs.links(slopes) @ self.b)).ravel()

    def measure(self, parameters: Array) -> Learned:
        matrix = self._matrix(parameters)
        if self.whitening is not None:
            matrix = self.whitening @ matrix @ self.whitening.T
        return Bilinear(matrix / (self.pairs.a.length * self.pairs.b.length))


class TrilinearModel(Model):
    full_matrix = False

    def __init__(self, pairs: Pairs, whitening: Array | None = None) -> None:
        super().__init__(pairs, whitening)
        self.size = 3 * self.widths[0]
        # A product of two elements is about √d times smaller than either, so its weight has to move that much further.
        self._stride = self.widths[0] ** 0.5

    def _weights(self, parameters: Array) -> tuple[Array, Array, Array]:
        of_a, of_b, of_product = parameters.astype(self.a.dtype).reshape(3, -1)
        return of_a, of_b, 1 + self._stride * of_product

    def forward(self, parameters: Array) -> tuple[Array, Backward]:
        of_a, of_b, of_product = self._weights(parameters)
        scores = self.pairs.dots(self.a * of_product, self.b)
        scores += (self.a @ of_a)[self.pairs.a.rows] + (self.b @ of_b)[self.pairs.b.rows]

        def backward(slopes: Array) -> Array:
            links = self.pairs.links(slopes)
            product = self._stride * np.einsum("rw,rw->w", self.a, links @ self.b)
            return np.concatenate([links.sum(axis=1) @ self.a, links.sum(axis=0) @ self.b, product])

        return scores, backward

    def measure(self, parameters: Array) -> Learned:
        of_a, of_b, of_product = self._weights(parameters)
        length_a, length_b = self.pairs.a.length, self.pairs.b.length
        return Trilinear(np.concatenate([of_a / length_a, of_b / length_b, of_product / (length_a * length_b)]))


def basis_of(pairs: Pairs) -> Array | None:
    """Return orthonormal columns that span the records, then one that stands for every other direction.

    No gradient leaves that span, so a fit within it is the same, and its cost no longer grows with the square of the
    width. Return None if there are too many records for that to help.
    """
    a, b = pairs.a.records, pairs.b.records
    if a.shape[1] != b.shape[1] or len(a) + len(b) + 1 > MOST_SPAN_SHARE * a.shape[1]:
        return None
    basis: Array = np.linalg.qr(np.vstack([a, b, np.ones_like(a[0])]).T).Q
    return basis


def within_basis(basis: Array, pairs: Pairs) -> Pairs:
    a, b = (side._replace(records=side.records @ basis) for side in (pairs.a, pairs.b))
    return Pairs(a, b, pairs.similar, pairs.width)


def widened(basis: Array, matrix: Array) -> Array:
    """Return the full matrix that acts as this one does within the basis. Other directions are only scaled."""
    gain = matrix[-1, -1]
    full: Array = basis @ (matrix - gain * np.eye(len(matrix), dtype=matrix.dtype)) @ basis.T
    full.flat[:: len(full) + 1] += gain
    return full
