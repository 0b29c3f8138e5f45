"""Each calibrator against a direct computation on the values."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import qir
from qir import ops
from qir_passes.quantization.calibration.calibrators import Calibrator
from qir_passes.quantization.calibration.statistics import Statistics
from tests.quantization.networks import Net


def quantizer(x, options, **settings):
    """The quantizer that calibration gives to a tensor, within a network, that holds `x`."""
    net = Net(*x.shape[1:])
    graph = net.done(net.dense(net.op(ops.Mul(), net.x, 1.0, name="inner"), 2))
    return qir.compile(graph, f"calibrate(balance=false, edges=2, {options})", calib=x, **settings)[
        "inner.q"
    ]


def reach(node):
    return np.array([node.bounds.lo, node.bounds.hi]) * node.type.step


def squared_error(x, lo, hi, levels):
    step = (hi - lo) / (levels - 1)
    zero = np.rint(-lo / step)
    return np.square(np.clip(np.rint(x / step), -zero, levels - 1 - zero) * step - x).sum()


@pytest.fixture(scope="module")
def heavy():
    return np.float32(np.random.default_rng(0).laplace(0.5, (1, 2, 4), (100, 200, 3)))


def test_minmax_spans_each_channel(heavy):
    node = quantizer(heavy, "calibrator=minmax")
    expected = [heavy.min((0, 1)), heavy.max((0, 1))]
    assert (np.abs(reach(node) - expected) <= node.type.step).all()


def test_percentile_matches_numpy(heavy):
    node = quantizer(heavy, "calibrator=percentile(percent=99), activation_steps=tensor")
    np.testing.assert_allclose(reach(node).ravel(), np.percentile(heavy, [1, 99]), atol=0.15)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_mse_is_near_the_best_of_a_grid_search(heavy, bits):
    node = quantizer(heavy, f"calibrator=mse, activations={bits}")
    shares = np.geomspace(0.1, 1, 16)
    for x, (lo, hi) in zip(heavy.reshape(-1, 3).T, reach(node).T, strict=True):
        best = min(
            squared_error(x, a * x.min(), b * x.max(), 2**bits) for a in shares for b in shares
        )
        assert squared_error(x, lo, hi, 2**bits) < 1.06 * best


def test_kl_drops_an_outlier_but_keeps_the_bulk():
    x = np.float32(np.random.default_rng(0).standard_normal((200, 500)))
    x[3, 3] = 30
    node = quantizer(x, "calibrator=kl, activation_steps=tensor, symmetric=true")
    assert 3 < reach(node).max() < 10


def test_holdout_clips_unseen_samples_less_than_minmax():
    seen, unseen = np.float32(np.random.default_rng(0).laplace(size=(2, 40, 64)))
    errors = {}
    for name in ("holdout", "minmax"):
        lo, hi = reach(quantizer(seen, f"calibrator={name}"))
        errors[name] = squared_error(unseen, lo, hi, 256)
    assert errors["holdout"] < errors["minmax"] / 4


def test_statistics_do_not_depend_on_batches(heavy):
    found = []
    for size in (1, 4):
        statistics = Statistics(heavy.shape[1:])
        for start in range(0, 10, size):
            statistics.add(heavy[:10][start : start + size])
        found.append(statistics.observed(True, np.ones(3)))
        np.testing.assert_allclose(statistics.mean, heavy[:10].mean(0), atol=1e-5)
    peaks = np.sort(heavy[:10].max(1), 0)
    for seen in found:
        np.testing.assert_array_equal(seen.extents[:, 1], peaks[::-1][:6])


def test_a_plugin_adds_a_calibrator(heavy):
    @dataclass(frozen=True)
    class Fixed(Calibrator):
        """From zero to a given limit."""

        name = "fixed"
        limit: float = 1.0

        def range(self, seen, levels):
            return 0 * seen.lo, np.full_like(seen.hi, self.limit)

    plugin = SimpleNamespace(__name__="fixed", qir_calibrators=qir.hookimpl(lambda: [Fixed]))
    node = quantizer(heavy, "calibrator=fixed(limit=51)", plugins=[plugin])
    assert node.type.step == pytest.approx(0.2)


def test_few_bits_are_fitted_to_what_a_max_pool_keeps():
    net = Net(16, 16, 2)
    peaks = net.op(ops.MaxPool((16, 16)), net.relu(net.conv(net.x, 4)))
    graph = net.done(net.conv(peaks, 3, size=1))
    x = np.float32(net.random.standard_normal((64, 16, 16, 2)))
    program = qir.compile(graph, "calibrate(activations=3, edges=2)", calib=x)
    kept = qir.build(graph.cut([peaks.name]))(x)
    assert (reach(program[peaks.name])[1] > np.median(kept, (0, 1, 2))).all()


def test_an_input_has_one_step_unless_its_channels_are_far_apart():
    net = Net(4)
    for scales, steps in (([1, 1.5, 1, 2], 1), ([1, 1000, 1, 1], 4)):
        graph = net.done(net.op(ops.Dense(), net.x, net.weights(3, 4) / scales))
        x = np.float32(net.random.standard_normal((64, 4)) * scales)
        assert qir.compile(graph, "int8", calib=x).inputs[0].type.step.size == steps


def test_no_channel_gets_more_range_than_its_whole_tensor_would():
    x = np.float32(np.random.default_rng(0).normal(size=(24, 32))).clip(0)
    whole = quantizer(x, "activation_steps=tensor").type.step
    assert (quantizer(x, "activation_steps=channel").type.step <= whole).all()
