"""The rules for ops that only move or pick elements, float or integer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qir import ops
from qir.ir import Node, Op, Shape
from qir_backends.onnx.model import Model, ints
from qir_backends.onnx.real_ops import NCHW, reduced, sliding
from qir_backends.onnx.writer import Held, Order, Rule, Value, Writer, channels_last, laid_out


def _held(writer: Writer, node: Node) -> Held:
    """As the operands are held, so that nothing needs converting."""
    if node.is_float:
        return Held.REAL
    kinds = {writer.values[x].held for x in node.variables}
    if len(kinds) == 1 and (node.bounds.signed_bits <= 24 or len(node.inputs) == 1):
        return kinds.pop()
    return Held.INT


def _operand(writer: Writer, node: Node, order: Order | None = None) -> Value:
    (x,), held = node.inputs, _held(writer, node)
    order = writer.values[x].order if order is None else order
    return Value(writer.read(x, order, held), order, held)


def reshape(writer: Writer, op: ops.Reshape, node: Node) -> Value:
    (operand,) = node.inputs
    long_axes = [axis for axis in writer.values[operand].order if operand.shape[axis] > 1]
    x = _operand(writer, node, None if long_axes == sorted(long_axes) else channels_last(operand))
    return Value(writer.model.reshape(x.name, op.shape), channels_last(node), x.held)


def transpose(writer: Writer, op: ops.Transpose, node: Node) -> Value:
    x = _operand(writer, node)
    return replace(x, order=tuple(op.order.index(axis) for axis in x.order))


def sliced(model: Model, x: Value, starts: Shape, stops: Shape, strides: Shape) -> Value:
    """`x` sliced on its first few IR axes."""
    axes = ints(*(x.order.index(axis) + 1 for axis in range(len(starts))))
    name = model.emit("Slice", x.name, ints(*starts), ints(*stops), axes, ints(*strides))
    return replace(x, name=name)


def slice_(writer: Writer, op: ops.Slice, node: Node) -> Value:
    return sliced(writer.model, _operand(writer, node), op.starts, op.stops, op.strides)


def take(writer: Writer, op: ops.Take, node: Node) -> Value:
    x = _operand(writer, node)
    name = writer.model.emit("Gather", x.name, op.indices, axis=x.order.index(op.axis) + 1)
    return replace(x, name=name)


def padded(model: Model, x: Value, before: Shape, after: Shape, fill: float) -> Value:
    amounts = ints(0, *(before[i] for i in x.order), 0, *(after[i] for i in x.order))
    return replace(x, name=model.emit("Pad", x.name, amounts, np.asarray(fill, x.held.dtype)))


def pad(writer: Writer, op: ops.Pad, node: Node) -> Value:
    x, model, shape = _operand(writer, node), writer.model, node.inputs[0].shape
    fill = np.asarray(op.value) if x.held is Held.REAL else op.fill(node.type)
    one_fill = fill.flat[0] if (fill == fill.flat[0]).all() else 0
    if max(op.spacing, default=1) == 1:
        name = padded(model, x, op.before, op.after, one_fill).name
    else:
        # ONNX pads only at the ends: put one new element there, and take it again and again.
        name = padded(model, x, (0,) * len(shape), (1,) * len(shape), one_fill).name
        for axis, length in enumerate(shape):
            sources = np.full(node.shape[axis], length, np.int64)
            sources[op.before[axis] + np.arange(length) * op.spacing[axis]] = np.arange(length)
            name = model.emit("Gather", name, sources, axis=x.order.index(axis) + 1)
    if (fill != one_fill).any():
        border = op.filled(np.zeros((1, *shape), np.int64), fill)[0]
        name = model.emit("Add", name, laid_out(border, x.order, x.held.dtype))
    return replace(x, name=name)


def concat(writer: Writer, op: ops.Concat, node: Node) -> Value:
    order, held = writer.order_for(node), _held(writer, node)
    operands = [writer.read_batch(x, order, held) for x in node.inputs]
    return Value(writer.model.emit("Concat", *operands, axis=order.index(op.axis) + 1), order, held)


def taps(
    model: Model, op: ops.Conv | ops.Pool, node: Node, x: Value, window: Shape, fill: int = 0
) -> Iterator[str]:
    """For each place in the window, row by row, the element there of every window."""
    if any(op.pads):
        x = padded(model, x, (*op.pads[:2], 0), (*op.pads[2:], 0), fill)
    for place in np.ndindex(*window):
        starts = np.multiply(place, op.dilations)
        stops = starts + np.subtract(node.shape[:2], 1) * op.strides + 1
        yield sliced(model, x, tuple(starts), tuple(stops), op.strides).name


def max_pool(writer: Writer, op: ops.MaxPool, node: Node) -> Value:
    x, model = _operand(writer, node, NCHW), writer.model
    if x.held is Held.INT:
        elements = taps(model, op, node, x, op.window, node.bounds.least)
        return replace(x, name=model.emit("Max", *elements))
    attributes = sliding(op, op.window)
    if max(op.dilations) > 1 and any(op.pads):  # onnxruntime refuses pads as wide as the window
        del attributes["pads"]
        x = padded(model, x, (*op.pads[:2], 0), (*op.pads[2:], 0), -np.inf)
    return replace(x, name=model.emit("MaxPool", x.name, **attributes))


def maximum(writer: Writer, op: ops.Max, node: Node) -> Value:
    return reduced(writer.model, "ReduceMax", op, _operand(writer, node))


SELECT_RULES: dict[type[Op], Rule] = {
    ops.Reshape: reshape,
    ops.Transpose: transpose,
    ops.Slice: slice_,
    ops.Take: take,
    ops.Pad: pad,
    ops.Concat: concat,
    ops.MaxPool: max_pool,
    ops.Max: maximum,
}
