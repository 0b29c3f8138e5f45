"""Convolution, pooling, dense layers, normalization, softmax and resizing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qir.errors import UnsupportedError
from qir_frontends.builder import (
    Builder,
    Const,
    Value,
    layers,
    movement,
    pooling,
    products,
    reductions,
    resize,
)
from qir_frontends.builder.layers import Window
from qir_frontends.builder.values import axis_indices
from qir_frontends.pytorch.table import rule

Ints = int | Sequence[int]
_TRAINING = "it is in training mode; export the model after eval()"


def _each(amounts: Ints, rank: int) -> list[int]:
    """One amount may stand for every axis."""
    listed = [amounts] if isinstance(amounts, int) else list(amounts)
    return listed * rank if len(listed) == 1 else listed


def _batched(x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """PyTorch's windowed ops also take one image without its batch axis."""
    if x.rank == rank + 1:
        return movement.squeeze(layer(movement.unsqueeze(x, [0])), [0])
    return layer(x)


@rule("convolution")
def _convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    rank = weight.rank - 2
    window = Window(weight.shape[2:], _each(stride, rank), _each(dilation, rank))
    if padding == "same":
        window = window.same(x.shape[-rank:])
    elif not isinstance(padding, str):
        pads = _each(padding, rank)
        ends = np.subtract(pads, _each(output_padding, rank) if transposed else 0)
        window = replace(window, pads=pads + ends.tolist())
    layer = layers.conv_transpose if transposed else layers.conv
    return _batched(x, rank, lambda image: layer(b, image, weight, bias, window, groups))


@rule("conv1d", "conv2d")
def _conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Value:
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, 0, groups)


@rule("conv_transpose1d", "conv_transpose2d")
def _conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Value:
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _window(rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints = 1) -> Window:
    strides = _each(stride or size, rank)
    return Window(_each(size, rank), strides, _each(dilation, rank), _each(padding, rank) * 2)


def _max_pool(
    rank: int,
    b: Builder,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Value:
    window = _window(rank, size, stride, padding, dilation)
    return _batched(x, rank, lambda image: pooling.max_pool(b, image, window, ceil=ceil_mode))


def _avg_pool(
    rank: int,
    b: Builder,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    window = _window(rank, size, stride, padding)
    options: dict[str, Any] = {"count_pads": count_include_pad, "divisor": divisor_override}
    return _batched(x, rank, lambda v: pooling.avg_pool(b, v, window, ceil=ceil_mode, **options))


def _adaptive(rank: int, greatest: bool, b: Builder, x: Value, size: Ints) -> Value:
    sizes = _each(size, rank)
    return _batched(x, rank, lambda v: pooling.adaptive_pool(b, v, sizes, greatest=greatest))


for _rank in (1, 2):
    rule(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(partial(_adaptive, _rank, False))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive, _rank, True))
rule("_adaptive_avg_pool2d")(partial(_adaptive, 2, False))

rule("linear")(layers.dense)
rule("matmul", "mm", "bmm", "mv", "dot")(products.matmul)
rule("einsum")(lambda b, equation, operands, path=None: products.einsum(b, equation, operands))
rule("outer")(lambda b, x, y: products.einsum(b, "i,j->ij", [x, y]))
rule("addmm", "baddbmm")(lambda b, c, x, y, beta=1, alpha=1: products.gemm(b, x, y, c, alpha, beta))


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise UnsupportedError(_TRAINING)
    scores = products.attention_scores(b, query, key, scale)
    return products.attend(b, products.masked(b, scores, attn_mask, causal=is_causal), value)


def _statistics_norm(b: Builder, x: Value, statistics: Sequence[Value | None], eps: float) -> Value:
    gamma, beta, mean, variance = statistics
    if not mean or not variance:
        raise UnsupportedError("it has no running statistics")
    gamma = gamma or Const(np.ones(mean.shape, np.float32))
    beta = beta or Const(np.zeros(mean.shape, np.float32))
    return layers.batch_norm(b, x, [gamma, beta, mean, variance], eps)


@rule("batch_norm", "native_batch_norm")
def _batch_norm(b: Builder, x: Value, *arguments: Any) -> Value:
    training, _, eps = arguments[4:7]
    if isinstance(x, Const) and not arguments[2]:  # weight standardization
        normal = layers.normalize(b, x, [0, *range(2, x.rank)], eps)
        return layers.affine(b, normal, arguments[0], arguments[1], 1)
    if training and arguments[2]:
        raise UnsupportedError(_TRAINING)
    return _statistics_norm(b, x, arguments[:4], eps)


rule("_native_batch_norm_legit_no_training")(
    lambda b, x, *rest: _statistics_norm(b, x, rest[:4], rest[5])
)


@rule("instance_norm")
def _instance_norm(b: Builder, x: Value, *arguments: Any) -> Value:
    use_input_statistics, _, eps = arguments[4:7]
    if not use_input_statistics:
        return _statistics_norm(b, x, arguments[:4], eps)
    normal = layers.normalize(b, x, range(2, x.rank), eps)
    return layers.affine(b, normal, arguments[0], arguments[1], 1)


@rule("layer_norm", "native_layer_norm")
def _layer_norm(
    b: Builder,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return layers.affine(b, layers.normalize(b, x, range(-len(shape), 0), eps), weight, bias)


@rule("rms_norm")
def _rms_norm(
    b: Builder,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    epsilon = float(np.finfo(np.float32).eps) if eps is None else eps
    normal = layers.normalize(b, x, range(-len(shape), 0), epsilon, centered=False)
    return layers.affine(b, normal, weight, None)


@rule("group_norm")
def _group_norm(
    b: Builder,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return layers.affine(b, layers.group_normalize(b, x, groups, eps), weight, bias, 1)


rule("native_group_norm")(
    lambda b, x, weight, bias, n, c, hw, groups, eps: _group_norm(b, x, groups, weight, bias, eps)
)
rule("softmax", "_softmax", "_safe_softmax")(
    lambda b, x, dim, dtype=None: reductions.softmax(b, x, dim)
)
rule("log_softmax", "_log_softmax")(lambda b, x, dim, dtype=None: reductions.log_softmax(b, x, dim))


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(b: Builder, x: Value, rate: float, train: bool) -> Value:
    if train and rate:
        raise UnsupportedError(_TRAINING)
    return x


def _targets(
    x: Value, size: Sequence[int] | None, scales: Sequence[Any]
) -> list[tuple[int, int, float | None]]:
    """Each spatial axis, its new size, and the scale that was asked for, if one was."""
    factors: Sequence[Any] = scales[0] if scales and isinstance(scales[0], list) else scales
    factors = [factors[i] if i < len(factors) else None for i in range(x.rank - 2)]
    sizes = size or [int(n * scale) for n, scale in zip(x.shape[2:], factors, strict=True)]
    return list(zip(range(2, x.rank), sizes, factors, strict=True))


def _nearest(exact: bool, b: Builder, x: Value, size: Sequence[int] | None, *scales: Any) -> Value:
    for axis, count, scale in _targets(x, size, scales):
        # PyTorch finds each source in float32, and ignores a scale that keeps or doubles the size.
        ignored = not scale or (not exact and count in (x.shape[axis], 2 * x.shape[axis]))
        step = np.float32(x.shape[axis] / count if ignored or not scale else 1 / scale)
        at = (axis_indices(count).astype(np.float32) + np.float32(exact / 2)) * step
        x = resize.nearest(b, x, axis, np.floor(at))
    return x


def _interpolate(
    kernel: resize.Kernel,
    b: Builder,
    x: Value,
    size: Sequence[int] | None,
    corners: bool,
    *scales: Any,
) -> Value:
    for axis, count, scale in _targets(x, size, scales):
        length, shaped = x.shape[axis], kernel
        if count == length and (kernel.cubic is None or scale in (None, 1)):
            continue
        at = resize.positions("align_corners" if corners else "half_pixel", length, count, scale)
        if kernel.exclude_outside:  # the antialiased forms
            if corners:
                raise UnsupportedError("antialiasing is covered without align_corners only")
            shaped = replace(kernel, stretch=max(1 / (scale or count / length), 1))
        x = resize.interpolate(b, x, axis, at, shaped)
    return x


rule("upsample_nearest1d", "upsample_nearest2d")(partial(_nearest, False))
rule("_upsample_nearest_exact1d", "_upsample_nearest_exact2d")(partial(_nearest, True))
rule("upsample_linear1d", "upsample_bilinear2d")(partial(_interpolate, resize.Kernel()))
rule("upsample_bicubic2d")(partial(_interpolate, resize.Kernel(-0.75)))
rule("_upsample_bilinear2d_aa")(partial(_interpolate, resize.Kernel(exclude_outside=True)))
rule("_upsample_bicubic2d_aa")(partial(_interpolate, resize.Kernel(-0.5, exclude_outside=True)))
