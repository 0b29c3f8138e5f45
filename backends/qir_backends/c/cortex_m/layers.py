"""What the Cortex-M kernels of layers with weights share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from qir import ops
from qir.ir import Array, Bounds, Node
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, arithmetic_type
from qir_backends.c.cortex_m.assembly import NEEDS_DSP, Element, Routine
from qir_backends.c.cortex_m.chain import DspKernel
from qir_backends.c.cortex_m.runs import packer, reader
from qir_backends.c.cortex_m.scaling import Operand, Scaling, fit_scaling
from qir_backends.c.filters import Filters
from qir_backends.c.kernel import Declined, Tile, demand
from qir_backends.c.portable.elementwise import tap
from qir_backends.c.portable.linear import filters_of
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer

_LARGEST_POOL = 16  # elements of a window; their sums all lie in the scratch space at once


def element_of(buffer: Buffer) -> Element:
    return Element(buffer.dtype.itemsize, buffer.dtype.kind == "i")


def zero_by_channel(node: Node) -> Array:
    zero = node.type.zero
    demand(zero.ndim <= 1)
    return np.broadcast_to(zero, node.type.channels)


def in_blocks(count: int, size: int) -> Array:
    """`count` indices in whole blocks, of which the last may overlap the one before it."""
    starts = np.minimum(np.arange(0, count, size), count - size)
    return np.asarray(np.maximum(starts[:, None] + np.arange(size), 0)).ravel()


def call(code: Code, routine: Routine, *arguments: str) -> None:
    code.helper(NEEDS_DSP)
    code.helper(routine.source)
    code.line(f"{routine.name}({', '.join(arguments)});")


class LinearKernel(DspKernel):
    """Sums products of *stored* inputs, and takes the zero points off afterwards."""

    finishes = False  # its assembly computes the layer's chain too
    sum_bits = 32  # the most that it can add up in

    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer)
        head = layer.head
        if not head or not isinstance(head.op, ops.Linear) or head.op.product_shift:
            raise Declined
        self.head, self.op, self.unroll = head, head.op, unroll
        self.window = head.op if isinstance(head.op, ops.Conv) else ops.Conv()
        self.source = layer.buffers[head.inputs[0]]
        self.weights = filters_of(head).astype(np.int64)
        self.zero = zero_by_channel(self.source.node)
        dtype, (rows, columns) = self.source.node.type.dtype, layer.pool_window
        demand(dtype.holds(int(self.zero.min()), int(self.zero.max())))
        demand(head.bounds.signed_bits <= self.sum_bits and rows * columns <= _LARGEST_POOL)
        demand(dtype.bits <= 16 and head.inputs[1].bounds.signed_bits <= 16)
        self.sums = self.sums_of(0)

    def sums_of(self, lift: int) -> Operand:
        """Each filter's sum of products with inputs that are `lift` above their stored integers."""
        bounds, groups = self.source.node.bounds.with_zero(), self.op.group_count
        rising, falling = (f(self.weights, 0).sum((1, 2)) for f in (np.maximum, np.minimum))
        lo, hi = (
            (self.zero + lift + end).reshape(groups, -1).repeat(len(rising) // groups, 0)
            for end in (bounds.lo, bounds.hi)
        )
        least, most = ((rising * a + falling * b).sum(1) for a, b in ((lo, hi), (hi, lo)))
        offset = lift * (rising + falling).sum(1) - Filters(self.head).bias
        return Operand(0, offset, np.maximum(-least, most))

    @cached_property
    def other(self) -> Buffer | None:
        """The residual, if the layer ends in a single rescale that has one."""
        operands = [x for node in self.layer.chain[-1:] for x in node.inputs if x is not self.head]
        return self.layer.buffers.get(operands[0]) if operands else None

    def scaling(self, channels: Array, scale: int = 0) -> Scaling | None:
        """The layer's chain in assembly, for sums that are shifted left by `scale`."""
        node, other = self.layer.result, self.other
        inputs = node.inputs if self.layer.chain else (self.head,)
        if self.layer.pool or len(self.layer.chain) > 1 or len(inputs) != 1 + bool(other):
            return None
        position = inputs.index(self.head)
        operands = [Operand(position, self.sums.offset, self.sums.magnitude << scale, scale)]
        if other:
            zero, bounds = other.node.type.zero, other.node.bounds
            if other.node.shape != node.shape or zero.ndim > 1 or other.dtype.itemsize > 4:
                return None
            magnitude = np.maximum(abs(bounds.lo + zero), abs(bounds.hi + zero))
            operands.append(Operand(1 - position, zero, magnitude))
        return fit_scaling(node, operands, channels)

    def operand_run(self, code: Code, buffer: Buffer, at: Position, count: int, spare: str) -> str:
        """A pointer to `count` elements from `at` on, which are unpacked to `spare` if need be."""
        if not buffer.packed:
            return buffer.pointer(at)
        code.line(
            f"{reader(code, buffer)}({spare}, {buffer.row(at.y)}, {buffer.index(at)}, {count});"
        )
        return spare

    @contextmanager
    def result_run(self, code: Code, at: Position, count: int, spare: str) -> Iterator[str]:
        """Yield where to store `count` results from `at` on: at `spare`, if they will be packed."""
        out = self.layer.output
        yield spare if out.packed else out.pointer(at)
        if out.packed:
            code.line(f"{packer(code, out)}({out.row(at.y)}, {spare}, {out.index(at)}, {count});")

    def padding(self, code: Code, pixels: int) -> str:
        """A constant run of pixels that have the value zero."""
        return code.constant(np.tile(self.zero.astype(self.source.dtype), pixels))

    def input_row(self, y: str, ky: str) -> str:
        """The input row under row `ky` of the windows of the head's row `y`."""
        window = self.window
        return linear((y, window.strides[0]), (ky, window.dilations[0]), offset=-window.pads[0])

    def finish_tile(self, code: Code, tile: Tile, total: str, offset: Array) -> None:
        """Pool, finish and store a tile in C. `total` is the sum, `offset` above the value, of
        channel `j` of the tile's pixel `{pixel}`, counted in the head's rows and columns."""
        rows, columns = self.layer.pool_window
        type = arithmetic_type(self.head.bounds, Bounds.spanning(self.sums.magnitude))
        with code.loop("j", tile.c), code.loop("i", tile.x):
            at = replace(self.at, x="(x + i)", c="j")
            best = ""
            for row, column in np.ndindex(rows, columns):
                pixel = linear(("i", columns), offset=row * tile.x * columns + column)
                value = code.variable(type, total.format(pixel=pixel))
                if self.layer.pool:
                    y = linear(("y", rows), offset=row)
                    inner = Position(
                        self.head.shape, y, linear((at.x, columns), offset=column), "j"
                    )
                    tap(code, self.head, inner, code.plus(value, -offset, at))
                if best:
                    code.line(f"{best} = {value} > {best} ? {value} : {best};")
                best = best or value
            self.finish(code, at, code.plus(best, -offset, at))
