"""The ways to compute the shifted sum of a `Rescaling`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import cast

import numpy as np

from qir.ir import I32, Array, Bounds
from qir_backends.c.code import wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.vector.emitters import Emitter, clamp, in_turn, plus, with_constant
from qir_backends.c.vector.simd import Operation, Simd, Wide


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


def _totals(rule: Rescaling, simd: Simd, at: Position) -> Callable[..., Wide]:
    """In 64 bits, for which even and odd lanes are summed apart."""
    arrays = [*rule.multipliers, *[rule.bias] * bool(rule.bias.any())]
    constants = [[simd.elements(array, at, 64, half) for array in arrays] for half in (0, 1)]

    def apply(*operands: str) -> Wide:
        halves = []
        for is_odd, own in enumerate(constants):
            lanes = (
                simd.shift("shift_right_unsigned", x, 32, 64) if is_odd else x for x in operands
            )
            terms = [simd.op("mul_halves", x, m, 64) for x, m in zip(lanes, own, strict=False)]
            halves.append(reduce(partial(simd.op, "add", bits=64), terms + own[len(operands) :]))
        return Wide(*halves)

    return apply


def in_wide_lanes(rule: Rescaling) -> Emitter:
    """For a rule that neither shifts nor saturates, and whose result takes 64 bits."""
    total, factors = rule.total, (Bounds(m, m) for m in rule.multipliers)
    demand(all(x.signed_bits <= 32 for x in (*rule.operands, *factors)))
    demand(rule.limits.least <= total.least and total.greatest <= rule.limits.greatest)
    return cast(Emitter, partial(_totals, rule))


def _shifted(shift: Array, simd: Simd, at: Position) -> Callable[[Wide], str]:
    """The low 32 bits of totals that are shifted right. An even result is left in the low half of
    its 64 bits and an odd one in the high half, so that one blend joins them."""
    first = np.minimum(shift, 32)
    rest = with_constant("shift_right", shift - first, shift > 32)(simd, at)
    if first.min() == first.max():
        return lambda total: rest(simd.lanes_of(total, int(first.max())))
    down, up = (simd.elements(n, at, 64, half) for half, n in enumerate((first, 32 - first)))

    def apply(total: Wide) -> str:
        even = simd.op("shift_right_unsigned", total.even, down, 64)
        return rest(simd.odd_from(even, simd.op("shift_left", total.odd, up, 64)))

    return apply


def _in_whole_bytes(rule: Rescaling) -> Rescaling:
    """The same rule, if it can be at a shift that `Simd.lanes_of` takes fewer instructions for."""
    for least in (32, 24, 16):
        raised = rule.raised(np.maximum(rule.shift, least))
        fits = all(abs(m).max() < 2**31 for m in raised.multipliers)
        if fits and raised.total.signed_bits <= 64:
            return raised
    return rule


def sum_in_64_bits(rule: Rescaling) -> Emitter:
    """For a rule whose shifted total fits a lane."""
    rule = _in_whole_bytes(rule)

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        total, shifted = _totals(rule, simd, at), _shifted(rule.shift, simd, at)
        return lambda *operands: shifted(total(*operands))

    return emitter


def saturating(rule: Rescaling) -> Emitter:
    """For a shifted total that can outgrow a lane; the result is clamped."""
    (known, *others), near = rule.operands, rule.saturated()
    if not others and near.shifted.signed_bits <= 32:
        operand, result = clamp(known, near.operands[0]), clamp(near.shifted, rule.limits)
        return in_turn(operand, sum_in_64_bits(near), result)
    # It has outgrown the lane where the 32 bits above are not copies of its sign.
    clamped = clamp(Bounds(np.asarray(I32.lo), np.asarray(I32.hi)), rule.limits)

    def emitter(simd: Simd, at: Position) -> Callable[..., str]:
        total, within = _totals(rule, simd, at), clamped(simd, at)
        low, high = (_shifted(n, simd, at) for n in (rule.shift, np.minimum(rule.shift + 32, 63)))
        least, greatest = (simd.elements(end, at) for end in (rule.limits.lo, rule.limits.hi))

        def apply(*operands: str) -> str:
            sums = total(*operands)
            result, above = low(sums), high(sums)
            sign, result = simd.shift("shift_right", result, 31), within(result)
            for a, b, limit in ((sign, above, least), (above, sign, greatest)):
                change = simd.op("and", simd.op("greater", a, b), simd.op("xor", result, limit))
                result = simd.op("xor", result, change)
            return result

        return apply

    return emitter
