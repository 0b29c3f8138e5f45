"""Finds the values whose small elements matter as much as their large ones."""

from qir import ops
from qir.ir import Graph, Node, Trait, constant_values


def spanning_octaves(graph: Graph) -> set[Node]:
    """The float values that reach a logarithm, a root or a divisor with their ratios intact.

    No uniform grid of 8 or 16 bits serves these, so lowering keeps them wide. They run back
    through scales, sums and moves as far as the powers, products or layers that made them.
    """
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        op = node.op
        if not node.is_float:
            continue
        if isinstance(op, ops.Log) or (isinstance(op, ops.Power) and op.exponent < 1):
            operands = node.inputs
        elif isinstance(op, ops.Div) and not node.inputs[1].is_constant:
            operands = node.inputs[1:]
        else:
            operands = node.inputs if node in found and _keeps_ratios(node) else ()
        found.update(x for x in operands if x.is_float and not x.is_constant)
    return found


def _keeps_ratios(node: Node) -> bool:
    """Whether the result is small only where its operands are."""
    if node.has(Trait.WEIGHTED):  # a filter bank, such as mel's
        return bool((constant_values(node.inputs[1]) >= 0).all())
    sums = ops.Add | ops.Clip | ops.Maximum | ops.Minimum | ops.Abs
    return node.has(Trait.AFFINE | Trait.MOVES | Trait.POOLS) or isinstance(node.op, sums)
