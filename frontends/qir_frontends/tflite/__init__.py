"""The TFLite frontend. A quantized file loads as the integer program that TFLite-Micro runs."""

from dataclasses import dataclass
from pathlib import Path

from qir import Frontend, LoadOptions
from qir.ir import Graph


@dataclass(frozen=True)
class TfliteFrontend(Frontend):
    """Reads TFLite models: float, with quantized weights, or fully quantized."""

    name = "tflite"
    suffixes = (".tflite",)

    def load(self, source: Path, options: LoadOptions) -> Graph:
        from qir_frontends.tflite.importer import import_file

        return import_file(source, options)
