"""What the kernels with weights share."""

from __future__ import annotations

from qir_backends.c.filters import Filters
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import VectorKernel

FIRST_LEVEL_BYTES = 24 * 1024  # what can stay in the first-level cache, beside other data
SECOND_LEVEL_BYTES = 512 * 1024


class Weighted(VectorKernel):
    """A convolution or a dense layer. It reads its padding from the margins of its input."""

    def __init__(self, layer: Layer, isa: Isa, *, head_bits: int = 32) -> None:
        super().__init__(layer, isa, head_bits=head_bits)
        assert layer.head
        self.filters = Filters(layer.head)
        self.op = self.filters.op
        self.bias = self.filters.bias + (self.epilogue.head_offset if self.epilogue else 0)
        self.input = layer.buffers[self.filters.source]
        self.input.margins = tuple(map(max, self.input.margins, self.op.pads))

    def corner(self, y: str, x: str, channel: str = "0") -> Position:
        """The place in the input of the first tap of the head's pixel at `y` and `x`."""
        (down, across), (top, left) = self.op.strides, self.op.pads[:2]
        y, x = linear((y, down), offset=-top), linear((x, across), offset=-left)
        return Position(self.filters.source.shape, y, x, channel)
