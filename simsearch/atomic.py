"""The one safe way to write a file."""

import errno
import os
import secrets
import stat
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
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():  # replacing /dev/null, say, would break the machine
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    aside = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.part")  # under 255 bytes in any script
    try:
        aside.touch(0o666 if mode is None else 0o600, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield aside
        flush_to_disk(aside)
        if mode is not None:
            aside.chmod(mode)
        aside.replace(target)
        flush_to_disk(target.parent)
    finally:
        aside.unlink(missing_ok=True)
