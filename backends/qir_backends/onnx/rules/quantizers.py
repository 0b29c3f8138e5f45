"""The rules for inputs, quantizers and thresholds, spelled in plain arithmetic."""

from functools import partial, reduce

import numpy as np

from qir import lowers, ops
from qir.ir import BIPOLAR, Array, Bounds, Form, Node, Rounding
from qir_backends.onnx.model import Model, f32
from qir_backends.onnx.writer import Held, Order, Value, Writer, channels_last, laid_out

_FEW_THRESHOLDS = 15  # up to here, comparing with each is simpler than searching


def rounded(model: Model, x: str, rounding: Rounding, dtype: type = np.float32) -> str:
    """Whole floats, as `qir.ir.rounding.round_real` gives them."""
    if op_type := {"half_even": "Round", "floor": "Floor", "ceil": "Ceil"}.get(rounding):
        return model.emit(op_type, x)
    size = x if rounding == "half_up" else model.emit("Abs", x)
    whole = model.emit("Ceil" if rounding == "away" else "Floor", size)
    if rounding.startswith("half"):
        test = "Greater" if rounding == "half_zero" else "GreaterOrEqual"
        rises = model.emit(test, model.emit("Sub", size, whole), np.asarray(0.5, dtype))
        whole = model.emit("Add", whole, model.cast(rises, dtype))
    return whole if rounding == "half_up" else model.emit("Mul", whole, model.emit("Sign", x))


def _saturated(model: Model, node: Node, x: Value, limits: Bounds, dtype: type) -> Value:
    """Clamp whole floats. The limits of a wide type are no floats, so it ends in integers."""
    lo, hi = (laid_out(end, x.order, np.int64) for end in (limits.lo, limits.hi))
    if node.type.dtype.bits <= 16:
        y = model.clip(x.name, lo.astype(dtype), hi.astype(dtype))
        return Value(y if dtype is np.float32 else model.cast(y, np.float32), x.order, Held.WHOLE)
    y = model.clip(x.name, np.asarray(-(2.0**62), dtype), np.asarray(2.0**62, dtype))
    return Value(model.clip(model.cast(y, np.int64), lo, hi), x.order, Held.INT)


@lowers(ops.Input, to="onnx")
def _input(node: Node[ops.Input], out: Writer, *operands: Node) -> Value:
    x, order, model, step = node.name, channels_last(node), out.model, node.type.step
    if node.is_float:
        return Value(x, order)
    if node.type.dtype == BIPOLAR:
        positive = model.emit("GreaterOrEqual", x, f32(0))
        return Value(model.emit("Where", positive, f32(1), f32(-1)), order, Held.WHOLE)
    # The reference divides in float64, which only a power of two makes needless.
    dtype = np.float32 if (np.frexp(step)[0] == 0.5).all() else np.float64
    x = x if dtype is np.float32 else model.cast(x, dtype)
    x = model.emit("Div", x, laid_out(step, order, dtype)) if (step != 1).any() else x
    whole = Value(rounded(model, x, node.op.rounding, dtype), order)
    return _saturated(model, node, whole, node.op.bounds(node), dtype)


@lowers(ops.Quantize, to="onnx")
def _quantize(node: Node[ops.Quantize], out: Writer, *operands: Node) -> Value:
    order, model = out.order_for(node), out.model
    x = model.emit("Div", out.read(operands[0], order), laid_out(f32(node.type.step), order))
    whole = Value(rounded(model, x, node.op.rounding), order)
    return _saturated(model, node, whole, node.op.limits(node), np.float32)


def snapped(model: Model, x: str, node: Node, op: ops.Quantize, order: Order) -> str:
    """Reals moved to whole steps, for a quantizer that does not have the rounding rule of `op`."""
    step = model.constant(laid_out(f32(node.type.step), order))
    return model.emit("Mul", rounded(model, model.emit("Div", x, step), op.rounding), step)


def float32_thresholds(at: Array) -> Array:
    """The thresholds that a float32 reaches exactly when it reaches `at`."""
    with np.errstate(over="ignore"):
        near = f32(at)
    return np.where(near < at, np.nextafter(near, f32(np.inf)), near)


def _searched(model: Model, x: str, at: Array, order: Order) -> str:
    """How many of `at`, [channels, count], each element reaches, by binary search."""
    count, rounds = at.shape[1], at.shape[1].bit_length()
    flat = model.constant(np.pad(at, ((0, 0), (1, (1 << rounds) - count - 1)), "edge").ravel())
    first = found = model.constant(laid_out(np.arange(len(at)) << rounds, order, np.int64))
    for bit in reversed(range(rounds)):
        probe = model.emit("Add", found, np.asarray(1 << bit, np.int64))
        reaches = model.emit("GreaterOrEqual", x, model.emit("Gather", flat, probe))
        found = model.emit("Where", reaches, probe, found)
    return model.emit("Min", model.emit("Sub", found, first), np.asarray(count, np.int64))


@lowers(ops.Staircase, to="onnx")
def _staircase(node: Node[ops.Staircase], out: Writer, *operands: Node) -> Value:
    op = node.op
    order, model, at = out.order_for(node), out.model, np.atleast_2d(op.thresholds())
    reads, gives = (Held.INT, Held.INT) if op.form is Form.INTEGER else (Held.REAL, Held.WHOLE)
    at = at if reads is Held.INT else float32_thresholds(at)
    x = out.read(operands[0], order, reads)
    if (op.sign < 0).any():
        x = model.emit("Mul", x, laid_out(op.sign, order, reads.dtype))
    if at.shape[1] <= _FEW_THRESHOLDS:
        tests = (model.emit("GreaterOrEqual", x, laid_out(column, order)) for column in at.T)
        y = reduce(partial(model.emit, "Add"), (model.cast(test, gives.dtype) for test in tests))
    else:
        y = model.cast(_searched(model, x, at, order), gives.dtype)
    lowest, second = op.levels(node, np.arange(2)).astype(gives.dtype)
    y = model.emit("Mul", y, second - lowest) if second - lowest != 1 else y
    return Value(model.emit("Add", y, lowest) if lowest else y, order, gives)
