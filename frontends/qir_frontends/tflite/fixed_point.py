"""TFLite's fixed-point arithmetic, in the IR's integer ops."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.integer_forms import Grid
from qir.ir import (
    I32,
    I64,
    Array,
    Form,
    Ints,
    Node,
    ShiftRounding,
    collapsed,
    round_real,
    shift_right,
)
from qir_frontends.builder import Builder, Const, Tensor, Value, overflow


@dataclass(frozen=True)
class Multiplier:
    """The factor `mantissa * 2**(exponent - 31)`."""

    mantissa: Ints
    exponent: Ints

    @staticmethod
    def of(factor: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.asarray(factor, np.float64))
        mantissa = np.asarray(round_real(fraction * 2.0**31, "half_away"), np.int64)
        carry = (np.abs(mantissa) == 2**31).astype(np.int64)
        counts = exponent + carry >= -31
        return Multiplier((mantissa >> carry) * counts, (exponent + carry) * counts)

    @property
    def short_mantissa(self) -> Ints:
        """With 15 fraction bits, for kernels that have no room for 31."""
        return np.asarray(np.minimum((self.mantissa + 2**15) >> 16, 2**15 - 1))


def step_of(x: Value) -> Array:
    return np.asarray(x.step if isinstance(x, Const) else x.node.type.step, np.float64)


def wide(step: ArrayLike) -> Grid:
    return Grid(I32, np.asarray(step, np.float64))


def exactly(b: Builder, value: Value, step: ArrayLike) -> Tensor:
    """Make the float ops that were just applied to integers the same ops in integers."""
    x = b.tensor(value)

    def convert(node: Node) -> None:  # as deep as the parts of one layer, and no deeper
        for operand in node.inputs:
            if operand.is_float:
                convert(operand)
        if node.is_float and node.op.form is Form.EXACT:
            b.graph.update(node, dtype=I64, step=step)
            if node.op.working_bounds(node).signed_bits <= 32:
                b.graph.update(node, dtype=I32)

    convert(x.node)
    return x


def rescaled(
    b: Builder,
    x: Tensor,
    grid: Grid,
    multiplier: ArrayLike = 1,
    shift: ArrayLike = 0,
    bias: ArrayLike = 0,
    rounding: ShiftRounding = "half_up",
) -> Tensor:
    """One rescale, which also does the adding if `x` is a sum. Arrays broadcast to its node."""
    times, by, plus = (np.asarray(a, np.int64) for a in (multiplier, shift, bias))
    used = int(np.bitwise_or.reduce(times | plus | 1 << by, axis=None))
    spare = (used & -used).bit_length() - 1  # low bits that are zero throughout
    times, by, plus = map(collapsed, map(np.asarray, (times >> spare, by - spare, plus >> spare)))
    signs = {"add": (1, 1), "sub": (1, -1)}.get(x.node.op.name, (1,))
    operands = x.node.inputs if len(signs) > 1 else (x.node,)
    multipliers = tuple(times * sign for sign in signs)
    op = ops.Rescale(multipliers, by, plus, rounding, lo=grid.lo, hi=grid.hi)
    return x.holding(b.emit(op, *operands, dtype=grid.dtype, step=grid.step, zero=grid.zero))


def multiplied(b: Builder, x: Tensor, factor: Multiplier, grid: Grid, left: int = 0) -> Tensor:
    """`(x << left) * factor`, rounded twice: the product to its high 32 bits with ties up, then
    the exponent's shift with ties away from zero."""
    if x.node.bounds.signed_bits > I32.bits:  # the kernel's sum wraps around
        wrapped = overflow.wrap_exactly(b, x.node, I32)
        b.graph.update(wrapped, step=x.node.type.step)
        x = x.holding(wrapped)
    first = 31 - left - np.maximum(factor.exponent, 0)
    second = np.maximum(-factor.exponent, 0)
    if not second.any() or x.node.bounds.least >= 0 or grid.limits[0] >= grid.zero:
        # With no negative result to round, one shift does the work of both.
        nudge = (1 << first >> 1) * (second > 0)
        return rescaled(b, x, grid, factor.mantissa, first + second, nudge)
    high = rescaled(b, x, wide(grid.step / 2.0**second), factor.mantissa, first)
    return rescaled(b, high, grid, shift=second, rounding="half_away")


def requantized_sums(b: Builder, sums: Tensor, step: Array, grid: Grid, *, is_long: bool) -> Tensor:
    """A layer's sums of products on `grid`. Kernels that sum in 64 bits have a short multiplier."""
    factor = Multiplier.of(sums.spread(step) / grid.step)
    if is_long:
        return rescaled(b, sums, grid, factor.short_mantissa, 15 - factor.exponent)
    return multiplied(b, sums, factor, grid)


def requantized(b: Builder, x: Tensor, grid: Grid) -> Tensor:
    """The same reals on another grid."""
    kind, (lo, hi), reach = x.node.type, grid.limits, x.node.bounds
    if not (kind.step == grid.step).all():
        return multiplied(b, x, Multiplier.of(kind.step / grid.step), grid)
    fits = lo <= reach.least + grid.zero and reach.greatest + grid.zero <= hi
    is_same = fits and kind.dtype == grid.dtype and (kind.zero == grid.zero).all()
    return x if is_same else rescaled(b, x, grid)


def averaged(b: Builder, sums: Tensor, counts: Array, grid: Grid) -> Tensor:
    """`sums / counts`, with a tie going away from the *stored* number 0.

    The reciprocal is a little too large: by enough to settle a tie, and to change nothing else.
    """
    shift = 2 * int(counts.max()).bit_length() + grid.dtype.bits
    reciprocal = (1 << shift) // counts + 1
    return rescaled(b, sums, grid, reciprocal, shift, grid.zero * (counts * reciprocal - 2**shift))


def hard_swish(values: Array, step: float, result_step: float) -> Array:
    """The results, in steps, of the 8-bit kernel, which works in 16 bits."""

    def short(x: Array) -> Array:
        return np.asarray(np.clip(x, -(2**15), 2**15 - 1))

    def times(x: Array, factor: Multiplier) -> Array:
        return shift_right(x * factor.short_mantissa, np.asarray(15), "half_up")

    fine, fine_step = values.astype(np.int64) << 7, np.float32(step) / np.float32(128)
    to_result = Multiplier.of(fine_step / np.float32(result_step))
    to_gate = Multiplier.of(fine_step / np.float32(3 / 2**15))
    if to_gate.exponent > 0:
        gate = short(times(short(fine << to_gate.exponent - 1), to_gate) << 1)
    else:
        gate = shift_right(times(fine, to_gate), -to_gate.exponent, "half_away")
    product = np.trunc(((gate + 2**15) >> 1) * times(fine, to_result) / 2**15)
    return round_real(product * 2.0**to_result.exponent, "half_away")


def exponentials(scale: float) -> Ints:
    """`exp(-i * scale)` for each byte `i`, with 31 fraction bits, as gemmlowp approximates it."""

    def times(a: ArrayLike, b: ArrayLike) -> Array:
        return shift_right(np.multiply(a, b), np.asarray(31), "half_up")

    def halved(a: Array, count: int) -> Array:
        return shift_right(a, np.asarray(count), "half_away")

    def fraction(real: float) -> int:
        return round(real * 2**31)

    factor = Multiplier.of(min(scale * 2**26, 2**31 - 1))
    gaps = np.arange(256)
    gaps = gaps[gaps <= (31 << 26) >> factor.exponent]  # the rest count as zero
    a = times(-gaps << factor.exponent, factor.mantissa)  # with 26 fraction bits
    # A Taylor series about -1/8 serves from -1/4 to 0. Each higher bit brings a constant factor.
    part = (a & 2**24 - 1) - 2**24
    x = (part << 5) + 2**28
    square = times(x, x)
    higher = times(halved(times(square, square), 2) + times(square, x), fraction(1 / 3))
    centre = fraction(np.exp(-1 / 8))
    powers = centre + times(centre, x + halved(higher + square, 1))
    for bit in range(24, 31):
        scaled = times(powers, fraction(np.exp(-(2.0 ** (bit - 26)))))
        powers = np.where((part - a) >> bit & 1, scaled, powers)
    return np.append(np.where(a == 0, I32.hi, powers), [0] * (len(gaps) < 256)).astype(np.int64)
