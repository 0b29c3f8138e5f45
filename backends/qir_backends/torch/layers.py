"""The ops that do not round, as torch functions of batches in the IR's layout.

A rule takes an op, its node and a function that puts arrays on the device, and gives the function.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qir import ops
from qir.ir import Array, Node, Op

Function: TypeAlias = Callable[..., Tensor]
ToTensor: TypeAlias = Callable[[Array], Tensor]
Rule: TypeAlias = Callable[[Any, Node, ToTensor], Function]

# The functions of an op and its operands that need nothing prepared.
_DIRECT: dict[type[Op], Function] = {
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
}


def aligned(*batches: Tensor) -> list[Tensor]:
    """Give batches one rank, so that their samples broadcast from the last axis."""
    rank = max(x.ndim for x in batches)
    return [x[(slice(None),) + (None,) * (rank - x.ndim)] for x in batches]


def _planes(op: ops.Conv | ops.Pool, x: Tensor, fill: float = 0) -> Tensor:
    """`x` padded, with channels first: to torch, an image in its channels-last memory format."""
    top, left, bottom, right = op.pads
    x = functional.pad(x, (0, 0, left, right, top, bottom), value=fill) if any(op.pads) else x
    return x.permute(0, 3, 1, 2)


def _linear(op: ops.Linear, node: Node, tensor: ToTensor) -> Function:
    def run(x: Tensor, weights: Tensor, *biases: Tensor) -> Tensor:
        # Shifted products are not rounded one by one: that only adds noise.
        filters = weights[0] / 2**op.product_shift if op.product_shift else weights[0]
        bias = biases[0][0] if biases else None
        if not isinstance(op, ops.Conv):
            return functional.linear(x, filters, bias)
        even = op.pads[:2] == op.pads[2:]
        image, padding = (x.permute(0, 3, 1, 2), op.pads[:2]) if even else (_planes(op, x), (0, 0))
        filters = filters.permute(0, 3, 1, 2)
        y = functional.conv2d(image, filters, bias, op.strides, padding, op.dilations, op.groups)
        return y.permute(0, 2, 3, 1)

    return run


def _max_pool(op: ops.MaxPool, node: Node, tensor: ToTensor) -> Function:
    def run(x: Tensor) -> Tensor:
        image = _planes(op, x, -np.inf)
        y: Tensor = functional.max_pool2d(image, op.window, op.strides, 0, op.dilations)
        return y.permute(0, 2, 3, 1)

    return run


def _sum_pool(op: ops.SumPool | ops.AvgPool, node: Node, tensor: ToTensor) -> Function:
    counts = op.counts(node.inputs[0].shape, op.counted) if isinstance(op, ops.AvgPool) else 1
    divisors, channels = tensor(np.asarray(counts)), node.type.channels
    ones = tensor(np.ones((channels, 1, *op.window)))

    def run(x: Tensor) -> Tensor:
        y = functional.conv2d(_planes(op, x), ones, None, op.strides, 0, op.dilations, channels)
        return y.permute(0, 2, 3, 1) / divisors

    return run


def _batch_norm(op: ops.BatchNorm, node: Node, tensor: ToTensor) -> Function:
    def run(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.addcmul(beta[0], x - mean[0], gamma[0] * torch.rsqrt(variance[0] + op.epsilon))

    return run


def _leaky_relu(op: ops.LeakyRelu, node: Node, tensor: ToTensor) -> Function:
    slope = tensor(op.slope)
    return lambda x: torch.where(x < 0, x * slope, x)


def _take(op: ops.Take, node: Node, tensor: ToTensor) -> Function:
    indices = torch.tensor(op.indices)
    return lambda x: x.index_select(op.axis + 1, indices.to(x.device))


def _resample(op: ops.Resample, node: Node, tensor: ToTensor) -> Function:
    taps = [(_take(take, node, tensor), tensor(w)) for take, w in op.taps(len(node.shape))]
    return lambda x: reduce(torch.add, (take(x) * weights for take, weights in taps))


def _pad(op: ops.Pad, node: Node, tensor: ToTensor) -> Function:
    axes = zip(op.before, node.shape, op.after, op.spacing, strict=True)
    inside = (slice(None), *(slice(a, n - b, spacing) for a, n, b, spacing in axes))

    def run(x: Tensor) -> Tensor:
        y = x.new_full((len(x), *node.shape), op.value)
        y[inside] = x
        return y

    return run


def _concat(op: ops.Concat, node: Node, tensor: ToTensor) -> Function:
    def run(*operands: Tensor) -> Tensor:
        batch = max(map(len, operands))
        return torch.cat([x.expand(batch, *x.shape[1:]) for x in operands], op.axis + 1)

    return run


LAYERS: dict[type[Op], Rule] = {
    **dict.fromkeys(_DIRECT, lambda op, node, tensor: partial(_DIRECT[type(op)], op)),
    ops.Conv: _linear,
    ops.Dense: _linear,
    ops.MaxPool: _max_pool,
    ops.SumPool: _sum_pool,
    ops.AvgPool: _sum_pool,
    ops.BatchNorm: _batch_norm,
    ops.LeakyRelu: _leaky_relu,
    ops.Take: _take,
    ops.Resample: _resample,
    ops.Pad: _pad,
    ops.Concat: _concat,
}
