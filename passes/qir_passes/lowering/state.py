"""What lowering knows of each float value, and how it comes to store one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qir.integer_forms import Affine, Grid, add_rescale
from qir.ir import I32, Array, Bounds, Floats, Form, Graph, Node, collapsed
from qir.ir.evaluate import constant_reals, constant_values
from qir.ops import Rescale
from qir_passes.lowering.precision import WIDE_BITS, Precision

_MAX_TERMS = 4  # of one rescale
_MIDDLE_BITS = 39  # past 32, but narrow enough to leave weights and multipliers all their bits
_TIGHT = 16  # a bound this many times the usual peak, or less
_SPREAD = 2**12  # the most by which the steps of two channels differ


class Lowering:
    """Builds `graph`, the integer form of `source`, one node at a time."""

    def __init__(self, source: Graph, precision: Precision) -> None:
        self.source, self.precision = source, precision
        self.graph = Graph(source.name)
        self.graph.meta = dict(source.meta)
        self._values: dict[Node, Affine] = {}
        self._twins: dict[Node, Node] = {}
        self.unproven: dict[Node, float] = {}  # values that could saturate, and where they would

    def define(self, node: Node, result: Affine | Node) -> None:
        """Record what a source node has become: for an integer one, a node of its very type."""
        if isinstance(result, Node):
            self._twins[node] = result
            result = Affine.of(result)
        self._values[node] = result
        if len(result.terms) > _MAX_TERMS:
            self.stored(node)

    def value(self, node: Node) -> Affine:
        if node.is_constant:
            return Affine(node.shape).shifted(constant_reals(node))
        return self._values[node]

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

    def constant(self, values: Array, name: str, step: Array) -> Node:
        return self.graph.constant(values, name, Bounds(values, values).dtype, step)

    def rescale(self, value: Affine, grid: Grid, name: str) -> Node:
        if not value.terms:
            stored = grid.stored(
                np.broadcast_to(np.clip(value.offset, value.lo, value.hi), value.shape)
            )
            return self.graph.constant(stored, name, grid.dtype, grid.step, grid.zero)
        return add_rescale(self.graph, value, grid, name, self.precision.tolerance)

    def grid(
        self, node: Node, proven: float, widths: Sequence[int], resolution: float = 0.0
    ) -> Grid:
        """As `Precision.grid`, remembering the values whose proven range it does not hold."""
        grid = self.precision.grid(node, proven, widths, resolution)
        if (limit := float(-grid.dtype.lo * grid.step)) < proven:
            self.unproven[node] = limit
        return grid

    def fixed(self, node: Node, widest: int = WIDE_BITS, *, per_channel: bool = False) -> Node:
        """A source node, rounded to a fixed-point format of at most `widest` bits.

        With `per_channel`, channels that are proven smaller than the rest get finer steps.
        """
        value, name = self.value(node), f"{node.name}.fixed"
        if node.is_constant:
            return self.rescale(value, self.precision.constant_grid(node, value.magnitude), name)
        is_tight = not value.terms or bool(np.isfinite(value.hi - value.lo).all())
        resolution = min((float(np.abs(c).max()) for _, c in value.terms), default=0.0)
        widths = sorted({16 if is_tight else 32, 32, min(_MIDDLE_BITS, widest), widest})
        grid = self.grid(node, value.magnitude, widths, resolution)
        is_free = grid.dtype.bits > 16 and self.precision.chosen_q(node) is None
        # Loose bounds say nothing of how large one channel is beside another.
        if (
            per_channel
            and is_free
            and 0 < value.magnitude <= _TIGHT * self.precision.ranges[node].usual
        ):
            sizes = np.atleast_1d(np.maximum(*map(np.abs, value.ends())))
            sizes = np.maximum(sizes.max(tuple(range(sizes.ndim - 1))), value.magnitude / _SPREAD)
            spare = np.floor(np.log2(value.magnitude / sizes))
            grid = replace(grid, step=collapsed(grid.step / 2**spare))
        return self._keep(node, self.rescale(value, grid, name))

    def _keep(self, node: Node, stored: Node) -> Node:
        """Let later readers of `node` share the tensor that it was `stored` in."""
        if node.is_float and not node.is_constant:
            self._values[node] = Affine.of(stored)
        return stored

    def stored(self, node: Node, widest: int = WIDE_BITS) -> Node:
        """A source node as one integer tensor with one step, which is what it means."""
        value = self.value(node)
        if (term := value.proportional) and term[1].ndim == 0 and _means(*term):
            return term[0]
        if grid := self._exact_grid(value):
            return self._keep(node, self.rescale(value, grid, f"{node.name}.fixed"))
        return self.fixed(node, widest)

    def on_one_grid(self, node: Node, operands: list[Node]) -> list[Node]:
        """Integer tensors, all in the format that suits `node`, which picks among them."""
        magnitude = max(Affine.of(x).magnitude for x in operands)
        is_tight = all(x.type.dtype.bits < I32.bits for x in operands)
        finest = min(float(x.type.step.min()) for x in operands)
        grid = self.grid(node, magnitude, (16, 32, WIDE_BITS)[not is_tight :], finest)
        return [self.rescale(Affine.of(x), grid, f"{node.name}.common") for x in operands]

    def _exact_grid(self, value: Affine) -> Grid | None:
        """A grid that loses nothing, for whole multiples of one step such as `2 * level - 1`."""
        factors = np.concatenate([np.abs(a[np.isfinite(a)]).ravel() for a in value.arrays])
        if not value.terms or not factors.any():
            return None
        step = factors[factors > 0].min()
        lo, hi = (round(end / step) for end in value.extremes())
        if max(-lo, hi) >= 2**15 or not np.allclose(
            factors / step, np.rint(factors / step), 1e-9, 0
        ):
            return None
        return Grid(Bounds(np.asarray(lo), np.asarray(hi)).dtype, np.asarray(step))

    def narrow(self, node: Node, widest: int = 32) -> tuple[Node, Floats]:
        """A source node as a factor times integers that are narrow enough to multiply."""
        value = self.value(node)
        if (term := value.proportional) and not (node.is_float and self.is_wide(term[0], widest)):
            return term
        is_exact = not term and self._exact_grid(value)
        stored = self.stored(node) if is_exact else self.fixed(node, widest, per_channel=True)
        return stored, stored.type.step

    @staticmethod
    def is_wide(integers: Node, widest: int = WIDE_BITS) -> bool:
        """Whether this is the raw result of sums and products, rather than a rounded value of at
        most `widest` bits."""
        return integers.bounds.signed_bits > (16 if integers.op.form is Form.EXACT else widest)

    def unclipped(self, node: Node) -> Affine:
        value = self.value(node)
        return Affine.of(self.stored(node)) if value.is_clipped else value

    def rising(self, value: Affine, name: str) -> Affine:
        """A value of one term, with no negative coefficient."""
        ((integers, coefficient),) = value.terms
        if (coefficient >= 0).all():
            return value
        op = Rescale((np.where(coefficient < 0, -1, 1),))
        signed = self.graph.add_exact(op, integers, name=f"{name}.signed", step=integers.type.step)
        return replace(value, terms=((signed, np.abs(coefficient)),))


def _means(integers: Node, coefficient: Floats) -> bool:
    return np.array_equal(coefficient, integers.type.step)
