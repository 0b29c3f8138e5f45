"""Ops over whole axes: reductions and softmax."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.ir import Array
from qir_frontends.builder import elementwise, movement
from qir_frontends.builder.core import Builder
from qir_frontends.builder.values import Const, Value, checked_axis

_VANISHING = -32.0  # its exponential is lost in any sum that holds a 1

Reduction: TypeAlias = Literal["sum", "mean", "max", "min", "prod"]

_OPS: dict[str, type[ops.Reduce]] = {"sum": ops.Sum, "mean": ops.Mean, "max": ops.Max}


def reduce(b: Builder, kind: Reduction, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    axes = sorted({checked_axis(axis, x.rank) for axis in axes})
    if isinstance(x, Const):
        function: Callable[..., Array] = getattr(np, kind)
        return Const(np.asarray(function(x.array, tuple(axes), keepdims=keep), x.array.dtype))
    if kind == "prod":
        raise UnsupportedError("a product over an axis is covered for constants only")
    if kind == "min":
        return elementwise.negative(b, reduce(b, "max", elementwise.negative(b, x), axes, keep))
    x.leave_batch(*axes)
    if any(x.shape[axis] > 1 for axis in axes):
        node, positions = movement.along(b, x, axes)
        x = x.laid_out(b.emit(_OPS[kind](tuple(sorted(positions))), node), x.layout)
    return x if keep else movement.squeeze(x, axes)


def norm(b: Builder, x: Value, p: float, axes: Sequence[int], keep: bool = True) -> Value:
    if not 0 < p < np.inf:
        raise UnsupportedError(f"a norm of order {p} is not covered")
    if p % 2:
        x = elementwise.apply(b, ops.Abs(), x)
    if p == 1:
        return reduce(b, "sum", x, axes, keep)
    total = reduce(b, "sum", elementwise.apply(b, ops.Power(p), x), axes, keep)
    return elementwise.apply(b, ops.Power(1 / p), total)


def softmax(b: Builder, value: Value, axis: int) -> Value:
    x = b.tensor(value)
    node, (position,) = movement.along(b, x, [checked_axis(axis, x.rank)])
    return x.laid_out(b.emit(ops.Softmax(position), node), x.layout)


def log_softmax(b: Builder, x: Value, axis: int) -> Value:
    shifted = elementwise.sub(b, x, reduce(b, "max", x, [axis]))
    # The clips change nothing in float32. They tell integer tables what they must cover.
    powers = elementwise.apply(b, ops.Exp(), elementwise.clip(b, shifted, _VANISHING, 0))
    total = elementwise.clip(b, reduce(b, "sum", powers, [axis]), 1, x.shape[axis])
    return elementwise.sub(b, shifted, elementwise.apply(b, ops.Log(), total))


def cumulative_sum(
    b: Builder, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """By doubling distances (the Hillis-Steele scan), so that sums of integers can stay exact."""

    def delayed(x: Value, count: int) -> Value:
        return movement.pad(b, x, {axis: (-count, count) if reverse else (count, -count)})

    if isinstance(x, Const):
        terms = np.flip(x.array, axis) if reverse else x.array
        sums = np.cumsum(terms, axis, None if terms.dtype == bool else terms.dtype)
        x = Const(np.flip(sums, axis) if reverse else sums)
    else:
        for level in range((x.shape[axis] - 1).bit_length()):
            x = elementwise.add(b, x, delayed(x, 1 << level))
    return delayed(x, int(exclusive))
