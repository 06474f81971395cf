"""Emits the tile: a few queries against 64 rows, in int8 dot instructions, ending in upper bounds on their scores.

Rows are packed in panels of 16, word by word, so that one vector holds the same four dimensions of several rows.
The instructions multiply unsigned by signed bytes, so query codes carry an offset, which each accumulator starts by
taking back: it starts at -offset times its row's code sum.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from simsearch.kernels import cpu, emit, lanes
from simsearch.kernels.emit import BYTE, INT32, INT64
from simsearch.kernels.jit import helper, instruction
from simsearch.kernels.quantise import BIAS, CODE_SUM, ERROR, NORM, SCALE, TERMS

PANEL_ROWS, TILE_SLOTS = 16, 64
WIDE_QUERIES, NARROW_QUERIES = 6, 2
_FLOAT = ir.FloatType()


def _as_bytes(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(BYTE, 4 * words.type.count))


def _vpdpbusd(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return emit.call(builder, name, sums.type, [sums, _as_bytes(builder, unsigned), _as_bytes(builder, signed)])


def _vpmaddubsw(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    pairs_type = ir.VectorType(ir.IntType(16), 16)
    operands = [_as_bytes(builder, unsigned), _as_bytes(builder, signed)]
    pairs = emit.call(builder, "llvm.x86.avx2.pmadd.ub.sw", pairs_type, operands)
    return builder.add(sums, emit.call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, [pairs, pairs_type([1] * 16)]))


def _multiply_add(builder: Any, x: Any, y: Any, total: Any) -> Any:
    return emit.call(builder, f"llvm.fmuladd.{emit.vector_suffix(x.type)}", x.type, [x, y, total])


def _float_product(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    floats = [builder.bitcast(words, ir.VectorType(_FLOAT, sums.type.count)) for words in (x, y, sums)]
    return builder.bitcast(_multiply_add(builder, *floats), sums.type)


class InstructionSet(NamedTuple):
    feature: str
    accumulate: Callable[..., Any]  # adds four byte products to each lane
    lanes: int
    pass_queries: int  # what the registers hold at once; a tile takes as many passes as it needs
    pass_vectors: int
    query_levels: int
    to_float: Callable[..., Any] = ir.IRBuilder.sitofp


_INSTRUCTION_SETS = (
    InstructionSet("avx512vnni", _vpdpbusd, lanes=16, pass_queries=6, pass_vectors=4, query_levels=127),
    InstructionSet("avxvnni", _vpdpbusd, lanes=8, pass_queries=6, pass_vectors=2, query_levels=127),
    # vpmaddubsw saturates at 16 bits, which two products of 7-bit queries cannot reach.
    InstructionSet("avx2", _vpmaddubsw, lanes=8, pass_queries=2, pass_vectors=4, query_levels=63),
)


@cache
def instruction_set() -> InstructionSet | None:
    return next((candidate for candidate in _INSTRUCTION_SETS if candidate.feature in cpu.features()), None)


class _Tile:
    """The code of one tile. Its arguments are those of `wide_tile`."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, arguments: Any, query_count: int, fine: bool
    ) -> None:
        isa = instruction_set()
        assert isa is not None
        if fine:  # the words are float32, and carry no offset
            isa = isa._replace(accumulate=_float_product, query_levels=-1, to_float=ir.IRBuilder.bitcast)
        self.builder, self.isa = builder, isa
        packed, panel, panels, queries, members, first, stop, cutoffs, uppers, masks = arguments[:-3]
        self.inside, ahead, self.ahead_stride = arguments[-3:]
        types_of = dict(zip(map(id, arguments), signature.args, strict=True))

        def address(array: Any, indices: list[Any], extent: Any) -> Any:
            return emit.address(context, builder, types_of[id(array)], array, indices, extent)

        self.words = emit.shape(context, builder, signature.args[0], packed)[1]
        self.panels = []
        for offset in range(TILE_SLOTS // PANEL_ROWS):  # the last panel or member stands in for any that are missing
            place = builder.add(panel, lanes.least(builder, INT64(offset), builder.sub(panels, INT64(1))))
            self.panels.append(address(packed, [place, INT64(0), INT64(0)], builder.mul(self.words, INT64(PANEL_ROWS))))
        self.ahead = builder.gep(self.panels[0], [ahead])
        self.uppers = address(uppers, [INT64(0), INT64(0)], INT64(query_count * TILE_SLOTS))
        self.masks = address(masks, [INT64(0)], INT64(query_count))
        self.queries, self.cutoffs = [], []
        for offset in range(query_count):
            place = lanes.least(builder, builder.add(first, INT64(offset)), builder.sub(stop, INT64(1)))
            query = builder.load(address(members, [place], INT64(1)))
            self.queries.append(address(queries, [query, INT64(0)], self.words))
            self.cutoffs.append(address(cutoffs, [query], INT64(1)))

    def row_word(self, vector: int, word: Any, element: Any) -> Any:
        builder = self.builder
        panel, lane = divmod(vector * self.isa.lanes, PANEL_ROWS)
        pointer = builder.gep(self.panels[panel], [builder.add(builder.mul(word, INT64(PANEL_ROWS)), INT64(lane))])
        return emit.load(builder, pointer, ir.VectorType(element, self.isa.lanes))

    def query_word(self, query: int, word: Any, element: Any) -> Any:
        value = emit.load(self.builder, self.builder.gep(self.queries[query], [word]), element)
        return emit.splat(self.builder, value, self.isa.lanes)

    def fetch_ahead(self, step: Any) -> None:
        """Ask for the next tile a few cache lines a step. Asking all at once would stall until they came."""
        builder = self.builder
        start = builder.gep(self.ahead, [builder.mul(step, self.ahead_stride)])
        for line in range(2 if len(self.queries) == WIDE_QUERIES else 4):
            lanes.prefetch(builder, builder.gep(start, [INT64(line * PANEL_ROWS)]), level=2)

    def products(self, queries: range, vectors: range) -> dict[tuple[int, int], Any]:
        """Return the int32 products of these queries' codes with those of these vectors of rows."""
        builder, integers = self.builder, ir.VectorType(INT32, self.isa.lanes)
        offset = integers([-(self.isa.query_levels + 1)] * self.isa.lanes)
        sums: dict[tuple[int, int], Any] = {}
        for vector in vectors:
            initial = builder.mul(builder.fptosi(self.row_word(vector, INT64(CODE_SUM), _FLOAT), integers), offset)
            sums |= {(query, vector): cgutils.alloca_once_value(builder, initial) for query in queries}
        with cgutils.for_range(builder, self.words, start=INT64(TERMS)) as loop:
            if queries[0] == vectors[0] == 0:
                self.fetch_ahead(builder.sub(loop.index, INT64(TERMS)))
            rows = {vector: self.row_word(vector, loop.index, INT32) for vector in vectors}
            for query in queries:
                codes = self.query_word(query, loop.index, INT32)
                for vector in vectors:
                    total = sums[query, vector]
                    builder.store(self.isa.accumulate(builder, builder.load(total), codes, rows[vector]), total)
        return {key: builder.load(total) for key, total in sums.items()}

    def upper_bound(self, product: Any, query: int, vector: int) -> Any:
        """The estimate plus e_u |v| + (|u| + e_u) e_v; see `quantise`."""
        builder, floats = self.builder, ir.VectorType(_FLOAT, self.isa.lanes)
        u = {term: self.query_word(query, INT64(term), _FLOAT) for term in (SCALE, BIAS, ERROR, NORM)}
        v = {term: self.row_word(vector, INT64(term), _FLOAT) for term in (SCALE, BIAS, ERROR, NORM)}
        upper = builder.fadd(u[BIAS], v[BIAS])
        for x, y in (
            (u[ERROR], v[NORM]),
            (builder.fadd(u[NORM], u[ERROR]), v[ERROR]),
            (builder.fmul(self.isa.to_float(builder, product, floats), v[SCALE]), u[SCALE]),
        ):
            upper = _multiply_add(builder, x, y, upper)
        return upper

    def generate(self) -> Any:
        builder, isa = self.builder, self.isa
        query_count = len(self.queries)
        masks = [INT64(0)] * query_count
        for first_vector in range(0, TILE_SLOTS // isa.lanes, isa.pass_vectors):
            for first_query in range(0, query_count, isa.pass_queries):
                queries = range(first_query, min(first_query + isa.pass_queries, query_count))
                products = self.products(queries, range(first_vector, first_vector + isa.pass_vectors))
                uppers = {key: self.upper_bound(product, *key) for key, product in products.items()}
                cutoffs = {
                    query: emit.splat(builder, builder.load(self.cutoffs[query]), isa.lanes) for query in queries
                }
                for (query, vector), upper in uppers.items():
                    emit.store(
                        builder, upper, builder.gep(self.uppers, [INT64(query * TILE_SLOTS + vector * isa.lanes)])
                    )
                    passes = builder.bitcast(builder.fcmp_ordered(">=", upper, cutoffs[query]), ir.IntType(isa.lanes))
                    shifted = builder.shl(builder.zext(passes, INT64), INT64(vector * isa.lanes))
                    masks[query] = builder.or_(masks[query], shifted)
        passing = INT64(0)
        for query in range(query_count):
            mask = builder.and_(masks[query], self.inside)
            builder.store(mask, builder.gep(self.masks, [INT64(query)]))
            has_any = builder.zext(builder.icmp_unsigned("!=", mask, INT64(0)), INT64)
            passing = builder.or_(passing, builder.shl(has_any, INT64(query)))
        return passing


def _tile(query_count: int, *, fine: bool = False) -> Callable[..., Any]:
    def tile(
        typing: Any,
        packed: Any,
        panel: Any,
        panels: Any,
        queries: Any,
        members: Any,
        first: Any,
        stop: Any,
        cutoffs: Any,
        uppers: Any,
        masks: Any,
        inside: Any,
        ahead: Any,
        stride: Any,
    ) -> Any:
        """Bound the scores of the queries `members[first:stop]`, as many as the tile takes, in `panels` panels.

        Each query gets a row of `uppers`, and in `masks` a bit for each row `inside` that reaches its cut-off. Returns
        a bit for each query that has any. Meanwhile it prefetches from `ahead` words past `panel`, `stride` a step.
        """
        n = types.int64
        signature = n(packed, n, n, queries, members, n, n, cutoffs, uppers, masks, n, n, n)
        return signature, lambda *emission: _Tile(*emission[:4], query_count, fine).generate()  # type: ignore[call-arg]

    return instruction(tile)


wide_tile, narrow_tile, fine_tile = _tile(WIDE_QUERIES), _tile(NARROW_QUERIES), _tile(WIDE_QUERIES, fine=True)


@helper
def panels_from(slot: int, stop_slot: int) -> int:
    """Return how many panels the tile at `slot` should read."""
    return max(1, (min(stop_slot - slot, TILE_SLOTS) + PANEL_ROWS - 1) // PANEL_ROWS)
