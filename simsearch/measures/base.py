"""What a measure is, and how it is run over whole columns: block by block, around the rows that are null."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from simsearch import parallel
from simsearch.errors import OptionError, SchemaError
from simsearch.kernels.jit import Array
from simsearch.kernels.operands import Operand
from simsearch.measures.inner_product import InnerProduct
from simsearch.vectors.arrays import ArrayVectors, as_vectors
from simsearch.vectors.arrow import ArrowData
from simsearch.vectors.base import (
    COPY_BYTES,
    Block,
    RaggedBlock,
    Vectors,
    VectorType,
    at_row,
    block_spans,
    score_dtype,
)
from simsearch.vectors.labels import Labels
from simsearch.vectors.results import allocate

Fill = TypeVar("Fill", bound=Callable[..., None])


class Measure(ABC):
    """A similarity, distance or loss, computed row by row.

    Call it on arrays, or hand it to `.sim.score`, `BatchScorer` or `join`. To write your own, make an immutable
    subclass that defines `fill`. Null rows, column layouts and threads are handled for it.

    Attributes:
        vector_operands: The names of the vectors that it takes.
        labelled: Whether a label follows the vectors.
        higher_is_closer: False for a distance or a loss.
        symmetric: Whether swapping the two vectors leaves the score unchanged.

    Examples:
        >>> class Chebyshev(Measure):
        ...     higher_is_closer = False
        ...
        ...     def fill(self, out, a, b):
        ...         out[:] = np.abs(a.astype(float) - b).max(axis=1)
        >>> Chebyshev()([0, 0], [3, 4])
        4.0
    """

    vector_operands: ClassVar[tuple[str, ...]] = ("a", "b")
    labelled: ClassVar[bool] = False
    higher_is_closer: ClassVar[bool] = True
    symmetric: ClassVar[bool] = False
    undefined_together: ClassVar[bool] = False  # whether one NaN among a row's numbers means that all are NaN

    def __init_subclass__(cls) -> None:
        if "fill" in vars(cls):  # a new formula is not searched as its parent's was
            for name in {"inner_product", "shortlist_measure", "symmetric"} - vars(cls).keys():
                setattr(cls, name, vars(Measure)[name])

    @property
    def multiplications(self) -> int:
        """How many a row takes, if far more than its width. Such rows are worth a thread sooner."""
        return 0

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's result: () for a number, or (n,) for n numbers."""
        return ()

    @abstractmethod
    def fill(self, out: Array, *operands: Array) -> None:
        """Write the scores of one block of rows. A subclass defines this, and users do not call it.

        Args:
            out: Where the scores go, with NaN where a score is undefined.
            *operands: A C-contiguous matrix for each operand, of any accepted dtype, with one row per score or a single
                row to pair with all. It may hold NaN or arbitrary numbers, and must not be written to. Labels are one
                boolean column.
        """

    def inner_product(self, width: int) -> InnerProduct | None:
        """Say how to search by this measure without scoring every pair.

        Args:
            width: The width of the first operand.

        Returns:
            The measure as an inner product, or None if it is not one.
        """
        return None

    def shortlist_measure(self) -> "Measure | None":
        """Return the measure that finds the rows to re-rank under `candidates=`; None for the cosine."""
        return None

    def with_constant(self, position: int, vector: Array) -> Callable[..., None]:
        """Return what to run in place of `fill` when that operand is a constant, given as a matrix of one row."""
        return self.fill

    def check_widths(self, types: Sequence[VectorType]) -> None:
        """Raise `SchemaError` if the vector operands' widths do not fit. A width of None is not known yet."""
        known = [vector_type for vector_type in types if vector_type.width is not None]
        for other in known[1:]:
            if other.width != known[0].width:
                raise SchemaError(
                    f"{type(self).__name__} needs vectors of one width; {known[0].name} has {known[0].width} "
                    f"and {other.name} has {other.width}"
                )

    def check_count(self, count: int) -> None:
        names = self.vector_operands + ("label",) * self.labelled
        if count != len(names):
            raise OptionError(f"{type(self).__name__} takes {len(names)} operands ({', '.join(names)}); found {count}")

    def result_dtype(self, types: Sequence[VectorType]) -> np.dtype[Any]:
        """Check what a schema shows of all the operands, and return the scores' dtype."""
        vector_types = types[: len(self.vector_operands)]
        self.check_widths(vector_types)
        return score_dtype(vector_types)

    def __call__(self, *operands: ArrayLike | ArrowData) -> Any:
        """Score arrays over their last axis, broadcasting the others.

        Args:
            *operands: The vectors, then any label. Each is an array, a list, a PyTorch tensor, or a Polars, Arrow or
                pandas column. A column pairs row by row, or with one vector.

        Returns:
            An array of scores, with NaN where one is undefined. Single vectors give a float.

        Examples:
            >>> import simsearch as ss
            >>> ss.Dot()([[1, 2], [3, 4]], [1, 1]).tolist()
            [3.0, 7.0]
        """
        self.check_count(len(operands))
        columns: list[Vectors] = [
            as_vectors(f"operand {name!r}", operand)
            for name, operand in zip(self.vector_operands, operands, strict=False)
        ]
        if self.labelled:
            labels = Labels("operand 'label'", operands[-1])
            labels.require_one_convention()
            columns.append(labels)

        shapes = [column.shape for column in columns]
        try:
            shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            raise SchemaError(f"the operands' rows do not broadcast: {' and '.join(map(str, shapes))}") from None
        columns = [column if column.rows in (1, math.prod(shape)) else column.broadcast_to(shape) for column in columns]
        dtype = self.result_dtype([column.type for column in columns])
        if shape == ():
            score = evaluate(self, columns, dtype if self.score_shape else np.dtype(np.float64), first_row=None)[0]
            return score if self.score_shape else float(score)
        return evaluate(self, columns, dtype).reshape(shape + self.score_shape)


def require_widths(owner: str, types: Sequence[VectorType], widths: Sequence[int]) -> None:
    for vector_type, width in zip(types, widths, strict=True):
        if vector_type.width not in (None, width):
            raise SchemaError(f"{owner} needs width {width} in {vector_type.name}; found {vector_type.width}")


def takes_picked(fill: Fill) -> Fill:
    """Mark a `fill` that also takes `Picked` rows, which spares copying a List column that has nulls."""
    vars(fill)["takes_picked"] = True  # on the function, so that a subclass's own `fill` is not marked
    return fill


def evaluate(
    measure: Measure,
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


def specialise(measure: Measure, operands: Sequence[Vectors | None]) -> Callable[..., None]:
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
