"""Depthwise convolutions that end in one rescale, or in nothing."""

from __future__ import annotations

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code
from qir_backends.c.cortex_m.assembly import MAX_OFFSET, Element
from qir_backends.c.cortex_m.layers import (
    LinearKernel,
    call,
    element_of,
    in_blocks,
)
from qir_backends.c.cortex_m.scaling import Scaling
from qir_backends.c.cortex_m.sliding_tile import SlidingTile
from qir_backends.c.cortex_m.taps_tile import TapsTile
from qir_backends.c.kernel import Declined, Tile, demand
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer

_COLUMNS_IN_REACH = 8  # that the sliding tile must be able to address by immediate offsets
_MOST_TAPS = 121  # they are all unrolled


class _Depthwise(LinearKernel):
    """Computes a row at a time. The scratch space holds pointers, then the rows that are packed
    elsewhere: those of the window, and that of the result."""

    finishes = True
    pointer_bytes = 0

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        demand(is_depthwise(self.head) and not self.other)
        self.elements = element_of(self.source), element_of(layer.output)
        self.tile = Tile(1, self.extent.x, self.extent.c)

    @property
    def scratch_bytes(self) -> int:  # type: ignore[override]
        out = self.layer.output
        return self._row_offset(len(self.weights[0])) + out.packed * out.row_elements

    def _row_offset(self, ky: int) -> int:
        return self.pointer_bytes + ky * self.source.packed * self.source.row_elements

    def compute(self, code: Code, tile: Tile) -> None:
        source, rows = self.source, []
        for ky in range(len(self.weights[0])):
            at = Position(source.node.shape, self.input_row("y", str(ky)), "0", "0")
            rows.append(code.variable("const uint8_t *", "0"))
            with code.block(f"if ((unsigned){at.y} < {source.grid[0]})"):
                spare = f"scratch + {self._row_offset(ky)}"
                row = self.operand_run(code, source, at, source.row_elements, spare)
                code.line(f"{rows[-1]} = (const uint8_t *){row};")
        at, last = Position(self.head.shape, "y", "0", "0"), self._row_offset(len(rows))
        with self.result_run(code, at, tile.x * tile.c, f"scratch + {last}") as out:
            self.compute_row(code, rows, out)

    def compute_row(self, code: Code, rows: list[str], out: str) -> None:
        """`rows` point to the rows of the window, and are null for those in the padding."""
        raise NotImplementedError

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
        demand(self.source.dtype.itemsize == 1)
        demand(self.weights.shape[1:3] == (3, 3) and self.head.inputs[1].bounds.signed_bits <= 8)
        demand(stride <= 3 and window.dilations[1] == 1 and max(window.pads[1::2]) <= 2)
        demand(_COLUMNS_IN_REACH * channels * max(stride, self.elements[1].size) <= MAX_OFFSET)
        geometry = width, self.extent.x, channels, stride, window.pads[1]
        scaling = self.scaled(np.arange(channels))
        self.sliding = SlidingTile(*geometry, self.zero, *self.elements, scaling, unroll)

    def compute_row(self, code: Code, rows: list[str], out: str) -> None:
        if any(self.window.pads[::2]):
            padding = self.padding(code, self.source.grid[1])
            rows = [f"{row} ? {row} : (const uint8_t *){padding}" for row in rows]
        stream = code.constant(self.sliding.stream(self.weights.astype(np.int32)))
        code.weight_bytes += 12 * self.extent.c
        call(code, self.sliding.routine(), *rows, out, stream)


class TapsDepthwise(_Depthwise):
    """Any window, a pixel at a time."""

    sum_bits = 63

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        channels, taps = self.extent.c, self.weights[0].size
        source, out = self.elements
        demand(4 // source.size <= channels < 2**16 and taps <= _MOST_TAPS)
        self.pointer_bytes = 4 * taps
        if source == Element(2, signed=False):
            self.sums = self.sums_of(-(2**15))
        order = in_blocks(channels, 4 // source.size)
        is_wide = source.size == 2 and out.size == 8 and layer.nodes == [self.head]
        demand(is_wide or self.head.bounds.signed_bits <= 32)
        self.taps = TapsTile(taps, order, source, out, None if is_wide else self.scaled(order))

    def compute_row(self, code: Code, rows: list[str], out: str) -> None:
        window, (_, width, channels) = self.window, self.source.grid
        stream = code.constant(
            self.taps.stream(self.weights.reshape(channels, -1), -self.sums.offset)
        )
        code.weight_bytes += 4 * self.taps.pairs * len(self.taps.order)
        code.line("const uint8_t **const taps = (void *)scratch;")
        with code.loop("i", self.extent.x):
            with code.loop("kx", self.weights.shape[2]):
                terms = ("i", window.strides[1]), ("kx", window.dilations[1])
                code.line(f"const int ix = {linear(*terms, offset=-window.pads[1])};")
                for ky, row in enumerate(rows):
                    pixel = f"{row} + ix * {channels * self.source.dtype.itemsize}"
                    if any(window.pads):
                        padding = f"(const uint8_t *){self.padding(code, 1)}"
                        pixel = f"{row} && (unsigned)ix < {width} ? {pixel} : {padding}"
                    code.line(f"taps[{ky * self.weights.shape[2]} + kx] = {pixel};")
            call(code, self.taps.routine(), "taps", stream, f"{out} + i * {channels}")
