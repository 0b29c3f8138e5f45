"""Hashes of what C is generated from."""

import hashlib
from typing import Any

import numpy as np

from qir.ir import Graph


def digest(*values: object) -> str:
    """Of graphs, arrays, bytes, tuples of these, and anything that its `repr` describes."""
    state = hashlib.sha256()
    _feed(state, values)
    return state.hexdigest()


def model_hash(graph: Graph) -> str:
    """Of what a program computes and what its layers are named. Saving it does not change that."""
    return digest(graph)[:16]


def _feed(state: Any, value: object) -> None:
    if isinstance(value, tuple):
        state.update(b"(%d" % len(value))
        for item in value:
            _feed(state, item)
    elif isinstance(value, Graph):
        _feed(
            state, ([x.name for x in value.inputs], [(k, x.name) for k, x in value.outputs.items()])
        )
        for node in sorted(value.live_nodes, key=lambda node: node.name):
            declared = (node.type.dtype, node.type.step, node.type.zero)
            operands = [x.name for x in node.inputs]
            _feed(state, (node, operands, declared, tuple(node.op.attributes().values())))
    elif isinstance(value, np.ndarray):
        state.update(f"{value.dtype.str}{value.shape}".encode())
        state.update(np.ascontiguousarray(value).data)
    else:
        state.update(value if isinstance(value, bytes) else f"{value!r},".encode())
