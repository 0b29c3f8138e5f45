"""Layers with weights of 1 or 2 bits and few levels of input: products become table lookups.

For each few neighbouring inputs there is a table of 16 bytes: their dot product with every
combination of 4 bits of weights. The weights are then the indices of a byte shuffle.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.x86.convolution import Direct
from qir_backends.c.x86.products import Product
from qir_backends.c.x86.simd import Simd


@dataclass(frozen=True)
class Lookups(Product):
    """With AVX-512, a register holds four tables, and a dot product adds what is found in them.
    Otherwise it holds one, and bytes keep the sums for as long as they can."""

    levels: tuple[int, ...]  # the weights that occur, rising
    greatest: int  # of the stored inputs

    input_type = np.uint8

    @property
    def bits(self) -> int:
        return 1 if len(self.levels) <= 2 else 2

    @property
    def inputs_a_table(self) -> int:
        return 4 // self.bits

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self.inputs_a_table * (4 if self.isa.is_512 else 1)

    @property
    def channels(self) -> int:
        return self.isa.lanes if self.isa.is_512 else self.isa.bytes

    @property
    def spare_registers(self) -> int:
        return 2 if self.isa.is_512 else 1

    @property
    def largest_entry(self) -> int:
        return self.inputs_a_table * self.greatest * max(map(abs, self.levels))

    @property
    def run(self) -> int:
        return 0 if self.isa.is_512 else 255 // max(self.largest_entry, 1)

    @property
    def is_exact(self) -> bool:
        return len(self.levels) <= 4 and self.greatest < 16 >> self.bits and self.largest_entry <= 63

    def lift(self, weights: Array) -> Array:
        """What is added to each weight's products, so that no entry is negative."""
        return np.asarray(np.maximum(-weights.astype(np.int64), 0) * self.greatest)

    def pack(self, weights: Array) -> Array:
        codes = sum((weights > level).view(np.uint8) for level in (self.levels[:-1] or self.levels))
        tables = np.reshape(codes, (*weights.shape[:-1], -1, self.inputs_a_table))
        index = sum(tables[..., i] << i * self.bits for i in range(self.inputs_a_table))
        index = np.asarray(index + 16 * np.arange(tables.shape[-2]), np.uint8)
        if self.isa.is_512:
            return index.reshape(*weights.shape[:-2], -1)
        # In the order that `widen` undoes.
        return index.reshape(*weights.shape[:-2], 4, 8).swapaxes(-1, -2).reshape(*weights.shape[:-2], -1)

    def load_input(self, simd: Simd, pointer: str) -> str:
        return simd.load(pointer) if self.isa.is_512 else simd.load(pointer, "vbroadcasti128", 16)

    def accumulate(self, simd: Simd, total: str, x: str, weights: str) -> None:
        if self.isa.is_512:
            simd.into("vpdpbusd", total, simd.op("vpermb", weights, x), simd.splat(0x01010101))
        else:
            simd.into("vpaddb", total, total, simd.op("vpshufb", x, weights))

    def widen(self, simd: Simd, narrow: str) -> list[str]:
        picks = (np.arange(0, 16, 4, dtype=np.int32) + byte - 256 for byte in range(4))
        return [simd.op("vpshufb", narrow, simd.pattern(pick)) for pick in picks]


class Lookup(Direct):
    """Writes the tables of the rows that a call needs to its scratch, then sums as `Direct` does."""

    def __init__(self, layer: Layer, product: Lookups) -> None:
        super().__init__(layer, product)
        self.lookups = product
        self.expansion = 16 // product.inputs_a_table
        self.split = "y"
        self.bias = self.bias - product.lift(self.filters.weights).sum((1, 2, 3))

    @property
    def scratch_bytes(self) -> int:  # type: ignore[override]
        return round_up(self.input.bytes * self.expansion, self.isa.bytes) + self.isa.bytes

    def inputs_at(self, at: Position) -> str:
        return f"scratch + {self._index(at)} * {self.expansion}"

    def _index(self, at: Position) -> str:
        """Of an element, among all those of the input and its margins."""
        (top, left), row = self.input.margins[:2], self.input.row_elements
        start = top * row + left * self.input.grid[2]
        return linear((at.y, row), (self.input.index(at), 1), offset=start)

    def write(self, code: Code) -> None:
        simd, lookups = Simd(code, self.isa), self.lookups
        rows, height = self.tile.y * self.layer.pool_window[0], self.filters.weights.shape[1]
        first = self.corner(linear(("begin", rows)), "0")
        last = self.corner(linear(("end", rows), offset=-1), "0")
        last = last.moved((height - 1) * self.op.dilations[0] + 1, self.op.pads[1] - self.input.margins[1])
        origin = Position(first.shape, f"({-self.input.margins[0]})", f"({-self.input.margins[1]})", "i")
        entries, each = np.arange(self.isa.bytes), lookups.inputs_a_table
        levels = np.resize(lookups.levels, 1 << lookups.bits)
        terms = np.outer(np.arange(16 >> lookups.bits), levels) + lookups.lift(levels)
        with code.loop("i", self._index(last), self._index(first), self.isa.bytes // 16 * each, "long"):
            inputs = simd.load(self.input.pointer(origin), "vbroadcasti32x4" if self.isa.is_512 else "vbroadcasti128", 16)
            inputs = simd.op("vpsllw", inputs, immediate=lookups.bits)
            table = ""
            for k in range(each):
                spread = simd.op("vpshufb", inputs, simd.pattern(np.uint8(entries // 16 * each + k)))
                codes = entries % 16 >> k * lookups.bits & len(levels) - 1
                key = simd.op("vpaddb", spread, simd.pattern(np.uint8(codes)))
                term = simd.op("vpshufb", simd.pattern(terms.astype(np.uint8).ravel()), key)
                table = simd.op("vpaddb", table, term) if table else term
            simd.store(f"scratch + i * {self.expansion}", table)
        super().write(code)
