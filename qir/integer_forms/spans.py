"""Finds the values whose small elements matter as much as their large ones."""

from enum import Enum, auto

from qir import ops
from qir.ir import Graph, Node, Trait, constant_values


class Span(Enum):
    """How a value reaches a logarithm, a root or a divisor."""

    POWER = auto()  # with its ratios intact
    AMPLITUDE = auto()  # squared, so that it needs half the bits


def spanning_octaves(graph: Graph) -> dict[Node, Span]:
    """The float values that no uniform grid of 8 or 16 bits serves, which lowering keeps wide.

    Powers run back through scales, sums and moves as far as the squares that made them.
    Amplitudes run back from there to a layer, and on through any filters between it and an input.
    """
    filtered: set[Node] = set()  # the linear functions of the inputs
    for node in graph.nodes:
        is_linear = node.has(Trait.AFFINE | Trait.MOVES | Trait.WEIGHTED) or not node.is_float
        if (is_linear or not node.inputs) and filtered.issuperset(node.variables):
            filtered.add(node)
    found: dict[Node, Span] = {}
    for node in reversed(graph.nodes):
        operands, span = _spanning_operands(node, found.get(node), node in filtered)
        for x in operands if node.is_float else ():
            if x.is_float and not x.is_constant and found.get(x) is not Span.POWER:
                found[x] = span
    return found


def _spanning_operands(
    node: Node, span: Span | None, is_filtered: bool
) -> tuple[tuple[Node, ...], Span]:
    """The operands of `node` that span many octaves, and how, given its own `span`."""
    op = node.op
    if isinstance(op, ops.Log) or (isinstance(op, ops.Power) and op.exponent < 1):
        return node.inputs, Span.POWER
    if isinstance(op, ops.Div) and not node.inputs[1].is_constant:
        return node.inputs[1:], Span.POWER
    if span is Span.POWER and _keeps_ratios(node):
        return node.inputs, span
    makes_power = isinstance(op, ops.Power | ops.Stft) or ops.squared(node)
    goes_on = makes_power or is_filtered or node.has(Trait.AFFINE | Trait.MOVES)
    return node.inputs if span and goes_on else (), Span.AMPLITUDE


def _keeps_ratios(node: Node) -> bool:
    """Whether the result is small only where its operands are."""
    if node.has(Trait.WEIGHTED):  # a filter bank, such as mel's
        return bool((constant_values(node.inputs[1]) >= 0).all())
    sums = ops.Add | ops.Clip | ops.Maximum | ops.Minimum | ops.Abs
    return node.has(Trait.AFFINE | Trait.MOVES | Trait.POOLS) or isinstance(node.op, sums)
