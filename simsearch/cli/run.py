"""One run of a command: its inputs, where its result goes, and its summary."""

import errno
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import polars as pl

import simsearch as ss
from simsearch import progress
from simsearch.cli.messages import counted, describe, printable, say, spelt
from simsearch.cli.show import print_json_lines, print_table
from simsearch.errors import DataError, OptionError, SchemaError, SimsearchError, require_columns
from simsearch.tables.columns import find_column
from simsearch.tables.read import open_path
from simsearch.tables.sheets import ENCODING, write_sheet
from simsearch.tables.source import Source
from simsearch.tables.write import check_destination, check_output, write

CONNECT_SECONDS = 10


class _Remarks(logging.Handler):
    """Gathers what the library logs, since a line in the middle of a progress bar would be lost."""

    def __init__(self, flags: Mapping[str, list[str]]) -> None:
        super().__init__()
        self._flags = flags
        self.undefined = 0
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "undefined_rows"):
            self.undefined += record.undefined_rows
        else:
            line = record.msg % tuple(spelt(part, self._flags) for part in record.args) if record.args else record.msg
            (self.warnings if record.levelno >= logging.WARNING else self.notes).append(line)


class Run:
    def __init__(
        self,
        flags: Mapping[str, list[str]],
        *,
        prints_table: bool,
        out: str | None = None,
        verbose: bool | None = None,
        scheduler: str | None = None,
        memory: str | None = None,
        work_dir: str | None = None,
        **reading: Any,
    ) -> None:
        self.out = None if out == "-" else out
        self.writes_folder = "memory" in flags and (out or "").endswith(("/", os.sep))
        self.scheduler = scheduler
        self.job_options = {name: value for name, value in (("memory", memory), ("work_dir", work_dir)) if value}
        self.inputs: list[Source] = []
        self.remarks = _Remarks(flags)
        self._flags, self._reading, self._verbose = flags, reading, verbose
        self._piped = prints_table and self.out is None and not sys.stdout.isatty()
        self._outcome = ""
        self._piped_in: str | None = None  # the file that holds standard input
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self.out is not None and not self.writes_folder:
            check_output(self.out)
        logger = logging.getLogger("simsearch")
        logger.addHandler(self.remarks)
        self._stack.callback(logger.removeHandler, self.remarks)
        self._stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        if not self._talks:
            self._stack.enter_context(progress.hidden())
        return self

    @property
    def _talks(self) -> bool:
        return not self._piped if self._verbose is None else self._verbose

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        progress.clear()
        with self._stack:
            if isinstance(error, SimsearchError):
                raise type(error)(self._in_our_words(error)) from error
            if error is None:
                self._summarise()

    def _in_our_words(self, error: SimsearchError) -> str:
        """Spell the library's keywords as options, and say which files were being read."""

        message = describe(SimsearchError(*(str(spelt(part, self._flags)) for part in error.parts)))
        if self._piped_in is not None:
            message = message.replace(self._piped_in, "standard input")
        names = list(dict.fromkeys(str(source.name) for source in self.inputs))
        if isinstance(error, SchemaError | DataError) and names and not any(name in message for name in names):
            return f"{', '.join(names)}: {message}"
        return message

    def _summarise(self) -> None:
        remarks = self.remarks
        if self._verbose is not False:
            for line in dict.fromkeys([*(remarks.notes if self._talks else []), *remarks.warnings]):
                say(f"simsearch: {line}")
        if self._outcome and (self._talks or (remarks.undefined and self._verbose is None)):
            counts = [source.rows for source in self.inputs if source.rows is not None]
            rows_in = "".join(f"{count:,} + " for count in counts[:-1])
            rows_in += f"{counted(counts[-1], 'row')} in, " if counts else ""
            used = " + ".join(", ".join(dict.fromkeys(source.used)) for source in self.inputs if source.used)
            say(f"{rows_in}{self._outcome}, {remarks.undefined:,} undefined" + f" (using {used})" * bool(used))

    def read(self, path: str, **reading: Any) -> Source:
        if self.is_index(path):
            raise OptionError(f"{path} is an index, but a table is needed in that place")
        if path == "-":
            path = self._piped_in = os.path.join(self._stack.enter_context(tempfile.TemporaryDirectory()), "in.jsonl")
            with open(path, "wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        source = open_path(path, **self._reading | reading)
        source.name = "standard input" if path == self._piped_in else path
        if self.out is not None:
            source.check_output(self.out)
        self.inputs.append(source)
        return source

    def read_sheet(self, path: str) -> Source:
        """Read answers, of which only the ids, the codes and the labels matter."""
        return self.read(path, encoding=self._reading.get("encoding", ENCODING))

    def batches(self, source: Source, doing: str) -> Iterator[tuple[pl.DataFrame, int]]:
        """Yield a source's batches, each with the number of its first row. A text file shows its own progress."""
        first_row = 0
        with (
            nullcontext(lambda _rows: None) if source.rows is None else progress.progress(doing, source.rows) as advance
        ):
            for batch in source.batches():
                yield batch, first_row
                first_row += len(batch)
                advance(len(batch))

    def is_index(self, path: str) -> bool:
        if not Path(path).expanduser().is_dir():
            return False
        from simsearch.index.files import is_saved  # loads Numba

        return is_saved(path)

    def read_index(self, path: str) -> "ss.Index":
        return ss.Index.load(path, mmap=True)

    def check_index_destination(self, path: str) -> None:
        if not Path(path).expanduser().resolve().parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "The folder does not exist", path)
        for source in self.inputs:
            source.check_output(path)

    def column(self, name: str | None, schema: pl.Schema) -> str | None:
        return None if name is None else find_column(name, schema)

    def columns(self, names: Sequence[str] | None, schema: pl.Schema) -> list[str] | None:
        """Find the columns that an option names. They come as repeated options, or with commas between them."""
        parts = [part for name in names or () for part in ([name] if name in schema else name.split(","))]
        return [find_column(part, schema) for part in parts] or None

    def condition(self, sql: str | None, schema: pl.Schema) -> pl.Expr | None:
        if sql is None:
            return None
        try:
            condition = pl.sql_expr(sql)
            require_columns(condition.meta.root_names(), schema)
            schema.to_frame(eager=True).clear(1).filter(condition)
        except pl.exceptions.PolarsError as error:
            remedy = "; text, such as a CSV file's cells, needs a cast: price::float < 10" * ("string" in str(error))
            raise OptionError(f"cannot use --where {sql!r}: {describe(error)}{remedy}") from error
        return condition

    def report(self, lines: Iterable[str]) -> None:
        """Print a result that is no table."""
        for line in lines:
            print(printable(line))

    def finish(self, outcome: str) -> None:
        self._outcome = outcome

    def check_not_an_input(self, path: str | None) -> None:
        """For a result that is no table, and so cannot be meant to take an input's place."""
        if path is None:
            return
        check_destination(path)
        target = Path(path).expanduser().resolve()
        if any(Path(str(source.path)).expanduser().resolve() == target for source in self.inputs):
            raise OptionError(f"{path} is an input, and would be lost; choose another name for the result")
        for source in self.inputs:
            source.check_output(path)

    def check_distinct(self, *paths: str | None) -> None:
        targets = [Path(path).expanduser().resolve() for path in paths if path is not None]
        if repeated := [target for target in targets if targets.count(target) > 1]:
            raise OptionError(f"{repeated[0]} is named for two results, so one would be lost")

    def deliver(self, table: pl.DataFrame | Iterable[pl.DataFrame]) -> None:
        rows = 0

        def batches() -> Iterator[pl.DataFrame]:
            nonlocal rows
            for batch in [table] if isinstance(table, pl.DataFrame) else table:
                rows += len(batch)
                yield batch

        if self.out is not None:
            write(batches(), self.out)
        else:
            (print_json_lines if self._piped else print_table)(batches())
        self.finish(f"{counted(rows, 'row')} out")

    def deliver_sheet(self, sheet: pl.DataFrame) -> None:
        if self.out is None:
            return self.deliver(sheet)
        write_sheet(sheet, self.out)
        self.finish(f"{counted(len(sheet), 'question')} out")

    def deliver_job(self, job: Callable[..., Any]) -> None:
        """Run one of the streaming functions, which writes to a path itself."""
        cluster = {} if self.scheduler is None else {"executor": self._executor(self.scheduler)}
        result = job(out=self.out, **self.job_options, **cluster)
        if isinstance(result, pl.DataFrame):
            self.deliver(result)
        else:
            self.finish(f"{counted(result, 'row')} out")

    def _executor(self, address: str) -> Any:
        try:
            from distributed import Client
            from distributed.comm.addressing import get_address_host
        except ModuleNotFoundError:
            raise OptionError("--scheduler needs Dask; install simsearch[dask]") from None
        try:
            get_address_host(address)  # a client that fails on its address hangs when it is dropped
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, TypeError) as error:
            raise OptionError(f"no Dask scheduler answers at {address}; is it running? ({error})") from None
        self._stack.callback(client.close)
        if not client.nthreads():  # type: ignore[no-untyped-call]
            say(f"simsearch: waiting for a worker; start one with: dask worker {address}")
        return client.get_executor()  # type: ignore[no-untyped-call]
