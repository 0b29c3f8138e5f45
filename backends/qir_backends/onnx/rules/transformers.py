"""Matrix products, norms, embeddings, rankings and attention. Float attention is decomposed."""

import numpy as np

from qir import lowers, ops
from qir.ir import Array, Node, constant_values
from qir_backends.onnx.model import f32, ints
from qir_backends.onnx.rules.integer import floor_divided, i64, shifted, summed
from qir_backends.onnx.writer import Held, Value, Writer, channels_last, natural


@lowers(ops.MatMul, to="onnx")
def _matmul(node: Node, out: Writer, *operands: Node) -> str:
    order, held = channels_last(node), natural(node)
    return out.emit("MatMul", *(out.read(x, order, held) for x in operands))


@lowers(ops.MaskedSoftmax, to="onnx")
def _masked_softmax(node: Node[ops.MaskedSoftmax], out: Writer, x: Node, mask: Node) -> str:
    seen = out.emit("GreaterOrEqual", out.read(mask, channels_last(node)), f32(0.5))
    logits = out.emit("Where", seen, x, f32(ops.MaskedSoftmax.HIDDEN_LOGIT))
    return out.emit("Softmax", logits, axis=node.op.axis + 1)


@lowers(ops.Embedding, to="onnx")
def _embedding(node: Node, out: Writer, indices: Node, table: Node) -> str:
    places = out.batch_of(indices)
    if node.is_float:
        places = out.model.cast(out.emit("Round", places), np.int64)
    places = out.model.clip(places, i64(0), i64(table.shape[0] - 1))
    if node.is_float:
        return out.emit("Gather", out.constant(table, np.asarray), places)
    # Widened after the lookup, since a table can be most of a model.
    values = constant_values(table).astype(table.bounds.dtype.storage)
    return out.model.cast(out.emit("Gather", values, places), np.int64)


@lowers(ops.Ranking, to="onnx")
def _ranking(node: Node[ops.Ranking], out: Writer, x: Node) -> str:
    values = out.emit("TopK", x, ints(node.op.k), axis=node.op.axis + 1)
    places = out.model.further_result()
    return out.model.cast(values if isinstance(node.op, ops.TopK) else places, natural(node).dtype)


@lowers(ops.Normalize, to="onnx")
def _normalize(node: Node[ops.Normalize], out: Writer, operand: Node) -> Value:
    op, last = node.op, len(node.shape) - 1
    if op.centered and op.axes == (last,) and op.epsilon and not op.floor:
        ones = np.ones(node.shape[last], np.float32)
        y = out.emit("LayerNormalization", operand, ones, epsilon=op.epsilon)
        return Value(y, channels_last(node))
    order = out.order_for(node)
    x, axes = out.read(operand, order), ints(*(order.index(axis) + 1 for axis in op.axes))
    x = out.emit("Sub", x, out.emit("ReduceMean", x, axes)) if op.centered else x
    power = out.emit("Add", out.emit("ReduceMean", out.emit("Mul", x, x), axes), f32(op.epsilon))
    root = out.emit("Sqrt", out.emit("Max", power, f32(op.least_power)))
    return Value(out.emit("Div", x, root), order)


@lowers(ops.IntNormalize, to="onnx")
def _int_normalize(node: Node[ops.IntNormalize], out: Writer, x: Node) -> str:
    op, model, count, d = node.op, out.model, node.type.channels, out.batch_of(x)
    if op.centered:
        total = out.emit(
            "Add", summed(model, d, ints(-1), x.bounds.magnitude * count), i64(count // 2)
        )
        d = out.emit("Sub", d, floor_divided(model, total, i64(count)))
    squares = summed(model, out.emit("Mul", d, d), ints(-1), op.deviation(node) ** 2 * count)
    squares = out.emit("Add", squares, i64(op.epsilon))
    squares = out.emit("Where", out.emit("Less", squares, i64(op.floor)), i64(op.floor), squares)
    near = model.cast(
        out.emit("Round", out.emit("Sqrt", model.cast(squares, np.float64))), np.int64
    )
    is_short = out.emit("Less", out.emit("Mul", near, near), squares)
    length = out.emit("Add", near, model.cast(is_short, np.int64))
    reciprocal = out.emit("Div", i64(1 << op.bits + op.SHIFT), length)
    return shifted(model, out.emit("Mul", d, reciprocal), i64(op.SHIFT), "half_up")


@lowers(ops.IntAttention, to="onnx")
def _int_attention(node: Node[ops.IntAttention], out: Writer, *operands: Node) -> str:
    op, model = node.op, out.model
    shape, first = op.scores_shape(operands[0].shape, operands[1].shape), len(node.shape) - 1

    def moved(x: str, *order: int) -> str:
        return out.emit("Transpose", x, perm=[*range(first), *(first + axis for axis in order)])

    q, k, v = (
        model.reshape(out.batch_of(x), (*x.shape[:-1], op.heads, x.type.channels // op.heads))
        for x in operands[:3]
    )
    scores = out.emit("Add", out.emit("MatMul", moved(q, 1, 0, 2), moved(k, 1, 2, 0)), op.bias)
    masks: list[str | Array] = [
        out.read(mask, tuple(range(len(shape))), Held.INT) for mask in operands[3:]
    ]
    masks += [i64(op.causal_mask(shape))] if op.causal else []
    for mask in masks:
        seen = out.emit("Greater", mask, i64(0))
        scores = out.emit("Where", seen, scores, i64(op.HIDDEN_SCORE))
    weights = _weights(op, out, scores)
    sums = shifted(model, out.emit("MatMul", weights, moved(v, 1, 0, 2)), i64(14), "half_up")
    reciprocal = out.emit("Div", i64(1 << 30), out.emit("ReduceSum", weights, ints(-1)))
    means = shifted(model, out.emit("Mul", sums, reciprocal), i64(16), "half_up")
    return model.reshape(moved(means, 1, 0, 2), node.shape)


def _weights(op: ops.IntAttention, out: Writer, scores: str) -> str:
    """As `IntAttention.weights`. Nothing that is divided here is negative."""
    peak, powers = out.emit("ReduceMax", scores, ints(-1)), 1 << np.arange(32, dtype=np.int64)
    gap = out.emit("Div", out.emit("Sub", peak, scores), powers[op.shift])
    t = out.emit("Mul", out.emit("Min", gap, i64(op.widest_gap)), i64(op.multiplier))
    fraction = out.emit("Mod", out.emit("Div", t, powers[op.EXPONENT_BITS - 15]), powers[15])
    power = out.model.constant(i64(op.POLYNOMIAL[-1]))
    for coefficient in op.POLYNOMIAL[-2::-1]:
        term = out.emit("Div", out.emit("Mul", power, fraction), powers[15])
        power = out.emit("Sub", i64(coefficient), term)
    octaves = out.emit("Gather", powers, out.emit("Div", t, powers[op.EXPONENT_BITS]))
    weights = out.emit("Div", out.emit("Add", out.emit("Div", power, octaves), i64(1)), i64(2))
    hidden = out.emit("Equal", scores, i64(op.HIDDEN_SCORE))
    weights = out.emit(
        "Where", out.emit("And", hidden, out.emit("Less", scores, peak)), i64(0), weights
    )
    reached = out.emit("GreaterOrEqual", out.emit("ReduceSum", weights, ints(-1)), powers[16:])
    excess = out.emit(
        "Gather", powers, out.emit("ReduceSum", out.model.cast(reached, np.int64), ints(-1))
    )
    return out.emit("Div", out.emit("Add", weights, out.emit("Div", excess, i64(2))), excess)
