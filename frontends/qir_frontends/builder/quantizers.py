"""Quantizers and comparisons. A quantized value means reals, so nothing dequantizes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir.ir import BIPOLAR, Array, DType
from qir.ir.arrays import broadcasts_to
from qir.ir.rounding import Rounding, round_real
from qir_frontends.builder import elementwise
from qir_frontends.builder.core import Builder
from qir_frontends.builder.elementwise import Operand
from qir_frontends.builder.idioms.rounding import MAX_THRESHOLDS, boundaries
from qir_frontends.builder.values import Const, Tensor, Value, checked_axis, checked_size, const

_BIT = DType("u", 1)


@dataclass(frozen=True)
class Levels:
    """The integers that a quantizer stores, from `lo` to `hi`."""

    lo: int
    hi: int

    @staticmethod
    def of(bits: int, *, signed: bool, narrow: bool = False) -> "Levels":
        if not 1 <= bits <= 32:
            raise UnsupportedError(f"it has {bits} bits, and 1 to 32 are covered")
        dtype = DType.integer(bits, signed=signed)
        return Levels(dtype.lo + (narrow and signed), dtype.hi - (narrow and not signed))

    @property
    def dtype(self) -> DType:
        return DType.holding(self.lo, self.hi)


def _checked_step(step: ArrayLike) -> Array:
    array = np.asarray(step)
    if not (np.isfinite(array) & (array > 0)).all():
        raise ModelError("its scale must be positive and finite")
    return array


def quantize(
    b: Builder,
    x: Value,
    step: ArrayLike,
    zero: ArrayLike,
    levels: Levels,
    rounding: Rounding = "half_even",
) -> Value:
    """Store `round(x / step) + zero`, clamped. `step` and `zero` broadcast to `x`."""
    step, zero, dtype = _checked_step(step), np.asarray(zero, np.int64), levels.dtype
    if isinstance(x, Const):
        whole = round_real(x.array / step, rounding).astype(np.float64) + zero
        return _stored(x, whole, step, zero, levels)
    op = ops.Quantize(
        rounding,
        lo=None if levels.lo == dtype.lo else levels.lo,
        hi=None if levels.hi == dtype.hi else levels.hi,
    )
    return x.holding(b.emit(op, x.node, dtype=dtype, step=x.spread(step), zero=x.spread(zero)))


def _stored(x: Const, whole: Array, step: Array, zero: Array, levels: Levels) -> Const:
    if np.isnan(whole).any():
        raise ModelError("its input holds NaN")
    stored = np.clip(whole, levels.lo, levels.hi).astype(levels.dtype.storage)
    step, zero = (a.reshape(()) if a.size == 1 else a for a in (step, zero))
    return Const(np.asarray(stored), x.name, levels.dtype, step, zero)


def quantize_shifted(
    b: Builder, x: Value, step: ArrayLike, zero: ArrayLike, levels: Levels, rounding: Rounding
) -> Value:
    """Store `round(x / step + zero)`, clamped, as QONNX and Brevitas do. The zero point, which
    need not be whole, then has a say in how ties go."""
    step, zero = _checked_step(step), np.asarray(zero, np.float32)
    whole = np.rint(zero).astype(np.int64)
    if (whole != zero).any():
        shifted = elementwise.scaled(b, x, shift=zero * step)
        return elementwise.scaled(
            b, quantize(b, shifted, step, 0, levels, rounding), 1, -zero * step
        )
    if isinstance(x, Const):
        return _stored(x, round_real(x.array / step + zero, rounding), step, whole, levels)
    period = {"half_even": 2, "floor": 1, "ceil": 1, "half_up": 1}.get(rounding)
    if not (whole % period if period else whole).any():
        return quantize(b, x, step, whole, levels, rounding)
    steps = x.spread(step)
    if levels.hi - levels.lo > MAX_THRESHOLDS or np.ptp(whole) or steps.ndim > 1:
        shifted = elementwise.scaled(b, x, shift=zero * step)
        return elementwise.scaled(
            b, quantize(b, shifted, step, 0, levels, rounding), 1, -zero * step
        )
    offset = int(whole.flat[0])
    at, strict = boundaries(levels.lo, levels.hi, rounding)
    op = ops.Threshold((at - offset) * steps[..., None], strict, base=levels.lo - offset)
    return x.holding(b.emit(op, x.node, dtype=levels.dtype, step=steps, zero=offset))


def bipolar(b: Builder, x: Value, step: ArrayLike = 1.0) -> Value:
    """`step` where `x` is at least 0, and `-step` elsewhere."""
    if (np.asarray(step) <= 0).any():
        return elementwise.scaled(b, bipolar(b, x), step)
    step = _checked_step(step)
    if isinstance(x, Const):
        signs = np.where(x.array >= 0, np.int8(1), np.int8(-1))
        return Const(signs, x.name, BIPOLAR, step.reshape(()) if step.size == 1 else step)
    return x.holding(b.emit(ops.Threshold(np.zeros(1)), x.node, dtype=BIPOLAR, step=x.spread(step)))


def count_thresholds(b: Builder, value: Value, thresholds: Array, axis: int) -> Value:
    """How many of `thresholds`, [channels or 1, count], each element reaches."""
    x, at = b.tensor(value), np.sort(thresholds, -1)
    dtype = DType.holding(0, at.shape[-1])
    if len(at) == 1:
        return x.holding(b.emit(ops.Threshold(at[0]), x.node, dtype=dtype))
    axis = checked_axis(axis, x.rank)
    x.leave_batch(axis)
    layout = (*(i for i in x.layout if i != axis), axis)
    return x.laid_out(b.emit(ops.Threshold(at), b.arranged(x, layout, 1), dtype=dtype), layout)


def greater(b: Builder, left: Operand, right: Operand, *, strict: bool = True) -> Value:
    """1 where `left` exceeds `right` or, unless `strict`, equals it; else 0."""
    x, y, sign = const(left), const(right), 1
    if isinstance(x, Const) and isinstance(y, Const):
        checked_size(np.broadcast_shapes(x.shape, y.shape))
        return Const(np.asarray(x.array > y.array if strict else x.array >= y.array), x.name)
    if isinstance(x, Const):
        x, y, sign = y, x, -1
    if isinstance(x, Tensor) and isinstance(y, Const) and broadcasts_to(y.shape, x.shape):
        at = x.spread(y.array).astype(np.float64)
        if at.ndim <= 1:
            op = ops.Threshold(sign * at[..., None], np.asarray(strict), sign=np.asarray(sign))
            return x.holding(b.emit(op, x.node, dtype=_BIT))
    return greater(b, elementwise.sub(b, left, right), 0.0, strict=strict)


def logical_not(b: Builder, x: Value) -> Value:
    return Const(np.asarray(x.array == 0)) if isinstance(x, Const) else elementwise.sub(b, 1.0, x)


def equal(b: Builder, x: Operand, y: Operand) -> Value:
    return elementwise.mul(b, greater(b, x, y, strict=False), greater(b, y, x, strict=False))


def logical_or(b: Builder, x: Value, y: Value) -> Value:
    return logical_not(b, elementwise.mul(b, logical_not(b, x), logical_not(b, y)))


def sign(b: Builder, x: Value) -> Value:
    if isinstance(x, Const):
        return Const(np.asarray(np.sign(x.array)), x.name)
    op = ops.Threshold(np.zeros(2), np.array([False, True]), base=-1)
    return x.holding(b.emit(op, x.node, dtype=DType("i", 2)))


def truncate(b: Builder, x: Value) -> Value:
    """Round towards zero."""
    if isinstance(x, Const):
        return Const(np.asarray(np.trunc(x.array)), x.name)
    if not x.node.is_float and (x.node.type.step % 1 == 0).all():
        return x
    if isinstance(x.node.op, ops.Round | ops.Floor | ops.Ceil):
        return x
    below = elementwise.apply(b, ops.Floor(), elementwise.clip(b, x, lo=0.0))
    return elementwise.add(
        b, below, elementwise.apply(b, ops.Ceil(), elementwise.clip(b, x, hi=0.0))
    )


def where(b: Builder, condition: Value, chosen: Operand, other: Operand) -> Value:
    values = [condition, const(chosen), const(other)]
    known = [v for v in values if isinstance(v, Const)]
    if len(known) == 3:
        checked_size(np.broadcast_shapes(*(v.shape for v in known)))
        return Const(np.where(*(v.array for v in known)), condition.name)  # type: ignore[union-attr]
    if not all(np.isfinite(v.array).all() for v in known):
        raise UnsupportedError("it selects an infinite value")
    return elementwise.add(
        b,
        elementwise.mul(b, condition, chosen),
        elementwise.mul(b, logical_not(b, condition), other),
    )
