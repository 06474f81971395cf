"""A job's result as a file or a folder, which appears only when it is complete."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from simsearch.atomic import flush_to_disk, part_beside
from simsearch.errors import OptionError
from simsearch.tables import store
from simsearch.tables.store import PathLike, is_url
from simsearch.tables.write import check_output, write


def write_part(frame: pl.DataFrame, path: str) -> None:
    """Write a part of a result, which appears whole."""
    if not is_url(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    write([frame], path)


class Output:
    """A name that ends in a slash is a folder of Parquet files; any other is one file, by its ending."""

    def __init__(self, out: PathLike) -> None:
        self.path = store.absolute(out)
        self.is_folder = os.fspath(out).endswith(("/", os.sep))
        if not self.is_folder:
            check_output(self.path)
        elif is_url(self.path):
            raise OptionError(f"{out}: a folder cannot appear all at once in an object store; name one file")
        elif not Path(self.path).parent.is_dir():
            raise OptionError(f"there is no folder {Path(self.path).parent} to write {out} in")
        elif Path(self.path).is_file() or any(Path(self.path).glob("*")):
            raise OptionError(f"{out} is in use; an output folder must be new or empty")

    def publish(self, parts: Sequence[str]) -> None:
        """Make the output from Parquet files, in order."""
        if not self.is_folder:
            write(map(_read_part, parts), self.path)
            return
        target = Path(self.path).resolve()
        with part_beside(target) as aside:
            aside.mkdir()
            for number, part in enumerate(parts):
                _link_or_copy(part, aside / f"part-{number:08}.parquet")
            flush_to_disk(aside)
            if target.is_dir():
                target.rmdir()
            aside.rename(target)


def _read_part(path: str) -> pl.DataFrame:
    with store.open_file(path) as file:
        return pl.read_parquet(file.read())


def _link_or_copy(source: str, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or an object store
        with store.open_file(source) as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        flush_to_disk(target)
