"""What every target needs to know of a `rescale`: its constants, and whether 32 bits suffice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qir.ir import I32, Array, Bounds, Node, rounding_term, unbounded
from qir.ops import Rescale


@dataclass(frozen=True)
class Rescaling:
    """`clamp((sum of x[i] * multipliers[i] + bias) >> shift, limits)`, in Python integers that
    broadcast to the result. The rounding term is in the bias; ties to even are the caller's."""

    operands: list[Bounds]
    multipliers: list[Array]
    bias: Array
    shift: Array
    limits: Bounds
    clamped: int | None = None  # an operand that must first be clamped to its entry in `operands`
    negative: Array | None = None  # to round ties away from zero, take 1 off any total under this

    @staticmethod
    def of(node: Node, offsets: Sequence[Array], result_offset: Array) -> Rescaling:
        """For operands that are held as their values plus `offsets`, and likewise the result."""
        op = node.op
        assert isinstance(op, Rescale)
        shift, lift = unbounded(op.shift), unbounded(result_offset)
        multipliers = [unbounded(m) for m in op.multipliers]
        bias = op.bias + rounding_term(shift, op.rounding)
        # A channel that can take only one value may have constants of any size: drop them.
        if (fixed := node.bounds.lo == node.bounds.hi).any():
            multipliers = [np.where(fixed, 0, m) for m in multipliers]
            shift = np.where(fixed, shift.min(), shift)
            bias = np.where(fixed, (unbounded(node.bounds.lo) << shift) + (1 << shift >> 1), bias)
        bias = bias + (lift << shift)
        operands = []
        for x, offset, multiplier in zip(node.inputs, offsets, multipliers, strict=True):
            operands.append(x.bounds.exact() + Bounds(offset, offset))
            bias = bias - offset * multiplier
        limits = op.limits(node).exact() + Bounds(lift, lift)
        rule = Rescaling(operands, multipliers, bias, shift, limits)
        if op.rounding != "half_away":
            return rule
        turn = (lift << shift) + rounding_term(shift, op.rounding)
        return replace(rule, negative=np.where(fixed | (shift == 0), rule.total.lo, turn))

    @property
    def products(self) -> list[Bounds]:
        return [x * Bounds(m, m) for x, m in zip(self.operands, self.multipliers, strict=True)]

    @property
    def total(self) -> Bounds:
        return sum(self.products, Bounds(self.bias, self.bias))

    @property
    def shifted(self) -> Bounds:
        """The range of the result before it is clamped."""
        total = self.total
        lowest = total.lo if self.negative is None else total.lo - (total.lo < self.negative)
        return Bounds(lowest >> self.shift, total.hi >> self.shift)

    def in_32_bits(self) -> Rescaling | None:
        """The same function with a total that fits 32 bits, so that wrapping sums are exact."""
        if max(x.signed_bits for x in self.operands) > 32 or self.shift.max() > 31:
            return None
        if self.negative is not None:  # clamping an operand could make a tie of the extremes
            total = self.total
            return self if _fits(Bounds.spanning(total.lo - 1, total.hi, self.negative)) else None
        narrow = self if _fits(self.total) else self.saturated()
        return narrow if _fits(narrow.total) else None

    def raised(self, shift: Array) -> Rescaling:
        """The same function at a `shift` that is no smaller."""
        up = shift - self.shift
        return replace(
            self,
            multipliers=[m << up for m in self.multipliers],
            bias=self.bias << up,
            shift=self.shift + up,
            negative=None if self.negative is None else self.negative << up,
        )

    def saturated(self) -> Rescaling:
        """With the widest operand clamped to where the result saturates whatever the others are."""
        products = self.products
        widest = max(range(len(products)), key=lambda i: products[i].magnitude)
        rest = sum(products[:widest] + products[widest + 1 :], Bounds(self.bias, self.bias))
        x, multiplier = self.operands[widest], self.multipliers[widest]
        size, sign = np.maximum(abs(multiplier), 1), np.where(multiplier < 0, -1, 1)
        low = ((self.limits.lo + 1 << self.shift) - 1 - rest.hi) // size
        high = np.maximum(-((rest.lo - (self.limits.hi << self.shift)) // size), low)
        ends = (np.minimum(np.maximum(end * sign, x.lo), x.hi) for end in (low, high))
        operands = [*self.operands[:widest], Bounds.spanning(*ends), *self.operands[widest + 1 :]]
        return replace(self, operands=operands, clamped=widest)


def _fits(bounds: Bounds) -> bool:
    return I32.holds(bounds.least, bounds.greatest)
