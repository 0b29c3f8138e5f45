"""TFLite export: fully int8 files for TFLite-Micro, LiteRT and Arm's Ethos-U."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from qir import Backend, Graph, Target
from qir_backends.c.target import Portable


@dataclass(frozen=True)
class Tflite(Portable):
    """The runtimes of `.tflite` files, which store every tensor in int8 with one scale.

    Its sizes are those of qir's own portable C for the same program.
    """

    name = "tflite"
    preset = "int8-portable"
    constraints: ClassVar = {
        "widest": 8,
        "activation_steps": "tensor",
        "fuse": False,
        "weight_zero": False,
        "precise": True,
    }


@dataclass(frozen=True)
class TfliteBackend(Backend):
    """Writes an 8-bit program with one step for each tensor as a TFLite model."""

    name = "tflite"
    suffixes = (".tflite",)
    target = Tflite.name

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        from qir_backends.tflite import layers, moves  # noqa: F401  (they register their rules)
        from qir_backends.tflite.writer import Writer

        return {path: Writer(graph).write()}
