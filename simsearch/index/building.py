"""Making an index: in memory, or straight into a folder, a batch at a time."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from simsearch import parallel
from simsearch.errors import LimitError, OptionError, require_unused
from simsearch.index import files, flat, mapped, segment_files
from simsearch.index.segment import Segment
from simsearch.index.snapshot import ROW_NUMBER, Settings, Snapshot
from simsearch.progress import progress
from simsearch.search.corpus import MOST_CORPUS_ROWS
from simsearch.search.rows import Metric, Rows, read_rows, report_undefined
from simsearch.search.training import train_lists
from simsearch.tables.blocks import frame_of
from simsearch.tables.columns import find_column
from simsearch.tables.inputs import Input, TableLike, open_source, read_input
from simsearch.tables.keys import check_ids
from simsearch.tables.parquet import ParquetTable
from simsearch.tables.source import Source
from simsearch.tables.store import PathLike

_BATCH_SHARE = 16  # of the memory budget; decoding a batch takes several times its size
_MORSEL_ROWS = 2048
_starting_a_query = threading.RLock()  # or one build could restore the setting that another made


def table_with_ids(given: Input, id: str | None, first_row_number: int) -> pl.DataFrame:
    """Return the columns to keep, with the ids first."""
    others = pl.DataFrame() if given.others is None else given.others
    if id is None:
        require_unused([ROW_NUMBER], others.columns)
        numbers = np.arange(first_row_number, first_row_number + given.vectors.rows)
        return frame_of([pl.Series(ROW_NUMBER, numbers), *others])
    if given.others is None:
        raise OptionError(f"the ids are in column {id!r}, but the vectors came without a table")
    if isinstance(id, str) and id == given.on:
        raise OptionError(f"column {id!r} holds the vectors, so it cannot hold the ids too")
    return frame_of([others[find_column(id, others.columns)], *others])


def report_undefined_rows(given: Input, rows: Rows) -> None:
    report_undefined(given.vectors.type.name if given.on else "the matrix", rows.undefined)


def settings_for(given: Input, metric: Metric, recall: float, sample: TableLike | None) -> Settings:
    if sample is None:
        return Settings(metric, given.on, recall, None)
    queries = read_input(sample, None, name="the sample", preferred=given.on).vectors
    return Settings(metric, given.on, recall, read_rows(queries, metric, width=given.vectors.first_width()))


def new_segment(settings: Settings, rows: Rows, table: pl.DataFrame, memory: int | None = None) -> Segment:
    lists = train_lists(rows, settings.recall, settings.sample, memory)
    return Segment(rows, table, lists=None if lists is None else lists.arrays)


def in_memory(given: Input, id: str | None, settings: Settings) -> Snapshot:
    table = table_with_ids(given, id, 0).rechunk()
    if id is not None:
        check_ids(table.to_series())
    rows = read_rows(given.vectors, settings.metric, allocate=flat.allocate)
    report_undefined_rows(given, rows)
    segment = new_segment(settings, rows, table)
    _ = segment.corpus  # makes the codes now, rather than in the first search
    return Snapshot(settings, (segment,), (0,), len(rows))


@contextmanager
def _small_morsels() -> Iterator[None]:
    """A Polars query queues dozens of morsels, of 100,000 rows each by default. It reads their size as it starts."""
    with _starting_a_query, pl.Config(streaming_chunk_size=_MORSEL_ROWS):
        yield


class Stream:
    """A table that is read once, a batch at a time. Its columns are chosen before anything is written."""

    def __init__(self, data: TableLike, on: str | None, id: str | None, out: PathLike, memory: int) -> None:
        self.id, self.memory, self._batch_bytes = id, memory, memory // _BATCH_SHARE
        self.column_files: list[segment_files.Entry] = []
        if isinstance(data, str | os.PathLike | pl.LazyFrame | Source) or hasattr(data, "scanner"):
            source = open_source(data)
            source.check_output(out)
            if isinstance(source.origin, ParquetTable):
                source.origin = copy.copy(source.origin)
                source.origin.visit_bytes = min(source.origin.visit_bytes, self._batch_bytes)
            with _small_morsels() if isinstance(source.origin, pl.LazyFrame) else nullcontext():
                on, self.id, self._total = source.vectors(on), source.ids(id), source.rows
                self._batches: Iterator[Input] = (read_input(each, on, name="the vectors") for each in source.batches())
                self.first = next(self._batches)
        else:  # it is in memory already
            self.first, self._batches = read_input(data, on, name="the vectors"), iter(())
            self._total = self.first.vectors.rows

    def vectors(self, folder: Path, metric: Metric) -> Iterator[Rows]:
        """Yield the vectors in stretches, and write the other columns to the folder as they go by."""
        count, width, held, held_bytes = 0, 0, list[pl.DataFrame](), 0.0
        with progress("Reading", self._total) as advance:
            for batch in chain([self.first], self._batches):
                if max(self._total or 0, count + batch.vectors.rows) > MOST_CORPUS_ROWS:
                    raise LimitError(f"one build takes at most {MOST_CORPUS_ROWS:,} rows; add the others afterwards")
                if held_bytes > min(self._batch_bytes, segment_files.COLUMN_FILE_BYTES):
                    self.column_files += segment_files.write_columns(folder, pl.concat(held))
                    held, held_bytes = [], 0
                held.append(table_with_ids(batch, self.id, count))
                held_bytes += held[-1].estimated_size()
                width = width or batch.vectors.first_width() or 0
                for span in parallel.spans(batch.vectors.rows, mapped.stretch_rows(width)):
                    yield read_rows(batch.vectors, metric, width=width, first_row=count, span=span)
                    advance(span[1] - span[0])
                count += batch.vectors.rows
        self.column_files += segment_files.write_columns(folder, pl.concat(held))


def _check_many_ids(ids: pl.Series) -> None:
    """Sorting the ids' hashes takes less memory than counting the ids, which is left for when two hashes are equal."""
    hashes = ids.alias("id").hash().to_numpy(writable=True)
    hashes.sort()
    if ids.has_nulls() or (hashes[1:] == hashes[:-1]).any():
        check_ids(ids)


def into_folder(stream: Stream, settings: Settings, out: PathLike) -> tuple[Snapshot, files.History]:
    """Write one segment, whose vectors and codes are never all in memory, and map it."""
    with files.writing(out) as folder:
        stretches, width = stream.vectors(folder, settings.metric), stream.first.vectors.type.width or 0
        vectors, rows = segment_files.write_vectors(folder, stretches, width, settings.metric)
        table = segment_files.read_columns([folder / file["name"] for file in stream.column_files], mmap=True)
        if stream.id is not None:
            _check_many_ids(table.to_series())
        report_undefined_rows(stream.first, rows)
        segment = new_segment(settings, rows, table, stream.memory)
        if segment.lists is None:
            segment.corpus.prepare(leading=True)  # or each process that serves the index would make them
        entry = segment_files.finish_segment(folder, vectors, stream.column_files, rows, segment)
        files.publish(folder, settings, [entry | {"removed": None}], len(rows), files.History())
        del table, segment  # or their memory would be needed twice
        return files.load(folder, mmap=True)
