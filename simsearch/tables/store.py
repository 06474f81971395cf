"""Files on a disk or in an object store, named by a path or a URL."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from typing import TypeAlias
from zipfile import BadZipFile

import pyarrow as pa
from polars.exceptions import PanicException, PolarsError
from pyarrow import fs

from simsearch.atomic import replacing
from simsearch.errors import LimitError, Option, SimsearchError, StorageError
from simsearch.progress import progress

PathLike: TypeAlias = str | os.PathLike[str]

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
MOST_ROW_BYTES = 8 << 20


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> str:
    """Return a name that means the same to a worker started in another folder."""
    name = os.fspath(path)
    return name.rstrip("/") if is_url(name) else Path(os.path.abspath(os.path.expanduser(name))).as_posix()


@cache
def _bucket(url: str, settings: tuple[tuple[str, str], ...]) -> tuple[fs.FileSystem, str]:
    """Connect once for each bucket and setting of the environment."""
    variables = dict(settings)
    endpoint = variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    if url.startswith("s3://") and endpoint:  # another make of store: do not ask Amazon where the bucket is
        region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
        return fs.S3FileSystem(endpoint_override=endpoint, region=region), url.removeprefix("s3://")
    system, root = fs.FileSystem.from_uri(url + "/")
    return system, root.rstrip("/")


def _system(path: str) -> tuple[fs.FileSystem, str]:
    """Return the file system that holds `path`, and its name there."""
    if not is_url(path):
        return fs.LocalFileSystem(), path
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    system, root = _bucket(f"{scheme}://{bucket}", tuple(item for item in os.environ.items() if "AWS_" in item[0]))
    return system, f"{root}/{key}" if key else root


def info(path: str) -> fs.FileInfo:
    system, name = _system(path)
    return system.get_file_info(name)


def is_folder(path: str) -> bool:
    return bool(info(path).type == fs.FileType.Directory)


def stamp(path: str) -> str:
    """Return what changes when the file does."""
    found = info(path)
    return f"{found.size} {found.mtime_ns}"


def files_under(folder: str) -> list[str]:
    """Return the files at any depth, relative to the folder and in order of name."""
    system, name = _system(folder)
    found = system.get_file_info(fs.FileSelector(name, allow_not_found=True, recursive=True))
    return sorted(entry.path[len(name) :].lstrip("/") for entry in found if entry.is_file)


def open_file(path: str) -> pa.NativeFile:
    system, name = _system(path)
    return system.open_input_file(name)


def create_file(path: str) -> pa.NativeFile:
    """Open a scratch file for writing. Unlike `write_bytes`, it does not wait for the disk."""
    system, name = _system(path)
    if not is_url(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    return system.open_output_stream(name, compression=None)


def first_line(error: BaseException) -> str:
    """Return what a library says went wrong, without the advice and query plan that follow."""
    return str(error).strip().partition("\n")[0][:200]


@contextmanager
def reading(file: str, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises about its contents."""
    try:
        yield
    except (SimsearchError, MemoryError):
        raise
    except UnicodeError:
        raise StorageError(
            f"{file} is not in the expected text encoding; save it as UTF-8, or give ",
            Option("encoding="),
            " (cp1252, utf-16, ...)",
        ) from None
    except (PolarsError, PanicException, pa.ArrowException, ValueError, EOFError, OSError, BadZipFile) as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, file) from None
        cause = "cannot be read as" if is_url(file) else "is damaged, or is not"
        raise StorageError(f"{file} {cause} {kind}: {first_line(error)}") from None


def _compression(file: str) -> str | None:
    return COMPRESSIONS.get(PurePath(file).suffix.lower())


@contextmanager
def open_text(file: str, encoding: str, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Open a text file, decompressed and without the byte-order mark. "utf-8:replace" names an error handler too."""
    encoding, _, errors = encoding.partition(":")
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with pa.input_stream(file, compression=_compression(file)) as stream:
        yield io.TextIOWrapper(stream, encoding, errors or None, newline=newline)


def line_blocks(file: str, encoding: str, characters: int, *, newline: str | None = None) -> Iterator[str]:
    """Yield a text file in blocks of whole lines."""
    size = None if _compression(file) else os.path.getsize(file)
    with open_text(file, encoding, newline) as text, progress(f"Reading {os.path.basename(file)}", size) as advance:
        while start := text.read(characters):
            rest = text.readline(MOST_ROW_BYTES)
            if len(rest) >= MOST_ROW_BYTES:
                raise LimitError(f"{file}: a line is over the limit of {MOST_ROW_BYTES >> 20} MiB")
            yield start + rest
            advance(len(start) + len(rest))


def write_bytes(path: str, content: bytes | memoryview) -> None:
    """Write a file that appears whole."""
    if is_url(path):
        system, name = _system(path)
        with system.open_output_stream(name, compression=None) as stream:
            stream.write(content)
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as aside:
            aside.write_bytes(content)


def remove_folder(folder: str) -> None:
    system, name = _system(folder)
    with suppress(FileNotFoundError):
        if is_url(folder):  # `delete_dir` would leave an empty object behind, to stand for the parent
            for file in files_under(folder):
                system.delete_file(f"{name}/{file}")
        system.delete_dir(name)
