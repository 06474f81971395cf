"""Exception types. Each takes a single message, because Polars rebuilds what is raised inside a query."""

from collections.abc import Collection, Iterable


class SimsearchError(ValueError):
    """Base of every error that simsearch raises about its input."""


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


def require_unused(generated: Iterable[str], present: Collection[str], remedy: str = "rename it") -> None:
    for name in map(_name, generated):
        if name in present:
            raise SchemaError(f"the result needs the name {name!r}, but the input has such a column; {remedy}")


def require_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, choices))}; found {value!r}")
