"""Exception types. Each can be made from a single message, because Polars rebuilds what is raised inside a query."""

from collections.abc import Collection, Iterable
from typing import Self


class Option(str):
    """A keyword in a message, as Python spells it: "k", "score=" or "mutual=True". The command line shows its flag."""


class SimsearchError(ValueError):
    """Base of every error that simsearch raises about its input.

    Args:
        parts: The pieces of the message, which are joined as they are.

    Examples:
        >>> error = OptionError("choose another with ", Option("score="))
        >>> str(error), error.options
        ('choose another with score=', ['score'])
    """

    def __init__(self, *parts: str) -> None:
        super().__init__("".join(parts))
        self.parts = parts

    @property
    def options(self) -> list[str]:
        """The names of the options that the message mentions."""
        return [part.partition("=")[0] for part in self.parts if isinstance(part, Option)]

    def prefixed(self, context: str) -> Self:
        """Return the same error with `context`, such as a file's name, before its message."""
        return type(self)(context, *self.parts)


class SchemaError(SimsearchError):
    """A column is missing, is already there, or has a type or width that does not fit."""


class DataError(SimsearchError):
    """The schema is fine but a value is not, such as a repeated id or a label of 2."""


class OptionError(SimsearchError):
    """An option is out of range, or conflicts with another."""


class LimitError(SimsearchError):
    """The work would pass a stated limit."""


class StorageError(SimsearchError):
    """A saved file is damaged, too new, or not what it should be."""


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise OptionError(f"expected a column's name; found {value!r}")
    return value


def require_columns(wanted: Iterable[str], present: Collection[str]) -> None:
    for name in map(_name, wanted):
        if name not in present:
            raise SchemaError(f"there is no column {name!r}; the columns are {', '.join(map(repr, present))}")


def require_unused(
    generated: Iterable[str], present: Collection[str], remedy: str = "rename it", *, option: str | None = None
) -> None:
    """Refuse to make a column whose name is taken. `option` is the keyword that gives it another, if there is one."""
    for name in map(_name, generated):
        if name in present:
            advice = [remedy] if option is None else ["choose another with ", Option(f"{option}=")]
            raise SchemaError(f"the result needs the name {name!r}, but the input has such a column; ", *advice)


def require_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OptionError(Option(option), f" must be one of {', '.join(map(repr, choices))}; found {value!r}")
