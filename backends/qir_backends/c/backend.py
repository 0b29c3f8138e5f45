"""The backend that writes a `.c` file and its header."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from qir.ir import Graph
from qir.plugins.components import Backend, Target
from qir.runner import Runner
from qir_backends.c.code import identifier
from qir_backends.c.header import entry_points, header
from qir_backends.c.program import Program
from qir_backends.c.target import Portable, c_target


@dataclass(frozen=True)
class CBackend(Backend):
    """Writes an integer program as one C99 file and its header: no heap, float or library."""

    name = "c"
    suffixes = (".c",)

    prefix: str = field(
        default="", metadata={"help": "the start of every public name; by default, the file's name"}
    )

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        program = Program.of(graph, c_target(target or Portable()))
        prefix = identifier(self.prefix or path.stem)
        source = f"{program.layers_text()}\n{entry_points(program, prefix)}"
        return {path: source.encode(), path.with_suffix(".h"): header(program, prefix).encode()}

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        """Run the portable C, which is what a file holds unless a target is named."""
        from qir_backends.native.runner import NativeRunner

        return NativeRunner(graph.copy(), Portable(), threads)
