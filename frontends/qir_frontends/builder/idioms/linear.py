"""Sums and paddings that mean less than they spell."""

from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import Graph, Node
from qir_frontends.builder.idioms.matching import with_constant


def _forward_value(node: Node) -> Node | None:
    """`q`, if `node` is `x + (q - x)` or `x - (x - q)`, which only steer gradients."""
    if isinstance(node.op, ops.Add):
        for x, difference in (node.inputs, node.inputs[::-1]):
            if isinstance(difference.op, ops.Sub) and difference.inputs[1] is x:
                return difference.inputs[0]
            if isinstance(difference.op, ops.Sub) and len(set(difference.inputs)) == 1:
                return x  # `q + (x - x)`
    if isinstance(node.op, ops.Sub):
        x, difference = node.inputs
        if isinstance(x.op, ops.Add) and difference in x.inputs:  # `(q + x) - x`
            return x.inputs[x.inputs[0] is difference]
        if isinstance(difference.op, ops.Sub) and difference.inputs[0] is x:
            return difference.inputs[1]
        if isinstance(difference.op, ops.Sub) and len(set(difference.inputs)) == 1:
            return x
    return None


def drop_straight_through(graph: Graph) -> None:
    for node in graph.nodes:
        forward = _forward_value(node) if node in graph and node.is_float else None
        if forward and forward.shape == node.shape and not forward.is_constant:
            graph.replace(node, forward)


def attach_biases(graph: Graph) -> None:
    """A constant added to each channel of a layer that has no bias becomes its bias."""
    for node in graph.nodes:
        if not (isinstance(node.op, ops.Add) and node.is_float and (pair := with_constant(node))):
            continue
        layer, bias = pair
        if not isinstance(layer.op, ops.Linear) or not isinstance(bias.op, ops.Constant):
            continue
        if len(layer.inputs) > 2 or graph.sole_reader(layer) is not node or len(bias.shape) > 1:
            continue
        if bias.shape != layer.shape[-1:]:
            stored, kind, name = np.full(layer.shape[-1:], bias.op.stored), bias.type, bias.name
            graph.rename(bias, f"{name}.scalar")
            bias = graph.constant(stored, name, kind.dtype, kind.step, kind.zero)
        graph.update(layer, inputs=(*layer.inputs, bias))
        graph.replace(node, layer)


def absorb_moves(graph: Graph) -> None:
    """Zeros put around an image become the next convolution's padding; two slices become one."""
    for node in graph.nodes:
        if not node.inputs or node not in graph:
            continue
        op, inner = node.op, node.inputs[0].op
        if isinstance(op, ops.Conv) and isinstance(inner, ops.Pad):
            if inner.value or any(inner.interior) or inner.before[2] or inner.after[2]:
                continue
            op = replace(op, pads=tuple(np.add(op.pads, inner.before[:2] + inner.after[:2])))
        elif isinstance(op, ops.Slice) and isinstance(inner, ops.Slice):
            ends = np.array([op.starts, np.subtract(op.stops, 1)]) * inner.strides + inner.starts
            strides = np.multiply(op.strides, inner.strides)
            op = ops.Slice(tuple(ends[0]), tuple(ends[1] + 1), tuple(strides))
        else:
            continue
        graph.update(node, op, (*node.inputs[0].inputs, *node.inputs[1:]))
