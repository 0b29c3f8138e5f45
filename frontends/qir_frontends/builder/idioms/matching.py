"""What the idioms share."""

import numpy as np

from qir import ops
from qir.ir import Array, Graph, Node
from qir.ir.evaluate import constant_reals

# Constants went through float32, perhaps more than once.
TOLERANCE = 1e-6


def with_constant(node: Node) -> tuple[Node, Node] | None:
    """The variable and the constant of an arithmetic op with one of each, if it keeps its shape."""
    if not isinstance(node.op, ops.Binary) or len(node.variables) != 1:
        return None
    x, constant = sorted(node.inputs, key=lambda operand: operand.is_constant)
    return (x, constant) if x.shape == node.shape else None


def affine_step(node: Node) -> tuple[Node, Array, Array] | None:
    """`x`, `scale` and `shift`, if `node` is `x * scale + shift` by one op with a constant."""
    if not (pair := with_constant(node)):
        return None
    x, c = pair[0], constant_reals(pair[1])
    one, zero, first = np.ones(()), np.zeros(()), node.inputs[0] is pair[0]
    match node.op:
        case ops.Add():
            return x, one, c
        case ops.Sub():
            return (x, one, -c) if first else (x, -one, c)
        case ops.Mul():
            return x, c, zero
        case ops.Div() if first and c.all():
            return x, 1 / c, zero
    return None


def snapped(array: Array) -> Array:
    """Undo the error that taking a reciprocal twice leaves in a float32 constant."""
    single = np.asarray(array, np.float32).astype(np.float64)
    return single if close(single, array, 1e-14) else array


def close(a: Array | float, b: Array | float, tolerance: float = TOLERANCE) -> bool:
    return bool(np.all(np.abs(a - b) <= tolerance * np.maximum(np.abs(a), np.abs(b))))


def substitute(graph: Graph, old: Node, new: Node) -> Node:
    """Put the new node in the place of the old one, under its name."""
    graph.replace(old, new)
    graph.rename(new, old.name)
    return new
