"""The one safe way to write a file."""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# What a file system answers when it offers no flush, or a folder may be written to but not opened.
_CANNOT_FLUSH = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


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
    with part_beside(path) as part:
        part.touch(0o666 if mode is None else 0o600, exist_ok=False)
        yield part
        flush_to_disk(part)
        if mode is not None:
            part.chmod(mode)
        part.replace(target)
        flush_to_disk(target.parent)


@contextmanager
def part_beside(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an unused, hidden name beside `path` for a file or folder. Whatever has that name at the end is removed.

    A writer holds a lock for as long as its part exists, and the system releases the locks of a killed process.
    So the parts of `path` that nobody has locked are abandoned, and are removed first.
    """
    target = Path(path).expanduser().resolve()
    prefix = f".{target.name[:50]}."  # the whole name stays under 255 bytes in any script
    _remove_abandoned(target.parent, prefix)
    part = target.with_name(f"{prefix}{secrets.token_hex(6)}.part")
    try:
        _lock_path(part).touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    lock = FileLock(_lock_path(part), thread_local=False)
    try:
        with suppress(OSError, NotImplementedError):  # where nobody can lock, nobody removes a part either
            lock.acquire(blocking=False)
        yield part
    finally:
        _discard(part, lock)


def _lock_path(part: Path) -> Path:
    return part.with_stem(f"{part.stem}_lock")


def _remove_abandoned(folder: Path, prefix: str) -> None:
    is_part = re.compile(rf"{re.escape(prefix)}[0-9a-f]{{12}}\.part").fullmatch
    with suppress(OSError):
        for name in filter(is_part, os.listdir(folder)):
            lock = FileLock(_lock_path(folder / name))
            with suppress(OSError, NotImplementedError):  # its writer is alive, or is another user
                lock.acquire(blocking=False)
                _discard(folder / name, lock)


def _discard(part: Path, lock: FileLock) -> None:
    try:
        if part.is_dir():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)
    finally:
        lock.release()
        with suppress(OSError):  # Windows refuses while another writer is trying the lock
            _lock_path(part).unlink()
