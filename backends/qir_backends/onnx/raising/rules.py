"""The walk over the program, and the rule for each op that needs no module of its own."""

from dataclasses import replace

import numpy as np

from qir import lowers, ops
from qir.ir import BIPOLAR, Form, Graph, Node
from qir_backends.onnx.raising.functions import rectified_function, softmax_parts, table_function
from qir_backends.onnx.raising.rescales import gather_total, put_on_grid
from qir_backends.onnx.raising.state import Raising


def raised(source: Graph, *, for_kernels: bool) -> Graph:
    """`source` with float ops and quantizers for its integer ops, as far as they have such."""
    state, nodes = Raising(source, for_kernels), source.live_nodes
    for node in source.inputs:
        state.define(node, state.graph.input(node.name, node.shape), node.type.step)
    for node in nodes:
        if isinstance(node.op, ops.Rescale):
            gather_total(state, node.op, node)
    for node in nodes:
        if not (node.is_float or node.op.form is Form.QUANTIZER):
            (node.op.lowering("float") or _keep)(node, state, *node.inputs)
        elif not isinstance(node.op, ops.Input):
            state.copy(node, node.op, *map(state.reals, node.inputs))
    state.graph.set_outputs({name: state.reals(node) for name, node in source.outputs.items()})
    state.graph.remove_dead()
    return state.graph


def _keep(node: Node, state: Raising, *operands: Node) -> None:
    """An op with no float form stays as it is."""
    state.copy(node, node.op, *(state.integers(x, state.scales[x]) for x in operands))


@lowers(ops.Input, to="float")
def _input(node: Node[ops.Input], state: Raising, *operands: Node) -> None:
    is_sign = node.type.dtype == BIPOLAR
    quantizer = ops.Threshold(np.zeros(1)) if is_sign else ops.Quantize(node.op.rounding)
    state.copy(node, quantizer, state.stand_ins[node])


@lowers(ops.Move, to="float")
def _move(node: Node[ops.Move], state: Raising, x: Node) -> None:
    scale = x.type.step if isinstance(node.op, ops.Pad) and node.op.value else state.scales[x]
    y = state.graph.add(node.op, state.at(x, scale), name=node.name)
    state.define(node, y, node.op.carry(scale, x.shape))


@lowers(ops.Concat, to="float")
def _concat(node: Node[ops.Concat], state: Raising, *operands: Node) -> None:
    y = state.graph.add(node.op, *(state.stand_ins[x] for x in operands), name=node.name)
    scales = [state.scales[x] for x in operands]
    state.define(node, y, node.op.join(scales, tuple(x.type for x in operands)))


@lowers(ops.Pool, ops.Reduce, to="float")
def _pool(node: Node[ops.Pool | ops.Reduce], state: Raising, x: Node) -> None:
    """Sums become means, for which runtimes have integer kernels."""
    op = node.op
    mixes_channels = isinstance(op, ops.Reduce) and len(x.shape) - 1 in op.axes
    scale = state.one_scale(x) if mixes_channels or state.scales[x].ndim > 1 else state.scales[x]
    operand = state.at(x, scale)
    if isinstance(op, ops.Sum):
        op, scale = ops.Mean(op.axes), scale / op.count(x.shape)
    elif isinstance(op, ops.SumPool):
        reader = state.summed_by.get(node)
        varies = reader is not None and state.totals[reader].gains[node].ndim > 1
        op = ops.AvgPool(**op.attributes(), counted=(0, 0, 0, 0) if varies else op.pads)
        scale = scale / op.counts(x.shape, op.counted)
    state.define(node, state.graph.add(op, operand, name=node.name), scale)


@lowers(ops.Binary, to="float")
def _binary(node: Node[ops.Binary], state: Raising, a: Node, b: Node) -> None:
    if isinstance(a.op, ops.Table) and (function := rectified_function(node)):
        y = state.graph.add(function, state.reals(a.inputs[0]), name=a.name)
        state.define(node, y, node.type.step)
        return
    if isinstance(node.op, ops.Mul):
        operands = [state.stand_ins[a], state.stand_ins[b]]
        scale = state.scales[a] * state.scales[b]
    else:
        scale = state.scales[b if a.is_constant else a]
        operands = [state.at(a, scale), state.at(b, scale)]
    state.define(node, state.graph.add(node.op, *operands, name=node.name), scale)


@lowers(ops.Div, to="float")
def _div(node: Node[ops.Div], state: Raising, *operands: Node) -> None:
    if parts := softmax_parts(node):
        x, step, axis, one = parts
        y = state.graph.add(ops.Softmax(axis), state.at(x, np.asarray(step)), name=node.name)
        state.define(node, y, 1 / one)
    else:
        _keep(node, state, *operands)


@lowers(ops.NewtonSoftmax, to="float")
def _newton_softmax(node: Node[ops.NewtonSoftmax], state: Raising, x: Node) -> None:
    y = state.graph.add(ops.Softmax(node.op.axis), state.at(x, np.asarray(node.op.scale)))
    put_on_grid(state, node, y, ops.Quantize(), np.asarray(2.0**-node.type.dtype.bits))


@lowers(ops.Table, to="float")
def _table(node: Node[ops.Table], state: Raising, operand: Node) -> None:
    op, zero = node.op, node.type.zero
    if zero.ndim or op.rectified or op.mirrored or not (function := table_function(op, node)):
        _keep(node, state, operand)
        return
    x, step = state.reals(operand), operand.type.step.item()
    if operand.bounds.least < op.start or operand.bounds.greatest > op.start + op.span:
        x = state.graph.add(ops.Clip(op.start * step, (op.start + op.span) * step), x)
    quantize = ops.Quantize()
    results = function.function(np.linspace(op.start, op.start + op.span, 4097) * step)
    reached = np.clip(results / node.type.step + zero, node.type.dtype.lo, node.type.dtype.hi)
    lo, hi = int(node.bounds.least + zero), int(node.bounds.greatest + zero)
    if reached.min() < lo - 1 or reached.max() > hi + 1:
        quantize = replace(quantize, lo=lo, hi=hi)
    put_on_grid(state, node, state.graph.add(function, x, name=node.name), quantize, node.type.step)


@lowers(ops.Staircase, to="float")
def _staircase(node: Node[ops.Staircase], state: Raising, x: Node) -> None:
    """Thresholds go halfway between two integers, where float error cannot cross them."""
    scale = state.scales[x] if state.scales[x].ndim <= 1 else state.one_scale(x)
    at = (node.op.thresholds() - 0.5) * scale[..., None]
    real = ops.Threshold(at, sign=node.op.sign, base=node.op.base)
    state.copy(node, real, state.at(x, scale), step=state.new_scale(node))
