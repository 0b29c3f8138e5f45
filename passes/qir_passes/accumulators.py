"""When a layer's real sum is an integer sum times a step."""

import numpy as np

from qir.ir import Array, Floats, Node, collapsed
from qir.ops import Linear


def per_weight(layer: Node, per_channel: Array) -> Array:
    """Something known of each input channel of `layer`, shaped to broadcast with its weights."""
    assert isinstance(layer.op, Linear)
    shape, groups = layer.inputs[1].shape, layer.op.group_count
    if per_channel.size == 1 or groups == 1:
        return per_channel
    by_filter = np.repeat(per_channel.reshape(groups, -1), shape[0] // groups, axis=0)
    return by_filter.reshape(shape[0], *(1,) * (len(shape) - 2), -1)


def accumulator_step(layer: Node, input_step: Floats) -> Floats | None:
    """The step of each filter's sum of products, if its products all share one."""
    weights = layer.inputs[1]
    if weights.is_float or input_step.ndim > 1:
        return None
    steps = weights.type.step * per_weight(layer, input_step)
    steps = steps.reshape(len(steps) if steps.ndim == len(weights.shape) else 1, -1)
    # Steps that absorb one another have been through float32, so they cancel only so far.
    if not np.allclose(steps, steps[:, :1], rtol=1e-6, atol=0):
        return None
    return collapsed(steps[:, 0])
