"""Faults that users of other quantizers have met: of scales, calibration and sharing."""

import tracemalloc

import numpy as np
import pytest

import qir
from qir import ops
from qir.errors import DataError
from qir.ir import Stage
from tests.quantization.networks import Net, decibels, layers, residual_net, samples

CALIBRATORS = ["holdout", "minmax", "percentile", "mse", "weighted", "kl"]
presets = pytest.mark.parametrize("preset", ["int8", "int8-fast", "int8-portable", "pow2"])


def results(graph, preset, x=None):
    x = samples(graph) if x is None else x
    return qir.build(graph)(x), qir.build(qir.compile(graph, preset, calib=x))(x)


@presets
def test_tiny_weights_never_clip_a_large_bias(preset):
    net = Net(4)
    _, y = results(net.done(net.op(ops.Dense(), net.x, np.full((2, 4), 1e-7), [5, -5])), preset)
    np.testing.assert_allclose(y, np.tile([5, -5], (len(y), 1)), atol=1e-3)


@presets
@pytest.mark.parametrize("other", [0, 1])
def test_a_row_of_zeros_gives_its_bias(preset, other):
    net = Net(3)
    weights = [[0, 0, 0], [0, 0, 0], [other, -other, other]]
    _, y = results(net.done(net.op(ops.Dense(), net.x, weights, [0.7, 0, 0])), preset)
    np.testing.assert_allclose(y[:, :2], np.tile([0.7, 0], (len(y), 1)), atol=2e-3)


def test_an_output_finer_than_its_accumulator_saturates():
    net = Net(1)
    graph = net.done(net.op(ops.Dense(), net.x, [[1.0]]))
    program = qir.compile(
        graph, "quantize(weights=2, edges=2)", calib=np.float32([[0], [3], [200], [1]])
    )
    assert program["y0"].type.step < layers(program)["dense"].type.step
    np.testing.assert_allclose(
        qir.build(program)(np.float32([[3], [255]])), [[3], [255]], atol=0.01
    )


@presets
def test_nan_is_reported_with_its_sample(preset):
    net = Net(64, 64, 8)  # large enough for a preset to skip samples
    graph = net.done(net.relu(net.conv(net.x, 8, size=1)))
    x = samples(graph, 200)
    x[7, 1, 2, 0] = np.nan
    with pytest.raises(DataError, match="sample 7"):
        qir.compile(graph, preset, calib=x)


def test_an_overflow_inside_the_network_is_reported_with_its_sample():
    net = Net(2)
    x = samples(graph := net.done(net.op(ops.Exp(), net.x, name="growth")))
    x[9] = 1000
    with pytest.raises(DataError, match="sample 9 makes 'growth' infinite"):
        qir.compile(graph, "int8", calib=x)


@pytest.mark.parametrize("pipeline", ["int8-fast", "quantize", "quantize(calibrator=kl)"])
def test_memory_does_not_grow_with_the_samples(pipeline):
    net = Net(16, 16, 1)
    graph = net.done(net.conv(net.relu(net.conv(net.x, 128, size=1)), 1, size=1))

    def peak(count):
        x = samples(graph, count)
        tracemalloc.start()
        qir.compile(graph, pipeline, calib=x)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(64)
    assert peak(1024 if "kl" in pipeline else 4096) < 1.2 * few + 2**20


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_negative_data_keeps_its_range(calibrator):
    net = Net(50)
    x = np.float32(np.random.default_rng(0).uniform(-8, 1, (200, 50)))
    pipeline = f"quantize(calibrator={calibrator}, activation_steps=tensor)"
    (entry,) = qir.compile(net.done(net.dense(net.x, 2)), pipeline, calib=x).inputs
    assert -9 < entry.bounds.least * entry.type.step < -7.5


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("kind", ["zeros", "constant", "one sample"])
def test_degenerate_data_gives_a_valid_program(calibrator, kind):
    x = samples(graph := residual_net(), 1 if kind == "one sample" else 4)
    x = x if kind == "one sample" else np.full_like(x, 0.3 * (kind == "constant"))
    expected, actual = results(graph, f"int8(calibrator={calibrator})", x)
    assert decibels(expected, actual) > 25


@pytest.mark.parametrize("pipeline", ["int8", "quantize(calibrator=percentile)"])
def test_batches_make_no_difference(pipeline):
    x = samples(graph := residual_net(), 10)
    texts = {
        qir.to_text(
            qir.compile(graph, pipeline, calib=[x[i : i + size] for i in range(0, 10, size)])
        )
        for size in (1, 4)
    }
    assert len(texts) == 1


@presets
def test_layers_that_share_parameters_get_their_own_integers(preset):
    net = Net(4)
    weights, bias = net.graph.constant(net.weights(3, 4)), net.graph.constant([1, 2, 3])
    large = net.op(ops.Mul(), net.x, 10.0)
    graph = net.done(*(net.op(ops.Dense(), x, weights, bias) for x in (net.x, large)))
    near, far = layers(qir.compile(graph, preset, calib=samples(graph))).values()
    assert not np.array_equal(near.op.bias(near), far.op.bias(far))
    assert all(decibels(*pair) > 25 for pair in zip(*results(graph, preset), strict=True))


def test_names_that_look_like_derived_ones_stay_distinct():
    net = Net(4)
    bias = net.graph.constant([1, 2, 3, 4], "b")
    x = net.x
    for name in ("b0", "b_1", "b.fix", "x.q", "b0.bias"):
        x = net.op(ops.Relu(), net.op(ops.Dense(), x, net.weights(4, 4), bias, name=name))
    graph = net.done(x)
    assert decibels(*results(graph, "int8")) > 35


@presets
@pytest.mark.parametrize("second", ["reader", "output"])
def test_a_value_inside_a_foldable_chain_survives(preset, second):
    net = Net(5, 5, 2)
    inner = net.conv(net.x, 4)
    other = net.op(ops.Tanh(), inner) if second == "reader" else inner
    graph = net.done(net.relu(net.batch_norm(inner)), other)
    assert all(decibels(*pair) > 25 for pair in zip(*results(graph, preset), strict=True))


@pytest.mark.parametrize("pipeline", ["int8", "quantize(activation_steps=tensor)"])
@pytest.mark.parametrize("read", [False, True])
def test_the_small_part_of_a_concatenation_keeps_its_resolution(pipeline, read):
    net = Net(2)
    parts = [net.relu(net.op(ops.Dense(), net.x, [w])) for w in ([640, 0], [0, 1])]
    joined = net.op(ops.Concat(0), *parts)
    graph = net.done(net.op(ops.Dense(), joined, [[1 / 640, 0], [0, 1]]) if read else joined)
    expected, actual = results(graph, pipeline, np.float32(net.random.uniform(0, 1, (100, 2))))
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], atol=0.01)


@pytest.mark.parametrize("mean", [(0.485, 0.456, 0.406), (0.5, 0.5, 0.5)])
@pytest.mark.parametrize("raw", [True, False])
def test_pixels_pass_unchanged_and_borders_are_as_in_the_source(mean, raw):
    net = Net(8, 8, 3)
    graph = net.done(net.conv(net.x, 4, "conv"))
    pixels = net.random.integers(0, 256, (64, 8, 8, 3), np.uint8)
    x = np.float32((pixels / 255 - mean) / (0.2, 0.25, 0.3))
    settings = {"scale": 1 / 255, "mean": mean, "std": (0.2, 0.25, 0.3)} if raw else {}
    fed = np.float32(pixels) if raw else x
    program = qir.compile(graph, "int8", calib=fed, **settings)
    run = qir.build(program)
    np.testing.assert_array_equal(run.trace({"x": fed})[program["conv"].inputs[0].name], pixels)
    assert decibels(qir.build(graph)(x)[:, 0], run(fed)[:, 0]) > 40


def test_filters_that_cannot_matter_are_removed():
    net = Net(6, 6, 3)
    x = net.relu(net.conv(net.x, 8, "half_dead", gains=np.tile([1, 1e-9], 4)))
    graph = net.done(net.conv(x, 2))
    program = qir.compile(graph, "int8", calib=samples(graph))
    assert program.stage is Stage.INTEGER and program["half_dead"].type.channels == 4


def test_tiny_filters_that_the_next_layer_amplifies_stay():
    net, gains = Net(6, 6, 3), np.tile([1, 1e-7], 4)
    x = net.relu(net.conv(net.x, 8, gains=gains))
    graph = net.done(net.op(ops.Conv(), x, net.weights(2, 1, 1, 8) / gains))
    assert decibels(*results(graph, "int8")) > 33
