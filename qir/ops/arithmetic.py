"""Arithmetic on two tensors, which broadcast from the last axis."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from qir.errors import GraphError
from qir.ir import F32, Array, Bounds, Floats, Form, Node, Op, TensorType, Trait
from qir.ir.arrays import aligned, collapsed
from qir.ir.evaluate import constant_reals
from qir.ir.node import require

_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)  # which makes an array of each shape


def broadcast_type(*operands: TensorType) -> TensorType:
    try:
        return TensorType(F32, _broadcast_shapes(*(x.shape for x in operands)))
    except ValueError:
        raise GraphError(f"{' and '.join(map(str, operands))} do not broadcast") from None


def channel_affine(node: Node) -> tuple[Floats, Floats] | None:
    """The scale and shift of a float node, if it only applies those, per tensor or per channel."""
    if not (node.is_float and node.has(Trait.AFFINE)):
        return None
    scale, shift = map(collapsed, node.op.affine(node))
    fits = all(array.ndim <= 1 and np.isfinite(array).all() for array in (scale, shift))
    return (scale, shift) if fits else None


def _constant(node: Node) -> Floats:
    """The constant operand of a node that has one."""
    return constant_reals(node.inputs[not node.inputs[0].is_constant])


@dataclass(frozen=True, eq=False)
class Binary(Op):
    """Its letter is S (scale or shift) if an operand is constant, and otherwise E."""

    operands = "a, b"
    form = Form.EXACT
    traits = Trait.ELEMENTWISE
    # The further traits that it has if one operand is constant, and the other gives the shape.
    traits_with_constant: ClassVar[Trait] = Trait.NONE
    function: ClassVar[np.ufunc]

    def traits_of(self, node: Node) -> Trait:
        a, b = node.inputs
        unary = a.is_constant != b.is_constant and (b if a.is_constant else a).shape == node.shape
        return self.traits | self.traits_with_constant if unary else self.traits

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
    traits = Trait.ELEMENTWISE | Trait.COMMUTATIVE
    traits_with_constant = Trait.AFFINE | Trait.MONOTONE
    function = np.add

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        return np.ones(()), _constant(node)


@dataclass(frozen=True, eq=False)
class Sub(Binary):
    """`a - b`."""

    name = "sub"
    traits_with_constant = Trait.AFFINE | Trait.MONOTONE
    function = np.subtract

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        sign = np.asarray(-1.0 if node.inputs[0].is_constant else 1.0)
        return sign, np.asarray(-sign * _constant(node))


@dataclass(frozen=True, eq=False)
class Mul(Binary):
    """`a * b`."""

    name = "mul"
    traits = Trait.ELEMENTWISE | Trait.COMMUTATIVE
    traits_with_constant = Trait.AFFINE | Trait.MONOTONE
    function = np.multiply

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        return _constant(node), np.zeros(())


@dataclass(frozen=True, eq=False)
class Maximum(Binary):
    """The greater of `a` and `b`."""

    name = "maximum"
    traits = Trait.ELEMENTWISE | Trait.COMMUTATIVE
    traits_with_constant = Trait.ACTIVATION | Trait.MONOTONE
    function = np.maximum

    def letter_of(self, node: Node) -> str:
        return "A" if len(node.variables) == 1 else "E"


@dataclass(frozen=True, eq=False)
class Minimum(Binary):
    """The lesser of `a` and `b`."""

    name = "minimum"
    traits = Trait.ELEMENTWISE | Trait.COMMUTATIVE
    traits_with_constant = Trait.ACTIVATION | Trait.MONOTONE
    function = np.minimum
    letter_of = Maximum.letter_of


@dataclass(frozen=True, eq=False)
class Div(Binary):
    """`a / b`. In integers it rounds towards zero, and gives 0 where `b` is 0."""

    name = "div"
    traits_with_constant = Trait.AFFINE | Trait.MONOTONE

    def traits_of(self, node: Node) -> Trait:
        scales = node.is_float and node.inputs[1].is_constant and _constant(node).all()
        return super().traits_of(node) if scales else self.traits

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        return np.asarray(1 / _constant(node)), np.zeros(())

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
