"""Layers that only move elements."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise

from qir import lowers, ops
from qir_backends.c.code import Code
from qir_backends.c.kernel import Kernel, Tile, demand
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Copy, Layer

_SHORTEST_RUN = 4  # of channels that are worth a `memcpy`
_CACHED_ELEMENTS = 2**15  # up to here, the order of reading hardly matters


@lowers(ops.Reshape, ops.Transpose, ops.Slice, ops.Take, ops.Pad, ops.Concat, to="c")
class Gather(ScalarKernel):
    """Fetches each element of the result from where the head says it comes."""

    order = "yx"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert layer.head
        self.head = layer.head
        self.tile = Tile(1, 1, self.extent.c)
        op, is_large = self.head.op, self.head.type.size > _CACHED_ELEMENTS
        if is_large and isinstance(op, ops.Transpose) and op.order[0] == len(op.order) - 1:
            self.order = "xy"  # the source is then read once, and not once for each channel

    def compute(self, code: Code, tile: Tile) -> None:
        if self._moves_runs():
            self._copy_runs(code)
            return
        # Tests on the channel become the bounds of loops, which leaves those free to vectorise.
        op, last = self.head.op, len(self.head.shape) - 1
        if isinstance(op, ops.Pad | ops.Concat):
            # Across positions their loads are conditional, which GCC 12 vectorises wrongly.
            code.line("QIR_SCALAR_LOOP;")
        if isinstance(op, ops.Concat):
            self._join(code, op)
        elif isinstance(op, ops.Pad):
            cuts = [0, op.before[last], tile.c - op.after[last], tile.c] if last >= 0 else [0, 0, 1]
            fill = code.element(op.fill(self.head.type), self.at)
            for part, (start, stop) in enumerate(pairwise(cuts)):
                if start < stop:
                    with code.loop("c", stop, start):
                        value = self._padded(code, op, fill) if part == 1 else fill
                        self.finish(code, self.at, value)
        else:
            with code.loop("c", tile.c):
                self._fetch(code, 0, 0)

    def _join(self, code: Code, op: ops.Concat) -> None:
        cuts = accumulate((x.shape[op.axis] for x in self.head.inputs), initial=0)
        index = self.at.coordinates[op.axis]
        for part, (start, stop) in enumerate(pairwise(cuts)):
            if op.axis == len(self.head.shape) - 1:
                with code.loop("c", stop, start):
                    self._fetch(code, part, start)
                continue
            with (
                code.block(f"if ({start} <= {index} && {index} < {stop})"),
                code.loop("c", self.extent.c),
            ):
                self._fetch(code, part, start)

    def _fetch(self, code: Code, part: int, start: int) -> None:
        place = self._place(code, self.at, part, start)
        self.finish(code, self.at, self.value(code, self.head.inputs[part], place))

    def _place(self, code: Code, to: Position, part: int, start: int) -> Position:
        """Where `to` comes from in the operand `part`, which a concat has from `start` on."""
        op, at = self.head.op, to.coordinates
        match op:
            case ops.Transpose():
                at = [at[op.order.index(axis)] for axis in range(len(at))]
            case ops.Slice():
                axes = zip(at, op.strides, op.starts, strict=True)
                at = [linear((i, stride), offset=first) for i, stride, first in axes]
            case ops.Take():
                index = Position(op.indices.shape, "0", "0", at[op.axis])
                at[op.axis] = f"((int){code.element(op.indices, index)})"
            case ops.Concat():
                at[op.axis] = linear((at[op.axis], 1), offset=-start)
        return Position.of(self.head.inputs[part].shape, at)

    def _moves_runs(self) -> bool:
        """Whether neighbouring channels stay neighbours, and as they are stored."""
        op, layer = self.head.op, self.layer
        buffers = (layer.output, *layer.inputs)
        is_alike = all(x.dtype == buffers[0].dtype and not x.packed for x in buffers)
        if layer.chain or not is_alike or any(x.interleave > 1 for x in buffers):
            return False
        if self.extent.c < _SHORTEST_RUN or any(x.is_constant for x in self.head.inputs):
            return False
        if isinstance(op, ops.Slice):
            return op.strides[-1] == 1
        is_known = isinstance(op, ops.Transpose | ops.Take)
        return isinstance(op, ops.Concat) or (is_known and op.keeps_channels(self.head))

    def _copy_runs(self, code: Code) -> None:
        op, output, start = self.head.op, self.layer.output, 0
        axis = op.axis if isinstance(op, ops.Concat) else None
        along_channels = axis == len(self.head.shape) - 1
        for part, source in enumerate(self.head.inputs):
            to = replace(self.at, c=str(start * along_channels))
            origin = self._place(code, to, part, start)
            count, test = source.type.channels if along_channels else self.extent.c, ""
            if axis is not None:
                index = linear((to.coordinates[axis], 1), offset=-start)
                test = f"if ((unsigned){index} < {source.shape[axis]}) " * (not along_channels)
                start += source.shape[axis]
            pointers = f"{output.pointer(to)}, {self.layer.buffers[source].pointer(origin)}"
            code.line(f"{test}memcpy({pointers}, {count * output.dtype.itemsize});")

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
