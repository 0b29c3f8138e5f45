"""Convolutions and dense layers, computed directly."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from qir import ops
from qir.ir import Array, Node
from qir.ir.evaluate import constant_values
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Tile
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.x86.epilogue import Vector, Wide
from qir_backends.c.x86.products import Longs, Product
from qir_backends.c.x86.simd import Isa, Simd
from qir_backends.c.x86.sums import Stream, sum_tile
from qir_backends.c.x86.tiling import best_tile
from qir_backends.c.x86.vector_kernel import Slot, VectorKernel

FIRST_LEVEL_BYTES = 24 * 1024  # what can stay in the first-level cache, beside other data
SECOND_LEVEL_BYTES = 512 * 1024
FEW_CHANNELS = 8  # below this, pixels get no spare channels


class Filters:
    """A linear layer as a convolution of stored integers: zero points are in the bias."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, ops.Linear)
        self.node, self.source = node, node.inputs[0]
        self.op = node.op if isinstance(node.op, ops.Conv) else ops.Conv()
        weights = np.asarray(constant_values(node.inputs[1]))
        self.weights = weights if weights.ndim == 4 else weights[:, None, None, :]
        self.own_bias = node.op.bias(node)

    @property
    def bias(self) -> Array:
        zero, groups = self.source.type.zero, self.op.groups
        bias = self.own_bias
        if not zero.any():
            return np.asarray(bias)
        sums = self.weights.sum((1, 2), dtype=np.int64).reshape(groups, -1, self.weights.shape[3])
        zeros = np.broadcast_to(zero, self.source.type.channels).reshape(groups, 1, -1)
        return np.asarray(bias - (sums * zeros).sum(2).ravel())

    @property
    def reads_rows(self) -> bool:
        """Whether the taps of a row are read as one run, which wastes least on few channels."""
        return self.op.dilations[1] == self.op.groups == 1 and self.weights.shape[3] < FEW_CHANNELS

    @property
    def segments(self) -> Array:
        """The weights as [outputs, runs of inputs that are neighbours in memory, length]."""
        outputs, height, width, _ = self.weights.shape
        return self.weights.reshape(outputs, height * (1 if self.reads_rows else width), -1)


class Linear(VectorKernel):
    """What the kernels with weights share. Their padding is in the margins of their input."""

    def __init__(self, layer: Layer, isa: Isa, *, wide_head: bool = False) -> None:
        super().__init__(layer, isa, wide_head=wide_head)
        assert layer.head
        self.filters = Filters(layer.head)
        self.op, self.bias = self.filters.op, self.filters.bias
        self.input = layer.buffers[self.filters.source]

    def reserve_margins(self) -> None:
        self.input.margins = tuple(map(max, self.input.margins, self.op.pads))

    def corner(self, y: str, x: str, channel: str = "0") -> Position:
        """The place in the input of the first tap of the head's pixel at `y` and `x`."""
        (down, across), (top, left) = self.op.strides, self.op.pads[:2]
        y, x = linear((y, down), offset=-top), linear((x, across), offset=-left)
        return Position(self.filters.source.shape, y, x, channel)


class Direct(Linear):
    """Broadcasts a few inputs at a time, and multiplies them with vectors of output channels."""

    def __init__(self, layer: Layer, product: Product) -> None:
        super().__init__(layer, product.isa, wide_head=isinstance(product, Longs))
        self.product = product
        outputs, runs, length = self.filters.segments.shape
        steps = runs * -(-length // product.depth)
        choice = best_tile(self.extent, product, steps, layer.pool_window)
        self.cycles, self.tile = choice or (np.inf, self.tile)
        # A tile that spans groups reads all their inputs, with zeros for the others' weights.
        self.group_filters = outputs // self.op.groups
        firsts = np.arange(0, outputs, self.tile.c)
        lasts = np.minimum(firsts + self.tile.c, outputs) - 1
        self.span = int((lasts // self.group_filters - firsts // self.group_filters).max()) + 1
        self.overread_bytes += self.span * length * self.input.dtype.itemsize
        self.weight_bytes = steps * self.span * round_up(outputs, self.isa.lanes) * 4
        if self.weight_bytes > FIRST_LEVEL_BYTES:
            self.order = "cyx"
            if self.weight_bytes > self.input.bytes and outputs >= 4 * self.tile.c:
                self.split = "c"

    def write(self, code: Code) -> None:
        self._offsets = self._step_offsets()
        packed = self._packed_weights()
        self._register_bytes = packed[0].shape[-1]
        self._block_bytes = packed[0].size
        self._weights = code.constant(np.concatenate([p.ravel() for p in packed]), weights=True)
        super().write(code)

    def _step_offsets(self) -> Array:
        """From a pixel's first tap to each step's inputs, in bytes."""
        height = self.filters.weights.shape[1]
        _, runs, length = self.filters.segments.shape
        down, across, onward = self.distances()
        rows = np.arange(height) * self.op.dilations[0] * down
        columns = np.arange(runs // height) * self.op.dilations[1] * across
        within = np.arange(-(-self.span * length // self.product.depth)) * onward
        return np.asarray(reduce(np.add.outer, (rows, columns, within)).ravel())

    def distances(self) -> tuple[int, int, int]:
        """The bytes from what a step reads to what it reads a row, a column and a step further."""
        size = self.input.dtype.itemsize
        return self.input.row_bytes, self.input.pitch * size, self.product.depth * size

    def _packed_weights(self) -> list[Array]:
        """For each tile of channels, [steps, registers, bytes]."""
        segments, product = self.filters.segments, self.product
        outputs, runs, length = segments.shape
        blocks = []
        for first in range(0, outputs, self.tile.c):
            own = segments[first : first + self.tile.c]
            padded = round_up(len(own), max(self.isa.lanes, product.channels))
            shape = padded, runs, round_up(self.span * length, product.depth)
            block = np.zeros(shape, own.dtype)
            groups = np.arange(first, first + len(own)) // self.group_filters
            for i, group in enumerate(range(groups[0], groups[-1] + 1)):
                (rows,) = np.nonzero(groups == group)
                block[rows, :, i * length : (i + 1) * length] = own[rows]
            steps = block.reshape(padded // product.channels, product.channels, -1, product.depth)
            blocks.append(product.pack(steps.transpose(2, 0, 1, 3)))
        return blocks

    def inputs_at(self, at: Position) -> str:
        return f"(const uint8_t *){self.input.pointer(at)}"

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, Vector]:
        lanes = self.isa.lanes
        rows, columns = self.layer.pool_window
        group = f"(c / {self.group_filters})" if self.op.groups > 1 else "0"
        channel = linear((group, self.filters.weights.shape[3]))
        corner = self.corner(linear((at.y, rows)), linear((at.x, columns)), channel)
        block = f"{self._weights} + (unsigned)c / {self.tile.c} * {self._block_bytes}L"
        stream = Stream(self._offsets, self.inputs_at(corner), block, self._register_bytes)
        if self.order[0] == "c" and self.weight_bytes > SECOND_LEVEL_BYTES // 4:
            # Each tile fetches its part of the weights that the next channels need.
            across = -(-self.extent.x // self.tile.x)
            tiles = across * (self.extent.y // self.tile.y)
            rate = min(-(-self._block_bytes // (tiles * len(self._offsets))), 64)
            order = f"(y / {self.tile.y} * {across} + x / {self.tile.x})"
            ahead = f"{block} + {self._block_bytes} + {order} * {rate * len(self._offsets)}"
            stream = replace(stream, prefetch=(ahead, rate))

        down, across, _ = self.distances()
        pixels = list(np.ndindex(tile.y * rows, tile.x * columns))
        offsets = [
            y * self.op.strides[0] * down + x * self.op.strides[1] * across for y, x in pixels
        ]
        channels = range(0, round_up(tile.c, max(lanes, self.product.channels)), lanes)
        starts = [self._start(simd, at.moved(channels=c), c < tile.c) for c in channels]
        sums = sum_tile(simd, self.product, stream, offsets, starts)
        heads: dict[Slot, Vector] = {}
        for (y, x), totals in zip(pixels, sums, strict=True):
            for c, total in zip(range(0, tile.c, lanes), totals, strict=False):
                slot = Slot(y // rows, x // columns, c)
                heads[slot] = _greater(simd, heads[slot], total) if slot in heads else total
        return heads

    def _start(self, simd: Simd, at: Position, exists: bool) -> Vector:
        if isinstance(self.product, Longs):
            return Wide(*(simd.elements(self.bias, at, 64, half) for half in (0, 1)))
        return simd.elements(self.bias * exists, at)


def _greater(simd: Simd, a: Vector, b: Vector) -> Vector:
    if not isinstance(a, Wide):
        return simd.op("vpmaxsd", a, str(b))
    if simd.isa.is_512:
        return Wide(*(simd.op("vpmaxsq", p, q) for p, q in zip(a, b, strict=True)))
    halves = []
    for p, q in zip(a, b, strict=True):
        gain = simd.bitwise("and", simd.op("vpcmpgtq", q, p), simd.op("vpsubq", q, p))
        halves.append(simd.op("vpaddq", p, gain))
    return Wide(*halves)
