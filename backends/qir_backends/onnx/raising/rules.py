"""The walk over the program, and the rule for each op that needs no module of its own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import BIPOLAR, Form, Graph, Node, Op
from qir_backends.onnx.raising.functions import softmax_parts, table_function
from qir_backends.onnx.raising.rescales import gather_total, linear, put_on_grid, rescale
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
            rules = (_RULES[kind] for kind in type(node.op).__mro__ if kind in _RULES)
            next(rules)(state, node.op, node)
        elif not isinstance(node.op, ops.Input):
            state.copy(node, node.op, *map(state.reals, node.inputs))
    state.graph.set_outputs({name: state.reals(node) for name, node in source.outputs.items()})
    state.graph.remove_dead()
    return state.graph


def _keep(state: Raising, op: Op, node: Node) -> None:
    """An op with no float form stays as it is."""
    state.copy(node, op, *(state.integers(x, state.scales[x]) for x in node.inputs))


def _input(state: Raising, op: ops.Input, node: Node) -> None:
    is_sign = node.type.dtype == BIPOLAR
    quantizer = ops.Threshold(np.zeros(1)) if is_sign else ops.Quantize(op.rounding)
    state.copy(node, quantizer, state.stand_ins[node])


def _move(state: Raising, op: ops.Move, node: Node) -> None:
    (x,) = node.inputs
    scale = x.type.step if isinstance(op, ops.Pad) and op.value else state.scales[x]
    y = state.graph.add(op, state.at(x, scale), name=node.name)
    state.define(node, y, op.carry(scale, x.shape))


def _concat(state: Raising, op: ops.Concat, node: Node) -> None:
    y = state.graph.add(op, *(state.stand_ins[x] for x in node.inputs), name=node.name)
    scales = [state.scales[x] for x in node.inputs]
    state.define(node, y, op.join(scales, tuple(x.type for x in node.inputs)))


def _pool(state: Raising, op: ops.Pool | ops.Reduce, node: Node) -> None:
    """Sums become means, for which runtimes have integer kernels."""
    (x,) = node.inputs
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


def _binary(state: Raising, op: ops.Binary, node: Node) -> None:
    a, b = node.inputs
    if isinstance(op, ops.Mul):
        operands, scale = (
            [state.stand_ins[a], state.stand_ins[b]],
            state.scales[a] * state.scales[b],
        )
    else:
        scale = state.scales[b if a.is_constant else a]
        operands = [state.at(a, scale), state.at(b, scale)]
    state.define(node, state.graph.add(op, *operands, name=node.name), scale)


def _div(state: Raising, op: ops.Div, node: Node) -> None:
    if parts := softmax_parts(node):
        x, step, axis, one = parts
        y = state.graph.add(ops.Softmax(axis), state.at(x, np.asarray(step)), name=node.name)
        state.define(node, y, 1 / one)
    else:
        _keep(state, op, node)


def _table(state: Raising, op: ops.Table, node: Node) -> None:
    (operand,), zero = node.inputs, node.type.zero
    if zero.ndim or not (function := table_function(op, node)):
        _keep(state, op, node)
        return
    x, step = state.reals(operand), operand.type.step.item()
    if operand.bounds.least < op.start or operand.bounds.greatest > op.start + op.span:
        x = state.graph.add(ops.Clip(op.start * step, (op.start + op.span) * step), x)
    quantize = ops.Quantize()
    results = function.function(np.linspace(op.start, op.start + op.span, 4097) * step)
    reached = np.clip(results / node.type.step + zero, node.type.dtype.lo, node.type.dtype.hi)
    lo, hi = int(op.entries.min() + zero), int(op.entries.max() + zero)
    if reached.min() < lo - 1 or reached.max() > hi + 1:
        quantize = replace(quantize, lo=lo, hi=hi)
    put_on_grid(state, node, state.graph.add(function, x, name=node.name), quantize, node.type.step)


def _staircase(state: Raising, op: ops.Staircase, node: Node) -> None:
    """Thresholds go halfway between two integers, where float error cannot cross them."""
    (x,) = node.inputs
    scale = state.scales[x] if state.scales[x].ndim <= 1 else state.one_scale(x)
    at = (op.thresholds() - 0.5) * scale[..., None]
    real = ops.Threshold(at, sign=op.sign, base=op.base)
    state.copy(node, real, state.at(x, scale), step=state.new_scale(node))


_RULES: dict[type, Callable[..., None]] = {
    Op: _keep,
    ops.Input: _input,
    ops.Move: _move,
    ops.Concat: _concat,
    ops.Pool: _pool,
    ops.Reduce: _pool,
    ops.Binary: _binary,
    ops.Div: _div,
    ops.Table: _table,
    ops.Staircase: _staircase,
    ops.Rescale: rescale,
    ops.Linear: linear,
}
