"""How a measure is run over whole columns: block by block, on the pool, around the rows that are null."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from simsearch import parallel
from simsearch.errors import SchemaError
from simsearch.kernels.jit import Array
from simsearch.kernels.operands import Operand
from simsearch.vectors.arrays import ArrayVectors
from simsearch.vectors.base import (
    COPY_BYTES,
    Block,
    RaggedBlock,
    Vectors,
    at_row,
    block_spans,
)
from simsearch.vectors.results import allocate

if TYPE_CHECKING:
    from simsearch.measures.base import Measure

Fill = TypeVar("Fill", bound=Callable[..., None])


def takes_picked(fill: Fill) -> Fill:
    """Mark a `fill` that also takes `Picked` rows, which spares copying a List column that has nulls."""
    vars(fill)["takes_picked"] = True  # on the function, so that a subclass's own `fill` is not marked
    return fill


def evaluate(
    measure: "Measure",
    columns: Sequence[Vectors],
    dtype: np.dtype[Any],
    *,
    first_row: int | None = 0,
    fill_block: Callable[..., None] | None = None,
) -> Array:
    """Score whole columns, with NaN where undefined. A column of one row is paired with every row of the others.

    `first_row` is where these rows start in the user's table, if that is known, for error messages. `fill_block` is
    what `specialise` returns, from a caller that keeps it between batches.
    """
    lengths = {column.rows for column in columns} - {1}
    if len(lengths) > 1:
        raise SchemaError(" but ".join(f"{c.type.name} has {c.rows} rows" for c in columns if c.rows != 1))
    rows = lengths.pop() if lengths else 1
    scores = allocate((rows, *measure.score_shape), dtype)
    types = [column.type for column in columns[: len(measure.vector_operands)]]
    widths_vary = any(vector_type.width is None for vector_type in types)
    fill_block = fill_block or specialise(measure, columns)

    def fill(out: Array, operands: Sequence[Operand], row: int) -> None:
        if widths_vary:
            try:
                measure.check_widths([t._replace(width=o.shape[1]) for t, o in zip(types, operands, strict=False)])
            except SchemaError as error:
                raise SchemaError(f"{error}{at_row(first_row, row)}") from None
        fill_block(out, *operands)

    def fill_group(out: Array, blocks: list[Block | RaggedBlock], group: Array, start: int) -> None:
        in_place = hasattr(fill_block, "takes_picked")
        step = len(group) if in_place else max(1, COPY_BYTES // sum(column.row_bytes for column in columns))
        for first in range(0, len(group), step):
            tile = group[first : first + step]
            part, picked = np.empty((len(tile), *out.shape[1:]), dtype), [block.pick(tile) for block in blocks]
            fill(part, picked if in_place else list(map(np.asarray, picked)), start + tile[0])
            out[tile] = part

    def score_span(span: tuple[int, int]) -> None:
        start, stop = span
        out = scores[start:stop]
        blocks = [column.block(start, stop) if column.rows == rows else column.block(0, 1) for column in columns]
        masks = [block.valid for block in blocks if block.valid is not None]
        valid = np.broadcast_to(reduce(np.logical_and, masks), len(out)) if masks else None
        matrices = [block.matrix for block in blocks if isinstance(block, Block)]
        if valid is None:
            fill(out, matrices, start)
            return
        if len(matrices) < len(blocks):
            for group in rows_by_widths(blocks, valid):
                fill_group(out, blocks, group, start)
        elif valid.any():
            fill(out, matrices, start + int(valid.argmax()))
        out[~valid] = np.nan

    # Two multiplications take as long as reading a byte. With a constant folded in, there are few left.
    cost = measure.multiplications // 2 if fill_block == measure.fill else 0
    parallel.run(score_span, block_spans(columns, rows, cost))
    return scores


def specialise(measure: "Measure", operands: Sequence[Vectors | None]) -> Callable[..., None]:
    """Return the measure's `fill`, with the first constant vector among the operands folded in."""
    for position, operand in enumerate(operands[: len(measure.vector_operands)]):
        if isinstance(operand, ArrayVectors) and operand.type.constant and operand.type.width:
            return measure.with_constant(position, operand.block(0, 1).matrix)
    return measure.fill


def rows_by_widths(blocks: Sequence[Block | RaggedBlock], valid: Array) -> Iterator[Array]:
    """Yield the valid rows, in groups that share each operand's width, by order of first appearance.

    Widths need to fit within each row only. Asking more would make failure depend on where batches were cut.
    """
    rows = np.flatnonzero(valid)
    widths = np.array([block.widths[rows] for block in blocks if isinstance(block, RaggedBlock)], ndmin=2)
    if (widths != widths[:, :1]).any():
        order = np.lexsort(widths)
        changes = np.flatnonzero(np.diff(widths[:, order]).any(axis=0)) + 1
        yield from sorted(np.split(rows[order], changes), key=lambda group: group[0])
    elif len(rows):
        yield rows
