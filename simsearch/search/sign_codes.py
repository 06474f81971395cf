"""Inverted lists' codes: the centroids at a few bits a dimension, and the rows at one. See `kernels.signs`."""

import math
from collections.abc import Callable

import numpy as np

from simsearch import parallel
from simsearch.kernels.jit import Array, frozen
from simsearch.kernels.lookup import PANEL_SLOTS, PLANES, STEP_BITS, TERM_BYTES
from simsearch.kernels.picking import GROUP
from simsearch.kernels.signs import Basis, code_planes, code_signs, rotate_rows
from simsearch.kernels.summaries import summarise_lists
from simsearch.search.rows import Rows
from simsearch.vectors.results import allocate

_LEAST_BITS = 128  # narrow rows are padded, which makes their estimates better
_LEVEL_STEP = 0.586  # the spacing of eight levels that best fits a standard normal number
_STRETCH_BYTES, _LISTS_A_TASK = 4 << 20, 16


def _basis(centroids: Array) -> Basis:
    bits = max(_LEAST_BITS, -(-centroids.shape[1] // STEP_BITS) * STEP_BITS)
    rounds = 2 * (bits.bit_length() // 2 + 2)
    flips = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (rounds, bits // 2))
    mean = centroids.mean(axis=0, dtype=np.float64, keepdims=True)
    return Basis(frozen((mean / (np.linalg.norm(mean) or 1)).astype(np.float32)), frozen(flips))


def _code_centroids(centroids: Array, basis: Basis) -> tuple[Array, Array, Array]:
    """Return the planes and weights of `kernels.list_scan.Coded`, and the unit directions that the planes sum to."""
    count, bits = -(-len(centroids) // GROUP) * GROUP, 2 * basis.flips.shape[1]
    rotated, weights = np.zeros((count, bits), np.float32), np.full((2, count), np.nan, np.float32)
    rotate_rows(rotated, weights[0], frozen(centroids), basis)
    weights[1] = np.linalg.norm(rotated, axis=1)
    rotated *= math.sqrt(bits) / _LEVEL_STEP / np.maximum(weights[1], 1e-30)[:, None]
    levels = np.clip(rotated + 2 ** (PLANES - 1), 0, 2**PLANES - 1).astype(np.uint8)
    directions = levels * np.float32(2) - (2**PLANES - 1)
    scales = 1 / np.linalg.norm(directions, axis=1)
    directions *= scales[:, None]
    planes = allocate((PLANES * count // PANEL_SLOTS, 2 * bits + TERM_BYTES), np.dtype(np.uint8))
    for plane, panels in enumerate(np.split(planes, PLANES)):
        code_planes(panels, levels >> plane & 1, scales * 2**plane)
    return planes, weights, directions


def _lay_out(lists: Array, count: int) -> tuple[Array, Array, Array]:
    """Return each list's first panel and then the end, each row's slot, and each slot's row or -1."""
    sizes = np.bincount(lists + 1, minlength=count + 1)[1:]
    row_panels = -(-sizes // PANEL_SLOTS)
    bounds = np.concatenate([[0], np.cumsum(row_panels - (-row_panels // PANEL_SLOTS))])  # the summaries come first
    order = np.argsort(lists, kind="stable")[len(lists) - sizes.sum() :]
    used = np.repeat((bounds[1:] - row_panels) * PANEL_SLOTS - (np.cumsum(sizes) - sizes), sizes)
    used += np.arange(len(used))
    slots, slot_rows = np.zeros(len(lists), np.int64), np.full(bounds[-1] * PANEL_SLOTS, -1, np.int32)
    slots[order], slot_rows[used] = used, order
    return bounds, slots, slot_rows


def code_lists(rows: Rows, centroids: Array, lists: Array, advance: Callable[[float], None]) -> dict[str, Array]:
    """Code the rows, a stretch at a time. `lists` has each row's list, or -1 to leave it out."""
    basis, lists = _basis(centroids), np.array(lists, np.int32)
    planes, weights, directions = _code_centroids(centroids, basis)
    bounds, slots, slot_rows = _lay_out(lists, len(centroids))
    panels = rows.allocate((int(bounds[-1]), planes.shape[1]), np.dtype(np.uint8))
    panels[slot_rows[PANEL_SLOTS - 1 :: PANEL_SLOTS] < 0] = 255  # the terms of a slot that stays empty are then NaN
    lengths = np.zeros(len(rows), np.float32)

    def code(span: tuple[int, int]) -> None:
        stretch = slice(*span)
        code_signs(
            panels, lengths[stretch], rows.take(stretch).matrix, slots[stretch], lists[stretch], directions, basis
        )
        advance(span[1] - span[0])

    parallel.run(code, parallel.spans(len(rows), max(1, _STRETCH_BYTES // (4 * rows.width))))

    def summarise(span: tuple[int, int]) -> None:
        summarise_lists(panels, slot_rows, bounds[span[0] : span[1] + 1], directions[slice(*span)])

    parallel.run(summarise, parallel.spans(len(centroids), _LISTS_A_TASK))
    if rows.metric == "dot":  # a list's best scores come from its longest rows
        longest = np.zeros(weights.shape[1], np.float32)
        np.maximum.at(longest, lists, lengths)
        weights *= longest
    coded = {"planes": planes, "weights": weights, "panels": panels, "first_panels": bounds, "slot_rows": slot_rows}
    return {"centroids": centroids, **basis._asdict(), **coded}
