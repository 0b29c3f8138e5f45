"""The NumPy backend: the reference that every other backend must equal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qir import Backend, Runner, Target
from qir.ir import Array, Evaluator, Graph, Node, input_values

# Samples go through in groups whose largest tensor has about this many elements: enough to hide
# NumPy's cost per call, and few enough to stay in the cache.
_GROUP_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class NumpyBackend(Backend):
    """Runs a graph of any stage in NumPy. Its integers define what a program computes."""

    name = "numpy"

    def build(self, graph: Graph, target: Target, threads: int) -> Runner:
        return NumpyRunner(graph.copy())


class NumpyRunner(Runner):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._layers = [node for node in graph.live_nodes if not node.is_constant]
        self._evaluator = Evaluator(
            [*self._layers, *(x for x in graph.outputs.values() if x.is_constant)]
        )
        self._group = max(1, _GROUP_ELEMENTS // max(node.type.size for node in self._layers))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graph,), {"_state": self._state}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self.graph.outputs
        values = self._values(inputs, list(outputs.values()))
        return {name: node.type.real(values[node]) for name, node in outputs.items()}

    def trace(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values = self._values(inputs, self._layers)
        return {node.name: node.type.stored(values[node]) for node in self._layers}

    def _values(self, inputs: Mapping[str, Array], wanted: list[Node]) -> dict[Node, Array]:
        parts: dict[Node, list[Array]] = {node: [] for node in wanted}
        for count, given in self._groups(inputs):
            for node, values in zip(parts, self._evaluator.run(given, parts), strict=True):
                parts[node].append(np.broadcast_to(values, (count, *node.shape)))
        return {node: np.concatenate(arrays) for node, arrays in parts.items()}

    def _groups(self, inputs: Mapping[str, Array]) -> Iterator[tuple[int, dict[Node, Array]]]:
        samples = len(next(iter(inputs.values())))
        for start in range(0, samples, self._group):
            group = {name: x[start : start + self._group] for name, x in inputs.items()}
            yield min(self._group, samples - start), input_values(self.graph.inputs, group)
