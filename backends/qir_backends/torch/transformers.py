"""Matrix products, norms, embeddings, rankings and attention. Float attention is decomposed."""

import math

import numpy as np
import torch
from torch import Tensor

from qir import lowers, ops
from qir.differentiable import Differentiable
from qir.ir import Node
from qir_backends.torch.layers import aligned
from qir_backends.torch.rounding import straight_through

lowers(ops.MatMul, to="torch")(lambda node, out, a, b: torch.matmul(*aligned(a, b)))


@lowers(ops.MaskedSoftmax, to="torch")
def _masked_softmax(node: Node[ops.MaskedSoftmax], out: Differentiable, *given: Tensor) -> Tensor:
    x, mask = aligned(*given)
    return x.where(mask >= 0.5, ops.MaskedSoftmax.HIDDEN_LOGIT).softmax(node.op.axis + 1)


@lowers(ops.Embedding, to="torch")
def _embedding(node: Node, out: Differentiable, indices: Tensor, table: Tensor) -> Tensor:
    rows = table[0][indices.round().long().clamp(0, table.shape[1] - 1)]
    return rows + 0 * indices[..., None]  # so that what follows can be differentiated


@lowers(ops.Ranking, to="torch")
def _ranking(node: Node[ops.Ranking], out: Differentiable, x: Tensor) -> Tensor:
    axis = node.op.axis + 1
    values, places = x.sort(dim=axis, descending=True, stable=True)
    # Indices have a gradient of zero, so that what follows them can still be differentiated.
    result = values if isinstance(node.op, ops.TopK) else places + 0 * values.nan_to_num()
    return result.narrow(axis, 0, node.op.k)


def _deviations(x: Tensor, axes: list[int], centered: bool) -> Tensor:
    return x - x.mean(axes, keepdim=True) if centered else x


@lowers(ops.Normalize, to="torch")
def _normalize(node: Node[ops.Normalize], out: Differentiable, x: Tensor) -> Tensor:
    op, axes = node.op, [axis + 1 for axis in node.op.axes]
    d = _deviations(x, axes, op.centered)
    return d * (d.square().mean(axes, keepdim=True) + op.epsilon).clamp(op.least_power).rsqrt()


def _exactly(node: Node, out: Differentiable, smooth: Tensor, *operands: Tensor) -> Tensor:
    """The reference's integers, with the gradient of the function that they approximate."""
    values = (x.detach().cpu().numpy().astype(np.int64) for x in operands)
    return straight_through(out.tensor(node.op.kernel(node)(*values)), smooth)


@lowers(ops.IntNormalize, to="torch")
def _int_normalize(node: Node[ops.IntNormalize], out: Differentiable, x: Tensor) -> Tensor:
    op, d = node.op, _deviations(x, [-1], node.op.centered)
    squares = (d.square().sum(-1, keepdim=True) + float(op.epsilon)).clamp(float(op.floor))
    return _exactly(node, out, d * squares.rsqrt() * 2**op.bits, x)


@lowers(ops.IntAttention, to="torch")
def _int_attention(node: Node[ops.IntAttention], out: Differentiable, *operands: Tensor) -> Tensor:
    op = node.op
    q, k, v = (torch.unflatten(x, -1, (op.heads, -1)).transpose(-2, -3) for x in operands[:3])
    step = op.multiplier * math.log(2) / 2 ** (op.EXPONENT_BITS + op.shift)
    scores = (q @ k.mT + out.tensor(op.bias)) * step
    masks = [aligned(mask, scores)[0] for mask in operands[3:]]
    for mask in [*masks, *([out.tensor(op.causal_mask(scores.shape))] if op.causal else [])]:
        scores = scores.where(mask > 0, ops.MaskedSoftmax.HIDDEN_LOGIT)
    return _exactly(node, out, (scores.softmax(-1) @ v).transpose(-2, -3).flatten(-2), *operands)
