"""Computing only the tokens that are read.

A classifier keeps one token of its last block. Every layer after that block's keys and values
treats tokens apart, so the slice can come before them:

    slice(dense(x))    =>    dense(slice(x))
"""

from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import Graph, Node, Op, Role, Shape, constant_reals


def drop_unread_tokens(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node not in graph or not (cut := _only_part_read(graph, node)):
            continue
        if not (narrower := _for_tokens(graph, node, cut)):
            continue
        op, operands = narrower
        part = graph.add(op, *operands)
        for reader in graph.readers(node):
            graph.replace(reader, part)
        graph.rename(part, node.name)
        graph.mark(part, node.origin, Role.PART)


def _only_part_read(graph: Graph, node: Node) -> slice | None:
    """The tokens of a float [..., tokens, channels] that are all that its readers take."""
    if not node.is_float or node.is_constant or graph.is_output(node) or len(node.shape) < 2:
        return None
    cuts = set()
    for reader in graph.readers(node):
        op, shape = reader.op, reader.shape
        if not isinstance(op, ops.Slice) or shape != (*node.shape[:-2], shape[-2], node.shape[-1]):
            return None
        cuts.add((op.starts[-2], op.stops[-2], op.strides[-2]))
    return slice(*cuts.pop()) if len(cuts) == 1 else None


def _has_tokens(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-2] > 1


def _for_tokens(graph: Graph, node: Node, cut: slice) -> tuple[Op, list[Node]] | None:
    """The op and the operands that give those tokens alone."""
    op, first, others = node.op, node.inputs[:1], node.inputs[1:]

    def sliced(x: Node) -> Node:
        if not _has_tokens(x.shape):
            return x
        if x.is_constant:
            return graph.constant(constant_reals(x)[..., cut, :], x.name)
        rank = len(x.shape)
        starts, strides = (*[0] * (rank - 2), cut.start, 0), (*[1] * (rank - 2), cut.step, 1)
        with graph.parts_of(x):
            return graph.add(ops.Slice(starts, (*x.shape[:-2], cut.stop, x.shape[-1]), strides), x)

    if isinstance(op, ops.Attention) and not op.causal:
        queries, keys, values, *masks = node.inputs
        bias = op.bias[..., cut, :] if _has_tokens(op.bias.shape) else op.bias
        return replace(op, bias=bias), [sliced(queries), keys, values, *map(sliced, masks)]
    if isinstance(op, ops.Binary):
        return op, [*map(sliced, node.inputs)]
    per_token = isinstance(op, ops.Dense | ops.Normalize | ops.Pointwise)
    uniform = all(np.ndim(value) < 2 for value in op.attributes().values())
    if per_token and uniform and len(node.shape) - 2 not in op.mixed_axes(node):
        return op, [*map(sliced, first), *others]
    return None
