"""The record of the passes that quantized a graph, which lets them come in any order.

`calibrate` and `equalize` need the float network. On a graph that has been through other passes
of this package, they start again from it and then repeat those passes.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict

from qir.ir import Graph
from qir.pipeline.context import Context
from qir.plugins.components import Pass
from qir_passes.quantization.marks import RECIPE


def record(graph: Graph, step: Pass) -> None:
    graph.meta[RECIPE] = (*graph.meta.get(RECIPE, ()), f"{step.name} {json.dumps(asdict(step))}")


def recorded(graph: Graph, context: Context) -> list[Pass]:
    """The passes applied so far: `calibrate` first, and then the refinements."""
    classes = context.registry.classes("pass")
    entries = (entry.partition(" ") for entry in graph.meta.get(RECIPE, ()))
    return [classes[name](**json.loads(options)) for name, _, options in entries]


def replay(graph: Graph, steps: Iterable[Pass], context: Context) -> Graph:
    for step in steps:
        graph = step.run(graph, context) or graph
    return graph
