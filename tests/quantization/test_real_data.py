"""Calibration data as it comes: with glitches, repeats, heavy tails and dormant features."""

import tracemalloc

import numpy as np
import pytest

import qir
from qir import ops
from qir.data import open_data
from qir.data.screening import screened
from tests.quantization.networks import Net, decibels, residual_net, samples


def first_guess(graph, calib, test, pipeline="int8"):
    program = qir.compile(graph, pipeline, calib=calib, goal=0)
    return decibels(qir.build(graph)(test), qir.build(program)(test))


def screen(x):
    net = Net(*x.shape[1:])
    graph = net.done(net.dense(net.x, 2))
    return screened(open_data(np.float32(x), graph), graph)


@pytest.mark.parametrize("value", [32767, -300])
def test_a_glitch_is_left_out_and_named(value, caplog):
    x, test = samples(graph := residual_net(), 100), samples(graph, seed=2)
    clean = first_guess(graph, x, test)
    x[17, 3, 3, 1] = value
    assert first_guess(graph, x, test) > clean - 1.5
    assert "leaves out sample 17," in caplog.text


def test_a_dropout_is_a_glitch_too():
    x = np.random.default_rng(0).normal(101300, 600, (120, 3))
    x[[5, 80], [0, 2]] = 0
    assert screen(x).glitches == [5, 80]


@pytest.mark.parametrize("kind", ["normal", "lognormal", "student", "flags"])
def test_tails_and_rare_flags_are_no_glitches(kind):
    random, shape = np.random.default_rng(0), (200, 6)
    draw = {
        "normal": lambda: random.normal(size=shape),
        "lognormal": lambda: random.lognormal(0, 2, shape),
        "student": lambda: random.standard_t(3, shape),
        "flags": lambda: np.c_[random.random(shape) < 0.005, random.random(200)],
    }[kind]
    assert sum(bool(screen(draw()).glitches) for _ in range(20)) <= 2


def test_a_loud_burst_in_a_waveform_is_no_glitch():
    random = np.random.default_rng(0)
    bursts = np.exp(-np.square((np.arange(1000) - random.uniform(0, 900, (60, 1))) / 40)) + 0.01
    assert not screen(bursts * random.normal(size=bursts.shape)).glitches


def test_copies_give_the_program_of_one_sample():
    x = samples(graph := residual_net(), 1)
    one, many = (qir.compile(graph, "int8", calib=x.repeat(n, 0)) for n in (1, 64))
    assert qir.to_text(one) == qir.to_text(many)


@pytest.mark.parametrize("distinct", [1, 3])
def test_near_copies_are_no_worse_than_their_originals(distinct):
    graph, found = residual_net(), []
    for seed in range(3):
        x, test = samples(graph, distinct, seed + 5), samples(graph, seed=2)
        near = x.repeat(20, 0) + np.random.default_rng(0).normal(0, 0.01, (20 * distinct, 8, 8, 3))
        assert screen(near).distinct == distinct
        found.append(first_guess(graph, near, test) - first_guess(graph, x, test))
    assert np.mean(found) > -1


def test_quiet_and_sparse_samples_are_not_copies():
    random = np.random.default_rng(0)
    quiet = random.normal(size=(40, 64, 1)) * np.geomspace(1, 1e-4, 40)[:, None, None]
    assert screen(quiet).distinct == screen(np.eye(4000)[:40, :, None]).distinct == 40


def test_heavy_tails_keep_the_usual_values_apart():
    net = Net(6)
    graph = net.done(net.dense(net.op(ops.Tanh(), net.dense(net.x, 8)), 2))
    x, test = np.float32(net.random.standard_t(1.2, (2, 200, 6)))
    assert first_guess(graph, x, test, "int8(weights=12)") > 25


def test_a_feature_that_calibration_hardly_saw_is_not_clipped():
    net = Net(8)
    hidden = net.op(ops.Clip(0, 6), net.op(ops.Dense(), net.x, np.eye(8)))
    graph = net.done(net.dense(hidden, 4))
    x, test = np.float32(net.random.normal(1, 1, (2, 100, 8)))
    x[:, 0] = np.minimum(x[:, 0] - 3, 0.02)
    assert first_guess(graph, x, test, "calibrate,lower") > 30


def peak_bytes(graph, x):
    tracemalloc.start()
    try:
        qir.compile(graph, "calibrate,errorfeedback", calib=x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_feedback_holds_few_samples_of_large_tensors():
    net = Net(32, 32, 1)
    large = net.relu(net.conv(net.x, 32))
    pooled = net.op(ops.Reshape((32,)), net.op(ops.Mean((0, 1)), large))
    graph = net.done(net.dense(pooled, 4))
    assert peak_bytes(graph, samples(graph, 320)) < 1.2 * peak_bytes(graph, samples(graph, 32))


def test_a_long_filter_is_fitted_in_parts():
    net = Net(3200)
    graph = net.done(net.dense(net.x, 8))
    causes = net.random.normal(size=(2, 100, 10)) @ net.random.normal(size=(10, 3200))
    x, test = np.float32(causes)
    assert peak_bytes(graph, x) < 3200**2 * 8  # one whole matrix
    rounded = "calibrate(weights=4, edges=4)"
    fitted = first_guess(graph, x, test, f"{rounded},errorfeedback,lower")
    assert fitted > first_guess(graph, x, test, f"{rounded},lower") + 6
