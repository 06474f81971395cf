"""An index's live rows as plain data: what is saved, and what is pickled."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from simsearch.index.segment import Segment
from simsearch.index.snapshot import Settings, Snapshot
from simsearch.kernels.jit import Array
from simsearch.search.corpus import Corpus
from simsearch.search.lists import Evidence, ListedCorpus, Lists, lists_of
from simsearch.search.rows import Rows


class Contents(NamedTuple):
    description: dict[str, Any]  # fits JSON
    table: pl.DataFrame
    matrix: Array
    arrays: dict[str, Array]


def contents_of(snapshot: Snapshot) -> Contents:
    rows, settings = snapshot.live_rows(), snapshot.settings
    arrays, segments = {"defined": rows.defined}, []
    if settings.sample is not None:
        arrays["sample"] = settings.sample.matrix[settings.sample.defined]
    for number, (segment, removed) in enumerate(zip(snapshot.segments, snapshot.removed, strict=True)):
        lists = lists_of(segment.corpus)
        segments.append({"rows": len(segment) - removed, "trained_rows": lists and lists.trained_rows})
        if lists is not None:
            named = {"centroids": lists.centroids, "lists": segment.corpus.groups()[segment.is_live(snapshot.version)]}
            arrays |= {f"{number}.{name}": array for name, array in (named | lists.evidence._asdict()).items()}
    description = {
        "metric": settings.metric,
        "on": settings.on,
        "recall": settings.recall,
        "width": snapshot.width,
        "next_row_number": snapshot.next_row_number,
        "segments": segments,
    }
    return Contents(description, snapshot.live_table, rows.matrix, arrays)


def snapshot_of(contents: Contents) -> Snapshot:
    description, table, matrix, arrays = contents
    metric, recall = description["metric"], description["recall"]
    rows = Rows(matrix.reshape(len(table), description["width"]), arrays["defined"], metric)
    sample = Rows(arrays["sample"], np.ones(len(arrays["sample"]), bool), metric) if "sample" in arrays else None
    segments, start = [], 0
    for number, segment in enumerate(description["segments"]):
        span = slice(start, start + segment["rows"])
        if segment["trained_rows"]:
            evidence = Evidence(*(arrays[f"{number}.{name}"] for name in Evidence._fields))
            lists = Lists(arrays[f"{number}.centroids"], evidence, recall, segment["trained_rows"])
            corpus: Corpus = ListedCorpus(rows.take(span), arrays[f"{number}.lists"], lists)
        else:
            corpus = Corpus(rows.take(span))
        segments.append(Segment(corpus, table[span].rechunk()))
        start = span.stop
    settings = Settings(metric, description["on"], recall, sample)
    return Snapshot(settings, tuple(segments), (0,) * len(segments), description["next_row_number"])
