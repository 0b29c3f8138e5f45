"""Splits a state that packs several tensors into one state for each.

Exporters stack the states of all layers, in the source's layout. Apart, each gets its own step and
width, lies as its layer reads it, and can be seen to be a delay line. Every element is given a
number, which the ops that only move elements carry along.
"""

from dataclasses import replace

import numpy as np

from qir.ir import Array, Graph, Node, Trait, ancestry, collapsed
from qir.ops import Concat, Pad, Slice, State, Take, reshaped


def split(graph: Graph, name: str) -> Graph | None:
    """A copy of `graph` with the state `name` in parts, unless it is in one piece already."""
    graph = graph.copy()
    state = graph.named[name]
    assert isinstance(state.op, State)
    if not state.is_float:
        return None
    last = graph.outputs[state.op.next]
    numbers = _Numbers(graph, state, last)
    views = numbers.views_read([y for k, y in graph.outputs.items() if k != state.op.next])
    parts: list[Node] = []
    covered = np.zeros(state.type.size, bool)
    for view in sorted(views, key=lambda view: -view.type.size):
        own = numbers.of[view]
        if not covered[own].any() and len(np.unique(own)) == own.size:
            parts.append(view)
            covered[own] = True
    if not parts or np.array_equal(numbers.of[parts[0]].ravel(), numbers.of[state].ravel()):
        return None

    initial, following = np.broadcast_to(state.op.initial, state.shape), numbers.of[last]
    states = {}
    for i, view in enumerate(sorted(parts, key=lambda view: numbers.of[view].min())):
        own, stem = numbers.of[view], f"{name}.{i}"
        first = collapsed(initial.take(own))
        op = replace(state.op, shape=view.shape, next=f"{stem}.next", initial=first)
        part = graph.add(op, name=stem)
        states[op.next], numbers.of[part] = following.take(own), own
        graph.replace(view, part)
    for view in views:  # those that lie within a part
        if view in graph and view not in parts:
            if not (same := numbers.gathered(numbers.of[view], view.name)):
                return None
            graph.replace(view, same)
    outputs = {k: y for k, y in graph.outputs.items() if k != state.op.next}
    for port, wanted in states.items():
        if not (value := numbers.gathered(wanted, port)):
            return None
        outputs[port] = value
    graph.set_outputs(outputs)
    graph.remove_dead()
    graph.remove_input(state)
    return graph


def _moves(node: Node) -> bool:
    return node.is_float and node.has(Trait.MOVES) and not isinstance(node.op, Pad)


class _Numbers:
    """`of[node]` says which element each of its own is a copy of. The state's come first."""

    def __init__(self, graph: Graph, state: Node, last: Node) -> None:
        self._graph, self._state = graph, state
        self.of: dict[Node, Array] = {}
        self._starts = [0]  # of each source's numbers
        self._number(state)
        moved = {state}
        for node in graph.nodes:
            if _moves(node) and not moved.isdisjoint(node.inputs):
                moved.add(node)
        moved.add(last)
        for node in reversed(graph.nodes):
            if node in moved and _moves(node):
                moved.update(node.inputs)
        for node in graph.nodes:
            if node in moved and _moves(node):
                self.of[node] = node.op.compute(*(self.of[x][None] for x in node.inputs))[0]
            elif node in moved and node is not state:
                self._number(node)

    def _number(self, source: Node) -> None:
        self.of[source] = self._starts[-1] + np.arange(source.type.size).reshape(source.shape)
        self._starts.append(self._starts[-1] + source.type.size)

    def views_read(self, outputs: list[Node]) -> list[Node]:
        """The last nodes to hold nothing but the state, on the way to arithmetic or `outputs`."""
        readers = (node for node in self._graph.live_nodes if not _moves(node))
        pending = [*outputs, *(x for node in readers for x in node.inputs)]
        seen, views = set(), []
        while pending:
            node = pending.pop()
            if node not in seen and node in self.of:
                seen.add(node)
                if self.of[node].max() < self._state.type.size:
                    views.append(node)
                elif _moves(node):
                    pending += node.inputs
        return views

    def gathered(self, wanted: Array, name: str) -> Node | None:
        """A node with the elements `wanted`, which does not read the state that is being split."""
        graph, stale = self._graph, {self._state}
        for node in ancestry(x for x in self.of if x in graph):
            if _moves(node) and not stale.isdisjoint(node.inputs):
                stale.add(node)
        holders = []
        for node in sorted(self.of, key=lambda node: node.type.size):
            if node in graph and node not in stale and node.type.size >= wanted.size:
                places = np.full(self._starts[-1], -1)
                places[self.of[node].ravel()] = np.arange(node.type.size)
                if (places := places[wanted.ravel()]).min() >= 0:
                    holders.append((node, places))
        for node, places in holders:
            if box := _box(node, places):
                part = node if len(places) == node.type.size else graph.add(box, node, name=name)
                return reshaped(graph, part, wanted.shape)
        if joined := self._joined(wanted, name):
            return joined
        if not holders:
            return None
        node, places = holders[0]
        taken = graph.add(Take(0, places), reshaped(graph, node, (node.type.size,)), name=name)
        return reshaped(graph, taken, wanted.shape)

    def _joined(self, wanted: Array, name: str) -> Node | None:
        """`wanted` as a concatenation, if its sources take turns along one axis."""
        sources = collapsed(np.searchsorted(self._starts, wanted, "right"))
        if not 1 < sources.size == len(sources):
            return None
        axis, cuts = wanted.ndim - sources.ndim, np.flatnonzero(np.diff(sources.ravel())) + 1
        parts = [self.gathered(part, f"{name}.part") for part in np.split(wanted, cuts, axis)]
        if not all(parts):
            return None
        return self._graph.add(Concat(axis), *filter(None, parts), name=name)


def _box(node: Node, places: Array) -> Slice | None:
    """The slice of `node` that has the elements at `places`, in their order."""
    axes = (
        [np.unique(along) for along in np.unravel_index(places, node.shape)] if node.shape else []
    )
    strides = [along[1] - along[0] if len(along) > 1 else 1 for along in axes]
    box = Slice(tuple(a[0] for a in axes), tuple(a[-1] + 1 for a in axes), tuple(strides))
    picked = box.compute(np.arange(node.type.size).reshape(1, *node.shape))
    return box if np.array_equal(picked.ravel(), places) else None
