"""The integer form of sums, products, quotients and clamps."""

import numpy as np

from qir import lowers, ops
from qir.integer_forms import Affine, Lowering, Operand
from qir.ir import Node


def _with_constant(a: Operand, b: Operand) -> tuple[Affine, np.ndarray] | None:
    """Two operands, if one of them is constant: that one last."""
    if a.source.is_constant:
        a, b = b, a
    # The constant keeps its shape, which may be that of the result.
    return (a, np.broadcast_to(b.offset, b.shape)) if b.source.is_constant else None


@lowers(ops.Clip, to="integer")
def _clip(node: Node[ops.Clip], out: Lowering, x: Operand) -> Affine:
    return x.clipped(node.op.lo, node.op.hi)


@lowers(ops.Add, ops.Sub, to="integer")
def _add(node: Node, out: Lowering, a: Operand, b: Operand) -> Affine:
    sign = np.asarray(-1.0 if isinstance(node.op, ops.Sub) else 1.0)
    if pair := _with_constant(a, b):
        x, constant = pair
        return x.shifted(sign * constant) if x is a else x.scaled(sign).shifted(constant)
    return out.unclipped(a).plus(out.unclipped(b).scaled(sign))


@lowers(ops.Mul, to="integer")
def multiply(node: Node, out: Lowering, a: Operand, b: Operand) -> Affine:
    if pair := _with_constant(a, b):
        return pair[0].scaled(pair[1])
    (x, x_factor), (y, y_factor) = out.narrow(a), out.narrow(b)
    product = out.graph.add_exact(ops.Mul(), x, y, name=node.name, step=x.type.step * y.type.step)
    return Affine.of(product, x_factor * y_factor)


@lowers(ops.Maximum, ops.Minimum, to="integer")
def _extreme(node: Node, out: Lowering, a: Operand, b: Operand) -> Affine | Node:
    if pair := _with_constant(a, b):
        x, limit = pair
        is_max = isinstance(node.op, ops.Maximum)
        return x.clipped(limit, np.inf) if is_max else x.clipped(-np.inf, limit)
    operands = [out.stored(a), out.stored(b)]
    if operands[0].type.step != operands[1].type.step:
        operands = out.on_one_grid(node, operands)
    return out.graph.add_exact(node.op, *operands, name=node.name, step=operands[0].type.step)
