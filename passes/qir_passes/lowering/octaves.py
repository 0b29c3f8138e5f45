"""The integer form of logarithms, powers, exponentials and quotients."""

import numpy as np

from qir import lowers, ops
from qir.integer_forms import (
    WIDE_BITS,
    Affine,
    Floating,
    Lowering,
    Operand,
    Span,
    add_exp,
    add_log,
    add_power,
)
from qir.ir import Floats, Node, Trait
from qir_passes.lowering.arithmetic import multiply
from qir_passes.lowering.functions import direct_table, has_few_values

_SHORT_BITS = 17  # signed: what 16-bit integers need, whatever their zero point
_SHARED_SPREAD = 2**8  # channels whose ranges differ by less can share a step


def _suits_direct_table(node: Node, out: Lowering, x: Operand) -> bool:
    return has_few_values(x) and node not in out.spanning


@lowers(ops.Log, to="integer")
def _log(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    if _suits_direct_table(node, out, x):
        return direct_table(node, out, x)
    return add_log(out.graph, *out.wide(x), node.name)


@lowers(ops.Exp, to="integer")
def _exp(node: Node[ops.Pointwise], out: Lowering, x: Operand) -> Affine:
    if _suits_direct_table(node, out, x):
        return direct_table(node, out, x)
    return _in_fixed_point(node, out, add_exp(out.graph, x, node.name))


@lowers(ops.Power, to="integer")
def _power(node: Node[ops.Power], out: Lowering, x: Operand) -> Affine:
    if node.op.exponent == 2:
        return multiply(node, out, x, x)
    if _suits_direct_table(node, out, x):
        return direct_table(node, out, x)
    power = add_power(out.graph, *out.wide(x), node.op.exponent, node.name)
    return _in_fixed_point(node, out, power)


@lowers(ops.Div, to="integer")
def _divide(node: Node, out: Lowering, a: Operand, b: Operand) -> Affine:
    if b.source.is_constant:
        with np.errstate(divide="ignore"):
            return a.scaled(1 / np.broadcast_to(b.offset, b.shape))
    terms = a.proportional, b.proportional
    if all(term and term[0].bounds.signed_bits <= _SHORT_BITS for term in terms):
        return _exact_quotient(node, out, a, b)
    reciprocal = add_power(out.graph, *out.wide(b), -1, node.name)
    x, factor = out.narrow(a, WIDE_BITS if out.spanning.get(a.source) is Span.POWER else 32)
    return _in_fixed_point(node, out, reciprocal.times(out.graph, x, factor, node.name))


def _exact_quotient(node: Node, out: Lowering, a: Operand, b: Operand) -> Affine:
    (x, x_factor), (y, y_factor) = out.narrow(a), out.narrow(b)
    extra = y.bounds.signed_bits + 16
    graph, step = out.graph, x.type.step * 2.0**-extra
    widen = ops.Rescale((np.asarray(1 << extra),))
    wide = graph.add_exact(widen, x, name=f"{node.name}.wide", step=step)
    quotient = graph.add_exact(node.op, wide, y, name=node.name, step=step / y.type.step)
    return Affine.of(quotient, x_factor * 2.0**-extra / np.where(y_factor == 0, np.inf, y_factor))


def _in_fixed_point(node: Node, out: Lowering, value: Floating) -> Affine:
    """`value` with room for all that its readers can tell apart."""
    if found := _quantized_reach(node, out):
        magnitude, bits = np.minimum(found[0], value.magnitude), 32 if found[1] <= 16 else WIDE_BITS
    else:
        grid = out.grid(node, value.magnitude, out.widths(node))
        magnitude, bits = grid.dtype.hi * grid.step, grid.dtype.bits
    return value.fixed(out.graph, magnitude, bits, node.name)


def _quantized_reach(node: Node, out: Lowering) -> tuple[Floats, int] | None:
    """If only scales and shifts lie between `node` and a quantizer: the magnitude at which `node`
    saturates that, for each channel if they differ much; and its bits."""
    scale, shift = np.ones(()), np.zeros(())
    reader = out.source.sole_reader(node)
    while reader and reader.is_float and reader.has(Trait.AFFINE):
        factor, offset = reader.op.affine(reader)
        scale, shift = scale * factor, shift * factor + offset
        reader = out.source.sole_reader(reader)
    if not (reader and isinstance(reader.op, ops.Quantize) and scale.all()):
        return None
    limits = Affine.of(reader)
    reach = (np.maximum(*map(np.abs, limits.ends())) + np.abs(shift)) / np.abs(scale)
    if reach.ndim > 1 or not 0 < reach.min() * _SHARED_SPREAD < reach.max():
        reach = np.max((limits.magnitude + np.abs(shift)) / np.abs(scale))
    return 2 * reach, reader.type.dtype.bits
