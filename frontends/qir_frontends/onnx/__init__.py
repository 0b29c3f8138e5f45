"""The ONNX frontend: float, QDQ, QOperator and QONNX models."""

from dataclasses import dataclass
from pathlib import Path

from qir import Frontend, LoadOptions
from qir.ir import Graph


@dataclass(frozen=True)
class OnnxFrontend(Frontend):
    """Reads ONNX models: float, quantized (QDQ or QOperator) and QONNX."""

    name = "onnx"
    suffixes = (".onnx",)

    def load(self, source: Path, options: LoadOptions) -> Graph:
        from qir_frontends.onnx.importer import import_file

        return import_file(source, options)
