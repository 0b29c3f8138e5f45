"""Batches through fully connected networks.

One sample at a time, such a network spends its time fetching weights. A stack of samples, taken as
the rows of one input, uses each weight several times over.
"""

from __future__ import annotations

from dataclasses import replace

from qir import ops
from qir.ir import Graph, Node, Op, Trait

STACK = 16


def stacked(graph: Graph) -> Graph | None:
    """The program for `STACK` samples at once, if it is such a network."""
    twin, twins = Graph(graph.name), dict[Node, Node]()
    for node in graph.live_nodes:
        if (op := node.op if node.is_constant else _stacked_op(node)) is None:
            return None
        type, operands = node.type, (twins[x] for x in node.inputs)
        twins[node] = twin.add(op, *operands, dtype=type.dtype, step=type.step, zero=type.zero)
    if any(x.is_constant for x in graph.outputs.values()):
        return None
    twin.set_outputs({name: twins[x] for name, x in graph.outputs.items()})
    return twin if any(isinstance(x.op, ops.Dense) for x in twins) else None


def _stacked_op(node: Node) -> Op | None:
    op = node.op
    if isinstance(op, ops.Input | ops.Reshape):
        return replace(op, shape=(STACK, *op.shape))
    if isinstance(op, ops.Transpose):
        return replace(op, order=(0, *(axis + 1 for axis in op.order)))
    if isinstance(op, ops.Reduce):
        return replace(op, axes=op.batch_axes)
    same_rank = all(len(x.shape) == len(node.shape) > 0 for x in node.variables)
    by_rows = node.has(Trait.ELEMENTWISE) or isinstance(op, ops.Dense)
    return op if same_rank and by_rows else None
