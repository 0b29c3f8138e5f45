"""Depthwise convolutions.

Their input is interleaved: a 32-bit lane holds neighbouring pixels of one channel, so that one
instruction multiplies and adds several taps of a row.
"""

from __future__ import annotations

from functools import cache
from itertools import product as combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, cut, round_up
from qir_backends.c.kernel import Tile
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.kernel import Slot
from qir_backends.c.vector.products import Product
from qir_backends.c.vector.simd import Simd
from qir_backends.c.vector.weighted import FIRST_LEVEL_BYTES, Weighted

# For each pixel in a lane, the column of the kernel that it meets, or -1.
Pattern: TypeAlias = tuple[int, ...]
# A vector of weights: its pattern, and its row of the kernel.
Weights: TypeAlias = tuple[Pattern, int]
# The weights to hold in registers, and who multiplies what by the row and first column of a lane.
Batch: TypeAlias = tuple[list[Weights], dict[tuple[int, int], list[tuple[int, int, Weights]]]]


class Shape(NamedTuple):
    """All that decides the code of a tile."""

    product: Product
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    left: int

    def lanes_of(self, x: int) -> list[tuple[int, Pattern]]:
        """The fewest lanes that hold the taps of a row: the first column and pattern of each.

        A funnel shift makes a lane that starts anywhere, and even starts are shared more.
        """
        depth, first = self.product.depth, x * self.strides[1] - self.left
        columns = [first + k * self.dilations[1] for k in range(self.window[1])]
        covers = []
        for grain in (depth, min(depth, 2), 1) if self.product.isa.funnel_shifts else (depth,):
            starts: list[int] = []
            for column in columns:
                if not starts or column >= starts[-1] + depth:
                    starts.append(column - column % grain)
            covers.append(starts)
        index = {column: k for k, column in enumerate(columns)}
        return [
            (start, tuple(index.get(start + i, -1) for i in range(depth)))
            for start in min(covers, key=len)
        ]

    def batches(self, rows: int, columns: int, room: int) -> list[Batch]:
        uses: dict[Weights, list[tuple[int, int]]] = {}
        for x, k in combinations(range(columns), range(self.window[0])):
            for start, pattern in self.lanes_of(x):
                uses.setdefault((pattern, k), []).append((x, start))
        order, size = sorted(uses), room - room % self.window[0] or room
        batches: list[Batch] = []
        for held in (order[i : i + size] for i in range(0, len(order), size)):
            batches.append((held, {}))
            for weights, y in combinations(held, range(rows)):
                row = y * self.strides[0] + weights[1] * self.dilations[0]
                for x, start in uses[weights]:
                    batches[-1][1].setdefault((row, start), []).append((y, x, weights))
        return batches

    def room(self, tile: Tile) -> int:
        """How many registers are left for weights."""
        isa = self.product.isa
        return isa.registers - tile.y * tile.x * -(-tile.c // isa.lanes) - 3


@cache
def _overhead(shape: Shape, tile: Tile) -> float:
    """Roughly the cycles that a tile spends on anything but arithmetic."""
    depth, vectors = shape.product.depth, -(-tile.c // shape.product.isa.lanes)
    moves = 6
    for held, lanes in shape.batches(tile.y, tile.x, shape.room(tile)):
        loaded = {(row, (start + end) // depth) for row, start in lanes for end in (0, depth - 1)}
        moves += len(held) + len(loaded) + sum(start % depth > 0 for _, start in lanes)
    stores = tile.y * tile.x * -(-vectors // 4)
    return 0.4 * moves * vectors + 0.5 * stores + 4


class Depthwise(Weighted):
    def __init__(self, layer: Layer, product: Product) -> None:
        super().__init__(layer, product.isa)
        op, isa, extent = self.op, self.isa, self.extent
        window = self.filters.weights.shape[1:3]
        self.product, self.shape = (
            product,
            Shape(product, window, op.strides, op.dilations, op.pads[1]),
        )
        top, left, bottom, right = self.input.margins
        self.input.margins = (
            top,
            round_up(left, product.depth),
            bottom,
            round_up(right, product.depth),
        )
        self.lane_bytes = product.depth * self.input.dtype.itemsize
        self.overread_bytes += self.input.pitch * 4
        tiles = [
            Tile(rows, columns, vectors * isa.lanes)
            for rows, columns, vectors in combinations(range(1, 8), range(1, 17), (1, 2, 4))
            if rows <= extent.y
            and vectors * isa.lanes < extent.c + isa.lanes
            and self.suits_width(columns)
            # Every tile must meet the lanes of the input in the same way.
            and (columns == extent.x or columns * op.strides[1] % product.depth == 0)
        ]
        self.tile = min((t for t in tiles if self.shape.room(t) >= 3), key=self._cycles)
        self.vectors = [w for held, _ in self.shape.batches(1, self.tile.x, 1) for w in held]
        self.order = (
            "cyx" if len(self.vectors) * self.lane_bytes * extent.c > FIRST_LEVEL_BYTES else "yxc"
        )

    def _cycles(self, tile: Tile) -> float:
        shapes = list(combinations(*map(cut, self.extent, tile)))
        total = sum(
            ny * nx * nc * _overhead(self.shape, Tile(y, x, round_up(c, self.isa.lanes)))
            for (ny, y), (nx, x), (nc, c) in shapes
        )
        return total * (1 + 0.03 * len(shapes))

    def write(self, code: Code) -> None:
        self.weights = code.constant(self._packed_weights(), weights=True)
        super().write(code)

    def _packed_weights(self) -> Array:
        """[vectors of channels, `self.vectors`, bytes]."""
        lanes, (channels, height, width, _) = self.isa.lanes, self.filters.weights.shape
        weights = np.zeros((round_up(channels, lanes), height, width + 1), np.int16)
        weights[:channels, :, :width] = self.filters.weights[..., 0]
        taps = np.stack([weights[:, row, pattern] for pattern, row in self.vectors])
        return self.product.pack(taps.reshape(len(taps), -1, lanes, taps.shape[2]).swapaxes(0, 1))

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, str]:
        isa, source, size = self.isa, self.input, self.product.register_bytes
        start = f"({at.x} * {self.op.strides[1] * source.pitch} + {at.c} * {source.interleave})"
        inputs = simd.opaque(
            f"(const uint8_t *)({source.row(self.corner(at.y, at.x).y)} + {start})"
        )
        weights = simd.opaque(f"{self.weights} + {at.c} * {len(self.vectors) * self.lane_bytes}")
        batches = self.shape.batches(tile.y, tile.x, self.shape.room(tile))
        heads: dict[Slot, str] = {}
        for c in range(0, tile.c, isa.lanes):
            bias = simd.elements(self.bias, at.moved(channels=c))
            heads |= {slot: simd.copy(bias) for slot in self.slots(tile) if slot.c == c}
            first = f"{weights} + {c * len(self.vectors) * self.lane_bytes}"
            for held, lanes in batches:
                registers = {
                    w: simd.load(f"{first} + {self.vectors.index(w) * size}", size) for w in held
                }
                loaded: dict[int, str] = {}
                for place, readers in sorted(lanes.items()):
                    pixels = self._lane(simd, f"{inputs} + {c * self.lane_bytes}", *place, loaded)
                    for y, x, w in readers:
                        self.product.accumulate(simd, heads[Slot(y, x, c)], pixels, registers[w])
        return heads

    def _lane(self, simd: Simd, inputs: str, row: int, start: int, loaded: dict[int, str]) -> str:
        depth, pitch = self.product.depth, self.input.pitch
        parts = []
        for group in sorted({start // depth, (start + depth - 1) // depth}):
            offset = row * self.input.row_bytes + group * pitch * self.lane_bytes
            if offset not in loaded:
                loaded[offset] = simd.load(f"{inputs} + {offset}", self.product.register_bytes)
            parts.append(loaded[offset])
        if len(parts) == 1:
            return parts[0]
        return simd.funnel_shift(parts[0], parts[1], start % depth * 32 // depth)
