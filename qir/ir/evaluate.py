"""What a node computes. The NumPy backend, constant folding and threshold folding all use this."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from qir.errors import GraphError
from qir.ir.arrays import Array
from qir.ir.graph import ancestry
from qir.ir.node import Form, Kernel, Node
from qir.ir.sources import Constant, Input

Precision = type[np.floating[Any]]


def kernel_of(node: Node, precision: Precision = np.float32) -> Kernel:
    """The function from the values of `node`'s operands to its own, as batches."""
    if not node.is_float and node.op.form is not Form.QUANTIZER:
        return _integer_kernel(node)
    function = node.op.compute if node.is_float else _integer_kernel(node)
    types = [operand.type for operand in node.inputs]

    def on_reals(*operands: Array) -> Array:
        with np.errstate(all="ignore"):  # infinities are part of float arithmetic
            return function(*(t.real(x, precision) for t, x in zip(types, operands, strict=True)))

    return on_reals


def _integer_kernel(node: Node) -> Kernel:
    """The op's kernel. That of a plugin is held to the bounds that it claims."""
    kernel = node.op.kernel(node)
    if node.op.is_built_in():
        return kernel

    def checked(*operands: Array) -> Array:
        values, claimed = kernel(*operands), node.bounds
        if (outside := (values < claimed.lo) | (values > claimed.hi)).any():
            raise GraphError(
                f"{node}: it gave {values[outside][0]}, outside the range that its `bounds` "
                "method states, so the generated code could overflow"
            )
        return values

    return checked


def input_values(nodes: Iterable[Node], reals: Mapping[str, Array]) -> dict[Node, Array]:
    """The values that the inputs among `nodes` take when they are fed `reals`, by name."""
    return {x: x.op.admit(x, reals[x.name]) for x in nodes if isinstance(x.op, Input)}


class Evaluator:
    """Computes `nodes`, which are in order, from the values of the nodes that they read."""

    def __init__(self, nodes: Iterable[Node], precision: Precision = np.float32) -> None:
        nodes = [node for node in nodes if node.inputs or node.is_constant]
        self._steps = [(node, kernel_of(node, precision)) for node in nodes if not node.is_constant]
        self._last_reader = {x: node for node, _ in self._steps for x in node.inputs}
        self.constants = {
            node: np.asarray(constant_values(node, precision))[None]
            for node in [*nodes, *self._last_reader]
            if node.is_constant
        }

    def walk(self, given: Mapping[Node, Array]) -> Iterator[tuple[Node, Array]]:
        """Yield each node with its values, holding no value past its last reader."""
        values = {**self.constants, **given}
        for node, kernel in self._steps:
            result = kernel(*(values[operand] for operand in node.inputs))
            for operand in node.inputs:
                if self._last_reader[operand] is node:
                    values.pop(operand, None)
            if node in self._last_reader:
                values[node] = result
            yield node, result

    def run(self, given: Mapping[Node, Array], wanted: Iterable[Node]) -> list[Array]:
        found = dict.fromkeys(wanted := list(wanted), np.empty(0))
        for node, values in (*self.constants.items(), *given.items()):
            if node in found:
                found[node] = values
        found.update((node, values) for node, values in self.walk(given) if node in found)
        return [found[node] for node in wanted]


def constant_values(node: Node, precision: Precision = np.float32) -> Array:
    """The values of a node that depends on no input, without a batch axis."""
    if isinstance(node.op, Constant):
        return node.op.values(node)
    values: dict[Node, Array] = {}
    for step in ancestry([node]):
        values[step] = kernel_of(step, precision)(*(values[x] for x in step.inputs))
    return values[node].reshape(node.shape)


def constant_reals(node: Node, precision: Precision = np.float64) -> Array:
    """The real numbers that a constant node means."""
    return np.asarray(node.type.real(np.asarray(constant_values(node)), precision))
