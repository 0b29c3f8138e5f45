"""Quantizers. A quantized value means reals, so nothing dequantizes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.errors import ModelError, UnsupportedError
from qir.ir import BIPOLAR, Array, DType, Rounding, round_real
from qir_frontends.builder import elementwise
from qir_frontends.builder.core import Builder
from qir_frontends.builder.idioms.rounding import (
    MAX_THRESHOLDS,
    boundaries,
    ignores_shift,
    quantizer,
)
from qir_frontends.builder.values import Const, Tensor, Value, checked_axis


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
    step, zero, kind = x.spread(step), x.spread(zero), x.node.type
    fits = not kind.is_float and levels.lo <= kind.dtype.lo and kind.dtype.hi <= levels.hi
    if fits and (kind.step == step).all() and (kind.zero == zero).all():
        return x  # it is on this grid already, as after a pool or a reshape in a QDQ model
    op = quantizer(levels.lo, levels.hi, rounding)
    return x.holding(b.emit(op, x.node, dtype=dtype, step=step, zero=zero))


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
    if (whole == zero).all():
        if isinstance(x, Const):
            return _stored(x, round_real(x.array / step + zero, rounding), step, whole, levels)
        if ignores_shift(rounding, whole):
            return quantize(b, x, step, whole, levels, rounding)
        if (
            levels.hi - levels.lo <= MAX_THRESHOLDS
            and not np.ptp(whole)
            and x.spread(step).ndim < 2
        ):
            at, strict = boundaries(levels.lo, levels.hi, rounding)
            offset = int(whole.flat[0])
            return _staircase(b, x, at - offset, strict, step, levels, step, offset)
    shifted = quantize(b, elementwise.scaled(b, x, shift=zero * step), step, 0, levels, rounding)
    return elementwise.scaled(b, shifted, shift=-zero * step)


def _staircase(
    b: Builder,
    x: Tensor,
    at: Array,
    strict: Array,
    unit: Array,
    levels: Levels,
    step: Array,
    zero: int = 0,
) -> Value:
    """Store one of `levels`, going up at each of `at`, which is in multiples of `unit`."""
    op = ops.Threshold(at * x.spread(unit)[..., None], strict, base=levels.lo - zero)
    return x.holding(b.emit(op, x.node, dtype=levels.dtype, step=x.spread(step), zero=zero))


def drop_bits(
    b: Builder,
    x: Value,
    unit: Array,
    zero: float,
    shift: int,
    levels: Levels,
    rounding: Rounding,
    step: Array,
) -> Value:
    """Round `x / unit + zero` to even, divide by `2**shift` with `rounding`, and clamp to `levels`,
    each of which means `step`. One threshold does both roundings."""
    if levels.hi - levels.lo >= 2**17 or shift < 0:
        raise UnsupportedError("it keeps over 16 bits, or adds bits")
    at, strict = boundaries(levels.lo, levels.hi, rounding)
    least = np.where(strict, np.floor(at * 2**shift) + 1, np.ceil(at * 2**shift))
    unit, step = _checked_step(unit), _checked_step(step)
    return _staircase(b, b.tensor(x), least - 0.5 - zero, least % 2 == 1, unit, levels, step)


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
