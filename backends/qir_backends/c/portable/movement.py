"""Layers that only move elements."""

from __future__ import annotations

from itertools import accumulate, pairwise

from qir import lowers, ops
from qir_backends.c.code import Code, arithmetic_type
from qir_backends.c.kernel import Kernel, Tile, demand
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Copy, Layer


@lowers(ops.Move, ops.Concat, to="c")
class Gather(ScalarKernel):
    """Fetches each element of the result from where the head says it comes."""

    order = "yx"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert layer.head
        self.head = layer.head
        self.tile = Tile(1, 1, self.extent.c)

    def compute(self, code: Code, tile: Tile) -> None:
        # Tests on the channel become the bounds of loops, which leaves those free to vectorise.
        op, last = self.head.op, len(self.head.shape) - 1
        cuts = [0, tile.c]
        if isinstance(op, ops.Concat) and op.axis == last:
            cuts = list(accumulate((x.shape[last] for x in self.head.inputs), initial=0))
        elif isinstance(op, ops.Pad) and last >= 0:
            cuts = [0, op.before[last], tile.c - op.after[last], tile.c]
        if isinstance(op, ops.Pad | ops.Concat):
            # Across positions their loads are conditional, which GCC 12 vectorises wrongly.
            code.line("QIR_SCALAR_LOOP;")
        for part, (start, stop) in enumerate(pairwise(cuts)):
            if start < stop:
                with code.loop("c", stop, start):
                    self.finish(code, self.at, self._fetched(code, part, start))

    def _fetched(self, code: Code, part: int, start: int) -> str:
        op, source, at = self.head.op, self.head.inputs[0], self.at.coordinates
        match op:
            case ops.Transpose():
                at = [at[op.order.index(axis)] for axis in range(len(at))]
            case ops.Slice():
                axes = zip(at, op.strides, op.starts, strict=True)
                at = [linear((i, stride), offset=first) for i, stride, first in axes]
            case ops.Take():
                index = Position(op.indices.shape, "0", "0", at[op.axis])
                at[op.axis] = f"((int){code.element(op.indices, index)})"
            case ops.Pad():
                fill = code.element(op.fill(self.head.type), self.at)
                return self._padded(code, op, fill) if part == 1 or not at else fill
            case ops.Concat() if op.axis == len(at) - 1:
                source, at[-1] = self.head.inputs[part], linear(("c", 1), offset=-start)
            case ops.Concat():
                return self._joined(code, op)
        return self.value(code, source, Position.of(source.shape, at))

    def _padded(self, code: Code, op: ops.Pad, fill: str) -> str:
        (source,) = self.head.inputs
        inside, at = ["1"], []
        for axis, index in enumerate(self.at.coordinates):
            index, spacing = linear((index, 1), offset=-op.before[axis]), op.spacing[axis]
            if axis < len(source.shape) - 1 and op.before[axis] + op.after[axis]:
                inside.append(f"(unsigned){index} < {(source.shape[axis] - 1) * spacing + 1}")
            if spacing > 1:
                inside.append(f"{index} % {spacing} == 0")
            at.append(f"({index} / {spacing})" if spacing > 1 else index)
        value = self.value(code, source, Position.of(source.shape, at))
        return f"{' && '.join(inside)} ? {value} : {fill}"

    def _joined(self, code: Code, op: ops.Concat) -> str:
        value, start = code.variable(arithmetic_type(self.head.bounds), "0"), 0
        for part in self.head.inputs:
            at = self.at.coordinates
            at[op.axis] = linear((at[op.axis], 1), offset=-start)
            element = self.value(code, part, Position.of(part.shape, at))
            code.line(f"if ((unsigned){at[op.axis]} < {part.shape[op.axis]}) {value} = {element};")
            start += part.shape[op.axis]
        return value


class RowCopy(Kernel):
    """Moves a tensor, unchanged, to a buffer with other margins."""

    order = "y"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        node = layer.result
        demand(layer.nodes == [node] and isinstance(node.op, Copy) and not node.is_constant)
        demand(all(x.spare == 0 and x.interleave == 1 for x in (layer.output, *layer.inputs)))
        demand(node.type == node.inputs[0].type)

    def compute(self, code: Code, tile: Tile) -> None:
        output, (source,) = self.layer.output, self.layer.inputs
        size = self.extent.x * self.extent.c * output.dtype.itemsize
        code.line(f"memcpy({output.row('y')}, {source.row('y')}, {size});")
