"""Limits on a range that follow from the graph, whatever the data."""

import numpy as np

from qir.ir import Graph, Node
from qir.ops import Clip, HardSwish, Input, MaxPool
from qir.quantization import original

# Past these, a function is within 2^-16 of where it ends.
_BENDS = {
    "hard_swish": (-3, np.inf),
    "silu": (-14, np.inf),
    "gelu": (-5, np.inf),
    "sigmoid": (-12, 12),
    "tanh": (-6, 6),
}


def useful_range(graph: Graph, quantizer: Node) -> tuple[float, float]:
    """The reals that a quantizer's operand can reach, and that its reader can tell apart."""
    lo, hi = _possible(original(quantizer))
    reader = graph.sole_reader(quantizer)
    while reader and isinstance(reader.op, MaxPool):
        reader = graph.sole_reader(reader)
    if reader is None:
        return lo, hi
    op = reader.op
    ends = (op.lo, op.hi) if isinstance(op, Clip) else _BENDS.get(op.name, (lo, hi))
    return max(lo, ends[0]), min(hi, ends[1])


def _possible(node: Node) -> tuple[float, float]:
    match node.op:
        case Clip(lo=lo, hi=hi) | Input(range=(lo, hi)):
            return lo, hi
        case HardSwish():
            return -0.375, np.inf
    return {"sigmoid": (0, 1), "tanh": (-1, 1)}.get(node.op.name, (-np.inf, np.inf))
