"""Where activations get quantizers: on whatever a device stores, and nowhere else."""

from __future__ import annotations

from collections.abc import Mapping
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
    Sub,
)
from qir_passes.accumulators import accumulator_step
from qir_passes.quantization.scheme import MOST_BITS, Scheme
from qir_passes.quantization.sites import Site, SiteRules, Use, entry_of, needs_one_step
from qir_passes.quantization.state import Feedback
from qir_passes.quantization.survey import Survey, moves

Options = Mapping[Node, Mapping[str, Any]]


class Placement:
    """Inserts quantizers. Their steps are chosen later, so it tracks which elements will share one,
    and with that which layers can read them."""

    def __init__(self, graph: Graph, scheme: Scheme, options: Options, feedback: Feedback) -> None:
        self._graph, self._scheme, self._options = graph, scheme, options
        self._feedback = feedback
        self.survey = survey = Survey(graph, plain=not scheme.fuse or scheme.widest < MOST_BITS)
        self.sites: list[Site] = []
        self._rules = SiteRules(graph, scheme, survey, feedback)
        self._integers = {node for node in graph.nodes if not node.is_float}  # the model's own
        self._quantizers: dict[tuple[Node, Use, int], Node] = {}
        # For the integers from placed quantizers: a number for each step, laid out as steps are.
        self._step_numbers: dict[Node, Ints] = {}

    def place(self) -> None:
        graph = self._graph
        for node in self.survey.layers:
            if self._is_real(node) and node.op.form is not Form.QUANTIZER and node.inputs:
                operands = self._operands(node)
                if operands != node.inputs:
                    graph.update(node, inputs=operands)
                self._carry_steps(node)
        graph.set_outputs({name: self._output(node) for name, node in graph.outputs.items()})

    def _output(self, x: Node) -> Node:
        x = self._in_line(x)
        if x.is_constant or x.op.has_own_grid or not self._is_real(x):
            return x
        return self._quantized(x, Use.STORED if x in self.survey.final else Use.OUTPUT)

    def _operands(self, node: Node) -> tuple[Node, ...]:
        asked = zip(node.inputs, node.op.operand_bits(node), strict=True)
        operands = [self._operand(x, node, bits) for x, bits in asked]
        if isinstance(node.op, Add | Sub) and len(node.variables) == 2:
            is_wide = self.survey.reads_unrounded(node, node.inputs[0])
            is_wide = is_wide or node in self._feedback.sums
            if all(map(self._is_real, operands)) and not is_wide:
                # The shorter branch waits in memory.
                i = min((0, 1), key=lambda i: self.survey.depth[operands[i]])
                operands[i] = self._stored(operands[i], node)
            if isinstance(node.op, Add):  # so that the stored operand is computed first
                operands.sort(key=self._is_real)
        return tuple(operands)

    def _operand(self, x: Node, reader: Node, bits: int | None) -> Node:
        """What `reader` should read in place of `x`."""
        x = self._in_line(x)
        if x.is_constant or bits == 0:
            return x
        if bits:
            return self._operand_of_width(x, min(bits, self._scheme.widest))
        if not self._is_real(x):
            if self._can_read(reader, x):
                return x
            return self._quantized(x, Use.UNIFORM if needs_one_step(reader) else Use.STORED)
        survey, op, is_shared = self.survey, reader.op, self._rules.is_shared(x)
        if entry_of(x):
            if reader.has(Trait.LAYOUT) and not is_shared:
                return x
            is_function = reader.has(Trait.AFFINE | Trait.ACTIVATION) and not is_shared
            return self._quantized(x, Use.TRANSIENT if is_function else Use.STORED)
        if survey.reads_unrounded(reader, x) or reader in self._feedback.sums:
            return x
        if reader in self._feedback.products:
            return self._quantized(x, Use.FINE)
        if is_shared or needs_one_step(reader):
            return self._stored(x, reader)
        if isinstance(op, Pointwise):
            if isinstance(op, Clip) or x.has(Trait.ACTIVATION):
                return x
            if not self._scheme.fuse or x in survey.pooled:
                return self._stored(x, reader)
            return x if isinstance(op, HardSwish) else self._quantized(x, Use.TRANSIENT)
        if reader.has(Trait.AFFINE | Trait.ACTIVATION):
            return x
        if isinstance(op, Add | Sub) and self._scheme.fuse and not x.has(Trait.ACTIVATION):
            return x
        if reader.has(Trait.LAYOUT) and survey.depth[x] == 0 and x not in survey.final:
            return x  # preprocessing, still in the source's layout
        return self._stored(x, reader)

    def _in_line(self, x: Node) -> Node:
        is_entering = x in self._feedback.lines and self._is_real(x)
        return self._quantized(x, Use.LINE) if is_entering else x

    def _stored(self, x: Node, reader: Node) -> Node:
        shares = reader.has(Trait.ELEMENTWISE) and x in self.survey.fine
        if shares or self.survey.bits_for(reader, x):
            return self._quantized(x, Use.FINE)
        is_uniform = needs_one_step(reader) and x not in self.survey.final
        return self._quantized(x, Use.UNIFORM if is_uniform else Use.STORED)

    def _operand_of_width(self, x: Node, bits: int) -> Node:
        if self._is_real(x) and (entry_of(x) or self.survey.fine[x] == bits):
            return self._quantized(x, Use.FINE)  # if an override widens it, lowering fits it
        dtype = x.type.dtype
        fits = not self._is_real(x) and dtype.signed and dtype.bits <= bits
        if fits and self._steps(x).ndim == 0 and not x.type.zero.any():
            return x
        return self._quantized(x, Use.OPERAND, bits)

    def _can_read(self, reader: Node, x: Node) -> bool:
        """Whether the steps of the integers `x`, which may have been moved about, suit `reader`."""
        is_weighted, rank = reader.has(Trait.WEIGHTED), self._steps(x).ndim
        if is_weighted and reader.inputs[1].is_float and _is_wide_input(x):
            return reader in self.survey.unrounded  # narrow weights need features of like scale
        is_fine = x in self._step_numbers and x in self.survey.fine and self.survey.depth[x]
        if is_weighted and is_fine and reader not in self.survey.spectral:
            return False  # it multiplies a narrow copy faster
        if rank == 0 or reader.has(Trait.MOVES):
            return True
        if (
            is_weighted
            and x in self._integers
            and accumulator_step(reader, x.type.step) is not None
        ):
            return True  # its integer weights were made for these steps
        return rank == 1 and not needs_one_step(reader)

    def _steps(self, x: Node) -> Array:
        """Numbers that differ where the step or the zero point of the integers `x` does."""
        if x in self._step_numbers:
            return self._step_numbers[x]
        own = np.broadcast(x.type.step, x.type.zero)
        return -1 - np.arange(own.size).reshape(own.shape)

    def _carry_steps(self, node: Node) -> None:
        """Note the steps of a node that hands on its operands' integers."""
        op, operands = node.op, node.inputs
        off_grid = isinstance(op, Pad) and op.value  # any padding but zero lies between two steps
        if not moves(node) or off_grid or any(map(self._is_real, operands)):
            return
        steps = [self._steps(x) for x in operands]
        if isinstance(op, Move):
            steps = [op.carry(steps[0], operands[0].shape)]
        elif isinstance(op, Concat):
            steps = [op.join(steps, tuple(x.type for x in operands))]
        self._step_numbers[node] = collapsed(steps[0])

    def _is_real(self, x: Node) -> bool:
        """Whether `x` will be float once steps are chosen."""
        return x.is_float or not (x in self._step_numbers or x in self._integers)

    def _quantized(self, x: Node, use: Use, bits: int = 0) -> Node:
        """The quantizer of `x` for a use. That for an `OPERAND` has `bits`."""
        if entry_of(x) and use is not Use.LINE:  # an input has one type for all its readers
            use = Use.FINE if self.survey.is_delicate(x) else use
            use = Use.STORED if use in (Use.UNIFORM, Use.OUTPUT) else use
        if (key := (x, use, bits)) in self._quantizers:
            return self._quantizers[key]
        source = x
        if use in (Use.STORED, Use.UNIFORM) and self._is_real(x) and x in self.survey.fine:
            source = self._quantized(x, Use.FINE)  # so that no accumulator waits for two readers
        node = self._quantizers[key] = self._graph.add(Quantize(), source, name=f"{x.name}.q")
        site = self._rules.site(node, x, use, bits, self._block_options(x))
        self._graph.update(node, dtype=DType.integer(site.bits, signed=site.scheme.symmetric))
        self._graph.mark(node, x.origin, Role.PLACED)
        count = x.type.channels if site.scheme.activation_steps == "channel" else 1
        alike = (i for i, other in enumerate(self.sites) if other.line is site.line)
        number = next(alike, len(self.sites)) if site.line else len(self.sites)
        first = 0 if site.scheme.ties_concatenations else number * MAX_ELEMENTS
        self._step_numbers[node] = collapsed(first + np.arange(count))
        self.sites.append(site)
        return node

    def _block_options(self, x: Node) -> dict[str, Any]:
        """The overrides of the layers between the last stored tensor and `x`; the later win."""
        options: dict[str, Any] = {}
        while True:
            options = {**self._options.get(x, {}), **options}
            earlier = [
                y if y.is_float else y.inputs[0]
                for y in x.variables
                if y.is_float
                or (y.inputs and self._quantizers.get((y.inputs[0], Use.TRANSIENT, 0)) is y)
            ]
            if not earlier:
                return options
            x = earlier[0]


def joined_by_moves(graph: Graph) -> dict[Node, Node]:
    """For each integer activation, one that stands for all whose integers it shares or joins."""
    integers = [node for node in graph.nodes if not (node.is_float or node.is_constant)]
    joined = nx.utils.UnionFind(integers)
    for node in filter(moves, integers):
        joined.union(node, *node.variables)
    return {node: joined[node] for node in integers}


def _is_wide_input(x: Node) -> bool:
    """Whether `x` is raw readings of more than a byte, perhaps moved about."""
    while moves(x):
        x = x.variables[0]
    is_raw = not x.is_float and (x.type.step == 1).all() and not x.type.zero.any()
    return isinstance(x.op, Input) and bool(is_raw) and x.type.dtype.bits > 8
