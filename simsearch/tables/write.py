"""`write`: a table to a file that appears only when it is whole."""

import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from queue import Full, Queue

import polars as pl

from simsearch.atomic import replacing
from simsearch.errors import OptionError, SchemaError
from simsearch.tables.batches import Batches
from simsearch.tables.formulas import without_formulas
from simsearch.tables.inputs import holds_vectors
from simsearch.tables.paths import KINDS, Kind, PathLike, is_url, kind_of
from simsearch.tables.spelling import as_flat_types, as_json_types

_ENDINGS = [ending for ending, kind in KINDS.items() if kind not in ("npy", "fvecs") and ending != ".arrows"]
_GROUP_NUMBERS = 2 << 20
_USUAL_WIDTH = 512


def check_output(path: PathLike) -> Kind:
    """Return the kind of file that `path` asks for. Call it before long work, to fail early."""
    given, kind = os.fspath(path), kind_of(path)
    if kind is None or Path(given).suffix.lower() not in _ENDINGS:
        raise OptionError(f"{given}: the file ending should say what to write: {', '.join(_ENDINGS)}")
    if not is_url(path):
        check_destination(path)
    return kind


def check_destination(path: PathLike) -> None:
    given, target = os.fspath(path), Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
    if target.exists() and not target.is_file():
        raise OptionError(f"{given} is not a regular file, so it cannot be replaced")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The folder does not exist", given)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), given)


def _group_rows(schema: pl.Schema) -> int:
    """Size row groups by their numbers: writers and readers hold several at once."""
    widths = (
        dtype.size if isinstance(dtype, pl.Array) else _USUAL_WIDTH if isinstance(dtype, pl.List) else 4
        for dtype in schema.dtypes()
    )
    return min(max(_GROUP_NUMBERS // max(1, sum(widths)), 256), 1 << 17)


def _sink(frame: pl.LazyFrame, path: PathLike, kind: Kind) -> None:
    target, schema = os.fspath(path), frame.collect_schema()
    if kind == "parquet":
        has_vectors = any(map(holds_vectors, schema.dtypes()))  # on which zstd takes twice as long, to save 8%
        frame.sink_parquet(target, row_group_size=_group_rows(schema), compression="snappy" if has_vectors else "zstd")
    elif kind == "ipc":
        frame.sink_ipc(target, record_batch_size=_group_rows(schema), compat_level=pl.CompatLevel.oldest())
    elif kind == "jsonl":
        frame.sink_ndjson(target)
    else:
        as_flat_types(frame).sink_csv(target, separator="," if kind == "csv" else "\t")


def _sink_batches(batches: Iterator[pl.DataFrame], path: PathLike, kind: Kind) -> None:
    """Make the batches on this thread, which sees Ctrl-C and has the caller's thread limit, while Polars writes."""
    first = next(batches, None)
    if first is None:
        raise SchemaError("there are no batches to write; give at least one, which may be empty")
    waiting: Queue[pl.DataFrame | CancelledError | None] = Queue(maxsize=1)

    def receive() -> Iterator[pl.DataFrame]:
        while (batch := waiting.get()) is not None:
            if isinstance(batch, CancelledError):
                raise batch
            yield batch

    def send(batch: pl.DataFrame | CancelledError | None) -> None:
        while not writing.done():
            with suppress(Full):
                return waiting.put(batch, timeout=0.05)

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(_sink, Batches(first.schema, receive).lazy(), path, kind)
        try:
            for batch in chain([first], batches):
                if batch.schema != first.schema:
                    raise SchemaError(f"batches should share one schema; found {first.schema}, then {batch.schema}")
                for group in batch.iter_slices(_group_rows(first.schema)):  # Polars queues by count, not by size
                    send(group)
                if writing.done():
                    break
            send(None)
            writing.result()
        except BaseException:
            send(CancelledError())
            raise


def write(batches: Iterable[pl.DataFrame], path: PathLike) -> None:
    """Write one or more frames of one schema as Parquet, Arrow IPC, JSON Lines, CSV or TSV, by file ending.

    The file is written aside and renamed when complete, so `path` may be one of the inputs, and a failure leaves it as
    it was.
    """
    kind = check_output(path)
    if kind == "jsonl":
        batches = map(as_json_types, batches)
    elif kind in ("csv", "tsv"):
        batches = without_formulas(map(as_json_types, batches), os.fspath(path))
    # An object store shows an upload only once it is complete.
    with nullcontext(path) if is_url(path) else replacing(path) as aside:
        _sink_batches(iter(batches), aside, kind)
