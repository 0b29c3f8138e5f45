"""Where activations get quantizers: on whatever a device stores, and nowhere else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import numpy as np

from qir.ir import MAX_ELEMENTS, Array, DType, Form, Graph, Ints, Node, Role, Trait, collapsed
from qir.ops import (
    Add,
    Clip,
    Concat,
    HardSwish,
    Input,
    Move,
    Pad,
    Pointwise,
    Quantize,
    Softmax,
    Sub,
)
from qir_passes.accumulators import accumulator_step
from qir_passes.quantization.scheme import Scheme

Options = Mapping[Node, Mapping[str, Any]]

TRANSIENT_BITS = 16  # of a value on its way into a table or into the input's preprocessing
WIDE_BITS = 12  # from here up, one step for the tensor loses nothing that matters


@dataclass(frozen=True, eq=False)
class Site:
    """A quantizer whose step is still to be chosen. `scheme.activations` is its width."""

    node: Node
    scheme: Scheme
    entry: Node | None  # the float input that takes its type
    final: bool  # only outputs and softmaxes read it
    before_weights: bool  # no layer with weights lies between it and the inputs


class Placement:
    """Inserts quantizers. Their steps are chosen later, so it tracks which elements will share one,
    and with that which layers can read them."""

    def __init__(self, graph: Graph, scheme: Scheme, options: Options) -> None:
        self._graph, self._scheme, self._options = graph, scheme, options
        self._layers = [node for node in graph.nodes if not node.is_constant]
        self._integers = {node for node in graph.nodes if not node.is_float}  # the model's own
        self._quantizers: dict[tuple[Node, str], Node] = {}
        # For the integers from placed quantizers: a number for each step, laid out as steps are.
        self._step_numbers: dict[Node, Ints] = {}
        self.sites: list[Site] = []
        self._survey()

    def _survey(self) -> None:
        self._depth: dict[Node, int] = {}  # the most layers with weights on a path from an input
        self._pooled: set[Node] = set()
        for node in self._layers:
            depths = (self._depth[x] for x in node.variables)
            self._depth[node] = max(depths, default=0) + node.has(Trait.WEIGHTED)
            if node.type.size == node.type.channels and (
                node.has(Trait.POOLS) or self._pooled.intersection(node.variables)
            ):
                self._pooled.add(node)
        self._before_last: set[Node] = set()  # what reaches a layer with weights
        self._final: set[Node] = set()  # what only moves on, to outputs and softmaxes
        self._at_edge: set[Node] = set()  # first and last layers, and what moves into them
        for node in reversed(self._layers):
            readers = self._graph.readers(node)
            if any(r.has(Trait.WEIGHTED) or r in self._before_last for r in readers):
                self._before_last.add(node)
            if all(isinstance(r.op, Softmax) or (_moves(r) and r in self._final) for r in readers):
                self._final.add(node)
            if any(self.is_edge(r) or (_moves(r) and r in self._at_edge) for r in readers):
                self._at_edge.add(node)

    def is_edge(self, node: Node) -> bool:
        """Whether `node` is a first or a last layer with weights."""
        outer = self._depth[node] == 1 or node not in self._before_last
        return node.has(Trait.WEIGHTED) and outer

    def place(self) -> None:
        graph = self._graph
        for node in self._layers:
            if self._is_real(node) and node.op.form is not Form.QUANTIZER and node.inputs:
                operands = self._operands(node)
                if operands != node.inputs:
                    graph.update(node, inputs=operands)
                self._carry_steps(node)
        graph.set_outputs(
            {
                name: self._quantized(node, "output") if self._needs_rounding(node) else node
                for name, node in graph.outputs.items()
            }
        )

    def _operands(self, node: Node) -> tuple[Node, ...]:
        operands = [self._operand(x, node) for x in node.inputs]
        if isinstance(node.op, Add | Sub) and len(node.variables) == 2:
            if all(map(self._is_real, operands)):  # the shorter branch waits in memory
                shorter = min((0, 1), key=lambda i: self._depth[operands[i]])
                operands[shorter] = self._quantized(operands[shorter])
            if isinstance(node.op, Add):  # so that the stored operand is computed first
                operands.sort(key=self._is_real)
        return tuple(operands)

    def _operand(self, x: Node, reader: Node) -> Node:
        """What `reader` should read in place of `x`."""
        if x.is_constant:
            return x
        if not self._is_real(x):
            if self._can_read(reader, x):
                return x
            return self._quantized(x, "uniform" if _needs_one_step(reader) else "stored")
        if _needs_one_step(reader):
            return self._quantized(x, "uniform" if x not in self._final else "stored")
        if len(self._graph.readers(x)) > 1 or (x, "stored") in self._quantizers:
            return self._quantized(x)
        op = reader.op
        if self._entry(x):
            if reader.has(Trait.LAYOUT):
                return x
            is_function = reader.has(Trait.AFFINE | Trait.ACTIVATION)
            return self._quantized(x, "transient" if is_function else "stored")
        if isinstance(op, Pointwise):
            if isinstance(op, Clip) or x.has(Trait.ACTIVATION):
                return x
            if not self._scheme.fuse or x in self._pooled:
                return self._quantized(x)
            return x if isinstance(op, HardSwish) else self._quantized(x, "transient")
        if reader.has(Trait.AFFINE | Trait.ACTIVATION):
            return x
        if isinstance(op, Add | Sub) and self._scheme.fuse and not x.has(Trait.ACTIVATION):
            return x
        if reader.has(Trait.LAYOUT) and self._depth[x] == 0 and x not in self._final:
            return x  # preprocessing, still in the source's layout
        return self._quantized(x)

    def _can_read(self, reader: Node, x: Node) -> bool:
        """Whether the steps of the integers `x`, which may have been moved about, suit `reader`."""
        if reader.has(Trait.WEIGHTED) and reader.inputs[1].is_float and _is_wide_input(x):
            return False  # narrow weights could not make up for features of unlike scale
        rank = self._steps(x).ndim
        if rank == 0 or reader.has(Trait.MOVES):
            return True
        if (
            rank == 1
            and reader.has(Trait.WEIGHTED)
            and x in self._integers
            and _absorbs_steps(reader, x)
        ):
            return True
        return rank == 1 and not _needs_one_step(reader)

    def _steps(self, x: Node) -> Array:
        """Numbers that differ where the step or the zero point of the integers `x` does."""
        if x in self._step_numbers:
            return self._step_numbers[x]
        own = np.broadcast(x.type.step, x.type.zero)
        return -1 - np.arange(own.size).reshape(own.shape)

    def _carry_steps(self, node: Node) -> None:
        """Note the steps of a node that hands on its operands' integers."""
        op, operands = node.op, node.inputs
        if (
            not _moves(node)
            or any(map(self._is_real, operands))
            or (isinstance(op, Pad) and op.value)
        ):
            return  # padding with any value but zero will lie between two steps
        steps = [self._steps(x) for x in operands]
        if isinstance(op, Move):
            steps = [op.carry(steps[0], operands[0].shape)]
        elif isinstance(op, Concat):
            steps = [op.join(steps, tuple(x.type for x in operands))]
        self._step_numbers[node] = collapsed(steps[0])

    def _is_real(self, x: Node) -> bool:
        """Whether `x` will be float once steps are chosen."""
        return x.is_float or not (x in self._step_numbers or x in self._integers)

    def _needs_rounding(self, output: Node) -> bool:
        return self._is_real(output) and not (output.is_constant or isinstance(output.op, Softmax))

    def _entry(self, x: Node) -> Node | None:
        """The float input that `x` is, perhaps in another layout."""
        while x.has(Trait.LAYOUT):
            x = x.inputs[0]
        return x if isinstance(x.op, Input) and x.is_float else None

    def _quantized(self, x: Node, role: str = "stored") -> Node:
        """The quantizer of `x` for a role, which readers share."""
        if role == "output" and x in self._final:
            role = "stored"
        if (x, role) not in self._quantizers:
            scheme = self._scheme_of(x, role)
            count = x.type.channels if scheme.activation_steps == "channel" and x.shape else 1
            node = self._quantizers[x, role] = self._graph.add(
                Quantize(),
                x,
                name=f"{x.name}.q",
                dtype=DType.integer(scheme.activations, signed=False),
            )
            self._graph.mark(node, x.origin, Role.PLACED)
            first = 0 if scheme.ties_concatenations else len(self.sites) * MAX_ELEMENTS
            self._step_numbers[node] = collapsed(first + np.arange(count))
            self._depth[node] = self._depth[x]
            final = role == "output" or x in self._final
            self.sites.append(Site(node, scheme, self._entry(x), final, self._depth[x] == 0))
        return self._quantizers[x, role]

    def _scheme_of(self, x: Node, role: str) -> Scheme:
        options = self._block_options(x)
        scheme = self._scheme.overridden(options, x.name)
        final = role == "output" or x in self._final
        least = [
            scheme.outputs if final else 0,
            scheme.vectors if x in self._pooled else 0,
            scheme.edges if x in self._at_edge else 0,
        ]
        # A width that the user gives a layer holds at the edges too, but not for outputs.
        bits = max(scheme.activations, *least[: 2 if "activations" in options else 3])
        bits = TRANSIENT_BITS if role == "transient" else bits
        mixed_up = any(_mixes_channels(reader) for reader in self._graph.readers(x))
        if final or role != "stored" or mixed_up or bits >= WIDE_BITS:
            scheme = replace(scheme, activation_steps="tensor")
        # What was widened has room enough never to clip, whatever the calibrator would do.
        chosen = None if bits >= WIDE_BITS > scheme.activations else scheme.calibrator
        return replace(scheme, activations=bits, calibrator=chosen)

    def _block_options(self, x: Node) -> dict[str, Any]:
        """The overrides of the layers between the last stored tensor and `x`; the later win."""
        options: dict[str, Any] = {}
        while True:
            options = {**self._options.get(x, {}), **options}
            earlier = [
                y if y.is_float else y.inputs[0]
                for y in x.variables
                if y.is_float
                or (y.inputs and self._quantizers.get((y.inputs[0], "transient")) is y)
            ]
            if not earlier:
                return options
            x = earlier[0]


def joined_by_moves(graph: Graph) -> dict[Node, Node]:
    """For each integer activation, one that stands for all whose integers it shares or joins."""
    integers = [node for node in graph.nodes if not (node.is_float or node.is_constant)]
    joined = nx.utils.UnionFind(integers)
    for node in filter(_moves, integers):
        joined.union(node, *node.variables)
    return {node: joined[node] for node in integers}


def _is_wide_input(x: Node) -> bool:
    """Whether `x` is raw readings of more than a byte, perhaps moved about."""
    while _moves(x):
        x = x.variables[0]
    is_raw = not x.is_float and (x.type.step == 1).all() and not x.type.zero.any()
    return isinstance(x.op, Input) and bool(is_raw) and x.type.dtype.bits > 8


def _moves(node: Node) -> bool:
    return node.op.form is Form.SELECT


def _absorbs_steps(layer: Node, x: Node) -> bool:
    """Whether `layer` has integer weights that were made for the steps of `x`."""
    return accumulator_step(layer, x.type.step) is not None


def _needs_one_step(reader: Node) -> bool:
    """Whether `reader` sums or compares across channels, and has no weights to absorb steps."""
    if reader.has(Trait.WEIGHTED):
        return not reader.inputs[1].is_float
    last = len(reader.inputs[0].shape) - 1
    return isinstance(reader.op, Softmax) or last in reader.op.mixed_axes(reader)


def _mixes_channels(reader: Node) -> bool:
    """Whether `reader` would make steps per channel vary along some other axis."""
    if isinstance(reader.op, Concat):
        return reader.op.keeps_channels(reader)
    is_flat = reader.type.size == reader.type.channels
    return reader.has(Trait.LAYOUT) and not (is_flat or reader.op.keeps_channels(reader))
