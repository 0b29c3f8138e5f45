"""A built model: what every backend's `build` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir.ir import Array, Graph


class Runner:
    """Call it with real values, in the source model's layout, at any batch size."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """From a float32 batch for each input, already checked, to one for each output."""
        raise NotImplementedError

    def trace(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """As `run`, but giving each layer's tensor as it is stored, by the layer's name."""
        raise UnsupportedError("this backend cannot trace layers; use the numpy backend")

    def __call__(self, *args: Any, **named: Any) -> Any:
        """One array for each input, in order or by name. Several outputs come as a tuple."""
        given = dict(zip((node.name for node in self.graph.inputs), args, strict=False)) | named
        outputs = self.run({name: np.asarray(x, np.float32) for name, x in given.items()})
        return next(iter(outputs.values())) if len(outputs) == 1 else tuple(outputs.values())
