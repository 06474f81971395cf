"""The one safe way to write a file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, survive a power cut."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block ends without an error.

    A link is followed, and an earlier file's permissions are kept.
    """
    target = Path(path).expanduser().resolve()
    aside = target.with_name(f".{target.name[:100]}.{secrets.token_hex(6)}.part")
    try:
        aside.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.is_file():
            shutil.copymode(target, aside)
        yield aside
        flush_to_disk(aside)
        aside.replace(target)
        flush_to_disk(target.parent)
    finally:
        aside.unlink(missing_ok=True)
