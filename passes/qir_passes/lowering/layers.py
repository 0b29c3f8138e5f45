"""The integer form of convolution and dense layers."""

from dataclasses import replace

import numpy as np

from qir import lowers
from qir.errors import UnsupportedError
from qir.integer_forms import Affine, Lowering, Operand
from qir.ir import (
    BIPOLAR,
    I32,
    I64,
    Array,
    Bounds,
    DType,
    Floats,
    Node,
    collapsed,
    constant_reals,
    constant_values,
)
from qir.ops import Conv, Linear, Rescale
from qir_passes.accumulators import accumulator_step, per_weight

_SPARE_WEIGHT_BITS = 4  # what 16-bit weights can give up to channels of unequal width


@lowers(Linear, to="integer")
def _linear(node: Node[Linear], out: Lowering, operand: Operand) -> Affine:
    op, (x, coefficient, offset) = node.op, _integers(node, out, operand)
    is_per_channel = coefficient.ndim and coefficient.all()
    if is_per_channel and accumulator_step(node, np.abs(coefficient)) is None:
        x, coefficient = _levelled(x, coefficient, out)
    weights, step = _weights(node, out, x, coefficient)
    bias = constant_reals(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(node.type.channels)
    if offset.any():
        shares = constant_reals(node.inputs[1]) * per_weight(node, offset)
        bias = bias + shares.reshape(len(bias), -1).sum(1)

    graph, bits = out.graph, out.precision.accumulator
    layer = graph.add_exact(op, x, weights, name=node.name, step=step)
    dtype = layer.type.dtype if bits is None else DType.integer(bits, signed=True)
    sums = op.working_bounds(layer)
    while not dtype.holds(sums.least, sums.greatest):
        op = replace(op, product_shift=op.product_shift + max(sums.signed_bits - dtype.bits - 1, 1))
        if 2**op.product_shift > x.bounds.magnitude * weights.bounds.magnitude:
            raise UnsupportedError(
                f"{node}: an accumulator of {bits} bits leaves nothing of its products; widen it"
            )
        graph.update(layer, op)
        sums = op.working_bounds(layer)
    step = step * 2.0**op.product_shift

    # The bias is never clipped: what the accumulator cannot hold of it goes to the next rescale.
    whole = np.rint(np.clip(bias / step, -(2.0**62), 2.0**62)).astype(np.int64).astype(object)
    fits = (sums.lo + whole >= dtype.lo) & (sums.hi + whole <= dtype.hi)
    held = np.where(fits, whole, 0).astype(np.int64)
    operands = [x, weights]
    if held.any():
        name = node.inputs[2].name if len(node.inputs) > 2 else f"{node.name}.bias"
        operands.append(graph.constant(held, name, I32 if dtype.bits <= 32 else I64, step))
    graph.update(layer, inputs=operands, dtype=dtype, step=step)
    rest = bias - held * step
    return Affine.of(layer).shifted(np.where(np.abs(rest) <= 1e-7 * np.abs(bias), 0, rest))


def _integers(node: Node, out: Lowering, value: Operand) -> tuple[Node, Floats, Floats]:
    """The layer's input as integers, with a factor and an offset per channel."""
    # Padding is zero after the offset, so a padded layer cannot take the offset into its bias.
    padded = isinstance(node.op, Conv) and any(node.op.pads)
    term = value.single
    is_narrow = term and term[0].bounds.signed_bits <= 16 and not value.is_clipped
    widest = 32 if is_narrow else out.precision.widest_operand(node)
    widest = out.widths(value.source, widest)[-1]
    if term and not (padded or value.is_clipped or out.is_wide(term[0], widest)):
        integers, coefficient, offset = *term, value.offset
    else:
        integers, coefficient, offset = *out.narrow(value, widest), np.zeros(())
    if max(coefficient.ndim, offset.ndim) > 1:
        integers = out.stored(value, widest)
        return integers, integers.type.step, np.zeros(())
    return integers, coefficient, offset


def _levelled(x: Node, coefficient: Floats, out: Lowering) -> tuple[Node, Floats]:
    """Shift few-bit channels up beside many-bit ones, whose weights would else round to nothing."""
    bits = np.frexp(np.maximum(-x.bounds.lo, x.bounds.hi))[1].astype(np.int64)
    lift = np.where(bits > 0, bits.max() - bits, 0)
    # Wider bounds are worst cases, which say little of how large the values are.
    if x.type.dtype.bits > 16 or lift.max() <= _SPARE_WEIGHT_BITS:
        return x, coefficient
    op, step = Rescale((1 << lift,)), x.type.step / 2.0**lift
    levelled = out.graph.add_exact(op, x, name=f"{x.name}.levelled", step=step)
    return levelled, coefficient / 2.0**lift


def _weights(node: Node, out: Lowering, x: Node, coefficient: Floats) -> tuple[Node, Floats]:
    """Integer weights for `x` times `coefficient`, and the step of the sums that they give."""
    source = node.inputs[1]
    step = accumulator_step(node, np.abs(coefficient)) if coefficient.all() else None
    if step is not None:
        weights = out.twin(source)
        if (coefficient > 0).all():
            return weights, step
        values = constant_values(source) * per_weight(node, np.sign(coefficient).astype(np.int64))
        dtype = BIPOLAR if source.type.dtype == BIPOLAR else Bounds(values, values).dtype
        return out.graph.constant(values, weights.name, dtype, source.type.step), step

    largest = np.abs(coefficient).max() or 1.0
    reals = constant_reals(source) * per_weight(node, coefficient / largest)
    steps = out.precision.weight_steps(node, reals, x.bounds.magnitude)
    by_filter: Array = steps.reshape(-1, *(1,) * (reals.ndim - 1))
    values = np.rint(reals / by_filter).astype(np.int64)
    return out.constant(values, source.name, by_filter), collapsed(steps * largest)
