"""Corrections to biases, which cancel the mean of a layer's error."""

import numpy as np

from qir.ir import Array, Graph, Node, constant_reals
from qir.ops import Conv, Linear
from qir.quantization import corrected, original
from qir_passes.quantization.batch_norm import bias_of
from qir_passes.quantization.weights import filter_steps


def shift_bias(graph: Graph, layer: Node, change: Array) -> None:
    x, weights, *bias = layer.inputs
    base = bias[0] if bias else graph.constant(bias_of(layer), f"{layer.name}.bias")
    total = constant_reals(base) + change
    if x.type.dtype.bits + weights.type.dtype.bits >= 16:
        # A fraction of so fine a step is worth nothing, and other runtimes have no place for one.
        steps = filter_steps(layer)
        total = np.rint(total / steps) * steps
    fixed = corrected(graph, base, total - constant_reals(original(base)))
    graph.update(layer, inputs=(x, weights, fixed))


def reset_bias(graph: Graph, layer: Node) -> None:
    graph.update(layer, inputs=(*layer.inputs[:2], *map(original, layer.inputs[2:])))


def cancel_mean_error(graph: Graph, layer: Node, mean: Array, offset: Array) -> None:
    """Correct for the rounding of weights, given the `mean` of the layer's float input and the
    `offset` that quantizing adds to it. Unlike `biascorrect`, this runs nothing."""
    weights = layer.inputs[1]
    exact = _mean_result(layer, mean, constant_reals(original(weights), np.float32))
    actual = _mean_result(layer, mean + offset, constant_reals(weights, np.float32))
    shift_bias(graph, layer, exact - actual)


def _mean_result(layer: Node, x: Array, weights: Array) -> Array:
    """For one sample, the mean of each filter's sums of products."""
    op = layer.op
    assert isinstance(op, Linear)
    if isinstance(op, Conv):
        taps = np.einsum("nyxijc->ijc", op.patches(x[None], weights.shape[1:3]))
    else:
        taps = x.reshape(-1, x.shape[-1]).sum(0)
    taps = taps.reshape(-1, op.group_count, weights.shape[-1]).swapaxes(0, 1)
    filters = weights.reshape(op.group_count, -1, taps[0].size)
    sums = filters @ taps.reshape(op.group_count, -1, 1)
    return np.asarray(sums.ravel() * (layer.type.channels / layer.type.size))
