"""Small few-bit networks in ONNX and QONNX, built from parts that can be combined at will."""

import numpy as np

from tests.support.onnx_models import QONNX, Model

C = 4


def quant(m, x, scale, bits, zero=0.0, signed=1, narrow=0, rounding="ROUND"):
    options = {"signed": signed, "narrow": narrow, "rounding_mode": rounding}
    return m.Quant(x, scale, zero, float(bits), domain=QONNX, **options)


def by_channel(values, rank):
    return np.float32(values).reshape(1, -1, *[1] * (rank - 2))


def multi_threshold(m, x, rank):
    at = np.sort(m.random(C, 3), 1)
    layout = {"data_layout": "NC" + "HW"[4 - rank :]}
    options = {"out_dtype": "UINT2", "out_scale": 0.7, "out_bias": -1.0, **layout}
    return m.MultiThreshold(x, at, domain=QONNX, **options)


def comparisons(m, x, rank):
    low, high = (m.Cast(m.Greater(x, at), to=1) for at in (0.013, 0.9))
    return m.Mul(m.Add(low, high), -0.6)


def truncated(m, x, rank):
    options = {"domain": QONNX, "rounding_mode": "FLOOR"}
    return m.Trunc(quant(m, x, 0.0625, 6), 0.0625, 0.0, 6.0, 3.0, **options)


def quantize_dequantize(m, x, rank):
    grid = 0.031, np.uint8(100)
    return m.DequantizeLinear(m.QuantizeLinear(x, *grid), *grid)


ACTIVATIONS = {
    "bipolar": lambda m, x, rank: m.BipolarQuant(x, 0.8, domain=QONNX),
    "ternary": lambda m, x, rank: quant(m, x, 0.71, 2, narrow=1),
    "relu": lambda m, x, rank: quant(m, m.Relu(x), 0.31, 3, signed=0),
    "zero_point": lambda m, x, rank: quant(m, x, 0.23, 4, zero=5.0, signed=0),
    "per_channel": lambda m, x, rank: quant(m, x, by_channel([0.2, 0.31, 0.53, 0.9], rank), 4),
    "channel_zeros": lambda m, x, rank: quant(m, x, 0.37, 3, by_channel([0, 1, -2, 3], rank)),
    "floor": lambda m, x, rank: quant(m, x, 0.43, 3, rounding="FLOOR"),
    "ten_bits": lambda m, x, rank: quant(m, m.LeakyRelu(x, alpha=0.2), 0.011, 10),
    "after_hard_swish": lambda m, x, rank: quant(m, m.HardSwish(x), 0.13, 5),
    "sign": lambda m, x, rank: m.Sign(x),
    "round_clip": lambda m, x, rank: m.Div(m.Round(m.Mul(m.Clip(x, 0.0, 1.0), 3.0)), 3.0),
    "tanh_round": lambda m, x, rank: m.Mul(m.Round(m.Mul(m.Tanh(x), 2.0)), -0.5),
    "multi_threshold": multi_threshold,
    "comparisons": comparisons,
    "truncated": truncated,
    "quantize_dequantize": quantize_dequantize,
}


def filter_scales(m, w):
    return np.float32(m.rng.uniform(0.2, 0.5, (len(w), *[1] * (w.ndim - 1))))


WEIGHTS = {
    "bipolar": lambda m, w: m.BipolarQuant(w, filter_scales(m, w), domain=QONNX),
    "three_bits": lambda m, w: quant(m, w / 2, filter_scales(m, w), 3, narrow=1),
    "zero_point": lambda m, w: quant(m, w / 2, 0.173, 4, zero=7.0, signed=0),
    "scaled_signs": lambda m, w: np.sign(w) * filter_scales(m, w),
    "float": lambda m, w: w / 3,
}


class Network:
    """Layers of `C` channels, with one kind of quantizer and one kind of weights."""

    def __init__(self, activation, weights, axes, seed):
        self.m, self.axes = Model(opset=17, seed=seed), axes
        self._activation, self._weights = ACTIVATIONS[activation], WEIGHTS[weights]

    def quantized(self, x):
        return self._activation(self.m, x, self.axes + 2)

    def weights(self, *shape):
        return self._weights(self.m, self.m.random(*shape))

    def conv(self, x, channels=C, group=1):
        w = self.weights(C, channels // group, *[3] * self.axes)
        return self.m.Conv(x, w, self.m.random(C) / 3, group=group, pads=[1] * 2 * self.axes)

    def norm(self, x):
        gamma, (beta, mean) = [0.9, -0.7, 1.1, -1.3], self.m.random(2, C) / 3
        return self.m.BatchNormalization(x, gamma, beta, mean, self.m.rng.uniform(1, 3, C))

    def pool(self, op, x, size=2, pad=0):
        window = {"kernel_shape": [size] * self.axes, "pads": [pad] * 2 * self.axes}
        return getattr(self.m, op)(x, strides=[2] * self.axes, **window)

    def block(self, x, **options):
        return self.quantized(self.norm(self.conv(x, **options)))


BODIES = {
    "plain": lambda n, x: n.block(x),
    "depthwise": lambda n, x: n.block(n.block(x, group=C), group=2),
    "residual": lambda n, x: n.quantized(n.m.Add(n.norm(n.conv(n.block(x))), x)),
    "sum_of_levels": lambda n, x: n.block(n.m.Add(n.block(x), x)),
    "concat": lambda n, x: n.block(n.m.Concat(n.block(x), x, axis=1), channels=2 * C),
    "dense_block": lambda n, x: n.block(n.m.Concat(n.conv(x), x, axis=1), channels=2 * C),
    "pool_first": lambda n, x: n.quantized(n.norm(n.pool("MaxPool", n.conv(x), 3, 1))),
    "pool_second": lambda n, x: n.quantized(n.pool("MaxPool", n.norm(n.conv(x)))),
    "pool_last": lambda n, x: n.pool("MaxPool", n.block(x), 3, 1),
    "average_first": lambda n, x: n.quantized(n.norm(n.pool("AveragePool", n.conv(x), 3, 1))),
    "average_last": lambda n, x: n.block(n.pool("AveragePool", n.block(x))),
    "norm_first": lambda n, x: n.quantized(n.conv(n.norm(x))),
    "prelu": lambda n, x: n.quantized(n.norm(n.m.PRelu(n.conv(x), [[0.25]]))),
    "padded_with_one": lambda n, x: n.block(n.m.Pad(x, [0, 0, *[1] * n.axes] * 2, -1.0)),
}


def few_bit_model(activation, weights, body, axes=2, head="linear", seed=0):
    """A model, its output's name, and the shape of a sample."""
    n, shape = Network(activation, weights, axes, seed), (C, *[6] * axes)
    m = n.m
    y = BODIES[body](n, n.block(m.input(1, *shape)))
    y = m.Gemm(m.Flatten(m.GlobalAveragePool(y)), n.weights(5, C), m.random(5) / 9, transB=1)
    return m, y if head == "linear" else getattr(m, head)(y, axis=1), shape
