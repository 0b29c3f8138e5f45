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
            with graph.parts_of(node):
                simpler = node.op.decompose(graph, node)
            if simpler is None:
                stuck.append(node)
            elif simpler in node.inputs:
                graph.replace(node, simpler)
            else:
                graph.substitute(node, simpler)
        if len(stuck) == len(unknown):
            return stuck
    raise UnsupportedError(f"{unknown[0]} is still decomposing after {MAX_DEPTH} rounds")
