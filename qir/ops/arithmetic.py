"""Arithmetic on two tensors, which broadcast from the last axis."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qir.errors import GraphError
from qir.ir import F32, Array, Bounds, Form, Node, Op, TensorType
from qir.ir.arrays import aligned
from qir.ir.node import require


def broadcast_type(*operands: TensorType) -> TensorType:
    try:
        return TensorType(F32, np.broadcast_shapes(*(x.shape for x in operands)))
    except ValueError:
        raise GraphError(f"{' and '.join(map(str, operands))} do not broadcast") from None


@dataclass(frozen=True, eq=False)
class Binary(Op):
    """Its letter is S (scale or shift) if an operand is constant, and otherwise E."""

    form = Form.EXACT
    function: ClassVar[np.ufunc]

    def letter_of(self, node: Node) -> str:
        return "S" if len(node.variables) == 1 else "E"

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, f"it takes two operands, not {len(operands)}")
        return broadcast_type(*operands)

    def compute(self, *operands: Array) -> Array:
        return np.asarray(self.function(*aligned(*operands)))

    def bounds(self, node: Node) -> Bounds:
        # Each of these functions has its extremes at the corners.
        a, b = (x.bounds.exact() for x in node.inputs)
        return Bounds.spanning(*(self.function(p, q) for p in (a.lo, a.hi) for q in (b.lo, b.hi)))


@dataclass(frozen=True, eq=False)
class Add(Binary):
    """`a + b`."""

    name = "add"
    function = np.add


@dataclass(frozen=True, eq=False)
class Sub(Binary):
    """`a - b`."""

    name = "sub"
    function = np.subtract


@dataclass(frozen=True, eq=False)
class Mul(Binary):
    """`a * b`."""

    name = "mul"
    function = np.multiply


@dataclass(frozen=True, eq=False)
class Maximum(Binary):
    """The greater of `a` and `b`."""

    name = "maximum"
    function = np.maximum

    def letter_of(self, node: Node) -> str:
        return "A" if len(node.variables) == 1 else "E"


@dataclass(frozen=True, eq=False)
class Minimum(Binary):
    """The lesser of `a` and `b`."""

    name = "minimum"
    function = np.minimum
    letter_of = Maximum.letter_of


@dataclass(frozen=True, eq=False)
class Div(Binary):
    """`a / b`. In integers it rounds towards zero, and gives 0 where `b` is 0."""

    name = "div"

    def letter_of(self, node: Node) -> str:
        return "S" if node.inputs[1].is_constant else "E"

    def compute(self, *operands: Array) -> Array:
        a, b = aligned(*operands)
        if a.dtype.kind == "f":
            return a / b
        divisor = np.where(b == 0, 1, b)
        return np.asarray((a - np.fmod(a, divisor)) // divisor * (b != 0))

    def bounds(self, node: Node) -> Bounds:
        a, b = (x.bounds.exact() for x in node.inputs)
        least_divisor = np.maximum(np.maximum(b.lo, -b.hi), 1)
        most = np.maximum(-a.lo, a.hi) // least_divisor
        return Bounds(0 * most if min(a.least, b.least) >= 0 else -most, most)
