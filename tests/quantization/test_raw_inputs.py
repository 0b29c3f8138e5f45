"""Inputs as a device has them: raw integers, declared ranges, and padding behind a mean."""

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import DataError
from tests.quantization.networks import Net, decibels, layers, residual_net, samples

MEAN, STD = np.array([200.3, -400.7, 16390.2]), np.array([5000.0, 30.0, 900.0])


def small_cnn():
    net = Net(1, 12, 3)
    return net.done(net.conv(net.relu(net.conv(net.x, 6, "first")), 2))


def readings(seed, dtype=np.int16):
    x = np.random.default_rng(seed).standard_normal((60, 1, 12, 3)) * STD + MEAN
    return np.rint(x).astype(dtype)


@pytest.mark.parametrize("pipeline", ["int8", "fixpoint"])
@pytest.mark.parametrize(
    ("calib", "span"),
    [
        (readings(0), None),
        (readings(0), (-32768, 32767)),
        (readings(0), (-30000, 30000)),
        ([readings(0)], None),
        (readings(0, np.float32), None),
    ],
    ids=["int16", "whole range", "part of the range", "batches", "whole floats"],
)
def test_raw_readings_keep_their_type(tmp_path, pipeline, calib, span):
    source = qir.compile(small_cnn(), "", mean=MEAN, std=STD, input_range=span)
    program = qir.compile(source, pipeline, calib=calib)
    kind = program.inputs[0].type
    assert (str(kind.dtype), kind.step, kind.zero) == ("i16", 1, 0)
    assert decibels(qir.build(source)(readings(1)), qir.build(program)(readings(1))) > 30
    qir.save(program, tmp_path / "m.c")
    assert "feed it raw values" in (tmp_path / "m.h").read_text()


def test_bytes_that_vary_little_keep_their_type():
    x = np.random.default_rng(0).integers(0, 17, (40, 1, 12, 3), np.uint8)
    kind = qir.compile(small_cnn(), calib=x, scale=1 / 16).inputs[0].type
    assert (str(kind.dtype), kind.step, kind.zero) == ("u8", 1, 0)


def test_the_header_asks_for_raw_values_only_if_they_need_no_step(tmp_path):
    program = qir.compile(small_cnn(), calib=readings(0) + 0.25, mean=MEAN, std=STD)
    qir.save(program, tmp_path / "m.c")
    assert "raw values" not in (tmp_path / "m.h").read_text()


def test_raw_features_of_unlike_scale_all_count():
    net = Net(1, 12, 3)
    graph = net.done(net.op(ops.Dense(), net.x, net.weights(2, 3) / [5000, 3, 900]))
    x = np.int16((readings(0) - MEAN) / [1, 10, 1])
    assert decibels(qir.build(graph)(x), qir.build(qir.compile(graph, calib=x))(x)) > 35


@pytest.mark.parametrize("pipeline", ["int8", "int8-portable", "w4a4"])
@pytest.mark.parametrize("settings", [{}, {"mean": 0.5, "std": 2}])
def test_a_declared_range_is_covered_in_full(pipeline, settings):
    x = samples(graph := small_cnn())
    program = qir.compile(graph, pipeline, calib=x, input_range=(-40, 40), **settings)
    (entry,) = program.inputs
    lo, hi = (end * entry.type.step for end in (entry.bounds.lo, entry.bounds.hi))
    assert (lo <= -40 + entry.type.step).all() and (hi >= 40 - entry.type.step).all()
    if pipeline == "int8":
        source = qir.compile(graph, "", **settings)
        assert decibels(qir.build(source)(x), qir.build(program)(x)) > 33


@pytest.mark.parametrize("pipeline", ["int8", "fixpoint"])
def test_samples_mostly_outside_the_declared_range_are_refused(pipeline):
    random = np.random.default_rng(0)
    sparse = random.integers(0, 256, (20, 1, 12, 3)) * (random.random((20, 1, 12, 3)) < 0.2)
    with pytest.raises(DataError, match="within 0:1, but most"):
        qir.compile(small_cnn(), pipeline, calib=sparse, input_range=(0, 1))


def test_padding_is_right_behind_a_mean_between_two_bytes():
    net = Net(4, 4, 1)
    source = qir.compile(net.done(net.conv(net.x, 4)), "", mean=100.5, std=2, input_range=(0, 255))
    x = np.uint8(np.rint(net.random.normal(100.5, 2, (100, 4, 4, 1))))
    assert decibels(qir.build(source)(x), qir.build(qir.compile(source, calib=x))(x)) > 34


def test_narrow_activations_spare_the_first_and_last_layers():
    program = qir.compile(graph := residual_net(), "int8(activations=4)", calib=samples(graph))
    bits = {name: node.inputs[0].type.dtype.bits for name, node in layers(program).items()}
    assert (bits["stem"], bits["first"]) == (8, 4)
