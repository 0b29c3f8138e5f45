"""The rules for ops that only move or pick elements, float or integer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qir import lowers, ops
from qir.ir import Array, Node, Shape
from qir_backends.onnx.model import Model, ints
from qir_backends.onnx.writer import Held, Order, Value, Writer, channels_last, laid_out

NCHW = (2, 0, 1)


def sliding(op: ops.Conv | ops.Pool, window: tuple[int, ...]) -> dict[str, Any]:
    """The attributes that ONNX's convolutions and pools share."""
    dilations = {"dilations": op.dilations} if max(op.dilations) > 1 else {}
    return {"kernel_shape": window, "strides": op.strides, "pads": op.pads, **dilations}


def filters_first(weights: Array) -> Array:
    return weights.transpose(0, 3, 1, 2)


def reduced(model: Model, op_type: str, op: ops.Reduce, x: Value) -> Value:
    axes = sorted(x.order.index(axis) + 1 for axis in op.axes)
    if op_type == "ReduceMean" and axes == [2, 3] and len(x.order) == 3:
        return Value(model.emit("GlobalAveragePool", x.name), x.order)
    return Value(model.emit(op_type, x.name, ints(*axes)) if axes else x.name, x.order, x.held)


def _held(out: Writer, node: Node) -> Held:
    """As the operands are held, so that nothing needs converting."""
    if node.is_float:
        return Held.REAL
    kinds = {out.values[x].held for x in node.variables}
    if len(kinds) == 1 and (node.bounds.signed_bits <= 24 or len(node.inputs) == 1):
        return kinds.pop()
    return Held.INT


def _operand(out: Writer, node: Node, order: Order | None = None) -> Value:
    (x,), held = node.inputs, _held(out, node)
    order = out.values[x].order if order is None else order
    return Value(out.read(x, order, held), order, held)


@lowers(ops.Reshape, to="onnx")
def _reshape(node: Node[ops.Reshape], out: Writer, operand: Node) -> Value:
    long_axes = [axis for axis in out.values[operand].order if operand.shape[axis] > 1]
    x = _operand(out, node, None if long_axes == sorted(long_axes) else channels_last(operand))
    return Value(out.model.reshape(x.name, node.op.shape), channels_last(node), x.held)


@lowers(ops.Transpose, to="onnx")
def _transpose(node: Node[ops.Transpose], out: Writer, *operands: Node) -> Value:
    x = _operand(out, node)
    return replace(x, order=tuple(node.op.order.index(axis) for axis in x.order))


def sliced(model: Model, x: Value, starts: Shape, stops: Shape, strides: Shape) -> Value:
    """`x` sliced on its first few IR axes."""
    axes = ints(*(x.order.index(axis) + 1 for axis in range(len(starts))))
    name = model.emit("Slice", x.name, ints(*starts), ints(*stops), axes, ints(*strides))
    return replace(x, name=name)


@lowers(ops.Slice, to="onnx")
def _slice(node: Node[ops.Slice], out: Writer, *operands: Node) -> Value:
    return sliced(out.model, _operand(out, node), node.op.starts, node.op.stops, node.op.strides)


@lowers(ops.Take, to="onnx")
def _take(node: Node[ops.Take], out: Writer, *operands: Node) -> Value:
    x = _operand(out, node)
    name = out.emit("Gather", x.name, node.op.indices, axis=x.order.index(node.op.axis) + 1)
    return replace(x, name=name)


def padded(model: Model, x: Value, before: Shape, after: Shape, fill: float) -> Value:
    amounts = ints(0, *(before[i] for i in x.order), 0, *(after[i] for i in x.order))
    return replace(x, name=model.emit("Pad", x.name, amounts, np.asarray(fill, x.held.dtype)))


@lowers(ops.Pad, to="onnx")
def _pad(node: Node[ops.Pad], out: Writer, *operands: Node) -> Value:
    op, x, model, shape = node.op, _operand(out, node), out.model, operands[0].shape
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


@lowers(ops.Concat, to="onnx")
def _concat(node: Node[ops.Concat], out: Writer, *operands: Node) -> Value:
    order, held = out.order_for(node), _held(out, node)
    parts = [out.read_batch(x, order, held) for x in operands]
    return Value(out.emit("Concat", *parts, axis=order.index(node.op.axis) + 1), order, held)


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


@lowers(ops.MaxPool, to="onnx")
def _max_pool(node: Node[ops.MaxPool], out: Writer, *operands: Node) -> Value:
    op, x, model = node.op, _operand(out, node, NCHW), out.model
    if x.held is Held.INT:
        elements = taps(model, op, node, x, op.window, node.bounds.least)
        return replace(x, name=model.emit("Max", *elements))
    attributes = sliding(op, op.window)
    if max(op.dilations) > 1 and any(op.pads):  # onnxruntime refuses pads as wide as the window
        del attributes["pads"]
        x = padded(model, x, (*op.pads[:2], 0), (*op.pads[2:], 0), -np.inf)
    return replace(x, name=model.emit("MaxPool", x.name, **attributes))


@lowers(ops.Max, to="onnx")
def _maximum(node: Node[ops.Max], out: Writer, *operands: Node) -> Value:
    return reduced(out.model, "ReduceMax", node.op, _operand(out, node))
