"""The integer type of a float input."""

import numpy as np

from qir import lowers
from qir.errors import UnsupportedError
from qir.integer_forms import (
    HEADROOM,
    LEAST_HEADROOM,
    UNDECLARED_MAGNITUDE,
    Lowering,
    Precision,
    Span,
    fixed_point,
    fraction_bits,
)
from qir.ir import DType, Form, Node, TensorType, Trait
from qir.ops import Input, Quantize, Reshape, Transpose
from qir_passes.folding.chains import chain_function, is_monotone


@lowers(Input, to="integer")
def _input(node: Node[Input], out: Lowering) -> Node:
    """A float input takes the type of a quantizer that it feeds, or else a fixed-point one."""
    chain: list[Node] = []
    while (reader := out.source.sole_reader(chain[-1] if chain else node)) and (
        reader.has(Trait.LAYOUT) or is_monotone(reader)
    ):
        chain.append(reader)
    functions = [layer for layer in chain if is_monotone(layer)]

    if reader and isinstance(reader.op, Quantize) and not functions:
        kind = reader.type
        for layer in reversed(chain):
            kind = _before(layer, kind)
        op = Input(node.shape, rounding=reader.op.rounding)
        return out.graph.add(op, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero)

    magnitude, bits = _reach(node, out.precision)
    if out.spanning.get(node) is Span.POWER:
        bits = 32
    if (q := out.precision.chosen_q(node)) is not None:
        bits = max(q + 16 - fraction_bits(magnitude, 16), 16)
        if bits > 32 and (node.op.range or out.precision.ranges.is_calibrated):
            raise UnsupportedError(
                f"{node} needs room for {magnitude:g}, which is more than 32 bits at q={q}; "
                f"use q={fraction_bits(magnitude, 32)} or less"
            )
        dtype = DType.integer(min(bits, 32), signed=True)
        return out.graph.input(node.name, node.shape, dtype, 2.0**-q)
    if reader and reader.op.form is Form.QUANTIZER:
        # Rounding twice would move the quantizer's boundaries, so the first is made very fine.
        magnitude = magnitude if node.op.range else max(magnitude, UNDECLARED_MAGNITUDE)
        magnitude, bits = min(magnitude, _saturating_magnitude([*functions, reader])), 32
    grid = fixed_point(magnitude, bits)
    return out.graph.input(node.name, node.shape, grid.dtype, grid.step)


def _reach(node: Node[Input], precision: Precision) -> tuple[float, int]:
    """The greatest magnitude that an input must take, and its bits."""
    if node.op.range:  # a promise about every input, which samples cannot narrow
        return max(map(abs, node.op.range)), 16
    if not precision.ranges.is_calibrated:
        return UNDECLARED_MAGNITUDE, 32
    headroom, bits = (HEADROOM, 16) if precision.narrow else (LEAST_HEADROOM, 32)
    return headroom * precision.ranges[node].greatest or 1.0, bits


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
