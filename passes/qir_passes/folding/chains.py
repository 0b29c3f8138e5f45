"""The monotone layers in front of a quantizer, as one function of each channel."""

from collections.abc import Sequence

import numpy as np

from qir.ir import Array, Node, Trait, collapsed, constant_reals
from qir.ops import Max, MaxPool, Reshape
from qir_passes.folding.bisection import Monotone

_HUGE = 1e150  # stands in for infinity, which times a zero scale would be NaN


def is_monotone(node: Node) -> bool:
    """Whether a float layer applies one monotone function to all the elements of a channel."""
    if not (node.is_float and node.has(Trait.MONOTONE)):
        return False
    constants = [constant_reals(x) for x in node.inputs if x.is_constant]
    attributes = [x for x in node.op.attributes().values() if isinstance(x, np.ndarray)]
    return all(collapsed(array).ndim <= 1 for array in (*constants, *attributes))


def picks_within_channels(node: Node) -> bool:
    """Whether a layer only picks among a channel's elements, so that it can go first."""
    return isinstance(node.op, Reshape | Max | MaxPool) and node.op.keeps_channels(node)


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
