"""A built model: what every backend's `build` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qir.data.fitting import as_array, by_input, common_length, fitted, reals
from qir.data.indices import check_indices, checked_lookups
from qir.errors import UnsupportedError
from qir.ir import Array, Graph
from qir.ops import State


class Runner:
    """Call it with real values, in the source model's layout, at any batch size.

    If the model has state, the first axis is time instead, and the state lasts between calls.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._inputs = graph.data_inputs
        self._next = {x.name: x.op.next for x in graph.state if isinstance(x.op, State)}
        self._state: dict[str, Array] | None = None
        self.lookups = checked_lookups(graph)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """From a float32 batch for each input, already checked, to one for each output.

        State counts among both: this is one step of independent streams, and remembers nothing.
        """
        raise NotImplementedError

    def step(self, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """`run`, with the next state apart from the other outputs, and by its inputs' names."""
        outputs = self.run(inputs)
        state = {name: outputs[output] for name, output in self._next.items()}
        return {k: y for k, y in outputs.items() if k not in self._next.values()}, state

    def stream(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """As `run`, for steps in time of the inputs and outputs that are not state."""
        state, parts = self._state or first_state(self.graph, 1), []
        for i in range(len(next(iter(inputs.values())))):
            outputs, state = self.step({k: x[i : i + 1] for k, x in inputs.items()} | state)
            parts.append(outputs)
        self._state = {name: x.copy() for name, x in state.items()}  # it may be a view of `inputs`
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def reset(self) -> None:
        """Put the state back to what it was before the first call."""
        self._state = None

    def trace(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """As `run`, but giving each layer's tensor as it is stored, by the layer's name."""
        raise UnsupportedError("this backend cannot trace layers; use the numpy backend")

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """One array for each input: in order, by name or in a dict. Several outputs come as a
        tuple. A sample without a batch axis gives results without one."""
        nodes, run = self._inputs, self.stream if self._next else self.run
        if len(args) == 1 and not named and len(nodes) == 1 and type(x := args[0]) is np.ndarray:
            (node,) = nodes  # data that fits as it is takes the short way: small models notice
            fits = x.dtype == np.float32 and x.shape[1:] == node.shape and x.size and x.ndim
            if fits and not self.lookups:
                return _results(run({node.name: reals(x, node.name)}), batched=True)
        if args and isinstance(args[0], Mapping):
            args, named = args[1:], {**args[0], **named}
        given = zip(nodes, by_input(nodes, args, named), strict=True)
        fit = {node.name: fitted(as_array(x, "the data"), node) for node, x in given}
        inputs = {name: reals(batch, name) for name, (batch, _) in fit.items()}
        common_length(inputs)
        check_indices(self.lookups, inputs)
        return _results(run(inputs), any(batched for _, batched in fit.values()))


def first_state(graph: Graph, streams: int) -> dict[str, Array]:
    """The state after a reset, as a batch."""
    return {
        x.name: np.full((streams, *x.shape), x.op.initial, np.float32)
        for x in graph.inputs
        if isinstance(x.op, State)
    }


def _results(outputs: Mapping[str, Array], batched: bool) -> Any:
    results = tuple(outputs.values() if batched else (y[0] for y in outputs.values()))
    return results[0] if len(results) == 1 else results
