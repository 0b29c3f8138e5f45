"""Norms: the portable statistics of a few rows, and then those rows through the epilogue."""

from __future__ import annotations

from dataclasses import replace

from qir import ops
from qir.ir import Node
from qir_backends.c.code import Code, in_pieces
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.norms import product_type, write_statistics
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import VectorKernel
from qir_backends.c.vector.simd import Simd

_ROWS = 32  # whose statistics are found together; compilers unroll fewer rather than vectorise
_ROWS_IN_REGISTERS = 4


class Normalization(VectorKernel):
    def __init__(self, layer: Layer, isa: Isa) -> None:
        self.head: Node[ops.IntNormalize] = layer.head  # type: ignore[assignment]
        demand(isinstance(self.head.op, ops.IntNormalize) and product_type(self.head) == "int32_t")
        (source,) = self.head.inputs
        self.source = layer.buffers[source]
        demand(self.source.interleave == 1 and source.type.dtype.bits < 32)
        demand(not source.type.zero.ndim)
        super().__init__(layer, isa)
        demand(self.epilogue)
        self.tile, self.order = self.tile._replace(x=min(_ROWS, self.extent.x)), "yxc"
        self.split = "y" if self.extent.y > 1 else "x"

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        if axis == "x":
            write_statistics(self, code, tile.x)

    def compute_at(self, simd: Simd, tile: Tile, at: Position) -> None:
        buffer, shift = self.source, self.head.op.SHIFT
        for count in in_pieces(simd.code, "r", tile.x, _ROWS_IN_REGISTERS):
            first = replace(at, x=simd.opaque(f"{at.x} + r", "long"))
            part, heads = tile._replace(x=count), {}
            rows = simd.opaque(f"(const uint8_t *){buffer.pointer(first)}")
            for slot in self.slots(part):
                place, row = slot.x * buffer.pitch + slot.c, f"r + {slot.x}"
                x = simd.widened(f"{rows} + {place * buffer.dtype.itemsize}", buffer.dtype)
                d = simd.op("sub", x, f"(V){{0}} + (means[{row}] + {int(buffer.node.type.zero)})")
                y = simd.plus_product(
                    simd.splat(1 << shift - 1), d, f"(V){{0}} + reciprocals[{row}]"
                )
                heads[slot] = simd.shift("shift_right", y, shift)
            self.finish_tile(simd, part, heads, first)
