"""A linear function of an embedding is another embedding, as after a one-hot code."""

from qir import Graph, Layer, Match, Node, ops, rule
from qir.ir import constant_reals


@rule(Layer(ops.Dense, Layer(ops.Embedding, "indices", "table")))
def absorb_dense(graph: Graph, match: Match) -> Node | None:
    """Unless the table grows much: a narrow one that a layer then widens saves memory."""
    table, (weights, *bias) = match["table"], match.root.inputs[1:]
    grown = table.shape[0] * weights.shape[0]
    is_small = grown <= 2 * (table.type.size + weights.type.size)
    if not (table.is_float and weights.is_float and is_small):
        return None
    rows = constant_reals(table) @ constant_reals(weights).T + sum(map(constant_reals, bias))
    return graph.add(ops.Embedding(), match["indices"], graph.constant(rows, weights.name))
