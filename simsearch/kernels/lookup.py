"""Emits the scan of sign codes: queries against panels of 16 rows, by table look-ups.

Four bits of a row choose one of 16 sums of the query's numbers, and a byte shuffle does that for many rows at once.
A panel is a row of bytes: a byte from every row for each eight dimensions, then every row's float32 for each term.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit, lanes
from simsearch.kernels.emit import BYTE, INT32, INT64
from simsearch.kernels.jit import instruction

PANEL_SLOTS = 16
ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE = range(3)  # a row's terms; see `signs`
TERM_BYTES = 3 * 4 * PANEL_SLOTS
PLANES = 3  # the bits of a centroid's numbers
STEP_BITS = 64  # the dimensions of one step of the loop
MOST_LEVEL = 63  # a step adds four entries in a byte
_BYTES, _PAIRS = ir.VectorType(BYTE, 64), ir.VectorType(ir.IntType(16), 32)
_FLOATS, _NUMBERS = ir.VectorType(ir.FloatType(), PANEL_SLOTS), ir.VectorType(INT32, PANEL_SLOTS)
_SLOTS = INT64(PANEL_SLOTS)
_SHUFFLES = (("avx512bw", 64, "avx512.pshuf.b.512"), ("avx2", 32, "avx2.pshuf.b"))


def _look_up(builder: Any, tables: Any, nibbles: Any) -> Any:
    """Replace each of 64 nibbles with its entry, from the table of 16 bytes that lies in the same place."""
    size, name = next(((size, name) for feature, size, name in _SHUFFLES if feature in cpu.features()), (16, None))
    pieces = []
    for start in range(0, 64, size):
        table, places = (emit.shuffle(builder, whole, range(start, start + size)) for whole in (tables, nibbles))
        if name is None:  # LLVM makes one instruction of this where it can, such as ARM's tbl
            found, places = table.type(None), builder.and_(places, places.type([15] * size))
            for lane in map(INT32, range(size)):
                entry = builder.extract_element(table, builder.extract_element(places, lane))
                found = builder.insert_element(found, entry, lane)
        else:
            found = emit.call(builder, f"llvm.x86.{name}", table.type, [table, places])
        pieces.append(found)
    while len(pieces) > 1:
        both = list(range(2 * pieces[0].type.count))
        pieces = [emit.pick(builder, pieces[place], pieces[place + 1], both) for place in range(0, len(pieces), 2)]
    return pieces[0]


class _PairSums:
    """Adds up each row's entries. Two rows' bytes are summed as one 16-bit number, and parted at the end."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._both, self._odd = (cgutils.alloca_once_value(builder, _PAIRS(None)) for _ in range(2))

    def add(self, entries: Any) -> None:
        builder = self._builder
        pairs = builder.bitcast(entries, _PAIRS)
        builder.store(builder.add(builder.load(self._both), pairs), self._both)
        builder.store(builder.add(builder.load(self._odd), builder.lshr(pairs, _PAIRS([8] * 32))), self._odd)

    def by_row(self) -> Any:
        builder = self._builder
        odd = builder.load(self._odd)
        even = builder.sub(builder.load(self._both), builder.shl(odd, _PAIRS([8] * 32)))
        places = ([16 * half + place // 2 + 32 * (place % 2) for place in range(32)] for half in (0, 1))
        sums = builder.add(*(emit.pick(builder, even, odd, half) for half in places))
        sums = builder.add(emit.shuffle(builder, sums, range(16)), emit.shuffle(builder, sums, range(16, 32)))
        return builder.zext(sums, _NUMBERS)


class _WordSums:
    """The same sums in fewer steps, where one instruction can bring a row's four bytes together, and one add them."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._sums = builder, cgutils.alloca_once_value(builder, _NUMBERS(None))

    def add(self, entries: Any) -> None:
        builder = self._builder
        words = emit.shuffle(builder, entries, [PANEL_SLOTS * (place % 4) + place // 4 for place in range(64)])
        ones = _NUMBERS([0x01010101] * PANEL_SLOTS)
        builder.store(cpu.vpdpbusd(builder, self.by_row(), builder.bitcast(words, _NUMBERS), ones), self._sums)

    def by_row(self) -> Any:
        return self._builder.load(self._sums)


def _sum_entries(
    builder: Any, panels: list[Any], ahead: list[Any], size: Any, all_tables: list[Any]
) -> list[list[Any]]:
    """Return the rows' sums of entries, for each query's tables and each panel. Prefetch the panels `ahead`."""
    kind = _WordSums if {"avx512vbmi", "avx512vnni"} <= cpu.features() else _PairSums
    totals, code_bytes = [[kind(builder) for _ in panels] for _ in all_tables], builder.sub(size, INT64(TERM_BYTES))
    with cgutils.for_range_slice(builder, INT64(0), code_bytes, INT64(STEP_BITS // 8 * PANEL_SLOTS)) as (start, _count):
        places, all_nibbles = [start, builder.add(start, INT64(64))], []
        for panel, coming in zip(panels, ahead, strict=True):
            for place in places:
                lanes.prefetch(builder, builder.gep(coming, [place]))
            codes = [emit.load(builder, builder.gep(panel, [place]), _BYTES) for place in places]
            lows = [builder.and_(each, _BYTES([15] * 64)) for each in codes]
            all_nibbles.append(lows + [builder.lshr(each, _BYTES([4] * 64)) for each in codes])
        places += [builder.add(place, code_bytes) for place in places]
        for tables, own_totals in zip(all_tables, totals, strict=True):
            loaded = [emit.load(builder, builder.gep(tables, [place]), _BYTES) for place in places]
            for nibbles, total in zip(all_nibbles, own_totals, strict=True):
                total.add(reduce(builder.add, map(partial(_look_up, builder), loaded, nibbles)))
    for coming, offset in product(ahead, range(0, TERM_BYTES, 64)):
        lanes.prefetch(builder, builder.gep(coming, [builder.add(code_bytes, INT64(offset))]))
    return [[builder.sitofp(total.by_row(), _FLOATS) for total in own_totals] for own_totals in totals]


def _term(builder: Any, panel: Any, size: Any, term: int) -> Any:
    place = builder.add(size, INT64(4 * PANEL_SLOTS * term - TERM_BYTES))
    return emit.load(builder, builder.gep(panel, [place]), _FLOATS)


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> Callable[..., Any]:
    """Return a function that points at an element of the n-th argument, where `extent` elements are to be used."""

    def address(argument: int, indices: list[Any], extent: Any = _SLOTS) -> Any:
        return emit.address(context, builder, signature.args[argument], arguments[argument], indices, extent)

    return address


def _tables_of(builder: Any, address: Callable[..., Any], query: Any, panel_size: Any) -> Any:
    words = builder.udiv(builder.sub(panel_size, INT64(TERM_BYTES)), INT64(4))
    return builder.bitcast(address(1, [query, INT64(0)], words), BYTE.as_pointer())


@instruction
def score_panel(typing: Any, values: Any, tables: Any, panels: Any, numbers: Any, factors: Any) -> Any:
    """Put a value for each row of a panel in the first `values`. With `factors` of (a, b, c, d), it is

        a ALONG_MEAN + b ALONG_CENTROID + (c sum + d) SIGN_SCALE

    where the sum is of the row's entries in `tables[query]`. `numbers` is (query, panel, a panel to prefetch).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, zero = _addresses(context, builder, signature, arguments), INT64(0)
        query, panel, ahead = cgutils.unpack_tuple(builder, arguments[3])
        size = emit.shape(context, builder, panels, arguments[2])[1]
        own_tables = _tables_of(builder, address, query, size)
        start, ahead = address(2, [panel, zero], size), address(2, [ahead, zero], zero)
        ((sums,),) = _sum_entries(builder, [start], [ahead], size, [own_tables])
        terms = {term: _term(builder, start, size, term) for term in (ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE)}
        a, b, c, d = (emit.splat(builder, each, PANEL_SLOTS) for each in cgutils.unpack_tuple(builder, arguments[4]))
        value = emit.multiply_add(builder, b, terms[ALONG_CENTROID], builder.fmul(a, terms[ALONG_MEAN]))
        value = emit.multiply_add(builder, emit.multiply_add(builder, c, sums, d), terms[SIGN_SCALE], value)
        emit.store(builder, value, address(0, [zero]))

    return types.void(
        values, tables, panels, types.UniTuple(types.int64, 3), types.UniTuple(types.float32, 4)
    ), generate


@instruction
def score_planes(typing: Any, totals: Any, tables: Any, planes: Any, panel: Any, members: Any, fetched: Any) -> Any:
    """Sum (c sum + d) SIGN_SCALE over the planes, for the rows of a panel and a few queries that share the unpacking.

    `planes` holds one plane after another. A member is (query, its row of `totals`, c, d). `fetched` starts with an
    address for each plane, from which a panel's worth of bytes is prefetched.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, zero, first = _addresses(context, builder, signature, arguments), INT64(0), arguments[3]
        given = [cgutils.unpack_tuple(builder, member) for member in cgutils.unpack_tuple(builder, arguments[4])]
        count, size = emit.shape(context, builder, planes, arguments[2])
        starts, ahead = [], []
        for plane in map(INT64, range(PLANES)):
            number = builder.add(first, builder.mul(plane, builder.udiv(count, INT64(PLANES))))
            starts.append(address(2, [number, zero], size))
            ahead.append(builder.inttoptr(builder.load(address(5, [plane], INT64(1))), BYTE.as_pointer()))
        all_tables = [_tables_of(builder, address, query, size) for query, *_ in given]
        all_sums = _sum_entries(builder, starts, ahead, size, all_tables)
        scales = [_term(builder, start, size, SIGN_SCALE) for start in starts]
        for (_query, row, *factors), own_sums in zip(given, all_sums, strict=True):
            (c, d), total = (emit.splat(builder, each, PANEL_SLOTS) for each in factors), _FLOATS(None)
            for sums, scale in zip(own_sums, scales, strict=True):
                total = emit.multiply_add(builder, emit.multiply_add(builder, c, sums, d), scale, total)
            emit.store(builder, total, address(0, [row, builder.mul(first, _SLOTS)]))

    return types.void(totals, tables, planes, types.int64, members, fetched), generate
