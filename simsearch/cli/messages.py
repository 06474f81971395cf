"""What goes to standard error, and how users' text is shown."""

import sys
import unicodedata
from collections.abc import Mapping
from contextlib import suppress

import polars as pl

from simsearch.errors import Option, SimsearchError

_JOINERS = "\u200c\u200d"  # invisible, but part of ordinary words and emoji
_MOST_CHARACTERS = 900


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""

    def harmless(character: str) -> bool:
        return character.isprintable() or character in _JOINERS or unicodedata.category(character) in ("Zs", "Cn")

    return "".join(character if harmless(character) else ascii(character)[1:-1] for character in text)


def say(line: str) -> None:
    with suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spelt(part: object, flags: Mapping[str, list[str]]) -> object:
    """Spell a keyword in the library's message as the command's flag. `flags` has each one's, and its opposite."""
    if not isinstance(part, Option) or (name := part.partition("=")[0]) not in flags:
        return part
    value, (flag, *opposite) = part.partition("=")[2].strip("'"), flags[name]
    return flag if value in ("", "True") else opposite[0] if value == "False" and opposite else f"{flag} {value}"


def describe(error: BaseException) -> str:
    """Return an error as one line, without the query plan that Polars appends."""
    text = " ".join(str(error).partition("\n\n")[0].splitlines())
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS - 200]} … {text[-200:]}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; write the result with -o, and lower --memory where the command has it"
    if isinstance(error, SimsearchError | OSError | ImportError | pl.exceptions.PolarsError):
        return text
    return f"unexpected {type(error).__name__}: {text} (set SIMSEARCH_TRACEBACK=1 for details)"
