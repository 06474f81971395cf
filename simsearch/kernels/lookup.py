"""Emits the scan of one panel: a query against the sign bits of 16 rows, by table look-ups.

Four bits of a row choose one of 16 sums of the query's numbers, and a byte shuffle does that for many rows at once.
A panel is a row of bytes: a byte from every row for each eight dimensions, then every row's float32 for each term.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit, lanes
from simsearch.kernels.emit import BYTE, INT32, INT64
from simsearch.kernels.jit import instruction

PANEL_SLOTS = 16
ALONG_MEAN, ALONG_CENTROID, SIGN_SCALE = range(3)  # a row's terms; see `signs`
TERM_BYTES = 3 * 4 * PANEL_SLOTS
STEP_BITS = 64  # the dimensions of one step of the loop
MOST_LEVEL = 63  # a step adds four entries in a byte
_BYTES, _PAIRS = ir.VectorType(BYTE, 64), ir.VectorType(ir.IntType(16), 32)
_FLOATS = ir.VectorType(ir.FloatType(), PANEL_SLOTS)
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
        pieces = [_pick(builder, *pieces[place : place + 2], both) for place in range(0, len(pieces), 2)]
    return pieces[0]


def _sum_entries(builder: Any, panel: Any, tables: Any, code_bytes: Any, ahead: Any) -> Any:
    """Return each row's sum of table entries. Two rows' bytes are summed as one 16-bit number, and parted later."""
    both, odd = (cgutils.alloca_once_value(builder, _PAIRS(None)) for _ in range(2))
    step_bytes = INT64(STEP_BITS // 8 * PANEL_SLOTS)
    with cgutils.for_range_slice(builder, INT64(0), code_bytes, step_bytes) as (start, _count):
        entries = _BYTES(None)
        for place in (start, builder.add(start, INT64(64))):
            lanes.prefetch(builder, builder.gep(ahead, [place]))
            codes = emit.load(builder, builder.gep(panel, [place]), _BYTES)
            shifted = builder.bitcast(builder.lshr(builder.bitcast(codes, _PAIRS), _PAIRS([4] * 32)), _BYTES)
            for nibbles, table_place in ((codes, place), (shifted, builder.add(place, code_bytes))):
                table = emit.load(builder, builder.gep(tables, [table_place]), _BYTES)
                entries = builder.add(entries, _look_up(builder, table, builder.and_(nibbles, _BYTES([15] * 64))))
        pairs = builder.bitcast(entries, _PAIRS)
        builder.store(builder.add(builder.load(both), pairs), both)
        builder.store(builder.add(builder.load(odd), builder.lshr(pairs, _PAIRS([8] * 32))), odd)

    odd = builder.load(odd)
    even = builder.sub(builder.load(both), builder.shl(odd, _PAIRS([8] * 32)))
    quarters = [
        _pick(builder, even, odd, [8 * quarter + row // 2 + 32 * (row % 2) for row in range(PANEL_SLOTS)])
        for quarter in range(4)
    ]
    sums = builder.add(builder.add(*quarters[:2]), builder.add(*quarters[2:]))
    return builder.sitofp(builder.zext(sums, ir.VectorType(INT32, PANEL_SLOTS)), _FLOATS)


@instruction
def scan_panel(
    typing: Any, out: Any, place: Any, panels: Any, panel: Any, ahead: Any, tables: Any, factors: Any, least: Any
) -> Any:
    """Put a number for each row of `panels[panel]` at `out[place:]`, and return whether any is at least `least`.

    With `factors` (a, b, c, d), it is a ALONG_MEAN + b ALONG_CENTROID + (c sum + d) SIGN_SCALE, where the sum is of the
    row's entries in `tables`. Meanwhile it prefetches `panels[ahead]`, which need not exist.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = dict(zip(("out", "place", "panels", "panel", "ahead", "tables"), arguments, strict=False))
        panel_bytes = emit.shape(context, builder, panels, given["panels"])[1]
        code_bytes = builder.sub(panel_bytes, INT64(TERM_BYTES))
        start = emit.address(context, builder, panels, given["panels"], [given["panel"], INT64(0)], panel_bytes)
        coming = builder.gep(start, [builder.mul(builder.sub(given["ahead"], given["panel"]), panel_bytes)])
        table_bytes = builder.mul(code_bytes, INT64(2))
        first_table = emit.address(context, builder, tables, given["tables"], [INT64(0), INT64(0)], table_bytes)
        sums = _sum_entries(builder, start, first_table, code_bytes, coming)

        terms = []
        for offset in range(0, TERM_BYTES, 4 * PANEL_SLOTS):
            term_place = builder.add(code_bytes, INT64(offset))
            lanes.prefetch(builder, builder.gep(coming, [term_place]))
            terms.append(emit.load(builder, builder.gep(start, [term_place]), _FLOATS))
        scalars = [*cgutils.unpack_tuple(builder, arguments[-2]), arguments[-1]]
        a, b, c, d, bar = (emit.splat(builder, scalar, PANEL_SLOTS) for scalar in scalars)
        known = builder.fadd(builder.fmul(a, terms[ALONG_MEAN]), builder.fmul(b, terms[ALONG_CENTROID]))
        numbers = builder.fadd(known, builder.fmul(builder.fadd(builder.fmul(c, sums), d), terms[SIGN_SCALE]))
        target = emit.address(context, builder, out, given["out"], [given["place"]], INT64(PANEL_SLOTS))
        emit.store(builder, numbers, target)
        passes = builder.bitcast(builder.fcmp_ordered(">=", numbers, bar), ir.IntType(PANEL_SLOTS))
        return builder.icmp_unsigned("!=", passes, passes.type(0))

    n, real = types.int64, types.float32
    return types.boolean(out, n, panels, n, n, tables, types.UniTuple(real, 4), real), generate
