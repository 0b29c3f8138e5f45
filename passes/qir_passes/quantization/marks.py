"""How these passes mark what they add, so that the float network can always be recovered.

A quantizer of theirs is named after its operand, with `.q`. They never overwrite a weight or a
bias: they add a constant to it, in a node named with `.fix`. A model's own quantizers have no
such mark, and are left alone.
"""

import re

import numpy as np

from qir.ir import Array, Graph, Node
from qir.ops import Add, Quantize

RECIPE = "quantized_by"  # the key in `graph.meta` that lists the passes applied

_QUANTIZER = re.compile(r"\.q(_\d+)?$")
_CORRECTION = re.compile(r"\.fix(_\d+)?$")


def quantizer_name(operand: Node) -> str:
    return f"{operand.name}.q"


def is_placed(node: Node) -> bool:
    """Whether `node` is a quantizer that `calibrate` placed."""
    return isinstance(node.op, Quantize) and bool(_QUANTIZER.search(node.name))


def is_correction(node: Node) -> bool:
    return isinstance(node.op, Add) and bool(_CORRECTION.search(node.name))


def original(node: Node) -> Node:
    """The node of the float network that `node` stands for."""
    while is_placed(node) or is_correction(node):
        node = node.inputs[0]
    return node


def corrected(graph: Graph, node: Node, change: Array) -> Node:
    """A node for the original of `node`, plus `change`."""
    base = original(node)
    amount = graph.constant(change.astype(np.float32), f"{base.name}.change")
    return graph.add(Add(), base, amount, name=f"{base.name}.fix")


def float_network(graph: Graph) -> Graph:
    """A copy of `graph` without the marked nodes. Every other node keeps its name."""
    twin = graph.copy()
    if twin.meta.pop(RECIPE, None):
        for node in reversed(twin.nodes):
            if node in twin and (base := original(node)) is not node:
                twin.replace(node, base)
    return twin
