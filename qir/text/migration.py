"""Brings up to date what earlier releases wrote."""

import re

from qir.ir import Graph, Role
from qir.ops import Add, Quantize

_SUFFIXES = ((Quantize, r"\.q(_\d+)?$", Role.PLACED), (Add, r"\.fix(_\d+)?$", Role.CORRECTION))


def migrate(graph: Graph) -> None:
    """Release 0.1 had no roles. It marked a calibrated graph in `meta`, and its nodes by name."""
    if graph.meta.pop("quantized_by", None):
        for node in graph.nodes:
            for op, suffix, role in _SUFFIXES:
                if isinstance(node.op, op) and re.search(suffix, node.name):
                    graph.mark(node, node.inputs[0].origin, role)
