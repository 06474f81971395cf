"""Scores as codes, so that a sheet carries them to `calibrate` without showing them to the person who answers.

A code is "k" and then, in base 32, three bytes of checksum and the score's bytes, masked by a hash of that checksum.
The first letter is the format's version, and keeps a spreadsheet from taking the code for a number.
"""

import base64
import hashlib
import struct
from contextlib import suppress

import polars as pl

from simsearch.errors import DataError
from simsearch.tables.exported import excerpt

SEALED = "sealed"
_VERSION, _CHECK_BYTES = "k", 3
_LAYOUTS = {4: "<f", 8: "<d"}


def _checksum(score: str, content: bytes) -> bytes:
    return hashlib.sha256(score.casefold().encode() + content).digest()[:_CHECK_BYTES]


def _masked(content: bytes, checksum: bytes) -> bytes:
    return bytes(byte ^ mask for byte, mask in zip(content, hashlib.sha256(checksum).digest(), strict=False))


def seal(scores: pl.Series) -> pl.Series:
    def code(value: float) -> str:
        content = struct.pack(_LAYOUTS[4 if scores.dtype == pl.Float32 else 8], value)
        checksum = _checksum(scores.name, content)
        return _VERSION + base64.b32encode(checksum + _masked(content, checksum)).decode().rstrip("=").lower()

    return pl.Series(SEALED, [None if value is None else code(value) for value in scores], pl.String)


def unseal(score: str, codes: pl.Series, first_row: int = 0) -> pl.Series:
    """Return the column `score` that the codes were made from."""

    def value(row: int, code: str) -> float:
        version, letters = code.strip()[:1].lower(), code.strip()[1:]
        with suppress(ValueError, KeyError):
            whole = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
            checksum = whole[:_CHECK_BYTES]
            content = _masked(whole[_CHECK_BYTES:], checksum)
            if version == _VERSION and checksum == _checksum(score, content):
                return float(struct.unpack(_LAYOUTS[len(content)], content)[0])
        raise DataError(
            f"column {codes.name!r} should hold the codes that `sample` made of the column {score!r}; "
            f"found {excerpt(code)} at row {row}"
        )

    values = [value(row, code) if code else None for row, code in enumerate(codes, first_row)]
    return pl.Series(score, values, pl.Float64)
