"""Arithmetic on *pairs*: two vectors of 32-bit lanes, packed into one of 16-bit lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from qir.integer_forms import I16
from qir.ir import Array, Bounds, collapsed
from qir_backends.c.code import round_up, wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.rescaling import Rescaling
from qir_backends.c.vector.simd import Memory, Operand, Operation, Simd


class Pair(NamedTuple):
    at: Position  # of its first vector
    further: int  # channels from there to its second


# Given the places of some pairs, and each operand's pairs there, writes the result's.
PairEmitter: TypeAlias = Callable[..., list[str]]


class Step(NamedTuple):
    """An operation with a constant, which is per channel at most."""

    operation: Operation
    constant: Array


def pair_constant(simd: Simd, array: Array, pair: Pair) -> Operand:
    values, lanes = collapsed(wrapped(array, 16)).ravel(), simd.isa.lanes
    if values.size == 1:
        return simd.pattern(values)
    # Packing leaves four lanes of the first vector in each 128 bits, and then four of the second.
    first = np.arange(round_up(values.size, lanes)).reshape(-1, 4)
    table = values.take(np.hstack([first, first + pair.further]), mode="clip")
    return Memory(f"{simd.code.constant(table)} + 2 * {pair.at.c}", simd.isa.bytes)


def each(simd: Simd, operation: Operation, a: list[str], b: Iterable[Operand]) -> list[str]:
    return [simd.op(operation, *operands, 16) for operands in zip(a, b, strict=True)]


def in_steps(steps: list[Step]) -> PairEmitter:
    def emitter(simd: Simd, pairs: list[Pair], values: list[str]) -> list[str]:
        for operation, constant in steps:
            if operation != "add" or constant.any():
                operands = (pair_constant(simd, constant, pair) for pair in pairs)
                values = each(simd, operation, values, operands)
        return values

    return emitter


def clamp_steps(known: Bounds, limits: Bounds) -> list[Step]:
    lo, hi = (np.clip(end, I16.lo, I16.hi) for end in (limits.lo, limits.hi))
    raised = [Step("max", lo)] if (known.lo < limits.lo).any() else []
    return raised + ([Step("min", hi)] if (known.hi > limits.hi).any() else [])


def rescaled(rule: Rescaling, saturated: Callable[[Rescaling], Bounds]) -> PairEmitter:
    """A factor is a whole number and a fraction of 15 bits, which a rounded high multiply takes.
    `saturated` gives what the clamp at the end must reckon with."""
    demand(len(rule.operands) == 1 and rule.shift.max() <= 15)
    rule = rule.raised(15 + 0 * rule.shift)
    demand((rule.bias % 2**15 == 2**14).all())
    (known,), (multiplier,) = rule.operands, rule.multipliers
    before: list[Step] = []
    if rule.shifted.signed_bits > 16:  # lanes wrap, so the operand stops where the result saturates
        (needed,), shifted = rule.saturated().operands, rule.shifted
        too_low, too_high = shifted.lo < I16.lo, shifted.hi > I16.hi
        lo = np.where(np.where(multiplier < 0, too_high, too_low), needed.lo, known.lo)
        hi = np.where(np.where(multiplier < 0, too_low, too_high), needed.hi, known.hi)
        before, rule = clamp_steps(known, Bounds(lo, hi)), replace(rule, operands=[Bounds(lo, hi)])
        demand(rule.shifted.signed_bits <= 16)
    whole = np.where(abs(multiplier) < 2**15, 0, multiplier >> 15)
    by_fraction = in_steps([Step("mul_high_rounded", multiplier - (whole << 15))])
    after = [Step("add", rule.bias >> 15), *clamp_steps(saturated(rule), rule.limits)]

    def emitter(simd: Simd, pairs: list[Pair], values: list[str]) -> list[str]:
        values = in_steps(before)(simd, pairs, values)
        results = by_fraction(simd, pairs, values)
        if whole.any():
            results = each(
                simd, "add", results, in_steps([Step("mul", whole)])(simd, pairs, values)
            )
        return in_steps(after)(simd, pairs, results)

    return emitter
