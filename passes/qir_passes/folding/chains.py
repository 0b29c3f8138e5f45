"""The monotone layers in front of a quantizer, as one function of each channel."""

from collections.abc import Sequence

import numpy as np

from qir.ir import Array, Node
from qir.ir.arrays import collapsed
from qir.ir.evaluate import constant_reals
from qir.ops import BatchNorm, Binary, Div, LeakyRelu, Max, MaxPool, Pointwise, Reshape
from qir_passes.folding.bisection import Monotone

_HUGE = 1e150  # stands in for infinity, which times a zero scale would be NaN


def is_monotone(node: Node) -> bool:
    """Whether a float layer applies one monotone function to all the elements of a channel."""
    op, sources = node.op, node.variables
    if not node.is_float or len(sources) != 1 or sources[0].shape != node.shape:
        return False
    if isinstance(op, Pointwise):
        return op.monotone and not (isinstance(op, LeakyRelu) and op.slope.ndim > 1)
    if isinstance(op, Binary):
        (constant,) = (collapsed(constant_reals(x)) for x in node.inputs if x.is_constant)
        divides_badly = isinstance(op, Div) and (node.inputs[0].is_constant or not constant.all())
        return constant.ndim <= 1 and not divides_badly
    return isinstance(op, BatchNorm)


def picks_within_channels(node: Node) -> bool:
    """Whether a layer only picks among a channel's elements, so that it can go first."""
    op = node.op
    if isinstance(op, Reshape):
        return node.type.channels == node.inputs[0].type.channels
    if isinstance(op, Max):
        return len(node.shape) - 1 not in op.axes
    return isinstance(op, MaxPool)


def chain_function(layers: Sequence[Node], scale: Array, shift: Array) -> Monotone:
    """What monotone `layers`, and perhaps a quantizer, do to `x * scale + shift`, in float64."""
    steps = [
        (
            node.op.compute if node.is_float else node.op.kernel(node),
            [collapsed(constant_reals(x))[None] if x.is_constant else None for x in node.inputs],
        )
        for node in layers
    ]

    def function(x: Array) -> Array:
        with np.errstate(all="ignore"):
            x = x * scale + shift
            for compute, constants in steps:
                x = np.clip(x, -_HUGE, _HUGE)
                x = compute(*(x if constant is None else constant for constant in constants))
        return x

    return function
