"""Functions of each element, and arithmetic with NumPy's broadcasting."""

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import Array, Op, broadcasts_to
from qir_frontends.builder.core import Builder
from qir_frontends.builder.movement import leader, with_rank
from qir_frontends.builder.values import Const, Tensor, Value, checked_size, const

Operand = Value | ArrayLike

SELU = (1.6732632423543772, 1.0507009873554805)  # its alpha and its scale


def apply(b: Builder, op: Op, x: Value) -> Value:
    """Apply an op that treats every element alike, such as `ops.Relu()`."""
    if isinstance(x, Const):
        return Const(op.compute(x.array), x.name)
    return x.holding(b.emit(op, x.node))


def binary(b: Builder, op: ops.Binary, left: Operand, right: Operand) -> Value:
    x, y = const(left), const(right)
    shape = np.broadcast_shapes(x.shape, y.shape)
    if isinstance(x, Const) and isinstance(y, Const):
        checked_size(shape)
        result = op.compute(*(_number(v.array)[None] for v in (x, y)))[0]
        return Const(np.asarray(result), max(x, y, key=lambda c: c.stored.size).name)
    operands = [with_rank(v, len(shape)) if isinstance(v, Tensor) else v for v in (x, y)]
    tensors = [v for v in operands if isinstance(v, Tensor)]
    first = leader(tensors)
    if len({(v.shape, v.walk, v.node.shape) for v in tensors}) == 1 and first.shape == shape:
        # Nothing needs to move, so a pending transpose can stay pending.
        nodes = [
            v.node if isinstance(v, Tensor) else b.constant(spread(first, v)) for v in operands
        ]
        return first.holding(b.emit(op, *nodes))
    samples = [v if isinstance(v, Tensor) else Const(first.per_sample(v.array)) for v in operands]
    nodes = [
        b.arranged(v, first.layout)
        if isinstance(v, Tensor)
        else b.arranged_constant(v, first.layout)
        for v in samples
    ]
    return first.laid_out(b.emit(op, *nodes), first.layout)


def _number(array: Array) -> Array:
    return array.astype(np.uint8) if array.dtype == bool else array


def spread(x: Tensor, operand: Const) -> Const:
    """A constant that broadcasts to `x`, as one that broadcasts to its node."""
    if operand.dtype is None:
        return Const(x.spread(operand.stored), operand.name)
    stored, step, zero = (x.spread(a) for a in (operand.stored, operand.step, operand.zero))
    stored = np.broadcast_to(stored, np.broadcast_shapes(stored.shape, step.shape, zero.shape))
    return Const(stored, operand.name, operand.dtype, step, zero)


def add(b: Builder, x: Operand, y: Operand) -> Value:
    return binary(b, ops.Add(), x, y)


def sub(b: Builder, x: Operand, y: Operand) -> Value:
    return binary(b, ops.Sub(), x, y)


def mul(b: Builder, x: Operand, y: Operand) -> Value:
    return binary(b, ops.Mul(), x, y)


def div(b: Builder, x: Operand, y: Operand) -> Value:
    return binary(b, ops.Div(), x, y)


def scaled(b: Builder, x: Value, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> Value:
    """`x * scale + shift`, with no node for a part that changes nothing."""
    if np.any(np.not_equal(scale, 1)):
        x = mul(b, x, np.asarray(scale, np.float32))
    return add(b, x, np.asarray(shift, np.float32)) if np.any(shift) else x


def negative(b: Builder, x: Value) -> Value:
    return Const(-x.array, x.name) if isinstance(x, Const) else mul(b, x, -1.0)


def clip(b: Builder, x: Value, lo: Operand | None = None, hi: Operand | None = None) -> Value:
    limits = [const(-np.inf if lo is None else lo), const(np.inf if hi is None else hi)]
    scalars = [v.array.item() for v in limits if isinstance(v, Const) and v.stored.size == 1]
    if len(scalars) == 2 and isinstance(x, Tensor):
        if scalars == [-np.inf, np.inf]:
            return x
        op = ops.Relu() if scalars == [0, np.inf] else ops.Clip(min(scalars), scalars[1])
        return apply(b, op, x)
    x = x if lo is None else binary(b, ops.Maximum(), x, lo)
    return x if hi is None else binary(b, ops.Minimum(), x, hi)


def extremum(b: Builder, x: Value, y: Value, *, greatest: bool) -> Value:
    """The maximum or minimum, which is a clip if an operand is one number."""
    if isinstance(x, Const):
        x, y = y, x
    if y.rank > x.rank:
        x = with_rank(x, y.rank)
    return clip(b, x, lo=y) if greatest else clip(b, x, hi=y)


def leaky_relu(b: Builder, x: Value, slope: Value) -> Value:
    if isinstance(x, Tensor) and isinstance(slope, Const) and broadcasts_to(slope.shape, x.shape):
        return apply(b, ops.LeakyRelu(x.spread(slope.array)), x)
    return add(b, clip(b, x, lo=0.0), mul(b, clip(b, x, hi=0.0), slope))


def power(b: Builder, x: Value, exponent: Value) -> Value:
    if isinstance(x, Const) and isinstance(exponent, Const):
        checked_size(np.broadcast_shapes(x.shape, exponent.shape))
        return Const(np.asarray(x.array**exponent.array, x.array.dtype), x.name)
    if isinstance(x, Const) and (x.array > 0).all():
        return apply(b, ops.Exp(), mul(b, exponent, np.log(x.array.astype(np.float32))))
    if isinstance(exponent, Const) and np.ptp(exponent.array) == 0:
        x = with_rank(x, exponent.rank)
        if broadcasts_to(exponent.shape, x.shape):
            return apply(b, ops.Power(exponent.array.flat[0]), x)
    raise UnsupportedError("its exponent must be one constant number")


def hard_sigmoid(b: Builder, x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(b, scaled(b, x, alpha, beta), 0.0, 1.0)


def softplus(b: Builder, x: Value, beta: float = 1.0) -> Value:
    return scaled(b, apply(b, ops.Softplus(), scaled(b, x, beta)), 1 / beta)


def mish(b: Builder, x: Value) -> Value:
    return mul(b, x, apply(b, ops.Tanh(), softplus(b, x)))


def elu(b: Builder, x: Value, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    """`scale * x`, or `scale * alpha * (exp(x * input_scale) - 1)` where `x` is negative."""
    inner = apply(b, ops.Elu(alpha * input_scale), scaled(b, x, input_scale))
    return scaled(b, inner, scale / input_scale)
