"""Limits on a range that follow from the graph, whatever the data."""

import numpy as np

from qir.ir import Array, Graph, Node
from qir.ops import Abs, Clip, Exp, Gelu, HardSwish, Input, MaxPool, Silu, Softplus
from qir.quantization import original

MASKED = -5000  # masks are -10,000 or less
_MASK_GAP = 30
_VANISHED = 16  # exp(-16) is under 2^-23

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


def mask_floor(x: Array, logits: Array) -> float:
    """Where the huge negative values of `x`, a term of a softmax's `logits`, can be clipped with
    no change to the result: if they are a mask, and so lie far from all other values."""
    usual = max(np.abs(each[each > MASKED]).max(initial=0) for each in (x, logits))
    is_mask = x[x <= MASKED].max(initial=-np.inf) < -_MASK_GAP * usual
    # Logits get up to three times what was seen, and the clipped ones must stay below all of them.
    return float(-(6 * usual + _VANISHED)) if is_mask else -np.inf


def _possible(node: Node) -> tuple[float, float]:
    match node.op:
        case Clip(lo=lo, hi=hi) | Input(range=(lo, hi)):
            return lo, hi
        case Silu():
            return -0.279, np.inf
        case Gelu():
            return -0.171, np.inf
        case HardSwish():
            return -0.375, np.inf
        case Abs() | Exp() | Softplus():
            return 0, np.inf
    return {"softmax": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 1)}.get(
        node.op.name, (-np.inf, np.inf)
    )
