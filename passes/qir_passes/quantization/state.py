"""The quantizers of a model's state, and of the arithmetic through which it is fed back.

An error in a feedback loop is made again at every step, and may stay for ever. So gates and states
there are wide, and have power-of-two steps that owe little to the samples. A state that is only
moved along, a delay line, is an ordinary activation, but shares its step with what enters it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np

from qir import Layer
from qir.data import Dataset
from qir.integer_forms import HEADROOM, I16, LEAST_HEADROOM, Grid, fixed_point, inverts
from qir.ir import Graph, Node, Role, Trait
from qir.ops import STATE_BITS, Add, Clip, Mul, Quantize, Scan, Sigmoid, Sub, Tanh

LINE_BITS = STATE_BITS - 2  # the most for a delay line, whose step is no power of two
_BATCH_ELEMENTS = 1 << 20
_GATES = Grid(I16, np.asarray(2.0**-14))  # which holds 1 exactly, so that a memory need not leak
# Beyond these ranges, ±16 and ±8, the functions are within a step of their limits.
_GATE_INPUTS = {Sigmoid: Grid(I16, np.asarray(2.0**-11)), Tanh: Grid(I16, np.asarray(2.0**-12))}
# `new + gate * (state - new)`, as in a GRU: it never leaves the range of what enters it.
_BLEND = Layer(Add, "new", Layer(Mul, Layer(Sigmoid, shared=True), Layer(Sub, "state", "new")))


@dataclass
class Feedback:
    """What `Placement` needs to know of a graph's state."""

    sums: set[Node] = field(default_factory=set)  # whose operands must not be rounded
    products: set[Node] = field(default_factory=set)  # whose operands need 16 bits
    lines: dict[Node, Node] = field(default_factory=dict)  # a state, for all that share its step


def place_feedback(
    graph: Graph, data: Dataset, options: Mapping[Node, Mapping[str, Any]]
) -> Feedback:
    """Put quantizers on the gates and the states of feedback loops."""
    state, feedback = graph.state, Feedback()
    if not state:
        return feedback
    edges = nx.DiGraph([(x, node) for node in graph.nodes for x in node.variables])
    edges.add_edges_from((following, x) for x, following in state.items())
    loops = [
        part
        for part in nx.strongly_connected_components(edges)
        if any(node.inputs and not node.has(Trait.MOVES) for node in part) and len(part) > 1
    ]
    looped = [node for node in graph.nodes if node.is_float and any(node in part for part in loops)]
    for node in looped:
        if len(node.variables) == 2 and isinstance(node.op, Add | Sub):
            feedback.sums.add(node)
        elif len(node.variables) == 2 and isinstance(node.op, Mul):
            feedback.products.add(node)
    # A cell may compute all its gates at once, and then slice them apart.
    pending = [x for node in looped if node.has(Trait.ELEMENTWISE) for x in node.variables]
    while pending:
        if (node := pending.pop()).has(Trait.MOVES) and node not in feedback.products:
            feedback.products.add(node)
            pending += node.variables

    fed_back = [x for x in state if x in looped]
    magnitudes = _magnitudes(fed_back, data)
    grows = {x: _accumulates(graph, x, state[x], looped) for x in fed_back}
    for x in fed_back:
        given = {**options.get(x, {}), **options.get(state[x], {})}
        magnitudes[x] *= given.get("headroom", 1)
        grows[x] |= given.get("activations", 0) > I16.bits
    for gate in (node for node in looped if type(node.op) in _GATE_INPUTS):
        operand = _quantizer(graph, gate.inputs[0], _GATE_INPUTS[type(gate.op)])
        graph.mark(operand, f"{gate.origin}.operand")  # clipped, it stands for no source value
        graph.update(gate, inputs=[operand])
        for opened in (gate, *filter(inverts, graph.readers(gate))):
            graph.replace(opened, _quantizer(graph, opened, _GATES))
    for x in fed_back:
        narrow = fixed_point(HEADROOM * magnitudes[x], I16.bits)
        grid = fixed_point(LEAST_HEADROOM * magnitudes[x], STATE_BITS) if grows[x] else narrow
        for node in dict.fromkeys((x, graph.state[x])):
            graph.replace(node, stored := _quantizer(graph, node, grid))
            others = [r for r in graph.readers(stored) if not _reads_wide(r)] if grows[x] else []
            for reader in others:
                copy = _quantizer(graph, stored, narrow)
                graph.update(reader, inputs=[copy if y is stored else y for y in reader.inputs])
    _join_lines(graph, [x for x in state if x.is_float and x not in looped], feedback)
    return feedback


def typed_body(node: Node[Scan]) -> Graph:
    """A copy of a loop's body, which reads its sequences as the integers that they are."""
    body = node.op.body.copy()
    for x, operand in zip(body.inputs, node.inputs, strict=True):
        if x in body.data_inputs and not operand.is_float:
            kind = operand.type
            body.update(x, dtype=kind.dtype, step=kind.step, zero=kind.zero)
    return body


def _reads_wide(reader: Node) -> bool:
    return reader.has(Trait.ELEMENTWISE | Trait.LAYOUT) or isinstance(reader.op, Quantize | Scan)


def _quantizer(graph: Graph, x: Node, grid: Grid) -> Node:
    op, name = Quantize("half_up"), f"{x.name}.q"
    node = graph.add(op, x, name=name, dtype=grid.dtype, step=grid.step, zero=grid.zero)
    graph.mark(node, x.origin, Role.PLACED)
    return node


def _magnitudes(states: list[Node], data: Dataset) -> dict[Node, float]:
    peaks = dict.fromkeys(states, 0.0)
    size = max(1, _BATCH_ELEMENTS // max(sum(x.type.size for x in states), 1))
    for batch in data.batches(size) if states else ():
        peaks = {x: max(peak, float(np.abs(batch.x[x.name]).max())) for x, peak in peaks.items()}
    return {x: peak or 1.0 for x, peak in peaks.items()}


def _accumulates(graph: Graph, x: Node, following: Node, looped: Iterable[Node]) -> bool:
    """Whether a state reaches its next value through sums and products alone, as an LSTM's cell
    state does. It can then grow far past the small values that also matter."""
    reached = {x}
    for node in looped:
        passes = node.has(Trait.MOVES) or isinstance(node.op, Add | Sub | Mul | Clip | Scan)
        is_blend = any(_BLEND.matches_at(graph, node))
        if passes and not is_blend and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return following in reached


def _join_lines(graph: Graph, states: list[Node], feedback: Feedback) -> None:
    joined = nx.utils.UnionFind(states)
    state, pending, seen = graph.state, [], set()
    for x in states:
        joined.union(x, state[x])
        pending.append(state[x])
    while pending:
        if (node := pending.pop()) not in seen and node.has(Trait.MOVES):
            seen.add(node)
            joined.union(node, *node.variables)
            pending += node.variables
    for members in joined.to_sets():
        own = [x for x in states if x in members]
        sources = [x for x in graph.nodes if x in members and x not in seen and x not in own]
        if all(x.is_float for x in sources):
            feedback.lines |= dict.fromkeys(members, own[0])
        elif len(sources) == 1 and sources[0].type.step.ndim == sources[0].type.zero.ndim == 0:
            for x in own:  # what enters has its type already, as raw samples have
                graph.replace(x, _quantizer(graph, x, Grid.of(sources[0])))
