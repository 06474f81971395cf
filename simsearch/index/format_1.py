"""Reading an index of format 1, which held all its segments in three files and saved no codes."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from simsearch.index import flat, mapped
from simsearch.index.segment import Segment
from simsearch.index.segment_files import Entry, checked_path, read_columns
from simsearch.index.snapshot import Settings, Snapshot
from simsearch.kernels.jit import frozen
from simsearch.search.rows import Rows
from simsearch.search.training import lists_around


def read(folder: Path, manifest: Entry, mmap: bool) -> Snapshot:
    paths = {role: checked_path(folder, file) for role, file in manifest["files"].items()}
    arrays, table = safetensors.numpy.load(paths["arrays"].read_bytes()), read_columns([paths["rows"]], mmap)
    metric, recall, width = manifest["metric"], manifest["recall"], manifest["width"]
    sample = Rows(arrays["sample"], np.ones(len(arrays["sample"]), bool), metric) if "sample" in arrays else None
    with paths["vectors"].open("rb") as file:
        matrix = frozen(flat.open_in_place(mapped.map_file(file))).reshape(len(table), width)

    segments, start = [], 0
    for number, entry in enumerate(manifest["segments"]):
        span = slice(start, start + entry["rows"])
        rows = Rows(matrix[span], arrays["defined"][span], metric)
        if not mmap:
            rows = mapped.gather_rows([(rows, np.arange(len(rows)))], width)
        lists = None
        if entry["trained_rows"]:
            lists = lists_around(rows, arrays[f"{number}.centroids"], arrays[f"{number}.lists"], recall, sample)
        segments.append(Segment(rows, table[span], lists=None if lists is None else lists.arrays))
        start = span.stop
    settings = Settings(metric, manifest["on"], recall, sample)
    return Snapshot(settings, tuple(segments), (0,) * len(segments), manifest["next_row_number"])
