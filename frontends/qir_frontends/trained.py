"""The frontend for what `qir.trainable` returns."""

import sys
from dataclasses import dataclass
from typing import Any

from qir import Frontend, Graph, LoadOptions


@dataclass(frozen=True)
class TrainedFrontend(Frontend):
    """Takes back a module of `qir.trainable`, with what it has learned. Nothing is traced."""

    name = "trained"

    def accepts(self, source: object) -> bool:
        training = sys.modules.get("qir.training")  # if it was never imported, this is none
        return training is not None and isinstance(source, training.Trainable)

    def load(self, source: Any, options: LoadOptions) -> Graph:
        graph: Graph = source.to_graph()
        return graph
