"""ONNX export, and onnxruntime as an engine. Both libraries load only when they are used."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from qir import Backend, Runner, Target
from qir.ir import Graph


@dataclass(frozen=True)
class OnnxBackend(Backend):
    """Writes a graph of any stage as an ONNX model."""

    name = "onnx"
    suffixes = (".onnx",)

    form: Literal["exact", "qdq", "qonnx"] = field(
        default="exact",
        metadata={"help": "exact: qir's own results; qdq: for runtimes; qonnx: for FINN, hls4ml"},
    )
    activations: Literal["uint8", "int8"] = field(
        default="uint8", metadata={"help": "the type of activations in the qdq form"}
    )
    weights: Literal["uint8", "int8"] | None = field(
        default=None, metadata={"help": "that of 8-bit weights; by default, the activations'"}
    )

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        from qir_backends.onnx.qdq import QdqWriter
        from qir_backends.onnx.qonnx import QonnxWriter
        from qir_backends.onnx.rules import Writer

        if self.form == "qdq":
            signed = (
                kind == "int8" for kind in (self.activations, self.weights or self.activations)
            )
            writer: Writer = QdqWriter(graph, *signed)
        else:
            writer = QonnxWriter(graph) if self.form == "qonnx" else Writer(graph)
        return {path: writer.write().SerializeToString()}


@dataclass(frozen=True)
class OnnxRuntimeBackend(Backend):
    """Runs a graph of any stage in onnxruntime: the fast engine for float models."""

    name = "onnxruntime"

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        from qir_backends.onnx.session import SessionRunner

        return SessionRunner(graph, threads)
