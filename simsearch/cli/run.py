"""One run of a command: its inputs, where its result goes, and its summary."""

import errno
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import polars as pl

from simsearch import progress
from simsearch.cli.declare import given
from simsearch.cli.inputs import Input, SavedIndex
from simsearch.cli.messages import counted, describe, printable, say
from simsearch.cli.show import print_json_lines, print_table
from simsearch.errors import DataError, OptionError, SchemaError, SimsearchError
from simsearch.tables.write import check_destination, check_output, write

CONNECT_SECONDS = 10


class _Remarks(logging.Handler):
    """Gathers what the library logs, since a line in the middle of a progress bar would be lost."""

    def __init__(self) -> None:
        super().__init__()
        self.undefined = 0
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "undefined_rows"):
            self.undefined += record.undefined_rows
        else:
            (self.warnings if record.levelno >= logging.WARNING else self.notes).append(record.getMessage())


class Run:
    def __init__(
        self,
        options: Collection[str],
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
        self.writes_folder = "memory" in options and (out or "").endswith(("/", os.sep))
        self.scheduler = scheduler
        self.job_options = given(memory=memory, work_dir=work_dir)
        self.inputs: list[Input] = []
        self.remarks = _Remarks()
        self._options, self._reading, self._verbose = options, reading, verbose
        self._piped = prints_table and self.out is None and not sys.stdout.isatty()
        self._outcome = ""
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

        def as_option(match: re.Match[str]) -> str:
            name, value = match[1] or match[3], match[2]
            if name is None or name not in self._options:
                return match[0]
            flag = "-" + name if len(name) == 1 and name in "kn" else "--" + name.replace("_", "-")
            opposite = "--lower-is-closer" if name == "higher_is_closer" else f"--no-{flag[2:]}"
            return {None: flag, "": flag, "True": flag, "False": opposite}.get(value, f"{flag} {value}")

        quoted = r"""(?<!\w)'[^']*'|"[^"]*\""""  # users' text
        message = re.sub(
            rf"{quoted}|(?<![\w/])(\w+)=(\w*)|(?<!\S)(\w+_\w+|^\w+(?= must))(?![\w./:])", as_option, describe(error)
        )
        names = list(dict.fromkeys(source.name for source in self.inputs))
        if isinstance(error, SchemaError | DataError) and names and not any(name in message for name in names):
            return f"{', '.join(names)}: {message}"
        return message

    def _summarise(self) -> None:
        remarks = self.remarks
        if self._verbose is not False:
            for line in dict.fromkeys([*(remarks.notes if self._talks else []), *remarks.warnings]):
                say(f"simsearch: {self._in_our_words(SimsearchError(line))}")
        if self._outcome and (self._talks or (remarks.undefined and self._verbose is None)):
            counts = [source.rows for source in self.inputs if source.rows is not None]
            rows_in = "".join(f"{count:,} + " for count in counts[:-1])
            rows_in += f"{counted(counts[-1], 'row')} in, " if counts else ""
            say(f"{rows_in}{self._outcome}, {remarks.undefined:,} undefined")

    def read(self, path: str) -> Input:
        if self.is_index(path):
            raise OptionError(f"{path} is an index, but a table is needed in that place")
        name = path
        if path == "-":
            folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            name, path = "standard input", os.path.join(folder, "in.jsonl")
            with open(path, "wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        self.inputs.append(Input(path, name, **self._reading))
        return self.inputs[-1]

    def is_index(self, path: str) -> bool:
        if not Path(path).expanduser().is_dir():
            return False
        from simsearch.index.files import is_saved  # loads FAISS

        return is_saved(path)

    def read_index(self, path: str, *, to_change: bool = False) -> SavedIndex:
        if to_change and self.is_index(path):
            from filelock import FileLock

            # Two updates take turns, or the second to save would undo the first.
            self._stack.enter_context(FileLock(Path(path, "simsearch-update.lock").expanduser()))
        return SavedIndex(path)

    def check_index_destination(self, path: str) -> None:
        if not Path(path).expanduser().resolve().parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "The folder does not exist", path)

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
        if any(Path(source.path).expanduser().resolve() == target for source in self.inputs):
            raise OptionError(f"{path} is an input, and would be lost; choose another name for the result")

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

    def deliver_job(self, job: Callable[..., Any]) -> None:
        """Run one of the streaming functions, which writes to a path itself."""
        options = self.job_options | given(out=self.out, executor=self.scheduler and self._executor(self.scheduler))
        result = job(**options)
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
