"""Functions of one vector. They are run as measures of a single operand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from simsearch import parallel
from simsearch.kernels import scores
from simsearch.kernels.jit import Array
from simsearch.kernels.operands import Operand, as_operand
from simsearch.measures.base import Measure, require_widths
from simsearch.measures.evaluation import rows_by_widths, takes_picked
from simsearch.measures.linear import LinearMap, fill_mapped, keep
from simsearch.measures.weights import read_weight_and_bias
from simsearch.vectors.arrow import ArrowVectors
from simsearch.vectors.base import VectorType, block_spans, score_dtype
from simsearch.vectors.results import allocate, lists_to_arrow


class Norm(Measure):
    vector_operands = ("vectors",)

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        scores.norm(out[None], as_operand(operands[0]))


@dataclass(frozen=True)
class Normalize(Measure):
    """x / |x|, for a column whose type tells the width."""

    width: int
    vector_operands = ("vectors",)
    undefined_together = True

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.width,)

    @takes_picked
    def fill(self, out: Array, *operands: Operand) -> None:
        scores.normalize(out, as_operand(operands[0]))


def normalize_lists(vectors: ArrowVectors) -> pa.ChunkedArray:
    """Return x / |x| for a List column, whose rows each keep their own width."""
    dtype = score_dtype([vectors.type])
    arrow_type = pa.large_list(pa.from_numpy_dtype(dtype))

    def normalize(span: tuple[int, int]) -> pa.Array:
        block, places = vectors.block(*span), np.full(span[1] - span[0], -1)
        parts: list[pa.Array] = []  # one for each width
        done = 0
        for rows in rows_by_widths([block], np.ones(len(places), bool) if block.valid is None else block.valid):
            picked = block.pick(rows)
            units = allocate(picked.shape, dtype)
            scores.normalize(units, as_operand(picked))
            parts.append(lists_to_arrow(units.reshape(-1), np.arange(len(rows) + 1) * units.shape[1]))
            places[rows] = np.where(np.isnan(units[:, 0]), -1, done + np.arange(len(rows)))
            done += len(rows)
        if len(parts) == 1 and places.min() >= 0:
            return parts[0]
        return pa.chunked_array(parts, arrow_type).combine_chunks().take(pa.array(places, mask=places < 0))

    return pa.chunked_array(parallel.run(normalize, block_spans([vectors], vectors.rows)), arrow_type)


class Project(Measure):
    """x @ weight + bias."""

    vector_operands = ("vectors",)
    undefined_together = True

    def __init__(self, weight: Any, bias: Any = None) -> None:
        self._map = LinearMap(*read_weight_and_bias(weight, bias))

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self._map.width,)

    @property
    def multiplications(self) -> int:
        return self._map.depth * self._map.width

    def check_widths(self, types: Sequence[VectorType]) -> None:
        require_widths("the projection", types, [self._map.depth])

    def fill(self, out: Array, *operands: Array) -> None:
        fill_mapped(out, operands, [self._map], keep, out.dtype)
