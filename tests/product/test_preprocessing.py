import numpy as np
import pytest

import qir
from qir.errors import DataError
from qir.testing import graph_of

STEPS = {"scale": 1 / 255, "mean": (0.1, 0.5, 0.9), "std": (0.2, 0.3, 0.4)}
RAW = np.random.default_rng(0).integers(0, 256, (8, 3, 3, 3), np.uint8)
FIRST = "x = input() : f32[3, 3, 3]  t = transpose(x, order=[1, 2, 0])  y = tanh(t)  output y"
LAST = "x = input() : f32[3, 3, 3]  y = tanh(x)  output y"


def normalised(channels_last):
    return (channels_last / 255 - STEPS["mean"]) / STEPS["std"]


@pytest.mark.parametrize(("text", "axis"), [(FIRST, 1), (LAST, 3)])
def test_numbers_go_on_the_channel_axis_even_of_a_cube(text, axis):
    run = qir.build(qir.compile(graph_of(text), "", **STEPS))
    np.testing.assert_allclose(run(RAW), np.tanh(normalised(np.moveaxis(RAW, axis, 3))), atol=1e-5)


def test_channels_that_stay_first():
    graph = graph_of("x = input() : f32[3, 2, 2]  y = mul(x, x)  output y")
    raw = RAW[:, :, :2, :2]
    expected = np.moveaxis(normalised(np.moveaxis(raw, 1, 3)), 3, 1) ** 2
    np.testing.assert_allclose(qir.build(qir.compile(graph, "", **STEPS))(raw), expected, atol=1e-4)


def test_it_is_never_applied_twice():
    once = qir.parse(qir.to_text(qir.compile(graph_of(FIRST), "", **STEPS)))
    again = qir.compile(once, "", **STEPS | {"scale": 0.00392157})
    assert qir.to_text(again) == qir.to_text(once)
    with pytest.raises(DataError, match="already starts with scale"):
        qir.compile(once, "", scale=2)


def test_the_other_model_of_a_comparison_gets_it_too():
    plain = graph_of(FIRST)
    prepared = qir.compile(plain, "", **STEPS)
    for model, other in ((prepared, plain), (plain, prepared), (prepared, prepared)):
        assert qir.evaluate(model, RAW, other).sqnr == np.inf
    assert not plain.meta


def test_an_integer_input_gets_its_quantizer_inside():
    graph = graph_of(
        "x = input() : i8[3, 3, 3] {step=0.03, zero=-7}"
        "y = rescale(x, multipliers=3, shift=2) : i8 {step=0.04}  output y"
    )
    prepared = qir.compile(graph, "", **STEPS)
    difference = qir.build(prepared)(RAW) - qir.build(graph)(normalised(RAW))
    assert np.abs(difference).max() < 0.041 and np.mean(difference != 0) < 0.02


def test_a_declared_range_becomes_a_raw_one():
    graph = graph_of("x = input(range=[-1, 1]) : f32[2]  output x")
    raw = qir.compile(graph, "", scale=0.25, mean=1, std=2)
    assert raw.inputs[0].op.range == (-4, 12)
    assert qir.compile(graph, "", scale=0.25, input_range=(0, 9)).inputs[0].op.range == (0, 9)


@pytest.mark.parametrize(
    "wrong",
    [{"mean": (1, 2)}, {"std": 0}, {"scale": "a"}, {"scale": np.nan}, {"input_range": (1, 0)}],
)
def test_wrong_numbers_are_refused(wrong):
    with pytest.raises(DataError):
        qir.compile(graph_of(FIRST), "", **wrong)
