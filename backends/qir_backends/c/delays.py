"""Delay lines as rings.

A delay line is a state whose next value is the end of a *window*: itself and some new frames,
joined. In C the state is that window, with time as its rows. A step writes the new frames over the
oldest, and moves the *phase*, which is the slot of row 0.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qir import lowers, ops
from qir.ir import Array, Form, Graph, Node, Op, TensorType, Trait
from qir_backends.c.code import Code, c_type
from qir_backends.c.kernel import Kernel
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer

_WORTH_A_RING = 2  # frames kept for each new one; for fewer, copying them is as fast and smaller


@dataclass(frozen=True, eq=False)
class Delay(Op):
    """The latest `rows` rows of its operand, over all the steps so far."""

    name = "delay"
    form = Form.INTEGER
    can_be_bipolar = True

    rows: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, (self.rows, *operands[0].shape[1:]))


@lowers(Delay, to="c")
class Push(Kernel):
    """Moves the phase, and stores the new frames."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.tile = self.extent

    def write(self, code: Code) -> None:
        window, (new,) = self.layer.output, self.layer.result.inputs
        assert window.phase is not None
        rows, count, name = self.extent.y, new.shape[0], window.phase_name
        code.line(f"{name} += {name} < {rows - count} ? {count} : {count - rows};")
        code.line(f"*(int32_t *)(void *)(state + {window.phase}) = {name};")
        with code.loop("y", count):
            slot = code.variable("const int", f"(y + {name} + {rows - count}) % {rows}")
            start = f"state + {window.offset} + {slot} * {window.row_bytes}"
            to = code.variable("void *const", start)
            self._copy_row(code, new, to)
            if window.mirrored:
                code.line(f"memcpy({start} + {window.bytes}, {to}, {window.row_bytes});")

    def _copy_row(self, code: Code, new: Node, to: str) -> None:
        output, source = self.layer.output, self.layer.buffers.get(new)
        if source and not source.spare and source.interleave == 1:
            code.line(f"memcpy({to}, {source.row('y')}, {output.row_bytes});")
            return
        at, type = Position(new.shape), c_type(output.dtype)
        place = f"(({type} *){to})[{output.index(at)}]"
        with code.loop("x", self.extent.x), code.loop("c", self.extent.c):
            code.line(f"{place} = ({type}){self.stored(code, new, at)};")


def make_rings(graph: Graph) -> None:
    """Give each delay line of `graph` a `Delay` as its next value."""
    for state in graph.state:
        window = _window_of(graph, state)
        if window and (axis := _time_axis(graph, state, window)) is not None:
            _make_ring(graph, state, window, axis)


def _window_of(graph: Graph, state: Node) -> Node | None:
    """The concat that alone reads `state`, in whatever layout, and has it first."""
    node = state
    while (reader := graph.sole_reader(node)) and reader.has(Trait.LAYOUT):
        node = reader
    is_window = reader and isinstance(reader.op, ops.Concat) and reader.inputs[1:].count(node) == 0
    return reader if reader and is_window and len(reader.inputs) == 2 else None


def _moved(node: Node, origin: Node, elements: Array) -> Array | None:
    """Where the `elements` of `origin` lie in `node`, if it is only slices and layouts of that."""
    if node is origin:
        return elements.reshape(node.shape)
    if not (node.has(Trait.LAYOUT) or isinstance(node.op, ops.Slice)):
        return None
    before = _moved(node.inputs[0], origin, elements)
    return None if before is None else node.op.compute(before[None])[0]


def _time_axis(graph: Graph, state: Node, window: Node) -> int | None:
    """The window's axis, if each element of the state is next the one so many frames after it."""
    assert isinstance(window.op, ops.Concat)
    axis, (old, new) = window.op.axis, window.inputs
    places = _time_major(window, axis)
    following = _moved(graph.state[state], window, places)
    if following is None or old.shape[axis] < _WORTH_A_RING * new.shape[axis]:
        return None
    present = np.take(places, range(old.shape[axis]), axis)
    found = _moved(old, state, following)
    shifted = found is not None and np.array_equal(found, present + new.type.size)
    zeros = np.moveaxis(np.broadcast_to(window.type.zero, window.shape), axis, 0)
    alike = (zeros == zeros[0]).all() and old.type.dtype == new.type.dtype
    return axis if shifted and alike else None


def _time_major(window: Node, axis: int) -> Array:
    """The place of each element of `window` in the ring."""
    rest = np.delete(window.shape, axis)
    return np.moveaxis(np.arange(window.type.size).reshape(-1, *rest), 0, axis)


def _make_ring(graph: Graph, state: Node, window: Node, axis: int) -> None:
    assert isinstance(state.op, ops.State)
    op, (old, new) = state.op, window.inputs
    order = (axis, *(other for other in range(len(window.shape)) if other != axis))
    rows, *rest = (window.shape[each] for each in order)
    frame = (1,) * (2 - len(rest)) + tuple(rest)
    frames = graph.add(ops.Transpose(order), new) if axis else new
    frames = ops.reshaped(graph, frames, (new.shape[axis], *frame))
    type = frames.type
    step, zero = (x if x.ndim < len(type.shape) else x[0] for x in (type.step, type.zero))
    ring = graph.add(Delay(rows), frames, dtype=type.dtype, step=step, zero=zero)

    initial = _moved(old, state, np.broadcast_to(op.initial, state.shape))
    assert initial is not None
    kept = np.moveaxis(initial, axis, 0).reshape(-1, *frame)
    # The first step drops the rows that come before those.
    initial = np.concatenate([kept[: new.shape[axis]], kept])
    ringed = replace(op, shape=ring.shape, initial=initial)
    graph.set_outputs({**graph.outputs, op.next: ring})
    graph.remove_dead()

    if window in graph and axis == 1 and window.shape == (1, rows, *frame[1:]) and len(frame) == 2:
        for reader in graph.readers(window):
            _read_by_rows(graph, reader, ring)
    places = _time_major(window, axis)
    for node in reversed(graph.nodes):  # what lays the window out as the ring does is a view of it
        if node in graph and node.has(Trait.LAYOUT):
            found = _moved(node, window, places)
            if found is not None and np.array_equal(found.ravel(), np.arange(places.size)):
                graph.replace(node, ops.reshaped(graph, ring, node.shape))
    if window in graph:
        whole = ops.reshaped(graph, ring, (rows, *rest))
        back = ops.Transpose(tuple(np.argsort(order)))
        graph.replace(window, graph.add(back, whole) if axis else whole)
    graph.rename(ring, window.name)
    graph.update(state, ringed, step=step, zero=zero)


def _read_by_rows(graph: Graph, reader: Node, ring: Node) -> None:
    """1-D data has time as its columns. Turn what reads such a window, so that it can read the
    ring's rows where they lie."""
    op = reader.op

    def turned(axes: tuple[int, ...]) -> tuple[int, ...]:
        return axes[1], axes[0], *axes[2:]

    if isinstance(op, ops.Slice):
        rows = graph.add(ops.Slice(*map(turned, (op.starts, op.stops, op.strides))), ring)
        graph.replace(reader, ops.reshaped(graph, rows, reader.shape))
        graph.rename(rows, reader.name)
    elif isinstance(op, ops.Conv) and reader.shape[:2] == (1, 1) and not any(op.pads):
        weights = graph.add(ops.Transpose((0, 2, 1, 3)), reader.inputs[1])
        op = replace(op, strides=turned(op.strides), dilations=turned(op.dilations))
        graph.update(reader, op, (ring, weights, *reader.inputs[2:]))
