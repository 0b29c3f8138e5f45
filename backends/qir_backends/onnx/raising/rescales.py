"""Rescales, and the layers with weights, whose scales take in the rescales that follow them."""

from dataclasses import replace
from functools import reduce

import numpy as np

from qir import lowers, ops
from qir.ir import BIPOLAR, I32, I64, Array, Bounds, Floats, Node, Rounding, Trait, constant_values
from qir_backends.onnx.raising.state import Raising, Total

_FINE_BITS = 10  # the rounding of a tensor this wide hardly matters
_LARGEST_BIAS = 2.0**30


def _may_saturate(node: Node, op: ops.Rescale) -> bool:
    limits = op.limits(node)
    return bool(((node.bounds.lo <= limits.lo) | (node.bounds.hi >= limits.hi)).any())


def gather_total(state: Raising, op: ops.Rescale, node: Node) -> None:
    """Record what `node` sums, looking through the wide rescales that only it reads."""
    unit = 2.0**-op.shift
    # No sum lies between two multiples of `unit`, so an offset makes these rules plain rounding.
    nudge = {"half_up": unit / 2, "floor": unit / 2 - 0.5}.get(op.rounding, 0) * (op.shift > 0)
    total = Total({}, op.bias * unit + nudge)
    for x, multiplier in zip(node.inputs, op.multipliers, strict=True):
        inner = Total({x: np.ones(())}, np.zeros(()))
        is_wide = (
            x.type.dtype.bits > 16 and state.source.sole_reader(x) and node.inputs.count(x) == 1
        )
        if is_wide and isinstance(x.op, ops.Rescale) and not _may_saturate(x, x.op):
            inner = state.totals.pop(x)
        total.offset = total.offset + inner.offset * multiplier * unit
        for term, gain in inner.gains.items():
            total.gains[term] = total.gains.get(term, 0.0) + gain * multiplier * unit
            if state.source.sole_reader(term):
                state.summed_by[term] = node
    state.totals[node] = total


@lowers(ops.Rescale, to="float")
def _rescale(node: Node[ops.Rescale], state: Raising, *operands: Node) -> None:
    if (total := state.totals.get(node)) is None:
        return  # it is part of its reader's total
    scale, terms = state.new_scale(node), []
    for x, gain in total.gains.items():
        factor = gain * scale / state.scales[x]
        # Short multipliers only come near the ratio of two steps.
        error = np.abs(factor - 1).max()
        is_one = error < 2**-9 and error * x.bounds.magnitude * np.abs(gain).max() < 8 * state.slack
        terms.append(state.stand_ins[x] if is_one else state.times(state.stand_ins[x], factor))
    y = reduce(lambda a, b: state.graph.add(ops.Add(), a, b), terms)
    finer = 2 ** max(node.bounds.signed_bits - 9, 0) if state.for_kernels else 1
    if np.abs(total.offset).max() > state.slack * min(finer, 2**8):
        y = state.apply(ops.Add(), y, total.offset * scale)
    if y.shape != node.shape:
        y = state.graph.add(ops.Add(), y, state.graph.constant(np.zeros(node.shape)))
    rounding: Rounding = "half_away" if node.op.rounding == "half_away" else "half_even"
    put_on_grid(state, node, y, ops.Quantize(rounding, lo=node.op.lo, hi=node.op.hi), scale)


def _feeds_weights(state: Raising, node: Node) -> bool:
    pending = [node]
    while pending:
        for reader in state.source.readers(pending.pop()):
            if reader.has(Trait.WEIGHTED):
                return True
            if reader.has(Trait.MOVES) and len(reader.inputs) == 1:
                pending.append(reader)
    return False


def put_on_grid(state: Raising, node: Node, y: Node, quantize: ops.Quantize, scale: Array) -> None:
    """Define `node` as `y` quantized, or only clamped if no integer kernel could give its type."""
    is_fine = node.bounds.signed_bits > _FINE_BITS
    is_operand = node.type.dtype.bits <= 16 and _feeds_weights(state, node)
    if not (state.for_kernels and is_fine) or is_operand:
        state.copy(node, quantize, y, step=scale)
        return
    limits = quantize.limits(node)
    lo, hi = limits.lo * scale, limits.hi * scale
    if not (isinstance(y.op, ops.Softmax) and lo.max() <= 0 and hi.min() >= 1):
        # Not a clip, which would keep onnxruntime from fusing the layer before it.
        y = state.apply(ops.Minimum(), state.apply(ops.Maximum(), y, lo), hi)
    state.define(node, y, scale)


def _absorb(
    state: Raising, node: Node, weights: Array, bias: Array
) -> tuple[Array, Array, Floats] | None:
    """Weights, a bias and a scale that leave the rescale after `node` with nothing to do."""
    reader = state.summed_by.get(node)
    if reader is None or reader.shape != node.shape or state.totals[reader].gains[node].ndim > 1:
        return None
    total, by_filter = state.totals[reader], (-1, *(1,) * (weights.ndim - 1))
    gain = np.broadcast_to(total.gains[node], len(weights))
    weights = weights * np.sign(gain).astype(np.int64).reshape(by_filter)
    offset, rest, wide = bias * gain, total.offset, np.where(gain == 0, 2.0**-16, np.abs(gain))
    if rest.ndim <= 1:
        # A kernel has one bias, of 32 bits. Where that is too few the filter is nearly dead, so
        # that its weights can be coarser.
        least = np.abs(offset + rest) / _LARGEST_BIAS
        harm = least * weights[0].size * node.inputs[0].bounds.magnitude
        if ((least <= wide) | (harm <= 1)).all():
            offset, rest, wide = offset + rest, np.zeros(()), np.maximum(wide, least)
    weights = np.rint(weights * (np.abs(gain) / wide).reshape(by_filter)).astype(np.int64)
    bias = np.rint(offset / wide).astype(np.int64)
    fraction = offset - bias * wide  # of the bias, which no 8-bit kernel has a place for
    is_8_bit = min(x.type.dtype.bits for x in node.inputs) >= 8
    is_dropped = is_8_bit and np.abs(fraction).max() <= 0.5
    total.gains[node], total.offset = wide, rest if is_dropped else rest + fraction
    return weights, bias, wide * state.new_scale(reader)


@lowers(ops.Linear, to="float")
def _linear(node: Node[ops.Linear], state: Raising, source: Node, filters: Node, *_: Node) -> None:
    op, graph = node.op, state.graph
    weights, bias = constant_values(filters).astype(np.int64), op.bias(node)
    scale = state.new_scale(node)
    if state.for_kernels:
        scale = node.type.step if node.type.step.ndim <= 1 else scale
        weights, bias, scale = _absorb(state, node, weights, bias) or (weights, bias, scale)
    x_scale = state.one_scale(source)
    x = (
        state.at(source, x_scale)
        if source.type.dtype.bits > 16
        else state.integers(source, x_scale)
    )
    step = scale / x_scale / 2.0**op.product_shift
    op = replace(op, product_shift=0)
    if state.for_kernels and isinstance(op, ops.Dense) and len(node.shape) == 3:
        op, weights = ops.Conv(), weights[:, None, None]  # MatMul's bias would stay in float

    dtype, zero = filters.type.dtype, filters.type.zero
    zero = zero if zero.ndim in (0, weights.ndim) else np.zeros((), np.int64)
    stored = weights + zero
    if not dtype.holds(stored.min(), stored.max()) or (dtype == BIPOLAR and not stored.all()):
        stored, zero, dtype = weights, 0 * zero, Bounds(weights, weights).dtype
    step = step.reshape(-1, *(1,) * (weights.ndim - 1))
    operands = [x, graph.constant(stored, filters.name, dtype, step, zero)]
    if bias.any():
        dtype = I32 if I32.holds(bias.min(), bias.max()) else I64
        operands.append(graph.constant(bias, f"{node.name}.bias", dtype, scale))
    state.define(node, graph.add(op, *operands, name=node.name), scale)
