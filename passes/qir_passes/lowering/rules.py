"""The walk over the graph, and the rule for each op that needs no module of its own."""

from dataclasses import replace
from functools import singledispatch

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir.integer_forms import Affine, add_softmax
from qir.ir import I32, I64, Form, Graph, Node, Op
from qir.ir.arrays import collapsed
from qir.ir.decompose import decompose
from qir.ir.evaluate import constant_reals
from qir_passes.lowering.functions import has_few_values, lower_hard_swish, lower_table, two_slopes
from qir_passes.lowering.layers import lower_linear
from qir_passes.lowering.precision import WIDE_BITS, Precision, fixed_point
from qir_passes.lowering.quantizers import lower_input, lower_quantizer
from qir_passes.lowering.state import Lowering


def lower_graph(source: Graph, precision: Precision) -> Lowering:
    """Build the integer program for `source`, which is left with its unknown ops decomposed."""
    if stuck := decompose(source, _has_rule):
        raise UnsupportedError(
            f"no integer form for {', '.join(map(str, stuck))}: "
            "give the op a decomposition, or cut the graph before it with --outputs"
        )
    state = Lowering(source, precision)
    for node in source.live_nodes:
        if node.is_constant:
            continue
        if node.op.form is Form.QUANTIZER:
            state.define(node, lower_quantizer(node, state))
        elif node.is_float:
            state.define(node, _rule(node.op, node, state))
        else:
            kind, operands = node.type, map(state.twin, node.inputs)
            twin = state.graph.add(
                node.op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
            )
            state.define(node, twin)
    state.graph.set_outputs(
        {
            name: state.stored(node) if node.is_float else state.twin(node)
            for name, node in source.outputs.items()
        }
    )
    state.graph.remove_dead()
    return state


def _has_rule(node: Node) -> bool:
    if node.is_constant:
        return True
    if node.op.form is Form.QUANTIZER:
        return isinstance(node.op, ops.Quantize | ops.Threshold)
    return not node.is_float or _rule.dispatch(type(node.op)) is not _rule.dispatch(Op)


@singledispatch
def _rule(op: Op, node: Node, state: Lowering) -> Affine | Node:
    """What a float node is, in terms of integers."""
    raise NotImplementedError


_rule.register(ops.Input, lower_input)
_rule.register(ops.Linear, lower_linear)
_rule.register(ops.Pointwise, lower_table)
_rule.register(ops.HardSwish, lower_hard_swish)


@_rule.register
def _batch_norm(op: ops.BatchNorm, node: Node, state: Lowering) -> Affine:
    scale, shift = op.affine(node)
    return state.value(node.inputs[0]).scaled(scale).shifted(shift)


@_rule.register
def _clip(op: ops.Clip, node: Node, state: Lowering) -> Affine:
    return state.value(node.inputs[0]).clipped(op.lo, op.hi)


@_rule.register
def _leaky_relu(op: ops.LeakyRelu, node: Node, state: Lowering) -> Affine:
    return two_slopes(node, state, op.slope, np.ones(()))


@_rule.register(ops.Abs)
def _abs(op: ops.Pointwise, node: Node, state: Lowering) -> Affine:
    if has_few_values(state.value(node.inputs[0])):
        return lower_table(op, node, state)
    return two_slopes(node, state, -np.ones(()), np.ones(()))


def _with_constant(node: Node, state: Lowering) -> tuple[Affine, np.ndarray] | None:
    """The two operands of `node`, if one of them is constant: that one last."""
    if len(node.variables) > 1:
        return None
    (constant,) = (constant_reals(x) for x in node.inputs if x.is_constant)
    return state.value(node.variables[0]), constant


@_rule.register
def _add(op: ops.Add | ops.Sub, node: Node, state: Lowering) -> Affine:
    sign = np.asarray(-1.0 if isinstance(op, ops.Sub) else 1.0)
    a, b = node.inputs
    if a.is_constant:
        return state.value(b).scaled(sign).shifted(constant_reals(a))
    if b.is_constant:
        return state.value(a).shifted(sign * constant_reals(b))
    return state.unclipped(a).plus(state.unclipped(b).scaled(sign))


@_rule.register
def _mul(op: ops.Mul, node: Node, state: Lowering) -> Affine:
    if pair := _with_constant(node, state):
        return pair[0].scaled(pair[1])
    (a, a_factor), (b, b_factor) = map(state.narrow, node.inputs)
    product = state.graph.add_exact(op, a, b, name=node.name, step=a.type.step * b.type.step)
    return Affine.of(product, a_factor * b_factor)


@_rule.register
def _power(op: ops.Power, node: Node, state: Lowering) -> Affine:
    if op.exponent != 2:
        return lower_table(op, node, state)
    x, factor = state.narrow(node.inputs[0])
    square = state.graph.add_exact(ops.Mul(), x, x, name=node.name, step=x.type.step**2)
    return Affine.of(square, factor**2)


@_rule.register
def _div(op: ops.Div, node: Node, state: Lowering) -> Affine:
    if node.inputs[1].is_constant:
        with np.errstate(divide="ignore"):
            return state.value(node.inputs[0]).scaled(1 / constant_reals(node.inputs[1]))
    (a, a_factor), (b, b_factor) = map(state.narrow, node.inputs)
    extra = min(62 - a.bounds.signed_bits, b.bounds.signed_bits + 16)
    graph, step = state.graph, a.type.step * 2.0**-extra
    widen = ops.Rescale((np.asarray(1 << extra),))
    wide = graph.add_exact(widen, a, name=f"{node.name}.wide", step=step)
    quotient = graph.add_exact(op, wide, b, name=node.name, step=step / b.type.step)
    return Affine.of(quotient, a_factor * 2.0**-extra / np.where(b_factor == 0, np.inf, b_factor))


@_rule.register
def _extreme(op: ops.Maximum | ops.Minimum, node: Node, state: Lowering) -> Affine:
    is_max = isinstance(op, ops.Maximum)
    if pair := _with_constant(node, state):
        value, limit = pair
        return value.clipped(limit, np.inf) if is_max else value.clipped(-np.inf, limit)
    operands = [state.stored(x) for x in node.inputs]
    if operands[0].type.step != operands[1].type.step:
        operands = state.on_one_grid(node, operands)
    return Affine.of(
        state.graph.add_exact(op, *operands, name=node.name, step=operands[0].type.step)
    )


@_rule.register
def _move(op: ops.Move, node: Node, state: Lowering) -> Affine:
    (source,) = node.inputs
    value = state.value(source)
    # An accumulator is rounded where it is made, so that it never has to be stored.
    if not (term := value.single) or state.is_wide(term[0]):
        return Affine.of(state.graph.add(op, state.stored(source), name=node.name))
    moved = state.graph.add(op, term[0], name=node.name)
    coefficient, *others = (collapsed(op.carry(array, source.shape)) for array in value.arrays)
    return Affine(node.shape, ((moved, coefficient),), *others)


@_rule.register
def _pad(op: ops.Pad, node: Node, state: Lowering) -> Affine:
    (source,) = node.inputs
    x = state.stored(source)
    if op.infer(x.type).is_float:  # the value lies between two steps, or far beyond the last
        size = max(abs(op.value), Affine.of(x).magnitude)
        readers = state.source.readers(node)
        hidden = readers and all(
            isinstance(r.op, ops.MaxPool | ops.Max | ops.Softmax) for r in readers
        )
        if op.value < Affine.of(x).extremes()[0] and (hidden or op.value == -np.inf):
            # A mask, which has only to lie far below the rest.
            x = state.fixed(source, 32) if x.bounds.signed_bits > 32 else x
            steps = max(op.value / float(x.type.step), -I32.hi)
        elif size < x.type.step * 2**15:
            x = state.rescale(Affine.of(x), fixed_point(size, 31), f"{node.name}.fixed")
            steps = op.value / float(x.type.step)
        else:
            padded = state.graph.add(replace(op, value=0), x, name=node.name)
            return Affine.of(padded).shifted(op.compute(np.zeros((1, *source.shape)))[0])
        op = replace(op, value=round(steps) * float(x.type.step))
    return Affine.of(state.graph.add(op, x, name=node.name))


@_rule.register
def _concat(op: ops.Concat, node: Node, state: Lowering) -> Affine:
    operands = [state.stored(x) if x.is_float else state.twin(x) for x in node.inputs]
    # The next weights absorb the steps, and those of a much finer operand would round to nothing.
    if len({x.type.dtype.bits > 16 for x in operands}) > 1:
        operands = state.on_one_grid(node, operands)
    return Affine.of(state.graph.add(op, *operands, name=node.name))


def _pooled_axes(op: ops.Pool | ops.Reduce) -> tuple[int, ...]:
    return op.axes if isinstance(op, ops.Reduce) else (0, 1)


@_rule.register
def _max(op: ops.MaxPool | ops.Max, node: Node, state: Lowering) -> Affine:
    (source,) = node.inputs
    value = state.value(source)
    term = value.single
    if not term or value.varies_along(_pooled_axes(op)) or op.infer(term[0].type).is_float:
        value = Affine.of(state.stored(source))
    value = state.rising(value, node.name)
    return value.with_integers(state.graph.add(op, value.terms[0][0], name=node.name))


@_rule.register
def _sum(op: ops.SumPool | ops.AvgPool | ops.Sum | ops.Mean, node: Node, state: Lowering) -> Affine:
    (source,) = node.inputs
    value, axes = state.unclipped(source), _pooled_axes(op)
    if not value.single or value.varies_along(axes):
        value = Affine.of(state.stored(source))
    if value.terms[0][0].bounds.signed_bits + source.type.size.bit_length() > I64.bits:
        value = Affine.of(*state.narrow(source, min(WIDE_BITS, 63 - source.type.size.bit_length())))
    ((x, coefficient),) = value.terms

    summed: Op
    if isinstance(op, ops.Reduce):
        summed, count = ops.Sum(axes), np.asarray(op.count(source.shape))
        divisor = count if isinstance(op, ops.Mean) else np.ones(())
    else:
        summed, count, divisor = op, collapsed(op.counts(source.shape)), np.ones(())
        if isinstance(op, ops.AvgPool):
            summed, divisor = op.sum_pool, collapsed(op.counts(source.shape, op.counted))
    step = x.type.step if not Affine.of(x).varies_along(axes) else 1.0
    total = state.graph.add_exact(summed, x, name=node.name, step=step)
    return Affine.of(total, coefficient).shifted(value.offset * count).scaled(1 / divisor)


@_rule.register
def _softmax(op: ops.Softmax, node: Node, state: Lowering) -> Affine:
    x = state.stored(node.inputs[0])
    if x.type.zero.ndim:
        x = state.fixed(node.inputs[0])
    return Affine.of(add_softmax(state.graph, x, float(x.type.step), op.axis, node.name))
