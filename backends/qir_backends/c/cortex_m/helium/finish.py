"""From vectors of a head's values to stored results, and the kernel for layers with no head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from qir_backends.c.code import Code, c_type
from qir_backends.c.cortex_m.helium.simd import Helium, HeliumSimd
from qir_backends.c.kernel import Kernel, Tile, demand
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.epilogue import Epilogue

HELIUM = Helium()
LANES = HELIUM.lanes
_PIXELS = 4  # that share a load of their channels' constants


class Finishing(Kernel):
    """Few-bit tensors are left to the kernels that pack them."""

    streams = True
    overread_bytes = HELIUM.bytes

    def plan_epilogue(self, **head: Any) -> None:
        layer = self.layer
        demand(all(x.node.type.dtype.bits > 4 for x in (layer.output, *layer.inputs)))
        self.packs = False
        self.epilogue = Epilogue(layer, HELIUM, **head)

    def each_vector(self, code: Code, channels: int) -> Iterator[int]:
        """Loop `j` over `channels`, a vector at a time, and yield how many lanes are in use."""
        whole = channels - channels % LANES
        for start, stop in ((0, whole), (whole, channels)):
            if start < stop:
                with code.loop("j", stop, start, LANES):
                    yield min(stop - start, LANES)

    def store_vectors(
        self, simd: HeliumSimd, at: Position, heads: Iterator[str], lanes: int
    ) -> None:
        """Finish the channels from `at` on, of as many pixels as there are `heads`."""
        output = self.layer.output
        type, size = c_type(output.dtype), output.dtype.itemsize
        pointer = simd.opaque(output.pointer(at), f"{type} *")
        for i, head in enumerate(heads):
            (value,) = self.epilogue.run(simd, [at.moved(columns=i)], [head])
            value = simd.saturated(value, output.dtype)
            if lanes == LANES:
                simd.store_lanes(pointer, value, size, 32, i * output.pitch * size)
                continue
            for lane in range(lanes):
                simd.code.line(f"{pointer}[{i * output.pitch + lane}] = ({type}){value}[{lane}];")


class VectorChain(Finishing):
    """A layer of elementwise nodes."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        demand(not layer.head and self.extent.c >= LANES)
        self.plan_epilogue()
        self.tile = Tile(1, min(_PIXELS, self.extent.x), self.extent.c)

    def compute(self, code: Code, tile: Tile) -> None:
        at = Position(self.at.shape, c=linear(("c", 1), ("j", 1)))
        for lanes in self.each_vector(code, tile.c):
            self.store_vectors(HELIUM.simd(code), at, iter([""] * tile.x), lanes)
