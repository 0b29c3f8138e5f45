"""Known faults of other compilers, each from an ONNX file through the default pipeline into C.

The expected numbers are worked out by hand.
"""

import numpy as np
import pytest

import qir
from tests.end_to_end.checks import outputs_of
from tests.support.few_bit_blocks import quant
from tests.support.onnx_models import QONNX, Model

ONE = np.ones((1, 1, 1), np.float32)
BOX = np.ones((1, 1, 3, 3), np.float32)


def integers(m, x):
    return quant(m, x, 1.0, 8)


def layer(m, x):
    """An accumulator that equals `x`."""
    return m.Conv(integers(m, x), integers(m, ONE))


def sign(m, x):
    return m.BipolarQuant(x, 1.0, domain=QONNX)


def pairs(m, x):
    return m.MaxPool(x, kernel_shape=[2])


def thresholds(m, x, at, **options):
    return m.MultiThreshold(x, np.float32([at]), domain=QONNX, data_layout="NCW", **options)


def zero_point_128(m, x):
    x = m.DequantizeLinear(m.QuantizeLinear(x, 0.5, np.uint8(128)), 0.5, np.uint8(128))
    return m.Conv(x, integers(m, 3 * BOX), [2.5], pads=[1] * 4)


def three_gammas(m, x):
    y = m.Conv(integers(m, x), integers(m, np.ones((3, 1, 1))))
    return sign(m, m.BatchNormalization(y, [1.0, -1, 0], [1.0] * 3, [0.0] * 3, [1.0] * 3))


def largest_products(m, x):
    return m.MatMul(quant(m, x, 1.0, 8, signed=0), integers(m, np.full((2, 1), 127.0)))


def same(side):
    return lambda m, x: m.Conv(x, np.ones((1, 1, 3)), strides=[2], auto_pad=f"SAME_{side}")


def average(size, **options):
    return lambda m, x: m.AveragePool(x, kernel_shape=size, **options)


def global_average(m, x):
    return m.GlobalAveragePool(x)


def ring(corner, edge, centre):
    return [[[corner, edge, corner], [edge, centre, edge], [corner, edge, corner]]]


BOUNDARIES = np.float32(np.arange(-130, 130)[:, None] + [0.4999, 0.5, 0.5001]).reshape(1, -1)
SINGLE_TEN = np.pad([[[10.0]]], ((0, 0), (3, 3), (3, 3)))

# A model, one sample, and its result.
EXACT = {
    "negated, then pooled": (
        lambda m, x: integers(m, pairs(m, m.Mul(layer(m, x), -1.0))),
        [[1, 3]],
        [[-1]],
    ),
    "pooled, then a falling step": (
        lambda m, x: sign(m, m.Sub(2.0, pairs(m, layer(m, x)))),
        [[0, 5]],
        [[-1]],
    ),
    "positive, negative and zero scales": (three_gammas, [[3]], [[1], [-1], [1]]),
    "ties to even": (
        lambda m, x: integers(m, m.Mul(layer(m, x), 0.5)),
        [[1, 3, 5, -1]],
        [[0, 2, 2, 0]],
    ),
    "every boundary of a byte": (layer, BOUNDARIES, np.rint(BOUNDARIES).clip(-128, 127)),
    "a threshold out of reach": (
        lambda m, x: thresholds(m, layer(m, x), [300], out_dtype="BINARY"),
        [[127]],
        [[0]],
    ),
    "the lowest level": (lambda m, x: quant(m, layer(m, x), 1.0, 4), [[-100]], [[-8]]),
    "the lowest narrow level": (
        lambda m, x: quant(m, layer(m, x), 1.0, 4, narrow=1),
        [[-100]],
        [[-7]],
    ),
    "bipolar padding": (
        lambda m, x: m.Conv(sign(m, x), sign(m, BOX), pads=[1] * 4),
        ring(1, 1, 1),
        ring(4, 6, 9),
    ),
    "padding with a zero point": (zero_point_128, ring(0, 0, 0), ring(2.5, 2.5, 2.5)),
    "the largest products": (largest_products, [255, 255], [64770]),
}

CLOSE = {
    "explicit padding": (
        lambda m, x: m.MaxPool(m.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[3, 3]),
        ring(-1, -1, -1),
        ring(0, 0, -1),
    ),
    "a pool's own padding": (
        lambda m, x: m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        ring(-1, -1, -1),
        ring(-1, -1, -1),
    ),
    "a mean before padding": (
        lambda m, x: m.Conv(m.Sub(x, 3.0), BOX, pads=[1] * 4),
        ring(4, 4, 4),
        ring(4, 6, 9),
    ),
    "same upper": (same("UPPER"), [[1, 2, 3, 4]], [[6, 7]]),
    "same lower": (same("LOWER"), [[1, 2, 3, 4]], [[3, 9]]),
    "tiny weights": (lambda m, x: m.Gemm(x, np.full((2, 1), 1e-7), [5.0]), [1, 2], [5]),
    "a row of zeros": (lambda m, x: m.Gemm(x, [[0.0, 1], [0, 1]], [5.0, 0]), [1, 2], [5, 3]),
    "average of 127": (global_average, np.full((1, 8, 8), 127), [[[127]]]),
    "average of one 10": (global_average, SINGLE_TEN, [[[10 / 49]]]),
    "padding counts": (
        average([3, 3], pads=[1] * 4, count_include_pad=1),
        ring(9, 9, 9),
        ring(4, 6, 9),
    ),
    "padding does not count": (average([3, 3], pads=[1] * 4), ring(9, 9, 9), ring(9, 9, 9)),
    "a last, short window": (average([2], strides=[2], ceil_mode=1), [[2, 4, 6]], [[3, 6]]),
    "no window past the end": (
        average([1], strides=[2], ceil_mode=1),
        [range(12)],
        [range(0, 12, 2)],
    ),
    "alpha and beta": (
        lambda m, x: m.Gemm(x, [[1.0, 1], [0, 2]], [1.0], alpha=2.0, beta=0.5, transB=1),
        [1, 2],
        [6.5, 8.5],
    ),
    "a small part of a concatenation": (
        lambda m, x: m.Gemm(m.Concat(m.Relu(m.Mul(x, 640.0)), x, axis=1), [[0.0], [1]]),
        [0.7],
        [0.7],
    ),
}


def compiled_result(build, sample, folder, calibrate):
    m, x = Model(), np.float32([sample])
    path = m.save(folder, build(m, m.input(*x.shape)))
    calib = np.concatenate([x * share for share in (1, 0.7, 0.3)]) if calibrate else None
    program = qir.compile(qir.load(path), calib=calib)
    (y,), (in_c,) = (outputs_of(program, x, backend) for backend in ("numpy", "native"))
    np.testing.assert_array_equal(in_c, y)
    return y[0]


@pytest.mark.parametrize("case", EXACT)
def test_few_bit_models_give_the_very_result(case, tmp_path):
    build, sample, expected = EXACT[case]
    np.testing.assert_array_equal(compiled_result(build, sample, tmp_path, False), expected)


@pytest.mark.parametrize("case", CLOSE)
def test_float_models_come_close(case, tmp_path):
    build, sample, expected = CLOSE[case]
    y = compiled_result(build, sample, tmp_path, True)
    np.testing.assert_allclose(y, expected, atol=0.02 * np.abs(expected).max())
