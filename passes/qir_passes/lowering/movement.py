"""The integer form of the ops that move or pool elements."""

import math
from dataclasses import replace

import numpy as np

from qir import lowers, ops
from qir.integer_forms import WIDE_BITS, Affine, Lowering, Operand, Span, add_softmax, fixed_point
from qir.ir import I32, I64, Node, Op, collapsed


@lowers(ops.Move, to="integer")
def _move(node: Node[ops.Move], out: Lowering, x: Operand) -> Affine | Node:
    # An accumulator is rounded where it is made, so that it never has to be stored.
    # A power needs all its bits.
    is_power = out.spanning.get(node) is Span.POWER
    if not (term := x.single) or (out.is_wide(term[0]) and not is_power):
        return out.graph.add(node.op, out.stored(x), name=node.name)
    moved = out.graph.add(node.op, term[0], name=node.name)
    coefficient, *others = (collapsed(node.op.carry(array, x.shape)) for array in x.arrays)
    return Affine(node.shape, ((moved, coefficient),), *others)


@lowers(ops.Pad, to="integer")
def _pad(node: Node[ops.Pad], out: Lowering, operand: Operand) -> Affine | Node:
    op, x = node.op, out.stored(operand)
    if op.infer(x.type).is_float:  # the value lies between two steps, or far beyond the last
        size = max(abs(op.value), Affine.of(x).magnitude)
        readers = out.source.readers(node)
        hidden = readers and all(
            isinstance(r.op, ops.MaxPool | ops.Max | ops.Softmax) for r in readers
        )
        if op.value < Affine.of(x).extremes()[0] and (hidden or op.value == -np.inf):
            # A mask, which has only to lie far below the rest.
            x = out.fixed(operand, 32) if x.bounds.signed_bits > 32 else x
            steps = max(op.value / float(x.type.step), -I32.hi)
        elif size < x.type.step * 2**15:
            x = out.rescale(Affine.of(x), fixed_point(size, 31), f"{node.name}.fixed")
            steps = op.value / float(x.type.step)
        else:
            padded = out.graph.add(replace(op, value=0), x, name=node.name)
            return Affine.of(padded).shifted(op.compute(np.zeros((1, *operand.shape)))[0])
        op = replace(op, value=round(steps) * float(x.type.step))
    return out.graph.add(op, x, name=node.name)


@lowers(ops.Concat, to="integer")
def _concat(node: Node, out: Lowering, *operands: Operand) -> Node:
    parts = [out.stored(x) if x.source.is_float else out.twin(x.source) for x in operands]
    # The next weights absorb the steps, and those of a much finer operand would round to nothing.
    is_mixed = len({x.type.dtype.bits > 16 for x in parts}) > 1
    # Wide values are added exactly only if they share a step.
    if is_mixed or (node in out.spanning and len({float(x.type.step.max()) for x in parts}) > 1):
        parts = out.on_one_grid(node, parts)
    return out.graph.add(node.op, *parts, name=node.name)


@lowers(ops.MaxPool, ops.Max, to="integer")
def _max(node: Node, out: Lowering, x: Operand) -> Affine:
    op, term = node.op, x.single
    is_uniform = term and not (
        x.varies_along(op.mixed_axes(node)) or op.infer(term[0].type).is_float
    )
    value = out.rising(x if is_uniform else Affine.of(out.stored(x)), node.name)
    return value.with_integers(out.graph.add(op, value.terms[0][0], name=node.name))


@lowers(ops.SumPool, ops.AvgPool, ops.Sum, ops.Mean, to="integer")
def _sum(node: Node[ops.Pool | ops.Reduce], out: Lowering, operand: Operand) -> Affine:
    op, shape = node.op, operand.shape
    value, axes = out.unclipped(operand), op.mixed_axes(node)
    if not value.single or value.varies_along(axes):
        value = Affine.of(out.stored(operand))
    spare = I64.bits - math.prod(shape[axis] for axis in axes).bit_length()
    if value.terms[0][0].bounds.signed_bits > spare:
        value = Affine.of(out.fixed(operand, min(WIDE_BITS, spare - 1)))
    ((x, coefficient),) = value.terms

    summed: Op
    if isinstance(op, ops.Reduce):
        summed, count = ops.Sum(axes), np.asarray(op.count(shape))
        divisor = count if isinstance(op, ops.Mean) else np.ones(())
    else:
        summed, count, divisor = op, collapsed(op.counts(shape)), np.ones(())
        if isinstance(op, ops.AvgPool):
            summed, divisor = op.sum_pool, collapsed(op.counts(shape, op.counted))
    step = x.type.step if not Affine.of(x).varies_along(axes) else 1.0
    total = out.graph.add_exact(summed, x, name=node.name, step=step)
    return Affine.of(total, coefficient).shifted(value.offset * count).scaled(1 / divisor)


@lowers(ops.Softmax, to="integer")
def _softmax(node: Node[ops.Softmax], out: Lowering, logits: Operand) -> Node:
    x = out.stored(logits)
    x = out.fixed(logits) if x.type.zero.ndim else x
    return add_softmax(out.graph, x, float(x.type.step), node.op.axis, node.name)
