"""Layers that compute: in float here, and in integers through `integer`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qir import lowers, ops
from qir.ir import Node, Op
from qir_backends.onnx.model import Model, f32
from qir_backends.onnx.rules import integer
from qir_backends.onnx.rules.select import NCHW, filters_first, reduced, sliding
from qir_backends.onnx.writer import Value, Writer, channels_first, channels_last, laid_out, natural

_BINARY: dict[type[Op], str] = {ops.Add: "Add", ops.Sub: "Sub", ops.Mul: "Mul", ops.Div: "Div"}
_BINARY |= {ops.Maximum: "Max", ops.Minimum: "Min"}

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


@lowers(*_FUNCTIONS, to="onnx")
def _function(node: Node, out: Writer, x: Node) -> Value:
    order = out.order_for(node)
    return Value(_FUNCTIONS[type(node.op)](out.model, node.op, out.read(x, order)), order)


@lowers(ops.LeakyRelu, to="onnx")
def _leaky_relu(node: Node[ops.LeakyRelu], out: Writer, x: Node) -> Value:
    order = out.order_for(node)
    reals, slope = out.read(x, order), laid_out(f32(node.op.slope), order)
    if slope.size == 1:
        return Value(out.emit("LeakyRelu", reals, alpha=float(slope)), order)
    return Value(out.emit("PRelu", reals, slope), order)


@lowers(*_BINARY, to="onnx")
def _binary(node: Node, out: Writer, left: Node, right: Node) -> Value:
    order, held = out.order_for(node), natural(node)
    a, b = out.read(left, order, held), out.read(right, order, held)
    divides_integers = isinstance(node.op, ops.Div) and not node.is_float
    if divides_integers and right.bounds.least <= 0 <= right.bounds.greatest:
        zero, one = np.zeros((), np.int64), np.ones((), np.int64)
        is_zero = out.emit("Equal", b, zero)
        a, b = out.emit("Where", is_zero, zero, a), out.emit("Where", is_zero, one, b)
    return Value(out.emit(_BINARY[type(node.op)], a, b), order, held)


@lowers(ops.Conv, to="onnx")
def _conv(node: Node[ops.Conv], out: Writer, x: Node, weights: Node, *bias: Node) -> Value:
    if not node.is_float:
        return integer.linear(node, out)
    operands = [out.read(x, NCHW), out.constant(weights, filters_first)]
    operands += [out.constant(b, np.asarray) for b in bias]
    attributes = sliding(node.op, weights.shape[1:3])
    return Value(out.emit("Conv", *operands, group=node.op.groups, **attributes), NCHW)


@lowers(ops.Dense, to="onnx")
def _dense(node: Node[ops.Dense], out: Writer, x: Node, weights: Node, *bias: Node) -> Value | str:
    if not node.is_float:
        return integer.linear(node, out)
    rows, biases = out.read(x, channels_last(x)), [out.constant(b, np.asarray) for b in bias]
    if len(node.shape) == 1 and out.has_gemm:
        return out.emit("Gemm", rows, out.constant(weights, np.asarray), *biases, transB=1)
    sums = out.emit("MatMul", rows, out.constant(weights, np.transpose))
    return out.emit("Add", sums, *biases) if bias else sums


@lowers(ops.BatchNorm, to="onnx")
def _batch_norm(node: Node[ops.BatchNorm], out: Writer, x: Node, *statistics: Node) -> Value:
    order = channels_first(node)
    operands = [out.read(x, order), *(out.constant(s, np.asarray) for s in statistics)]
    return Value(out.emit("BatchNormalization", *operands, epsilon=node.op.epsilon), order)


@lowers(ops.Softmax, to="onnx")
def _softmax(node: Node[ops.Softmax], out: Writer, x: Node) -> Value:
    order = out.order_for(node)
    return Value(out.emit("Softmax", out.read(x, order), axis=order.index(node.op.axis) + 1), order)


@lowers(ops.AvgPool, ops.SumPool, to="onnx")
def _average_pool(node: Node[ops.AvgPool | ops.SumPool], out: Writer, x: Node) -> Value:
    if not node.is_float:
        return integer.sum_pool(node, out)
    op = node.op
    image, attributes, size = out.read(x, NCHW), sliding(op, op.window), op.window[0] * op.window[1]
    divisors = op.counts(x.shape, op.counted) if isinstance(op, ops.AvgPool) else np.asarray(1)
    if max(op.dilations) > 1:  # which few runtimes' average pools have
        weights = np.full((x.type.channels, 1, *op.window), 1 / size, np.float32)
        y = out.emit("Conv", image, weights, group=len(weights), **attributes)
    elif (divisors == op.counts(x.shape)).all():
        return Value(out.emit("AveragePool", image, **attributes), NCHW)
    else:
        y = out.emit("AveragePool", image, count_include_pad=1, **attributes)
    if (divisors != size).any():
        y = out.emit("Mul", y, laid_out(f32(size / divisors), NCHW))
    return Value(y, NCHW)


@lowers(ops.Sum, ops.Mean, to="onnx")
def _reduce(node: Node[ops.Reduce], out: Writer, x: Node) -> Value:
    if not node.is_float:
        return integer.sum_(node, out)
    order = out.order_for(node)
    operand = Value(out.read(x, order), order)
    return reduced(out.model, f"Reduce{node.op.name.title()}", node.op, operand)
