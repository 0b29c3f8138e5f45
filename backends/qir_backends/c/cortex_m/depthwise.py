"""Depthwise convolutions of bytes that end in one rescale, or in nothing."""

from __future__ import annotations

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code
from qir_backends.c.cortex_m.assembly import MAX_OFFSET
from qir_backends.c.cortex_m.layers import (
    Declined,
    LinearKernel,
    call,
    demand,
    element_of,
    in_blocks,
)
from qir_backends.c.cortex_m.scaling import Scaling
from qir_backends.c.cortex_m.sliding_tile import SlidingTile
from qir_backends.c.cortex_m.taps_tile import WIDTH, TapsTile
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.portable.pooling import window_taps
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer

_COLUMNS_IN_REACH = 8  # that the sliding tile must be able to address by immediate offsets
_MOST_TAPS = 121  # they are all unrolled


class _Depthwise(LinearKernel):
    packs = False
    finishes = True

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        demand(is_depthwise(self.head) and self.source.dtype.itemsize == 1 and not self.other)
        demand(self.head.inputs[1].bounds.signed_bits <= 8)
        self.elements = element_of(self.source), element_of(layer.output)

    def scaled(self, channels: Array) -> Scaling:
        if scaling := self.scaling(channels):
            return scaling
        raise Declined


class SlidingDepthwise(_Depthwise):
    """3x3 windows, a row at a time."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        window, (_, width, channels) = self.window, self.source.grid
        stride = window.strides[1]
        demand(self.weights.shape[1:3] == (3, 3))
        demand(stride <= 3 and window.dilations[1] == 1 and max(window.pads[1::2]) <= 2)
        demand(_COLUMNS_IN_REACH * channels * max(stride, self.elements[1].size) <= MAX_OFFSET)
        self.tile = Tile(1, self.extent.x, channels)
        geometry = width, self.extent.x, channels, stride, window.pads[1]
        scaling = self.scaled(np.arange(channels))
        self.sliding = SlidingTile(*geometry, self.zero, *self.elements, scaling, unroll)

    def compute(self, code: Code, tile: Tile) -> None:
        height, width, channels = self.source.grid
        rows = []
        for ky in "012":
            iy = self.input_row("y", ky)
            row = self.source.row(iy)
            if any(self.window.pads[::2]):
                row = f"(unsigned){iy} < {height} ? {row} : {self.padding(code, width)}"
            rows.append(code.variable("const void *const", row))
        stream = code.constant(self.sliding.stream(self.weights.astype(np.int32)))
        code.weight_bytes += 12 * channels
        call(code, self.sliding.routine(), *rows, self.layer.output.row("y"), stream)


class TapsDepthwise(_Depthwise):
    """Any window, a pixel at a time. The scratch space holds the pointers to its taps."""

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        channels, taps = self.extent.c, self.weights[0].size
        demand(WIDTH <= channels < 2**16 and taps <= _MOST_TAPS)
        self.tile, self.scratch_bytes = Tile(1, 1, channels), 4 * taps
        order = in_blocks(channels, WIDTH)
        self.taps = TapsTile(taps, order, *self.elements, self.scaled(order))

    def compute(self, code: Code, tile: Tile) -> None:
        code.line("const void **tap = (void *)scratch;")
        with window_taps(code, self.head, self.weights.shape[1:3], self.at) as inside:
            pixel = self.source.pointer(Position(self.source.node.shape, "iy", "ix", "0"))
            if any(self.window.pads):
                pixel = f"{inside} ? {pixel} : {self.padding(code, 1)}"
            code.line(f"*tap++ = {pixel};")
        stream = code.constant(self.taps.stream(self.weights.reshape(tile.c, -1)))
        code.weight_bytes += self.taps.taps * len(self.taps.order)
        out = self.layer.output.pointer(Position(self.head.shape, c="0"))
        call(code, self.taps.routine(), "(void *)scratch", stream, out)
