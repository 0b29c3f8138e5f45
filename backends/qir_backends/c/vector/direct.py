"""Convolutions and dense layers, computed directly."""

from __future__ import annotations

from functools import partial, reduce
from itertools import chain

import numpy as np

from qir.integer_forms import I16
from qir.ir import Array, Bounds
from qir_backends.c.code import Code, round_up
from qir_backends.c.filters import Filters
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.position import Position, grid, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.crossing import Crossed
from qir_backends.c.vector.kernel import Slot
from qir_backends.c.vector.products import Product
from qir_backends.c.vector.simd import Simd, Vector, Wide
from qir_backends.c.vector.sums import Stream, sum_tile
from qir_backends.c.vector.tiling import Tiling, Work, best_tiling, groups_spanned
from qir_backends.c.vector.weighted import FIRST_LEVEL_BYTES, SECOND_LEVEL_BYTES, Weighted

_FOLDED_STEPS = 4  # from here on, pairing pixels in a half-used vector repays its shuffles


def _skips_padding(filters: Filters, product: Product) -> bool:
    """Whether taps in the padding can be left out, since the stored integers there are 0."""
    always_inside = not filters.padding(0).all(1).any()
    return always_inside and not (product.run or filters.source.type.zero.any())


def direct_tiling(
    filters: Filters, product: Product, window: tuple[int, ...] = (1, 1), multiple: int = 1
) -> Tiling | None:
    _, height, runs, length = filters.segments.shape
    rows, columns, channels = grid(filters.node.shape)
    skips = _skips_padding(filters, product)
    shares = product.shares_inputs and max(filters.op.dilations) == 1
    blocks = [
        (1, 1),
        *[(1, runs)] * shares,
        *[(height, runs)] * (shares and product.input_loads > 1),
    ]
    return best_tiling(
        Work(
            Tile(rows // window[0], columns // window[1], channels),
            product,
            height * runs * product.steps_for(length),
            tuple(dict.fromkeys(blocks)),
            filters.op.strides,
            window,
            multiple,
            (float(filters.padding(0).mean() * skips), float(filters.padding(1).mean() * skips)),
            channels // filters.op.groups,
        )
    )


class Direct(Weighted):
    """Broadcasts a few inputs at a time, and multiplies them with vectors of output channels."""

    def __init__(self, layer: Layer, product: Product, tiling: Tiling) -> None:
        super().__init__(layer, product.isa, head_bits=max(product.sum_bits, 32))
        self.product, self.tile, self.block = product, tiling.tile, tiling.block
        self.taps = self.block[0] * self.block[1]
        self.skips = _skips_padding(self.filters, product) and not layer.pool
        outputs, height, runs, length = self.filters.segments.shape
        # A tile that spans groups reads all their inputs, with zeros for the others' weights.
        self.group_filters = outputs // self.op.groups
        span = groups_spanned(outputs, self.group_filters, self.tile.c)
        self.length = round_up(span * length, product.depth)
        self.overread_bytes += self.length * self.input.dtype.itemsize
        steps = height * runs * self.length // product.depth
        loaded = max(product.register_bytes, self.isa.bytes)
        self.weight_bytes = steps * -(-outputs // product.channels) * loaded
        if self.weight_bytes > FIRST_LEVEL_BYTES:
            self.order = "cyx"
            if self.weight_bytes > self.input.bytes and outputs >= 4 * self.tile.c:
                self.split = "c"

    def distances(self) -> tuple[int, int, int]:
        """The bytes from what a step reads to what it reads a row, a column and a step further."""
        size = self.input.dtype.itemsize
        return self.input.row_bytes, self.input.pitch * size, self.product.depth * size

    def inputs_at(self, at: Position) -> str:
        return f"(const uint8_t *){self.input.pointer(at)}"

    def write(self, code: Code) -> None:
        _, height, runs, _ = self.filters.segments.shape
        down, across, onward = self.distances()
        rows = np.arange(height // self.block[0]) * self.op.dilations[0] * down
        columns = np.arange(runs // self.block[1]) * self.op.dilations[1] * across
        within = np.arange(self.length // self.product.depth) * onward
        self._offsets = reduce(np.add.outer, (rows, columns, within)).ravel()
        packed = self._packed_weights()
        self._register_bytes, self._block_bytes = packed[0].shape[-1], packed[0].size
        self._weights = code.constant(np.concatenate([p.ravel() for p in packed]), weights=True)
        super().write(code)

    def _packed_weights(self) -> list[Array]:
        """For each tile of channels, [steps, taps, registers, bytes]."""
        segments, product = self.filters.segments, self.product
        outputs, height, runs, length = segments.shape
        blocks = []
        for first in range(0, outputs, self.tile.c):
            own = segments[first : first + self.tile.c]
            padded = round_up(len(own), max(self.isa.lanes, product.channels))
            block = np.zeros((padded, height, runs, self.length), own.dtype)
            groups = np.arange(first, first + len(own)) // self.group_filters
            for i, group in enumerate(range(groups[0], groups[-1] + 1)):
                (rows,) = np.nonzero(groups == group)
                block[rows, ..., i * length : (i + 1) * length] = own[rows]
            registers = padded // product.channels, product.channels
            steps = block.reshape(
                *registers, -1, self.taps, self.length // product.depth, product.depth
            )
            blocks.append(product.pack(steps.transpose(2, 4, 3, 0, 1, 5)))
        return blocks

    def pixels(self, tile: Tile) -> list[tuple[int, ...]]:
        """The places of the head that a tile of the result is made of."""
        rows, columns = self.layer.pool_window
        return list(np.ndindex(tile.y * rows, tile.x * columns))

    def stream(self, simd: Simd, tile: Tile, at: Position) -> Stream:
        rows, columns = self.layer.pool_window
        group = f"(c / {self.group_filters})" if self.op.groups > 1 else "0"
        channel = linear((group, self.filters.weights.shape[3]))
        corner = self.corner(linear((at.y, rows)), linear((at.x, columns)), channel)
        block = f"{self._weights} + (unsigned)c / {self.tile.c} * {self._block_bytes}L"
        return Stream(
            self.inputs_at(corner),
            self._offsets,
            [self._taps_of(y, x) for y, x in self.pixels(tile)],
            block,
            self._register_bytes,
            self._limits(simd.code, at),
            len(self._offsets) * self.block[0] // self.filters.weights.shape[1],
            self._prefetch(block),
            self._folds(tile),
        )

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, Vector]:
        lanes, (rows, columns) = self.isa.lanes, self.layer.pool_window
        vectors = round_up(tile.c, max(lanes, self.product.channels)) // lanes
        start = partial(self._start, simd, tile, at)
        sums = sum_tile(simd, self.product, self.stream(simd, tile, at), vectors, start)
        heads: dict[Slot, Vector] = {}
        for (y, x), totals in zip(self.pixels(tile), sums, strict=True):
            for c, total in zip(range(0, tile.c, lanes), totals, strict=False):
                slot = Slot(y // rows, x // columns, c)
                heads[slot] = simd.maximum(heads[slot], total) if slot in heads else total
        return heads

    def _folds(self, tile: Tile) -> bool:
        lanes, is_long = self.isa.lanes, len(self._offsets) >= _FOLDED_STEPS
        is_half_used = tile.c > lanes and 0 < tile.c % lanes <= lanes // 2
        return self.product.pairs_pixels and self.taps == 1 and is_long and is_half_used

    def _taps_of(self, y: int, x: int) -> list[int | None]:
        down, across, _ = self.distances()
        first = y * self.op.strides[0] * down + x * self.op.strides[1] * across
        known = self.skips and self.taps > 1 and self.tile.x == self.extent.x
        padding = self.filters.padding(1)
        return [
            None if known and padding[x % len(padding), k] else first + row * down + k * across
            for row, k in np.ndindex(self.block)
        ]

    def _limits(self, code: Code, at: Position) -> tuple[str, str] | None:
        """The steps of the kernel's rows that lie in the image."""
        inside = ~self.filters.padding(0)
        if not self.skips or self.tile.y > 1 or inside.all():
            return None
        first, each = inside.argmax(1)[:, None, None], len(self._offsets) // inside.shape[1]
        stop = first + inside.sum(1)[:, None, None]
        return code.element(first * each, at), code.element(stop * each, at)

    def _prefetch(self, block: str) -> tuple[str, int] | None:
        """Each tile fetches its part of the weights that the next channels need."""
        across = -(-self.extent.x // self.tile.x)
        tiles = across * (self.extent.y // self.tile.y)
        if self.order[0] != "c" or self.weight_bytes <= SECOND_LEVEL_BYTES // 4 or tiles == 1:
            return None
        rate = -(-self._block_bytes // (tiles * len(self._offsets)))
        order = f"(y / {self.tile.y} * {across} + x / {self.tile.x})"
        return f"{block} + {self._block_bytes} + {order} * {rate * len(self._offsets)}", rate

    def _start(self, simd: Simd, tile: Tile, at: Position, vector: int) -> Vector:
        at, exists = at.moved(channels=vector * self.isa.lanes), vector * self.isa.lanes < tile.c
        if self.product.sum_bits == 64:
            return Wide(*(simd.elements(self.bias, at, 64, half) for half in (0, 1)))
        return simd.elements(self.bias * exists, at)


class CrossedDirect(Direct):
    """A dense or 1x1 layer of `Crossed` products. It first writes the cross terms of the pixels
    that a call needs to its scratch."""

    def __init__(self, layer: Layer, product: Product, plain: Tiling) -> None:
        assert layer.head
        filters, isa = Filters(layer.head), product.isa
        demand(isa.has_idle_adders and product == isa.word_product(filters))
        op, self.inputs = filters.op, filters.weights.shape[3]
        demand(filters.weights[0].size == self.inputs >= Crossed.depth and op.groups == 1)
        demand(not layer.pool and not any(op.pads))
        zero, weights = filters.source.type.zero, layer.head.inputs[1].bounds
        stored = filters.source.bounds + Bounds(zero, zero)
        demand(
            I16.holds(
                stored.least + min(weights.least, 0), stored.greatest + max(weights.greatest, 0)
            )
        )
        self.crossed = Crossed(isa, product)
        tiling = direct_tiling(filters, self.crossed, multiple=layer.output.interleave)
        pixels = layer.head.type.size // layer.head.type.channels
        terms = pixels * self.crossed.term_cycles(self.inputs)
        demand(tiling and tiling.cycles + terms < plain.cycles)
        assert tiling
        super().__init__(layer, product, tiling)
        self.bias = self.bias - self.crossed.weight_terms(filters.weights[:, 0, 0])
        self.term_bytes = 4 * round_up(self.extent.x, isa.lanes)  # of a row
        self.scratch_bytes = self.extent.y * self.term_bytes

    def write(self, code: Code) -> None:
        pitch = self.op.strides[1] * self.distances()[1]
        with self.own_part(code, "y"):
            inputs, target = (
                self.inputs_at(self.corner("y", "0")),
                f"scratch + y * {self.term_bytes}",
            )
            simd = self.isa.simd(code)
            self.crossed.write_input_terms(simd, inputs, pitch, self.extent.x, self.inputs, target)
        super().write(code)

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, Vector]:
        first = simd.opaque(f"scratch + {linear((at.y, self.term_bytes), (at.x, 4))}")
        terms = [f"{first} + {y * self.term_bytes + 4 * x}" for y, x in self.pixels(tile)]
        starts = [
            simd.elements(self.bias, at.moved(channels=c)) for c in range(0, tile.c, self.isa.lanes)
        ]
        sums = self.crossed.sums(simd, self.stream(simd, tile, at), self.inputs, starts, terms)
        return dict(zip(self.slots(tile), chain(*sums), strict=True))
