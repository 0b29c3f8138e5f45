"""`bit_length` and `shift`, in int64. ONNX's own BitShift takes no signed type."""

import numpy as np

from qir import lowers, ops
from qir.ir import Node
from qir_backends.onnx.rules.integer import i64
from qir_backends.onnx.writer import Held, Value, Writer

_POWERS = 1 << np.arange(63, dtype=np.int64)


@lowers(ops.BitLength, to="onnx")
def _bit_length(node: Node, out: Writer, operand: Node) -> Value:
    """By bisection: each comparison settles one bit of the length."""
    order, emit = out.order_for(node), out.model.emit
    x = out.read(operand, order, Held.INT)
    length = emit("Where", emit("Greater", x, i64(0)), i64(1), i64(0))
    for bit in reversed(range(max(node.bounds.greatest - 1, 0).bit_length())):
        leap = 1 << bit
        is_longer = emit("GreaterOrEqual", x, i64(1 << leap))
        x = emit("Where", is_longer, emit("Div", x, i64(1 << leap)), x)
        length = emit("Add", length, emit("Where", is_longer, i64(leap), i64(0)))
    return Value(length, order, Held.INT)


@lowers(ops.Shift, to="onnx")
def _shift(node: Node, out: Writer, *operands: Node) -> Value:
    order, emit, dtype = out.order_for(node), out.model.emit, node.type.dtype
    x, n = (out.read(operand, order, Held.INT) for operand in operands)
    index = emit("Add", n, i64(ops.MAX_SHIFT))
    amounts = np.arange(-ops.MAX_SHIFT, ops.MAX_SHIFT + 1)
    left, right = np.maximum(amounts, 0), np.maximum(-amounts, 0)

    def by_amount(table: np.ndarray) -> str:
        return emit("Gather", table, index)

    divisor = by_amount(_POWERS[right])
    rest = emit("Mod", x, divisor)
    rounds_up = emit("GreaterOrEqual", rest, emit("Sub", divisor, rest))
    x = emit("Div", emit("Sub", x, rest), divisor)
    x = emit("Add", x, emit("Where", rounds_up, i64(1), i64(0)))
    is_high = emit("Greater", x, by_amount(dtype.hi >> left))
    is_low = emit("Less", x, by_amount(-(-dtype.lo >> left)))
    y = emit("Mul", emit("Where", emit("Or", is_high, is_low), i64(0), x), by_amount(_POWERS[left]))
    y = emit("Where", is_high, i64(dtype.hi), emit("Where", is_low, i64(dtype.lo), y))
    return Value(y, order, Held.INT)
