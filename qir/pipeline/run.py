"""Runs a pipeline."""

from collections.abc import Sequence

from qir.ir import Graph
from qir.ir.verify import verify
from qir.pipeline.context import Context
from qir.plugins.components import Pass


def run_pipeline(graph: Graph, pipeline: str | Sequence[Pass], context: Context) -> Graph:
    if isinstance(pipeline, str):
        pipeline = [context.registry.create("pass", name) for name in pipeline.split(",") if name]
    graph = graph.copy()
    for step in pipeline:
        graph = step.run(graph, context) or graph
        verify(graph)
    return graph
