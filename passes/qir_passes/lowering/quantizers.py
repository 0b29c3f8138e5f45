"""The integer form of quantizers, and of the inputs that feed them."""

from dataclasses import replace
from typing import TypeGuard, get_args

import numpy as np

from qir.errors import UnsupportedError
from qir.integer_forms import Affine, Grid
from qir.ir import Array, DType, Form, Node, TensorType
from qir.ir.rounding import Rounding, ShiftRounding
from qir.ops import Input, Quantize, Reshape, Transpose
from qir_passes.folding.bisection import Domain, foldable, staircase
from qir_passes.folding.chains import chain_function, is_monotone
from qir_passes.lowering.precision import HEADROOM, LEAST_HEADROOM, fixed_point, fraction_bits
from qir_passes.lowering.ranges import UNDECLARED_MAGNITUDE
from qir_passes.lowering.state import Lowering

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

    precision = state.precision
    if op.range:  # a promise about every input, which samples cannot narrow
        magnitude, bits = max(map(abs, op.range)), 16
    elif not precision.ranges.is_calibrated:
        magnitude, bits = UNDECLARED_MAGNITUDE, 32
    elif precision.narrow:
        magnitude, bits = HEADROOM * precision.ranges[node].greatest or 1.0, 16
    else:
        magnitude, bits = LEAST_HEADROOM * precision.ranges[node].greatest or 1.0, 32
    if (q := precision.chosen_q(node)) is not None:
        bits = max(q + 16 - fraction_bits(magnitude, 16), 16)
        if bits > 32 and (op.range or precision.ranges.is_calibrated):
            raise UnsupportedError(
                f"{node} needs room for {magnitude:g}, which is more than 32 bits at q={q}; "
                f"use q={fraction_bits(magnitude, 32)} or less"
            )
        return state.graph.input(
            node.name, node.shape, DType.integer(min(bits, 32), signed=True), 2.0**-q
        )
    if reader and reader.op.form is Form.QUANTIZER:
        # Rounding twice would move the quantizer's boundaries, so the first is made very fine.
        if precision.ranges.is_calibrated and not op.range:
            magnitude = max(magnitude, UNDECLARED_MAGNITUDE)
        magnitude, bits = min(magnitude, _saturating_magnitude([*functions, reader])), 32
    grid = fixed_point(magnitude, bits)
    return state.graph.input(node.name, node.shape, grid.dtype, grid.step)


def _before(layer: Node, kind: TensorType) -> TensorType:
    """The type that a change of layout turns into `kind`."""
    if isinstance(layer.op, Transpose):
        return Transpose(tuple(np.argsort(layer.op.order))).infer(kind)
    return Reshape(layer.inputs[0].shape).infer(kind)


def _saturating_magnitude(layers: list[Node]) -> float:
    """A power of two beyond which monotone layers that end in a quantizer change no more."""
    if len({layer.type.channels for layer in layers}) > 1 or layers[-1].type.step.ndim > 1:
        return np.inf
    function = chain_function(layers, np.ones(()), np.zeros(()))
    magnitudes = 2.0 ** np.arange(-8, 128)
    points = np.tile(magnitudes[:, None], layers[-1].type.channels)
    ends = np.hstack([function(points), function(-points)])
    return float(magnitudes[(ends == ends[-1]).all(1).argmax()])
