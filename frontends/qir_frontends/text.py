"""Reads the IR's own text form."""

from dataclasses import dataclass
from pathlib import Path

from qir.errors import ModelError
from qir.ir import Graph
from qir.plugins.components import Frontend, LoadOptions
from qir.source import Source


@dataclass(frozen=True)
class TextFrontend(Frontend):
    """Reads a graph of any stage from the text form."""

    name = "qir"
    suffixes = (".qir",)

    def load(self, source: Path, options: LoadOptions) -> Graph:
        from qir.text import parse_graph

        return parse_graph(Source.read(source, ModelError), options.ops, source.parent)
