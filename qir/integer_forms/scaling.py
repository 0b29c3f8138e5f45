"""From real factors to the integer multipliers and shift of a rescale."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from qir.errors import UnsupportedError
from qir.integer_forms.affine import Affine
from qir.ir import Array, Bounds, DType, Floats, Graph, Ints, Node, Trait
from qir.ir.arrays import collapsed
from qir.ir.node import default
from qir.ir.rounding import ShiftRounding, round_real, rounding_term
from qir.ops import Maximum, Minimum, Rescale, Reshape
from qir.ops.quantizers import Saturating

_SUM_BITS, _MULTIPLIER_BITS = 62, 31
_LEAST_SUM_PRECISION = 12  # bits below full scale to which a sum of several operands is right
_LANE_BITS = 30  # a clamped sum this narrow can be rescaled in 32-bit vector lanes
_WIDEST_OPERAND = 40  # wider ones leave too few bits for a multiplier
_WIDEST_FROM_A_LANE = 22  # of a result that leaves 8 finer bits in an operand of 32
_FINEST_BITS = 20  # below a step of the result, that are worth keeping of an operand


@dataclass(frozen=True, eq=False)
class Grid:
    """The integers that a result may take, and what they mean. `lo` and `hi` are as stored."""

    dtype: DType
    step: Floats
    zero: Ints = default(np.zeros((), np.int64))
    lo: int | None = None
    hi: int | None = None
    rounding: ShiftRounding = "half_up"

    @staticmethod
    def of(node: Node) -> Grid:
        """The grid of an integer node, or of a quantizer."""
        grid = Grid(node.type.dtype, node.type.step, node.type.zero)
        if isinstance(node.op, Saturating):
            return replace(grid, lo=node.op.lo, hi=node.op.hi)
        return grid

    @property
    def limits(self) -> tuple[int, int]:
        return (
            self.dtype.lo if self.lo is None else self.lo,
            self.dtype.hi if self.hi is None else self.hi,
        )

    def stored(self, reals: Array) -> Ints:
        """The nearest stored integers to `reals`."""
        whole = round_real(np.clip(reals / self.step, -(2.0**62), 2.0**62), self.rounding)
        return np.asarray(np.clip(np.asarray(whole).astype(np.int64) + self.zero, *self.limits))


def add_rescale(
    graph: Graph,
    value: Affine,
    grid: Grid,
    name: str,
    tolerance: float | None = None,
    most_shift: int = _SUM_BITS,
) -> Node:
    """Put `value` on `grid` with one rounding.

    Multipliers get 31 bits, unless `most_shift` leaves them fewer, or a `tolerance`, in steps at
    full scale, lets them be shorter. Short ones are faster on vector units, and smaller in flash.
    """
    if not all(np.isfinite(array).all() for array in value.arrays[:-2]):
        raise UnsupportedError(f"{name!r} scales by infinity or NaN, which integers cannot")
    lo, hi = grid.stored(value.lo), grid.stored(value.hi)
    grid = replace(grid, lo=int(lo.min()), hi=int(hi.max()))
    in_steps = value.unclipped().scaled(1 / grid.step)
    count = len(in_steps.terms)
    in_lanes = tolerance is not None and count == 1 and grid.dtype.bits <= _WIDEST_FROM_A_LANE
    terms = [_narrowed(graph, in_steps, i, grid, name, in_lanes) for i in range(count)]
    op = _fit(terms, in_steps.offset, grid, tolerance, most_shift)
    operands = [_with_rank(graph, node, len(value.shape)) for node, _ in terms]
    # The full shape may have come from a constant alone, which has since been collapsed.
    if op.infer(*(x.type for x in operands)).shape != value.shape:
        op = replace(op, bias=np.broadcast_to(op.bias, value.shape))
    node = graph.add(op, *operands, name=name, dtype=grid.dtype, step=grid.step, zero=grid.zero)
    # A rescale has one clamp for all channels. What is left of per-channel ones comes after it.
    for clamp, limit in ((Maximum(), lo - grid.zero), (Minimum(), hi - grid.zero)):
        reach = node.bounds
        if (reach.lo < limit if isinstance(clamp, Maximum) else reach.hi > limit).any():
            graph.rename(node, f"{name}.unclamped")
            limits = graph.constant(limit, f"{name}.limit", Bounds(limit, limit).dtype)
            node = graph.add(
                clamp, node, limits, name=name, dtype=grid.dtype, step=grid.step, zero=grid.zero
            )
    return node


def _with_rank(graph: Graph, node: Node, rank: int) -> Node:
    if len(node.shape) == rank:
        return node
    return graph.add(Reshape((1,) * (rank - len(node.shape)) + node.shape), node)


def _magnitudes(node: Node) -> Floats:
    bounds = node.bounds
    return collapsed(np.maximum(-bounds.lo.astype(np.float64), bounds.hi))


def _narrowed(
    graph: Graph, in_steps: Affine, term: int, grid: Grid, name: str, in_lanes: bool
) -> tuple[Node, Floats]:
    """Drop the low bits of a very wide operand, which lie far below a step of the result. Vectors
    are much faster if what is left is `in_lanes` of 32 bits."""
    node, ratio = in_steps.terms[term]
    bits = max(_WIDEST_OPERAND, grid.dtype.bits + 1)
    only_shifts = ratio.size == 1 and np.frexp(np.abs(ratio))[0] == 0.5
    if node.bounds.signed_bits <= max(bits, (_SUM_BITS - 2) * only_shifts):
        return node, ratio
    bits = 32 if in_lanes else bits
    # It may saturate, but only beyond where the result does, whatever the rest of the sum takes
    # away from it.
    rest = replace(in_steps, terms=in_steps.terms[:term] + in_steps.terms[term + 1 :])
    (least, most), (lo, hi) = Affine.of(node, ratio).extremes(), rest.extremes()
    reach = 2.0**grid.dtype.bits
    reach = max(min(most, reach - lo), min(-least, reach + hi), 1)
    finer = min(bits - 1 - math.frexp(reach)[1], _FINEST_BITS)
    per_channel = np.abs(np.atleast_1d(ratio))
    per_channel = per_channel.max(tuple(range(per_channel.ndim - 1)))
    if per_channel.size > node.type.channels:
        per_channel = per_channel.max()
    # Each unit of the narrowed operand is at least 2**-finer steps.
    shift = np.clip(1 - np.frexp(per_channel)[1] - finer, 0, node.bounds.signed_bits - bits)
    shift = collapsed(shift)
    op, step = Rescale((np.asarray(1),), shift), node.type.step * 2.0**shift
    dtype = DType.integer(bits, signed=True)
    return graph.add(op, node, name=f"{name}.high", dtype=dtype, step=step), ratio * 2.0**shift


def _fit(
    terms: list[tuple[Node, Floats]], offset: Floats, grid: Grid, tolerance: float | None, most: int
) -> Rescale:
    """The rescale for `sum(node * ratio) + offset`, which is in steps of `grid`."""
    total = _Sum.of(terms, offset, grid)
    shift, offset = total.finest_shift(minds_fine_terms=tolerance is None), total.offset
    if tolerance is not None:
        shift = np.minimum(shift, total.short_shift(grid, tolerance))
        if (np.abs(offset) < tolerance / 8).all():
            offset = np.zeros(())
    # One shift per channel at most: factors that vary by position share theirs.
    shift = np.atleast_1d(np.clip(shift, 0, most)).astype(np.int64)
    shift = shift.min(tuple(range(shift.ndim - 1)))
    *multipliers, bias = (np.rint(x * 2.0**shift).astype(np.int64) for x in (*total.ratios, offset))
    if tolerance is not None and len(terms) == 1 and terms[0][0].has(Trait.WEIGHTED):
        bias = _in_whole_multipliers(bias, multipliers[0], shift, grid, tolerance)
    return _in_lowest_terms(multipliers, shift, bias, grid)


class _Sum(NamedTuple):
    """What a rescale adds up, in steps of its result."""

    sizes: list[Floats]  # of each operand's integers
    ratios: list[Floats]
    spans: list[Floats]  # the most that each term can be
    offset: Floats
    reach: Floats  # where the result saturates
    varies: Array  # whether the result can take more than one value

    @staticmethod
    def of(terms: list[tuple[Node, Floats]], offset: Floats, grid: Grid) -> _Sum:
        lo, hi = grid.limits
        reach = np.maximum(np.abs(lo - grid.zero), np.abs(hi - grid.zero)).astype(np.float64) + 1
        sizes = [_magnitudes(node) for node, _ in terms]
        # A factor or an offset beyond these saturates the result just the same. One level of a
        # narrow operand can span all of a 32-bit result, so its factor may need more than 31 bits.
        steepest = [np.maximum(2.0 ** (_SUM_BITS - 4) / (x + 1), 2.0**31 - 1) for x in sizes]
        ratios = [np.clip(ratio, -s, s) for (_, ratio), s in zip(terms, steepest, strict=True)]
        spans = [np.abs(ratio) * size for ratio, size in zip(ratios, sizes, strict=True)]
        limit = sum(spans) + reach
        total = Bounds(offset, offset)
        for node, ratio in terms:
            total += node.bounds * Bounds(ratio, ratio)
        least, most = (np.clip(np.rint(x + grid.zero), lo, hi) for x in (total.lo, total.hi))
        return _Sum(sizes, ratios, spans, np.clip(offset, -limit, limit), reach, least < most)

    @property
    def magnitude(self) -> Floats:
        return np.asarray(sum(self.spans) + np.abs(self.offset))

    def finest_shift(self, *, minds_fine_terms: bool) -> Ints:
        """The shift that gives multipliers all their bits, as far as the sum fits 64."""
        largest = reduce(np.maximum, map(np.abs, self.ratios))
        shift = _MULTIPLIER_BITS - np.frexp(largest * (1 + 2.0 ** (1 - _MULTIPLIER_BITS)))[1]
        if minds_fine_terms and len(self.ratios) > 1:
            # Beside a coarse operand, a very fine one would be left a multiplier of a bit or two.
            fine = np.frexp(sum(self.sizes) / self.reach)[1] + _LEAST_SUM_PRECISION
            shift = np.maximum(shift, fine)
        return np.asarray(np.minimum(shift, _SUM_BITS - np.frexp(self.magnitude + 1)[1]))

    def short_shift(self, grid: Grid, tolerance: float) -> Ints:
        """A shift that errs by at most `tolerance`, and suits 32-bit lanes if it can."""
        # Rounding a multiplier errs by half the operand, which matters only until it saturates.
        with np.errstate(divide="ignore", over="ignore"):
            unsaturated = [(self.reach + np.abs(self.offset)) / np.abs(x) for x in self.ratios]
        needed = np.frexp(sum(map(np.minimum, self.sizes, unsaturated)) / 2 / tolerance)[1]
        # Only the widest operand is clamped, so the sum also spans what the others can add.
        lo, hi = grid.limits
        others = int(np.max(sum(self.spans) - reduce(np.maximum, self.spans)))
        preferred = min(_LANE_BITS - (hi - lo + others).bit_length(), _LANE_BITS - 8)
        # A sum that always fits a lane needs no clamp before it. One shift for all is cheapest.
        unclamped = _LANE_BITS + 1 - np.frexp(self.magnitude + self.reach)[1]
        unclamped = np.where(self.varies, unclamped, _SUM_BITS)
        for shift in (unclamped.min(), unclamped):
            if ((needed < shift) | ~self.varies).all() and np.min(shift) < preferred:
                return np.asarray(np.maximum(needed, np.minimum(shift, preferred)))
        return np.asarray(np.maximum(needed, preferred))


def _in_lowest_terms(multipliers: list[Ints], shift: Ints, bias: Ints, grid: Grid) -> Rescale:
    """Powers of two need no multiplier, and whole factors no shift."""
    used = reduce(np.bitwise_or, (*multipliers, bias, 1 << shift))
    used = np.bitwise_or.reduce(used, tuple(range(used.ndim - 1)))
    spare = np.bitwise_count((used & -used) - 1).astype(np.int64)
    if any((np.bitwise_count(m) > 1).any() for m in multipliers):
        spare = spare.min()
    lo, hi = grid.limits
    return Rescale(
        tuple(collapsed(m >> spare) for m in multipliers),
        collapsed(shift - spare),
        collapsed(bias >> spare),
        grid.rounding,
        lo=None if lo == grid.dtype.lo else lo,
        hi=None if hi == grid.dtype.hi else hi,
    )


def _in_whole_multipliers(
    bias: Ints, multiplier: Ints, shift: Ints, grid: Grid, tolerance: float
) -> Ints:
    """Move `bias` by at most half a unit of the accumulator, so that all that is added to the
    product is a whole number of such units. A kernel can then start its sums from there."""
    size = np.maximum(np.abs(multiplier), 1)
    if shift.max() >= _LANE_BITS or (size > 2.0**shift * tolerance / 2).any():
        return bias
    added = bias + rounding_term(shift, grid.rounding) + (grid.zero << shift)
    return np.asarray(bias - (added + size // 2) % size + size // 2)
