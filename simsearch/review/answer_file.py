"""The sheet that holds the page's answers, one row for each pair. It is the only state that a review keeps."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import polars as pl
import xxhash
from filelock import FileLock, Timeout

from simsearch import progress
from simsearch.atomic import part_beside, replacing
from simsearch.errors import OptionError
from simsearch.tables.cells import UNSURE_WORDS, as_labels
from simsearch.tables.columns import named
from simsearch.tables.read import open_path
from simsearch.tables.sheets import ENCODING, IDS, as_texts, write_sheet
from simsearch.tables.store import PathLike, is_url
from simsearch.tables.write import check_output

Row: TypeAlias = dict[str, str | None]


class AnswerFile:
    """Each change replaces the whole file at once, so a kill leaves either the answers before it or those after.

    `columns` are those of a question, and `identity` those among them that tell one pair from another.
    """

    def __init__(self, path: PathLike, columns: Sequence[str], identity: Sequence[str]) -> None:
        self.path, self._wanted, self._identity = Path(path).expanduser().resolve(), list(columns), list(identity)
        self.rows: list[Row] = []  # with any that are unanswered, and any columns that people added
        self._columns = self._wanted
        self._stamp: tuple[int, int] | None = None
        self._is_ours = True  # if so, writing it again loses nothing

    def key(self, row: Row) -> str:
        cells = ((row[name] or "").replace("\r", "") for name in self._identity)
        return xxhash.xxh3_128_hexdigest("\0".join(cells).encode())

    def answers(self) -> dict[str, Row]:
        """Return the latest answer about each pair, the oldest first."""
        latest = {self.key(row): row for row in self.rows if row["label"]}
        return {key: row for key, row in latest.items() if row["label"] != "undo"}

    def table(self, rows: Sequence[Row]) -> pl.DataFrame:
        return pl.DataFrame(rows, dict.fromkeys(self._columns, pl.String))

    def _stamp_now(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = self.path.stat()
            return (status.st_mtime_ns, status.st_size) if status.st_size else None
        return None

    def refresh(self) -> bool:
        """Read the file if someone else has written it, and return whether they had."""
        if (stamp := self._stamp_now()) in (None, self._stamp):
            return False
        source = open_path(self.path, encoding=ENCODING if self._identity == list(IDS) else "utf-8")
        for name in (*self._identity, "label"):
            source.column(name)
        with progress.hidden():
            table = as_texts(source.frame())
        table = table.rename({found: name for name in self._wanted if (found := named(name, table.columns))})
        with source.blamed():
            table = table.with_columns(_in_words(table["label"]))
        self._columns = list(dict.fromkeys([*table.columns, *self._wanted]))
        self.rows = [dict.fromkeys(self._columns) | row for row in table.iter_rows(named=True)]
        for row in self.rows:
            row["purpose"] = (row["purpose"] or "").strip().lower() or None
        self._stamp, self._is_ours = stamp, False
        return True

    def put(self, question: Row, label: str | None) -> None:
        """Answer a pair, or with None withdraw its answer. If the file cannot be written, nothing changes."""
        key = self.key(question)
        own = [row for row in self.rows if self.key(row) == key]
        if any(row["label"] for row in own):
            rows = [row | {"label": label} if self.key(row) == key else row for row in self.rows]
        else:  # a new answer goes last, with any note that its row had
            answered = [row | question | {"label": label} for row in own or [dict.fromkeys(self._columns)]]
            rows = [*(row for row in self.rows if self.key(row) != key), *answered]
        if not self._is_ours:
            self._keep_original()
        write_sheet(self.table(rows), self.path)
        self.rows, self._stamp, self._is_ours = rows, self._stamp_now(), True

    def _keep_original(self) -> None:
        """Copy a file that has more than its table, such as a title, colours or other worksheets."""
        if self._stamp_now() is None:
            return
        original = self.path.read_bytes()
        with part_beside(self.path) as folder:
            folder.mkdir()
            write_sheet(self.table(self.rows), folder / self.path.name)
            if (folder / self.path.name).read_bytes() == original:
                return
        copy = self.path.with_name(f"{self.path.name}.{xxhash.xxh32_hexdigest(original)}.bak")
        with replacing(copy) as aside:
            aside.write_bytes(original)
            shutil.copymode(self.path, aside)
        logging.getLogger("simsearch").warning("%s is written anew; what it held is kept as %s", self.path, copy.name)


def _in_words(labels: pl.Series) -> pl.Series:
    words = labels.str.strip_chars().str.to_lowercase().replace(UNSURE_WORDS, ["unsure"])
    is_word = words.is_in(["unsure", "undo"]).fill_null(False)
    numbers = as_labels(labels.set(is_word, None))
    return words.zip_with(is_word, numbers.replace_strict({1: "yes", 0: "no", -1: "no"}, return_dtype=pl.String))


@contextmanager
def open_answers(path: PathLike, columns: Sequence[str], identity: Sequence[str]) -> Iterator[AnswerFile]:
    """Only one review at a time may have a file."""
    if is_url(path):
        raise OptionError(f"{path}: answers are kept only on a disk")
    check_output(path)
    file = AnswerFile(path, columns, identity)

    def is_news(record: logging.LogRecord) -> bool:
        """Every answer would repeat the warning that formulas were marked as text."""
        return "run as a formula" not in str(record.msg)

    lock = FileLock(file.path.with_name(f".{file.path.name}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OptionError(f"{path} is open in another review; finish that one, or choose another file") from None
    logging.getLogger("simsearch").addFilter(is_news)
    try:
        file.refresh()
        yield file
    finally:
        logging.getLogger("simsearch").removeFilter(is_news)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
