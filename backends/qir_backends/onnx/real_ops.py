"""The rules for float layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qir import ops
from qir.ir import Array, Node, Op
from qir_backends.onnx.model import Model, f32, ints
from qir_backends.onnx.writer import (
    Rule,
    Value,
    Writer,
    channels_first,
    channels_last,
    laid_out,
)

NCHW = (2, 0, 1)
BINARY = {ops.Add: "Add", ops.Sub: "Sub", ops.Mul: "Mul", ops.Div: "Div"}
BINARY |= {ops.Maximum: "Max", ops.Minimum: "Min"}

_SAME_NAME = (ops.Relu, ops.Sigmoid, ops.Tanh, ops.Erf, ops.Exp, ops.Log, ops.Abs, ops.Sin, ops.Cos)
_SAME_NAME += (ops.Floor, ops.Ceil, ops.Round, ops.Softplus, ops.HardSwish)  # type: ignore[assignment]


def _gelu(model: Model, op: ops.Gelu, x: str) -> str:
    model.need_opset(20)
    return model.emit("Gelu", x, approximate="tanh" if op.approximate else "none")


_FUNCTIONS: dict[type[Op], Callable[[Model, Any, str], str]] = {
    **dict.fromkeys(_SAME_NAME, lambda model, op, x: model.emit(type(op).__name__, x)),
    ops.Clip: lambda model, op, x: model.clip(x, f32(op.lo), f32(op.hi)),
    ops.Elu: lambda model, op, x: model.emit("Elu", x, alpha=op.alpha),
    ops.Silu: lambda model, op, x: model.emit("Mul", x, model.emit("Sigmoid", x)),
    ops.Power: lambda model, op, x: model.emit("Pow", x, f32(op.exponent)),
    ops.Gelu: _gelu,
}


def function(writer: Writer, op: Op, node: Node) -> Value:
    order = writer.order_for(node)
    return Value(_FUNCTIONS[type(op)](writer.model, op, writer.read(node.inputs[0], order)), order)


def leaky_relu(writer: Writer, op: ops.LeakyRelu, node: Node) -> Value:
    order = writer.order_for(node)
    x, slope = writer.read(node.inputs[0], order), laid_out(f32(op.slope), order)
    if slope.size == 1:
        return Value(writer.model.emit("LeakyRelu", x, alpha=float(slope)), order)
    return Value(writer.model.emit("PRelu", x, slope), order)


def binary(writer: Writer, op: ops.Binary, node: Node) -> Value:
    order = writer.order_for(node)
    operands = [writer.read(x, order) for x in node.inputs]
    return Value(writer.model.emit(BINARY[type(op)], *operands), order)


def sliding(op: ops.Conv | ops.Pool, window: tuple[int, ...]) -> dict[str, Any]:
    """The attributes that ONNX's convolutions and pools share."""
    dilations = {"dilations": op.dilations} if max(op.dilations) > 1 else {}
    return {"kernel_shape": window, "strides": op.strides, "pads": op.pads, **dilations}


def filters_first(weights: Array) -> Array:
    return weights.transpose(0, 3, 1, 2)


def conv(writer: Writer, op: ops.Conv, node: Node) -> Value:
    x, weights, *bias = node.inputs
    operands = [writer.read(x, NCHW), writer.constant(weights, filters_first)]
    operands += [writer.constant(b, np.asarray) for b in bias]
    attributes = sliding(op, weights.shape[1:3])
    return Value(writer.model.emit("Conv", *operands, group=op.groups, **attributes), NCHW)


def dense(writer: Writer, op: ops.Dense, node: Node) -> Value:
    (x, weights, *bias), order, model = node.inputs, channels_last(node), writer.model
    rows, biases = writer.read(x, order), [writer.constant(b, np.asarray) for b in bias]
    if len(order) == 1 and writer.has_gemm:
        matrix = writer.constant(weights, np.asarray)
        return Value(model.emit("Gemm", rows, matrix, *biases, transB=1), order)
    sums = model.emit("MatMul", rows, writer.constant(weights, np.transpose))
    return Value(model.emit("Add", sums, *biases) if bias else sums, order)


def batch_norm(writer: Writer, op: ops.BatchNorm, node: Node) -> Value:
    order = channels_first(node)
    x = writer.read(node.inputs[0], order)
    statistics = [writer.constant(s, np.asarray) for s in node.inputs[1:]]
    return Value(writer.model.emit("BatchNormalization", x, *statistics, epsilon=op.epsilon), order)


def softmax(writer: Writer, op: ops.Softmax, node: Node) -> Value:
    order = writer.order_for(node)
    x = writer.read(node.inputs[0], order)
    return Value(writer.model.emit("Softmax", x, axis=order.index(op.axis) + 1), order)


def average_pool(writer: Writer, op: ops.AvgPool | ops.SumPool, node: Node) -> Value:
    (x,), model, size = node.inputs, writer.model, op.window[0] * op.window[1]
    image, attributes = writer.read(x, NCHW), sliding(op, op.window)
    divisors = op.counts(x.shape, op.counted) if isinstance(op, ops.AvgPool) else np.asarray(1)
    if max(op.dilations) > 1:  # which few runtimes' average pools have
        weights = np.full((x.type.channels, 1, *op.window), 1 / size, np.float32)
        y = model.emit("Conv", image, weights, group=len(weights), **attributes)
    elif (divisors == op.counts(x.shape)).all():
        return Value(model.emit("AveragePool", image, **attributes), NCHW)
    else:
        y = model.emit("AveragePool", image, count_include_pad=1, **attributes)
    if (divisors != size).any():
        y = model.emit("Mul", y, laid_out(f32(size / divisors), NCHW))
    return Value(y, NCHW)


def reduced(model: Model, op_type: str, op: ops.Reduce, x: Value) -> Value:
    axes = sorted(x.order.index(axis) + 1 for axis in op.axes)
    if op_type == "ReduceMean" and axes == [2, 3] and len(x.order) == 3:
        return Value(model.emit("GlobalAveragePool", x.name), x.order)
    return Value(model.emit(op_type, x.name, ints(*axes)) if axes else x.name, x.order, x.held)


def reduce(writer: Writer, op: ops.Sum | ops.Mean, node: Node) -> Value:
    order = writer.order_for(node)
    x = Value(writer.read(node.inputs[0], order), order)
    return reduced(writer.model, f"Reduce{type(op).__name__}", op, x)


REAL_RULES: dict[type[Op], Rule] = {
    **dict.fromkeys(_FUNCTIONS, function),
    **dict.fromkeys(BINARY, binary),
    ops.LeakyRelu: leaky_relu,
    ops.Conv: conv,
    ops.Dense: dense,
    ops.BatchNorm: batch_norm,
    ops.Softmax: softmax,
    ops.AvgPool: average_pool,
    ops.SumPool: average_pool,
    ops.Sum: reduce,
    ops.Mean: reduce,
}
