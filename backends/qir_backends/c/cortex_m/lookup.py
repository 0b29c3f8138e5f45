"""Layers with weights of 1 or 2 bits: table lookups that each serve four pixels.

A word holds one input of four pixels, a byte each. For every four bits' worth of weights, a table
holds the 16 sums that they can make of such words, so that UBFX, LDR and ADD do 16 (or 8)
multiply-accumulates. Each product is raised so that it is not negative, and the bytes are emptied
into 16-bit sums after each *chunk* of inputs, before they can overflow.
"""

from __future__ import annotations

import numpy as np

from qir.ir import BIPOLAR, Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.cortex_m.assembly import Routine, routine, slot, transfer, until
from qir_backends.c.cortex_m.layers import LinearKernel, call
from qir_backends.c.cortex_m.runs import shared_function
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.weights import Coding
from qir_backends.c.position import linear
from qir_backends.c.schedule import Layer

_LANES = 4
_LANE_SHIFTS = (0, 16, 8, 24)  # so that UXTAB16 leaves the pixels' sums in order
_EACH_LANE = 0x01010101
_FILTERS = 8  # to a word of weights
_MOST_TABLES = 16  # to a chunk
_FEWEST_FILTERS = 16  # that repay the making of tables


class Lookup(LinearKernel):
    """The scratch space holds a chunk's tables, then [pixels / 4, filters, 4] sums."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        filters, _, _, channels = self.weights.shape
        dtype, (rows, columns) = self.source.node.type.dtype, layer.pool_window
        self.coding = Coding.of(self.head.inputs[1])
        demand(self.op.group_count == 1 and self.coding.bits <= 2 and dtype.bits <= 4)
        demand(filters >= _FEWEST_FILTERS and self.source.node.type.zero.size == 1)
        self.tile = Tile(1, min(max(_LANES // (rows * columns), 1), self.extent.x), filters)
        self.pixels = rows * columns * self.tile.x
        demand(self.coding.bits == 1 or self.pixels > 2)  # else SMLAD is faster
        self.group = 4 // self.coding.bits  # inputs to a table
        self.reach = dtype.hi - dtype.lo
        sizes = abs(self.weights)
        demand(sizes.sum((1, 2, 3)).max() * self.reach < 2**16)
        most = min(255 // max(int(sizes.max()) * self.reach, 1), _MOST_TABLES * self.group)
        self.chunk = max((n for n in range(8, most + 1, 8) if channels % n == 0), default=0)
        demand(self.chunk)
        self.filters = round_up(filters, _FILTERS)
        self.table_bytes = 64 * self.chunk // self.group
        self.scratch_bytes = self.table_bytes + 2 * round_up(self.pixels, _LANES) * self.filters

    def compute(self, code: Code, tile: Tile) -> None:
        rows, columns = self.layer.pool_window
        _, height, width, channels = self.weights.shape
        across, tables = tile.x * columns, self.chunk // self.group
        batches, words = -(-rows * across // _LANES), _LANES * self.filters
        code.line(f"uint16_t *const sums = (void *)(scratch + {self.table_bytes});")
        code.line(f"memset(sums, 0, {2 * batches * words});")
        with code.loop("b", batches):
            code.line(f"const uint32_t *w = {self._weights};")
            with code.loop("ky", height), code.loop("kx", width):
                self._point(code, rows, across)
                with code.loop("k", channels // self.chunk):
                    code.line(f"{self._tabulate}((void *)scratch, in, k, inside);")
                    to = f"sums + b * {words}"
                    call(code, _lookup_tile(tables), "scratch", "w", to, f"{to} + {words}")
                    code.line(f"w += {tables * self.filters // _FILTERS};")
        total = f"sums[({{pixel}} >> 2) * {words} + j * 4 + ({{pixel}} & 3)]"
        if batches == 1:
            total = "sums[j * 4 + {pixel}]"
        self.finish_tile(code, tile, total, self._offset())

    def write(self, code: Code) -> None:
        self._weights = code.constant(self._packed_weights(), weights=True)
        parameters = "(uint32_t *table, const uint8_t *const in[4], int chunk, uint32_t inside)"
        self._tabulate = shared_function(code, "tabulate", self._tables(code).function(parameters))
        super().write(code)

    def _offset(self) -> Array:
        """How far each filter's sum of table entries is above its value."""
        origin = self.source.node.type.dtype.lo - self.zero[0]
        raised = -np.minimum(self.weights, 0).sum((1, 2, 3)) * self.reach
        return np.asarray(raised - origin * self.weights.sum((1, 2, 3)) - self.op.bias(self.head))

    def _packed_weights(self) -> Array:
        """[chunk, filters / 8, table] words, each with the table's index for eight filters."""
        codes = (self.weights - self.coding.least) // self.coding.scale
        codes = codes.reshape(len(codes), -1, self.chunk // self.group, self.group)
        indices = (codes << self.coding.bits * np.arange(self.group)).sum(3)
        # Spare filters repeat the last one, whose sums are known to fit their lanes.
        indices = np.pad(indices, [(0, self.filters - len(codes)), (0, 0), (0, 0)], "edge")
        blocks = indices.reshape(-1, _FILTERS, *indices.shape[1:]).transpose(2, 0, 3, 1)
        return np.asarray((blocks << 4 * np.arange(_FILTERS)).sum(3), np.uint32)

    def _point(self, code: Code, rows: int, across: int) -> None:
        """Aim `in` at tap `ky`, `kx` of each pixel of batch `b`, and mark those `inside`."""
        source, window = self.source, self.window
        height, width, channels = source.grid
        code.line("const uint8_t *in[4];")
        code.line("uint32_t inside = 0;")
        for lane, shift in enumerate(_LANE_SHIFTS):
            with code.block():
                pixel = f"(b * 4 + {lane})" if rows * across > _LANES else str(lane)
                y = linear(("y", rows), (f"({pixel} / {across} % {rows})", 1))
                x = linear(("x", self.layer.pool_window[1]), (f"({pixel} % {across})", 1))
                ix = linear((x, window.strides[1]), ("kx", window.dilations[1]))
                code.line(
                    f"const int iy = {self.input_row(y, 'ky')}, ix = {ix} - {window.pads[1]};"
                )
                if any(window.pads):
                    code.line(f"in[{lane}] = (const uint8_t *){source.row('0')};")
                test = f"if ((unsigned)iy < {height} && (unsigned)ix < {width})"
                with code.block(test if any(window.pads) else ""):
                    start = f"(const uint8_t *){source.row('iy')}"
                    code.line(f"in[{lane}] = {start} + ix * {channels * source.bits // 8};")
                    code.line(f"inside |= {0xFF << shift:#x}u;")

    def _tables(self, outer: Code) -> Code:
        """The body of the function that makes a chunk's tables."""
        code, bits = Code(outer.unit), self.source.bits
        dtype, per_byte = self.source.node.type.dtype, 8 // bits
        at_once = max(per_byte, self.group)
        code.line(f"const int first = chunk * {self.chunk // per_byte};")
        for lane in range(_LANES):
            code.line(f"const uint8_t *in{lane} = in[{lane}] + first;")
        fill = f"({(int(self.zero[0]) - dtype.lo) * _EACH_LANE:#x}u & ~inside)"
        code.line("(void)inside;")
        with code.loop("i", self.chunk // at_once):
            inputs = []
            for _ in range(at_once // per_byte):
                lanes = (f"(uint32_t)*in{i}++ << {s}" for i, s in enumerate(_LANE_SHIFTS))
                word = code.variable("const uint32_t", " | ".join(lanes))
                for x in self._fields(word):
                    x = f"({x} & inside) | {fill}" if any(self.window.pads) else x
                    inputs.append(code.variable("const uint32_t", x))
            for first in range(0, at_once, self.group):
                group = inputs[first : first + self.group]
                low, high = (self._sums(code, half) for half in np.split(np.array(group), 2))
                for index in range(16):
                    code.line(f"table[{index}] = {low[index % 4]} + {high[index // 4]};")
                code.line("table += 16;")
        return code

    def _fields(self, word: str) -> list[str]:
        """The inputs in a word of four pixels' bytes, less the least that their type stores."""
        dtype, bits = self.source.node.type.dtype, self.source.bits
        if not self.source.packed:
            flipped = f"(({word} ^ 0x80808080u) - {(128 + dtype.lo) * _EACH_LANE:#x}u)"
            return [flipped if dtype.signed else word]
        mask = f"{(2**bits - 1) * _EACH_LANE:#x}u"
        fields = [f"({word} >> {shift} & {mask})" for shift in range(0, 8, bits)]
        return [f"({x} << 1)" for x in fields] if dtype == BIPOLAR else fields

    def _sums(self, code: Code, inputs: Array) -> list[str]:
        """The four sums that two bits of weights can make of `inputs`."""
        coding, sums = self.coding, []
        for index in range(4):
            terms = []
            for i, x in enumerate(inputs):
                weight = (index >> i * coding.bits) % 2**coding.bits * coding.scale + coding.least
                raised = x if weight >= 0 else f"({self.reach * _EACH_LANE:#x}u - {x})"
                terms.append(f"{abs(weight)} * {raised}")
            sums.append(code.variable("const uint32_t", " + ".join(terms)))
        return sums


def _lookup_tile(tables: int) -> Routine:
    """Add what a chunk's tables give to the sums of every filter."""
    totals = [f"r{n}" for n in range(3, 3 + _FILTERS)]
    lines = [f"str r3, {slot(0)}", "1:"]
    for table in range(tables):
        if table % 2 == 0:
            lines.append(transfer("ld", "r1", ["r11", "r12"][: tables - table]))
        for index, total in enumerate(totals):
            lines.append(f"ubfx lr, r{11 + table % 2}, #{4 * index}, #4")
            lines.append(f"ldr {'lr' if table else total}, [r0, lr, lsl #2]")
            lines += [f"add {total}, lr"] * bool(table)
        lines.append("adds r0, #64" if table + 1 < tables else f"subw r0, r0, #{64 * table}")
    for total in totals:
        lines += ["ldrd r11, r12, [r2]", f"uxtab16 r11, r11, {total}"]
        lines += [f"uxtab16 r12, r12, {total}, ror #8", transfer("st", "r2", ["r11", "r12"])]
    parameters = ("const void *tables", "const void *weights", "void *sums", "const void *end")
    return routine("lookup", parameters, 1, [*lines, *until("r2", 0, "lr", 1)])
