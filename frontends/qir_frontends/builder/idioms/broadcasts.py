"""Exporters expand a tensor before arithmetic that would broadcast it anyway."""

from qir import Graph, Layer, Match, Node, ops, rule


def _expands(node: Node) -> bool:
    return isinstance(node.op, ops.Take) and node.inputs[0].shape[node.op.axis] == 1


def _reads_expanded(node: Node) -> bool:
    uniform = not isinstance(node.op, ops.LeakyRelu)
    return node.is_float and uniform and any(map(_expands, node.inputs))


@rule(Layer(ops.Binary | ops.Pointwise, where=_reads_expanded))
def delay_broadcast(graph: Graph, match: Match) -> Node:
    """Compute on the small tensor, and expand the result if it is still small."""
    node = match.root
    take = next(filter(_expands, node.inputs))
    assert isinstance(take.op, ops.Take)
    small = graph.add(node.op, *(take.inputs[0] if x is take else x for x in node.inputs))
    if small.shape == node.shape:
        return small
    graph.rename(small, f"{node.name}.unexpanded")
    axis = take.op.axis + len(node.shape) - len(take.shape)
    return graph.add(ops.Take(axis, take.op.indices), small)
