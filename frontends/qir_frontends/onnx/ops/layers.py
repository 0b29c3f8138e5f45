"""Convolution, pooling, dense layers, normalization and softmax."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir_frontends.builder import (
    Builder,
    Const,
    Tensor,
    Value,
    codes,
    layers,
    movement,
    pooling,
    products,
    reductions,
)
from qir_frontends.builder.elementwise import apply, clip, div, scaled, sub
from qir_frontends.builder.layers import Window
from qir_frontends.builder.values import checked_axis, fixed
from qir_frontends.onnx.table import Site, rule

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints: TypeAlias = Sequence[int]


def _padded(window: Window, x: Value, auto_pad: AutoPad) -> Window:
    if auto_pad.startswith("SAME"):
        return window.same(x.shape[2:], lower=auto_pad == "SAME_LOWER")
    return replace(window, pads=()) if auto_pad == "VALID" else window


@rule("Conv")
def conv(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _padded(Window(weights.shape[2:], strides, dilations, pads), x, auto_pad)
    return layers.conv(site.b, x, weights, bias, window, group)


@rule("ConvTranspose")
def _conv_transpose(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = Window(weights.shape[2:], strides, dilations, pads)
    rank, lengths = len(window.size), np.array(x.shape[2:])
    extra = np.array(output_padding or [0] * rank)
    if output_shape or auto_pad.startswith("SAME"):
        full = (lengths - 1) * window.strides + window.spans + extra
        totals = full - (output_shape[-rank:] or lengths * window.strides)
        window = window.padded_by(totals.clip(0).tolist(), lower=auto_pad != "SAME_UPPER")
        extra -= totals.clip(max=0)
    window = replace(window, pads=(window.pads - np.append(0 * extra, extra)).tolist())
    return layers.conv_transpose(site.b, x, weights, bias, window, group)


@rule("MaxPool", keeps_codes=True)
def _max_pool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    window = _padded(Window(kernel_shape, strides, dilations, pads), x, auto_pad)
    maxima = pooling.max_pool(site.b, x, window, ceil=bool(ceil_mode))
    if site.outputs == 1 or not isinstance(x, Tensor) or x.dynamic:
        return [maxima]
    x.leave_batch(0)  # the indices count through the whole batch
    size = math.prod(x.shape[2:])
    numbers = np.arange(size).reshape(x.shape[2:], order="F" if storage_order else "C")
    x = codes.as_numbers(site.b, x)
    places = pooling.max_places(site.b, x, window, ceil=bool(ceil_mode), numbers=numbers)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.rank - 2))
    return [maxima, scaled(site.b, places, shift=planes * size)]


@rule("AveragePool")
def _average_pool(
    site: Site,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = _padded(Window(kernel_shape, strides, dilations, pads), x, auto_pad)
    return pooling.avg_pool(
        site.b, x, window, ceil=bool(ceil_mode), count_pads=bool(count_include_pad)
    )


@rule("GlobalAveragePool")
def _global_average_pool(site: Site, x: Value) -> Value:
    return reductions.reduce(site.b, "mean", x, range(2, x.rank))


@rule("GlobalMaxPool")
def _global_max_pool(site: Site, x: Value) -> Value:
    return reductions.reduce(site.b, "max", x, range(2, x.rank))


@rule("MatMul")
def matmul(site: Site, x: Value, y: Value) -> Value:
    return products.matmul(site.b, x, y)


@rule("Gemm")
def gemm(
    site: Site,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b = site.b
    x = movement.move_axis(b, x, -1, -2) if transA and x.rank > 1 else x
    return products.gemm(b, x, movement.transpose(b, y, (1, 0)) if transB else y, c, alpha, beta)


@rule("BatchNormalization")
def _batch_norm(
    site: Site,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Value:
    if site.outputs > 1:  # how opsets before 14 say so
        raise UnsupportedError("it is in training mode; export the model in inference mode")
    return layers.batch_norm(site.b, x, statistics, epsilon)


@rule("InstanceNormalization")
def _instance_norm(
    site: Site, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    return layers.affine(
        site.b, layers.normalize(site.b, x, range(2, x.rank), epsilon), scale, shift, 1
    )


@rule("GroupNormalization")
def _group_norm(
    site: Site,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    # Before opset 21, the scale and shift are per group.
    spread = np.arange(x.shape[1]) * scale.shape[0] // x.shape[1]
    scale, shift = (movement.take(site.b, v, 0, spread) for v in (scale, shift))
    normal = layers.group_normalize(site.b, x, num_groups, epsilon)
    return layers.affine(site.b, normal, scale, shift, 1)


@rule("LayerNormalization")
def _layer_norm(
    site: Site,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    b, axes = site.b, range(checked_axis(axis, x.rank), x.rank)
    statistics = []
    if site.outputs > 1:
        mean = reductions.reduce(b, "mean", x, axes)
        variance = reductions.reduce(b, "mean", apply(b, ops.Power(2), sub(b, x, mean)), axes)
        statistics = [mean, apply(b, ops.Power(-0.5), scaled(b, variance, shift=epsilon))]
    return [layers.affine(b, layers.normalize(b, x, axes, epsilon), scale, shift), *statistics]


@rule("RMSNormalization")
def _rms_norm(
    site: Site,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    axes = range(checked_axis(axis, x.rank), x.rank)
    normal = layers.normalize(site.b, x, axes, epsilon, centered=False)
    return layers.affine(site.b, normal, scale, None)


@rule("LRN")
def _local_response_norm(
    site: Site, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return layers.local_response_norm(site.b, x, (size - 1) // 2, size // 2, alpha, beta, bias)


@rule("LpNormalization")
def _lp_norm(site: Site, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return div(site.b, x, clip(site.b, reductions.norm(site.b, x, p, [axis]), lo=1e-30))


def _over_axis(
    function: Callable[[Builder, Value, int], Value], site: Site, x: Value, axis: int | None
) -> Value:
    if site.opset >= 13:
        return function(site.b, x, -1 if axis is None else axis)
    # Older opsets take every axis from `axis` on as one.
    flat = movement.reshape(x, (*x.shape[: checked_axis(1 if axis is None else axis, x.rank)], -1))
    return movement.reshape(function(site.b, flat, -1), x.shape)


@rule("Softmax")
def _softmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    return _over_axis(reductions.softmax, site, x, axis)


@rule("LogSoftmax")
def _log_softmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    return _over_axis(reductions.log_softmax, site, x, axis)


@rule("Dropout", keeps_codes=True)
def _dropout(
    site: Site,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Value]:
    if training and fixed(training, "training mode").array.any():
        raise UnsupportedError("it is in training mode; export the model in inference mode")
    return [x, Const(np.broadcast_to(True, x.shape))]
