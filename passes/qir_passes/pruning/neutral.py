"""Layers that give back their operand."""

import numpy as np

from qir import ops
from qir.ir import Graph, Node
from qir.ir.evaluate import constant_values


def remove_neutral(graph: Graph) -> None:
    for node in graph.nodes:
        if len(node.variables) != 1:
            continue
        _merge_layouts(graph, node)
        (source,) = node.variables
        if source.type == node.type and _is_identity(node, source):
            graph.replace(node, source)


def _merge_layouts(graph: Graph, node: Node) -> None:
    (source,) = node.variables
    if isinstance(node.op, ops.Reshape) and isinstance(source.op, ops.Reshape):
        graph.update(node, inputs=source.inputs)
    elif isinstance(node.op, ops.Transpose) and isinstance(source.op, ops.Transpose):
        order = tuple(source.op.order[axis] for axis in node.op.order)
        graph.update(node, ops.Transpose(order), source.inputs)


def _is_identity(node: Node, source: Node) -> bool:
    """For a node that has the type of `source`, its one variable operand."""

    def constant_is(number: float) -> bool:
        return all((constant_values(x) == number).all() for x in node.inputs if x.is_constant)

    match op := node.op:
        case ops.Reshape() | ops.Slice() | ops.Pad() | ops.Concat() | ops.Reduce():
            return True
        case ops.Transpose():
            return op.order == tuple(range(len(op.order)))
        case ops.Take():
            return np.array_equal(op.indices, np.arange(len(op.indices)))
        case ops.Pool():
            return op.window == (1, 1) and not any(op.pads)
        case ops.Add() | ops.Mul():
            return constant_is(isinstance(op, ops.Mul)) and _means_itself(node)
        case ops.Sub() | ops.Div():
            is_first = node.inputs[0] is source
            return is_first and constant_is(isinstance(op, ops.Div)) and _means_itself(node)
        case ops.BatchNorm():
            scale, shift = op.affine(node)
            return bool((scale == 1).all() and not shift.any())
        case ops.Clip():
            before = source.op
            lo, hi = (before.lo, before.hi) if isinstance(before, ops.Clip) else (-np.inf, np.inf)
            return op.lo <= lo and hi <= op.hi
        case ops.Rescale() if len(node.inputs) == 1:
            x, limits = source.bounds, op.limits(node)
            within = (limits.lo <= x.lo).all() and (x.hi <= limits.hi).all()
            return bool(within and (op.multipliers[0] == 1 << op.shift).all() and not op.bias.any())
    return False


def _means_itself(node: Node) -> bool:
    """Whether a 1 in the constant operand is the number 1, and not one step of it."""
    return not node.is_float or all((x.type.step == 1).all() for x in node.inputs if x.is_constant)
