"""In a float model, a comparison that only selects between floats is no quantizer.

Left as a threshold, it would put the graph at the quantized stage, and so change its pipeline.
"""

import numpy as np

from qir import Trait, ops
from qir.integer_forms import in_integers
from qir.ir import Form, Graph, Node

_MOST_THRESHOLDS = 2  # a sign, or a test of equality


def _only_gate(graph: Graph, quantizers: list[Node]) -> bool:
    """Whether no layer with weights, and no output, gets a value made of quantizers alone."""
    discrete = set(quantizers)
    for node in graph.nodes:
        if node.variables and discrete.issuperset(node.variables):
            if node.has(Trait.WEIGHTED):
                return False
            discrete.add(node)
    return discrete.isdisjoint(graph.outputs.values())


def _in_floats(graph: Graph, node: Node, op: ops.Threshold) -> Node:
    count = op.at.shape[-1]
    first, second = (level * node.type.step for level in op.levels(node, np.arange(2)))
    total = graph.constant(first)
    for k in range(count):
        at, strict = op.at[..., k], np.broadcast_to(op.strict, op.at.shape)[..., k]
        # `x > at` is `ceil(clip(x - at, 0, 1))`, and `x >= at` is 1 minus the same for `at > x`.
        side = np.where(strict, 1, -1)
        x = graph.add(ops.Sub(), node.inputs[0], graph.constant(at * op.sign))
        x = graph.add(ops.Clip(0, 1), graph.add(ops.Mul(), x, graph.constant(op.sign * side)))
        x = graph.add(ops.Mul(), graph.add(ops.Ceil(), x), graph.constant((second - first) * side))
        if not strict.all():
            x = graph.add(ops.Add(), x, graph.constant((second - first) * ~strict))
        total = graph.add(ops.Add(), x, total)
    return total


def soften_gates(graph: Graph) -> None:
    quantizers = [node for node in graph.nodes if node.op.form is Form.QUANTIZER]
    gates = [
        (node, node.op)
        for node in quantizers
        if isinstance(node.op, ops.Threshold) and node.op.at.shape[-1] <= _MOST_THRESHOLDS
    ]
    if gates and len(gates) == len(quantizers) and _only_gate(graph, quantizers):
        for node, op in gates:
            graph.substitute(node, in_integers(graph, node, {}) or _in_floats(graph, node, op))
        graph.remove_dead()
