"""The integer form of quantizers, and of the inputs that feed them."""

from dataclasses import replace
from typing import TypeGuard, get_args

import numpy as np

from qir.integer_forms import Affine, Grid
from qir.ir import I32, Array, DType, Form, Node, TensorType
from qir.ir.rounding import Rounding, ShiftRounding
from qir.ops import Input, Quantize, Reshape, Transpose
from qir_passes.folding.bisection import Domain, foldable, staircase
from qir_passes.folding.chains import chain_function, is_monotone
from qir_passes.lowering.precision import HEADROOM, LEAST_FRACTION_BITS, fraction_bits
from qir_passes.lowering.state import Lowering

UNDECLARED_MAGNITUDE = 2.0 ** (31 - LEAST_FRACTION_BITS)

# For numbers above zero and below it: a sign, and how to round the number times that sign.
_ON_EACH_SIDE: dict[Rounding, tuple[tuple[int, ShiftRounding], ...]] = {
    "ceil": ((-1, "floor"), (-1, "floor")),
    "zero": ((1, "floor"), (-1, "floor")),
    "away": ((-1, "floor"), (1, "floor")),
    "half_zero": ((-1, "half_up"), (1, "half_up")),
}


def _is_shift(rounding: str) -> TypeGuard[ShiftRounding]:
    return rounding in get_args(ShiftRounding)


def quantizer_grid(node: Node, state: Lowering) -> Grid | None:
    """The grid of a quantizer that a rescale can stand for."""
    if not isinstance(node.op, Quantize) or not _is_shift(rounding := node.op.rounding):
        return None
    keeps_rule = state.precision.tolerance is None or rounding == "floor"
    return replace(Grid.of(node), rounding=rounding if keeps_rule else "half_up")


def lower_quantizer(node: Node, state: Lowering) -> Node:
    (source,) = node.inputs
    value = state.value(source)
    term = value.proportional
    if isinstance(node.op, Quantize) and term and np.array_equal(term[1], node.type.step):
        x, limits = term[0], node.bounds  # already on the grid, so there is nothing to round
        within = (x.bounds.lo >= limits.lo).all() and (x.bounds.hi <= limits.hi).all()
        return (
            x if within and x.type == node.type else state.rescale(value, Grid.of(node), node.name)
        )
    if grid := quantizer_grid(node, state):
        return state.rescale(value, grid, node.name)
    if isinstance(node.op, Quantize) and not foldable(node):
        return _by_sign(node.op, node, state)

    if not value.single or any(array.ndim > 1 for array in value.arrays):
        value = Affine.of(state.stored(source))
    ((x, coefficient),) = value.terms
    quantize = node.op.kernel(node)

    def function(v: Array) -> Array:
        return quantize(np.clip(v * coefficient + value.offset, value.lo, value.hi))

    op, kind = staircase(function, Domain.of(x), node, np.ones((), np.int64)), node.type
    return state.graph.add(op, x, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero)


def _by_sign(op: Quantize, node: Node, state: Lowering) -> Node:
    """A rounding rule that no shift has, as one that it has on each side of zero."""
    value = state.value(node.inputs[0])
    total = Affine(node.shape)
    sides = value.clipped(0, np.inf), value.clipped(-np.inf, 0)
    for side, (sign, rounding) in zip(sides, _ON_EACH_SIDE[op.rounding], strict=True):
        grid = Grid(DType.integer(node.bounds.signed_bits + 1, signed=True), node.type.step)
        grid = replace(grid, rounding=rounding)
        rounded = state.rescale(side.scaled(np.asarray(sign)), grid, f"{node.name}.side")
        total = total.plus(Affine.of(rounded).scaled(np.asarray(sign)))
    return state.rescale(total, Grid.of(node), node.name)


def lower_input(op: Input, node: Node, state: Lowering) -> Node:
    """A float input takes the type of a quantizer that it feeds, or else a fixed-point one."""
    chain: list[Node] = []
    while (reader := state.source.sole_reader(chain[-1] if chain else node)) and (
        isinstance(reader.op, Reshape | Transpose) or is_monotone(reader)
    ):
        chain.append(reader)
    functions = [layer for layer in chain if is_monotone(layer)]

    if reader and isinstance(reader.op, Quantize) and not functions:
        kind = reader.type
        for layer in reversed(chain):
            kind = _before(layer, kind)
        op = Input(op.shape, rounding=reader.op.rounding)
        return state.graph.add(op, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero)

    seen = state.precision.magnitudes.get(node.name, 0.0)
    magnitude = max(map(abs, op.range or (UNDECLARED_MAGNITUDE, HEADROOM * seen)))
    grid = state.precision.grid(node, magnitude, is_tight=bool(op.range))
    if reader and reader.op.form is Form.QUANTIZER and state.precision.chosen_q(node) is None:
        # Rounding twice would move the quantizer's boundaries, so the first is made very fine.
        magnitude = min(magnitude, _saturating_magnitude([*functions, reader]))
        grid = Grid(I32, np.asarray(2.0 ** -max(fraction_bits(magnitude, 32), LEAST_FRACTION_BITS)))
    return state.graph.input(node.name, node.shape, grid.dtype, grid.step)


def _before(layer: Node, kind: TensorType) -> TensorType:
    """The type that a change of layout turns into `kind`."""
    if isinstance(layer.op, Transpose):
        return Transpose(tuple(np.argsort(layer.op.order))).infer(kind)
    return Reshape(layer.inputs[0].shape).infer(kind)


def _saturating_magnitude(layers: list[Node]) -> float:
    """A power of two beyond which monotone layers that end in a quantizer change no more."""
    if len({layer.type.channels for layer in layers}) > 1 or layers[-1].type.step.ndim > 1:
        return UNDECLARED_MAGNITUDE
    function = chain_function(layers, np.ones(()), np.zeros(()))
    magnitudes = 2.0 ** np.arange(-8, 31 - LEAST_FRACTION_BITS + 1)
    points = np.tile(magnitudes[:, None], layers[-1].type.channels)
    ends = np.hstack([function(points), function(-points)])
    return float(magnitudes[(ends == ends[-1]).all(1).argmax()])
