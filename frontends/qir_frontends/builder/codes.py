"""Quantized values as QDQ models hold them: the stored integers, apart from scale and zero point.

A tensor of such codes keeps its quantizer's node, so that dequantizing it again adds nothing.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.ir import DType
from qir_frontends.builder import elementwise
from qir_frontends.builder.core import Builder
from qir_frontends.builder.idioms.rounding import quantizer
from qir_frontends.builder.quantizers import Levels, quantize
from qir_frontends.builder.values import Const, Tensor, Value


def encode(b: Builder, x: Value, step: ArrayLike, zero: ArrayLike, levels: Levels) -> Value:
    """`round(x / step) + zero`, clamped."""
    result = quantize(b, as_numbers(b, x), step, zero, levels)
    if isinstance(result, Const):
        return Const(result.stored, result.name)
    return replace(result, coded=True)


def decode(b: Builder, x: Value, step: ArrayLike, zero: ArrayLike) -> Value:
    """`(x - zero) * step`."""
    step, zero = np.asarray(step), np.asarray(zero, np.int64)
    if isinstance(x, Const) and x.dtype is None and (np.isfinite(step) & (step > 0)).all():
        dtype = DType.holding(int(x.array.min()), int(x.array.max()))
        return Const(x.array, x.name, dtype, step, zero)
    if isinstance(x, Tensor) and x.coded:
        kind = x.node.type
        if (kind.step == x.spread(step)).all() and (kind.zero == x.spread(zero)).all():
            return replace(x, coded=False)
    return elementwise.scaled(b, elementwise.scaled(b, as_numbers(b, x), shift=-zero), step)


def as_numbers(b: Builder, x: Value) -> Value:
    """The codes themselves as a value, for an op that computes on them."""
    if not (isinstance(x, Tensor) and x.coded):
        return x
    node, kind = x.node, x.node.type
    if (kind.step != 1).any() or kind.zero.any():
        zero = Const(kind.zero, dtype=DType.holding(int(kind.zero.min()), int(kind.zero.max())))
        wide = DType.integer(kind.dtype.bits + 2, signed=True)
        dtype = kind.dtype if kind.zero.ndim < 2 else wide
        node = b.emit(ops.Add(), node, b.constant(zero, "zero"), role="codes", dtype=dtype)
    return replace(x, node=node, coded=False)


def clip(b: Builder, x: Tensor, lo: float, hi: float) -> Value:
    """Narrow the quantizer of `x`, as the Clip between a Q and a DQ does."""
    op, kind = x.node.op, x.node.type
    if not isinstance(op, ops.Quantize):
        return elementwise.clip(b, as_numbers(b, x), lo, hi)
    least, most = np.clip(op.stored_limits(x.node), lo, hi)
    levels = Levels(int(least), int(most))
    op = quantizer(levels.lo, levels.hi, op.rounding)
    return x.holding(b.emit(op, *x.node.inputs, dtype=levels.dtype, step=kind.step, zero=kind.zero))
