"""Layers that exporters spell with several ops become one, and compute the same, ties included."""

import numpy as np
import pytest

import qir
from qir.ir import Stage
from tests.support.onnx_models import Model, checked_import, layer_ops

# Every multiple of 1/8 in a range: these hold the ties of all the quantizers below.
GRID = np.arange(-64, 64, dtype=np.float32).reshape(-1, 1).repeat(2, 1) / 8


def real(m, truth):
    return m.Cast(truth, to=1)


def tanh_gelu(m, x):
    inner = m.Mul(m.Add(x, m.Mul(m.Mul(x, m.Mul(x, x)), 0.044715)), 0.7978845608)
    return m.Mul(m.Mul(x, 0.5), m.Add(m.Tanh(inner), 1.0))


ACTIVATIONS = [
    ("silu", lambda m, x: m.Mul(m.Sigmoid(x), x)),
    ("hard_swish", lambda m, x: m.Mul(x, m.HardSigmoid(x, alpha=1 / 6))),
    ("hard_swish", lambda m, x: m.Div(m.Mul(x, m.Clip(m.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    ("gelu", lambda m, x: m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5)),
    ("gelu", tanh_gelu),
    ("leaky_relu", lambda m, x: m.Where(m.Greater(x, 0.0), x, m.Mul(x, 0.1))),
    ("leaky_relu", lambda m, x: m.Max(x, m.Mul(x, 0.2))),
    ("clip", lambda m, x: m.Where(m.Greater(x, 2.5), 2.5, x)),
]


@pytest.mark.parametrize(("op", "spell"), ACTIVATIONS)
def test_spelled_activations(tmp_path, op, spell):
    m = Model()
    path = m.save(tmp_path, spell(m, m.Mul(m.input("n", 2), 1.5)))
    assert layer_ops(checked_import(path, GRID)) == ["mul", op]


def test_a_lookalike_is_left_alone_and_a_gate_is_no_quantizer(tmp_path):
    m = Model()
    x = m.input("n", 2)
    y = m.Where(m.Less(x, 1.0), m.Mul(x, m.HardSigmoid(x, alpha=0.2)), m.Tanh(x))
    y = m.Mul(m.Where(m.GreaterOrEqual(x, [0.5, -1]), y, -2.0), m.Sign(x))
    graph = checked_import(m.save(tmp_path, y), GRID)
    assert "hard_swish" not in layer_ops(graph)
    assert graph.stage is Stage.FLOAT


def test_a_jump_between_probes_is_not_taken_for_a_clip(tmp_path):
    m = Model()
    x = m.input("n", 2)
    path = m.save(tmp_path, m.Where(m.Greater(x, 2.501), 2.5, x))
    checked_import(path, np.float32([[2.5008, 2.6]]), 1e-6)


def straight_through(m, x, q):
    return m.Add(x, m.Sub(q, x))


def with_zero_point(m, x, zero):
    return m.Mul(m.Sub(m.Clip(m.Round(m.Add(m.Div(x, 0.5), zero)), 0.0, 15.0), zero), 0.5)


def comparisons(m, x):
    low = m.Add(real(m, m.Greater(x, 0.0)), real(m, m.GreaterOrEqual(x, 1.5)))
    return m.Mul(m.Add(low, real(m, m.Less(0.75, x))), 0.538)


QUANTIZERS = [
    ("quantize", "i3", lambda m, x: m.Mul(m.Clip(m.Round(m.Div(x, 0.25)), -3.0, 3.0), 0.25)),
    ("quantize", "u2", lambda m, x: m.Div(m.Floor(m.Mul(m.Clip(x, 0.0, 1.5), 2.0)), 2.0)),
    ("quantize", "u8", lambda m, x: m.Mul(m.Round(m.Clip(m.Mul(x, 4.0), 0.0, 255.0)), 0.25)),
    ("quantize", "u4", lambda m, x: with_zero_point(m, x, 4.0)),
    (
        "quantize",
        "i4",
        lambda m, x: m.Mul(m.Clip(m.Round(m.Div(x, [0.5, 2])), -8.0, 7.0), [0.5, 2]),
    ),
    ("threshold", "u4", lambda m, x: with_zero_point(m, x, 3.0)),
    ("quantize", "u2", lambda m, x: m.Div(m.Round(m.Mul(m.Clip(x, 0.0, 1.0), 3.0)), 3.0)),
    ("threshold", "u2", lambda m, x: m.Mul(m.Clip(m.Round(x), 0.0, 3.0), 0.3)),
    ("threshold", "u2", comparisons),
    ("threshold", "i2", lambda m, x: m.Mul(m.Sign(x), [0.5, -2])),
    ("threshold", "bipolar", lambda m, x: m.Where(m.GreaterOrEqual(x, [0.0, 1]), 0.5, -0.5)),
    ("threshold", "bipolar", lambda m, x: m.Sub(m.Mul(real(m, m.Less(x, 0.0)), 2.0), 1.0)),
    ("threshold", "bipolar", lambda m, x: m.Sign(m.Add(m.Sign(x), 0.1))),
    ("threshold", "i2", lambda m, x: straight_through(m, x, m.Sign(x))),
    (
        "threshold",
        "i2",
        lambda m, x: m.Where(m.Greater(x, 0.5), 1.0, m.Where(m.Less(x, -0.5), -1.0, 0.0)),
    ),
    (
        "quantize",
        "u2",
        lambda m, x: m.Clip(straight_through(m, x, m.Round(x)), 0.0, 3.0),
    ),
]


@pytest.mark.parametrize(("op", "dtype", "spell"), QUANTIZERS)
def test_spelled_quantizers(tmp_path, op, dtype, spell):
    m = Model()
    graph = checked_import(m.save(tmp_path, spell(m, m.input("n", 2))), GRID, 1e-6)
    assert layer_ops(graph) == [op]
    assert str(graph.nodes[-1].type.dtype) == dtype


def test_a_bounded_function_stands_for_the_clip(tmp_path):
    m = Model()
    path = m.save(tmp_path, m.Div(m.Round(m.Mul(m.Tanh(m.input("n", 2)), 4.0)), 4.0))
    assert layer_ops(checked_import(path, GRID)) == ["tanh", "quantize"]


def test_a_part_with_a_second_reader_survives(tmp_path):
    m = Model()
    product = m.MatMul(m.input("n", 2), np.eye(2))
    truth = real(m, m.Greater(m.Add(product, [1.0, 2.0]), 0.0))
    rounded = m.Round(product)
    outputs = product, truth, m.Mul(truth, 2.0), rounded, m.Clip(rounded, 0.0, 3.0)
    checked_import(m.save(tmp_path, *outputs), GRID)


def weight_type(folder, weights, *, quantizer):
    m = Model()
    x = m.input("n", weights.shape[1])
    path = m.save(folder, m.Gemm(m.Sign(x) if quantizer else x, weights, transB=1))
    graph = checked_import(path, m.random(2, weights.shape[1]))
    return str(graph.nodes[-1].inputs[1].type.dtype)


@pytest.mark.parametrize(("most", "dtype"), [(1, "i2"), (7, "i4"), (127, "i8")])
def test_weights_that_are_a_scale_times_integers(tmp_path, most, dtype):
    rng = np.random.default_rng(0)
    weights = rng.integers(-most, most + 1, (16, 40)) * rng.uniform(0.01, 1, (16, 1))
    weights[3] = 0
    assert weight_type(tmp_path, weights, quantizer=True) == dtype
    assert weight_type(tmp_path, weights, quantizer=False) == (dtype if most < 127 else "f32")


def test_odd_float_weights_are_not_taken_for_quantized(tmp_path):
    rng = np.random.default_rng(0)
    dead = rng.standard_normal((32, 32)) * (np.arange(32)[:, None] < 2)
    for weights in (np.eye(32), np.full((32, 32), 0.25), dead, rng.standard_normal((64, 1))):
        assert weight_type(tmp_path, weights, quantizer=False) == "f32"
    assert weight_type(tmp_path, rng.standard_normal((4, 2)), quantizer=True) == "f32"


def test_a_spelled_model_compiles_to_the_same_integers(tmp_path):
    m = Model()
    x = m.Mul(m.Clip(m.Round(m.Div(m.input("n", 2), 0.25)), -8.0, 7.0), 0.25)
    y = comparisons(m, m.Gemm(x, np.sign(m.random(2, 6)) * 0.5, m.random(6)))
    graph = checked_import(m.save(tmp_path, y), GRID)
    program = qir.compile(graph)
    assert program.stage is Stage.INTEGER
    np.testing.assert_allclose(qir.build(program)(GRID), qir.build(graph)(GRID), 1e-6)
