"""Intervals of integers, per channel: what range analysis computes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from qir.errors import GraphError
from qir.ir.arrays import Array, unbounded
from qir.ir.types import I64, DType


@dataclass(frozen=True, eq=False)
class Bounds:
    """The least and greatest value (zero point taken off) that any input can give a tensor.

    `Node.bounds` holds int64 vectors of length one or one per channel. Range rules compute on
    `exact()` copies, whose elements are Python integers.
    """

    lo: Array
    hi: Array

    @staticmethod
    def spanning(*arrays: Array) -> Bounds:
        return Bounds(reduce(np.minimum, arrays), reduce(np.maximum, arrays))

    @property
    def least(self) -> int:
        return int(self.lo.min())

    @property
    def greatest(self) -> int:
        return int(self.hi.max())

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.greatest)

    @property
    def dtype(self) -> DType:
        """The narrowest type that holds every value."""
        return DType.holding(self.least, self.greatest)

    @property
    def signed_bits(self) -> int:
        return DType.holding(min(self.least, -1), self.greatest).bits

    def exact(self) -> Bounds:
        return Bounds(unbounded(self.lo), unbounded(self.hi))

    def with_zero(self) -> Bounds:
        return Bounds(np.minimum(self.lo, 0), np.maximum(self.hi, 0))

    def per_channel(self) -> Bounds:
        """These bounds as int64 vectors, every axis but the last reduced."""
        if not I64.holds(self.least, self.greatest):
            raise GraphError(f"its values can need {self.signed_bits} bits, and 64 is the most")
        lo, hi = np.broadcast_arrays(np.atleast_1d(self.lo), np.atleast_1d(self.hi))
        others = tuple(range(lo.ndim - 1))
        return Bounds(lo.min(others).astype(np.int64), hi.max(others).astype(np.int64))

    def __add__(self, other: Bounds) -> Bounds:
        return Bounds(self.lo + other.lo, self.hi + other.hi)

    def __neg__(self) -> Bounds:
        return Bounds(-self.hi, -self.lo)

    def __mul__(self, other: Bounds) -> Bounds:
        return Bounds.spanning(*(a * b for a in (self.lo, self.hi) for b in (other.lo, other.hi)))
