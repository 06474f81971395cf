"""Files on a disk or in an object store, named by a path or a URL."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from simsearch.atomic import replacing
from simsearch.tables.paths import PathLike, is_url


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


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """Return the file system that holds `path`, and its name there."""
    if not is_url(path):
        return fs.LocalFileSystem(), path
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    system, root = _bucket(f"{scheme}://{bucket}", tuple(item for item in os.environ.items() if "AWS_" in item[0]))
    return system, f"{root}/{key}" if key else root


def info(path: str) -> fs.FileInfo:
    system, name = locate(path)
    return system.get_file_info(name)


def stamp(path: str) -> str:
    """Return what changes when the file does."""
    found = info(path)
    return f"{found.size} {found.mtime_ns}"


def files_under(folder: str) -> list[str]:
    """Return the files at any depth, relative to the folder and in order of name."""
    system, name = locate(folder)
    found = system.get_file_info(fs.FileSelector(name, allow_not_found=True, recursive=True))
    return sorted(entry.path[len(name) :].lstrip("/") for entry in found if entry.is_file)


def open_file(path: str) -> pa.NativeFile:
    system, name = locate(path)
    return system.open_input_file(name)


def write_bytes(path: str, content: bytes | memoryview) -> None:
    """Write a file that appears whole."""
    if is_url(path):
        system, name = locate(path)
        with system.open_output_stream(name, compression=None) as stream:
            stream.write(content)
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as aside:
            aside.write_bytes(content)


def remove_folder(folder: str) -> None:
    system, name = locate(folder)
    with suppress(FileNotFoundError):
        if is_url(folder):  # `delete_dir` would leave an empty object behind, to stand for the parent
            for file in files_under(folder):
                system.delete_file(f"{name}/{file}")
        system.delete_dir(name)
