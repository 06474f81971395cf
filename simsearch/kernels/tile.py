"""Emits the tile: a few queries against up to 64 rows, in int8 dot instructions, ending in upper bounds on scores.

Rows are packed in panels of 16, word by word, so that one vector holds the same four dimensions of several rows.
Where query codes carry an offset, each sum starts by taking it back: it starts at -offset times its row's code sum.

`quantise` derives the bounds, which leave out the query's base. A query's *bar* is its cut-off on that same scale.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit, lanes
from simsearch.kernels.emit import INT32, INT64
from simsearch.kernels.jit import helper, instruction
from simsearch.kernels.quantise import BIAS, CODE_SUM, DEPTH_SUM, ERROR, NORM, REACH, SCALE, TERMS

PANEL_ROWS, TILE_PANELS, TILE_SLOTS = 16, 4, 64
WIDE_QUERIES, NARROW_QUERIES, PANEL_QUERIES = 6, 2, 8
_FLOAT = ir.FloatType()


def _float_product(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    floats = [builder.bitcast(words, ir.VectorType(_FLOAT, sums.type.count)) for words in (x, y, sums)]
    return builder.bitcast(emit.multiply_add(builder, *floats), sums.type)


class _Tile:
    """The code that all tiles share.

    A tile's first argument is (packed, panel, panels, queries, members, first, stop, bars). It takes as many as it can
    of the queries `members[first:stop]`, and of the `panels` panels from `panel`. If it is `listed`, its last argument
    is a list of panels, and `panel` a place in that.
    """

    def __init__(
        self, emission: tuple[Any, ...], query_count: int, panel_count: int, *, fine: bool = False, listed: bool = False
    ) -> None:
        self.context, builder, signature, arguments = emission
        isa = cpu.instruction_set()
        assert isa is not None
        self.builder, self.fine = builder, fine  # fine words are float32, and carry no offset
        self.isa = isa._replace(accumulate=_float_product, query_offset=0) if fine else isa
        values = [*cgutils.unpack_tuple(builder, arguments[0]), *arguments[1:]]
        self._types = dict(zip(map(id, values), [*signature.args[0], *signature.args[1:]], strict=True))
        packed, panel, panels, queries, members, first, stop, bars, *self.options = values

        self.words = emit.shape(self.context, builder, signature.args[0][0], packed)[1]
        self.panels, self.queries, self.bars = [], [], []
        for offset in range(panel_count):  # the last panel or member stands in for any that are missing
            place = builder.add(panel, lanes.least(builder, INT64(offset), builder.sub(panels, INT64(1))))
            if listed:
                place = builder.load(self.address(self.options[-1], [place], INT64(1)))
            extent = builder.mul(self.words, INT64(PANEL_ROWS))
            self.panels.append(self.address(packed, [place, INT64(0), INT64(0)], extent))
        for offset in range(query_count):
            place = lanes.least(builder, builder.add(first, INT64(offset)), builder.sub(stop, INT64(1)))
            query = builder.zext(builder.load(self.address(members, [place], INT64(1))), INT64)
            self.queries.append(self.address(queries, [query, INT64(0)], self.words))
            self.bars.append(self.address(bars, [query], INT64(1)))

    def address(self, array: Any, indices: list[Any], extent: Any) -> Any:
        return emit.address(self.context, self.builder, self._types[id(array)], array, indices, extent)

    def row_word(self, vector: int, word: Any, element: Any = _FLOAT) -> Any:
        builder = self.builder
        panel, lane = divmod(vector * self.isa.lanes, PANEL_ROWS)
        pointer = builder.gep(self.panels[panel], [builder.add(builder.mul(word, INT64(PANEL_ROWS)), INT64(lane))])
        return emit.load(builder, pointer, ir.VectorType(element, self.isa.lanes))

    def query_word(self, query: int, word: Any, element: Any = _FLOAT) -> Any:
        value = emit.load(self.builder, self.builder.gep(self.queries[query], [word]), element)
        return emit.splat(self.builder, value, self.isa.lanes)

    def reaches_bar(self, upper: Any, query: int) -> Any:
        bar = emit.splat(self.builder, self.builder.load(self.bars[query]), self.isa.lanes)
        return self.builder.fcmp_ordered(">=", upper, bar)

    def _passes(self) -> Iterator[tuple[range, range]]:
        """Cut the tile into queries and vectors of rows whose sums fit the registers."""
        query_count, vector_count = len(self.queries), len(self.panels) * PANEL_ROWS // self.isa.lanes
        vectors = min(vector_count, self.isa.most_row_vectors)
        parts = -(-query_count * vectors // self.isa.most_sums)
        for first in range(0, vector_count, vectors):
            for part in range(parts):
                yield (
                    range(query_count * part // parts, query_count * (part + 1) // parts),
                    range(first, first + vectors),
                )

    def bounds(
        self, stop_word: Any, sum_word: Any, doubt: Callable[..., Any], each_step: Callable[[Any], None] | None = None
    ) -> Iterator[tuple[int, int, Any, Any]]:
        """Multiply the codes before `stop_word`. Yield (query, vector of rows, upper bounds, which reach the bar).

        `doubt(query, vector)` gives the pairs of terms whose products a bound adds to the estimate.
        """
        builder, width = self.builder, self.isa.lanes
        integers, floats = ir.VectorType(INT32, width), ir.VectorType(_FLOAT, width)
        for queries, vectors in self._passes():
            sums: dict[tuple[int, int], Any] = {}
            for vector in vectors:
                code_sum = builder.fptosi(self.row_word(vector, sum_word), integers)
                initial = builder.mul(code_sum, integers([-self.isa.query_offset] * width))
                sums |= {(query, vector): cgutils.alloca_once_value(builder, initial) for query in queries}
            builder.assume(builder.icmp_signed(">", stop_word, INT64(TERMS)))
            with cgutils.for_range(builder, stop_word, start=INT64(TERMS)) as loop:
                if each_step and queries[0] == vectors[0] == 0:
                    each_step(builder.sub(loop.index, INT64(TERMS)))
                rows = {vector: self.row_word(vector, loop.index, INT32) for vector in vectors}
                for query in queries:
                    codes = self.query_word(query, loop.index, INT32)
                    for vector in vectors:
                        total = sums[query, vector]
                        builder.store(self.isa.accumulate(builder, builder.load(total), codes, rows[vector]), total)

            to_float = builder.bitcast if self.fine else builder.sitofp
            products = {key: to_float(builder.load(total), floats) for key, total in sums.items()}
            for query in queries:
                builder.fence("seq_cst", "singlethread")  # emits nothing; holding the rows' terms would spill the sums
                scale, uppers = self.query_word(query, INT64(SCALE)), {}
                for vector in vectors:
                    scaled = builder.fmul(products[query, vector], self.row_word(vector, INT64(SCALE)))
                    upper = self.row_word(vector, INT64(BIAS))
                    for x, y in ((scaled, scale), *doubt(query, vector)):
                        upper = emit.multiply_add(builder, x, y, upper)
                    uppers[vector] = upper, self.reaches_bar(upper, query)
                yield from ((query, vector, *bound) for vector, bound in uppers.items())


def _emit_whole(tile: _Tile) -> Any:
    builder, query_count, width = tile.builder, len(tile.queries), tile.isa.lanes
    uppers, masks, inside, ahead, stride = tile.options
    uppers = tile.address(uppers, [INT64(0), INT64(0)], INT64(query_count * TILE_SLOTS))
    masks = tile.address(masks, [INT64(0)], INT64(query_count))

    def fetch_ahead(step: Any) -> None:
        """Ask for the next tile a few cache lines a step. Asking all at once would stall until they came."""
        start = builder.gep(tile.panels[0], [builder.add(ahead, builder.mul(step, stride))])
        for line in range(2 if query_count == WIDE_QUERIES else len(tile.panels)):
            lanes.prefetch(builder, builder.gep(start, [INT64(line * PANEL_ROWS)]), level=2)

    def doubt(query: int, vector: int) -> Any:
        error, norm = (tile.query_word(query, INT64(term)) for term in (ERROR, NORM))
        row_error, row_norm = (tile.row_word(vector, INT64(term)) for term in (ERROR, NORM))
        return (error, row_norm), (builder.fadd(norm, error), row_error)

    reaching = [INT64(0)] * query_count
    for query, vector, upper, passes in tile.bounds(tile.words, INT64(CODE_SUM), doubt, fetch_ahead):
        emit.store(builder, upper, builder.gep(uppers, [INT64(query * TILE_SLOTS + vector * width)]))
        bits = builder.zext(builder.bitcast(passes, ir.IntType(width)), INT64)
        reaching[query] = builder.or_(reaching[query], builder.shl(bits, INT64(vector * width)))
    bits = INT64(0)
    for query in range(query_count):
        mask = builder.and_(reaching[query], inside)
        builder.store(mask, builder.gep(masks, [INT64(query)]))
        bits = _with_bit(builder, bits, query, mask)
    return bits


def _emit_leading(tile: _Tile) -> Any:
    builder, (depth, depth_terms, _listed) = tile.builder, tile.options
    reach, code_sum = (builder.add(depth_terms, INT64(term)) for term in (REACH, DEPTH_SUM))

    def doubt(query: int, vector: int) -> Any:
        return [(tile.query_word(query, reach), tile.row_word(vector, reach))]

    bits, in_panel, panel_vectors = INT64(0), [], PANEL_ROWS // tile.isa.lanes
    for query, vector, _upper, passes in tile.bounds(builder.add(depth, INT64(TERMS)), code_sum, doubt):
        in_panel.append(passes)
        if len(in_panel) == panel_vectors:
            mask = builder.bitcast(reduce(builder.or_, in_panel), ir.IntType(tile.isa.lanes))
            bits, in_panel = _with_bit(builder, bits, query * TILE_PANELS + vector // panel_vectors, mask), []
            # This emits nothing, but needs the bits now. LLVM would otherwise keep every pass's sums until the end.
            builder.asm(ir.FunctionType(ir.VoidType(), [INT64]), "", "r", [bits], side_effect=True)
    return bits


def _with_bit(builder: Any, bits: Any, place: int, mask: Any) -> Any:
    """Set one of `bits` if the mask has any."""
    has_any = builder.zext(builder.icmp_unsigned("!=", mask, mask.type(0)), INT64)
    return builder.or_(bits, builder.shl(has_any, INT64(place)))


def _whole_tile(query_count: int, panel_count: int = TILE_PANELS, *, fine: bool = False) -> Callable[..., Any]:
    def tile(typing: Any, operands: Any, uppers: Any, masks: Any, inside: Any, ahead: Any, stride: Any) -> Any:
        """Give each query a row of `uppers`, and in `masks` a bit for each row `inside` that reaches its bar.

        Return a bit for each query that has any. Meanwhile prefetch from `ahead` words past the panel, `stride` a step.
        """
        signature = types.int64(operands, uppers, masks, types.int64, types.int64, types.int64)
        return signature, lambda *emission: _emit_whole(_Tile(emission, query_count, panel_count, fine=fine))

    return instruction(tile)


def _leading_tile(query_count: int) -> Callable[..., Any]:
    def tile(typing: Any, operands: Any, depth: Any, depth_terms: Any, listed: Any) -> Any:
        """Read `depth` words of leading codes, whose terms start at the word `depth_terms`.

        Return four bits for each query: one for each panel that has a row which may reach its bar.
        """
        signature = types.int64(operands, types.int64, types.int64, listed)
        return signature, lambda *emission: _emit_leading(_Tile(emission, query_count, TILE_PANELS, listed=True))

    return instruction(tile)


wide_tile, narrow_tile = _whole_tile(WIDE_QUERIES), _whole_tile(NARROW_QUERIES)
panel_tile, fine_tile = _whole_tile(PANEL_QUERIES, 1), _whole_tile(WIDE_QUERIES, fine=True)
wide_leading_tile, narrow_leading_tile = _leading_tile(WIDE_QUERIES), _leading_tile(NARROW_QUERIES)


@helper
def panels_from(slot: int, stop_slot: int) -> int:
    """Return how many panels the tile at `slot` should read."""
    return max(1, (min(stop_slot - slot, TILE_SLOTS) + PANEL_ROWS - 1) // PANEL_ROWS)
