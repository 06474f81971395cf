"""The two sides of mining, with the columns that it reads."""

from functools import cached_property

import numpy as np
import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.kernels.jit import Array
from simsearch.pairing.sides import Side
from simsearch.tables.keys import require_plain

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its multiples spread small numbers over 64 bits


class Records:
    """One side. Only its ids, classes and text hashes, a few bytes per row, are held whole."""

    def __init__(self, side: Side, id: str | None, label: str | None, text: str | None) -> None:
        self.side, self.label, self.text = side, label, text
        self.id = id if id is not None or side.index is None else side.index.id
        schema = side.table.schema
        for name, holds in ((label, "class"), (text, "text")):
            if name is not None:
                require_columns([name], schema)
                require_plain(name, schema[name])
                if schema[name].is_nested():
                    raise SchemaError(f"column {name!r} should hold one {holds} per row; found {schema[name]}")
        ids = side.read_ids(id)
        self.ids = pl.Series(np.arange(side.table.rows)) if ids is None else ids

    def __len__(self) -> int:
        return self.side.table.rows

    @cached_property
    def text_hashes(self) -> Array:
        """0 for a null text, which is a copy of nothing, and for every row of a side without texts."""
        if self.text is None:
            return np.zeros(len(self), np.uint64)
        texts = (block.read([self.text]).to_series() for block in self.side.table.blocks(1 << 16))
        columns = (column.alias("").cast(pl.String) for column in texts)  # Polars reads some names as patterns
        return np.concatenate([column.hash().to_numpy() * column.is_not_null().to_numpy() for column in columns])


def text_keys(groups: Array, hashes: Array) -> Array:
    """Return one number for each pair of a group and a text's hash."""
    keys: Array = hashes + groups.astype(np.uint64) * GOLDEN_RATIO
    return keys.view(np.int64)
