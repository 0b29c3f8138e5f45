"""Writes the IR's own text form."""

from dataclasses import dataclass, field
from pathlib import Path

from qir import Backend, Target
from qir.ir import Graph


@dataclass(frozen=True)
class TextBackend(Backend):
    """Writes a graph of any stage as text, with its large arrays in a safetensors file."""

    name = "qir"
    suffixes = (".qir",)

    inline: bool = field(default=False, metadata={"help": "keep large arrays in the text too"})

    def export(self, graph: Graph, path: Path, target: Target | None) -> dict[Path, bytes]:
        from qir.text import format_files, format_graph

        return {path: format_graph(graph).encode()} if self.inline else format_files(graph, path)
