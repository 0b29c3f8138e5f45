"""The builder of an integer program, which each op's integer rule is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import get_args

import numpy as np

from qir.integer_forms.affine import Affine
from qir.integer_forms.precision import WIDE_BITS, Precision, fixed_point
from qir.integer_forms.scaling import Grid, add_rescale
from qir.integer_forms.spans import Span, spanning_octaves
from qir.ir import (
    I32,
    Array,
    Bounds,
    DType,
    Floats,
    Form,
    Graph,
    Node,
    Role,
    ShiftRounding,
    Trait,
    collapsed,
    constant_reals,
    constant_values,
)
from qir.ops import Quantize, Rescale

_MAX_TERMS = 4  # of one rescale
_MIDDLE_BITS = 39  # past 32, but narrow enough to leave weights and multipliers all their bits
_AMPLITUDE_BITS = 30  # the squares of a few such values add up exactly in 64 bits
# An amplitude's bits go to its quiet values. But a signal of known range, such as int16 samples,
# can be far louder than those that calibration met.
_FOUND_HEADROOM, _DECLARED_HEADROOM = 2**4, 2**9
_FILTER_GAIN_BITS = 6  # a filter of n taps has sqrt(n) times the gain for a peak as for noise
_CONSTANT_ERROR = 2.0**-8  # the relative error allowed in an epsilon or a lower limit
_TIGHT = 16  # a proven bound is tight if it is at most this many times the usual peak
_SPREAD = 2**12  # the most by which the steps of two channels differ


@dataclass(frozen=True, eq=False)
class Operand(Affine):
    """The value of `source`, a node of the graph that is being lowered."""

    source: Node = field(kw_only=True)


class Lowering:
    """Builds `graph`, the integer form of `source`, one node at a time.

    A rule, registered with `qir.lowers(Op, to="integer")`, is called as `rule(node, out,
    *operands)`. It adds integer ops to `out.graph`, and returns the value of `node`: an `Affine`,
    or a node whose step says what it means.
    """

    def __init__(self, source: Graph, precision: Precision) -> None:
        self.source, self.precision = source, precision
        self.graph = Graph(source.name)
        self.graph.meta = dict(source.meta)
        self.unproven: dict[Node, float] = {}  # values that could saturate, and where they would
        self.spanning = spanning_octaves(source)  # these are kept wide
        self._values: dict[Node, Affine] = {}
        self._twins: dict[Node, Node] = {}

    # Values

    def define(self, node: Node, result: Affine | Node) -> None:
        """Record what a source node has become: for an integer one, a node of its very type."""
        if isinstance(result, Node):
            self._twins[node] = result
            result = Affine.of(result)
        self._values[node] = result
        if len(result.terms) > _MAX_TERMS:
            self.stored(self.value(node))

    def value(self, node: Node) -> Operand:
        """A source node, in terms of the integers that have been computed so far."""
        if node.is_constant:
            x = Affine(node.shape).shifted(constant_reals(node))
        else:
            x = self._values[node]
        return Operand(x.shape, x.terms, x.offset, x.lo, x.hi, source=node)

    def twin(self, node: Node) -> Node:
        """The counterpart of an integer source node."""
        if node not in self._twins:  # a constant, perhaps behind its quantizer
            root, kind = node, node.type
            while root.inputs:
                root = root.inputs[0]
            stored = kind.stored(np.asarray(constant_values(node)))
            self._twins[node] = self.graph.constant(
                stored, root.name, kind.dtype, kind.step, kind.zero
            )
        return self._twins[node]

    def constant(self, values: Array, name: str, step: Array | float = 1.0) -> Node:
        """A constant of the narrowest type that holds the integers `values`."""
        return self.graph.constant(values, name, Bounds(values, values).dtype, step)

    # From a value to one integer tensor

    def stored(self, x: Operand, widest: int = WIDE_BITS) -> Node:
        """`x` as one integer tensor with one step, which is what it means.

        It is rounded only if it is not that already, and then to at most `widest` bits.
        """
        x = self.value(x.source)
        if (term := x.proportional) and term[1].ndim == 0 and x.is_meaning_of(term[0]):
            is_amplitude = self.spanning.get(x.source) is Span.AMPLITUDE
            if not is_amplitude or term[0].bounds.signed_bits <= 32:
                return term[0]
        if grid := _exact_grid(x):
            return self._keep(x, grid)
        return self.fixed(x, widest)

    def narrow(self, x: Operand, widest: int = 32) -> tuple[Node, Floats]:
        """`x` as integers that are narrow enough to multiply, and the factor of each channel."""
        x = self.value(x.source)
        if (term := x.proportional) and not (x.source.is_float and self.is_wide(term[0], widest)):
            return term
        is_exact = not term and _exact_grid(x)
        stored = self.stored(x) if is_exact else self.fixed(x, widest, per_channel=True)
        return stored, stored.type.step

    def fixed(self, x: Operand, widest: int = WIDE_BITS, *, per_channel: bool = False) -> Node:
        """`x`, rounded to a fixed-point format of at most `widest` bits.

        With `per_channel`, channels that are proven smaller than the rest get finer steps.
        """
        node, x, precision = x.source, self.value(x.source), self.precision
        if node.is_constant:
            return self._keep(x, precision.constant_grid(node, x.magnitude))
        if node in self.spanning:
            return self._keep(x, self._wide_grid(x, widest))
        # A value that is clamped on both sides has a range that 16 bits may serve.
        is_tight = not x.terms or bool(np.isfinite(x.hi - x.lo).all())
        resolution = min((float(np.abs(c).max()) for _, c in x.terms), default=0.0)
        widths = [16] * is_tight + self.widths(node, widest)
        grid = self.grid(node, x.magnitude, widths, resolution)
        may_vary = per_channel and grid.dtype.bits > 16 and precision.chosen_q(node) is None
        # Loose bounds say nothing of how large one channel is beside another.
        if may_vary and 0 < x.magnitude <= _TIGHT * precision.ranges[node].usual:
            sizes = np.atleast_1d(np.maximum(*map(np.abs, x.ends())))
            sizes = np.maximum(sizes.max(tuple(range(sizes.ndim - 1))), x.magnitude / _SPREAD)
            spare_bits = np.floor(np.log2(x.magnitude / sizes))
            grid = replace(grid, step=collapsed(grid.step / 2**spare_bits))
        return self._keep(x, grid)

    def wide(self, x: Operand) -> tuple[Node, Floats]:
        """`x` as integers that keep its smallest values, and each channel's positive factor."""
        x = self.value(x.source)
        if (term := x.proportional) and (term[1] > 0).all() and term[0].bounds.signed_bits < 64:
            return term
        stored = self._keep(x, _exact_wide_grid(x) or self._wide_grid(x, WIDE_BITS))
        return stored, stored.type.step

    def _wide_grid(self, x: Operand, widest: int) -> Grid:
        """A format that is finer than anything in `x`, or else as fine as `widest` bits allow."""
        widths = self.widths(x.source, widest)
        if (term := x.single) and term[0].has(Trait.WEIGHTED) and widths[0] <= 32:
            # Steps far below a filter's share of its operand's rounding hold nothing but noise.
            needed = term[0].inputs[0].bounds.signed_bits + _FILTER_GAIN_BITS
            if needed <= widths[0]:
                return fixed_point(x.magnitude, widths[0])
        for bits in (min(32, widths[0]), widths[0]):
            if (grid := fixed_point(x.magnitude, bits)).step <= _finest_part(x):
                return grid
        return self.grid(x.source, x.magnitude, widths)

    def _keep(self, x: Operand, grid: Grid) -> Node:
        """Store `x`, in a tensor that its later readers share."""
        stored = self.rescale(x, grid, f"{x.source.name}.fixed")
        if x.source.is_float and not x.source.is_constant:
            self.graph.mark(stored, x.source.origin, Role.LAYER)
            self._values[x.source] = Affine.of(stored)
        return stored

    def on_one_grid(self, node: Node, operands: list[Node]) -> list[Node]:
        """Integer tensors, all in the format that suits `node`, which picks among them."""
        magnitude = max(Affine.of(x).magnitude for x in operands)
        is_tight = all(x.type.dtype.bits < I32.bits for x in operands)
        finest = min(float(x.type.step.min()) for x in operands)
        widths = [16] * (is_tight and node not in self.spanning) + self.widths(node)
        grid = self.grid(node, magnitude, widths, finest)
        return [self.rescale(Affine.of(x), grid, f"{node.name}.common") for x in operands]

    def rescale(self, value: Affine, grid: Grid, name: str) -> Node:
        """Put `value` on `grid` with one rounding."""
        if not value.terms:
            stored = grid.stored(
                np.broadcast_to(np.clip(value.offset, value.lo, value.hi), value.shape)
            )
            return self.graph.constant(stored, name, grid.dtype, grid.step, grid.zero)
        return add_rescale(self.graph, value, grid, name, self.precision.tolerance)

    # Formats

    def grid(
        self, node: Node, proven: float, widths: Sequence[int], resolution: float = 0.0
    ) -> Grid:
        """As `Precision.grid`, remembering the values whose proven range it does not hold."""
        headroom = None
        if span := self.spanning.get(node):
            room = _DECLARED_HEADROOM if self.precision.ranges.is_declared else _FOUND_HEADROOM
            headroom = room**2 if span is Span.POWER else room
        grid = self.precision.grid(node, proven, widths, resolution, headroom=headroom)
        if (limit := float(-grid.dtype.lo * grid.step)) < proven:
            self.unproven[node] = limit
        return grid

    def widths(self, node: Node, widest: int = WIDE_BITS) -> list[int]:
        """The widths to try for a source node, from the narrowest."""
        match self.spanning.get(node):
            case Span.POWER:
                return [widest]
            case Span.AMPLITUDE:
                return sorted({min(bits, widest) for bits in (_AMPLITUDE_BITS, 32)})
        return [*(bits for bits in (32, _MIDDLE_BITS) if bits < widest), widest]

    def quantizer_grid(self, node: Node | None) -> Grid | None:
        """The grid of a source node, if it is a quantizer that a rescale can stand for."""
        if not (node and isinstance(node.op, Quantize)):
            return None
        for rounding in get_args(ShiftRounding):
            if rounding == node.op.rounding:
                keeps_rule = self.precision.tolerance is None or rounding == "floor"
                return replace(Grid.of(node), rounding=rounding if keeps_rule else "half_up")
        return None

    # Simpler forms of a value

    @staticmethod
    def is_wide(integers: Node, widest: int = WIDE_BITS) -> bool:
        """Whether this is the raw result of sums and products, rather than a rounded value of at
        most `widest` bits."""
        return integers.bounds.signed_bits > (16 if integers.op.form is Form.EXACT else widest)

    def unclipped(self, x: Operand) -> Affine:
        """`x` with no clamp pending, so that it can be added to another value."""
        x = self.value(x.source)
        return Affine.of(self.stored(x)) if x.is_clipped else x

    def rising(self, value: Affine, name: str) -> Affine:
        """A value of one term, with no negative coefficient."""
        ((integers, coefficient),) = value.terms
        if (coefficient >= 0).all():
            return value
        op = Rescale((np.where(coefficient < 0, -1, 1),))
        signed = self.graph.add_exact(op, integers, name=f"{name}.signed", step=integers.type.step)
        return Affine(value.shape, ((signed, np.abs(coefficient)),), *value.arrays[1:])


def _finest_part(value: Affine) -> float:
    """The step that keeps every bit of `value`. Its epsilon or its lower limit counts too, since
    that is all there is wherever the rest is zero."""
    constants = value.offset * _CONSTANT_ERROR, value.lo * _CONSTANT_ERROR
    parts = (*(coefficient for _, coefficient in value.terms), *constants)
    return float(min(np.abs(part).min(where=part != 0, initial=np.inf) for part in parts))


def _exact_wide_grid(value: Affine) -> Grid | None:
    """The grid on which terms that differ only by powers of two add up with no multiplier."""
    step = reduce(np.minimum, (np.abs(c) for _, c in value.terms), np.asarray(np.inf))
    if not (value.terms and step.all()):
        return None
    in_steps = value.unclipped().scaled(1 / step)
    if any((np.frexp(np.abs(c / step))[0] != 0.5).any() for _, c in value.terms):
        return None
    size = max(in_steps.magnitude, *(Affine.of(*term).magnitude for term in in_steps.terms))
    spare = 60 - math.frexp(size)[1]
    finer = min(max(math.frexp(0.99 / _finest_part(value.scaled(1 / step)))[1], 0), spare)
    dtype = DType.integer(32 if spare - finer >= 30 else 62, signed=True)
    return Grid(dtype, collapsed(step / 2**finer)) if spare >= 0 else None


def _exact_grid(value: Affine) -> Grid | None:
    """A grid that loses nothing, for whole multiples of one step such as `2 * level - 1`."""
    factors = np.concatenate([np.abs(a[np.isfinite(a)]).ravel() for a in value.arrays])
    if not value.terms or not factors.any():
        return None
    step = factors[factors > 0].min()
    lo, hi = (round(end / step) for end in value.extremes())
    if max(-lo, hi) >= 2**15 or not np.allclose(factors / step, np.rint(factors / step), 1e-9, 0):
        return None
    return Grid(Bounds(np.asarray(lo), np.asarray(hi)).dtype, np.asarray(step))
