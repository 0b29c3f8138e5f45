"""Layers that give back their operand."""

import numpy as np

from qir import Layer, Match, Trait, ops, rewrite, rule
from qir.ir import Graph, Node, constant_values


def remove_neutral(graph: Graph) -> None:
    rewrite(graph, _merge_layouts, _drop_identity)


@rule(*(Layer(op, Layer(op, "x", shared=True)) for op in (ops.Reshape, ops.Transpose)))
def _merge_layouts(graph: Graph, match: Match) -> Node | None:
    first, second = match.layers
    if second.is_constant:
        return None
    op = second.op
    if isinstance(op, ops.Transpose):
        op = ops.Transpose(tuple(first.op.order[axis] for axis in op.order))
    graph.update(second, op, [match["x"]])
    return second


@rule(Layer(where=lambda node: len(node.variables) == 1 and node.variables[0].type == node.type))
def _drop_identity(graph: Graph, match: Match) -> Node | None:
    (source,) = match.root.variables
    return source if _is_identity(match.root, source) else None


def _is_identity(node: Node, source: Node) -> bool:
    """For a node that has the type of `source`, its one variable operand."""
    if node.is_float and node.has(Trait.AFFINE):
        scale, shift = node.op.affine(node)
        return bool((scale == 1).all() and not shift.any())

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
        case ops.Add() | ops.Mul() if not node.is_float:
            return constant_is(isinstance(op, ops.Mul))
        case ops.Sub() | ops.Div() if not node.is_float:
            return node.inputs[0] is source and constant_is(isinstance(op, ops.Div))
        case ops.Clip():
            before = source.op
            lo, hi = (before.lo, before.hi) if isinstance(before, ops.Clip) else (-np.inf, np.inf)
            return op.lo <= lo and hi <= op.hi
        case ops.Rescale() if len(node.inputs) == 1:
            x, limits = source.bounds, op.limits(node)
            within = (limits.lo <= x.lo).all() and (x.hi <= limits.hi).all()
            return bool(within and (op.multipliers[0] == 1 << op.shift).all() and not op.bias.any())
    return False
