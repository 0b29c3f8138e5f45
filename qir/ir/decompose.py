"""Replaces the ops that a pass or backend does not know with their decompositions."""

from collections.abc import Callable

from qir.errors import UnsupportedError
from qir.ir.graph import Graph
from qir.ir.node import Node

MAX_DEPTH = 32


def decompose(graph: Graph, known: Callable[[Node], bool]) -> list[Node]:
    """Decompose the nodes that are not `known`, in place, and return those that cannot be."""
    for _ in range(MAX_DEPTH):
        unknown = [node for node in graph.live_nodes if not known(node)]
        stuck = []
        for node in unknown:
            if (simpler := node.op.decompose(graph, node)) is None:
                stuck.append(node)
                continue
            graph.replace(node, simpler)
            if simpler not in node.inputs:
                graph.rename(simpler, node.name)
        if len(stuck) == len(unknown):
            return stuck
    raise UnsupportedError(f"{unknown[0]} is still decomposing after {MAX_DEPTH} rounds")
