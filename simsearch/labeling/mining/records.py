"""The two sides of mining, with the columns that it reads."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from simsearch.errors import SchemaError, require_columns
from simsearch.kernels.jit import Array
from simsearch.pairing.sides import Side, read_ids
from simsearch.search.rows import Rows
from simsearch.tables.keys import require_plain

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its multiples spread small numbers over 64 bits


class Records:
    """One side. Only its ids, classes and text hashes, a few bytes per row, are held whole."""

    def __init__(self, side: Side, id: str | None, label: str | None, text: str | None) -> None:
        self.side, self.id, self.label, self.text = side, id, label, text
        schema = side.table.schema
        for name, holds in ((label, "class"), (text, "text")):
            if name is not None:
                require_columns([name], schema)
                require_plain(name, schema[name])
                if schema[name].is_nested():
                    raise SchemaError(f"column {name!r} should hold one {holds} per row; found {schema[name]}")
        ids = read_ids(side.table, id)
        self.ids = pl.Series(np.arange(side.table.rows)) if ids is None else ids

    def __len__(self) -> int:
        return self.side.table.rows

    @cached_property
    def text_hashes(self) -> Array:
        """0 for a null text, which is a copy of nothing, and for every row of a side without texts."""
        if self.text is None:
            return np.zeros(len(self), np.uint64)
        columns = (block.block.read([self.text]).to_series().cast(pl.String) for block in self.side.blocks)
        return np.concatenate([column.hash().to_numpy() * column.is_not_null().to_numpy() for column in columns])


class Anchors(NamedTuple):
    """A run of anchors that is mined at once."""

    start: int  # in the anchors' table
    rows: Rows
    groups: Array  # those of one group have the same positives
    text_hashes: Array

    def have_texts(self, anchors: Array, hashes: Array) -> Array:
        same: Array = (hashes != 0) & (hashes == self.text_hashes[anchors])
        return same


def text_keys(groups: Array, hashes: Array) -> Array:
    """Return one number for each pair of a group and a text's hash."""
    keys: Array = hashes + groups.astype(np.uint64) * GOLDEN_RATIO
    return keys.view(np.int64)
