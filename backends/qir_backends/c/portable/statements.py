"""The kernel of an op whose C is a function that writes plain loops over whole tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from qir.ir import Node, constant_values
from qir_backends.c.code import Code, c_type, promoted
from qir_backends.c.kernel import Kernel
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer


class Tensor(str):
    """An operand or the result. As text, it is a pointer to a dense array of stored integers.

    An index is a number or a C expression, and there is one for each axis.
    """

    code: Code  # the function that is being written
    node: Node

    @contextmanager
    def each(self, axes: int | None = None) -> Iterator[list[str]]:
        """Loop over the first `axes` axes, or over all, and yield their indices."""
        indices = []
        with ExitStack() as loops:
            for length in self.node.shape[:axes]:
                indices.append(self.code.name())
                loops.enter_context(self.code.loop(indices[-1], length))
            yield indices

    def load(self, *indices: int | str) -> str:
        """The value of an element: its stored integer less the zero point."""
        at, type = self._position(indices), self.node.type
        return self.code.plus(promoted(f"{self}[{at.flat}]", type.dtype.storage), -type.zero, at)

    def store(self, value: str, *indices: int | str) -> None:
        """Write the statement that gives an element a value."""
        at, type = self._position(indices), self.node.type
        stored = self.code.plus(f"({value})", type.zero, at)
        self.code.line(f"{self}[{at.flat}] = ({c_type(type.dtype.storage)}){stored};")

    def _position(self, indices: tuple[int | str, ...]) -> Position:
        return Position.of(self.node.shape, [f"({index})" for index in indices])


class Statements(Kernel):
    """Calls `lowering(node, out, *operands)` on `Tensor`s. It may return more C, as text."""

    is_dense = True  # its buffers stay plain arrays

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.tile = self.extent

    def write(self, code: Code) -> None:
        node = self.layer.result
        lowering = node.op.lowering("c")
        assert lowering
        for line in (lowering(node, *self.tensors(code)) or "").splitlines():
            code.line(line)

    def tensors(self, code: Code) -> list[Tensor]:
        """Declare the result and each operand."""
        node, buffers, tensors = self.layer.result, self.layer.buffers, []
        for x in (node, *node.inputs):
            stored = x.type.stored(constant_values(x)) if x.is_constant else None
            start = buffers[x].row("0") if stored is None else code.constant(stored)
            type = f"{'' if x is node else 'const '}{c_type(x.type.dtype.storage)} *const"
            tensors.append(tensor := Tensor(code.variable(type, start)))
            tensor.code, tensor.node = code, x
            code.line(f"(void){tensor};")
        return tensors
