"""Making one op of attention, so that its scores are never stored and its heads never moved.

    softmax(q @ k * scale + bias, mask) @ v    =>    attention(queries, keys, values, mask)

The op takes [tokens, channels], as the dense layers before it give them. So it also replaces the
reshapes, transposes and slices that split heads and join them, however a source spells those.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qir import Layer, Match, ops, rewrite, rule
from qir.integer_forms import HIDDEN
from qir.ir import Array, Floats, Graph, Node, Shape, Trait, collapsed, constant_reals
from qir_passes.pruning.tokens import drop_unread_tokens


def fuse_attention(graph: Graph) -> None:
    if rewrite(graph, _attention, repeat=False):
        rewrite(graph, _undone_moves, _split_dense, repeat=False)
        graph.remove_dead()
        drop_unread_tokens(graph)


class _Scores(NamedTuple):
    """A softmax's operand, as `product * scale + bias`."""

    product: Node
    scale: float
    bias: Floats


def _private_chain(graph: Graph, node: Node) -> Iterator[Node]:
    """`node` and the first operands before it, while each has only one reader."""
    while node.variables and node.is_float and graph.sole_reader(node):
        yield node
        node = node.variables[0]


def _regroups(node: Node) -> bool:
    """Whether `node` only reshapes the axes before those of a matrix."""
    return isinstance(node.op, ops.Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _scores(graph: Graph, logits: Node) -> _Scores | None:
    scale, bias = 1.0, np.zeros(())
    for node in _private_chain(graph, logits):
        if isinstance(node.op, ops.MatMul):
            return _Scores(node, scale, bias) if scale > 0 else None
        if node.has(Trait.AFFINE):
            factor, shift = map(collapsed, node.op.affine(node))
            if factor.ndim:
                return None
            shift = np.broadcast_to(shift, node.shape).reshape(logits.shape)
            scale, bias = scale * float(factor), bias + scale * collapsed(shift)
        elif not _regroups(node):
            return None
    return None


@rule(Layer(ops.MatMul))
def _attention(graph: Graph, match: Match) -> Node | None:
    shares, v = match.root.inputs
    softmax = next((node for node in _private_chain(graph, shares) if not _regroups(node)), None)
    if not (softmax and isinstance(softmax.op, ops.Softmax | ops.MaskedSoftmax)):
        return None
    logits, *masks = softmax.inputs
    if softmax.op.axis != len(logits.shape) - 1 or not (scores := _scores(graph, logits)):
        return None
    (q, k), (*leading, queries, keys) = scores.product.inputs, logits.shape
    if any(math.prod(x.shape[:-2]) != math.prod(leading) for x in (q, k, v, match.root)):
        return None  # an operand is broadcast
    heads = leading[-1] if leading else 1
    shape = (math.prod(leading) // heads, heads, queries, keys)
    hidden = scores.bias <= HIDDEN
    mask_shapes = [_among_groups(mask.shape, logits.shape) for mask in masks]
    if not all(mask_shapes) or (masks and hidden.any()) or keys > ops.IntAttention.MOST_KEYS:
        return None

    def per_score(array: Array) -> Array:
        return collapsed(np.broadcast_to(array, logits.shape).reshape(shape))

    causal = False
    with graph.parts_of(match.root):
        if hidden.any() or (masks and masks[0].is_constant):
            seen = per_score(constant_reals(masks[0]) >= 0.5 if masks else ~hidden)
            causal = np.array_equal(seen, ops.Attention.causal_mask(shape))
            masks = [] if causal or seen.all() else [graph.constant(seen, f"{softmax.name}.mask")]
        elif masks:
            masks = [ops.reshaped(graph, masks[0], mask_shapes[0][shape[0] == 1 :])]
        (q, q_scale), (k, k_scale), (v, _) = (
            _by_token(graph, x, shape[:2], swapped=x_is_k, scaled=scaled)
            for x, x_is_k, scaled in ((q, False, True), (k, True, True), (v, False, False))
        )
        bias = per_score(np.where(hidden, 0, scores.bias))
        op = ops.Attention(heads, causal, scores.scale * q_scale * k_scale, bias)
        y = graph.add(op, q, k, v, *masks, name=f"{match.root.name}.attention")
        y = graph.add(ops.Reshape((shape[0], queries, heads, match.root.type.channels)), y)
        return graph.add(ops.Reshape(match.root.shape), graph.add(ops.Transpose((0, 2, 1, 3)), y))


def _among_groups(mask: Shape, scores: Shape) -> Shape:
    """The shape of a mask for [groups, heads, queries, keys], or () if it has none."""
    rank = max(len(scores), 4)
    mask, scores = ((1,) * (rank - len(shape)) + shape for shape in (mask, scores))
    groups = math.prod(mask[:-3])
    return (groups, *mask[-3:]) if groups in (1, math.prod(scores[:-3])) else ()


def _places(x: Node) -> Array:
    return np.arange(x.type.size, dtype=np.int32).reshape(x.shape)


def _sources(x: Node, places: Array, scaled: bool) -> Iterator[tuple[Node, Array, float]]:
    """`x` and the tensors that it was moved from, and perhaps `scaled` from. With each come the
    flat places in it of the elements at `places` in `x`, and the factor between them."""
    factor = 1.0
    while True:
        yield x, places, factor
        if isinstance(x.op, ops.Move) and not isinstance(x.op, ops.Pad) and x.variables:
            places = x.op.compute(_places(x.inputs[0])[None]).ravel()[places]
        elif scaled and x.variables and (affine := ops.channel_affine(x)):
            if affine[0].ndim or affine[0] <= 0 or affine[1].any():
                return
            factor *= float(affine[0])
        else:
            return
        x = x.variables[0]


def _by_token(
    graph: Graph, x: Node, leading: Shape, *, swapped: bool, scaled: bool
) -> tuple[Node, float]:
    """From a matrix for each group and head to [groups?, tokens, channels], less a factor."""
    apart, order = (*leading, *x.shape[-2:]), (0, 3, 1, 2) if swapped else (0, 2, 1, 3)
    places = _places(x).reshape(apart).transpose(order)
    shape = (*places.shape[:2], math.prod(places.shape[2:]))[leading[0] == 1 :]
    found = None
    for source, at, factor in _sources(x, places.reshape(-1, shape[-1]), scaled):
        first = int(at[0, 0])
        rows = _places(source).reshape(-1, source.type.channels)
        if np.array_equal(at, rows[:, first : first + shape[-1]]):
            found = source, first, factor
    if not found:
        moved = graph.add(ops.Transpose(order), ops.reshaped(graph, x, apart))
        return graph.add(ops.Reshape(shape), moved), 1.0
    source, first, factor = found
    if source.type.channels > shape[-1]:
        *others, _ = source.shape
        part = ops.Slice(
            (*[0] * len(others), first), (*others, first + shape[-1]), (1,) * len(source.shape)
        )
        source = graph.add(part, source)
    return ops.reshaped(graph, source, shape), factor


@rule(Layer(Trait.LAYOUT, Layer(Trait.LAYOUT, shared=True)))
def _undone_moves(graph: Graph, match: Match) -> Node | None:
    """Changes of layout that together leave the elements in their order are one reshape."""
    root = match.root
    in_order = [
        source
        for source, at, _ in _sources(root, _places(root), scaled=False)
        if source.type.size == at.size and np.array_equal(at, _places(root))
    ]
    if (source := in_order[-1]) in (root, *root.inputs):
        return None
    if isinstance(source.op, ops.Attention) and source.shape == root.shape:
        graph.mark(source, root.origin, root.role)
    return ops.reshaped(graph, source, root.shape)


def _is_channel_slice(node: Node) -> bool:
    return isinstance(node.op, ops.Slice) and node.shape[:-1] == node.inputs[0].shape[:-1]


@rule(Layer(ops.Dense, where=lambda node: node.inputs[1].is_float))
def _split_dense(graph: Graph, match: Match) -> Node | None:
    """One layer for queries, keys and values becomes three, whose results need no slicing."""
    layer, readers = match.root, graph.readers(match.root)
    if graph.is_output(layer) or not readers or not all(map(_is_channel_slice, readers)):
        return None
    if sum(reader.type.channels for reader in readers) > layer.type.channels:
        return None
    x, *constants = layer.inputs
    for i, reader in enumerate(readers):
        assert isinstance(reader.op, ops.Slice)
        rows = slice(reader.op.starts[-1], reader.op.stops[-1], reader.op.strides[-1])
        parts = [graph.constant(constant_reals(c)[rows], f"{c.name}.{i}") for c in constants]
        with graph.parts_of(layer):
            graph.replace(reader, graph.add(layer.op, x, *parts, name=f"{layer.name}.{i}"))
    return layer
