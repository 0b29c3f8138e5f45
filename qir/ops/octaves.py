"""The two integer ops that take a number apart by its leading bit, and put it together again."""

from dataclasses import dataclass

import numpy as np

from qir.ir import Array, Bounds, Form, Kernel, Node, Op, TensorType, Trait, aligned, require
from qir.ops.arithmetic import broadcast_type

MAX_SHIFT = 62


@dataclass(frozen=True, eq=False)
class BitLength(Op):
    """How many bits `x` has up to its leading one: 0 for 0 and below, 1 for 1, 2 for 2 and 3."""

    name = "bit_length"
    letter = "A"
    form = Form.INTEGER
    traits = Trait.ELEMENTWISE | Trait.ACTIVATION | Trait.MONOTONE

    def compute(self, *operands: Array) -> Array:
        return np.asarray(np.searchsorted(1 << np.arange(63), operands[0], "right"), np.int16)

    def bounds(self, node: Node) -> Bounds:
        x = node.inputs[0].bounds
        return Bounds(self.compute(x.lo), self.compute(x.hi))


@dataclass(frozen=True, eq=False)
class Shift(Op):
    """`x * 2**n`, rounded half up and clamped to its type. `n` is a tensor, from -62 to 62."""

    name = "shift"
    letter = "E"
    form = Form.INTEGER
    traits = Trait.ELEMENTWISE

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, f"it takes two operands, not {len(operands)}")
        return broadcast_type(*operands)

    def check(self, node: Node) -> None:
        require(node.inputs[1].bounds.magnitude <= MAX_SHIFT, "n must be -62 to 62")
        require(node.type.dtype.bits < 64, "its type must have fewer than 64 bits")
        require(not node.type.zero.any(), "it has no zero point")

    def bounds(self, node: Node) -> Bounds:
        x, n = (operand.bounds for operand in node.inputs)
        ends = [np.clip(end, -MAX_SHIFT, MAX_SHIFT) for end in (n.lo, n.hi)]
        return Bounds.spanning(*(_shifted(node, a, b) for a in (x.lo, x.hi) for b in ends))

    def kernel(self, node: Node) -> Kernel:
        return lambda *operands: _shifted(node, *aligned(*(x.astype(np.int64) for x in operands)))


def _shifted(node: Node, x: Array, n: Array) -> Array:
    lo, hi = node.type.dtype.lo, node.type.dtype.hi
    left, right = np.maximum(n, 0), np.maximum(-n, 0)
    # The highest bit that is dropped rounds the rest. Adding a half first could overflow.
    x = (x >> right) + (x >> np.maximum(right - 1, 0) & (right > 0))
    return np.where(x > hi >> left, hi, np.where(x < -(-lo >> left), lo, x << left))
