"""How much noise in each channel matters, judged from the weights that follow it."""

from collections.abc import Mapping

import numpy as np

from qir.ir import Floats, Graph, Node, Trait, constant_reals
from qir.ops import Concat, Linear, channel_affine


def noise_gains(graph: Graph, scales: Mapping[Node, Floats] | None = None) -> dict[Node, Floats]:
    """For each channel of each activation, the power that unit noise in it has at the outputs.

    Channels are taken as independent and activation functions as having unit slope, so this is
    good for comparing the channels of one tensor, not tensors with each other. Noise in a node
    that has one of `scales` counts relative to that, so that a small column matters too.
    """
    gains = {node: np.ones(node.type.channels) for node in graph.outputs.values()}
    for node in reversed(graph.nodes):
        if node.is_constant:
            continue
        gain = gains.setdefault(node, np.ones(node.type.channels))
        if scales and node in scales:
            gain = gains[node] = scales[node] ** -2
        if not 1e-100 < gain.max() < 1e100:  # a deep network must neither overflow nor vanish
            gain = gains[node] = gain / gain.max() if gain.any() else np.ones_like(gain)
        for operand, share in zip(node.variables, operand_gains(node, gain), strict=True):
            gains[operand] = gains.get(operand, 0) + share
    return gains


def operand_gains(node: Node, gain: Floats) -> list[Floats]:
    if isinstance(node.op, Linear):
        weights, groups = constant_reals(node.inputs[1], np.float32), node.op.group_count
        taps = weights.reshape(groups, len(weights) // groups, -1, weights.shape[-1])
        power = np.einsum("goti,goti->goi", taps, taps)
        return [np.einsum("goi,go->gi", power, gain.reshape(groups, -1)).ravel()]
    if affine := channel_affine(node):
        return [gain * affine[0] ** 2]
    if isinstance(node.op, Concat) and node.op.axis == len(node.shape) - 1:
        parts = np.split(gain, np.cumsum([x.type.channels for x in node.inputs[:-1]]))
        return [part for x, part in zip(node.inputs, parts, strict=True) if not x.is_constant]
    keeps_channels = not node.has(Trait.MOVES) or isinstance(node.op, Concat)
    return [
        gain
        if x.type.channels == len(gain) and (keeps_channels or x.type.size == len(gain))
        else np.full(x.type.channels, gain.mean())
        for x in node.variables
    ]
