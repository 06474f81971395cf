"""Norms, unit vectors, projections and means. A function of one vector is run as a measure of a single operand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from simsearch import parallel
from simsearch.errors import SchemaError
from simsearch.kernels import scores
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import loadable
from simsearch.kernels.operands import Operand, as_operand
from simsearch.measures.base import Measure, require_widths, rows_by_widths, takes_picked
from simsearch.measures.linear import LinearMap, fill_mapped, keep
from simsearch.measures.weights import read_weight_and_bias
from simsearch.vectors.arrow import ArrowVectors, contiguous
from simsearch.vectors.base import (
    MOST_BLOCK_ROWS,
    WORTH_A_THREAD_BYTES,
    Block,
    RaggedBlock,
    VectorType,
    block_spans,
    score_dtype,
)
from simsearch.vectors.results import allocate, lists_to_arrow, matrix_to_arrow

# A longer group is cut into pieces for the threads. The cuts are fixed, so that its mean is too.
_PIECE_ROWS = 8192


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

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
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


def group_means(lists: pa.ChunkedArray, vector_type: VectorType) -> pa.Array:
    """Return the mean of the defined vectors in each list; null if there are none."""
    groups = contiguous(lists)
    offsets = groups.offsets.to_numpy().astype(np.int64)
    members = groups.values[offsets[0] : offsets[-1]]
    rows = ArrowVectors(vector_type.name, members, vector_type).block(0, len(members))
    offsets -= offsets[0]
    firsts, stops = offsets[:-1], offsets[1:]
    widths = _group_widths(vector_type, rows, offsets)

    is_long = stops - firsts > _PIECE_ROWS
    means, counts = _means(rows, firsts, np.where(is_long, firsts, stops), widths)
    ends = np.cumsum(widths)
    for group in np.flatnonzero(is_long):
        cuts = np.append(np.arange(firsts[group], stops[group], _PIECE_ROWS), stops[group])
        pieces, sizes = _means(rows, cuts[:-1], cuts[1:], np.full(len(cuts) - 1, widths[group]))
        counts[group] = sizes.sum()
        if counts[group]:
            shares = pieces.reshape(len(sizes), -1)[sizes > 0] * (sizes[sizes > 0, None] / counts[group])
            means[ends[group] - widths[group] : ends[group]] = shares.sum(axis=0)

    means = means.astype(score_dtype([vector_type]), copy=False)
    if vector_type.width is not None:
        return matrix_to_arrow(means.reshape(len(groups), vector_type.width), undefined_together=True)
    return lists_to_arrow(means[np.repeat(counts > 0, widths)], np.cumsum(np.append(0, widths * (counts > 0))))


def _means(rows: Block | RaggedBlock, firsts: Array, stops: Array, widths: Array) -> tuple[Array, Array]:
    """Return the means of stretches of rows, one after another in a flat array, and how many rows went into each."""
    valid = np.ones(len(rows.widths), bool) if rows.valid is None else rows.valid
    if isinstance(rows, Block):
        values, starts = rows.matrix, np.arange(len(valid)) * rows.matrix.shape[1]
    else:
        values, starts = rows.values, rows.starts
    source = loadable(values.reshape(1, -1)), frozen(starts), frozen(valid)
    out, counts = allocate((1, int(widths.sum())), np.dtype(np.float64)), np.empty(len(widths), np.int64)
    groups = np.stack([firsts, stops, widths, np.cumsum(widths) - widths], axis=1)

    def fill(span: tuple[int, int]) -> None:
        scores.means(out, counts[slice(*span)], groups[slice(*span)], *source)

    size = int(((stops - firsts) * widths).sum()) * values.itemsize
    most = min(MOST_BLOCK_ROWS, max(1, len(groups) * WORTH_A_THREAD_BYTES // max(1, size)))
    parallel.run(fill, parallel.spans(len(groups), most))
    return out[0], counts


def _group_widths(vector_type: VectorType, rows: Block | RaggedBlock, offsets: Array) -> Array:
    """Return the one width of each group's valid rows. In a List column, a group that has none gets 0."""
    sizes = np.diff(offsets)
    if vector_type.width is not None:
        return np.full(len(sizes), vector_type.width)
    row_widths = rows.widths if rows.valid is None else rows.widths * rows.valid
    widths = np.zeros(len(sizes), np.int64)
    widths[sizes > 0] = np.maximum.reduceat(row_widths, offsets[:-1][sizes > 0])
    expected = np.repeat(widths, sizes)
    if len(wrong := np.flatnonzero((row_widths != expected) & (row_widths > 0))):
        found = f"{expected[wrong[0]]} and {row_widths[wrong[0]]}"
        raise SchemaError(f"a mean needs vectors of one width; {vector_type.name} has {found} in one group")
    return widths
