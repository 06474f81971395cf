"""Ranks centroids with the tile."""

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.selection import sort_key
from simsearch.kernels.tile import (
    NARROW_QUERIES,
    PANEL_ROWS,
    TILE_SLOTS,
    WIDE_QUERIES,
    narrow_tile,
    panels_from,
    wide_tile,
)


@helper
def _fill_keys(
    keys: Array, packed: Array, queries: Array, members: Array, cutoffs: Array, uppers: Array, masks: Array
) -> None:
    for member in range(len(keys)):
        members[member], cutoffs[member] = member, 0.0
    for slot in range(0, keys.shape[1], TILE_SLOTS):
        member, panel, panels = 0, slot // PANEL_ROWS, panels_from(slot, keys.shape[1])
        while member < len(keys):
            tile = packed, panel, panels, queries, members, member, len(keys), cutoffs
            taken = WIDE_QUERIES if len(keys) - member > NARROW_QUERIES else NARROW_QUERIES
            wide_tile(tile, uppers, masks, 0, 0, 0) if taken == WIDE_QUERIES else narrow_tile(
                tile, uppers, masks, 0, 0, 0
            )
            for offset in range(min(taken, len(keys) - member)):
                out = keys[member + offset, slot : slot + TILE_SLOTS]
                for lane in range(len(out)):
                    out[lane] = sort_key(uppers[offset, lane], slot + lane)
            member += taken


@allocating_kernel
def rank_slots(keys: Array, packed: Array, coded: Array) -> None:
    """Give each query a sort key for every slot, from the upper bounds alone."""
    members, cutoffs = np.empty(len(keys), np.int64), np.empty(len(keys), np.float32)
    uppers, masks = np.empty((WIDE_QUERIES, TILE_SLOTS), np.float32), np.empty(WIDE_QUERIES, np.int64)
    _fill_keys(keys, packed, coded, members, cutoffs, uppers, masks)
