"""Where activations get quantizers: on whatever a device stores, and nowhere else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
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
from qir_passes.quantization.scheme import MOST_BITS, Scheme
from qir_passes.quantization.state import LINE_BITS, Feedback
from qir_passes.quantization.survey import FINE_BITS, Survey, moves

Options = Mapping[Node, Mapping[str, Any]]

WIDE_BITS = 12  # from here up, one step for the tensor seldom loses anything that matters
# A score is calibrated on normal data, and used to find what is not. Its operands get room for
# values this many times larger, and squares for the square of that.
_SCORE_HEADROOM = 16


class _Use(Enum):
    """What a quantizer is for. The readers of a tensor share one for each use."""

    STORED = auto()  # any reader, at the scheme's width
    UNIFORM = auto()  # a reader that needs one step for the tensor
    TRANSIENT = auto()  # on the way into a table or into the input's preprocessing
    FINE = auto()  # the readers that ask for more bits
    OPERAND = auto()  # an op that asks for its own width, one step and no zero point
    OUTPUT = auto()
    LINE = auto()  # every reader of a delay line, or of what enters one


@dataclass(frozen=True, eq=False)
class Site:
    """A quantizer whose step is still to be chosen."""

    node: Node
    scheme: Scheme
    bits: int
    widest: int  # the most bits that statistics may raise it to
    prefers_one_step: bool  # it may have a step per channel, but only if they are far apart
    entry: Node | None  # the float input that takes its type
    final: bool  # only outputs and softmaxes read it
    in_tail: bool  # no layer with weights follows it
    before_weights: bool  # no layer with weights lies between it and the inputs
    logits: Node | None  # the operand of the softmax that it moves or adds into
    line: Node | None  # the delay line whose step it shares


class Placement:
    """Inserts quantizers. Their steps are chosen later, so it tracks which elements will share one,
    and with that which layers can read them."""

    def __init__(self, graph: Graph, scheme: Scheme, options: Options, feedback: Feedback) -> None:
        self._graph, self._scheme, self._options = graph, scheme, options
        self._feedback = feedback
        self.survey = survey = Survey(graph, plain=not scheme.fuse or scheme.widest < MOST_BITS)
        self.sites: list[Site] = []
        self._readers = {node: graph.readers(node) for node in survey.layers}
        self._integers = {node for node in graph.nodes if not node.is_float}  # the model's own
        self._quantizers: dict[tuple[Node, _Use, int], Node] = {}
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
        return self._quantized(x, _Use.STORED if x in self.survey.final else _Use.OUTPUT)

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
            return self._quantized(x, _Use.UNIFORM if _needs_one_step(reader) else _Use.STORED)
        survey, op, is_shared = self.survey, reader.op, len(self._readers[x]) > 1
        if _entry(x):
            if reader.has(Trait.LAYOUT) and not is_shared:
                return x
            if x in survey.fine or x in survey.unrounded:  # an input has one type for all readers
                return self._quantized(x, _Use.FINE)
            if reader.has(Trait.AFFINE | Trait.ACTIVATION) and not is_shared:
                return self._quantized(x, _Use.TRANSIENT)
            return self._stored(x, reader)
        if survey.reads_unrounded(reader, x) or reader in self._feedback.sums:
            return x
        if reader in self._feedback.products:
            return self._quantized(x, _Use.FINE)
        if is_shared or _needs_one_step(reader):
            return self._stored(x, reader)
        if isinstance(op, Pointwise):
            if isinstance(op, Clip) or x.has(Trait.ACTIVATION):
                return x
            if not self._scheme.fuse or x in survey.pooled:
                return self._stored(x, reader)
            return x if isinstance(op, HardSwish) else self._quantized(x, _Use.TRANSIENT)
        if reader.has(Trait.AFFINE | Trait.ACTIVATION):
            return x
        if isinstance(op, Add | Sub) and self._scheme.fuse and not x.has(Trait.ACTIVATION):
            return x
        if reader.has(Trait.LAYOUT) and survey.depth[x] == 0 and x not in survey.final:
            return x  # preprocessing, still in the source's layout
        return self._stored(x, reader)

    def _in_line(self, x: Node) -> Node:
        is_entering = x in self._feedback.lines and self._is_real(x)
        return self._quantized(x, _Use.LINE) if is_entering else x

    def _stored(self, x: Node, reader: Node) -> Node:
        shares = reader.has(Trait.ELEMENTWISE) and x in self.survey.fine
        if shares or self.survey.bits_for(reader, x):
            return self._quantized(x, _Use.FINE)
        is_uniform = _needs_one_step(reader) and x not in self.survey.final
        return self._quantized(x, _Use.UNIFORM if is_uniform else _Use.STORED)

    def _operand_of_width(self, x: Node, bits: int) -> Node:
        if self._is_real(x) and (_entry(x) or self.survey.fine[x] == bits):
            return self._quantized(x, _Use.FINE)  # if an override widens it, lowering fits it
        dtype = x.type.dtype
        fits = not self._is_real(x) and dtype.signed and dtype.bits <= bits
        if fits and self._steps(x).ndim == 0 and not x.type.zero.any():
            return x
        return self._quantized(x, _Use.OPERAND, bits)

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

    def _quantized(self, x: Node, use: _Use, bits: int = 0) -> Node:
        """The quantizer of `x` for a use. That for an `OPERAND` has `bits`."""
        if (key := (x, use, bits)) in self._quantizers:
            return self._quantizers[key]
        source = x
        if use in (_Use.STORED, _Use.UNIFORM) and self._is_real(x) and x in self.survey.fine:
            source = self._quantized(x, _Use.FINE)  # so that no accumulator waits for two readers
        node = self._quantizers[key] = self._graph.add(Quantize(), source, name=f"{x.name}.q")
        site = self._site(node, x, use, bits)
        self._graph.update(node, dtype=DType.integer(site.bits, signed=site.scheme.symmetric))
        self._graph.mark(node, x.origin, Role.PLACED)
        count = x.type.channels if site.scheme.activation_steps == "channel" else 1
        alike = (i for i, other in enumerate(self.sites) if other.line is site.line)
        number = next(alike, len(self.sites)) if site.line else len(self.sites)
        first = 0 if site.scheme.ties_concatenations else number * MAX_ELEMENTS
        self._step_numbers[node] = collapsed(first + np.arange(count))
        self.sites.append(site)
        return node

    def _site(self, node: Node, x: Node, use: _Use, asked: int) -> Site:
        survey, options = self.survey, self._block_options(x)
        scheme = self._scheme.overridden(options, x.name)
        final = use is _Use.OUTPUT or (x in survey.final and use is not _Use.LINE)
        given = options.get("activations")
        bits = asked or min(self._bits(x, use, final, given), scheme.widest)
        has_width_of_its_own = asked or (use is _Use.FINE and self._is_operand(x))
        is_free = scheme.fuse and (given is None or given >= FINE_BITS) and bits >= 8
        if has_width_of_its_own or not self._may_vary(x, use, final):
            scheme = replace(scheme, activation_steps="tensor")
        line = self._feedback.lines[x] if use is _Use.LINE else None
        if line:
            scheme, bits = self._of_line(line, scheme), min(bits, LINE_BITS)
        if use in (_Use.FINE, _Use.OPERAND):
            scheme = replace(scheme, symmetric=True)
        if bits >= WIDE_BITS > scheme.activations:  # it has room enough never to clip
            scheme = replace(scheme, calibrator=None)
        if bits >= FINE_BITS and scheme.fuse and not has_width_of_its_own:
            is_score = x in survey.tail and x in survey.energies
            room = _SCORE_HEADROOM ** (2 if is_score else x in survey.scoring)
            scheme = replace(scheme, headroom=scheme.headroom * room)
        entry, is_branch = _entry(node.inputs[0]), use is _Use.STORED and self._is_branch(x)
        return Site(
            node,
            scheme,
            bits,
            widest=min(scheme.widest, FINE_BITS if line else MOST_BITS)
            if is_free and not has_width_of_its_own
            else bits,
            prefers_one_step=bool(entry or final or (bits >= WIDE_BITS and not is_branch))
            and options.get("activation_steps") != "channel",
            entry=entry,
            final=final,
            in_tail=x in survey.tail,
            before_weights=survey.depth[x] == 0,
            logits=survey.logits.get(x),
            line=line,
        )

    def _of_line(self, line: Node, scheme: Scheme) -> Scheme:
        """All of a delay line has a step per channel, or none of it has."""
        members = [x for x, owner in self._feedback.lines.items() if owner is line]
        is_kept = all(
            self.survey.has_channels(x) and (not moves(x) or x.op.keeps_channels(x))
            for x in members
        )
        return replace(
            scheme, activation_steps=self._scheme.activation_steps if is_kept else "tensor"
        )

    def _bits(self, x: Node, use: _Use, final: bool, given: int | None) -> int:
        survey, scheme = self.survey, self._scheme
        least = [given or scheme.activations]
        least += [scheme.outputs] * final + [scheme.vectors] * (x in survey.pooled)
        if use is _Use.FINE:
            is_octaves = x in survey.unrounded and _entry(x) and x not in survey.spectral
            least.append(MOST_BITS if is_octaves else survey.fine.get(x, FINE_BITS))
        elif use is _Use.TRANSIENT or (
            use is _Use.LINE and (x in survey.fine or x in survey.unrounded)
        ):
            least.append(FINE_BITS)
        elif given is None:  # a width that the user gives a layer holds at the edges too
            is_averaged = all(reader.has(Trait.POOLS) for reader in self._readers[x])
            decodes = x in survey.tail and scheme.fuse and not is_averaged
            least += [scheme.edges] * (x in survey.at_edge) + [scheme.outputs] * decodes
            least += [scheme.branches] * self._is_branch(x)
        return max(least)

    def _is_branch(self, x: Node) -> bool:
        """Whether `x` gets `branches` bits. Fewer than 8 elsewhere are a wish to be small."""
        return x in self.survey.branches and self._scheme.activations >= 8

    def _is_operand(self, x: Node) -> bool:
        """Whether `x` is, or moves into, an operand whose op asks for a width."""
        pending = [x]
        while pending:
            readers = self._readers[pending.pop()]
            if any(any(reader.op.operand_bits(reader)) for reader in readers):
                return True
            pending += [reader for reader in readers if reader.has(Trait.MOVES)]
        return False

    def _may_vary(self, x: Node, use: _Use, final: bool) -> bool:
        """Whether the readers could take a step per channel."""
        survey, readers = self.survey, self._readers[x]
        if use is _Use.UNIFORM or not survey.has_channels(x):
            return False
        if final:
            return x not in survey.logits
        if use is _Use.TRANSIENT and not _entry(x):  # a table serves all channels
            return False
        if use is _Use.FINE and any(_needs_one_step(r) for r in readers if r.is_float):
            return False
        return not any(map(_mixes_channels, readers))

    def _block_options(self, x: Node) -> dict[str, Any]:
        """The overrides of the layers between the last stored tensor and `x`; the later win."""
        options: dict[str, Any] = {}
        while True:
            options = {**self._options.get(x, {}), **options}
            earlier = [
                y if y.is_float else y.inputs[0]
                for y in x.variables
                if y.is_float
                or (y.inputs and self._quantizers.get((y.inputs[0], _Use.TRANSIENT, 0)) is y)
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


def _entry(x: Node) -> Node | None:
    """The float input that `x` is, perhaps in another layout."""
    while x.has(Trait.LAYOUT):
        x = x.inputs[0]
    return x if isinstance(x.op, Input) and x.is_float else None


def _is_wide_input(x: Node) -> bool:
    """Whether `x` is raw readings of more than a byte, perhaps moved about."""
    while moves(x):
        x = x.variables[0]
    is_raw = not x.is_float and (x.type.step == 1).all() and not x.type.zero.any()
    return isinstance(x.op, Input) and bool(is_raw) and x.type.dtype.bits > 8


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
