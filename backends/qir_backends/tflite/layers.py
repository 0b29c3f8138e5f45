"""The TFLite operators that compute: layers with weights, pools, arithmetic and functions."""

from dataclasses import replace
from typing import Any

import numpy as np

from qir import Node, lowers, ops
from qir.errors import UnsupportedError
from qir.ir import Array, Shape, constant_reals, constant_values
from qir_backends.tflite.model import GREATEST, LEAST, Grid, Model, Tensor
from qir_backends.tflite.moves import padded
from qir_backends.tflite.writer import Result, as_image, refusal

_SAME, _VALID = 0, 1
_LARGEST_BIAS = 2.0**30  # leaves the other half of 32 bits to the sum of products
# The kernels of these functions accept no other grid for their results.
_PROBABILITIES, _SIGNED_UNIT = Grid(1 / 256, LEAST), Grid(1 / 128, 0)


def _windowed(
    model: Model, op: Any, window: Shape, x: Tensor, fill: float = 0
) -> tuple[Tensor, dict[str, int]]:
    """The image and the options for a window's padding and strides. Padding that is not what TFLite
    calls SAME becomes an operator of its own."""
    spans = (np.array(window) - 1) * op.dilations + 1
    total = np.maximum(
        (-(-np.array(x.shape[:2]) // op.strides) - 1) * op.strides + spans - x.shape[:2], 0
    )
    is_same = any(op.pads) and op.pads == (*(total // 2), *(total - total // 2))
    if any(op.pads) and not is_same:
        x = padded(model, x, (*op.pads[:2], 0), (*op.pads[2:], 0), fill)
    padding = _SAME if is_same else _VALID
    return x, {"padding": padding, "stride_h": op.strides[0], "stride_w": op.strides[1]}


def _parameters(node: Node, out: Result, x: Tensor) -> tuple[Array, Array, Array]:
    """The int8 weights, their scales and the int32 bias, with `out.affine` in them."""
    filters, (gain, offset) = node.inputs[1], out.affine
    values = constant_values(filters)
    count, by_filter = len(values), (-1, *(1,) * (values.ndim - 1))
    if filters.is_float or np.abs(values).max() > -LEAST:
        raise refusal(node.origin, "has weights of more than 8 bits")
    bias = (
        constant_reals(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(count)
    ) * gain + offset
    signed = np.broadcast_to(filters.type.step.ravel() * gain, count)
    # A filter that is nearly dead takes a coarser scale, so that its bias fits and its multiplier
    # stays within what the kernels can shift.
    least = np.maximum(np.abs(bias) / _LARGEST_BIAS, out.needed_grid().scale * 2.0**-31)
    scales = np.maximum(np.abs(signed), least / x.grid.scale).astype(np.float32)
    weights = np.rint(values * (signed / scales).reshape(by_filter)).clip(-GREATEST, GREATEST)
    return weights.astype(np.int8), scales, np.rint(bias / scales / x.grid.scale).astype(np.int32)


@lowers(ops.Conv, ops.Dense, to="tflite")
def _linear(node: Node[ops.Linear], out: Result, x: Tensor, *_: Array) -> Tensor:
    model, (weights, scales, bias) = out.model, _parameters(node, out, x)
    op, shape = node.op, as_image(node.shape)
    if not isinstance(op, ops.Conv):
        # Many runtimes have no FULLY_CONNECTED with a scale for each filter.
        op, weights = ops.Conv(), weights[:, None, None]
    x = model.reshaped(x, as_image(node.inputs[0].shape))
    x, options = _windowed(model, op, weights.shape[1:3], x)
    options |= {"dilation_h_factor": op.dilations[0], "dilation_w_factor": op.dilations[1]}
    if op.groups == x.shape[-1] > 1:
        kind, filters = "DEPTHWISE_CONV_2D", model.constant(weights.swapaxes(0, 3), scales, axis=3)
        options["depth_multiplier"] = len(weights) // op.groups
    else:
        kind, filters = "CONV_2D", model.constant(weights, scales)
        options |= {"version": 6} if op.groups > 1 else {}
    operands = [x, filters, model.constant(bias, scales * np.float32(x.grid.scale))]
    return out.fused(kind, operands, shape, **options)


@lowers(ops.MaxPool, ops.AvgPool, to="tflite")
def _pool(node: Node[ops.Pool], out: Result, x: Tensor) -> Tensor:
    model, op, source = out.model, node.op, node.inputs[0]
    x = model.reshaped(x, source.shape)
    is_max, counted = isinstance(op, ops.MaxPool), getattr(op, "counted", (0, 0, 0, 0))
    if not is_max and np.ptp(counts := op.counts(source.shape, counted)) == 0:
        return _window_sums(node, out, x, 1 / counts.max())
    image, options = _windowed(model, op, op.window, x, -np.inf)
    if max(op.dilations) > 1 or not (is_max or (image is x and not any(counted))):
        raise UnsupportedError(f"the padding or dilation of {node} has no form in TFLite")
    options |= {"filter_height": op.window[0], "filter_width": op.window[1]}
    kind = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D"
    return replace(model.apply(kind, [image], node.shape, x.grid, **options), limits=x.limits)


def _window_sums(node: Node[ops.Pool], out: Result, x: Tensor, factor: float) -> Tensor:
    """A depthwise convolution with ones. Unlike AVERAGE_POOL_2D, it can give a finer scale."""
    model, op, channels = out.model, node.op, node.type.channels
    x, options = _windowed(model, op, op.window, x)
    options |= {"dilation_h_factor": op.dilations[0], "dilation_w_factor": op.dilations[1]}
    ones = model.constant(np.ones((1, *op.window, channels), np.int8), [factor], axis=3)
    bias = model.constant(np.zeros(channels, np.int32), [factor * x.grid.scale])
    out = replace(out, grid=out.grid or x.grid)
    return out.fused(
        "DEPTHWISE_CONV_2D", [x, ones, bias], node.shape, depth_multiplier=1, **options
    )


@lowers(ops.Mean, ops.Max, to="tflite")
def _reduce(node: Node[ops.Reduce], out: Result, x: Tensor) -> Tensor:
    model, is_mean = out.model, isinstance(node.op, ops.Mean)
    x, axes = model.reshaped(x, node.inputs[0].shape), model.integers(node.op.batch_axes)
    kind, grid = ("MEAN", out.grid or x.grid) if is_mean else ("REDUCE_MAX", x.grid)
    return model.apply(kind, [x, axes], node.shape, grid, keep_dims=True)


@lowers(ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, to="tflite")
def _binary(node: Node[ops.Binary], out: Result, *operands: Tensor | Array) -> Tensor:
    model, kind = out.model, node.op.name.upper()
    picks = kind in ("MAXIMUM", "MINIMUM")  # these need one grid throughout
    a, b = (
        x.grid.reach if isinstance(x, Tensor) else np.array([x.min(), x.max()]) for x in operands
    )
    corners = node.op.function.outer(a, b)
    grid = out.grid or Grid.covering(corners.min(), corners.max())
    arguments: list[Tensor | int] = []
    for source, x in zip(node.inputs, operands, strict=True):
        shape = (1,) * (len(node.shape) - len(source.shape)) + source.shape
        if isinstance(x, Tensor):
            arguments.append(model.reshaped(model.requantized(x, grid) if picks else x, shape))
        else:
            own = grid if picks else Grid.covering(x.min(), x.max())
            arguments.append(
                model.constant(own.stored(x).reshape(1, *shape), [own.scale], own.zero)
            )
    if picks:
        return model.apply(kind, arguments, node.shape, grid)
    return replace(out, grid=grid).fused(kind, arguments, node.shape)


@lowers(ops.Softmax, to="tflite")
def _softmax(node: Node[ops.Softmax], out: Result, x: Tensor) -> Tensor:
    model, rank = out.model, len(node.shape)
    order = list(range(rank))
    if any(length > 1 for length in node.shape[node.op.axis + 1 :]):
        order[node.op.axis], order[-1] = rank - 1, node.op.axis  # a swap, which undoes itself
        x = model.transposed(model.reshaped(x, node.shape), order)
    else:
        x = model.reshaped(x, node.shape[: node.op.axis + 1])
    y = model.apply("SOFTMAX", [x], x.shape, _PROBABILITIES, beta=1.0)
    return y if order == sorted(order) else model.transposed(y, order)


@lowers(ops.Sigmoid, ops.Tanh, to="tflite")
def _squashing(node: Node, out: Result, x: Tensor) -> Tensor:
    if isinstance(node.op, ops.Sigmoid):
        return out.model.apply("LOGISTIC", [x], x.shape, _PROBABILITIES)
    return out.model.apply("TANH", [x], x.shape, _SIGNED_UNIT)


@lowers(ops.Silu, to="tflite")
def _silu(node: Node, out: Result, x: Tensor) -> Tensor:
    return out.fused("MUL", [x, out.model.apply("LOGISTIC", [x], x.shape, _PROBABILITIES)], x.shape)


@lowers(ops.HardSwish, ops.Gelu, ops.Elu, ops.Abs, ops.Exp, ops.Log, to="tflite")
def _function(node: Node, out: Result, x: Tensor) -> Tensor:
    """The functions whose operators have their names."""
    options = {"approximate": node.op.approximate} if isinstance(node.op, ops.Gelu) else {}
    if isinstance(node.op, ops.Elu) and node.op.alpha != 1:
        raise UnsupportedError(f"{node} has an alpha, and TFLite's ELU has none")
    return out.model.apply(node.op.name.upper(), [x], x.shape, out.needed_grid(), None, **options)


@lowers(ops.LeakyRelu, to="tflite")
def _leaky_relu(node: Node[ops.LeakyRelu], out: Result, x: Tensor) -> Tensor:
    model, slope, grid = out.model, node.op.slope, out.needed_grid()
    if slope.size == 1:
        return model.apply("LEAKY_RELU", [x], x.shape, grid, alpha=slope.item())
    own = Grid.covering(slope.min(), slope.max())
    shaped = own.stored(slope).reshape((1,) * (len(node.shape) - slope.ndim) + slope.shape)
    slopes = model.constant(shaped, [own.scale], own.zero)
    return model.apply("PRELU", [model.reshaped(x, node.shape), slopes], node.shape, grid)
