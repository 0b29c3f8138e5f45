"""Builds the streaming program, one layer of the windowed one at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qir import Graph, Node, Op, Trait, ops
from qir.errors import UnsupportedError
from qir.ir import Shape, with_axis
from qir_passes.streaming.timeline import Timeline, moved_axis


class Streamer:
    """A tensor that still has an axis of time becomes a `Timeline`. A layer that looks at all of
    that axis, such as a global pool, gets the whole tensor back from a delay line."""

    def __init__(self, source: Graph) -> None:
        self._source, self._graph = source, Graph(source.name)
        self._graph.meta = dict(source.meta)
        self._timelines: dict[Node, Timeline] = {}
        self._wholes: dict[Node, Node] = {}
        self._lines: dict[Node, list[Node]] = {}  # the delay lines of each frame, newest last
        self._next_states: dict[str, Node] = {}

    def run(self, axis: int) -> Graph:
        (window,) = self._source.inputs
        if _varies_along(window, axis):
            raise UnsupportedError(f"stream: the step of {window} changes along axis {axis}")
        op: Any = window.op
        frame = self._like(window, replace(op, shape=with_axis(window.shape, axis, 1)))
        length = window.shape[axis]
        self._timelines[window] = Timeline(frame, axis, length - 1, 1, range(length))
        for node in self._source.live_nodes[1:]:
            if timeline := self._streamed(node):
                inside = range(
                    timeline.exact.start, min(timeline.exact.stop, node.shape[timeline.axis])
                )
                self._timelines[node] = replace(timeline, exact=inside)
            else:
                self._wholes[node] = self._like(node, node.op, *map(self._whole, node.inputs))
        outputs = {name: self._newest(node) for name, node in self._source.outputs.items()}
        self._graph.set_outputs(outputs | self._next_states)
        self._graph.remove_dead()
        return self._graph

    def _streamed(self, node: Node) -> Timeline | None:
        """The timeline of `node`, if each call need compute only one position of it."""
        sources = [self._timelines.get(x) for x in node.variables]
        if not sources or not all(sources) or (x := sources[0]) is None:
            return None
        op, axis, length = node.op, x.axis, node.variables[0].shape[x.axis]
        if length == 1:
            return None
        if node.has(Trait.LAYOUT):
            if (moved := moved_axis(node, axis)) is None:
                return None
            op = ops.Reshape(with_axis(node.shape, moved, 1)) if isinstance(op, ops.Reshape) else op
            return replace(x, frame=self._like(node, op, x.frame), axis=moved)
        if len(node.shape) != len(node.variables[0].shape) or _varies_along(node, axis):
            return None
        if isinstance(op, ops.Conv | ops.Pool) and axis < 2:
            return self._windowed(node, x)
        if isinstance(op, ops.Slice):
            rest = ops.Slice(
                with_axis(op.starts, axis, 0), with_axis(op.stops, axis, 1), op.strides
            )
            return self._moved(node, rest, x.picked(op.starts[axis], op.strides[axis]))
        if isinstance(op, ops.Pad) and op.spacing[axis] == 1:
            rest_padded = replace(
                op, before=with_axis(op.before, axis, 0), after=with_axis(op.after, axis, 0)
            )
            return self._moved(node, rest_padded, x.picked(-op.before[axis], 1))
        if isinstance(op, ops.Take) and op.axis == axis:
            start, stride = op.indices[0] % length, max(np.diff(op.indices[:2]).sum(), 1)
            is_slice = np.array_equal(op.indices, start + stride * np.arange(len(op.indices)))
            return x.picked(int(start), int(stride)) if is_slice else None
        return self._frame_by_frame(node, [each for each in sources if each])

    def _moved(self, node: Node, op: Op, x: Timeline) -> Timeline:
        """`x` after what a slice or a pad does to the other axes."""
        changes = op.infer(x.frame.type).shape != x.frame.shape
        return replace(x, frame=self._like(node, op, x.frame)) if changes else x

    def _windowed(self, node: Node[Any], x: Timeline) -> Timeline:
        op, axis = node.op, x.axis
        size = (op.window if isinstance(op, ops.Pool) else node.inputs[1].shape[1:3])[axis]
        taps = self._history(x, 0, size, op.dilations[axis] * x.spacing)
        on_taps = replace(
            op,
            strides=with_axis(op.strides, axis, 1),
            dilations=with_axis(op.dilations, axis, 1),
            pads=with_axis(with_axis(op.pads, axis, 0), axis + 2, 0),
        )
        frame = self._like(node, on_taps, taps, *map(self._whole, node.inputs[1:]))
        span = (size - 1) * op.dilations[axis] + 1
        return replace(x.picked(-op.pads[axis], op.strides[axis], span), frame=frame)

    def _frame_by_frame(self, node: Node, sources: list[Timeline]) -> Timeline | None:
        """A layer that treats every position alike, and apart from the others."""
        axis, spacing = sources[0].axis, sources[0].spacing
        layouts = {
            (len(x.shape), x.shape[each.axis], each.axis, each.spacing)
            for x, each in zip(node.variables, sources, strict=True)
        }
        is_aligned = layouts == {(len(node.shape), node.shape[axis], axis, spacing)}
        if not is_aligned or not _treats_positions_alike(node, axis):
            return None
        # An operand that runs ahead of the others waits for them.
        latest = min(x.first_delay for x in sources)
        frames = iter([self._history(x, x.first_delay - latest) for x in sources])
        operands = [self._whole(x) if x.is_constant else next(frames) for x in node.inputs]
        exact = range(max(x.exact.start for x in sources), min(x.exact.stop for x in sources))
        return Timeline(self._like(node, node.op, *operands), axis, latest, spacing, exact)

    def _whole(self, node: Node) -> Node:
        if node not in self._wholes:
            timeline = self._timelines[node]
            self._wholes[node] = self._positions(node, range(node.shape[timeline.axis]))
        return self._wholes[node]

    def _newest(self, node: Node) -> Node:
        if node not in self._timelines:
            return self._wholes[node]
        length = node.shape[self._timelines[node].axis]
        return self._positions(node, range(length - 1, length))

    def _positions(self, node: Node, wanted: range) -> Node:
        x = self._timelines[node]
        if wanted[-1] >= x.exact.stop > x.exact.start or x.delay(wanted[-1]) < 0:
            raise UnsupportedError(
                f"stream: {node} depends on padding after the newest frame, so the model is not "
                "causal; pad its convolutions on the left only"
            )
        if wanted[0] not in x.exact:
            raise UnsupportedError(
                f"stream: {node} depends on padding before the oldest frame, where a stream has "
                "real frames; use convolutions without padding, or read only the last position of "
                "a window that covers the receptive field"
            )
        return self._history(x, x.delay(wanted[-1]), len(wanted), x.spacing)

    def _history(self, x: Timeline, delay: int, count: int = 1, spacing: int = 1) -> Node:
        """`count` values of a frame, `spacing` calls apart, of which the newest is `delay` old."""
        needed = delay + (count - 1) * spacing + 1
        line = self._line(x, needed)
        length, rank = line.shape[x.axis], len(line.shape)
        if count == length:
            return line
        starts, stops = (
            with_axis((0,) * rank, x.axis, length - needed),
            with_axis(line.shape, x.axis, length - delay),
        )
        taps = ops.Slice(starts, stops, with_axis((1,) * rank, x.axis, spacing))
        with self._graph.parts_of(x.frame):
            return self._graph.add(taps, line, name=f"{x.frame.name}.taps")

    def _line(self, x: Timeline, length: int) -> Node:
        """At least the last `length` values of a frame, the current one included."""
        frame, axis, graph = x.frame, x.axis, self._graph
        lines = self._lines.setdefault(frame, [frame])
        if line := next((each for each in lines if each.shape[axis] >= length), None):
            return line
        name, kind, rank = f"{frame.name}.past{length - 1}", frame.type, len(frame.shape)
        with graph.parts_of(frame):
            past = ops.State(with_axis(frame.shape, axis, length - 1), next=f"{name}.next")
            state = graph.add(past, name=name, dtype=kind.dtype, step=kind.step, zero=kind.zero)
            lines.append(line := graph.add(ops.Concat(axis), state, frame, name=f"{name}.line"))
            newer = ops.Slice(with_axis((0,) * rank, axis, 1), line.shape, (1,) * rank)
            self._next_states[past.next] = graph.add(newer, line, name=past.next)
        return line

    def _like(self, node: Node, op: Op, *operands: Node) -> Node:
        """A node of the streaming program with the name, type and origin of `node`."""
        kind = node.type
        twin = self._graph.add(
            op, *operands, name=node.name, dtype=kind.dtype, step=kind.step, zero=kind.zero
        )
        self._graph.mark(twin, node.origin, node.role)
        return twin


def _treats_positions_alike(node: Node, axis: int) -> bool:
    op, rank = node.op, len(node.shape)
    if isinstance(op, ops.Concat):
        return len(node.variables) == len(node.inputs)
    if node.has(Trait.MOVES):
        return isinstance(op, ops.Take) and op.axis != axis
    if not node.has(Trait.ELEMENTWISE):
        return len(node.variables) == 1 and axis not in op.mixed_axes(node)
    attributes = (x if isinstance(x, tuple) else (x,) for x in op.attributes().values())
    shapes = [np.shape(x) for items in attributes for x in items]
    if isinstance(op, ops.Table | ops.Staircase):  # their arrays are [count] or [channels, count]
        shapes = [shape[:-1] for shape in shapes]
    shapes += [x.shape for x in node.inputs if x.is_constant]
    return not any(_spans(shape, rank, axis) for shape in shapes)


def _varies_along(node: Node, axis: int) -> bool:
    return any(_spans(a.shape, len(node.shape), axis) for a in (node.type.step, node.type.zero))


def _spans(shape: Shape, rank: int, axis: int) -> bool:
    """Whether an array of `shape`, broadcast to `rank` axes, differs along `axis`."""
    return ((1,) * rank + shape)[axis - rank] > 1
