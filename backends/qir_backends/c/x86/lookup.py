"""Layers with weights of 1 or 2 bits and few levels of input: products become table lookups.

For each few neighbouring inputs there is a table: their dot product with every combination of
weights. The weights are then the indices of a byte shuffle, which takes 4 bits with AVX2 and 6
with AVX-512.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code
from qir_backends.c.kernel import Tile
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.x86.convolution import SECOND_LEVEL_BYTES, Direct
from qir_backends.c.x86.products import Product
from qir_backends.c.x86.simd import Memory, Operand, Simd


@dataclass(frozen=True)
class Lookups(Product):
    """Bytes keep the sums for as long as they can, and then 16 bits do."""

    levels: tuple[int, ...]  # the weights that occur, rising
    greatest: int  # of the stored inputs

    input_type = np.uint8
    kept_vectors = 2

    @property
    def bits(self) -> int:
        return 1 if len(self.levels) <= 2 else 2

    @property
    def table_bytes(self) -> int:
        return 64 if self.isa.is_512 else 16

    @property
    def depth(self) -> int:  # type: ignore[override]
        return (self.table_bytes.bit_length() - 1) // self.bits

    @property
    def channels(self) -> int:
        return self.isa.bytes

    @property
    def spare_registers(self) -> int:
        return 1

    @property
    def largest_entry(self) -> int:
        return self.depth * self.greatest * max(1, *map(abs, self.levels))

    @property
    def run(self) -> int:
        return 255 // self.largest_entry

    def lift(self, weights: Array) -> Array:
        """What is added to each weight's products, so that no entry is negative."""
        return np.asarray(np.maximum(-weights.astype(np.int64), 0) * self.greatest)

    def partial_tables(self, first: int, count: int) -> Array:
        """For each combination of `count` inputs from the `first` on, their part of a table."""
        field, levels = self.greatest.bit_length(), np.resize(self.levels, 1 << self.bits)
        keys, entries = np.arange(1 << field * count)[:, None], np.arange(self.table_bytes)
        total = np.zeros((len(keys), self.table_bytes), np.int64)
        for k in range(count):
            weights = levels[entries >> (first + k) * self.bits & len(levels) - 1]
            total += (keys >> k * field & 2**field - 1) * weights + self.lift(weights)
        return total.astype(np.uint8)

    def pack(self, weights: Array) -> Array:
        codes = np.zeros(weights.shape, np.uint8)
        for level in self.levels[:-1]:
            codes += weights > level
        index = np.asarray(sum(codes[..., k] << k * self.bits for k in range(self.depth)))
        # In the order that `kept_sums` undoes.
        return index.reshape(*index.shape[:-1], 4, -1).swapaxes(-1, -2).reshape(index.shape)

    def input(self, simd: Simd, pointer: str, uses: int) -> Operand:
        if not self.isa.is_512:
            return simd.load(pointer, "vbroadcasti128", 16)
        return Memory(pointer, 64) if uses == 1 else simd.load(pointer)

    def accumulate(self, simd: Simd, total: str, x: Operand, weights: str) -> None:
        found = (
            simd.op("vpermb", weights, x)
            if self.isa.is_512
            else simd.op("vpshufb", str(x), weights)
        )
        simd.into("vpaddb", total, total, found)

    def keep(self, simd: Simd, narrow: str, kept: Sequence[str]) -> None:
        for place, bytes in zip(
            kept,
            (
                simd.bitwise("and", narrow, simd.splat(0xFF00FF)),
                simd.op("vpsrlw", narrow, immediate=8),
            ),
            strict=True,
        ):
            simd.add_to_memory("vpaddw", f"&{place}", bytes)

    def kept_sums(self, kept: Sequence[str]) -> list[str]:
        return [f"((UnsignedV){words} {half})" for half in ("& 0xffff", ">> 16") for words in kept]


class Lookup(Direct):
    """Keeps the tables of a band of rows in its scratch, and sums as `Direct` does."""

    def __init__(self, layer: Layer, product: Lookups) -> None:
        super().__init__(layer, product)
        self.lookups = product
        self.order, self.split = "ycx", "y"
        self.bias = self.bias - product.lift(self.filters.weights).sum((1, 2, 3))
        _, height, _, channels = self.filters.weights.shape
        self.tables = -(-channels // product.depth)  # of a pixel
        self.columns = self.op.pads[1] + self.input.grid[1] + self.op.pads[3]
        pixel_rows = self.tile.y * layer.pool_window[0]
        self.reach = (pixel_rows - 1) * self.op.strides[0] + (height - 1) * self.op.dilations[0] + 1
        row_bytes, rows = (
            self.distances()[0],
            self.op.pads[0] + self.input.grid[0] + self.op.pads[2],
        )
        self.band = min(max(SECOND_LEVEL_BYTES // 2 // row_bytes, self.reach), rows)
        self.scratch_bytes = self.band * row_bytes

    def distances(self) -> tuple[int, int, int]:
        pixel = self.tables * self.lookups.table_bytes
        return self.columns * pixel, pixel, self.lookups.table_bytes

    def inputs_at(self, at: Position) -> str:
        down, across, _ = self.distances()
        place = linear((f"({at.y} - top)", down), (at.x, across), offset=self.op.pads[1] * across)
        return f"scratch + {place}"

    def write(self, code: Code) -> None:
        code.line(f"int top = {-self.op.pads[0] - self.band}, built = 0;")
        super().write(code)

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        if axis != "y":
            return
        first = self.corner(linear(("y", self.layer.pool_window[0])), "0").y
        code.line(f"if ({first} + {self.reach} > top + {self.band}) top = built = {first};")
        with (
            code.block(f"for (; built < {first} + {self.reach}; built++)"),
            code.loop("i", self.columns - self.op.pads[1], -self.op.pads[1], type="long"),
        ):
            at = Position(self.filters.source.shape, "built", "i", "0")
            code.line(f"const uint8_t *from = {self.input.pointer(at)};")
            code.line(f"uint8_t *to = {self.inputs_at(at)};")
            depth, size = self.lookups.depth, self.lookups.table_bytes
            whole, rest = divmod(self.input.grid[2], depth)
            code.line('_Pragma("GCC unroll 8")')
            with code.block(f"for (int t = 0; t < {whole}; t++, from += {depth}, to += {size})"):
                self._table(code, depth)
            if rest:
                self._table(code, rest)

    def _table(self, code: Code, inputs: int) -> None:
        """Sum the precomputed parts of a table, which a few inputs at a time select."""
        simd, lookups = Simd(code, self.isa), self.lookups
        field, size = lookups.greatest.bit_length(), lookups.table_bytes
        together = min(4, (6 if size == 64 else 8) // field)
        total = ""
        for first in range(0, inputs, together):
            count = min(together, inputs - first)
            word = code.variable("uint32_t", "0")
            code.line(f"memcpy(&{word}, from + {first}, 4);")
            # One multiplication brings the low bits of all its bytes side by side.
            gather = sum(1 << k * (8 - field) for k in range(count))
            key = (
                f"({word} * {gather}u >> {(count - 1) * (8 - field)} & {2 ** (field * count) - 1})"
            )
            part = f"{code.constant(lookups.partial_tables(first, count))} + {key} * {size}"
            if total and size == 64:
                total = simd.op("vpaddb", total, Memory(part, size))
            else:
                loaded = lookups.input(simd, part, uses=2)
                total = simd.op("vpaddb", total, loaded) if total else str(loaded)
        simd.store_part("to", total, 0, size)
