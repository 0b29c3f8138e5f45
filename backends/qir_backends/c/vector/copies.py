"""Copies that change only how values are stored."""

from __future__ import annotations

import numpy as np

from qir.ir import collapsed
from qir_backends.c.code import Code, c_type, literal
from qir_backends.c.kernel import Kernel, Tile, demand
from qir_backends.c.schedule import Copy, Layer


class RowConversion(Kernel):
    """Gives a tensor another type, zero point or margins. It takes each row as one run of
    elements, so that vectors are full however few channels there are."""

    order = "y"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        node = layer.result
        demand(layer.nodes == [node] and isinstance(node.op, Copy) and not node.is_constant)
        output, (self.source,) = layer.output, layer.inputs
        demand(output.pitch == self.source.pitch)
        demand(output.interleave == self.source.interleave == 1)
        demand(max(output.dtype.itemsize, self.source.dtype.itemsize) <= 2)
        self.change = collapsed(np.asarray(node.type.zero - node.inputs[0].type.zero))
        demand(self.change.ndim <= 1 and (node.type != node.inputs[0].type))

    def compute(self, code: Code, tile: Tile) -> None:
        output, type = self.layer.output, c_type(self.layer.output.dtype)
        if self.change.size == 1:
            change = literal(int(self.change.item()))
        else:
            row = np.tile(np.resize(self.change, output.pitch), self.extent.x)
            change = f"{code.constant(row.astype(output.dtype))}[i]"
        code.line(f"const {c_type(self.source.dtype)} *restrict from = {self.source.row('y')};")
        code.line(f"{type} *restrict to = {output.row('y')};")
        with code.loop("i", self.extent.x * output.pitch):
            code.line(f"to[i] = ({type})(from[i] + {change});")
