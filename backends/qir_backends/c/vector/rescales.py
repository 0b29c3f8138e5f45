"""The ways to compute the shifted sum of a `Rescaling`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qir.ir import Bounds
from qir_backends.c.code import wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.vector.emitters import Emitter, clamp, in_turn, plus, with_constant
from qir_backends.c.vector.simd import Operation, Simd


def in_top_byte(rule: Rescaling) -> Rescaling | None:
    """The same rule scaled up until its 8-bit result is the top byte of the sum, which spares the
    shift. Clamping the operand alone must then keep the result within its limits."""
    if len(rule.operands) > 1 or rule.shift.max() > 24 or rule.operands[0].signed_bits > 32:
        return None
    rule = rule.saturated()
    if (rule.shifted.lo < rule.limits.lo).any() or (rule.shifted.hi > rule.limits.hi).any():
        return None
    up = 24 - rule.shift
    return replace(
        rule, multipliers=[rule.multipliers[0] << up], bias=rule.bias << up, shift=0 * up
    )


def by_high_multiply(rule: Rescaling) -> Emitter | None:
    """One operand times a fraction of 31 bits, which needs no clamp before it. What is added to
    the product must be a whole number, or a whole number and a half."""
    rule = rule.raised(np.maximum(rule.shift, 31))
    (multiplier, *others), whole = rule.multipliers, rule.bias >> 31
    total = Bounds(rule.total.lo >> 31, rule.total.hi >> 31)
    if others or abs(multiplier).max() >= 2**31 or total.signed_bits > 32:
        return None
    operations: dict[int, Operation] = {0: "mul_high", 2**30: "mul_high_rounded"}
    for fraction, operation in operations.items():
        if ((rule.bias % 2**31 == fraction) | (multiplier == 0)).all():
            shift = with_constant("shift_right", rule.shift - 31, rule.shift > 31)
            return in_turn(with_constant(operation, multiplier), plus(whole), shift)
    return None


def sum_in_32_bits(rule: Rescaling, known: Sequence[Bounds]) -> Emitter:
    """For a rule whose total fits a lane once operands within `known` are clamped to its own."""
    clamps = [clamp(given, wanted) for given, wanted in zip(known, rule.operands, strict=True)]

    def total(simd: Simd, at: Position) -> Callable[..., str]:
        terms = [
            (clamped(simd, at), simd.elements(wrapped(m), at) if (m != 1).any() else None)
            for clamped, m in zip(clamps, rule.multipliers, strict=True)
        ]

        def apply(*operands: str) -> str:
            result = ""
            for (clamped, factor), operand in zip(terms, operands, strict=True):
                x = clamped(operand)
                if result:
                    result = (
                        simd.plus_product(result, x, factor)
                        if factor
                        else simd.op("add", result, x)
                    )
                else:
                    result = simd.op("mul", x, factor) if factor else x
            return result

        return apply

    def ties(simd: Simd, at: Position) -> Callable[..., str]:
        if rule.negative is None:
            return lambda x: x
        turn = simd.elements(rule.negative, at)
        return lambda x: simd.op("add", x, simd.op("greater", turn, x))

    return in_turn(
        total, plus(rule.bias), ties, with_constant("shift_right", rule.shift, rule.shift)
    )


def saturating(rule: Rescaling) -> Emitter:
    """For one operand whose shifted product can outgrow a lane; the result is clamped. Past the
    operands that give results within the limits, a comparison puts the limit in its place."""
    (x,), (multiplier,), (lo, hi) = (
        rule.operands,
        rule.multipliers,
        (rule.limits.lo, rule.limits.hi),
    )
    size, rising = np.maximum(abs(multiplier), 1), multiplier >= 0
    least = -((rule.bias - (lo << rule.shift)) // size)
    most = ((hi + 1 << rule.shift) - 1 - rule.bias) // size
    first, last = np.where(rising, least, -most), np.where(rising, most, -least)
    first, last = np.where(multiplier == 0, x.lo, first), np.where(multiplier == 0, x.hi, last)
    demand(((first <= x.hi) & (last >= x.lo)).all())
    ends = np.maximum(first, x.lo), np.minimum(last, x.hi)
    beyond, total = (np.where(rising, lo, hi), np.where(rising, hi, lo)), sum_in_64_bits(rule)

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        shifted = total(simd, at)
        first, last, below, above = (simd.elements(array, at) for array in (*ends, *beyond))

        def apply(x: str) -> str:
            result = shifted(x)
            for a, b, limit in ((first, x, below), (x, last, above)):
                change = simd.op("and", simd.op("greater", a, b), simd.op("xor", result, limit))
                result = simd.op("xor", result, change)
            return result

        return apply

    return emitter


def sum_in_64_bits(rule: Rescaling) -> Emitter:
    """Even and odd lanes are summed apart. Shifts then leave an even result in the low half of its
    64 bits and an odd one in the high half, so that one blend joins them."""
    first = np.minimum(rule.shift, 32)
    multipliers, bias = [wrapped(m, 64) for m in rule.multipliers], wrapped(rule.bias, 64)
    counts = wrapped(first, 64), wrapped(32 - first, 64)

    def joined(simd: Simd, at: Position) -> Callable[..., str]:
        constants = [
            [simd.elements(array, at, 64, half) for array in (bias, counts[half], *multipliers)]
            for half in (0, 1)
        ]

        def apply(*operands: str) -> str:
            halves = []
            for is_odd, (total, count, *factors) in enumerate(constants):
                for x, factor in zip(operands, factors, strict=True):
                    lanes = simd.shift("shift_right_unsigned", x, 32, 64) if is_odd else x
                    total = simd.op("add", total, simd.op("mul_halves", lanes, factor, 64), 64)
                halves.append(
                    simd.op("shift_left" if is_odd else "shift_right_unsigned", total, count, 64)
                )
            return simd.odd_from(*halves)

        return apply

    return in_turn(joined, with_constant("shift_right", rule.shift - first, rule.shift > 32))
