"""One vector as other tools export it: a text cell, or Spark ML's struct."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from simsearch.errors import DataError, LimitError, Option
from simsearch.kernels.jit import Array

MOST_WIDTH = 65_536  # the int8 products of wider rows could overflow 32 bits
_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE, SPARK_DENSE = 0, 1

MISSING = ("", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n")  # in lower case
_FLAGS = re.ASCII | re.DOTALL | re.IGNORECASE
_NUMBER = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf(?:inity)?|nan)", _FLAGS)
_DRESSED_NUMBER = re.compile(r"""np\.(?:float|u?int)\d++\((.*)\)|"(.*)"|'(.*)'""", _FLAGS)
_CALL = re.compile(r"(?:np\.|numpy\.)?(?:array|tensor|densevector)\((\[.*\])(?:,\s*+\w++=[^][]*)?\)", _FLAGS)
_POSTGRES_BOUNDS = re.compile(r"\[-?\d++:-?\d++\]=(\{.*\})", _FLAGS)
_SPARK_SPARSE_TEXT = re.compile(r"\(\s*+(\d{1,18}),\s*+\[([^][]*+)\],\s*+\[([^][]*+)\]\s*+\)", _FLAGS)
_PGVECTOR_SPARSE = re.compile(r"\{([^{}]*+)\}/(\d{1,18})", _FLAGS)

# Whole numbers that no writer of whole numbers gives: -0 or 05; 0,91,0,12 throughout; or 1,5, 2,25.
DECIMAL_COMMAS = (
    r"[\[{(, ]-0,[0-9]|[0-9],0[0-9]|^.(0,[1-9][0-9]*,)*0,[1-9][0-9]+(,0,[1-9][0-9]*)+.$"
    r"|^.-?[0-9]+,[0-9]+(, -?[0-9]+,[0-9]+)+.$"
)

Numbers = list[float | None]


def has_spark_fields(names: Collection[str]) -> bool:
    return {"type", "values"} <= set(names) <= _SPARK_FIELDS


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 44 else f"{text[:24]}…{text[-16:]}")


def is_number(cell: str) -> bool:
    """Say whether a cell is one number, with a decimal point or comma."""
    return bool(_NUMBER.fullmatch(cell.strip().replace(",", ".")))


def check_width(width: int) -> None:
    if width > MOST_WIDTH:
        raise LimitError(f"it has {width:,} numbers, and the limit is {MOST_WIDTH:,}")


def _number(token: str) -> float | None:
    token = token.strip()
    if dressed := _DRESSED_NUMBER.fullmatch(token):
        token = dressed[dressed.lastindex or 0]
    if _NUMBER.fullmatch(token):
        return float(token)
    if token.lower() in ("null", "none"):
        return None
    raise DataError(f"{excerpt(token)} is not a number" if token else "a number is missing")


def _numbers(body: str) -> Numbers:
    tokens = body.rstrip().removesuffix(",").split(",") if "," in body else body.split()
    check_width(len(tokens))
    return [_number(token) for token in tokens]


def _densify(size: Any, indices: Any, values: Any, first_index: int = 0) -> Array:
    if not isinstance(size, int) or size < 0 or not isinstance(indices, list) or not isinstance(values, list):
        raise DataError("a sparse vector needs a size, indices and values")
    check_width(size)
    allowed = range(first_index, first_index + size)
    if not all(isinstance(index, int | float) and index % 1 == 0 and int(index) in allowed for index in indices):
        raise DataError(f"a sparse vector of size {size} has an index outside it")
    if len(indices) != len(values) or len(set(indices)) != len(indices):
        raise DataError("a sparse vector needs one value for each index, and no index twice")
    dense = np.zeros(size)
    dense[np.array(indices, np.int64) - first_index] = np.array(values, np.float64)
    return dense


def read_spark(vector: Mapping[str, Any]) -> Numbers | Array | None:
    kind, values = vector.get("type"), vector.get("values")
    if kind is None and values is None:
        return None
    if not isinstance(values, list) or not all(value is None or type(value) in (int, float) for value in values):
        raise DataError("a Spark vector's values should be numbers")
    if kind == _SPARK_SPARSE:
        return _densify(vector.get("size"), vector.get("indices"), values)
    if kind != SPARK_DENSE:
        raise DataError(f"a Spark vector's type should be 0 (sparse) or 1 (dense), not {kind!r}")
    return values


def _read_json_object(cell: str) -> Numbers | Array | None:
    try:
        vector = json.loads(cell, parse_int=lambda digits: int(digits) if len(digits) < 19 else float(digits))
    except (ValueError, RecursionError):
        vector = {}
    if not has_spark_fields(vector):
        raise DataError("it is neither a list of numbers nor a Spark vector")
    return read_spark(vector)


def read_cell(text: str) -> Numbers | Array | None:
    """Read a cell in any accepted form. This defines the forms; Polars reads the commonest a column at a time."""
    cell = text.strip()
    if cell.lower() in MISSING:
        return None
    if "..." in cell or "…" in cell:
        raise DataError("the export dropped the numbers at '...'; export it again with .tolist(), or as Parquet")
    if sparse := _SPARK_SPARSE_TEXT.fullmatch(cell):
        return _densify(int(sparse[1]), _numbers(sparse[2]), _numbers(sparse[3]))
    if sparse := _PGVECTOR_SPARSE.fullmatch(cell):
        entries = [entry.partition(":") for entry in sparse[1].split(",")] if sparse[1].strip() else []
        indices, values = ([_number(entry[part]) for entry in entries] for part in (0, 2))
        return _densify(int(sparse[2]), indices, values, first_index=1)
    if cell.startswith('{"') and ":" in cell:
        return _read_json_object(cell)
    if wrapped := _CALL.fullmatch(cell) or _POSTGRES_BOUNDS.fullmatch(cell):
        cell = wrapped[1]
    if cell[0] not in "[{(":
        raise DataError("it should be numbers in brackets, like [0.1, 0.2]; for base64, give ", Option("packed="))
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        raise DataError("it does not end with the closing bracket; was it cut short?")
    body = cell[1:-1].strip()
    if body[:1] + body[-1:] == cell[0] + cell[-1]:  # a matrix of one row
        body = body[1:-1]
    if "[" in body or "{" in body:
        raise DataError("it holds lists within a list, not one vector")
    if "." not in cell and re.search(DECIMAL_COMMAS, cell):
        raise DataError("it seems to have decimal commas; export it with decimal points, like [0.91, 0.12]")
    return _numbers(body)
