"""To and from users' own FAISS indexes."""

from typing import Any

import numpy as np

from simsearch.errors import DataError, SchemaError
from simsearch.index import flat
from simsearch.index.snapshot import Snapshot
from simsearch.kernels.jit import Array
from simsearch.search.faiss_screen import one_faiss_thread


def to_faiss(snapshot: Snapshot, k: int) -> Any:
    import faiss

    rows, lists = snapshot.live_rows(), snapshot.segments[0].lists
    index = faiss.IndexFlatIP(rows.width)
    if lists:
        index.add(lists.centroids)
        index = faiss.IndexIVFFlat(index, rows.width, len(lists.centroids), faiss.METRIC_INNER_PRODUCT)
        index.nprobe = lists.probes(k)
    elif rows.undefined:
        index = faiss.IndexIDMap(index)  # leaves the undefined rows out, and the others' labels as they are
    else:
        index.add(rows.matrix)
        return index
    with one_faiss_thread():
        index.add_with_ids(rows.matrix[rows.defined], np.flatnonzero(rows.defined))
    return index


def read_faiss(index: Any) -> tuple[Array, Array | None]:
    """Return a flat or IVF-flat index's vectors, and its labels unless they are row numbers."""
    import faiss

    if not isinstance(index, faiss.Index):
        raise SchemaError(f"expected a FAISS index; found {type(index).__name__}")
    outer = faiss.downcast_index(index)
    is_mapped = isinstance(outer, faiss.IndexIDMap)
    inner = faiss.downcast_index(outer.index) if is_mapped else outer
    is_lists = type(inner) is faiss.IndexIVFFlat
    if not (is_lists or type(inner) in (faiss.IndexFlat, faiss.IndexFlatIP, faiss.IndexFlatL2)):
        raise SchemaError(f"expected a flat or IVF-flat index; found {type(inner).__name__}")
    if inner.metric_type != faiss.METRIC_INNER_PRODUCT:
        raise SchemaError("expected an inner-product index; this one ranks by a distance, so its answers would change")

    matrix, labels = _read_lists(inner) if is_lists else (flat.vectors_of(inner), None)
    if not is_mapped:
        return matrix, labels
    if labels is not None:
        raise DataError("this IndexIDMap has lost track of its IVF index's rows, as happens after a removal")
    return matrix, faiss.vector_to_array(outer.id_map)


def _read_lists(index: Any) -> tuple[Array, Array | None]:
    import faiss

    lists, matrix = index.invlists, np.empty((index.ntotal, index.d), np.float32)
    sizes = {number: size for number in range(index.nlist) if (size := lists.list_size(number))}
    pieces = [faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes.items()]
    labels = np.concatenate([np.empty(0, np.int64), *pieces])
    order = np.argsort(labels, kind="stable")
    places, start = np.argsort(order), 0
    for number, size in sizes.items():
        codes = faiss.rev_swig_ptr(lists.get_codes(number), size * index.code_size)
        matrix[places[start : start + size]] = codes.view(np.float32).reshape(size, index.d)
        start += size
    return matrix, None if np.array_equal(labels[order], np.arange(len(labels))) else labels[order]
