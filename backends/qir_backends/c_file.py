"""The backend that writes a `.c` file and its header."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from qir import Backend, Runner, Target
from qir.ir import Graph
from qir_backends.c.code import identifier
from qir_backends.c.header import header, source_file
from qir_backends.c.program import Program
from qir_backends.c.target import Portable, c_target
from qir_backends.c.vectors import random_vector


@dataclass(frozen=True)
class CBackend(Backend):
    """Writes an integer program as one C99 file and its header: no heap, float or library."""

    name = "c"
    suffixes = (".c",)

    prefix: str = field(
        default="", metadata={"help": "the start of every public name; by default, the file's name"}
    )
    self_test: bool = field(
        default=False, metadata={"help": "add a sample, and a function that checks its outputs"}
    )

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        device = c_target(target or Portable())
        program = Program.of(graph, device)
        device.check(graph)
        vector = random_vector(graph) if self.self_test else None
        prefix = identifier(self.prefix or path.stem)
        source = source_file(program, prefix, vector)
        declarations = header(program, prefix, self.self_test)
        return {path: source.encode(), path.with_suffix(".h"): declarations.encode()}

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        """Run the portable C, which is what a file holds unless a target is named."""
        from qir_backends.native.runner import NativeRunner

        return NativeRunner(graph.copy(), Portable(), threads)
