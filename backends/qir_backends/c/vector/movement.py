"""Concatenation along channels, with the elementwise nodes that follow it."""

from __future__ import annotations

from itertools import accumulate

from qir import ops
from qir.ir import Node
from qir_backends.c.code import Code, in_pieces
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.movement import Gather
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer, is_view
from qir_backends.c.vector.emitters import plus
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import VectorKernel


def is_copied_first(node: Node, isa: Isa) -> bool:
    """Whether `node` is a move that no vector kernel does. Whatever was fused with it would be
    computed an element at a time, which takes far longer than another pass over its result."""
    is_move = node.op.lowering("c") is Gather and not is_view(node)
    return is_move and 2 * node.type.channels >= isa.lanes and not _joins_vectors(node, isa)


def _joins_vectors(node: Node, isa: Isa) -> bool:
    """Whether it is a concatenation in which each vector comes from one operand."""
    if not (isinstance(node.op, ops.Concat) and node.op.axis == len(node.shape) - 1):
        return False
    is_aligned = all(x.type.channels % isa.lanes == 0 for x in node.inputs[:-1])
    kinds = (
        not x.is_constant and x.type.dtype.bits < 32 and x.type.zero.ndim <= 1 for x in node.inputs
    )
    return is_aligned and all(kinds)


class Concatenation(VectorKernel):
    """For a plain copy, the portable kernel is better."""

    def __init__(self, layer: Layer, isa: Isa) -> None:
        head = layer.head
        assert head
        demand(_joins_vectors(head, isa) and (layer.chain or layer.output.interleave > 1))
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
