"""Weight quantizers.

A layer's products must share one step per filter, so its weights absorb the steps of its input
channels: the quantizer's step is `filter step / input step`.
"""

import numpy as np

from qir import Target, WeightLimit
from qir.ir import Array, DType, Floats, Graph, Ints, Node, Role, constant_reals
from qir.ops import Quantize
from qir.quantization import original
from qir_passes.accumulators import per_weight
from qir_passes.quantization.batch_norm import bias_of
from qir_passes.quantization.grids import SMALLEST_STEP, are_powers_of_two, power_of_two
from qir_passes.quantization.scheme import Scheme

_NEGLIGIBLE = 2.0**-17  # of the layer's strongest filter, both at their worst case
_BIAS_HEADROOM = 10  # how many bits wider than one product the bias may be


def input_steps(layer: Node) -> Floats:
    """The step of the input that each weight multiplies, shaped to broadcast to the weights."""
    return per_weight(layer, layer.inputs[0].type.step)


def absorbed_weights(layer: Node) -> Array:
    """The float weights as they apply to the input's integers, as [filters, elements]."""
    weights = constant_reals(original(layer.inputs[1]), np.float32)
    return np.asarray(weights * input_steps(layer).astype(np.float32)).reshape(len(weights), -1)


def filter_steps(layer: Node) -> Floats:
    """The step of each filter's sum of products."""
    weights = layer.inputs[1]
    products = np.broadcast_to(weights.type.step * input_steps(layer), weights.shape)
    return np.array(products[(slice(None),) + (0,) * (products.ndim - 1)])


def shares_one_step(layer: Node) -> bool:
    """Whether the layer has one weight step for all its filters."""
    steps = filter_steps(layer)
    return len(steps) > 1 and bool(np.allclose(steps, steps[0], 1e-9, 0))


def has_free_steps(layer: Node) -> bool:
    """Whether each filter of `layer` may be given any step."""
    return not (shares_one_step(layer) or are_powers_of_two(filter_steps(layer)))


def set_filter_steps(graph: Graph, layer: Node, steps: Floats) -> None:
    graph.update(layer.inputs[1], step=_per_filter(steps, layer) / input_steps(layer))


def _per_filter(array: Array, layer: Node) -> Array:
    return array.reshape(-1, *[1] * (len(layer.inputs[1].shape) - 1))


def quantize_weights(
    graph: Graph, layer: Node, scheme: Scheme, gain: Floats, target: Target
) -> None:
    """Put a quantizer that does not saturate on the weights of `layer`, whose input has one."""
    x, constant, *bias = layer.inputs
    dtype = DType.integer(scheme.weights, signed=not scheme.weight_zero)
    # Without -128 a pair of products cannot overflow 16 bits; narrower types need every level.
    least = -dtype.hi if dtype.signed and dtype.bits >= 8 else dtype.lo
    op = Quantize(lo=None if least == dtype.lo else least)
    quantizer = graph.add(op, constant, name=f"{constant.name}.q", dtype=dtype)
    graph.mark(quantizer, constant.origin, Role.PLACED)
    graph.update(layer, inputs=(x, quantizer, *bias))

    weights = absorbed_weights(layer)
    lo, hi = weights.min(1, initial=0).astype(float), weights.max(1, initial=0).astype(float)
    steps = np.maximum(lo / least, hi / dtype.hi) if dtype.signed else (hi - lo) / dtype.hi
    # A filter that cannot matter gets a step that rounds it to nothing, and `prune` removes it.
    reach = np.abs(weights).sum(1) * np.sqrt(gain)
    steps = np.where(reach < _NEGLIGIBLE * reach.max(), 4 * (hi - lo), steps)
    bias_bits = dtype.bits + x.type.dtype.bits + _BIAS_HEADROOM
    steps = np.maximum(steps, np.abs(bias_of(layer)) / 2.0**bias_bits)
    steps = np.where(steps > 0, steps, steps[steps > 0].min(initial=1.0))
    steps = np.maximum(steps, SMALLEST_STEP * max(1, input_steps(layer).max()))
    if dtype.signed and (limit := target.weight_limit(layer)):
        steps = steps_within(limit, weights, steps)
    if scheme.weight_steps == "tensor":
        steps = np.maximum(
            steps.max(keepdims=True), 0 if dtype.signed else np.ptp([lo, hi]) / dtype.hi
        )
        lo = lo.min(keepdims=True)
    if scheme.pow2:
        steps = power_of_two(steps)
    set_filter_steps(graph, layer, steps)
    if not dtype.signed:
        graph.update(quantizer, zero=_per_filter(np.rint(-lo / steps).astype(np.int64), layer))


def run_sums(runs: Ints, weights: Array) -> Array:
    """For each filter and run, the greater of its sums of positive and of negative weights.
    `runs` has the run of each element of a filter."""
    order = np.argsort(runs, kind="stable")
    starts, weights = np.flatnonzero(np.diff(runs[order], prepend=-1)), weights[:, order]
    sums = [np.add.reduceat(np.maximum(sign * weights, 0), starts, axis=1) for sign in (1, -1)]
    return np.asarray(np.maximum(*sums))


def steps_within(limit: WeightLimit, weights: Array, steps: Floats) -> Floats:
    """`steps`, widened until rounding to nearest keeps to `limit`."""
    runs = limit.runs(weights.shape[1])
    steps = np.maximum(steps, run_sums(runs, weights).max(1) / limit.total)
    while True:
        # Near a tie, count the worse of the two roundings.
        whole = np.rint(weights / (steps[:, None] * (1 - 1e-5)))
        if not (over := run_sums(runs, whole).max(1) > limit.total).any():
            return np.asarray(steps)
        steps = np.where(over, steps * 1.01, steps)
