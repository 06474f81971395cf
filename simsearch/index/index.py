"""The public index."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from simsearch.errors import DataError, OptionError, require_columns, require_unused
from simsearch.index import exchange, files, flat, querying, segment_files, updates
from simsearch.index.mapped import gather_rows
from simsearch.index.querying import MAX_HITS, Columns, Keys
from simsearch.index.segment import Arrays, Segment
from simsearch.index.snapshot import ROW_NUMBER, Settings, Snapshot
from simsearch.kernels.jit import Array
from simsearch.options import whole_number
from simsearch.search.rows import Metric, Rows, read_rows, report_undefined
from simsearch.search.schedule import Engine
from simsearch.search.training import check_recall
from simsearch.tables.inputs import UNNAMED, Input, check_ids, conform, frame_of, read_input


def _table_with_ids(given: Input, id: str | None, first_row_number: int) -> pl.DataFrame:
    """Return the columns to keep, with the ids first."""
    if id is None:
        numbers = pl.Series(ROW_NUMBER, np.arange(first_row_number, first_row_number + given.vectors.rows))
        others = [] if given.others is None else given.others.get_columns()
        require_unused([ROW_NUMBER], [column.name for column in others])
        return frame_of([numbers, *others])
    if given.others is None:
        raise OptionError(f"the ids are in column {id!r}, but the vectors came without a table")
    if isinstance(id, str) and id == given.on:
        raise OptionError(f"column {id!r} holds the vectors, so it cannot hold the ids too")
    require_columns([id], given.others.columns)
    check_ids(given.others[id])
    return frame_of([given.others[id], *given.others])


class Index:
    """Vectors with their ids and columns, for similarity search. Make one with `build`, `load` or `from_faiss`.

    It is safe to share between threads: a search sees the state before an update or after it.

    >>> products = pl.DataFrame({"sku": ["a", "b", "c"], "emb": [[1.0, 0.0], [0.0, 1.0], [3.0, 4.0]]})
    >>> index = Index.build(products, on="emb", id="sku")
    >>> index.search([0.0, 2.0], k=2).select("id", "rank").rows()
    [('b', 1), ('c', 2)]
    """

    def __init__(self, snapshot: Snapshot, history: files.History | None = None) -> None:
        self._history = history or files.History()
        self.snapshot = snapshot  # replaced whole by each update
        self._updating = threading.Lock()

    @classmethod
    def build(
        cls,
        data: Any,
        on: str | None = None,
        id: str | None = None,
        *,
        metric: Metric = "cosine",
        recall: float = 1.0,
        sample: Any = None,
    ) -> Self:
        """Index a Polars frame, anything that exports Arrow, or a matrix. A table's other columns are kept.

        `on` may be left out if only one column holds vectors. Ids default to row numbers. A `recall` under 1 allows
        approximate search, tuned on held-out rows, or on `sample` if real queries differ from the corpus.
        """
        recall = check_recall(recall)
        given = read_input(data, on, name="the vectors")
        table = _table_with_ids(given, id, 0)
        rows = read_rows(given.vectors, metric, allocate=flat.allocate)
        report_undefined(given.vectors.type.name if given.on else "the matrix", rows.undefined)
        if sample is not None:
            sample = read_input(sample, None, name="the sample", preferred=given.on).vectors
            sample = read_rows(sample, metric, width=rows.width)
        settings = Settings(metric, given.on, recall, sample)
        segment = updates.new_segment(settings, rows, table.rechunk())
        segment.corpus.prepare()
        return cls(Snapshot(settings, (segment,), (0,), len(rows)))

    @classmethod
    def from_faiss(cls, index: Any, *, metric: Metric = "dot", recall: float = 1.0) -> Self:
        """Copy a flat or IVF-flat inner-product index, with or without an `IndexIDMap`. Its labels become the ids."""
        matrix, labels = exchange.read_faiss(index)
        if labels is None:
            return cls.build(matrix, metric=metric, recall=recall)
        return cls.build(pl.DataFrame({"id": labels, UNNAMED: matrix}), UNNAMED, "id", metric=metric, recall=recall)

    def to_faiss(self, *, k: int = querying.DEFAULT_K) -> Any:
        """Return a plain FAISS copy, whose labels are places in `ids`. Under cosine, normalise its queries.

        Inverted lists give an `IndexIVFFlat`, with `nprobe` set for searches of `k`.
        """
        return exchange.to_faiss(self.snapshot, k)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder. Whatever goes wrong, it holds a whole index, old or new, and nothing else is replaced."""
        with files.writing(path) as folder:
            files.save(self.snapshot, folder, self._history)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> Self:
        """Open a saved index, checking every file. With `mmap`, processes share the vectors through the file."""
        return cls(*files.load(path, mmap))

    @classmethod
    @contextmanager
    def editing(cls, path: str | os.PathLike[str]) -> Iterator[Self]:
        """Load a saved index to change it, and save it when the `with` block ends without an error."""
        files.read_manifest(Path(path).expanduser())
        with files.writing(path) as folder:
            index = cls.load(folder, mmap=True)
            yield index
            index.save(folder)

    def __reduce__(self) -> tuple[object, ...]:
        snapshot, parts = self.snapshot, []
        for segment, live in zip(snapshot.segments, snapshot.live, strict=True):
            if live is not None:
                segment = segment.keeping(live, segment.rows.take(live))
            parts.append((segment.rows, segment_files.as_arrow(segment.table), segment.search_arrays()))
        return self._unpickle, (parts, snapshot.settings, snapshot.next_row_number, copy.deepcopy(self._history))

    @classmethod
    def _unpickle(
        cls,
        parts: list[tuple[Rows, bytes, dict[str, Arrays]]],
        settings: Settings,
        next_row_number: int,
        history: files.History,
    ) -> Self:
        segments = tuple(
            Segment(gather_rows([(rows, np.arange(len(rows)))], rows.width), pl.read_ipc(table), **arrays)
            for rows, table, arrays in parts
        )
        return cls(Snapshot(settings, segments, (0,) * len(segments), next_row_number), history)

    def search(
        self,
        queries: Any,
        k: int | None = None,
        *,
        on: str | None = None,
        threshold: float | None = None,
        where: pl.Expr | None = None,
        by: Keys | None = None,
        columns: Columns | None = None,
        exclude: Any = None,
        max_hits: int | None = MAX_HITS,
        engine: Engine = "auto",
    ) -> pl.DataFrame:
        """Return `query` (its row number), `id`, `score` and `rank`: best score first, and ties in row order.

        Args:
            queries: One vector, a matrix, a column, or a table with its vectors in `on`.
            k: The most hits per query. The default is 10, or no limit if there is a `threshold`.
            threshold: The least score, inclusive.
            where: An expression over the kept columns. The hits are the best of the rows that pass.
            by: Key columns of the queries, or a dict from those to the index's. A query sees rows with equal keys only.
            columns: Kept columns to return too, as names or expressions.
            exclude: An id per query, or the queries' column of them. That row is left out of the query's hits.
            max_hits: A search that finds more is refused, never cut short.
            engine: "faiss" or "int8" chooses the screen. The answer is the same.
        """
        snapshot = self.snapshot
        querying.check_columns(snapshot, columns)
        if max_hits is not None:
            whole_number("max_hits", max_hits, least=0)
        given, rows = querying.read_queries(snapshot, queries, on)
        hits = snapshot.search(
            rows,
            k=querying.default_k(k, threshold),
            threshold=threshold,
            allowed=snapshot.passing(where),
            keys=None if by is None else querying.query_keys(snapshot, given, by),
            skip=None if exclude is None else querying.own_positions(snapshot, given, exclude),
            max_hits=max_hits,
            engine=engine,
        )
        return querying.hits_frame(snapshot, hits, columns)

    def search_ids(self, ids: Any, k: int | None = None, *, include_self: bool = False, **options: Any) -> pl.DataFrame:
        """`search`, with the stored rows of these ids as the queries. `query` is the place in `ids`."""
        frozen, ids = Index(self.snapshot), querying.as_ids(ids)
        exclude = None if include_self else ids
        return frozen.search(frozen.get(ids), k, on=frozen._vector_name, exclude=exclude, **options)

    def get(self, ids: Any) -> pl.DataFrame:
        """Return the rows of these ids, in that order, like `to_frame`. An unknown id is an error."""
        snapshot, ids = self.snapshot, querying.as_ids(ids)
        positions = snapshot.positions_of(ids)
        if (positions < 0).any():
            raise DataError(f"the index has no id {ids[int(positions.argmin())]!r}")
        distinct, places = np.unique(positions, return_inverse=True)
        return self._frame(snapshot.table[positions], snapshot.rows_at(distinct).take(places))

    def to_frame(self, *, vectors: bool = True) -> pl.DataFrame:
        """Return the kept columns and the stored vectors: float32, unit length under cosine, null where undefined."""
        snapshot = self.snapshot
        return self._frame(snapshot.live_table, snapshot.live_rows() if vectors else None)

    def _frame(self, table: pl.DataFrame, rows: Rows | None) -> pl.DataFrame:
        columns = [column for column in table if column.name != ROW_NUMBER]
        if rows is not None:
            vectors = pl.Series(self._vector_name, rows.matrix if rows.width else [None] * len(rows))
            if rows.undefined:
                vectors = vectors.zip_with(pl.Series(rows.defined), vectors.clear(len(rows)))
            columns.append(vectors)
        return frame_of(columns)

    def measure_recall(
        self,
        queries: Any,
        k: int | None = None,
        *,
        on: str | None = None,
        threshold: float | None = None,
        where: pl.Expr | None = None,
    ) -> float:
        """Return the mean share of these queries' exact hits that `search` finds."""
        snapshot = self.snapshot
        rows = querying.read_queries(snapshot, queries, on)[1]
        k, allowed = querying.default_k(k, threshold), snapshot.passing(where)
        found, true = (
            snapshot.search(rows, k=k, threshold=threshold, allowed=allowed, max_hits=MAX_HITS, exact=exact)
            for exact in (False, True)
        )
        return querying.mean_recall(found, true, len(rows))

    def upsert(self, data: Any, on: str | None = None) -> None:
        """Add rows, replacing those with the same ids. All of them go to the end of the row order."""
        if self.id is None:
            raise OptionError("this index's ids are row numbers, so upsert would overwrite unrelated rows; use add")
        self._append(data, on, replace=True)

    def add(self, data: Any, on: str | None = None) -> None:
        """Append rows. Row numbers go on from the highest ever given; an id that is already there is an error."""
        self._append(data, on, replace=False)

    def _append(self, data: Any, on: str | None, *, replace: bool) -> None:
        given = read_input(data, on, name="the vectors", preferred=self.on)
        with self._updating:
            snapshot = self.snapshot
            table = conform(_table_with_ids(given, self.id, snapshot.next_row_number), snapshot.schema)
            rows = read_rows(given.vectors, self.metric, width=snapshot.width, allocate=flat.allocate)
            positions = np.empty(0, np.int64) if self.id is None else snapshot.positions_of(table.to_series())
            if not replace and (positions >= 0).any():
                row = int((positions >= 0).argmax())
                raise DataError(f"id {table[row, 0]!r} at row {row} is in the index already; use upsert to replace it")
            self._update(positions, (rows, table))
        report_undefined(given.vectors.type.name if given.on else "the matrix", rows.undefined)

    def remove(self, ids: Any = None, *, where: pl.Expr | None = None) -> int:
        if (ids is None) == (where is None):
            raise OptionError("give the ids to remove, or where=, but not both")
        with self._updating:
            if (passing := self.snapshot.passing(where)) is not None:
                return self._update(np.flatnonzero(passing), None)
            return self._update(self.snapshot.positions_of(querying.as_ids(ids)), None)

    def _update(self, positions: Array, added: tuple[Rows, pl.DataFrame] | None) -> int:
        removals = np.unique(positions[positions >= 0])
        updates.apply(self.snapshot, removals, added, lambda snapshot: setattr(self, "snapshot", snapshot))
        return len(removals)

    def __len__(self) -> int:
        return len(self.snapshot)

    def __repr__(self) -> str:
        undefined = f" ({count:,} undefined)" if (count := self.undefined_rows) else ""
        has_lists = any(segment.lists for segment in self.snapshot.segments)
        kind = f"inverted lists at recall {self.recall:.3f}" if has_lists else "exact"
        memory = f"{self.nbytes / 1e6:,.1f} MB"
        return f"Index({len(self):,} rows{undefined}, width {self.width}, {self.metric}, {kind}, {memory})"

    @property
    def width(self) -> int | None:
        """The vectors' width; None until one has been added."""
        return self.snapshot.width or None

    @property
    def metric(self) -> Metric:
        return self.snapshot.settings.metric

    @property
    def on(self) -> str | None:
        """The column that the vectors came from; None for a matrix."""
        return self.snapshot.settings.on

    @property
    def _vector_name(self) -> str:
        return UNNAMED if self.on is None else self.on

    @property
    def id(self) -> str | None:
        """The id column's name; None if the ids are row numbers."""
        name = next(iter(self.snapshot.schema))
        return None if name == ROW_NUMBER else name

    @property
    def ids(self) -> pl.Series:
        """The ids, in row order."""
        return self.snapshot.live_table.to_series().alias(self.id or "id")

    @property
    def schema(self) -> pl.Schema:
        """The id column, if there is one, and the kept columns."""
        return pl.Schema(self.snapshot.kept_schema)

    @property
    def recall(self) -> float:
        """The mean recall at k = 10 that was measured on sample queries; 1.0 if searches are exact."""
        all_lists = [segment.lists for segment in self.snapshot.segments]
        return min((lists.measured_recall for lists in all_lists if lists), default=1.0)

    @property
    def undefined_rows(self) -> int:
        """How many rows match nothing, because their vector is null, empty, not finite, or zero under cosine."""
        snapshot = self.snapshot
        defined = [segment.rows.defined for segment in snapshot.segments]
        return len(snapshot) - int(np.count_nonzero(np.concatenate(defined)[snapshot.live_positions]))

    @property
    def nbytes(self) -> int:
        """The memory of vectors, codes, ids and columns, mapped or not."""
        return sum(segment.nbytes for segment in self.snapshot.segments)
