"""Ops that take indices or give them: embeddings, top-k and argmax."""

from dataclasses import dataclass

import numpy as np

from qir.ir import F32, Array, Bounds, Form, Kernel, Node, Op, TensorType
from qir.ir.node import require
from qir.ops.movement import checked_axis


@dataclass(frozen=True, eq=False)
class Embedding(Op):
    """For each index, that row of a constant [rows, channels].

    An index outside the table takes the nearest row, so that no input can make a device read out
    of bounds. A runner that is called from Python refuses such an index first.
    """

    name = "embedding"
    operands = "indices, table"
    letter = "T"
    form = Form.EXACT

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, "it takes indices and a table")
        indices, table = operands
        require(len(table.shape) == 2, "its table must be [rows, channels]")
        return TensorType(F32, (*indices.shape, table.channels))

    def check(self, node: Node) -> None:
        require(node.inputs[1].is_constant, "its table must be constant")

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return ()

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return 0, 0

    def keeps_channels(self, node: Node) -> bool:
        return False

    def compute(self, *operands: Array) -> Array:
        indices, (table,) = operands
        whole = np.rint(indices) if indices.dtype.kind == "f" else indices
        return np.asarray(table[whole.astype(np.int64).clip(0, len(table) - 1)])

    def kernel(self, node: Node) -> Kernel:
        return self.compute

    def bounds(self, node: Node) -> Bounds:
        return node.inputs[1].bounds


@dataclass(frozen=True, eq=False)
class Ranking(Op):
    """An op on the `k` greatest elements along `axis`, greatest first. Of equal ones, the earlier
    comes first."""

    letter = "K"
    form = Form.EXACT

    axis: int
    k: int = 1

    def infer(self, *operands: TensorType) -> TensorType:
        shape = list(super().infer(*operands).shape)
        length = shape[checked_axis(self.axis, operands[0])]
        require(1 <= self.k <= length, f"k must be 1 to {length}")
        shape[self.axis] = self.k
        return TensorType(F32, tuple(shape))

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        return (self.axis,)

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        return (16,)

    def places(self, x: Array) -> Array:
        falling = -x if x.dtype.kind == "f" else ~x
        return falling.argsort(self.axis + 1, kind="stable").take(range(self.k), self.axis + 1)


@dataclass(frozen=True, eq=False)
class TopK(Ranking):
    """The `k` greatest elements along `axis`, greatest first."""

    name = "top_k"
    has_own_grid = True

    def compute(self, *operands: Array) -> Array:
        return np.take_along_axis(operands[0], self.places(operands[0]), self.axis + 1)

    def bounds(self, node: Node) -> Bounds:
        x = node.inputs[0].bounds
        return Bounds(np.asarray(x.least), np.asarray(x.greatest))


@dataclass(frozen=True, eq=False)
class ArgTopK(Ranking):
    """The indices of the `k` greatest elements along `axis`; with `k` of 1, argmax. Ties go to
    the earlier element."""

    name = "arg_top_k"
    has_own_grid = True

    def compute(self, *operands: Array) -> Array:
        return self.places(operands[0]).astype(operands[0].dtype)

    def bounds(self, node: Node) -> Bounds:
        return Bounds(np.asarray(0), np.asarray(node.inputs[0].shape[self.axis] - 1))

    def kernel(self, node: Node) -> Kernel:
        return self.places
