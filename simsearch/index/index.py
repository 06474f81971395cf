"""The public index."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from simsearch.errors import DataError, Option, OptionError, require_choice
from simsearch.index import building, exchange, files, querying, updates
from simsearch.index.querying import DEFAULT_K, Ids, Keys
from simsearch.index.snapshot import Columns, Snapshot
from simsearch.options import DEFAULT_MEMORY, byte_count
from simsearch.search.driver import DEFAULT_LIMIT
from simsearch.search.rows import Metric
from simsearch.search.schedule import Engine
from simsearch.search.training import check_recall
from simsearch.tables.blocks import UNNAMED, frame_of
from simsearch.tables.inputs import TableLike, read_input

if TYPE_CHECKING:
    import faiss


class Index:
    """Vectors with their ids and columns, for similarity search.

    Make one with `build`, `load` or `from_faiss`. It is safe to share between threads: a search sees the state before
    an update or after it.

    Args:
        snapshot: The rows. Only simsearch itself calls the constructor.
        history: Which saved copies of the index this object has seen. None means that it has seen none.

    Examples:
        >>> products = pl.DataFrame({"sku": ["a", "b", "c"], "emb": [[1.0, 0.0], [0.0, 1.0], [3.0, 4.0]]})
        >>> index = Index.build(products, on="emb", id="sku")
        >>> index.search([0.0, 2.0], k=2).select("id", "rank").rows()
        [('b', 1), ('c', 2)]
    """

    def __init__(self, snapshot: Snapshot, history: files.History | None = None) -> None:
        self.snapshot = snapshot  # replaced whole by each update
        self._history = history or files.History()
        self._updating = threading.Lock()

    @classmethod
    def build(
        cls,
        data: TableLike,
        on: str | None = None,
        id: str | None = None,
        *,
        metric: Metric = "cosine",
        recall: float = 1.0,
        sample: TableLike | None = None,
        out: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
    ) -> Self:
        """Index a table's vectors, and keep its other columns.

        Args:
            data: A frame, a lazy frame, a path, anything that exports Arrow, or a matrix.
            on: The column of vectors. None takes the only one.
            id: A column with no nulls or repeats. None makes the row numbers the ids.
            metric: "cosine" stores the vectors at unit length; "dot" stores them as they are.
            recall: The least mean share of the true best rows that a search should find. 1 is an exact search.
            sample: Typical queries to measure recall on, which are saved with the index. None holds out some rows.
            out: A folder to build the index in, reading `data` a batch at a time. None builds it in memory.
            memory: The budget of a build with `out`, such as "500MB" or a number of bytes. None means 1GB.

        Returns:
            The index, which is mapped if there is an `out`.

        Examples:
            >>> pl.DataFrame({"emb": [[1.0, 0.0], [0.0, 1.0]]}).write_parquet("corpus.parquet")
            >>> len(Index.build("corpus.parquet", out="corpus.index", memory="200MB"))
            2
        """
        recall = check_recall(recall)
        require_choice("metric", metric, ("cosine", "dot"))
        if out is None:
            if memory is not None:
                raise OptionError(Option("memory"), " bounds a build that writes to a folder; give ", Option("out="))
            given = read_input(data, on, name="the vectors", numbered=id is None)
            return cls(building.in_memory(given, id, building.settings_for(given, metric, recall, sample)))
        stream = building.Stream(data, on, id, out, byte_count(DEFAULT_MEMORY if memory is None else memory))
        return cls(*building.into_folder(stream, building.settings_for(stream.first, metric, recall, sample), out))

    @classmethod
    def from_faiss(cls, index: "faiss.Index", *, metric: Metric = "dot", recall: float = 1.0) -> Self:
        """Copy a FAISS index.

        Args:
            index: A flat or IVF-flat inner-product index, with or without an `IndexIDMap`.
            metric: As in `build`. The default gives the scores that FAISS does.
            recall: As in `build`.

        Returns:
            An index whose ids are the FAISS labels.

        Examples:
            >>> len(Index.from_faiss(Index.build(np.eye(3)).to_faiss()))
            3
        """
        matrix, labels = exchange.read_faiss(index)
        if labels is None:
            return cls.build(matrix, metric=metric, recall=recall)
        return cls.build(pl.DataFrame({"id": labels, UNNAMED: matrix}), UNNAMED, "id", metric=metric, recall=recall)

    def to_faiss(self, *, k: int = DEFAULT_K) -> "faiss.Index":
        """Copy the vectors into a plain FAISS index. Under cosine, normalise the queries that you give it.

        Args:
            k: Under a recall target, the size of search that `nprobe` is set for.

        Returns:
            An `IndexFlatIP`, or an `IndexIVFFlat` under a recall target. Its labels are places in `ids`.

        Examples:
            >>> Index.build(np.eye(3)).to_faiss().ntotal
            3
        """
        return exchange.to_faiss(self.snapshot, k)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to a folder, or just its changes if the folder holds an earlier state of it.

        Whatever goes wrong, the folder holds a whole index, old or new. A save that would undo another's is refused.

        Args:
            path: A new or empty folder, or one that holds an index.

        Examples:
            >>> Index.build(np.eye(3)).save("small.index")
        """
        with files.writing(path) as folder:
            files.save(self.snapshot, folder, self._history)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> Self:
        """Open a saved index.

        Args:
            path: The folder that `save` wrote.
            mmap: False reads and checks everything now. True leaves the vectors and codes in their files, and checks
                them as they are read.

        Returns:
            The index.

        Examples:
            >>> Index.build(np.eye(3)).save("small.index")
            >>> len(Index.load("small.index", mmap=True))
            3
        """
        return cls(*files.load(path, mmap))

    def verify(self) -> None:
        """Check all of a mapped index's files now, rather than as they are read. Damage raises `StorageError`.

        Examples:
            >>> Index.build(np.eye(3), out="small.index").verify()
        """
        for segment in self.snapshot.segments:
            segment.verify()

    @classmethod
    @contextmanager
    def editing(cls, path: str | os.PathLike[str]) -> Iterator[Self]:
        """Change a saved index in a `with` block, while other writers wait. Readers do not wait.

        Args:
            path: The folder that `save` wrote.

        Returns:
            A context that gives the mapped index, and saves it if the block ends without an error.

        Examples:
            >>> Index.build(np.eye(3)).save("small.index")
            >>> with Index.editing("small.index") as index:
            ...     index.remove(0)
            1
        """
        files.read_manifest(Path(path).expanduser())
        with files.writing(path) as folder:
            index = cls.load(folder, mmap=True)
            yield index
            index.save(folder)

    def __reduce__(self) -> tuple[object, ...]:
        return self._unpickle, (files.pack(self.snapshot), copy.deepcopy(self._history))

    @classmethod
    def _unpickle(cls, packed: files.Packed, history: files.History) -> Self:
        return cls(files.unpack(packed), history)

    def search(
        self,
        queries: TableLike,
        k: int | None = None,
        *,
        on: str | None = None,
        threshold: float | None = None,
        where: pl.Expr | None = None,
        by: Keys | None = None,
        distinct: str | list[str] | None = None,
        columns: Columns | None = None,
        exclude: Ids | None = None,
        max_hits: int | None = DEFAULT_LIMIT,
        engine: Engine = "auto",
    ) -> pl.DataFrame:
        """Find each query's most similar rows.

        Args:
            queries: One vector, a matrix, a column or a table.
            k: The most hits per query. None means 10, or no limit if there is a `threshold`.
            on: The queries' column of vectors. None takes the one named like the index's, or else the only one.
            threshold: The least score, inclusive, compared with the reported Float32. None sets no bound.
            where: An expression over the kept columns. The hits are the best of the rows that pass. None allows all.
            by: Key columns of the queries, or a dict from those to the index's. A query sees only the rows with equal,
                non-null keys. None lets it see all.
            distinct: Kept columns that name each row's document. Only the best row of a document is returned, and `k`
                counts documents. A row with a null there is a document of its own, as every row is under None.
            columns: Kept columns to return too, as names or expressions. None returns none.
            exclude: An id per query, or the name of the queries' column of them. That row is left out of the query's
                hits. None leaves nothing out.
            max_hits: A search that finds more is refused with `LimitError`, never cut short. None sets no limit.
            engine: "auto" uses the int8 screen on x86 CPUs with AVX2 and ARM CPUs with `sdot`, and FAISS's own search
                elsewhere. "int8" and "faiss" force one. An exact answer is the same under each.

        Returns:
            `query` (its row number), `id`, `score` and `rank`, with the best score first and ties in row order.

        Examples:
            >>> chunks = pl.DataFrame({"doc": ["a", "a", "b"], "emb": [[1.0, 0.0], [4.0, 3.0], [0.0, 1.0]]})
            >>> Index.build(chunks).search([1.0, 0.0], k=2, distinct="doc", columns="doc").rows()
            [(0, 0, 1.0, 1, 'a'), (0, 2, 0.0, 2, 'b')]
        """
        snapshot = self.snapshot
        if columns is not None:
            querying.check_columns(snapshot, columns)
        others, rows = querying.read_queries(snapshot, queries, on, by, exclude)
        hits = snapshot.search(
            rows,
            k=querying.default_k(k, threshold),
            threshold=threshold,
            allowed=snapshot.passing(where),
            keys=None if by is None else querying.query_keys(others, by),
            skip=None if exclude is None else querying.own_positions(snapshot, others, exclude, len(rows)),
            documents=None if distinct is None else querying.documents(snapshot, distinct),
            max_hits=max_hits,
            engine=engine,
        )
        return querying.hits_frame(snapshot, hits, columns)

    def search_ids(self, ids: Ids, k: int | None = None, *, include_self: bool = False, **options: Any) -> pl.DataFrame:
        """Search with stored rows as the queries.

        Args:
            ids: One id or many. An unknown id is an error.
            k: As in `search`.
            include_self: Whether a row may find itself.
            **options: Other options of `search`.

        Returns:
            What `search` does. `query` is the place in `ids`.

        Examples:
            >>> Index.build([[1.0, 0.0], [0.0, 1.0], [4.0, 3.0]]).search_ids(0, k=1)["id"].to_list()
            [2]
        """
        frozen, wanted = Index(self.snapshot), querying.as_ids(ids)
        exclude = None if include_self else wanted
        return frozen.search(frozen.get(wanted), k, on=frozen.snapshot.vector_name, exclude=exclude, **options)

    def get(self, ids: Ids) -> pl.DataFrame:
        """Read rows by id.

        Args:
            ids: One id or many. An unknown id is an error.

        Returns:
            The rows in the order of `ids`, with the columns of `to_frame`.

        Examples:
            >>> Index.build([[2.0, 0.0], [0.0, 2.0]]).get(1).rows()
            [([0.0, 1.0],)]
        """
        snapshot, wanted = self.snapshot, querying.as_ids(ids)
        positions = snapshot.positions_of(wanted)
        if (positions < 0).any():
            raise DataError(f"the index has no id {wanted[int(positions.argmin())]!r}")
        distinct, places = np.unique(positions, return_inverse=True)
        vectors = snapshot.as_column(snapshot.rows_at(distinct).take(places))
        return frame_of([*snapshot.kept_columns[positions], vectors])

    def to_frame(self, *, vectors: bool = True) -> pl.DataFrame:
        """Read all the rows.

        Args:
            vectors: False leaves out the vectors, and does not read them.

        Returns:
            The kept columns and then the stored vectors: float32, of unit length under cosine, null where undefined.

        Examples:
            >>> Index.build(pl.DataFrame({"name": ["a"], "emb": [[2.0, 0.0]]})).to_frame(vectors=False).rows()
            [('a',)]
        """
        snapshot = self.snapshot
        columns = snapshot.only_live(snapshot.kept_columns)
        return frame_of([*columns, snapshot.as_column(snapshot.live_rows())] if vectors else columns)

    def measure_recall(
        self,
        queries: TableLike,
        k: int | None = None,
        *,
        on: str | None = None,
        threshold: float | None = None,
        where: pl.Expr | None = None,
    ) -> float:
        """Compare `search` with an exact search.

        Args:
            queries: As in `search`.
            k: As in `search`.
            on: As in `search`.
            threshold: As in `search`.
            where: As in `search`.

        Returns:
            The mean share of the queries' exact hits that `search` finds.

        Examples:
            >>> Index.build(np.eye(3)).measure_recall(np.eye(3), k=1)
            1.0
        """
        snapshot = self.snapshot
        rows = querying.read_queries(snapshot, queries, on)[1]
        k, allowed = querying.default_k(k, threshold), snapshot.passing(where)
        found, true = (
            snapshot.search(rows, k=k, threshold=threshold, allowed=allowed, exact=exact) for exact in (False, True)
        )
        return querying.mean_recall(found, true, len(rows))

    def upsert(self, data: TableLike, on: str | None = None) -> None:
        """Add rows, replacing those with the same ids. All of them go to the end of the row order.

        Args:
            data: A table with the index's columns.
            on: Its column of vectors. None takes the one named like the index's, or else the only one.

        Examples:
            >>> index = Index.build(pl.DataFrame({"sku": ["a", "b"], "emb": np.eye(2)}), id="sku")
            >>> index.upsert(pl.DataFrame({"sku": ["a", "c"], "emb": np.eye(2)}))
            >>> index.ids.to_list()
            ['b', 'a', 'c']
        """
        if self.id is None:
            raise OptionError("this index's ids are row numbers, so upsert would overwrite unrelated rows; use add")
        self._append(data, on, replace=True)

    def add(self, data: TableLike, on: str | None = None) -> None:
        """Append rows. An id that is already there is an error; row numbers go on from the highest ever given.

        Args:
            data: A table with the index's columns, or a matrix if it keeps none.
            on: Its column of vectors. None takes the one named like the index's, or else the only one.

        Examples:
            >>> index = Index.build(np.eye(2))
            >>> index.add([[1.0, 1.0]])
            >>> index.ids.to_list()
            [0, 1, 2]
        """
        self._append(data, on, replace=False)

    def _append(self, data: TableLike, on: str | None, *, replace: bool) -> None:
        given = read_input(data, on, name="the vectors", preferred=self.on, like=self.schema, numbered=self.id is None)
        with self._updating:
            updates.append(self.snapshot, given, self._publish, replace=replace)

    def remove(self, ids: Ids | None = None, *, where: pl.Expr | None = None) -> int:
        """Remove rows by id or by a filter. Other rows keep their ids.

        Args:
            ids: One id or many. Unknown ids are passed over. Give either this or `where`.
            where: An expression over the kept columns. The rows for which it is true are removed.

        Returns:
            How many rows were removed.

        Examples:
            >>> index = Index.build(pl.DataFrame({"doc": ["a", "a", "b"], "emb": np.eye(3)}))
            >>> index.remove(where=pl.col("doc") == "a")
            2
        """
        if (ids is None) == (where is None):
            raise OptionError("give either the ids to remove or ", Option("where="))
        with self._updating:
            snapshot = self.snapshot
            passing = snapshot.passing(where)
            positions = snapshot.positions_of(querying.as_ids(ids)) if passing is None else np.flatnonzero(passing)
            return updates.apply(snapshot, positions, None, self._publish)

    def _publish(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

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
        """What the scores are: "cosine" or "dot"."""
        return self.snapshot.settings.metric

    @property
    def on(self) -> str | None:
        """The column that the vectors came from; None for a matrix."""
        return self.snapshot.settings.on

    @property
    def id(self) -> str | None:
        """The id column's name; None if the ids are row numbers."""
        return self.snapshot.id_name

    @property
    def ids(self) -> pl.Series:
        """The ids, in row order."""
        snapshot = self.snapshot
        return snapshot.only_live(snapshot.ids.to_frame()).to_series().alias(self.id or "id")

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
        return self.snapshot.undefined

    @property
    def nbytes(self) -> int:
        """The memory that searches need: codes, ids and columns, and the vectors unless they are mapped."""
        return sum(segment.nbytes for segment in self.snapshot.segments)
