"""Follows an error in one tensor of a model to its outputs."""

from collections.abc import Mapping

import numpy as np

from qir.ir import Array, Graph, Node, constant_values, input_values, kernel_of
from qir.ops import Scan
from qir.summary import layers_of, operations

# What NumPy's work is worth in multiply-accumulates: for each element, and for each call.
_ELEMENT_WORK, _CALL_WORK = 40, 1e6
HELD_ELEMENTS = 1 << 23  # of all the tensors of one batch


def sample_work(graph: Graph) -> int:
    """About how long one sample takes in NumPy, in multiply-accumulates."""
    return sum(operations(node) + _ELEMENT_WORK * node.type.size for node in layers_of(graph))


def numpy_calls(graph: Graph) -> int:
    """How many layers one batch goes through, counting each step of a loop."""
    return sum(
        node.op.steps(node) * numpy_calls(node.op.body) if isinstance(node.op, Scan) else 1
        for node in layers_of(graph)
    )


class Tracer:
    """Holds every tensor of `graph` for one batch, so that only what follows an error is run."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.layers = graph, layers_of(graph)
        self._kernels = {node: kernel_of(node) for node in self.layers}
        operands = {x for node in self.layers for x in node.inputs} | {*graph.outputs.values()}
        self._constants = {
            x: np.asarray(constant_values(x))[None] for x in operands if x.is_constant
        }
        self._calls = numpy_calls(graph)
        self.values: dict[Node, Array] = {}
        self.batch_size = max(1, HELD_ELEMENTS // sum(x.type.size for x in self.layers or operands))

    def trace_work(self, samples: int) -> float:
        """That of following one error, which on average starts half way."""
        calls = self._calls * -(-samples // self.batch_size)
        return (samples * sample_work(self.graph) + calls * _CALL_WORK) / 2 + 1

    def feed(self, x: Mapping[str, Array]) -> None:
        self.values = self._constants | input_values(self.graph.inputs, x)
        for node in self.layers:
            self.values[node] = self.apply(node, self.values)

    def apply(self, node: Node, values: Mapping[Node, Array]) -> Array:
        """The values of `node`, given those of its operands where they differ from the batch's."""
        return self._kernels[node](
            *(values[x] if x in values else self.values[x] for x in node.inputs)
        )

    def reals(self, node: Node) -> Array:
        return node.type.real(self.values[node])

    def follow(self, errors: Mapping[Node, Array]) -> dict[str, Array]:
        """The error of each output that `errors` in some tensors, and no others, reach."""
        changed: dict[Node, Array] = {}
        for node in (*self.graph.inputs, *self.layers):
            if any(x in changed for x in node.inputs):
                changed[node] = self.apply(node, changed)
            if node in errors:
                reals = node.type.real(changed.get(node, self.values[node]))
                # An error found on other values must not make a power negative, before its root.
                least = 0 if reals.min() >= 0 else -np.inf
                changed[node] = as_values(node, np.maximum(reals + errors[node], least))
        with np.errstate(invalid="ignore"):
            return {
                name: node.type.real(changed[node]) - self.reals(node)
                for name, node in self.graph.outputs.items()
                if node in changed
            }


def as_values(node: Node, reals: Array) -> Array:
    """The values of `node` that are nearest to `reals`."""
    if node.is_float:
        return reals
    whole = np.clip(np.rint(reals / node.type.step), node.bounds.lo, node.bounds.hi)
    return np.asarray(whole, np.int64)
