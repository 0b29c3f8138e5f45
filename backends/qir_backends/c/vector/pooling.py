"""Pools, and reductions over whole images."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qir import ops
from qir_backends.c.kernel import Tile, demand
from qir_backends.c.portable.pooling import window_taps
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.kernel import Slot, VectorKernel
from qir_backends.c.vector.simd import Memory, Operation, Simd


class Pooling(VectorKernel):
    def __init__(self, layer: Layer, isa: Isa) -> None:
        assert layer.head
        self.head, self.source = head, source = layer.head, layer.head.inputs[0]
        op = head.op
        of_image = isinstance(op, ops.Reduce) and len(head.shape) == 3 and 2 not in op.axes
        demand(of_image or isinstance(op, ops.Pool))
        demand(source.type.dtype.storage.itemsize <= 2 and head.bounds.signed_bits <= 32)
        demand(source.type.zero.ndim <= 1)
        super().__init__(layer, isa)
        columns = min(layer.output.interleave, self.extent.x)
        vectors = min(-(-self.extent.c // isa.lanes), 8 // columns)
        self.tile, self.order = Tile(1, columns, vectors * isa.lanes), "yxc"

    def heads(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, str]:
        pixels = (self._pixel(simd, tile._replace(x=1), at.moved(columns=x)) for x in range(tile.x))
        return {s._replace(x=x): v for x, pixel in enumerate(pixels) for s, v in pixel.items()}

    def _pixel(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, str]:
        if isinstance(self.head.op, ops.MaxPool | ops.Max):
            totals, count = self._maxima(simd, tile, at), ""
        else:
            totals, count = self._sums(simd, tile, at)
        for slot, total in totals.items() if self.source.type.zero.any() else ():
            excess = simd.elements(self.source.type.zero, at.moved(*slot))
            if count:
                excess = simd.op("mul", excess, f"(V){{0}} + {count}")
            simd.update("sub", total, excess)
        return totals

    def _sums(self, simd: Simd, tile: Tile, at: Position) -> tuple[dict[Slot, str], str]:
        """Of the stored integers; and a variable that says how many each has."""
        buffer = self.layer.buffers[self.source]
        totals = {slot: simd.copy(simd.splat(0)) for slot in self.slots(tile)}
        count = simd.code.variable("int", "0")
        with self._taps(simd, at) as place:
            pixel = simd.opaque(f"(const uint8_t *){buffer.pointer(place)}")
            simd.code.line(f"{count}++;")
            for slot, total in totals.items():
                lanes = simd.widened(f"{pixel} + {slot.c * buffer.dtype.itemsize}", buffer.dtype)
                simd.update("add", total, lanes)
        simd.code.line(f"(void){count};")
        return totals, count

    def _maxima(self, simd: Simd, tile: Tile, at: Position) -> dict[Slot, str]:
        """Elements are compared as they are stored, and widened only at the end."""
        buffer, code = self.layer.buffers[self.source], simd.code
        dtype, offsets = buffer.dtype, range(0, tile.c * buffer.dtype.itemsize, self.isa.bytes)
        least = simd.pattern(np.array([np.iinfo(dtype).min], dtype))
        maxima = {offset: simd.copy(least) for offset in offsets}
        operation: Operation = "max" if dtype.kind == "i" else "max_unsigned"
        with self._taps(simd, at) as place:
            pixel = simd.opaque(f"(const uint8_t *){buffer.pointer(place)}")
            for offset, total in maxima.items():
                loaded = Memory(f"{pixel} + {offset}", self.isa.bytes)
                simd.update(operation, total, loaded, 8 * dtype.itemsize)
        code.line(f"V {(kept := code.name())}[{len(maxima)}];")
        for i, total in enumerate(maxima.values()):
            simd.store(f"&{kept}[{i}]", total)
        return {
            slot: simd.widened(f"(const uint8_t *){kept} + {slot.c * dtype.itemsize}", dtype)
            for slot in self.slots(tile)
        }

    @contextmanager
    def _taps(self, simd: Simd, at: Position) -> Iterator[Position]:
        code, op, shape = simd.code, self.head.op, self.source.shape
        if isinstance(op, ops.Pool):
            with window_taps(code, self.head, op.window, at) as inside:
                code.line(f"if (!({inside})) continue;")
                yield Position(shape, "iy", "ix", at.c)
            return
        assert isinstance(op, ops.Reduce)
        rows, columns = (shape[axis] if axis in op.axes else 1 for axis in (0, 1))
        with code.loop("iy", rows), code.loop("ix", columns):
            yield Position(shape, f"({at.y} + iy)", f"({at.x} + ix)", at.c)
