"""Concatenation along channels, with the elementwise nodes that follow it."""

from __future__ import annotations

from itertools import accumulate

from qir import ops
from qir_backends.c.code import Code, in_pieces
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.emitters import plus
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import VectorKernel


class Concatenation(VectorKernel):
    """Each vector must come from one operand. Without a chain, the portable copies are better."""

    def __init__(self, layer: Layer, isa: Isa) -> None:
        head = layer.head
        assert head
        demand(isinstance(head.op, ops.Concat) and head.op.axis == len(head.shape) - 1)
        demand(layer.chain and not any(x.is_constant for x in head.inputs))
        demand(all(x.type.channels % isa.lanes == 0 for x in head.inputs[:-1]))
        demand(all(x.type.dtype.bits < 32 and x.type.zero.ndim <= 1 for x in head.inputs))
        super().__init__(layer, isa)
        demand(self.epilogue)
        self.sources = head.inputs
        self.tile, self.order = self.tile._replace(c=self.extent.c), "yx"

    def compute(self, code: Code, tile: Tile) -> None:
        width = self.isa.elementwise_vectors * self.isa.lanes
        starts = accumulate((x.type.channels for x in self.sources), initial=0)
        for source, start in zip(self.sources, starts, strict=False):
            for channels in in_pieces(code, "c", source.type.channels, width):
                simd, buffer = self.isa.simd(code), self.layer.buffers[source]
                y, x, c = (simd.opaque(axis, "long") for axis in "yxc")
                piece, at = tile._replace(c=channels), Position(source.shape, y, x, c)
                heads = {}
                for slot in self.slots(piece):
                    lanes = simd.widened(buffer.pointer(at.moved(*slot)), buffer.dtype)
                    heads[slot] = plus(-source.type.zero)(simd, at.moved(*slot))(lanes)
                place = Position(self.at.shape, y, x, linear((c, 1), offset=start))
                self.finish_tile(simd, piece, heads, place)
