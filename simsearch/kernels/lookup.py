"""Emits the scan of sign codes: a few queries against panels of 16 rows, by table look-ups.

Four bits of a row choose one of 16 sums of the query's numbers, and a byte shuffle does that for many rows at once.
A panel is a row of bytes: a byte from every row for each eight dimensions, then every row's float32 for each term.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit, lanes
from simsearch.kernels.emit import BYTE, INT32, INT64
from simsearch.kernels.jit import instruction
from simsearch.kernels.picking import emit_append

PANEL_SLOTS = 16
ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE = range(3)  # a row's terms; see `signs`
TERM_BYTES = 3 * 4 * PANEL_SLOTS
STEP_BITS = 64  # the dimensions of one step of the loop
MOST_LEVEL = 63  # a step adds four entries in a byte
_BYTES, _PAIRS = ir.VectorType(BYTE, 64), ir.VectorType(ir.IntType(16), 32)
_FLOATS, _NUMBERS = ir.VectorType(ir.FloatType(), PANEL_SLOTS), ir.VectorType(INT32, PANEL_SLOTS)
FRACTION_BITS = 16  # of a panel's number, where prefetching moves by less than a panel
_SHUFFLES = (("avx512bw", 64, "avx512.pshuf.b.512"), ("avx2", 32, "avx2.pshuf.b"))


def _pick(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(places))(places))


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
        pieces = [_pick(builder, pieces[place], pieces[place + 1], both) for place in range(0, len(pieces), 2)]
    return pieces[0]


def _sum_entries(builder: Any, panel: Any, all_tables: list[Any], code_bytes: Any, ahead: Any) -> list[Any]:
    """Return each row's sum of entries, for each query's tables. Two rows' bytes are summed as one 16-bit number."""
    totals = [[cgutils.alloca_once_value(builder, _PAIRS(None)) for _ in ("both", "odd")] for _ in all_tables]
    step_bytes = INT64(STEP_BITS // 8 * PANEL_SLOTS)
    with cgutils.for_range_slice(builder, INT64(0), code_bytes, step_bytes) as (start, _count):
        look_ups = []
        for place in (start, builder.add(start, INT64(64))):
            lanes.prefetch(builder, builder.gep(ahead, [place]))
            codes = emit.load(builder, builder.gep(panel, [place]), _BYTES)
            shifted = builder.bitcast(builder.lshr(builder.bitcast(codes, _PAIRS), _PAIRS([4] * 32)), _BYTES)
            for nibbles, table_place in ((codes, place), (shifted, builder.add(place, code_bytes))):
                look_ups.append((table_place, builder.and_(nibbles, _BYTES([15] * 64))))
        for tables, (both, odd) in zip(all_tables, totals, strict=True):
            entries = _BYTES(None)
            for place, nibbles in look_ups:
                table = emit.load(builder, builder.gep(tables, [place]), _BYTES)
                entries = builder.add(entries, _look_up(builder, table, nibbles))
            pairs = builder.bitcast(entries, _PAIRS)
            builder.store(builder.add(builder.load(both), pairs), both)
            builder.store(builder.add(builder.load(odd), builder.lshr(pairs, _PAIRS([8] * 32))), odd)
    return [_by_row(builder, *map(builder.load, pair)) for pair in totals]


def _by_row(builder: Any, both: Any, odd: Any) -> Any:
    """Part the even rows' sums from the odd rows', and add up each row's four."""
    even = builder.sub(both, builder.shl(odd, _PAIRS([8] * 32)))
    halves = [
        _pick(builder, even, odd, [16 * half + place // 2 + 32 * (place % 2) for place in range(32)]) for half in (0, 1)
    ]
    sums = builder.add(*halves)
    sums = builder.add(emit.shuffle(builder, sums, range(16)), emit.shuffle(builder, sums, range(16, 32)))
    return builder.sitofp(builder.zext(sums, _NUMBERS), _FLOATS)


@instruction
def scan_panels(
    typing: Any, values: Any, slots: Any, counts: Any, panels: Any, span: Any, tables: Any, members: Any
) -> Any:
    """Work out a value for each row of some panels and each member, and append those that are high enough.

    A member is (query, place, a, b, c, d, least). Its value for a row is

        a ALONG_MEAN + b ALONG_CENTROID + (c sum + d) SIGN_SCALE

    where the sum is of the row's entries in `tables[query]`. If that reaches `least`, it goes to `values[place]` and
    the row's slot to `slots[place]`, after the `counts[place]` that are there. There must be room for every row.
    A member with no `least` gets just the values, of all the rows.

    `span` is (first, stop, ahead, stride). The scan prefetches the panel at `ahead`, which moves on by `stride` with
    each panel scanned; both have `FRACTION_BITS`. That panel need not exist.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(number: int, indices: list[Any], extent: Any) -> Any:
            return emit.address(context, builder, signature.args[number], arguments[number], indices, extent)

        first, stop, first_ahead, stride = cgutils.unpack_tuple(builder, arguments[4])
        panel_bytes = emit.shape(context, builder, panels, arguments[3])[1]
        code_bytes, zero = builder.sub(panel_bytes, INT64(TERM_BYTES)), INT64(0)
        given = [cgutils.unpack_tuple(builder, member) for member in cgutils.unpack_tuple(builder, arguments[6])]
        own_tables = [address(5, [query, zero, zero], builder.mul(code_bytes, INT64(2))) for query, *_ in given]
        own_counts = [address(2, [place], INT64(1)) for _query, place, *_ in given]
        with cgutils.for_range_slice(builder, first, stop, INT64(1)) as (panel, done):
            start = address(3, [panel, zero], panel_bytes)
            coming = builder.ashr(builder.add(first_ahead, builder.mul(done, stride)), INT64(FRACTION_BITS))
            ahead = builder.gep(start, [builder.mul(builder.sub(coming, panel), panel_bytes)])
            all_sums, terms = _sum_entries(builder, start, own_tables, code_bytes, ahead), []
            for offset in range(0, TERM_BYTES, 4 * PANEL_SLOTS):
                term_place = builder.add(code_bytes, INT64(offset))
                lanes.prefetch(builder, builder.gep(ahead, [term_place]))
                terms.append(emit.load(builder, builder.gep(start, [term_place]), _FLOATS))
            first_slot = emit.splat(builder, builder.trunc(builder.mul(panel, INT64(PANEL_SLOTS)), INT32), PANEL_SLOTS)
            own_slots = builder.add(first_slot, _NUMBERS(list(range(PANEL_SLOTS))))

            for (_query, place, *scalars), sums, count in zip(given, all_sums, own_counts, strict=True):
                a, b, c, d, *least = (emit.splat(builder, scalar, PANEL_SLOTS) for scalar in scalars)
                value = builder.fmul(a, terms[ALONG_MEAN])
                value = emit.multiply_add(builder, b, terms[ALONG_CENTROID], value)
                value = emit.multiply_add(builder, emit.multiply_add(builder, c, sums, d), terms[SIGN_SCALE], value)
                held = builder.load(count)
                targets = [address(number, [place, held], INT64(PANEL_SLOTS)) for number in (0, 1)]
                if least:
                    added = emit_append(builder, builder.fcmp_ordered(">=", value, *least), (value, own_slots), targets)
                else:
                    emit.store(builder, value, targets[0])
                    added = INT64(PANEL_SLOTS)
                builder.store(builder.add(held, added), count)

    return types.void(values, slots, counts, panels, types.UniTuple(types.int64, 4), tables, members), generate
