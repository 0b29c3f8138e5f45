"""ONNX export, and onnxruntime as an engine. Both libraries load only when they are used."""

from dataclasses import dataclass
from pathlib import Path

from qir.ir import Graph
from qir.plugins.components import Backend, Target
from qir.runner import Runner


@dataclass(frozen=True)
class OnnxBackend(Backend):
    """Writes a graph of any stage as an ONNX model."""

    name = "onnx"
    suffixes = (".onnx",)

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        from qir_backends.onnx.exact import ExactWriter

        return {path: ExactWriter(graph).write().SerializeToString()}


@dataclass(frozen=True)
class OnnxRuntimeBackend(Backend):
    """Runs a graph of any stage in onnxruntime: the fast engine for float models."""

    name = "onnxruntime"

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        from qir_backends.onnx.session import SessionRunner

        return SessionRunner(graph, threads)
