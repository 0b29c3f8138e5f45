"""The operators that compute, in floats. Their fused activations are applied by the importer."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir_frontends.builder import (
    Const,
    Value,
    elementwise,
    layers,
    movement,
    pooling,
    products,
    reductions,
    resize,
)
from qir_frontends.builder.values import integers
from qir_frontends.tflite.moves import alignment
from qir_frontends.tflite.site import Rule, Site

FUNCTIONS: dict[str, ops.Pointwise] = {
    "ABS": ops.Abs(),
    "CEIL": ops.Ceil(),
    "COS": ops.Cos(),
    "ELU": ops.Elu(),
    "EXP": ops.Exp(),
    "FLOOR": ops.Floor(),
    "GELU": ops.Gelu(),
    "HARD_SWISH": ops.HardSwish(),
    "LOG": ops.Log(),
    "LOGISTIC": ops.Sigmoid(),
    "RELU": ops.Relu(),
    "RELU6": ops.Clip(0, 6),
    "RELU_0_TO_1": ops.Clip(0, 1),
    "RELU_N1_TO_1": ops.Clip(-1, 1),
    "ROUND": ops.Round(),
    "RSQRT": ops.Power(-0.5),
    "SIN": ops.Sin(),
    "SQRT": ops.Power(0.5),
    "SQUARE": ops.Power(2),
    "TANH": ops.Tanh(),
}


def function_of(site: Site) -> ops.Pointwise:
    return ops.Gelu(True) if site.option("approximate") else FUNCTIONS[site.operator.kind]


def conv(site: Site, x: Value, weights: Value, bias: Value | None = None) -> Value:
    is_depthwise = site.operator.kind == "DEPTHWISE_CONV_2D"
    filters = movement.transpose(site.b, weights, (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
    window, groups = site.window(filters.shape[2:], x.shape[1:3]), x.shape[3] // filters.shape[1]
    return site.on_planes(x, lambda v: layers.conv(site.b, v, filters, bias, window, groups))


def transpose_conv(
    site: Site, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    lengths = integers(shape, "output shape")[1:3]
    window = site.window(weights.shape[1:3], lengths)
    full = np.subtract(x.shape[1:3], 1) * window.strides + window.spans
    window = replace(window, pads=[*window.pads[:2], *(full - lengths - window.pads[:2]).tolist()])
    filters = movement.transpose(site.b, weights, (3, 0, 1, 2))
    return site.on_planes(x, lambda v: layers.conv_transpose(site.b, v, filters, bias, window))


def _transpose_conv_bias(site: Site, x: Value, weights: Value, bias: Value) -> Value:
    """MediaPipe's operator. Its options are a C struct, in which 1 means SAME and 2 VALID."""
    operator = site.operator
    padding, stride_w, stride_h, *others = np.frombuffer(operator.custom_options, "<i4").tolist()
    if padding not in (1, 2) or any(others):
        raise UnsupportedError("its options must be a padding and two strides")
    shape = np.array(operator.outputs[0].shape)
    if not (operator.inputs[0] and operator.inputs[0].shape == x.shape):  # resized by `dims`
        last, strides = np.subtract(x.shape[1:3], 1), (stride_h, stride_w)
        cut = np.maximum(weights.shape[1:3] - last % strides - 1, 0) * (padding == 1)
        shape[1:3] = last * strides + weights.shape[1:3] - cut
    options = {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
    builtin = replace(site, operator=replace(operator, options=options))
    return transpose_conv(builtin, Const(shape), weights, x, bias)


def fully_connected(site: Site, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if site.option("weights_format"):
        raise UnsupportedError("shuffled weights are not covered")
    rows = x if site.option("keep_num_dims") else movement.reshape(x, (-1, weights.shape[-1]))
    return layers.dense(site.b, rows, weights, bias)


def batch_matmul(site: Site, x: Value, y: Value) -> Value:
    x, y = (
        movement.move_axis(site.b, v, -1, -2) if site.option(adjoint) else v
        for v, adjoint in ((x, "adj_x"), (y, "adj_y"))
    )
    return products.matmul(site.b, x, y)


def reduction(kind: reductions.Reduction, site: Site, x: Value, axes: Value) -> Value:
    return reductions.reduce(site.b, kind, x, integers(axes, "axes"), site.option("keep_dims"))


def _average_pool(site: Site, x: Value) -> Value:
    return site.on_planes(x, lambda planes: pooling.avg_pool(site.b, planes, site.pool_window(x)))


def _l2_pool(site: Site, x: Value) -> Value:
    mean_square = _average_pool(site, elementwise.apply(site.b, ops.Power(2), x))
    return elementwise.apply(site.b, ops.Power(0.5), mean_square)


def _l2_normalize(site: Site, x: Value) -> Value:
    length = elementwise.clip(site.b, reductions.norm(site.b, x, 2, [-1]), lo=1e-6)
    return elementwise.div(site.b, x, length)


def _resize_bilinear(site: Site, x: Value, sizes: Value) -> Value:
    for axis, size in enumerate(integers(sizes, "size"), 1):
        at = resize.positions(alignment(site), x.shape[axis], size)
        x = resize.interpolate(site.b, x, axis, at, resize.Kernel())
    return x


def _softmax(site: Site, x: Value) -> Value:
    return reductions.softmax(site.b, elementwise.scaled(site.b, x, site.option("beta")), -1)


FLOAT_RULES: dict[str, Rule] = {
    **dict.fromkeys(FUNCTIONS, lambda site, x: elementwise.apply(site.b, function_of(site), x)),
    "ADD": lambda site, x, y: elementwise.add(site.b, x, y),
    "ADD_N": lambda site, *terms: reduce(partial(elementwise.add, site.b), terms),
    "AVERAGE_POOL_2D": _average_pool,
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": conv,
    "DEQUANTIZE": lambda site, x: x,
    "DIV": lambda site, x, y: elementwise.div(site.b, x, y),
    "FULLY_CONNECTED": fully_connected,
    "L2_NORMALIZATION": _l2_normalize,
    "L2_POOL_2D": _l2_pool,
    "LEAKY_RELU": lambda site, x: elementwise.apply(site.b, ops.LeakyRelu(site.option("alpha")), x),
    "LOG_SOFTMAX": lambda site, x: reductions.log_softmax(site.b, x, -1),
    "MAXIMUM": lambda site, x, y: elementwise.extremum(site.b, x, y, greatest=True),
    "MEAN": partial(reduction, "mean"),
    "MINIMUM": lambda site, x, y: elementwise.extremum(site.b, x, y, greatest=False),
    "MUL": lambda site, x, y: elementwise.mul(site.b, x, y),
    "NEG": lambda site, x: elementwise.negative(site.b, x),
    "POW": lambda site, x, y: elementwise.power(site.b, x, y),
    "PRELU": lambda site, x, slope: elementwise.leaky_relu(site.b, x, slope),
    "QUANTIZE": lambda site, x: x,
    "REDUCE_MIN": partial(reduction, "min"),
    "REDUCE_PROD": partial(reduction, "prod"),
    "RESIZE_BILINEAR": _resize_bilinear,
    "SOFTMAX": _softmax,
    "SQUARED_DIFFERENCE": lambda site, x, y: elementwise.apply(
        site.b, ops.Power(2), elementwise.sub(site.b, x, y)
    ),
    "SUB": lambda site, x, y: elementwise.sub(site.b, x, y),
    "SUM": partial(reduction, "sum"),
    "TRANSPOSE_CONV": transpose_conv,
    "custom operator Convolution2DTransposeBias": _transpose_conv_bias,
}
