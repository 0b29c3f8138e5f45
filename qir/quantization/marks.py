"""The nodes that quantizing adds, whose roles let the float network always be recovered.

Quantizing never overwrites a weight or a bias: it adds a `CORRECTION`. A model's own quantizers
are not `PLACED`, and are left alone.
"""

import numpy as np

from qir.ir import F32, Array, Graph, Node, Role, Trait, constant_reals
from qir.ops import Add
from qir.state import loops, set_body


def is_placed(node: Node) -> bool:
    """Whether `node` is a quantizer that `calibrate` placed."""
    return node.role is Role.PLACED


def has_placed_weights(node: Node) -> bool:
    return node.has(Trait.WEIGHTED) and is_placed(node.inputs[1])


def original(node: Node) -> Node:
    """The node of the float network that `node` stands for."""
    while node.role in (Role.PLACED, Role.CORRECTION):
        node = node.inputs[0]
    return node


def corrected(graph: Graph, node: Node, change: Array) -> Node:
    """A node for the original of `node`, plus `change`."""
    base = original(node)
    amount = graph.constant(change.astype(np.float32), f"{base.name}.change")
    correction = graph.add(Add(), base, amount, name=f"{base.name}.fix")
    graph.mark(correction, base.origin, Role.CORRECTION)
    return correction


def set_weights(graph: Graph, layer: Node, reals: Array) -> None:
    """Make the quantizer of a layer's weights round `reals` in place of the float weights."""
    quantizer = layer.inputs[1]
    change = reals - constant_reals(original(quantizer), np.float32)
    graph.update(quantizer, inputs=[corrected(graph, quantizer, change)])


def float_network(graph: Graph) -> Graph:
    """A copy of `graph` without what quantizing added. Every other node keeps its name."""
    twin = graph.copy()
    for node in reversed(twin.nodes):
        if node in twin and (base := original(node)) is not node:
            twin.replace(node, base)
    for loop in loops(twin):
        if loop[0].is_float:
            body = float_network(loop[0].op.body)
            for x in body.inputs:
                body.update(x, dtype=F32)
            set_body(twin, loop, body)
    return twin
