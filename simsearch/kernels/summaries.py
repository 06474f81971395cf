"""Puts a list's similar rows in the same panel, and gives each panel a *summary*, by which a search can skip it.

A summary is the mean of the panel's rows, at the length of a row, coded as a row is. A list's panels start with those
that hold the summaries of the others, in order. All of this is worked out from the codes, without the vectors.
"""

import math
from typing import NamedTuple

import numpy as np

from simsearch.kernels.jit import Array, allocating_kernel, helper
from simsearch.kernels.lookup import ALONG_CENTROID, ALONG_MEAN, PANEL_SLOTS, SIGN_SCALE, score_panel
from simsearch.kernels.picking import GROUP, bar_for, pad
from simsearch.kernels.rowwise import products
from simsearch.kernels.signs import fill_tables, put_signs, take_away

_MOST_PANELS = 256  # are grouped together, since the work grows with their square
_ROUNDS, _TURNS = 5, 8


class _Stretch(NamedTuple):
    """Some of a list's rows, decoded."""

    signs: Array
    terms: Array
    rows: Array
    groups: Array  # the panel that each is to lie in


@helper
def first_row_panel(bounds: Array, number: int) -> int:
    """Return where a list's summaries end."""
    end: int = bounds[number] + (bounds[number + 1] - bounds[number] + PANEL_SLOTS) // (PANEL_SLOTS + 1)
    return end


@helper
def _decode(stretch: _Stretch, panels: Array, slot_rows: Array, packed: Array) -> None:
    for slot in range(len(stretch.rows)):
        panel, lane, count = panels[slot // PANEL_SLOTS], slot % PANEL_SLOTS, len(packed)
        for byte in range(count):
            packed[byte] = panel[byte * PANEL_SLOTS + lane]
        for bit in range(8):
            signs = stretch.signs[slot, bit * count :]
            for byte in range(count):
                signs[byte] = 2 * (packed[byte] >> bit & 1) - 1
        for term in (ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE):
            stretch.terms[slot, term] = panel[count * PANEL_SLOTS :].view(np.float32)[term * PANEL_SLOTS + lane]
        stretch.rows[slot], stretch.groups[slot] = slot_rows[slot], -1


@helper
def _sum_groups(sums: Array, stretch: _Stretch) -> None:
    """Add up each group's rests. A group that has no rows yet is seeded with one."""
    flat = sums.reshape(-1)
    for place in range(len(flat)):
        flat[place] = 0
    for slot, group in enumerate(stretch.groups):
        if group >= 0 or slot % PANEL_SLOTS == 0:
            total, signs = sums[group if group >= 0 else slot // PANEL_SLOTS], stretch.signs[slot]
            scale = stretch.terms[slot, SIGN_SCALE]
            for place in range(len(total)):
                total[place] += scale * signs[place]


@helper
def _score_groups(scores: Array, best: Array, sums: Array, stretch: _Stretch, panels: Array, tables: Array) -> None:
    """Give how far each row lies along each group's sum, not counting the row itself; and each row's best."""
    nothing = np.float32(0)
    for slot in range(len(stretch.rows)):
        best[slot] = -np.inf
    for group in range(len(sums)):
        squares, own = products(sums, group, sums, group, 1.0, 1.0)[0], scores[group]
        (step, zero), length = fill_tables(tables[0], sums[group:]), max(math.sqrt(squares), 1e-25)
        for panel in range(len(panels)):
            factors = nothing, nothing, step / length, zero / length
            score_panel(own[panel * PANEL_SLOTS :], tables, panels, (0, panel, panel), factors)
        for slot in range(len(stretch.rows)):
            if stretch.groups[slot] == group:
                itself, product = sums.shape[1] * np.float64(stretch.terms[slot, SIGN_SCALE]) ** 2, own[slot] * length
                own[slot] = (product - itself) / math.sqrt(max(squares - 2 * product + itself, itself, 1e-50))
        for slot in range(len(stretch.rows)):
            best[slot] = max(best[slot], own[slot])


@helper
def _choose_groups(groups: Array, scores: Array, best: Array, sizes: Array) -> None:
    """Each row joins its best group that has room. The rows that fit best choose first."""
    for group in range(len(sizes)):
        sizes[group] = 0
    for slot in range(len(groups)):
        groups[slot] = -1
    for turn in range(1, _TURNS + 1):
        bar = bar_for(best[: pad(best, len(groups))], np.float32(-np.inf), len(groups) * turn // _TURNS)
        for slot in range(len(groups)):
            if groups[slot] < 0 and (best[slot] >= bar or turn == _TURNS):
                chosen, top = -1, np.float32(-np.inf)
                for group in range(len(sizes)):
                    if sizes[group] < PANEL_SLOTS and (scores[group, slot] > top or chosen < 0):
                        chosen, top = group, scores[group, slot]
                groups[slot] = chosen
                sizes[chosen] += 1


@helper
def _summarise(total: Array, terms: Array, direction: Array) -> tuple[float, float, float]:
    """Turn the `total` of some rows' rests into their summary's rest, and return its terms. `terms` are theirs."""
    along_mean = along = squares = lengths = longest = 0.0
    for row in terms:
        own = np.float64(row[ALONG_CENTROID]) ** 2 + total.shape[1] * 2 / math.pi * np.float64(row[SIGN_SCALE]) ** 2
        length = math.sqrt(own + np.float64(row[ALONG_MEAN]) ** 2)
        along_mean, along, squares = along_mean + row[ALONG_MEAN], along + row[ALONG_CENTROID], squares + own
        lengths, longest = lengths + length, max(longest, length)
    for place in range(total.shape[1]):
        total[0, place] += along * direction[0, place]
    share = longest / max(lengths, 1e-100)  # under dot, the best scores come from the longest row
    factor = share * math.sqrt(squares * len(terms) / max(products(total, 0, total, 0, 1.0, 1.0)[0], 1e-100))
    along_centroid, scale = take_away(total, direction, 0)
    return share * along_mean, factor * along_centroid, factor * scale


@helper
def _rewrite(panels: Array, slot_rows: Array, stretch: _Stretch, sizes: Array, terms: Array, packed: Array) -> None:
    """Write each row into its group's panel, and its terms to the same place in `terms`."""
    for group in range(len(panels)):
        for slot in range(group * PANEL_SLOTS + sizes[group], (group + 1) * PANEL_SLOTS):
            put_signs(panels, slot, stretch.signs[0], packed, (np.nan, np.nan, np.nan))
            slot_rows[slot] = -1
        sizes[group] = 0
    for row, group in enumerate(stretch.groups):
        slot, own = group * PANEL_SLOTS + sizes[group], stretch.terms[row]
        put_signs(
            panels, slot, stretch.signs[row], packed, (np.float64(own[0]), np.float64(own[1]), np.float64(own[2]))
        )
        for term in range(len(own)):
            terms[group, sizes[group], term] = own[term]
        slot_rows[slot] = stretch.rows[row]
        sizes[group] += 1


@allocating_kernel
def summarise_lists(panels: Array, slot_rows: Array, bounds: Array, directions: Array) -> None:
    """Regroup and summarise some lists, whose rows fill their panels from the first."""
    bits = directions.shape[1]
    packed, tables = np.empty(bits // 8, np.int32), np.empty((1, bits // 2), np.int64)
    for number in range(len(bounds) - 1):
        start = first_row_panel(bounds, number)
        for first in range(start, bounds[number + 1], _MOST_PANELS):
            own = panels[first : min(first + _MOST_PANELS, bounds[number + 1])]
            own_rows, count = slot_rows[first * PANEL_SLOTS :], len(own) * PANEL_SLOTS
            scores, best = np.empty((len(own), count), np.float32), np.empty(count + GROUP, np.float32)
            sums, sizes = np.empty((len(own), bits), np.float32), np.empty(len(own), np.int64)
            while own_rows[count - 1] < 0:
                count -= 1
            signs, terms = np.empty((count, bits), np.int8), np.empty((count, 3), np.float32)
            stretch = _Stretch(signs, terms, np.empty(count, np.int32), np.empty(count, np.int32))
            _decode(stretch, own, own_rows, packed)
            _sum_groups(sums, stretch)
            for _ in range(_ROUNDS):
                _score_groups(scores, best, sums, stretch, own, tables)
                _choose_groups(stretch.groups, scores, best, sizes)
                _sum_groups(sums, stretch)

            grouped_terms = np.empty((len(own), PANEL_SLOTS, 3), np.float32)
            _rewrite(own, own_rows, stretch, sizes, grouped_terms, packed)
            for group in range(len(own)):
                summary = _summarise(sums[group:], grouped_terms[group, : sizes[group]], directions[number:])
                put_signs(panels, bounds[number] * PANEL_SLOTS + first - start + group, sums[group], packed, summary)
