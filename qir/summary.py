"""What a graph of any stage is made of, and what it costs: the facts behind `qir show`."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from qir.errors import UnsupportedError
from qir.ir import Form, Graph, Node, Stage
from qir.ops import Linear, Scan
from qir.patterns import letters
from qir.pipeline.components import Cost, LayerCost, Target


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    letter: str
    type: str
    weight_bits: int | None  # None without weights
    activation_bits: int  # of what it reads if it accumulates, and otherwise of its result
    accumulator_bits: int | None  # what range analysis proves enough; None with no integer sum
    weight_bytes: int
    flash_bytes: int
    arena_bytes: int
    operations: int


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str
    step: object
    zero: object


@dataclass(frozen=True)
class Summary:
    name: str
    stage: str
    integer_only: bool
    letters: str
    target: str | None  # whose costs these are; None for estimates from the types alone
    weight_bytes: int
    flash_bytes: int
    arena_bytes: int
    operations: int
    inputs: list[Port]
    outputs: list[Port]
    state: list[Port]
    layers: list[Layer]

    @property
    def heading(self) -> str:
        stage = "integer-only" if self.integer_only else f"{self.stage} stage"
        return f"{stage}, {len(self.layers):,} layers"


def summarize(graph: Graph, target: Target) -> Summary:
    stage, cost = graph.stage, None
    if stage is Stage.INTEGER:
        with suppress(UnsupportedError, NotImplementedError):
            cost = target.cost(graph)
    known = cost or estimate_cost(graph)
    layers = [_layer(node, known.layers.get(node.name, LayerCost())) for node in layers_of(graph)]
    return Summary(
        name=graph.name,
        stage=stage.value,
        integer_only=stage is Stage.INTEGER,
        letters=letters(graph),
        target=target.name if cost else None,
        weight_bytes=known.weight_bytes,
        flash_bytes=known.flash_bytes,
        arena_bytes=known.arena_bytes,
        operations=sum(layer.operations for layer in layers),
        inputs=[_port(node.name, node) for node in graph.data_inputs],
        outputs=[_port(name, node) for name, node in graph.data_outputs.items()],
        state=[_port(node.name, node) for node in graph.state],
        layers=layers,
    )


def layers_of(graph: Graph) -> list[Node]:
    return [node for node in graph.live_nodes if node.variables]


def operations(node: Node) -> int:
    """Multiply-accumulates for one sample or, for a layer without weights, elements."""
    if isinstance(node.op, Linear):
        return node.type.size * math.prod(node.inputs[1].shape[1:])
    if isinstance(node.op, Scan):
        return node.op.steps(node) * sum(map(operations, node.op.body.live_nodes))
    return node.type.size if node.letter else 0


def _port(name: str, node: Node) -> Port:
    return Port(name, str(node.type), node.type.step.tolist(), node.type.zero.tolist())


def _layer(node: Node, cost: LayerCost) -> Layer:
    weighted = isinstance(node.op, Linear)
    sums = node.op.form is Form.EXACT and not node.is_float
    activations = node.variables if weighted or sums else (node,)
    return Layer(
        name=node.name,
        op=node.op.name,
        letter=node.letter,
        type=str(node.type),
        weight_bits=node.inputs[1].type.dtype.bits if weighted else None,
        activation_bits=max(x.type.dtype.bits for x in activations),
        accumulator_bits=node.op.working_bounds(node).signed_bits if sums else None,
        weight_bytes=cost.weight_bytes,
        flash_bytes=cost.flash_bytes,
        arena_bytes=cost.arena_bytes,
        operations=cost.operations or operations(node),
    )


def _bytes(node: Node) -> int:
    return -(-node.type.size * node.type.dtype.bits // 8)


def estimate_cost(graph: Graph) -> Cost:
    """The cost if every tensor were packed, and held from its layer to its last reader."""
    layers = layers_of(graph)
    last_reader = {x: node for node in layers for x in node.variables}
    held, costs = sum(map(_bytes, graph.inputs)), {}
    counted: set[Node | Graph] = set()
    for node in layers:
        held += _bytes(node)
        if isinstance(node.op, Scan) and node.op.body not in counted:
            counted.add(node.op.body)
            inside = estimate_cost(node.op.body)
        else:
            inside = Cost({}, 0)
        constants = {x for x in node.inputs if x.is_constant} - counted
        counted |= constants
        has_weights = isinstance(node.op, Linear) and node.inputs[1] in constants
        weights = _bytes(node.inputs[1]) if has_weights else 0
        costs[node.name] = LayerCost(
            weights + inside.weight_bytes,
            sum(map(_bytes, constants)) + inside.flash_bytes,
            held + inside.arena_bytes,
            operations(node),
        )
        done = {x for x in node.variables if last_reader[x] is node and not graph.is_output(x)}
        held -= sum(map(_bytes, done))
    return Cost(costs, max((cost.arena_bytes for cost in costs.values()), default=held))
