"""A built model: what every backend's `build` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qir.data.fitting import as_array, by_input, common_length, fitted, reals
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

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """One array for each input: in order, by name or in a dict. Several outputs come as a
        tuple. A sample without a batch axis gives results without one."""
        nodes = self.graph.inputs
        if len(args) == 1 and not named and len(nodes) == 1 and type(x := args[0]) is np.ndarray:
            (node,) = nodes  # data that fits as it is takes the short way: small models notice
            if x.dtype == np.float32 and x.shape[1:] == node.shape and x.size and x.ndim:
                return _results(self.run({node.name: reals(x, node.name)}), batched=True)
        if args and isinstance(args[0], Mapping):
            args, named = args[1:], {**args[0], **named}
        given = zip(nodes, by_input(nodes, args, named), strict=True)
        fit = {node.name: fitted(as_array(x, "the data"), node) for node, x in given}
        inputs = {name: reals(batch, name) for name, (batch, _) in fit.items()}
        common_length(inputs)
        return _results(self.run(inputs), any(batched for _, batched in fit.values()))


def _results(outputs: Mapping[str, Array], batched: bool) -> Any:
    results = tuple(outputs.values() if batched else (y[0] for y in outputs.values()))
    return results[0] if len(results) == 1 else results
