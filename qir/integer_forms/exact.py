"""Arithmetic on a model's integer inputs, done exactly.

A frontend spells all arithmetic in floats, which a quantizer may round. Where that would be wrong,
as for an index, a mask or a sum that wraps around, the expression is built again in integer ops.
"""

import numpy as np

from qir import ops
from qir.errors import GraphError
from qir.ir import I32, Array, DType, Form, Graph, Node, Trait, constant_reals

_EXACT = ops.Add | ops.Sub | ops.Mul | ops.Maximum | ops.Minimum | ops.Sum | ops.Max


def in_integers(graph: Graph, node: Node, known: dict[Node, Node | None]) -> Node | None:
    """An integer node with a step of 1 that equals `node`, if that follows exactly from integer
    inputs. `known` holds the answers so far, and gains the new ones."""
    pending = [node]
    while pending:
        top = pending[-1]
        missing = [x for x in top.inputs if x not in known] if _may_be_exact(top) else []
        if top in known:
            pending.pop()
        elif missing:
            pending += missing
        else:
            operands = [exact for x in top.inputs if (exact := known.get(x))]
            whole = _may_be_exact(top) and len(operands) == len(top.inputs)
            try:
                known[top] = _rebuilt(graph, top, operands) if whole else None
            except GraphError:  # it could need over 64 bits
                known[top] = None
    return known[node]


def _may_be_exact(node: Node) -> bool:
    if node.is_constant:
        return True
    if not node.is_float:
        return bool((node.type.step == 1).all()) and not isinstance(node.op, ops.Quantize)
    return node.has(Trait.MOVES) or isinstance(node.op, _EXACT | ops.Clip | ops.Abs)


def _rebuilt(graph: Graph, node: Node, operands: list[Node]) -> Node | None:
    op, name = node.op, f"{node.name}.exact"
    if node.is_constant:
        return _constant(graph, constant_reals(node), name)
    if isinstance(op, ops.Input):
        if node.type.dtype.bits > 32:  # devices handle 32 bits better, and no index needs more
            graph.update(node, dtype=I32)
        return node
    if isinstance(op, ops.Threshold):
        at = np.ceil(op.thresholds()).clip(-(2.0**62), 2.0**62)
        exact = ops.IntThreshold(at, sign=op.sign, base=op.base)
        return graph.add(exact, *operands, name=name, dtype=node.type.dtype, zero=node.type.zero)
    if op.form is Form.INTEGER:
        return node
    if op.form is Form.SELECT:
        moved = graph.add(op, *operands, name=name)
        return None if moved.is_float else moved
    if isinstance(op, ops.Clip):
        lo, hi = np.clip([op.lo, op.hi], operands[0].bounds.least, operands[0].bounds.greatest)
        if lo % 1 or hi % 1:
            return None
        return clamped(graph, operands[0], int(lo), int(hi), name=name)
    if isinstance(op, ops.Abs):
        negative = graph.add_exact(ops.Mul(), *operands, graph.constant(-1, name, I32), name=name)
        return graph.add_exact(ops.Maximum(), *operands, negative, name=name)
    return graph.add_exact(op, *operands, name=name) if op.form is Form.EXACT else None


def _constant(graph: Graph, values: Array, name: str) -> Node | None:
    if not (np.abs(values) < 2**53).all() or (values % 1).any():
        return None
    return graph.constant(values, name, DType.holding(int(values.min()), int(values.max())))


def clamped(graph: Graph, x: Node, lo: int, hi: int, shift: int = 0, *, name: str) -> Node:
    """`x + shift`, kept from `lo` to `hi`."""
    op = ops.Rescale((np.array(1),), bias=np.array(shift), lo=lo, hi=hi)
    return graph.add(op, x, name=name, dtype=DType.holding(lo, hi))
