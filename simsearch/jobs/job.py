"""One call's work: where its tasks run, what it keeps in order to resume, and where its result goes."""

import itertools
import logging
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self, TypedDict, TypeVar

import polars as pl
import xxhash

from simsearch import parallel
from simsearch.errors import Option, OptionError, SimsearchError, StorageError
from simsearch.jobs.output import Output, write_part
from simsearch.jobs.parts import FORMAT_VERSION, Part, load_part, save_part
from simsearch.options import DEFAULT_MEMORY, byte_count
from simsearch.progress import progress
from simsearch.tables import store
from simsearch.tables.blocks import Block, Table
from simsearch.tables.inputs import open_table
from simsearch.tables.parquet import ParquetTable, close_cursors
from simsearch.tables.source import Source
from simsearch.tables.store import PathLike, is_url
from simsearch.tables.write import write

# Tasks in flight start few, so that later ones can use what earlier ones found, and grow by one as each ends.
_FIRST_IN_FLIGHT, _MOST_IN_FLIGHT = 8, 512

_log = logging.getLogger("simsearch")

Tag = TypeVar("Tag")


class JobOptions(TypedDict, total=False):
    """What every job takes besides `out`. The table functions' overloads are built from this."""

    memory: int | str
    executor: Executor | None
    work_dir: PathLike | None


class Task(NamedTuple):
    name: str | None  # of its part; None for a result that is not worth keeping
    call: Callable[[], Part]  # must pickle


class _Sent:
    """A task as an executor gets it. It runs on the one thread that it is given."""

    def __init__(self, call: Callable[[], Part]) -> None:
        self._call, self._token = call, uuid.uuid4().hex

    def __call__(self) -> Part:
        with parallel.thread_limit(1):
            return self._call()

    def __dask_tokenize__(self) -> str:
        """Dask would otherwise hash the whole task, and replay the result or error of an equal one."""
        return self._token


def _check_executor(executor: object) -> None:
    if not isinstance(executor, Executor | None):
        raise OptionError(
            Option("executor"), f" should be an Executor, such as client.get_executor(); found {executor!r}"
        )
    context = getattr(executor, "_mp_context", None)  # a process pool does not say in public how it starts workers
    if context is not None and context.get_start_method() == "fork":
        raise OptionError(
            "this process pool forks, which hangs Polars; make it with mp_context=multiprocessing.get_context('spawn')"
        )


def _write_extended(block: Block, names: list[str], columns: list[pl.Series], path: str) -> Part:
    write_part(block.read(names).hstack(columns), path)
    return {}


class Job:
    """A context manager. Its folder is made on first need, and outlives only a failure that is worth resuming."""

    def __init__(
        self,
        name: str,
        *,
        out: PathLike | None = None,
        memory: int | str = DEFAULT_MEMORY,
        executor: Executor | None = None,
        work_dir: PathLike | None = None,
    ) -> None:
        _check_executor(executor)
        self.name, self.executor = name, executor
        self.memory = byte_count(memory)
        self.output = None if out is None else Output(out)
        self._work_dir = None if work_dir is None else store.absolute(work_dir)
        self.durable = out is not None or work_dir is not None  # whether a later attempt can find its folder
        self._has_many_blocks = False
        self._tables: list[Table] = []
        self._facts: list[object] = [name, self.memory]
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        close_cursors()
        self._cleanup.close()
        would_fail_again = isinstance(error, SimsearchError) and not isinstance(error, StorageError)
        if "folder" in vars(self) and (error is None or would_fail_again or not self.durable):
            store.remove_folder(self.folder)

    def open(self, source: Source) -> Table:
        """Return an input as blocks. If it has to be copied to be read that way, the copy goes in the job's folder."""
        if self.output is not None:
            source.check_output(self.output.path)
        name = f"input-{len(self._tables)}"
        return open_table(source, memory=self.memory, scratch=lambda: f"{self.folder}/{name}", resumable=self.durable)

    @contextmanager
    def progress(self, description: str, total: float) -> Iterator[Callable[[float], None]]:
        """Show a bar that ends with the job at the latest, even if an error leaves its generator suspended."""
        with self._cleanup.enter_context(ExitStack()) as bar:
            yield bar.enter_context(progress(description, total))

    def depends_on(self, *facts: object) -> None:
        """Record options that shape the parts. Call it before `map`."""
        self._facts += facts

    def reads(self, table: Table, *facts: object) -> None:
        """Record that the parts depend on an input, and on how it is read. Call it before `map`."""
        self._tables += [] if table in self._tables else [table]
        self.depends_on(*facts)

    def cut(self, table: Table, most_rows: int) -> list[Block]:
        """Return an input's blocks."""
        blocks = list(table.blocks(max(1, most_rows)))
        self.reads(table, most_rows)
        self._has_many_blocks |= len(blocks) > 1
        return blocks

    @cached_property
    def folder(self) -> str:
        if self._work_dir is not None:
            owner = xxhash.xxh3_64_hexdigest(self.output.path.encode() if self.output else b"")
            folder = f"{self._work_dir}/{self.name}-{owner}.parts"
        elif self.output is not None:
            parent, _, name = self.output.path.rpartition("/")
            folder = f"{parent}/.{name}.parts"
        else:
            return store.absolute(tempfile.mkdtemp(prefix="simsearch-"))
        if not is_url(folder):
            self._lock(folder)
        return folder

    def _lock(self, folder: str) -> None:
        from filelock import FileLock, Timeout

        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            self._cleanup.enter_context(FileLock(f"{folder}/lock", blocking=False))
        except Timeout:
            raise StorageError(f"another job is working in {folder}; wait for it, or choose another output") from None

    @cached_property
    def parts_folder(self) -> str:
        """Return the folder for these inputs and options, having cleared away parts that were made for others."""
        import cloudpickle

        facts = cloudpickle.dumps([self._facts, [table.fingerprint() for table in self._tables]])
        name, parent = f"v{FORMAT_VERSION}-{xxhash.xxh3_128_hexdigest(facts)}", f"{self.folder}/parts"
        if any(not file.startswith(name) for file in store.files_under(parent)):
            _log.warning("the inputs or options changed since the last attempt, so its work in %s is redone", parent)
            store.remove_folder(parent)
        return f"{parent}/{name}"

    @cached_property
    def finished(self) -> set[str]:
        """Return the files that an earlier attempt left in `parts_folder`."""
        return set(store.files_under(self.parts_folder))

    def _keeps(self, task: Task) -> bool:
        return task.name is not None and self.durable and self._has_many_blocks

    def _recall(self, task: Task) -> Part | None:
        if self._keeps(task) and f"{task.name}.npz" in self.finished:
            return load_part(f"{self.parts_folder}/{task.name}.npz")
        return None

    def _keep(self, task: Task, part: Part) -> Part:
        if self._keeps(task):
            save_part(f"{self.parts_folder}/{task.name}.npz", part)
        return part

    def map(self, tasks: Iterable[tuple[Tag, Task]], *, here: bool = False) -> Iterator[tuple[Tag, Part]]:
        """Yield each task's tag and part, in order. Tasks are drawn as late as they can be.

        `here` is for tasks that read what only this process has. They are neither sent away nor kept.
        """
        if here:
            yield from ((tag, task.call()) for tag, task in tasks)
            return
        if self.executor is not None:
            try:
                yield from self._map_on(self.executor, iter(tasks))
            except (BrokenExecutor, CancelledError) as error:
                advice = "the same call resumes where this one stopped" if self.durable else "run the call again"
                raise StorageError(f"the scheduler or its workers were lost; once they are back, {advice}") from error
            return
        for tag, task in tasks:
            part = self._recall(task)
            yield tag, self._keep(task, task.call()) if part is None else part

    def _map_on(self, executor: Executor, tasks: Iterator[tuple[Tag, Task]]) -> Iterator[tuple[Tag, Part]]:
        queue: deque[tuple[Tag, Future[Part]]] = deque()
        running: dict[Future[Part], Task] = {}
        self._cleanup.callback(lambda: [future.cancel() for future in list(running)])
        in_flight = _FIRST_IN_FLIGHT
        while True:
            for tag, task in islice(tasks, in_flight - len(queue)):
                if (part := self._recall(task)) is None:
                    future = executor.submit(_Sent(task.call))
                    running[future] = task
                else:
                    future = Future()
                    future.set_result(part)
                queue.append((tag, future))
            if not queue:
                return
            tag, future = queue.popleft()
            while future in running:
                for done in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    self._keep(running.pop(done), done.result())
            yield tag, future.result()
            in_flight = min(in_flight + 1, _MOST_IN_FLIGHT)

    def check_inputs(self) -> None:
        for table in self._tables:
            table.check_unchanged()

    def counted_first(self, found: Iterable[Tag]) -> Iterator[Tag]:
        """Find all of a result that stays in memory before any is made into frames, in case it is to be refused."""
        if self.output is not None:
            yield from found
            return
        held = deque(found)
        while held:
            yield held.popleft()

    def deliver(self, frames: Iterable[pl.DataFrame]) -> pl.DataFrame | int:
        """Join one or more frames into the result; or write them to the output, and return the number of rows."""
        if self.output is None:
            return pl.concat(list(frames), rechunk=False)
        heights: list[int] = []

        def checked() -> Iterator[pl.DataFrame]:
            for frame in frames:
                if frame.height or not heights:
                    heights.append(frame.height)
                    yield frame
            self.check_inputs()

        if self.output.is_folder:
            paths = []
            for number, frame in enumerate(checked()):
                paths.append(f"{self.folder}/result/{number}.parquet")
                write_part(frame, paths[-1])
            self.output.publish(paths)
        else:
            write(checked(), self.output.path)
        return sum(heights)

    def deliver_extended(self, table: Table, added: Iterable[tuple[Block, list[pl.Series]]]) -> pl.DataFrame | int:
        """Deliver a table with columns added to each block. From files to a folder, the workers read and write."""
        names = table.schema.names()
        if (
            self.executor is None
            or self.output is None
            or not self.output.is_folder
            or not isinstance(table, ParquetTable)
        ):
            return self.deliver(block.read(names).hstack(columns) for block, columns in added)
        paths = (f"{self.folder}/result/{number}.parquet" for number in itertools.count())
        tasks = (
            (path, Task(None, partial(_write_extended, block, names, columns, path)))
            for (block, columns), path in zip(added, paths, strict=False)
        )
        written = [path for path, _part in self.map(tasks)]
        self.check_inputs()
        self.output.publish(written)
        return table.rows
