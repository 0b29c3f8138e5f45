"""Staircases of a few thresholds, computed by comparing with each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, Array, Node
from qir_backends.c.code import wrapped
from qir_backends.c.kernel import demand
from qir_backends.c.position import Position
from qir_backends.c.vector.emitters import Emitter
from qir_backends.c.vector.simd import Simd, Vector, Wide

_MOST_THRESHOLDS = 15


class Counting(NamedTuple):
    """A staircase in terms of comparisons, each of which gives -1 or 0.

    With `u` the sum of `end > x` over the `ends`, its level is `(u ^ flip) * scale + first`.
    """

    ends: list[Array]
    flip: Array  # -1 in the channels where the staircase falls, and 0 where it rises
    scale: int
    first: Array

    @staticmethod
    def of(node: Node) -> Counting:
        op = node.op
        demand(isinstance(op, ops.Staircase) and op.thresholds().shape[-1] <= _MOST_THRESHOLDS)
        assert isinstance(op, ops.Staircase)
        x, rising = node.inputs[0].bounds.exact(), op.sign > 0
        columns = np.atleast_2d(op.thresholds()).T.astype(object)
        # A falling staircase counts the t that -x reaches, which is when x is under 1 - t.
        ends = [np.clip(np.where(rising, t, 1 - t), x.lo, x.hi + 1) for t in columns]
        scale, base = (2, -1) if node.type.dtype == BIPOLAR else (1, op.base)
        # Rising, it has reached all its thresholds but -u. Falling, it has reached -u = ~u + 1.
        first = base + scale * np.where(rising, len(ends), 1)
        return Counting(ends, np.where(rising, 0, -1), scale, first)

    def emitter(self, offset: Array, bits: int) -> Emitter:
        """The levels less `first`, of an operand that is held plus `offset` in so many `bits`."""
        columns = [wrapped(end + offset, bits) for end in self.ends]

        def emitter(simd: Simd, at: Position) -> Callable[..., str]:
            halves = range(bits // 32)
            limits = [[simd.elements(t, at, bits, half) for half in halves] for t in columns]
            flips = simd.elements(self.flip, at) if self.flip.any() else None

            def apply(value: Vector) -> str:
                lanes = value if isinstance(value, Wide) else [value]
                counts = [simd.copy("{0}") for _ in lanes]
                for limit in limits:
                    for total, lane, end in zip(counts, lanes, limit, strict=True):
                        simd.count_down_if_greater(total, end, lane, bits)
                under = counts[0]
                if isinstance(value, Wide):
                    under = simd.odd_from(under, simd.shift("shift_left", counts[1], 32, 64))
                under = simd.op("xor", under, flips) if flips else under
                return simd.op("add", under, under) if self.scale == 2 else under

            return apply

        return emitter
