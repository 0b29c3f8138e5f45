"""Comparisons and selections. A truth value is 1 or 0, and a comparison is a threshold."""

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import DType, Node
from qir.ir.arrays import broadcasts_to
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import Operand, add, apply, clip, mul, sub
from qir_frontends.builder.values import Const, Tensor, Value, checked_size, const

_BIT = DType("u", 1)


def is_truth(x: Value) -> bool:
    """Whether `x` is a comparison, or is made of comparisons by the logical ops here."""
    if isinstance(x, Const):
        return bool(x.array.dtype == bool)
    node = x.node
    while isinstance(node.op, ops.Mul | ops.Sub | ops.Move):
        node = node.variables[0]
    return node.type.dtype == _BIT


def greater(b: Builder, left: Operand, right: Operand, *, strict: bool = True) -> Value:
    """Whether `left` exceeds `right` or, unless `strict`, equals it."""
    x, y, sign = const(left), const(right), 1
    if isinstance(x, Const) and isinstance(y, Const):
        checked_size(np.broadcast_shapes(x.shape, y.shape))
        name = max(x, y, key=lambda c: c.stored.size).name
        return Const(np.asarray(x.array > y.array if strict else x.array >= y.array), name)
    if isinstance(x, Const):
        x, y, sign = y, x, -1
    if isinstance(x, Tensor) and isinstance(y, Const) and broadcasts_to(y.shape, x.shape):
        at = x.spread(y.array).astype(np.float64)
        if at.ndim <= 1:
            op = ops.Threshold(sign * at[..., None], np.asarray(strict), sign=np.asarray(sign))
            return x.holding(b.emit(op, x.node, dtype=_BIT))
    return greater(b, sub(b, left, right), 0.0, strict=strict)


def equal(b: Builder, x: Operand, y: Operand) -> Value:
    return mul(b, greater(b, x, y, strict=False), greater(b, y, x, strict=False))


def logical_not(b: Builder, x: Value) -> Value:
    return Const(np.asarray(x.array == 0), x.name) if isinstance(x, Const) else sub(b, 1.0, x)


def unequal(b: Builder, x: Operand, y: Operand) -> Value:
    return logical_not(b, equal(b, x, y))


def logical_or(b: Builder, x: Value, y: Value) -> Value:
    return logical_not(b, mul(b, logical_not(b, x), logical_not(b, y)))


def sign(b: Builder, x: Value) -> Value:
    if isinstance(x, Const):
        return Const(np.asarray(np.sign(x.array)), x.name)
    op = ops.Threshold(np.zeros(2), np.array([False, True]), base=-1)
    return x.holding(b.emit(op, x.node, dtype=DType("i", 2)))


def where(b: Builder, condition: Value, chosen: Operand, other: Operand) -> Value:
    known = [v for v in (condition, const(chosen), const(other)) if isinstance(v, Const)]
    if len(known) == 3:
        checked_size(np.broadcast_shapes(*(v.shape for v in known)))
        return Const(np.where(known[0].array, known[1].array, known[2].array), known[0].name)
    if not all(np.isfinite(v.array).all() for v in known):
        raise UnsupportedError("it selects an infinite value")
    return add(b, mul(b, condition, chosen), mul(b, logical_not(b, condition), other))


def _is_whole(node: Node) -> bool:
    while (
        isinstance(node.op, ops.Clip)
        and not np.nan_to_num(np.mod([node.op.lo, node.op.hi], 1)).any()
    ):
        node = node.inputs[0]
    if node.is_float:
        return type(node.op) in (ops.Round, ops.Floor, ops.Ceil)
    return not (node.type.step % 1).any()


def truncate(b: Builder, x: Value, *, signed: bool = True) -> Value:
    """Round towards zero. Unless `signed`, `x` is known not to be negative."""
    if isinstance(x, Const):
        return Const(np.asarray(np.trunc(x.array)), x.name)
    if _is_whole(x.node):
        return x
    if not signed or (isinstance(x.node.op, ops.Clip) and x.node.op.lo >= 0):
        return apply(b, ops.Floor(), x)
    below = apply(b, ops.Floor(), clip(b, x, lo=0.0))
    return add(b, below, apply(b, ops.Ceil(), clip(b, x, hi=0.0)))


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    """To an integer type, or to a truth value if that has one bit."""
    if isinstance(x, Const):
        return Const(x.array.astype(bool if dtype == _BIT else dtype.storage), x.name)
    if 1 < dtype.bits < 8:
        raise UnsupportedError(f"a cast to {dtype} is covered for constants only")
    if dtype == _BIT:
        return x if x.node.type.dtype == _BIT else unequal(b, x, 0.0)
    return truncate(b, x, signed=dtype.signed)
