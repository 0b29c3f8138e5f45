"""Depthwise convolutions: four channels to a vector, and three pixels at a time."""

from __future__ import annotations

import numpy as np

from qir_backends.c.code import Code, narrowed, round_up
from qir_backends.c.cortex_m.helium.finish import HELIUM, LANES
from qir_backends.c.cortex_m.helium.simd import HeliumSimd
from qir_backends.c.cortex_m.helium.strips import Strips
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer

_PIXELS = 3  # their sums and inputs, a weight and a product fill the eight registers
_MOST_TRIPLES = 4
_UNROLLED_TAPS = 9
_WIDEST = 16  # of a window, whose rows are unrolled


class VectorDepthwise(Strips):
    """A plane is one vector of elements, so that immediate offsets reach a window's inputs."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        demand(is_depthwise(self.head) and not layer.pool and self.width <= _WIDEST)
        self.plan_sums()
        self.element_bytes = self.source.dtype.itemsize
        self.plane = min(HELIUM.bytes // self.element_bytes, round_up(self.extent.c, LANES))
        width = self.tile_width([_PIXELS * n for n in range(1, _MOST_TRIPLES + 1)])
        self.tile, self.pitch = Tile(1, width, self.extent.c), self.strip_bytes(width)
        self.scratch_bytes = self.planes * self.pitch
        taps = np.pad(
            self.weights.reshape(self.extent.c, -1), [(0, -self.extent.c % LANES), (0, 0)]
        )
        self.taps = narrowed(taps.reshape(-1, LANES, taps.shape[1]).swapaxes(1, 2))

    def compute(self, code: Code, tile: Tile) -> None:
        self.copy_strips(code, "scratch", "y", "x", tile.x, self.pitch)
        weights, whole = code.constant(self.taps, weights=True), tile.x - tile.x % _PIXELS
        for lanes in self.each_vector(code, tile.c):
            plane, lane = f"(unsigned)j / {self.plane}", f"(unsigned)j % {self.plane}"
            strip = linear((plane, self.pitch), (lane, self.element_bytes))
            code.line(f"const void *const taps = {weights} + j * {self.height * self.width};")
            for start, stop in ((0, whole), (whole, tile.x)):
                if start < stop:
                    with code.loop("i", stop, start, _PIXELS):
                        self._pixels(HELIUM.simd(code), strip, min(stop - start, _PIXELS), lanes)

    def _pixels(self, simd: HeliumSimd, strip: str, count: int, lanes: int) -> None:
        inputs = simd.opaque(f"scratch + {strip} + i * {self.step * self.column_bytes}")
        sums: list[str] = []
        unrolled = self.height if self.height * self.width <= _UNROLLED_TAPS else 1
        for ky in range(unrolled):
            self._row(simd, sums, count, inputs, "taps", ky)
        if unrolled < self.height:
            with simd.code.loop("ky", self.height, 1):
                row = f"{inputs} + ky * {self.plane * self.element_bytes}"
                taps = f"(const uint8_t *)taps + ky * {self.width * LANES * self.taps.itemsize}"
                self._row(simd, sums, count, row, taps, 0)
        at = Position(self.at.shape, x="(x + i)", c="j")
        heads = (self.biased(simd, at)(total) for total in sums)
        self.store_vectors(simd, at, heads, lanes)

    def _row(
        self, simd: HeliumSimd, sums: list[str], count: int, inputs: str, taps: str, ky: int
    ) -> None:
        """Add a row of the windows to `sums`, or start them. Taps go in the order in which each
        input serves all its pixels one after another."""
        loaded: dict[int, str] = {}
        for kx in sorted(range(self.width), key=lambda kx: kx % self.step):
            offset = (ky * self.width + kx) * LANES * self.taps.itemsize
            weight = simd.widened(taps, self.taps.dtype, offset=offset)
            for i in range(count):
                if (column := i * self.step + kx) not in loaded:
                    offset = column * self.column_bytes + ky * self.plane * self.element_bytes
                    loaded[column] = simd.widened(inputs, self.source.dtype, offset=offset)
                if i < len(sums):
                    simd.multiply_add(sums[i], loaded[column], weight)
                else:
                    sums.append(simd.op("mul", loaded[column], weight))
