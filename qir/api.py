"""The Python interface."""

from pathlib import Path
from typing import Any

from qir.data import ArrayDataset
from qir.ir import Graph
from qir.ir.verify import verify
from qir.pipeline.context import Context
from qir.pipeline.run import run_pipeline
from qir.plugins.components import LoadOptions
from qir.plugins.registry import Registry
from qir.runner import Runner


def load(source: Any, example_inputs: Any = None) -> Graph:
    registry = Registry()
    source = Path(source) if isinstance(source, str) else source
    frontend = next(f() for f in registry.classes("frontend").values() if f().accepts(source))
    graph: Graph = frontend.load(source, LoadOptions(registry.classes("op"), example_inputs))
    verify(graph)
    return graph


def compile(graph: Graph, pipeline: Any, calib: Any = None, target: str = "host") -> Graph:
    registry = Registry()
    data = None if calib is None else ArrayDataset({graph.inputs[0].name: calib})
    return run_pipeline(graph, pipeline, Context(registry, registry.create("target", target), data))


def build(graph: Graph, backend: str = "numpy", threads: int = 1, target: str = "host") -> Runner:
    registry = Registry()
    return Context(registry, registry.create("target", target)).build(graph, backend, threads)
