"""The ops that exist only in integers. Steps say what their results mean, and take no part."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from qir.ir import Array, Bounds, Form, Ints, Kernel, Node, Op, TensorType, Trait
from qir.ir.arrays import aligned, along_rows, broadcasts_to, unbounded
from qir.ir.node import default, require, working_type
from qir.ir.rounding import ShiftRounding, rounding_term, shift_right
from qir.ops.arithmetic import broadcast_type
from qir.ops.pointwise import FUNCTIONS, Pointwise
from qir.ops.quantizers import Saturating, Staircase


@dataclass(frozen=True, eq=False)
class Rescale(Saturating):
    """The one rescaling rule: `(sum of x[i] * multipliers[i] + bias) / 2**shift`, exact in 64
    bits, rounded once and clamped.

    With several operands it is a residual add; with `lo` and `hi`, a ReLU too. The multipliers,
    the bias and the shift broadcast to the result.
    """

    name = "rescale"
    operands = "x, ..."
    letter = "R"
    form = Form.INTEGER
    traits = Trait.ELEMENTWISE

    multipliers: tuple[Ints, ...]
    shift: Ints = default(0)
    bias: Ints = default(0)
    rounding: ShiftRounding = "half_up"

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == len(self.multipliers) > 0, "it needs a multiplier per operand")
        shape = broadcast_type(*operands).shape
        arrays = (*self.multipliers, self.shift, self.bias)
        result = broadcast_type(
            *operands, *(TensorType(operands[0].dtype, a.shape) for a in arrays)
        )
        require(len(result.shape) == len(shape), "its attributes have more axes than its operands")
        require(((self.shift >= 0) & (self.shift <= 62)).all(), "shift must be 0 to 62")
        return result

    def terms(self, node: Node) -> list[Bounds]:
        """The range of each product, and of the bias."""
        pairs = zip(node.inputs, self.multipliers, strict=True)
        products = [x.bounds.exact() * Bounds(m, m).exact() for x, m in pairs]
        return [*products, Bounds(self.bias, self.bias).exact()]

    def sum_bounds(self, node: Node) -> Bounds:
        """The range of every partial sum before the shift, the rounding term included."""
        half = rounding_term(unbounded(self.shift), self.rounding)
        return sum((term.with_zero() for term in self.terms(node)), Bounds(0 * half, half))

    def check(self, node: Node) -> None:
        super().check(node)
        bits = self.sum_bounds(node).signed_bits
        require(bits <= 64, f"its sum can need {bits} bits, and 64 is the most")

    def bounds(self, node: Node) -> Bounds:
        first, *others = self.terms(node)
        total, limits = sum(others, first), self.limits(node).exact()
        ends = (shift_right(x, unbounded(self.shift), self.rounding) for x in (total.lo, total.hi))
        return Bounds(*(np.minimum(np.maximum(x, limits.lo), limits.hi) for x in ends))

    def kernel(self, node: Node) -> Kernel:
        limits, sums = self.limits(node), self.sum_bounds(node)
        wide = working_type(sums, limits, *(x.bounds for x in node.inputs))
        result = working_type(node.bounds)
        ignores_ties = self.rounding in ("half_up", "floor")
        bias = self.bias + rounding_term(self.shift, self.rounding) * ignores_ties
        bias, shift, *multipliers = (
            along_rows(array, node.shape, wide) for array in (bias, self.shift, *self.multipliers)
        )
        unclamped = Bounds(sums.lo >> self.shift, sums.hi >> self.shift)
        narrow = working_type(unclamped, limits)
        lo, hi = (along_rows(end, node.shape, narrow) for end in (limits.lo, limits.hi))

        def run(*operands: Array) -> Array:
            total = np.empty((max(map(len, operands)), *node.shape), wide)
            total[...], *others = aligned(*operands, total)[:-1]
            total *= multipliers[0]
            for x, multiplier in zip(others, multipliers[1:], strict=True):
                total += x.astype(wide) * multiplier
            total += bias
            if ignores_ties:
                total >>= shift
            else:
                total = shift_right(total, shift, self.rounding)
            total = total.astype(narrow, copy=False)
            if lo.ndim or hi.ndim:  # `clip` is fast for scalars only, and these two for arrays only
                return np.asarray(np.minimum(np.maximum(total, lo), hi), result)
            return np.asarray(total.clip(lo, hi, out=total), result)

        return run


@dataclass(frozen=True, eq=False)
class IntThreshold(Staircase):
    """Counts the integer thresholds `at` that `sign * x` reaches."""

    name = "int_threshold"
    form = Form.INTEGER

    at: Ints

    def thresholds(self) -> Array:
        return self.at


@dataclass(frozen=True, eq=False)
class SpacedThreshold(Staircase):
    """An `int_threshold` whose thresholds are `(ratios[i] * gamma[c] + delta[c]) >> shift`."""

    name = "spaced_threshold"
    form = Form.INTEGER

    ratios: Ints
    gamma: Ints
    delta: Ints
    shift: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        lists = self.ratios.ndim == self.gamma.ndim == 1 and self.gamma.shape == self.delta.shape
        require(lists, "ratios must be a list, and gamma and delta lists of one length")
        require(self.ratios.size and self.gamma.size, "it needs a ratio and a gamma")
        largest = [abs(unbounded(a)).max() for a in (self.ratios, self.gamma, self.delta)]
        require(largest[0] * largest[1] + largest[2] < 2**31, "its sums must fit 32 bits")
        require(0 <= self.shift < 31, "shift must be 0 to 30")
        return super().infer(*operands)

    def thresholds(self) -> Array:
        return (self.ratios * self.gamma[:, None] + self.delta[:, None]) >> self.shift


@dataclass(frozen=True, eq=False)
class Table(Op):
    """A lookup in `entries`, [count] or [channels, count]. Entry `i` is the result for the value
    `start + (i << shift)`.

    Values between entries are interpolated, rounding half up; values outside take the nearest end.
    With `bows`, one for each entry, segments are parabolas: at the fraction `t` of its way, a
    segment's rise grows by its bow times `1 - t`, rounded likewise. If it is `mirrored`, the
    table is looked up for the operand's magnitude.
    `function` and its `parameters` take no part: they name the op that the table was made from,
    for exporters. If it is `rectified`, the table leaves out `max(x, 0)`.
    """

    name = "table"
    letter = "A"
    form = Form.INTEGER
    traits = Trait.ELEMENTWISE | Trait.ACTIVATION

    entries: Ints
    start: int = 0
    shift: int = 0
    function: str = ""
    parameters: tuple[float, ...] = ()
    rectified: bool = False
    bows: Ints = default(0)
    mirrored: bool = False

    def of(self, source: Pointwise | None, *, rectified: bool = False) -> "Table":
        """This table, remembering the op that it stands for."""
        if source is None or any(map(np.ndim, given := source.attributes().values())):
            return self
        parameters = tuple(map(float, given)) if type(source) in FUNCTIONS.values() else ()
        return replace(self, function=source.name, parameters=parameters, rectified=rectified)

    @property
    def source(self) -> Pointwise | None:
        """The op that the table was made from, if that is a built-in one."""
        op = FUNCTIONS.get(self.function)
        is_whole = op and len(self.parameters) == sum(field.init for field in fields(op))
        return op(*self.parameters) if op and is_whole else None

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        shape = self.entries.shape
        fits = len(shape) in (1, 2) and shape[-1] and broadcasts_to(shape[:-1], (result.channels,))
        require(fits, f"its entries must be [count] or [{result.channels}, count]")
        require(0 <= self.shift <= 24, "shift must be 0 to 24")
        largest = max(abs(unbounded(self.entries)).max(), abs(self.start), self.span)
        require(largest < 2**31, "its entries and their positions must fit 32 bits")
        require(not (self.mirrored and self.start), "a mirrored table starts at 0")
        if self.is_bowed:
            require(self.bows.shape == shape == shape[-1:], "it needs one row, with a bow an entry")
            require(0 < self.shift < 16 and self.span <= 2**16, "bows need a span of 16 bits")
            sizes = abs(unbounded(self.entries)) + abs(unbounded(self.bows))
            require(sizes.max() < 2**30, "its entries and their bows must fit 31 bits")
        return result

    @property
    def span(self) -> int:
        """How far the last entry is from the first."""
        return int(self.entries.shape[-1] - 1) << self.shift

    @property
    def is_bowed(self) -> bool:
        return bool(self.bows.any())

    @property
    def domain(self) -> Bounds:
        """The operands outside which the result no longer changes."""
        last = self.start + self.span
        return Bounds(np.asarray(-last if self.mirrored else self.start), np.asarray(last))

    @cached_property
    def rises(self) -> Ints:
        """From each entry to the next."""
        return np.diff(self.entries, append=self.entries[..., -1:])

    @property
    def interpolates_in_32_bits(self) -> bool:
        steepest = int((abs(self.rises) + abs(self.bows)).max())
        return (steepest + 1) << self.shift < 2**31

    @cached_property
    def extremes(self) -> Bounds:
        reached = self.along(np.arange(self.span + 1)) if self.is_bowed else self.entries
        return Bounds(np.asarray(reached.min(-1)), np.asarray(reached.max(-1)))

    def bounds(self, node: Node) -> Bounds:
        return self.extremes

    def along(self, position: Array) -> Array:
        """The results at distances from `start`, which are at most `span`."""
        rows = np.arange(0, self.entries.size, self.entries.shape[-1])
        index, shift = (position >> self.shift) + rows, np.asarray(self.shift)
        if not shift:
            return np.asarray(self.entries.take(index))
        fraction, rises = position & ((1 << self.shift) - 1), self.rises.take(index)
        if self.is_bowed:
            left = (1 << self.shift) - fraction
            rises = rises + shift_right(self.bows.take(index) * left, shift, "half_up")
        between = shift_right(rises * fraction, shift, "half_up")
        return np.asarray(self.entries.take(index) + between)

    def kernel(self, node: Node) -> Kernel:
        result = working_type(node.bounds)

        def position(x: Array) -> Array:
            x = abs(x.clip(-self.span)) if self.mirrored else x
            return np.asarray(x.clip(self.start, self.start + self.span) - self.start)

        def computed(x: Array) -> Array:
            return self.along(position(x.astype(np.int64))).astype(result)

        known = node.inputs[0].bounds
        least, count = known.least, known.greatest - known.least + 1
        if self.entries.ndim > 1 or count > node.type.size or known.signed_bits > 32:
            return computed
        every = computed(np.arange(count) + least)  # which takes less time than one sample
        return lambda x: every.take(np.subtract(x, least, dtype=np.intp), mode="clip")
