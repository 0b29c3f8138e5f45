"""Finds the thresholds of any monotone function that ends in a quantizer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qir.ir import BIPOLAR, Array, Bounds, Ints, Node, collapsed
from qir.ops import IntThreshold, Staircase, Threshold

# From float64 [points, channels] to the same, never both rising and falling within a channel.
Monotone = Callable[[Array], Array]

MAX_THRESHOLDS = 255
_LARGEST_FLOAT = np.asarray(np.finfo(np.float32).max, np.float64).view(np.int64)


@dataclass(frozen=True, eq=False)
class Domain:
    """The values that a tensor can take, numbered in order from `lo` to `hi` in each channel.

    An integer is its own number. A float's number is its bits, negated if it is negative.
    """

    lo: Ints
    hi: Ints
    is_float: bool

    @staticmethod
    def of(node: Node) -> "Domain":
        ends = Bounds(-_LARGEST_FLOAT, _LARGEST_FLOAT) if node.is_float else node.bounds
        lo, hi = (np.broadcast_to(end, node.type.channels) for end in (ends.lo, ends.hi))
        return Domain(lo, hi, node.is_float)

    def values(self, numbers: Ints) -> Array:
        if self.is_float:
            return np.asarray(np.copysign(np.abs(numbers).view(np.float64), numbers))
        return numbers.astype(np.float64)

    def direction(self, function: Monotone) -> Ints:
        """For each channel, -1 if `function` falls, and otherwise 1."""
        first, last = function(self.values(np.stack([self.lo, self.hi])))
        return np.where(last < first, -1, 1)


def foldable(quantizer: Node) -> bool:
    """Whether one list of thresholds per channel, of a sensible length, can stand for it."""
    levels = quantizer.bounds.greatest - quantizer.bounds.least
    few = levels <= MAX_THRESHOLDS or isinstance(quantizer.op, Threshold)
    return few and quantizer.type.zero.ndim == 0 and quantizer.type.step.ndim <= 1


def staircase(function: Monotone, domain: Domain, quantizer: Node, sign: Ints) -> Staircase:
    """The op that maps `sign * x` to `function(x)`, which is a value of `quantizer`."""
    direction = domain.direction(function)
    lo, hi = np.where(direction > 0, [domain.lo, domain.hi], [-domain.hi, -domain.lo])
    ends = function(domain.values(np.stack([domain.lo, domain.hi])))
    base, top = int(ends.min()), int(ends.max())
    if quantizer.type.dtype == BIPOLAR:
        base, top = 0, 1
    elif base == top:  # nothing ever changes, but the op needs a threshold
        base, top = (base, top + 1) if top < quantizer.bounds.greatest else (base - 1, top)
    levels = np.arange(base + 1, top + 1)[:, None]

    # Each threshold is the least number that reaches its level, or one past the end.
    lo, hi = np.tile(lo, (len(levels), 1)), np.tile(hi + 1, (len(levels), 1))
    never = hi
    while (searching := lo < hi).any():
        middle = (lo >> 1) + (hi >> 1) + (lo & hi & 1)
        reached = function(domain.values(direction * middle)) >= levels
        hi = np.where(searching & reached, middle, hi)
        lo = np.where(searching & ~reached, middle + 1, lo)

    sign = collapsed(direction * sign)
    at = domain.values(lo) if domain.is_float else lo
    if domain.is_float:
        at = np.where(lo == never, np.inf, np.where(lo == -_LARGEST_FLOAT, -np.inf, at))
    at = at.T[0] if (at == at[:, :1]).all() else at.T
    return (Threshold if domain.is_float else IntThreshold)(at, sign=sign, base=base)
