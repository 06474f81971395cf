"""Finished tasks, kept as files so that a job can be resumed."""

import io
import zipfile

import numpy as np

from simsearch.kernels.jit import Array
from simsearch.tables import store

FORMAT_VERSION = 1

Part = dict[str, Array]  # what a task returns


def save_part(path: str, part: Part) -> None:
    """Write NumPy's zip format, which carries a checksum."""
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, version=FORMAT_VERSION, **part)
    store.write_bytes(path, content.getbuffer())


def load_part(path: str) -> Part | None:
    """Return None for a part that is missing, damaged or of another version: its task is simply done again."""
    try:
        with store.open_file(path) as file, np.load(io.BytesIO(file.read()), allow_pickle=False) as content:
            part = dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    return part if part.pop("version", None) == FORMAT_VERSION else None
