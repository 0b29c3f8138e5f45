"""Each calibrator against a direct computation on the values."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import qir
from qir_passes.quantization.calibration.calibrators import Calibrator
from qir_passes.quantization.calibration.statistics import Statistics
from tests.quantization.networks import Net


def entry(x, options, **settings):
    """The input of a one-layer program, which has the type that its calibration chose."""
    net = Net(*x.shape[1:])
    pipeline = f"quantize(balance=false, {options})"
    return qir.compile(net.done(net.dense(net.x, 2)), pipeline, calib=x, **settings).inputs[0]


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
    node = entry(heavy, "calibrator=minmax")
    expected = [heavy.min((0, 1)), heavy.max((0, 1))]
    assert (np.abs(reach(node) - expected) <= node.type.step).all()


def test_percentile_matches_numpy(heavy):
    node = entry(heavy, "calibrator=percentile(percent=99), activation_steps=tensor")
    np.testing.assert_allclose(reach(node).ravel(), np.percentile(heavy, [1, 99]), atol=0.15)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_mse_is_near_the_best_of_a_grid_search(heavy, bits):
    node = entry(heavy, f"calibrator=mse, activations={bits}")
    shares = np.geomspace(0.1, 1, 16)
    for x, (lo, hi) in zip(heavy.reshape(-1, 3).T, reach(node).T, strict=True):
        best = min(
            squared_error(x, a * x.min(), b * x.max(), 2**bits) for a in shares for b in shares
        )
        assert squared_error(x, lo, hi, 2**bits) < 1.06 * best


def test_kl_drops_an_outlier_but_keeps_the_bulk():
    x = np.float32(np.random.default_rng(0).standard_normal((200, 500)))
    x[3, 3] = 30
    node = entry(x, "calibrator=kl, activation_steps=tensor, symmetric=true")
    assert 3 < reach(node).max() < 10


def test_holdout_clips_unseen_samples_less_than_minmax():
    seen, unseen = np.float32(np.random.default_rng(0).laplace(size=(2, 40, 64)))
    errors = {}
    for name in ("holdout", "minmax"):
        lo, hi = reach(entry(seen, f"calibrator={name}"))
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
    node = entry(heavy, "calibrator=fixed(limit=51)", plugins=[plugin])
    assert node.type.step == pytest.approx(0.2)
