"""A real tensor, written in terms of integer ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qir.ir import Array, Floats, Node, Shape
from qir.ir.arrays import collapsed
from qir.ir.node import default


def _tidy(array: ArrayLike) -> Floats:
    return collapsed(np.asarray(array, np.float64))


@dataclass(frozen=True, eq=False)
class Affine:
    """`clip(sum(values of node * coefficient) + offset, lo, hi)`, every array broadcasting to
    `shape`.

    Scales, shifts, sums and clamps pile up here at no cost and with no rounding, until one
    rescale applies them all.
    """

    shape: Shape
    terms: tuple[tuple[Node, Floats], ...] = ()
    offset: Floats = default(np.zeros(()))
    lo: Floats = default(np.full((), -np.inf))
    hi: Floats = default(np.full((), np.inf))

    @staticmethod
    def of(node: Node, coefficient: ArrayLike | None = None) -> Affine:
        """What an integer node means, or else its values times `coefficient`."""
        factor = node.type.step if coefficient is None else _tidy(coefficient)
        return Affine(np.broadcast_shapes(node.shape, factor.shape), ((node, factor),))

    @property
    def is_clipped(self) -> bool:
        return bool(np.isfinite(self.lo).any() or np.isfinite(self.hi).any())

    @property
    def single(self) -> tuple[Node, Floats] | None:
        """The only term, if there is just one and it has the full shape."""
        if len(self.terms) == 1 and self.terms[0][0].shape == self.shape:
            return self.terms[0]
        return None

    @property
    def proportional(self) -> tuple[Node, Floats] | None:
        """The only term, if there is nothing else at all."""
        return None if self.is_clipped or self.offset.any() else self.single

    def is_meaning_of(self, node: Node) -> bool:
        """Whether this is just what the integer `node` means."""
        term = self.proportional
        return bool(term and term[0] is node and np.array_equal(term[1], node.type.step))

    @property
    def arrays(self) -> list[Floats]:
        return [*(coefficient for _, coefficient in self.terms), self.offset, self.lo, self.hi]

    def varies_along(self, axes: Shape) -> bool:
        """Whether anything but the integers differs along any of `axes`."""
        rank = len(self.shape)
        return any(a.ndim >= rank - i and a.shape[i - rank] > 1 for a in self.arrays for i in axes)

    def scaled(self, factor: Array) -> Affine:
        with np.errstate(invalid="ignore"):  # no limit, times zero
            ends = self.lo * factor, self.hi * factor
        return Affine(
            np.broadcast_shapes(self.shape, factor.shape),
            tuple((node, _tidy(coefficient * factor)) for node, coefficient in self.terms),
            _tidy(self.offset * factor),
            _tidy(np.where(factor == 0, -np.inf, np.minimum(*ends))),
            _tidy(np.where(factor == 0, np.inf, np.maximum(*ends))),
        )

    def shifted(self, amount: Array) -> Affine:
        shape = np.broadcast_shapes(self.shape, amount.shape)
        return Affine(shape, self.terms, *(_tidy(a + amount) for a in self.arrays[-3:]))

    def clipped(self, lo: ArrayLike, hi: ArrayLike) -> Affine:
        ends = [_tidy(np.minimum(np.maximum(end, lo), hi)) for end in (self.lo, self.hi)]
        shape = np.broadcast_shapes(self.shape, np.shape(lo), np.shape(hi))
        return Affine(shape, self.terms, self.offset, *ends)

    def unclipped(self) -> Affine:
        return Affine(self.shape, self.terms, self.offset)

    def plus(self, other: Affine) -> Affine:
        """The sum of two that are not clipped."""
        terms = dict(self.terms)
        for node, coefficient in other.terms:
            terms[node] = _tidy(terms.get(node, 0.0) + coefficient)
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Affine(shape, tuple(terms.items()), _tidy(self.offset + other.offset))

    def with_integers(self, node: Node) -> Affine:
        """The same function of another integer tensor."""
        return Affine(node.shape, ((node, self.terms[0][1]),), *self.arrays[-3:])

    def extremes(self) -> tuple[float, float]:
        """The least and greatest real that any input can make this."""
        lo, hi = self.ends()
        return float(lo.min()), float(hi.max())

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.extremes()))

    def ends(self) -> tuple[Floats, Floats]:
        """As `extremes`, for each element, in arrays that broadcast to the shape."""
        lo = hi = self.offset
        for node, coefficient in self.terms:
            ends = node.bounds.lo * coefficient, node.bounds.hi * coefficient
            lo, hi = lo + np.minimum(*ends), hi + np.maximum(*ends)
        return np.clip(lo, self.lo, self.hi), np.clip(hi, self.lo, self.hi)
