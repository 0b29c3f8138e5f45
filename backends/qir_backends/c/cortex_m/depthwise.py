"""3x3 depthwise convolutions of bytes."""

from __future__ import annotations

import numpy as np

from qir_backends.c.code import Code
from qir_backends.c.cortex_m.assembly import MAX_OFFSET
from qir_backends.c.cortex_m.depthwise_tile import DepthwiseTile
from qir_backends.c.cortex_m.layers import Declined, LinearKernel, call, demand, element_of
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.linear import is_depthwise
from qir_backends.c.schedule import Layer

_COLUMNS_IN_REACH = 8  # that the tile must be able to address by immediate offsets


class Depthwise(LinearKernel):
    packs = False

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        window, out = self.window, element_of(layer.output)
        _, width, channels = self.source.grid
        stride = window.strides[1]
        demand(is_depthwise(self.head) and self.weights.shape[1:3] == (3, 3))
        demand(self.source.dtype.itemsize == 1 and self.head.inputs[1].bounds.signed_bits <= 8)
        demand(stride <= 3 and window.dilations[1] == 1 and max(window.pads[1::2]) <= 2)
        demand(_COLUMNS_IN_REACH * channels * max(stride, out.size) <= MAX_OFFSET)
        scaling = None if self.other else self.scaling(slice(None))
        if not scaling:
            raise Declined
        self.tile = Tile(1, self.extent.x, channels)
        self.depthwise = DepthwiseTile(
            width=width,
            outputs=self.extent.x,
            channels=channels,
            stride=stride,
            left=window.pads[1],
            zero=self.zero,
            source=element_of(self.source),
            out=out,
            scaling=scaling,
            unroll=unroll,
        )

    def compute(self, code: Code, tile: Tile) -> None:
        height, width, channels = self.source.grid
        rows = []
        for ky in "012":
            iy = self.input_row("y", ky)
            row = self.source.row(iy)
            if any(self.window.pads[::2]):
                row = f"(unsigned){iy} < {height} ? {row} : {self.padding(code, width)}"
            rows.append(code.variable("const void *const", row))
        stream = code.constant(self.depthwise.stream(self.weights.astype(np.int32)))
        code.weight_bytes += 12 * channels
        call(code, self.depthwise.routine(), *rows, self.layer.output.row("y"), stream)
