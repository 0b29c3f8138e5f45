"""Finds the float functions that tables, and the integer softmax, were made from."""

import numpy as np

from qir import ops
from qir.ir import Array, Node


def _places(op: ops.Table, node: Node) -> Array:
    """The real operand of each entry."""
    values = op.start + (np.arange(op.entries.shape[-1]) << op.shift)
    return np.asarray(values * node.inputs[0].type.step.max())


def table_function(op: ops.Table, node: Node) -> ops.Pointwise | None:
    """The function that a table remembers, unless its steps or entries have changed since."""
    function = op.source
    if not function or op.entries.ndim > 1 or any(x.type.step.ndim for x in (node, *node.inputs)):
        return None
    places = _places(op, node)
    with np.errstate(all="ignore"):
        results = (function.function(places) - op.rectified * places.clip(0)) / node.type.step
    errors = np.abs(results.clip(op.entries.min(), op.entries.max()) - op.entries)
    # The entries of a short table are fitted, and lie a little off the function.
    return function if (errors <= 1 + bool(op.shift) * np.ptp(op.entries) / 8).all() else None


def rectified_function(node: Node) -> ops.Pointwise | None:
    """The function that `node` completes, if it adds `max(x, 0)` to a table that left that out."""
    table, positive = node.inputs
    if not (isinstance(node.op, ops.Add) and isinstance(positive.op, ops.Maximum)):
        return None
    x, floor = positive.inputs
    if isinstance(table.op, ops.Table) and table.op.rectified and table.inputs == (x,):
        return None if floor.bounds.magnitude else table_function(table.op, table)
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
