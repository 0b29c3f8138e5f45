"""Attention, a head and a few queries at a time.

A head's keys and values are first packed as a dense layer's weights are. Both of its products then
run in the usual register tile, with the portable softmax on the few rows of scores between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import Node
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.attention import RowSoftmax
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import Slot, VectorKernel
from qir_backends.c.vector.simd import Simd
from qir_backends.c.vector.sums import Stream, sum_tile

_VECTORS = 2  # of a register tile
_OTHER_REGISTERS = 4  # for its weights, an input and a product
_MOST_QUERIES = 8


def _blocks(code: Code, index: str, length: int, size: int) -> Iterator[int]:
    """Open a loop of `index` over whole blocks, then a block for the rest. Yields their sizes."""
    whole = length - length % size
    for start, stop in ((0, whole), (whole, length)):
        if start < stop:
            with code.loop(index, stop, start, size, "long"):
                yield min(size, stop - start)


class Attention(VectorKernel):
    split = "x"

    def __init__(self, layer: Layer, isa: Isa) -> None:
        assert layer.head
        self.head: Node[ops.IntAttention] = layer.head  # type: ignore[assignment]
        demand(isinstance(self.head.op, ops.IntAttention) and layer.output.interleave == 1)
        for x in self.head.inputs[:3]:
            demand(not x.is_constant and layer.buffers[x].interleave == 1)
            demand(x.type.dtype.storage == np.int16 and not x.type.zero.any())
        super().__init__(layer, isa)
        (q, k, v), heads = self.head.inputs[:3], self.head.op.heads
        self.keys, self.depth, width = k.shape[-2], q.shape[-1] // heads, v.shape[-1] // heads
        # A row's spare channels would be stored whole, over the start of the next row.
        demand(not layer.output.spare or width % isa.lanes == 0)
        self.product, self.block = isa.word_product(None), _VECTORS * isa.lanes
        queries = min((isa.registers - _OTHER_REGISTERS) // _VECTORS, _MOST_QUERIES)
        self.tile, self.order = Tile(1, min(queries, self.extent.x), width), "ycx"
        self.pitch = round_up(self.keys, max(isa.lanes, self.product.depth))  # of rows of scores
        self.sizes = {
            "keys": 2 * self._padded(self.depth) * round_up(self.keys, isa.lanes),
            "values": 2 * self._padded(self.keys) * round_up(width, isa.lanes),
            "scores": 4 * self.tile.x * self.pitch,
            "weights": 2 * self.tile.x * self.pitch,
        }
        self.scratch_bytes = sum(self.sizes.values())

    def _padded(self, depth: int) -> int:
        return round_up(depth, self.product.depth)

    def write(self, code: Code) -> None:
        start = 0
        for name, size in self.sizes.items():
            type = "int32_t" if name == "scores" else "int16_t"
            code.line(f"{type} *const {name} = (void *)(scratch + {start});")
            start += size
        super().write(code)

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        if axis != "c":
            return
        code.line(f"const int h = c / {tile.c};")
        k, v = (self.layer.buffers[x] for x in self.head.inputs[1:3])
        first = k.pointer(Position(k.node.shape, "y", "0", f"(h * {self.depth})"))
        self._pack(code, "keys", first, (self.keys, k.pitch), (self.depth, 1))
        first = v.pointer(Position(v.node.shape, "y", "0", "c"))
        self._pack(code, "values", first, (tile.c, 1), (self.keys, v.pitch))

    def _pack(
        self, code: Code, to: str, source: str, columns: tuple[int, int], depth: tuple[int, int]
    ) -> None:
        """Copy a matrix in the order that the product takes weights. Each axis is given as its
        length and the distance between its elements in `source`."""
        lanes, step = self.isa.lanes, self.product.depth
        for width in _blocks(code, "n", columns[0], self.block):
            places = np.arange(round_up(width, lanes) * step).reshape(-1, lanes, step)
            order = self.product.pack(places).view(np.int16).ravel().tolist()
            for length in _blocks(code, "i", depth[0], step):
                first = linear(("n", columns[1]), ("i", depth[1]))
                place = linear(("n", self._padded(depth[0])), ("i", len(order) // step))
                code.line(f"const int16_t *const from = {source} + {first};")
                code.line(f"int16_t *const to = {to} + {place};")
                offsets = [
                    n * columns[1] + i * depth[1] if n < width and i < length else None
                    for n, i in (divmod(number, step) for number in order)
                ]
                for start in range(0, len(offsets), 2 * lanes):
                    self._pack_vector(
                        self.isa.simd(code), start, offsets[start : start + 2 * lanes]
                    )

    def _pack_vector(self, simd: Simd, start: int, offsets: list[int | None]) -> None:
        """Fill a vector from `to + start` on with the elements of `from` at `offsets`, or zeros."""
        low, high = offsets[::2], offsets[1::2]
        if None not in offsets and (np.diff([low, high]) == 1).all():  # two rows, interleaved
            rows = [simd.widened(f"from + {x[0]}", np.dtype(np.uint16)) for x in (low, high)]
            second = simd.shift("shift_left", rows[1], 16)
            simd.store(f"to + {start}", simd.op("or", rows[0], second))
            return
        for i, (a, b) in enumerate(zip(low, high, strict=True)):
            place = start + 2 * i
            if a is not None and b == a + 1:
                simd.code.line(f"memcpy(to + {place}, from + {a}, 4);")
                continue
            for k, x in enumerate((a, b)):
                simd.code.line(f"to[{place + k}] = {'0' if x is None else f'from[{x}]'};")

    def _products(
        self, simd: Simd, rows: str, pitch: int, packed: str, depth: int, tile: Tile, start: int
    ) -> Iterator[tuple[Slot, str]]:
        """The rows of int16 at `rows`, times the block of a packed matrix at the variable `n`."""
        stream = Stream(
            f"(const uint8_t *)({rows})",
            2 * np.arange(0, depth, self.product.depth),
            [[2 * x * pitch] for x in range(tile.x)],
            f"(const uint8_t *)({packed} + n * {self._padded(depth)})",
            self.product.register_bytes,
        )
        vectors = -(-tile.c // self.isa.lanes)
        sums = sum_tile(simd, self.product, stream, vectors, lambda _: simd.splat(start))
        return zip(self.slots(tile), (str(total) for row in sums for total in row), strict=True)

    def compute_at(self, simd: Simd, tile: Tile, at: Position) -> None:
        code, q = simd.code, self.layer.buffers[self.head.inputs[0]]
        queries = q.pointer(Position(q.node.shape, at.y, at.x, f"(h * {self.depth})"))
        for count in _blocks(code, "n", self.keys, self.block):
            part = tile._replace(c=count)
            for slot, total in self._products(simd, queries, q.pitch, "keys", self.depth, part, 0):
                simd.store(f"scores + n + {slot.x * self.pitch + slot.c}", total)

        code.line(f"int32_t reciprocals[{tile.x}];")
        with code.loop("r", tile.x):
            code.line(f"int32_t *const row = scores + r * {self.pitch};")
            code.line(f"int16_t *const shares = weights + r * {self.pitch};")
            softmax = RowSoftmax(self, self.head, "(x + r)", str(self.keys), self.pitch - self.keys)
            code.line(f"reciprocals[r] = {softmax.write(code, lambda: 'row[s]', 'shares')};")

        for count in _blocks(code, "n", tile.c, self.block):
            part, means = tile._replace(c=count), {}
            sums = self._products(simd, "weights", self.pitch, "values", self.keys, part, 1 << 13)
            for slot, total in sums:
                reciprocal = simd.copy(f"(V){{0}} + reciprocals[{slot.x}]")
                high = simd.shift("shift_right", total, 14)
                mean = simd.plus_product(simd.splat(1 << 15), high, reciprocal)
                means[slot] = simd.shift("shift_right", mean, 16)
            self.finish_tile(simd, part, means, replace(at, c=simd.opaque(f"{at.c} + n", "long")))
