"""Interval analysis on a graph that is still float: the least and greatest that a node can be."""

import math

import numpy as np
from numpy.typing import ArrayLike

from qir import ops
from qir.ir import Array, Node, Trait, constant_reals

Interval = tuple[float, float]

MAX_FLOAT_INTEGER = 2.0**24  # float32, which inputs arrive in, holds every integer up to here
_ANY: Interval = (-math.inf, math.inf)


def interval(node: Node, known: dict[Node, Interval]) -> Interval:
    """The interval of `node`. `known` holds those found so far, and gains the new ones."""
    pending = [node]
    while pending:
        if pending[-1] in known:
            pending.pop()
        elif missing := [x for x in _operands(pending[-1]) if x not in known]:
            pending += missing
        else:
            top = pending.pop()
            ends = np.array(_candidates(top, [np.array(known[x]) for x in _operands(top)]), float)
            known[top] = _ANY if np.isnan(ends).any() else (float(ends.min()), float(ends.max()))
    return known[node]


def _operands(node: Node) -> tuple[Node, ...]:
    """Those that the interval of `node` follows from. An integer has bounds of its own."""
    return node.inputs if node.is_float and not node.is_constant else ()


def _candidates(node: Node, operands: list[Array]) -> ArrayLike:
    """Values among which are the extremes of `node`, given the two of each operand."""
    op = node.op
    if node.is_constant:
        return constant_reals(node)
    if not node.is_float:
        ends = [node.bounds.least * node.type.step, node.bounds.greatest * node.type.step]
        return ends if node.inputs else np.clip(ends, -MAX_FLOAT_INTEGER, MAX_FLOAT_INTEGER)
    if isinstance(op, ops.Div) and operands[1][0] <= 0 <= operands[1][1]:
        return _ANY
    if isinstance(op, ops.Binary):
        return op.compute(operands[0][:, None], operands[1][None])
    if isinstance(op, ops.Pointwise) and not isinstance(op, ops.LeakyRelu):
        turns_at_zero = isinstance(op, ops.Abs) or (isinstance(op, ops.Power) and op.exponent > 0)
        if op.monotone or turns_at_zero:
            return op.function(np.append(operands[0], np.clip(0, *operands[0])))
    if node.has(Trait.MOVES) or isinstance(op, ops.Max | ops.MaxPool | ops.Mean):
        return np.concatenate([*operands, [op.value] if isinstance(op, ops.Pad) else []])
    if isinstance(op, ops.Sum):
        return operands[0] * (node.inputs[0].type.size // node.type.size)
    if node.has(Trait.WEIGHTED):
        x, weights, *bias = (np.abs(ends).max() for ends in operands)
        most = x * weights * math.prod(node.inputs[1].shape[1:]) + sum(bias)
        return -most, most
    return _ANY
