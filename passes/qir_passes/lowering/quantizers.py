"""The integer form of quantizers."""

from dataclasses import replace

import numpy as np

from qir import lowers
from qir.integer_forms import Affine, Grid, Lowering, Operand
from qir.ir import Array, DType, Node, Rounding, ShiftRounding
from qir.ops import Quantize, Threshold
from qir_passes.folding.bisection import Domain, foldable, staircase

# For numbers above zero and below it: a sign, and how to round the number times that sign.
_ON_EACH_SIDE: dict[Rounding, tuple[tuple[int, ShiftRounding], ...]] = {
    "ceil": ((-1, "floor"), (-1, "floor")),
    "zero": ((1, "floor"), (-1, "floor")),
    "away": ((-1, "floor"), (1, "floor")),
    "half_zero": ((-1, "half_up"), (1, "half_up")),
}


@lowers(Quantize, Threshold, to="integer")
def _quantizer(node: Node, out: Lowering, operand: Operand) -> Node:
    value: Affine = operand
    term = value.proportional
    if isinstance(node.op, Quantize) and term and np.array_equal(term[1], node.type.step):
        x, limits = term[0], node.bounds  # already on the grid, so there is nothing to round
        within = (x.bounds.lo >= limits.lo).all() and (x.bounds.hi <= limits.hi).all()
        return x if within and x.type == node.type else out.rescale(value, Grid.of(node), node.name)
    if grid := out.quantizer_grid(node):
        return out.rescale(value, grid, node.name)
    if isinstance(node.op, Quantize) and not foldable(node):
        return _by_sign(node.op, node, out, value)

    if not value.single or any(array.ndim > 1 for array in value.arrays):
        value = Affine.of(out.stored(operand))
    ((x, coefficient),) = value.terms
    quantize = node.op.kernel(node)

    def function(v: Array) -> Array:
        return quantize(np.clip(v * coefficient + value.offset, value.lo, value.hi))

    op, kind = staircase(function, Domain.of(x), node, np.ones((), np.int64)), node.type
    return out.graph.add(op, x, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero)


def _by_sign(op: Quantize, node: Node, out: Lowering, value: Affine) -> Node:
    """A rounding rule that no shift has, as one that it has on each side of zero."""
    total = Affine(node.shape)
    sides = value.clipped(0, np.inf), value.clipped(-np.inf, 0)
    for side, (sign, rounding) in zip(sides, _ON_EACH_SIDE[op.rounding], strict=True):
        grid = Grid(DType.integer(node.bounds.signed_bits + 1, signed=True), node.type.step)
        grid = replace(grid, rounding=rounding)
        rounded = out.rescale(side.scaled(np.asarray(sign)), grid, f"{node.name}.side")
        total = total.plus(Affine.of(rounded).scaled(np.asarray(sign)))
    return out.rescale(total, Grid.of(node), node.name)
