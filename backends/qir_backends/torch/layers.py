"""The ops that do not round, as torch functions of batches in the IR's layout."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qir import lowers, ops
from qir.differentiable import Differentiable
from qir.ir import Node, Op

# Functions of an op and its operands.
_DIRECT: dict[type[Op], Callable[..., Tensor]] = {
    ops.Relu: lambda op, x: torch.relu(x),
    ops.Clip: lambda op, x: x.clamp(op.lo, op.hi),
    ops.Elu: lambda op, x: functional.elu(x, op.alpha),
    ops.HardSwish: lambda op, x: functional.hardswish(x),
    ops.Silu: lambda op, x: functional.silu(x),
    ops.Gelu: lambda op, x: functional.gelu(x, approximate="tanh" if op.approximate else "none"),
    ops.Softplus: lambda op, x: functional.softplus(x),
    ops.Power: lambda op, x: x**op.exponent,
    **dict.fromkeys(
        (ops.Sigmoid, ops.Tanh, ops.Erf, ops.Exp, ops.Log, ops.Abs, ops.Sin, ops.Cos),
        lambda op, x: getattr(torch, op.name)(x),
    ),
    **dict.fromkeys(
        (ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum),
        lambda op, *operands: getattr(torch, op.name)(*aligned(*operands)),
    ),
    ops.Softmax: lambda op, x: x.softmax(op.axis + 1),
    ops.Max: lambda op, x: x.amax(op.batch_axes, keepdim=True) if op.axes else x,
    ops.Sum: lambda op, x: x.sum(op.batch_axes, keepdim=True) if op.axes else x,
    ops.Mean: lambda op, x: x.mean(op.batch_axes, keepdim=True) if op.axes else x,
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.shape),
    ops.Transpose: lambda op, x: x.permute(0, *(axis + 1 for axis in op.order)),
    ops.Slice: lambda op, x: op.compute(x),
    ops.Take: lambda op, x: x.index_select(op.axis + 1, torch.tensor(op.indices, device=x.device)),
}
lowers(*_DIRECT, to="torch")(lambda node, out, *xs: _DIRECT[type(node.op)](node.op, *xs))


def aligned(*batches: Tensor) -> list[Tensor]:
    """Give batches one rank, so that their samples broadcast from the last axis."""
    rank = max(x.ndim for x in batches)
    return [x[(slice(None),) + (None,) * (rank - x.ndim)] for x in batches]


def _planes(op: ops.Conv | ops.Pool, x: Tensor, fill: float = 0) -> Tensor:
    """`x` padded, with channels first: to torch, an image in its channels-last memory format."""
    top, left, bottom, right = op.pads
    x = functional.pad(x, (0, 0, left, right, top, bottom), value=fill) if any(op.pads) else x
    return x.permute(0, 3, 1, 2)


@lowers(ops.Conv, ops.Dense, to="torch")
def _linear(node: Node[ops.Linear], out: Differentiable, x: Tensor, *constants: Tensor) -> Tensor:
    op, filters, bias = node.op, constants[0][0], constants[1][0] if constants[1:] else None
    # Shifted products are not rounded one by one: that only adds noise.
    filters = filters / 2**op.product_shift if op.product_shift else filters
    if not isinstance(op, ops.Conv):
        return functional.linear(x, filters, bias)
    even = op.pads[:2] == op.pads[2:]
    image, padding = (x.permute(0, 3, 1, 2), op.pads[:2]) if even else (_planes(op, x), (0, 0))
    filters = filters.permute(0, 3, 1, 2)
    y = functional.conv2d(image, filters, bias, op.strides, padding, op.dilations, op.groups)
    return y.permute(0, 2, 3, 1)


@lowers(ops.MaxPool, to="torch")
def _max_pool(node: Node[ops.MaxPool], out: Differentiable, x: Tensor) -> Tensor:
    op = node.op
    y: Tensor = functional.max_pool2d(
        _planes(op, x, -np.inf), op.window, op.strides, 0, op.dilations
    )
    return y.permute(0, 2, 3, 1)


@lowers(ops.SumPool, ops.AvgPool, to="torch")
def _sum_pool(node: Node[ops.Pool], out: Differentiable, x: Tensor) -> Tensor:
    op, channels = node.op, node.type.channels
    counts = op.counts(node.inputs[0].shape, op.counted) if isinstance(op, ops.AvgPool) else 1
    ones = x.new_ones((channels, 1, *op.window))
    y = functional.conv2d(_planes(op, x), ones, None, op.strides, 0, op.dilations, channels)
    return y.permute(0, 2, 3, 1) / out.tensor(counts)


@lowers(ops.BatchNorm, to="torch")
def _batch_norm(node: Node[ops.BatchNorm], out: Differentiable, x: Tensor, *rest: Tensor) -> Tensor:
    gamma, beta, mean, variance = (statistic[0] for statistic in rest)
    return torch.addcmul(beta, x - mean, gamma * torch.rsqrt(variance + node.op.epsilon))


@lowers(ops.LeakyRelu, to="torch")
def _leaky_relu(node: Node[ops.LeakyRelu], out: Differentiable, x: Tensor) -> Tensor:
    return torch.where(x < 0, x * out.tensor(node.op.slope), x)


@lowers(ops.Resample, to="torch")
def _resample(node: Node[ops.Resample], out: Differentiable, x: Tensor) -> Tensor:
    taps = node.op.taps(len(node.shape))
    return reduce(torch.add, (_DIRECT[ops.Take](take, x) * out.tensor(w) for take, w in taps))


@lowers(ops.Pad, to="torch")
def _pad(node: Node[ops.Pad], out: Differentiable, x: Tensor) -> Tensor:
    axes = zip(node.op.before, node.shape, node.op.after, node.op.spacing, strict=True)
    y = x.new_full((len(x), *node.shape), node.op.value)
    y[(slice(None), *(slice(a, n - b, spacing) for a, n, b, spacing in axes))] = x
    return y


@lowers(ops.Concat, to="torch")
def _concat(node: Node[ops.Concat], out: Differentiable, *operands: Tensor) -> Tensor:
    batch = max(map(len, operands))
    return torch.cat([x.expand(batch, *x.shape[1:]) for x in operands], node.op.axis + 1)
