"""Reads the IR's own text form."""

from dataclasses import dataclass
from pathlib import Path

from qir import Frontend, Graph, LoadOptions


@dataclass(frozen=True)
class TextFrontend(Frontend):
    """Reads a graph of any stage from the text form."""

    name = "qir"
    suffixes = (".qir",)

    def load(self, source: Path, options: LoadOptions) -> Graph:
        from qir.text import read_graph

        return read_graph(source, options.ops)
