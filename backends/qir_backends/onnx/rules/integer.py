"""The rules for integer layers, in standard ops that give the reference's integers.

Values are int64. Only products are narrower: of ONNX's integer products, uint8 by uint8 alone is
exact in onnxruntime on every processor, so wider operands are split into bytes.
"""

import math
from functools import partial, reduce

import numpy as np

from qir import lowers, ops
from qir.ir import Array, Bounds, Node, ShiftRounding, constant_values, rounding_term
from qir_backends.onnx.model import Model, ints
from qir_backends.onnx.rules.select import NCHW, filters_first, sliding, taps
from qir_backends.onnx.writer import Held, Order, Value, Writer, channels_last, laid_out

_MOST_BYTE_PRODUCTS = 2**31 // 255**2  # that an int32 can sum


def i64(value: int | Array) -> Array:
    return np.asarray(value, np.int64)


def _operand(out: Writer, node: Node, order: Order | None = None) -> Value:
    order = out.order_for(node) if order is None else order
    return Value(out.read(node.inputs[0], order, Held.INT), order, Held.INT)


def floor_divided(model: Model, x: str, divisor: Array) -> str:
    # Div rounds towards zero, and BitShift takes no signed type.
    return model.emit("Div", model.emit("Sub", x, model.emit("Mod", x, divisor)), divisor)


def summed(model: Model, x: str, axes: Array, magnitude: int) -> str:
    """ReduceSum, whose partial sums stay within `magnitude`. onnxruntime adds integers as float64,
    so large ones are added in two halves."""
    if magnitude <= 2**53:
        return model.emit("ReduceSum", x, axes)
    half = i64(2**22)
    low, high = model.emit("Mod", x, half), floor_divided(model, x, half)
    low, high = (model.emit("ReduceSum", part, axes) for part in (low, high))
    return model.emit("Add", model.emit("Mul", high, half), low)


def shifted(model: Model, x: str, shift: Array, rounding: ShiftRounding) -> str:
    """`x / 2**shift`, as `qir.ir.rounding.shift_right` rounds it."""
    if not shift.any():
        return x
    divisor = i64(1 << shift)
    total = model.emit("Add", x, i64(rounding_term(shift, rounding)))
    if rounding in ("half_away", "half_even"):
        if rounding == "half_away":
            tie_falls = model.emit("Less", x, i64(0))
        else:
            parity = model.emit("Mod", floor_divided(model, x, divisor), i64(2))
            tie_falls = model.emit("Equal", parity, i64(0))
        total = model.emit("Sub", total, model.emit("Where", tie_falls, i64(shift > 0), i64(0)))
    return floor_divided(model, total, divisor)


@lowers(ops.Rescale, to="onnx")
def _rescale(node: Node[ops.Rescale], out: Writer, *operands: Node) -> Value:
    op = node.op
    order, model, limits = out.order_for(node), out.model, op.limits(node)
    terms: list[str | Array] = [
        model.emit("Mul", out.read(x, order, Held.INT), laid_out(multiplier, order))
        for x, multiplier in zip(operands, op.multipliers, strict=True)
    ]
    terms += [laid_out(op.bias, order)] if op.bias.any() or op.bias.size > 1 else []
    total = str(reduce(partial(model.emit, "Add"), terms))
    y = shifted(model, total, laid_out(op.shift, order), op.rounding)
    lo, hi = (laid_out(end, order, np.int64) for end in (limits.lo, limits.hi))
    return Value(model.clip(y, lo, hi), order, Held.INT)


@lowers(ops.Table, to="onnx")
def _table(node: Node[ops.Table], out: Writer, *operands: Node) -> Value:
    op = node.op
    x, model, count = _operand(out, node), out.model, op.entries.shape[-1]
    within = x.name
    if op.mirrored:
        within = model.emit("Abs", model.clip(within, i64(-op.span), i64(op.span)))
    within = model.clip(within, i64(op.start), i64(op.start + op.span))
    position = model.emit("Sub", within, i64(op.start))
    index = model.emit("Div", position, i64(1 << op.shift)) if op.shift else position
    if op.entries.size > count:
        index = model.emit("Add", index, laid_out(np.arange(0, op.entries.size, count), x.order))
    y = model.emit("Gather", op.entries.ravel(), index)
    if op.shift:
        rise = model.emit("Gather", op.rises.ravel(), index)
        fraction = model.emit("Mod", position, i64(1 << op.shift))
        if op.is_bowed:
            left = model.emit("Sub", i64(1 << op.shift), fraction)
            bow = model.emit("Mul", model.emit("Gather", op.bows, index), left)
            rise = model.emit("Add", rise, shifted(model, bow, i64(op.shift), "half_up"))
        product = model.emit("Mul", rise, fraction)
        y = model.emit("Add", y, shifted(model, product, i64(op.shift), "half_up"))
    return Value(y, x.order, Held.INT)


def sum_(node: Node[ops.Reduce], out: Writer) -> Value:
    x, (operand,) = _operand(out, node), node.inputs
    axes = ints(*(x.order.index(axis) + 1 for axis in node.op.axes))
    magnitude = operand.bounds.magnitude * node.op.count(operand.shape)
    return Value(summed(out.model, x.name, axes, magnitude), x.order, x.held) if axes.size else x


def sum_pool(node: Node[ops.Pool], out: Writer) -> Value:
    x, model = _operand(out, node), out.model
    total = reduce(partial(model.emit, "Add"), taps(model, node.op, node, x, node.op.window))
    return Value(total, x.order, Held.INT)


def _byte_zeros(bounds: Bounds) -> list[int]:
    """The zero point of each byte, lowest first, in which values within `bounds` are written.

    The value 0, which pads, has each byte at its zero point.
    """
    lo, hi, zeros = min(bounds.least, 0), max(bounds.greatest, 0), []
    while hi - lo > 255:
        lo, hi = lo >> 8, hi >> 8
        zeros.append(0)
    return [*zeros, -lo]


def _bytes(model: Model, x: str, zeros: list[int]) -> list[str]:
    parts = []
    for _ in zeros[1:]:
        parts.append(model.emit("Mod", x, i64(256)))
        x = model.emit("Div", model.emit("Sub", x, parts[-1]), i64(256))
    parts.append(model.emit("Add", x, i64(zeros[-1])) if zeros[-1] else x)
    return [model.cast(part, np.uint8) for part in parts]


def _byte_products(node: Node[ops.Linear], out: Writer) -> Value:
    model, weights = out.model, i64(constant_values(node.inputs[1]))
    if isinstance(node.op, ops.Conv):
        attributes = {"group": node.op.groups, **sliding(node.op, weights.shape[1:3])}
        multiply = partial(model.emit, "ConvInteger", **attributes)
        x, weights = _operand(out, node, NCHW), filters_first(weights)
    else:
        multiply = partial(model.emit, "MatMulInteger")
        x, weights = _operand(out, node, channels_last(node)), weights.T
    x_zeros, w_zeros = (_byte_zeros(operand.bounds) for operand in node.inputs[:2])
    x_bytes, terms = _bytes(model, x.name, x_zeros), []
    for j, w_zero in enumerate(w_zeros):
        w_byte = model.constant(((weights >> 8 * j) + w_zero) & 255, np.uint8)
        for i, (x_byte, x_zero) in enumerate(zip(x_bytes, x_zeros, strict=True)):
            zeros = (np.asarray(zero, np.uint8) for zero in (x_zero, w_zero))
            term = model.cast(multiply(x_byte, w_byte, *zeros), np.int64)
            terms.append(model.emit("Mul", term, i64(256 ** (i + j))) if i + j else term)
    return Value(reduce(partial(model.emit, "Add"), terms), x.order, Held.INT)


def _single_products(node: Node[ops.Linear], out: Writer) -> Value:
    """Every product on its own, for layers that shift them or that have too many to sum."""
    model, weights = out.model, i64(constant_values(node.inputs[1]))
    op, x = node.op, _operand(out, node, channels_last(node))
    groups, depth = op.group_count, weights.shape[-1]
    pixels = taps(model, op, node, x, weights.shape[1:3]) if isinstance(op, ops.Conv) else [x.name]
    filters = weights.reshape(groups, len(weights) // groups, -1, depth)
    terms = []
    for tap, pixel in enumerate(pixels):
        rows = model.reshape(pixel, (math.prod(node.shape[:-1]), groups, 1, depth))
        products = model.emit("Mul", rows, filters[:, :, tap])
        products = shifted(model, products, i64(node.op.product_shift), "half_up")
        terms.append(summed(model, products, ints(-1), op.working_bounds(node).magnitude))
    total = reduce(partial(model.emit, "Add"), terms)
    return Value(model.reshape(total, node.shape), x.order, Held.INT)


def linear(node: Node[ops.Linear], out: Writer) -> Value:
    one_by_one = node.op.product_shift or math.prod(node.inputs[1].shape[1:]) > _MOST_BYTE_PRODUCTS
    y = (_single_products if one_by_one else _byte_products)(node, out)
    if len(node.inputs) == 2:
        return y
    return Value(out.emit("Add", y.name, laid_out(node.op.bias(node), y.order)), y.order, y.held)
