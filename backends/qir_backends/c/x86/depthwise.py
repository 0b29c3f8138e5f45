"""Depthwise convolutions."""

from __future__ import annotations

from itertools import product as combinations

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Tile
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.x86.filters import Linear
from qir_backends.c.x86.products import Product
from qir_backends.c.x86.simd import Simd
from qir_backends.c.x86.vector_kernel import Slot


class Depthwise(Linear):
    """Interleaves neighbouring rows of the input into *strips*, so that a 32-bit lane holds a
    column of one channel, and one instruction multiplies and adds all its taps."""

    def __init__(self, layer: Layer, product: Product) -> None:
        super().__init__(layer, product.isa)
        self.product = product
        _, self.height, self.width, _ = self.filters.weights.shape
        isa, extent = self.isa, self.extent
        rows = min((n for n in (1, 2) if n <= extent.y), key=self._cycles_of_a_row)
        self.strips = self._strips(rows)
        vectors = -(-extent.c // isa.lanes)

        def badness(shape: tuple[int, int]) -> float:
            columns, together = shape
            odd = bool(extent.x % columns) + bool(vectors % together)
            whole_stores = together == 4 or together == vectors
            return 1.5 / columns + 1 / (rows * columns * together) + 0.1 * odd - 0.1 * whole_stores

        sums = isa.registers * 3 // 4 - 2 * (not isa.is_512)
        shapes = combinations(range(1, min(extent.x, 8) + 1), range(1, min(vectors, 4) + 1))
        columns, together = min((s for s in shapes if rows * s[0] * s[1] <= sums), key=badness)
        self.tile = Tile(rows, columns, together * isa.lanes)
        used = (extent.x - 1) * self.op.strides[1] + (self.width - 1) * self.op.dilations[1] + 1
        self.strip_elements = round_up(
            used * self.input.pitch + -self.input.pitch % isa.lanes, isa.bytes
        )
        self.scratch_bytes = len(self.strips) * self.strip_elements * 4

    def _tap_rows(self, y: int) -> list[int]:
        return [y * self.op.strides[0] + k * self.op.dilations[0] for k in range(self.height)]

    def _strips(self, rows: int) -> list[list[int]]:
        """The input rows of each strip, for a tile of so many `rows`."""
        needed = sorted({row for y in range(rows) for row in self._tap_rows(y)})
        depth = self.product.depth
        return [needed[i : i + depth] for i in range(0, len(needed), depth)]

    def _cycles_of_a_row(self, rows: int) -> float:
        strips = self._strips(rows)
        uses = sum(bool({*strip} & {*self._tap_rows(y)}) for strip in strips for y in range(rows))
        return (uses * self.width * 0.5 + len(strips) * self.op.strides[1]) / rows

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        if axis != "y":
            return
        simd, corner = Simd(code, self.isa), self.corner("y", "0", "i")
        last = self._tap_rows(tile.y - 1)[-1]
        per_load = self.isa.bytes * self.product.depth // 4
        with code.loop("i", self.strip_elements, step=per_load, type="long"):
            for s, rows in enumerate(self.strips):
                pointers = [self.input.pointer(corner.moved(row)) for row in rows if row <= last]
                for k, lanes in enumerate(self._interleaved(simd, pointers) if pointers else []):
                    simd.store(
                        f"scratch + i * 4 + {s * self.strip_elements * 4 + k * self.isa.bytes}",
                        lanes,
                    )

    def _interleaved(self, simd: Simd, pointers: list[str]) -> list[str]:
        depth, lanes = self.product.depth, self.isa.lanes
        if depth == 4:
            rows = [simd.load(pointer) for pointer in pointers]
            a, b, c, d = (rows + rows[-1:] * 3)[:4]
            # Unpacking works within each 128 bits, so the bytes are first paired across them.
            pairs = np.arange(32).reshape(2, 4, 4).transpose(1, 0, 2).ravel()
            index = np.stack([pairs, pairs + 64], 1).ravel().astype(np.uint8)
            result = []
            for half in (0, 32):
                low, high = simd.copy(a), simd.copy(c)
                simd.into("vpermt2b", low, simd.pattern(index + half), b)
                simd.into("vpermt2b", high, simd.pattern(index + half), d)
                result += [simd.op(f"vpunpck{end}wd", low, high) for end in "lh"]
            return result
        quarters = np.arange(lanes, dtype=np.int32).reshape(2, -1, 2).transpose(1, 0, 2).ravel()
        rows = [simd.widened(pointer, self.input.dtype, 2) for pointer in pointers]
        rows = [simd.op("vpermd", simd.pattern(quarters), row) for row in rows]
        return [simd.op(f"vpunpck{end}wd", rows[0], rows[-1]) for end in "lh"]

    def write(self, code: Code) -> None:
        # Each use is a row of the tile, a strip that holds some of its taps, and a column of them.
        self.uses = [
            (s, column, y)
            for s, strip in enumerate(self.strips)
            for y in range(self.tile.y)
            for column in range(self.width)
            if {*strip} & {*self._tap_rows(y)}
        ]
        self.weights = code.constant(self._packed_weights(), weights=True)
        super().write(code)

    def _packed_weights(self) -> Array:
        weights, lanes = self.filters.weights[..., 0], self.isa.lanes
        shape = len(self.uses), round_up(len(weights), lanes), self.product.depth
        taps = np.zeros(shape, np.int16)
        for use, (s, column, y) in enumerate(self.uses):
            for k, row in enumerate(self._tap_rows(y)):
                if row in self.strips[s]:
                    taps[use, : len(weights), self.strips[s].index(row)] = weights[:, k, column]
        return self.product.pack(taps.reshape(shape[0], -1, lanes, shape[2]).swapaxes(0, 1))

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, str]:
        isa, channels = self.isa, self.input.pitch
        stride, dilation = self.op.strides[1], self.op.dilations[1]
        strips = simd.opaque(f"scratch + (x * {stride * channels} + c) * 4")
        weights = simd.opaque(f"{self.weights} + c * {len(self.uses) * 4}")
        heads: dict[Slot, str] = {}
        for c in range(0, tile.c, isa.lanes):
            bias = simd.elements(self.bias, at.moved(channels=c))
            heads |= {slot: simd.copy(bias) for slot in self.slots(tile) if slot.c == c}
            for s in range(len(self.strips)):
                uses = [(i, k, y) for i, (t, k, y) in enumerate(self.uses) if t == s and y < tile.y]
                room = max(isa.registers - len(self.slots(tile)) - 2, 1)
                for batch in (uses[i : i + room] for i in range(0, len(uses), room)):
                    taps: dict[int, list[tuple[Slot, str]]] = {}  # by column of the strip
                    for i, k, y in batch:
                        register = simd.load(
                            f"{weights} + {c * len(self.uses) * 4 + i * isa.bytes}"
                        )
                        for x in range(tile.x):
                            taps.setdefault(x * stride + k * dilation, []).append(
                                (Slot(y, x, c), register)
                            )
                    for column, readers in sorted(taps.items()):
                        lanes = simd.load(
                            f"{strips} + {(s * self.strip_elements + column * channels + c) * 4}"
                        )
                        for slot, register in readers:
                            self.product.accumulate(simd, heads[slot], lanes, register)
        return heads
