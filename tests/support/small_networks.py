"""Seeded small networks that are not image classifiers, as ONNX models with their data.

`network("spectrum-3")` is always the same model. Weights are random, and constants that training
would have fitted, such as a feature's mean, come from the data. Heuristics are chosen on `TUNING`
and confirmed on `CONFIRMING`, which has other seeds and other families.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx

from tests.support.onnx_models import Model, onnxruntime_outputs

CALIBRATION_SAMPLES, TEST_SAMPLES = 256, 512
_COUNT = CALIBRATION_SAMPLES + TEST_SAMPLES


@dataclass(frozen=True)
class Network:
    name: str
    model: onnx.ModelProto
    calib: dict
    test: dict
    regressions: frozenset  # the outputs in which each column is a quantity of its own

    def outputs(self, model=None):
        """What onnxruntime gives on the test data, for this model or for a quantized one."""
        return onnxruntime_outputs((model or self.model).SerializeToString(), self.test)

    def worst_sqnr(self, outputs):
        """Decibels about the mean, of the worst output or regression column."""
        figures = []
        for port, wanted, got in zip(self.model.graph.output, self.outputs(), outputs, strict=True):
            wanted = wanted.astype(np.float64)
            axes = tuple(range(wanted.ndim - 1)) if port.name in self.regressions else None
            signal = np.square(wanted - wanted.mean(0)).sum(axes)
            noise = np.square(np.nan_to_num(got.reshape(wanted.shape)) - wanted).sum(axes)
            figures.append(np.min(10 * np.log10(signal / np.maximum(noise, 1e-300))))
        return float(min(figures))


class _Sketch(Model):
    """A model that can look at its own values so far."""

    def __init__(self, seed):
        super().__init__(opset=20, seed=seed)
        self.data, self.regressions = {}, set()

    def feed(self, x, name="x"):
        self.data[name] = x.astype(np.float32)
        return self.input("N", *x.shape[1:], name=name)

    def values(self, x):
        return onnxruntime_outputs(self.proto(x).SerializeToString(), self.data)[0]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def scales(self, count, low, high):
        """Spread evenly over the decades from `10**low` to `10**high`."""
        return 10 ** self.rng.uniform(low, high, count)

    def correlated(self, *shape):
        """Samples of unit variance whose last axis has a few common causes."""
        causes = self.rng.normal(size=(_COUNT, *shape[:-1], 3)) @ self.random(3, shape[-1])
        x = causes + self.rng.normal(size=(_COUNT, *shape))
        return x / x.std(0)

    def waves(self, channels, length):
        pitch, phase = self.rng.uniform(0.05, 2.5, (2, _COUNT, channels, 3, 1))
        tones = np.sin(pitch * np.arange(length) + 3 * phase) * self.rng.random(pitch.shape)
        return tones.sum(2) + 0.1 * self.rng.normal(size=(_COUNT, channels, length))

    def dense(self, x, width):
        size = self.values(x).shape[-1]
        product = self.MatMul(x, self.random(size, width) * (2 / size) ** 0.5)
        return self.Add(product, 0.2 * self.random(width))

    def conv(self, x, width, taps, **attributes):
        size = self.values(x).shape[1]
        weights = self.random(width, size, taps) * (2 / size / taps) ** 0.5
        return self.Conv(x, weights, 0.1 * self.random(width), **attributes)

    def mlp(self, x, depth=None, function=None):
        function = function or self.pick(self.Relu, self.Relu, self.Tanh, self.LeakyRelu)
        for _ in range(depth or self.pick(1, 2, 3)):
            x = function(self.dense(x, self.pick(16, 32, 64)))
        return x

    def standardized(self, x):
        seen = self.values(x)
        return self.Div(self.Sub(x, seen.mean(0)), seen.std(0) + 1e-30)

    def batch_norm(self, x):
        seen = np.moveaxis(self.values(x), 1, 0)
        seen = seen.reshape(len(seen), -1)
        gain, shift = 1 + 0.2 * self.random(len(seen)), 0.1 * self.random(len(seen))
        return self.BatchNormalization(x, gain, shift, seen.mean(1), seen.var(1), epsilon=1e-12)

    def mean(self, x, axis=-1, keepdims=1):
        return self.ReduceMean(x, [axis], keepdims=keepdims)

    def unit_length(self, x):
        return self.Div(x, self.Sqrt(self.ReduceSum(self.Mul(x, x), [-1])))

    def regression(self, y):
        self.regressions.add(y)
        return y

    def head(self, x):
        kind = self.pick("regression", "regression", "logits", "softmax")
        if kind == "regression":
            return self.regression(self.dense(x, self.pick(1, 2, 4)))
        logits = self.standardized(self.dense(x, self.pick(3, 5, 10)))
        return self.Softmax(logits) if kind == "softmax" else logits


def _table(m):
    width = m.pick(6, 12, 24)
    offsets = m.scales(width, -1, 2.5) * m.rng.integers(0, 2, width)
    x = m.feed((m.correlated(width) + offsets) * m.scales(width, -3, 4))
    return [m.head(m.mlp(m.standardized(x)))]


def _census(m):
    """Amounts, flags and a one-hot category, behind a batch norm."""
    amounts = np.exp(0.6 * m.correlated(5)) * m.scales(5, 0, 5)
    flags, category = m.correlated(4) > 0.8, np.eye(6)[m.rng.integers(0, 6, _COUNT)]
    return [m.head(m.mlp(m.batch_norm(m.feed(np.hstack([amounts, flags, category])))))]


def _unlike_columns(m):
    width = m.pick(2, 4, 6)
    y = m.dense(m.mlp(m.feed(m.correlated(10))), width)
    scales = m.scales(width, -3, 5)
    return [m.regression(m.Add(m.Mul(y, scales), scales * m.scales(width, -1, 2.5)))]


def _motion(m):
    """Raw 16-bit readings, one axis of which carries gravity."""
    raw = m.waves(6, 32) * m.scales((6, 1), 1, 3.5) + 16384 * np.eye(6)[:, 2:3]
    x = m.batch_norm(m.feed(np.rint(raw)))
    x = m.Relu(m.conv(m.Relu(m.conv(x, 16, 5, strides=[2])), 16, 3))
    return [m.head(m.mean(x, keepdims=0))]


def _spectrum(m):
    power = np.exp(m.pick(1, 2, 3) * m.correlated(32)) * np.geomspace(1, 1e-3, 32)
    x = m.feed(power * m.scales(1, -2, 4))
    return [m.head(m.mlp(m.standardized(m.Log(m.Add(x, 1e-9)))))]


def _audio(m):
    """A Fourier transform as a convolution, then power, bands and a logarithm or a root."""
    x = m.feed(np.rint(m.waves(1, 128) * m.scales((_COUNT, 1, 1), 2.5, 3.8)))
    angles = np.outer(np.arange(1, 17), np.arange(32)) * (2 * np.pi / 32)
    parts = [
        m.Conv(x, (wave(angles) * np.hanning(32) / 32768)[:, None], strides=[16])
        for wave in (np.cos, np.sin)
    ]
    bands = np.maximum(0, 1 - np.abs(np.arange(16) - 2 * np.arange(8)[:, None]) / 3)
    x = m.Conv(m.Add(*(m.Mul(part, part) for part in parts)), bands[..., None])
    x = m.batch_norm(m.pick(m.Log, m.Log, m.Sqrt)(m.Add(x, 1e-7)))
    return [m.head(m.mean(m.Relu(m.conv(x, 16, 3)), keepdims=0))]


def _layer_norm(m):
    """Residual blocks whose stream has a few very large channels."""
    x = m.Mul(
        m.dense(m.feed(m.correlated(12)), 32), np.where(np.arange(32) < 2, m.pick(1, 20), 1.0)
    )
    for _ in range(m.pick(1, 2, 3)):
        y = m.LayerNormalization(x, 1 + 0.1 * m.random(32), 0.1 * m.random(32))
        x = m.Add(x, m.dense(m.Gelu(m.dense(y, 48)), 32))
    return [m.head(x)]


def _embedding(m):
    x = m.dense(m.feed(m.correlated(16) * m.scales((_COUNT, 1), -1, m.pick(0, 1))), 32)
    x = m.Div(x, m.Sqrt(m.Add(m.mean(m.Pow(x, 2.0)), 1e-6)))
    return [m.unit_length(m.dense(m.mlp(x, 1), 16))]


def _detector(m):
    """Each cell gives a place, a size and scores, which are mostly near zero."""
    x = m.Relu(m.conv(m.feed(m.waves(4, 24)), 16, 3, pads=[1, 1]))
    x = m.Transpose(x, perm=[0, 2, 1])
    place = m.Mul(m.Add(m.Sigmoid(m.dense(x, 1)), np.arange(24.0)[:, None]), 16.0)
    size = m.Mul(m.Exp(m.Mul(m.dense(x, 1), 0.5)), 32.0)
    scores = m.Sigmoid(m.Sub(m.standardized(m.dense(x, 3)), 3.0))
    if m.pick(True, False):
        return [m.regression(m.Concat(place, size, scores, axis=-1))]
    return [m.regression(m.Concat(place, size, axis=-1)), scores]


def _two_inputs(m):
    a = m.correlated(8) * m.scales(1, -1, 3)
    if m.pick(True, False):  # a reading and its reference
        b = a + m.correlated(8) * a.std() * m.scales(1, -2, -1)
        x = m.Sub(m.feed(a, "a"), m.feed(b, "b"))
    else:
        x = m.Concat(m.feed(a, "a"), m.feed(m.correlated(4) * m.scales(4, -4, 0), "b"), axis=1)
    return [m.head(m.mlp(m.standardized(x)))]


def _three_heads(m):
    x = m.mlp(m.feed(m.correlated(20)))
    amount = m.regression(m.Mul(m.Softplus(m.dense(x, 2)), m.scales(2, -2, 4)))
    return [m.Softmax(m.standardized(m.dense(x, 4))), amount, m.Sigmoid(m.dense(x, 1))]


def _extreme(m):
    before, after = m.scales(2, -9, 9)
    x = m.MatMul(m.feed(m.correlated(8) * before), m.random(8, 24) / (3 * before))
    y = m.mlp(m.Relu(x), 1)
    return [m.regression(m.MatMul(y, m.random(m.values(y).shape[1], 3) * after))]


def _anomaly(m):
    """An autoencoder's error, which is a small difference of large values."""
    basis = np.linalg.qr(m.random(24, 4))[0]
    x = m.feed(m.correlated(4) @ basis.T + m.correlated(24) * m.scales(1, -1.7, -0.7))
    code = m.Relu(m.MatMul(x, np.hstack([basis, -basis])))
    error = m.Sub(m.MatMul(code, np.vstack([basis.T, -basis.T])), x)
    return [m.regression(m.mean(m.pick(m.Abs, lambda e: m.Mul(e, e))(error)))]


def _attention(m):
    x = m.dense(m.feed(m.correlated(6, 8)), 16)
    keys = m.Transpose(m.dense(x, 8), perm=[0, 2, 1])
    scores = m.Mul(m.MatMul(m.dense(x, 8), keys), 0.1)
    scores = m.Add(scores, np.triu(np.full((6, 6), m.pick(0.0, -1e4, -1e9)), 1))
    x = m.Add(x, m.MatMul(m.Softmax(scores), m.dense(x, 16)))
    return [m.head(m.mean(x, 1, keepdims=0))]


def _deep(m):
    x, function = m.feed(m.correlated(6)), m.pick(m.Relu, m.Tanh, m.Sigmoid, m.Elu)
    for _ in range(m.pick(6, 10)):
        x = function(m.batch_norm(m.dense(x, 16)))
    return [m.head(x)]


def _gated(m):
    x = m.feed(m.correlated(12))
    for _ in range(m.pick(1, 2, 3)):
        gate = m.dense(x, 24)
        gate = m.pick(m.Sigmoid, lambda g: m.Mul(g, m.Sigmoid(g)))(gate)
        x = m.batch_norm(m.Mul(m.dense(x, 24), gate))
    return [m.head(x)]


def _counts(m):
    """Heavy-tailed counts, and a rate that the model predicts by its logarithm."""
    x = m.feed(np.floor(np.exp(1.5 * m.correlated(10)) * m.scales(10, 0, 3)))
    y = m.dense(m.mlp(m.standardized(m.Log(m.Add(x, 1.0))), function=m.Tanh), 2)
    return [m.regression(m.Exp(m.Add(m.Mul(m.standardized(y), 0.5), m.rng.uniform(-8, 16, 2))))]


def _physics(m):
    a, b, c = (m.feed(np.exp(0.4 * m.correlated(3)) * m.scales(3, -3, 4), name) for name in "abc")
    x = m.Concat(m.Div(m.Mul(a, b), c), m.Sqrt(a), m.Reciprocal(b), axis=1)
    return [m.head(m.mlp(m.standardized(x)))]


def _similarity(m):
    a = m.correlated(16)
    pair = m.feed(a, "a"), m.feed(a + m.correlated(16) * m.scales((_COUNT, 1), -0.7, 0), "b")
    first, second = m.random(16, 32) / 4, m.random(32, 12) / 4
    a, b = (m.unit_length(m.MatMul(m.Relu(m.MatMul(x, first)), second)) for x in pair)
    return [m.regression(m.ReduceSum(m.Mul(a, b), [-1]))]


def _forecast(m):
    """A series is centred on its own level, which the forecast gets back."""
    x = m.feed(m.waves(1, 32) + m.scales(1, 0, 2) * (3 + m.rng.normal(size=(_COUNT, 1, 1))))
    y = m.conv(m.Sub(x, level := m.mean(x)), 12, 1)
    for gap in (1, 2, 4):
        y = m.Add(y, m.Relu(m.conv(y, 12, 2, dilations=[gap], pads=[gap, 0])))
    return [m.regression(m.Add(m.dense(m.Flatten(y), 4), m.Flatten(level)))]


def _experts(m):
    x = m.standardized(m.feed(m.rng.standard_t(4, (_COUNT, 10)) * m.scales(10, -1, 2)))
    answers = m.Mul(m.dense(m.mlp(x, 1), 4), m.scales(4, 0, 2))
    return [m.regression(m.ReduceSum(m.Mul(m.Softmax(m.dense(x, 4)), answers), [-1]))]


def _statistics(m):
    """Mean and deviation over time, the latter as a difference of moments."""
    x = m.conv(m.feed(m.waves(3, 40) + m.pick(0, 3)), 12, 5)
    mean = m.mean(x, keepdims=0)
    variance = m.Sub(m.mean(m.Mul(x, x), keepdims=0), m.Mul(mean, mean))
    x = m.Concat(mean, m.Sqrt(m.Add(m.Relu(variance), 1e-5)), axis=1)
    return [m.head(m.mlp(m.standardized(x), 1))]


_TUNING = (
    *(_table, _census, _unlike_columns, _motion, _spectrum, _audio, _layer_norm, _embedding),
    *(_detector, _two_inputs, _three_heads, _extreme, _anomaly, _attention, _deep, _gated),
)
_KEPT_APART = _counts, _physics, _similarity, _forecast, _experts, _statistics
FAMILIES = {family.__name__[1:]: family for family in (*_TUNING, *_KEPT_APART)}


def _names(families, seeds):
    return [f"{family.__name__[1:]}-{seed}" for family in families for seed in seeds]


TUNING = _names(_TUNING, range(4))
CONFIRMING = _names(_TUNING, range(6, 8)) + _names(_KEPT_APART, range(4))


def network(name):
    sketch = _Sketch(zlib.crc32(name.encode()))
    outputs = FAMILIES[name.partition("-")[0]](sketch)
    model = onnx.shape_inference.infer_shapes(sketch.proto(*outputs))
    calib, test = (
        {key: x[part] for key, x in sketch.data.items()}
        for part in (slice(CALIBRATION_SAMPLES), slice(CALIBRATION_SAMPLES, None))
    )
    return Network(name, model, calib, test, frozenset(sketch.regressions))
