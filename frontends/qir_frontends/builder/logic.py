"""Comparisons and selections. A truth value is 1 or 0, and a comparison is a threshold."""

import numpy as np

from qir import Trait, ops
from qir.errors import UnsupportedError
from qir.integer_forms import INFINITE_SELECTION
from qir.ir import DType, Node, broadcasts_to, constant_reals
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import Operand, add, apply, clip, div, mul, sub
from qir_frontends.builder.indexing import one_hot
from qir_frontends.builder.movement import expand, squeeze, with_rank
from qir_frontends.builder.overflow import wrap
from qir_frontends.builder.values import Const, Tensor, Value, checked_size, const, fixed

_BIT = DType("u", 1)


def is_truth(x: Value) -> bool:
    """Whether `x` is a comparison, or is made of comparisons by the logical ops here."""
    if isinstance(x, Const):
        return bool(x.array.dtype == bool)
    node = x.node
    while node.has(Trait.MOVES) or isinstance(node.op, ops.Mul | ops.Sub | ops.Max):
        node = node.variables[0]
    if isinstance(node.op, ops.Embedding):  # a one-hot code
        return bool(np.isin(constant_reals(node.inputs[1]), (0, 1)).all())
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


def equal(b: Builder, left: Operand, right: Operand) -> Value:
    x, y = sorted((const(left), const(right)), key=lambda v: isinstance(v, Const))
    if isinstance(y, Const) and x.rank > 1 and x.shape[-1] == 1 and y.shape[-1:] == (y.array.size,):
        classes = y.array.ravel().astype(np.float64)
        dense = len(classes) > 1 and np.ptp(classes) < 2 * len(classes)
        if dense and (codes := one_hot(b, squeeze(x, [-1]), classes)):
            return with_rank(codes, y.rank)
    return mul(b, greater(b, left, right, strict=False), greater(b, right, left, strict=False))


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
    if isinstance(condition, Const) and len(np.unique(condition.array)) == 1:
        shape = np.broadcast_shapes(condition.shape, const(chosen).shape, const(other).shape)
        return expand(b, const(chosen if condition.array.all() else other), shape)
    if any(np.isnan(v.array).any() or np.isposinf(v.array).any() for v in known):
        raise UnsupportedError(INFINITE_SELECTION)
    return add(b, _gated(b, condition, chosen), _gated(b, logical_not(b, condition), other))


def _gated(b: Builder, gate: Value, x: Operand) -> Value:
    if isinstance(gate, Const) and isinstance(value := const(x), Const):  # 0 times infinity is NaN
        return Const(np.where(gate.array, value.array, np.float32(0)), value.name)
    return mul(b, gate, x)


def triangle(b: Builder, x: Value, offset: int, *, upper: bool) -> Value:
    """`x` on one side of the diagonal that lies `offset` to the right, and 0 on the other."""
    rows, columns = np.indices(checked_size(x.shape[-2:]), sparse=True)
    kept = Const(columns - rows >= offset if upper else columns - rows <= offset)
    if isinstance(x, Const):
        return Const(np.where(kept.array, x.array, np.zeros((), x.array.dtype)), x.name)
    return mul(b, x, kept)


def is_nan(x: Value) -> Value:
    """Exporters guard attention against a row that is all hidden, which here gives no NaN."""
    if isinstance(x, Const):
        return Const(np.asarray(np.isnan(x.array)))
    if not isinstance(x.node.op, ops.Softmax):
        raise UnsupportedError("it is covered for constants and for a softmax's result only")
    return Const(np.broadcast_to(False, x.shape))


def _is_whole(node: Node) -> bool:
    while isinstance(op := node.op, ops.Clip) and all(x == np.rint(x) for x in (op.lo, op.hi)):
        node = node.inputs[0]
    if node.is_float:
        return type(node.op) in (ops.Round, ops.Floor, ops.Ceil)
    return not (node.type.step % 1).any()


def truncate(b: Builder, x: Value) -> Value:
    """Round towards zero."""
    if isinstance(x, Const):
        return Const(np.asarray(np.trunc(x.array)), x.name)
    if _is_whole(x.node):
        return x
    if b.interval(x)[0] >= 0:
        return apply(b, ops.Floor(), x)
    below = apply(b, ops.Floor(), clip(b, x, lo=0.0))
    return add(b, below, apply(b, ops.Ceil(), clip(b, x, hi=0.0)))


def quotient(b: Builder, x: Operand, y: Operand, *, truncated: bool = False) -> Value:
    """`x / y`, rounded down or, if `truncated`, towards zero. Exact for integer inputs."""
    ratio = div(b, x, y)
    if isinstance(ratio, Tensor):
        top, bottom = map(b.exact, ratio.node.inputs)
        if top and bottom and (truncated or bottom.bounds.least > 0):
            top = top if truncated else _lowered_if_negative(b, top, bottom)
            return ratio.holding(b.graph.add_exact(ops.Div(), top, bottom, name=ratio.node.name))
    return truncate(b, ratio) if truncated else apply(b, ops.Floor(), ratio)


def _lowered_if_negative(b: Builder, top: Node, bottom: Node) -> Node:
    """Integer division truncates. It rounds down if a negative `top` first loses `bottom - 1`."""
    if top.bounds.least >= 0:
        return top
    exact, below_zero = b.graph.add_exact, ops.IntThreshold(np.zeros(1, np.int64), base=-1)
    sign = b.emit(below_zero, top, dtype=DType("i", 1))  # -1 or 0
    return exact(ops.Add(), top, exact(ops.Sub(), exact(ops.Mul(), sign, bottom), sign))


def remainder(b: Builder, left: Operand, right: Operand, *, truncated: bool = False) -> Value:
    """As Python's `%`, with the sign of `right`; or, if `truncated`, as C's."""
    x, y = const(left), fixed(const(right), "divisor")
    if isinstance(x, Const):
        checked_size(np.broadcast_shapes(x.shape, y.shape))
        return Const(np.asarray((np.fmod if truncated else np.mod)(x.array, y.array)))
    if not (np.isfinite(y.array) & (y.array != 0)).all():
        raise UnsupportedError("its divisor must be finite and not zero")
    return exactly(b, sub(b, x, mul(b, quotient(b, x, y, truncated=truncated), y)))


def exactly(b: Builder, x: Value) -> Value:
    """`x` in integer ops if it follows exactly from integer inputs, and otherwise as it is."""
    return x.holding(b.exact(x.node) or x.node) if isinstance(x, Tensor) else x


def cast(b: Builder, x: Value, dtype: DType, source: DType | None = None) -> Value:
    """To an integer type, or to a truth value if that has one bit. `source` is the integer type
    that `x` has, if any."""
    if isinstance(x, Const):
        array = x.array
        if dtype == _BIT or dtype.bits >= 63:
            return Const(array.astype(bool if dtype == _BIT else dtype.storage), x.name)
        wrapped = (array.astype(np.int64) - dtype.lo) % 2**dtype.bits + dtype.lo
        return Const(np.asarray(wrapped, dtype.storage), x.name)
    if source and dtype.holds(source.lo, source.hi):
        return x
    if dtype == _BIT:
        return x if x.node.type.dtype == _BIT else unequal(b, x, 0.0)
    if dtype.bits < 8:
        raise UnsupportedError(f"a cast to {dtype} is covered for constants only")
    return wrap(b, x if source else b.tensor(truncate(b, x)), dtype)
