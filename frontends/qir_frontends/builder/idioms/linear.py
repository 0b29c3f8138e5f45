"""Sums, paddings and slices that mean less than they spell."""

from dataclasses import replace
from functools import partial

import numpy as np

from qir import Graph, Layer, Match, Node, Trait, ops, rule

_shared = partial(Layer, shared=True)
_ZERO = _shared(ops.Sub, "x", "x")


@rule(
    Layer(ops.Add, "x", _shared(ops.Sub, "q", "x")),
    Layer(ops.Sub, "x", _shared(ops.Sub, "x", "q")),
    Layer(ops.Sub, _shared(ops.Add, "q", "x"), "x"),
    Layer(ops.Add | ops.Sub, "q", _ZERO),
)
def drop_straight_through(graph: Graph, match: Match) -> Node | None:
    """A straight-through estimator, such as `x + (q - x)`, is `q`: the rest steers gradients."""
    q, root = match["q"], match.root
    return q if root.is_float and q.shape == root.shape and not q.is_constant else None


@rule(Layer(ops.Add, Layer(Trait.WEIGHTED, name="layer"), Layer(ops.Constant, name="bias")))
def attach_bias(graph: Graph, match: Match) -> Node | None:
    """A constant added to each channel of a layer that has no bias becomes its bias."""
    layer, bias, root = match["layer"], match["bias"], match.root
    fits = len(layer.inputs) == 2 and len(bias.shape) <= 1 and layer.shape == root.shape
    if not fits or not root.is_float or layer.is_constant:
        return None
    if bias.shape != layer.shape[-1:]:
        stored, kind, name = np.full(layer.shape[-1:], bias.op.stored), bias.type, bias.name
        graph.rename(bias, f"{name}.scalar")
        bias = graph.constant(stored, name, kind.dtype, kind.step, kind.zero)
    graph.update(layer, inputs=(*layer.inputs, bias))
    return layer


@rule(Layer(ops.Conv, _shared(ops.Pad, "x", name="pad")))
def absorb_padding(graph: Graph, match: Match) -> Node | None:
    """Zeros put around an image become the next convolution's padding."""
    conv, pad = match.root, match["pad"].op
    if pad.value or any(pad.interior) or pad.before[2] or pad.after[2]:
        return None
    pads = tuple(np.add(conv.op.pads, pad.before[:2] + pad.after[:2]))
    graph.update(conv, replace(conv.op, pads=pads), (match["x"], *conv.inputs[1:]))
    return conv


@rule(Layer(ops.Slice, _shared(ops.Slice, "x", name="inner")))
def merge_slices(graph: Graph, match: Match) -> Node:
    outer, inner = match.root.op, match["inner"].op
    ends = np.array([outer.starts, np.subtract(outer.stops, 1)]) * inner.strides + inner.starts
    strides = np.multiply(outer.strides, inner.strides)
    op = ops.Slice(tuple(ends[0]), tuple(ends[1] + 1), tuple(strides))
    graph.update(match.root, op, [match["x"]])
    return match.root
