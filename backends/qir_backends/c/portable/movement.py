"""Layers that only move elements, and the ops of plugins."""

from __future__ import annotations

from qir import ops
from qir.ir import Node
from qir.ir.evaluate import constant_values
from qir_backends.c.code import Code, arithmetic_type, c_type
from qir_backends.c.kernel import Kernel, Tile
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer


class Gather(ScalarKernel):
    """Fetches each element of the result from where the head says it comes."""

    def compute(self, code: Code, tile: Tile) -> None:
        head = self.layer.head
        assert head
        op, source, at = head.op, head.inputs[0], self.at.coordinates
        match op:
            case ops.Transpose():
                at = [at[op.order.index(axis)] for axis in range(len(at))]
            case ops.Slice():
                axes = zip(at, op.strides, op.starts, strict=True)
                at = [linear((i, stride), offset=start) for i, stride, start in axes]
            case ops.Take():
                index = Position(op.indices.shape, "0", "0", at[op.axis])
                at[op.axis] = f"((int){code.element(op.indices, index)})"
            case ops.Pad():
                return self.finish(code, self.at, self._padded(code, head, op))
            case ops.Concat():
                return self.finish(code, self.at, self._joined(code, head, op))
        self.finish(code, self.at, self.value(code, source, Position.of(source.shape, at)))

    def _padded(self, code: Code, head: Node, op: ops.Pad) -> str:
        (source,) = head.inputs
        inside, at = ["1"], []
        axes = zip(
            self.at.coordinates, op.before, op.spacing, source.shape, head.shape, strict=True
        )
        for index, before, spacing, length, padded in axes:
            index = linear((index, 1), offset=-before)
            if padded > length:
                inside.append(f"(unsigned){index} <= {(length - 1) * spacing}")
            if spacing > 1:
                inside.append(f"{index} % {spacing} == 0")
            at.append(f"({index} / {spacing})" if spacing > 1 else index)
        value = self.value(code, source, Position.of(source.shape, at))
        inside = [test.replace("<= 0", "== 0") for test in inside]
        return f"{' && '.join(inside)} ? {value} : {code.element(op.fill(head.type), self.at)}"

    def _joined(self, code: Code, head: Node, op: ops.Concat) -> str:
        value, start = code.variable(arithmetic_type(head.bounds), "0"), 0
        for part in head.inputs:
            at = self.at.coordinates
            at[op.axis] = linear((at[op.axis], 1), offset=-start)
            element = self.value(code, part, Position.of(part.shape, at))
            code.line(f"if ((unsigned){at[op.axis]} < {part.shape[op.axis]}) {value} = {element};")
            start += part.shape[op.axis]
        return value


class Plugin(Kernel):
    """An op whose `lowerings["c"](node, result, *operands)` returns its C statements.

    `result` and `operands` are the names of pointers to dense arrays of stored integers.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.tile = self.extent
        for buffer in (layer.output, *layer.inputs):
            buffer.plain = True

    def write(self, code: Code) -> None:
        node, buffers = self.layer.result, self.layer.buffers
        names = []
        for x in (node, *node.inputs):
            stored = x.type.stored(constant_values(x)) if x.is_constant else None
            start = buffers[x].row("0") if stored is None else code.constant(stored)
            type = f"{'' if x is node else 'const '}{c_type(x.type.dtype.storage)} *const"
            names.append(code.variable(type, start))
            code.line(f"(void){names[-1]};")
        for line in node.op.lowerings["c"](node, *names).splitlines():
            code.line(line)
