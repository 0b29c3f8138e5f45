"""Finds the float functions that tables, and the integer softmax, were made from."""

import numpy as np

from qir import ops
from qir.ir import Array, Node

_KNOWN = (
    *(ops.Sigmoid(), ops.Tanh(), ops.HardSwish(), ops.Silu(), ops.Gelu(), ops.Gelu(True)),
    *(ops.Elu(), ops.Softplus(), ops.Erf(), ops.Exp(), ops.Abs(), ops.Log()),
)


def _places(op: ops.Table, node: Node) -> Array:
    """The real operand of each entry."""
    values = op.start + (np.arange(op.entries.shape[-1]) << op.shift)
    return np.asarray(values * node.inputs[0].type.step.max())


def table_function(op: ops.Table, node: Node) -> ops.Pointwise | None:
    """A function that, rounded and clamped, gives every entry to within a step."""
    if op.entries.ndim > 1 or any(x.type.step.ndim for x in (node, *node.inputs)):
        return None
    for function in _KNOWN:
        with np.errstate(all="ignore"):
            results = function.function(_places(op, node)) / node.type.step
        if (np.abs(results.clip(op.entries.min(), op.entries.max()) - op.entries) <= 1).all():
            return function
    return None


def softmax_parts(node: Node) -> tuple[Node, float, int, float] | None:
    """If `node` is the division in a softmax: the operand, its step, the axis, and what 1 is."""
    scaled, total = node.inputs
    if not (isinstance(scaled.op, ops.Rescale) and isinstance(total.op, ops.Sum)):
        return None
    (powers,), axes = total.inputs, total.op.axes
    if not isinstance(powers.op, ops.Table) or scaled.inputs != (powers, total) or len(axes) != 1:
        return None
    (gap,), entries = powers.inputs, powers.op.entries
    if isinstance(gap.op, ops.Rescale) and len(gap.inputs) == 1:
        (gap,) = gap.inputs
    if not isinstance(gap.op, ops.Sub):
        return None
    (peak, x), one = gap.inputs, scaled.op.multipliers[0] / 2.0**scaled.op.shift
    is_peak = isinstance(peak.op, ops.Max) and peak.op.axes == axes and peak.inputs == (x,)
    is_exp = np.abs(entries.max() * np.exp(-_places(powers.op, powers)) - entries).max() <= 1
    if is_peak and is_exp and one.size == 1:
        return x, float(gap.type.step.max()), axes[0], one.item()
    return None
