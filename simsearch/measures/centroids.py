"""The mean of each group of vectors.

A dataframe gathers each group's rows before a function sees them, which copies the whole column. So rows are first
turned into binary views, which point at the numbers where they lie and keep them alive. Only those get gathered.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from simsearch import parallel
from simsearch.errors import LimitError, SchemaError
from simsearch.kernels import centroids
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lanes import loadable
from simsearch.kernels.product import aligned
from simsearch.vectors.arrow import ArrowVectors, contiguous
from simsearch.vectors.base import MOST_BLOCK_ROWS, VIEW_BYTES, Block, VectorType, block_spans, score_dtype
from simsearch.vectors.results import allocate, lists_to_arrow, matrix_to_arrow

# A longer group is cut into pieces for the threads. The cuts are fixed, so that the result is too.
_PIECE_ROWS = 8192


def _stored_dtype(vector_type: VectorType) -> np.dtype[Any]:
    """Return the dtype under the views: the column's own, unless this CPU needs float16 widened."""
    return loadable(np.empty((0, 0), vector_type.dtype)).dtype


def as_views(vectors: ArrowVectors) -> pa.Array:
    """Return each row's bytes as a binary view, which is empty if the row is not valid."""
    views, spans = allocate((vectors.rows, 4), np.dtype(np.int32)), block_spans([vectors], vectors.rows)

    def describe(number: int) -> pa.Buffer:
        start, stop = spans[number]
        block = vectors.block(start, stop)
        if isinstance(block, Block):
            values, starts = block.matrix.reshape(-1), np.arange(stop - start) * block.matrix.shape[1]
        else:
            values = block.values[block.starts[0] : block.starts[-1] + block.widths[-1]]
            starts = block.starts - block.starts[0]
        values = loadable(values)
        lengths = block.widths * values.itemsize * (True if block.valid is None else block.valid)
        data, part = values.view(np.uint8), views[start:stop]
        if len(data) > np.iinfo(np.int32).max:
            raise LimitError(f"{vectors.type.name} has neighbouring rows of over 2 GB in all; use an Array column")
        centroids.make_views(part, part.view(np.uint8), data, starts * values.itemsize, lengths, number)
        return pa.py_buffer(data)

    buffers = parallel.run(describe, range(len(spans)))
    return pa.Array.from_buffers(pa.binary_view(), vectors.rows, [None, pa.py_buffer(views), *buffers])


def group_means(lists: pa.ChunkedArray, vector_type: VectorType) -> pa.Array:
    """Return the mean of the defined rows in each list of views; null if there are none."""
    array, dtype = contiguous(lists), score_dtype([vector_type])
    like = frozen(np.empty((0, 0), _stored_dtype(vector_type)))
    offsets, rows = array.offsets.to_numpy().astype(np.int64), array.values
    _validity, view_buffer, *buffers = rows.buffers()
    views = frozen(np.frombuffer(view_buffer or b"", np.int32, 4 * len(rows), 16 * rows.offset).reshape(-1, 4))
    addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.int64)
    if vector_type.width is None:
        widths = _list_widths(vector_type.name, views[:, 0] // like.itemsize, offsets)
    else:
        widths = np.full(len(array), vector_type.width)

    def means(firsts: Array, stops: Array, widths: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
        places = np.concatenate([[0], np.cumsum(widths)])
        out, counts = allocate((1, int(places[-1])), dtype), np.empty(len(widths), np.int64)
        groups = np.stack([firsts, stops, widths, places[:-1]], axis=1)

        def fill(span: tuple[int, int]) -> None:
            part, scratch = slice(*span), aligned((1, widths[slice(*span)].max()), np.dtype(np.float64))
            centroids.means(out, counts[part], groups[part], views, addresses, like, scratch)

        work = int(((stops - firsts) * widths).sum()) * like.itemsize
        most = min(MOST_BLOCK_ROWS, max(1, len(groups) * (VIEW_BYTES // 4) // max(1, work)))
        parallel.run(fill, parallel.spans(len(groups), most))
        return out[0], places, counts

    firsts, stops = offsets[:-1], offsets[1:]
    is_long = stops - firsts > _PIECE_ROWS
    values, places, counts = means(firsts, np.where(is_long, firsts, stops), widths, dtype)
    for group in np.flatnonzero(is_long):
        cuts = np.append(np.arange(firsts[group], stops[group], _PIECE_ROWS), stops[group])
        pieces, _places, sizes = means(cuts[:-1], cuts[1:], widths[group].repeat(len(cuts) - 1), np.dtype(np.float64))
        counts[group] = sizes.sum()
        if counts[group]:
            shares = pieces.reshape(len(sizes), -1)[sizes > 0] * (sizes[sizes > 0, None] / counts[group])
            values[places[group] : places[group + 1]] = shares.sum(axis=0)

    if vector_type.width is not None:
        return matrix_to_arrow(values.reshape(len(array), vector_type.width), undefined_together=True)
    if widths[counts == 0].any():
        values, places = values[np.repeat(counts > 0, widths)], np.cumsum(np.append(0, widths * (counts > 0)))
    return lists_to_arrow(values, places)


def _list_widths(name: str, row_widths: Array, offsets: Array) -> Array:
    """Return the one width of each group's valid rows, or 0 if it has none."""
    row_widths, sizes = row_widths[offsets[0] : offsets[-1]], np.diff(offsets)
    widths = np.zeros(len(sizes), np.int64)
    widths[sizes > 0] = np.maximum.reduceat(row_widths, offsets[:-1][sizes > 0] - offsets[0])
    expected = np.repeat(widths, sizes)
    if len(wrong := np.flatnonzero((row_widths != expected) & (row_widths > 0))):
        found = f"{expected[wrong[0]]} and {row_widths[wrong[0]]}"
        raise SchemaError(f"a mean needs vectors of one width; {name} has {found} in one group")
    return widths
