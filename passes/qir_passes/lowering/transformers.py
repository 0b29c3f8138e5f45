"""The integer form of norms, attention, matrix products, embeddings and rankings."""

import math

import numpy as np

from qir import lowers, ops
from qir.errors import UnsupportedError
from qir.integer_forms import Affine, Grid, Lowering, Operand, add_softmax, fixed_point
from qir.ir import I32, DType, Node, Role, collapsed

# The fewest bits of a norm's typical result; and of its reciprocal, if every channel were at full
# scale, which with the margin of a calibrated range is several bits from any real row.
_RESULT_BITS, _RECIPROCAL_BITS = 10, 5
_MULTIPLIER_BITS = 14  # of attention's; the gaps that it multiplies then resolve 2**-12 octaves
_VANISHING_GAP = 20  # exp(-20) is less than the last bit of any softmax


def _with_bits(out: Lowering, x: Operand, bits: int, most: int | None = None) -> Node:
    """`x` as integers of one step that nearly fill `bits`. Up to `most`, wider ones stay as they
    are."""
    most = most or bits
    y = out.stored(x, max(most, 16))
    if y.bounds.signed_bits > max(most, 16) + 1 or y.type.zero.ndim:
        y = out.fixed(x, max(most, 16))
    used = y.bounds.signed_bits
    if bits - 3 < used <= most:
        return y
    grid = Grid(DType.integer(bits, signed=True), y.type.step * 2.0 ** (used - bits))
    return out.rescale(Affine.of(y), grid, f"{y.name}.fitted")


def _whole(out: Lowering, x: Operand, dtype: DType) -> Node:
    """Indices or a mask, as integers with a step of 1."""
    if (term := x.proportional) and (term[1] == 1).all():
        return term[0]
    return out.rescale(x, Grid(dtype, np.ones(())), f"{x.source.name}.whole")


def _mask(out: Lowering, x: Operand) -> Node:
    return _whole(out, x, DType.integer(1, signed=False))


@lowers(ops.Normalize, to="integer")
def _normalize(node: Node[ops.Normalize], out: Lowering, operand: Operand) -> Affine | Node:
    op, graph, rank = node.op, out.graph, len(node.shape)
    count = math.prod(node.shape[axis] for axis in op.axes)
    x = _with_bits(out, operand, 16, most=max((58 - count.bit_length()) // 2, 16))

    # The integer op takes rows, so any other axes are first moved to the end and joined.
    order = (*(axis for axis in range(rank) if axis not in op.axes), *sorted(op.axes))
    takes_rows = op.axes == (rank - 1,)
    if not takes_rows:
        x = graph.add(ops.Transpose(order), x, name=f"{node.name}.moved")
        x = graph.add(ops.Reshape((node.type.size // count, count)), x, name=f"{node.name}.rows")

    squares = count / float(x.type.step) ** 2  # what a mean square of 1 sums to
    epsilon, floor = (round(min(value * squares, 2.0**60)) for value in (op.epsilon, op.floor))
    longest = math.sqrt(max(count * x.bounds.magnitude**2, epsilon, floor, 1))
    spare = _RECIPROCAL_BITS if operand.source.role is Role.PLACED else _RESULT_BITS
    needed = (
        math.log2(longest) - ops.IntNormalize.SHIFT + spare,
        math.log2(count) / 2 + _RESULT_BITS,
    )
    bits = min(max(*map(math.ceil, needed), 15), 30)
    rule = ops.IntNormalize(op.centered, epsilon, max(floor, 1), bits)
    dtype = DType.integer(bits + 2, signed=True)
    y = graph.add(rule, x, name=node.name, dtype=dtype, step=math.sqrt(count) / 2**bits)
    if takes_rows:
        return y
    y = graph.add(ops.Reshape(tuple(node.shape[axis] for axis in order)), y, name=f"{y.name}.split")
    return graph.add(ops.Transpose(tuple(np.argsort(order))), y, name=f"{node.name}.back")


@lowers(ops.Attention, to="integer")
def _attention(node: Node[ops.Attention], out: Lowering, *operands: Operand) -> Node:
    op, rule = node.op, ops.IntAttention
    if (keys := operands[1].shape[-2]) > rule.MOST_KEYS:
        raise UnsupportedError(f"{node} has {keys} keys, and {rule.MOST_KEYS} is the most")
    q, k, v = (
        _with_bits(out, x, bits or 16)
        for x, bits in zip(operands[:3], op.operand_bits(node), strict=False)
    )
    step = op.scale * float(q.type.step * k.type.step)
    # A softmax ignores what a whole row shares. A bias that is still too large for half of the
    # scores' range takes bits from the queries.
    bias = np.atleast_1d(op.bias)
    bias = collapsed(bias - (bias.max(-1, keepdims=True) + bias.min(-1, keepdims=True)) / 2)
    if (excess := math.frexp(np.abs(bias).max() / step / (2**29 - 1))[1]) > 0:
        q = out.rescale(
            Affine.of(q), Grid(q.type.dtype, q.type.step * 2**excess), f"{q.name}.coarse"
        )
        step *= 2**excess

    octaves = step / math.log(2) * 2**rule.EXPONENT_BITS
    shift = min(max(_MULTIPLIER_BITS - math.frexp(octaves)[1], 0), 30)
    multiplier = min(max(round(octaves * 2**shift), 1), 31 << rule.EXPONENT_BITS)
    return out.graph.add(
        rule(op.heads, op.causal, multiplier, shift, np.rint(bias / step).astype(np.int64)),
        *(q, k, v, *(_mask(out, mask) for mask in operands[3:])),
        name=node.name,
        dtype=DType.integer(16, signed=True),
        step=v.type.step,
    )


@lowers(ops.MaskedSoftmax, to="integer")
def _masked_softmax(
    node: Node[ops.MaskedSoftmax], out: Lowering, x: Operand, mask: Operand
) -> Node:
    """Hidden logits are lowered to one value, just far enough below all the others to vanish."""
    graph, logits = out.graph, _with_bits(out, x, 16, most=32)
    step, seen = float(logits.type.step), logits.bounds
    hidden = seen.least - math.ceil(min(_VANISHING_GAP / step, 2.0**60))
    limit = ops.Rescale((np.asarray(1),), lo=0, hi=1)
    keeps = graph.add(limit, _mask(out, mask), name=f"{node.name}.keeps", dtype=I32)
    spread = ops.Rescale((np.asarray(seen.greatest - hidden),), bias=np.asarray(hidden))
    ceiling = graph.add_exact(spread, keeps, name=f"{node.name}.ceiling", step=step)
    masked = graph.add_exact(ops.Minimum(), logits, ceiling, name=f"{node.name}.masked", step=step)
    return add_softmax(graph, masked, step, node.op.axis, node.name)


@lowers(ops.MatMul, to="integer")
def _matmul(node: Node, out: Lowering, *operands: Operand) -> Node:
    bits = node.op.operand_bits(node)[0] or 16
    a, b = (_with_bits(out, x, bits, bits if x.source.is_constant else 24) for x in operands)
    return out.graph.add_exact(node.op, a, b, name=node.name, step=a.type.step * b.type.step)


@lowers(ops.Embedding, to="integer")
def _embedding(node: Node, out: Lowering, indices: Operand, reals: Operand) -> Node:
    graph, places, source = out.graph, _whole(out, indices, I32), reals.source
    step = source.type.step
    if source.is_float or step.shape == source.shape:
        table = out.rescale(reals, fixed_point(reals.magnitude, 16), source.name)
        return graph.add_exact(node.op, places, table, name=node.name, step=table.type.step)
    if step.ndim < 2:
        return graph.add_exact(node.op, places, out.twin(source), name=node.name, step=step)
    # A step for each row is looked up as the row is.
    unit = step.max() / (2**15 - 1)
    factors = out.constant(np.rint(step / unit).astype(np.int64), f"{source.name}.steps", unit)
    factor = graph.add_exact(node.op, places, factors, name=f"{node.name}.step", step=unit)
    codes = graph.add_exact(node.op, places, out.twin(source), name=f"{node.name}.codes")
    return graph.add_exact(ops.Mul(), codes, factor, name=node.name, step=unit)


@lowers(ops.Ranking, to="integer")
def _ranking(node: Node, out: Lowering, operand: Operand) -> Node:
    x = out.stored(operand)
    if isinstance(node.op, ops.TopK):
        dtype, step = x.bounds.dtype, x.type.step
    else:
        (axis,) = node.op.mixed_axes(node)
        dtype, step = DType.holding(0, max(x.shape[axis] - 1, 255)), np.ones(())
    return out.graph.add(node.op, x, name=node.name, dtype=dtype, step=step)
