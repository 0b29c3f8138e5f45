"""Step search, error feedback, bias correction and equalization."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import qir
from qir import Target, WeightLimit, ops
from qir.ir.evaluate import constant_reals, constant_values
from qir.quantization import original
from qir.testing import assert_same_results
from qir_passes.quantization.grids import least_ratio
from qir_passes.quantization.scheme import Source
from tests.quantization.networks import Net, layers, quality, residual_net, samples

CANDIDATES = 5


def on_grid(x, node, ratio):
    """`x` as the quantizer `node` gives it, with its step times `ratio`."""
    step, limits = node.type.step * ratio, node.op.limits(node)
    return np.clip(np.rint(x / step), limits.lo, limits.hi) * step


@pytest.mark.parametrize("source", ["uniform", "activation"])
@pytest.mark.parametrize("weight_steps", ["channel", "tensor"])
@pytest.mark.parametrize("activation_steps", ["channel", "tensor"])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_fast_search_equals_brute_force(source, weight_steps, activation_steps, groups):
    net = Net(5, 5, 4, seed=groups)
    graph = net.done(net.relu(net.conv(net.x, 6, "conv", groups=groups, gains=np.arange(1, 7))))
    x = np.float32(net.random.laplace(0, (1, 2, 3, 1), (20, 5, 5, 4)))
    calibrate = (
        "calibrate(weights=3, activations=3, edges=2, calibrator=minmax, "
        f"weight_steps={weight_steps}, activation_steps={activation_steps})"
    )
    search = f"stepsearch(contribution={source}, candidates={CANDIDATES})"
    before, after = (
        qir.compile(graph, p, calib=x)["conv"] for p in (calibrate, f"{calibrate},{search}")
    )

    peaks = qir.build(graph)(x).max((1, 2)).sum(0)
    shares = peaks / peaks.sum() if source == "activation" else np.ones(6)
    entry, weights = before.inputs[:2]
    exact = constant_reals(original(weights))
    wanted = before.op.products(x.astype(float), exact)
    input_ratios = np.geomspace(1, least_ratio(3) ** 2.5, CANDIDATES)
    weight_ratios = np.geomspace(1, least_ratio(3), CANDIDATES)
    errors = np.empty((CANDIDATES, CANDIDATES, 6))
    for i, j in np.ndindex(CANDIDATES, CANDIDATES):
        operands = on_grid(x, entry, input_ratios[i]), on_grid(exact, weights, weight_ratios[j])
        errors[i, j] = shares * np.square(before.op.products(*operands) - wanted).sum((0, 1, 2))
    if weight_steps == "tensor":
        errors = errors.sum(2, keepdims=True)
    i = errors.min(1).sum(1).argmin()
    chosen = weight_ratios[errors[i].argmin(0)].reshape(-1, 1, 1, 1)

    assert 0 < i < CANDIDATES - 1
    np.testing.assert_allclose(after.inputs[0].type.step, entry.type.step * input_ratios[i])
    np.testing.assert_allclose(after.inputs[1].type.step / (weights.type.step * chosen), 1)


@pytest.mark.parametrize(("steps", "fixed"), [("weights", 0), ("activations", 1)])
def test_the_search_can_leave_one_side_alone(steps, fixed):
    graph, calibrate = residual_net(), "calibrate(weights=3, activations=3, calibrator=minmax)"
    pipelines = calibrate, f"{calibrate},stepsearch(steps={steps}, candidates=8)"
    before, after = (
        qir.compile(graph, p, calib=samples(graph))["second"].inputs for p in pipelines
    )
    ratios = [b.type.step / a.type.step for a, b in zip(before, after[:2], strict=False)]
    assert np.allclose(ratios[fixed], 1) and not np.allclose(ratios[1 - fixed], 1)


def found_contributions(graph, x, source):
    @dataclass(frozen=True)
    class Peek(qir.Pass):
        name = "peek"

        def run(self, graph, context):
            found.update(context.findings["contribution"])

    found = {}
    qir.compile(graph, [f"stepsearch(contribution={source}, candidates=1)", Peek()], calib=x)
    return found


@pytest.mark.parametrize("source", sorted(set(get_args(Source)) - {"fisher"}))
def test_contributions_follow_their_definitions(source):
    net = Net(4, 4, 2)
    features = net.relu(net.conv(net.x, 5, "conv"))
    pooled = net.op(ops.Reshape((5,)), net.op(ops.Mean((0, 1)), features))
    head = net.dense(pooled, 3)
    graph = net.done(net.op(ops.Softmax(0), head))
    x = samples(graph, 12)

    maps = qir.build(graph.cut([features.name]))(x).reshape(12, 16, 5)
    slopes = constant_reals(head.inputs[1])[qir.build(graph)(x).argmax(1)][:, None]
    scores = {
        "uniform": np.ones_like(maps),
        "activation": maps,
        "cam": maps * slopes,
        "gradcam": maps * slopes,  # the same, on the last feature map
        "guided": slopes,
        "guided-gradcam": slopes * np.maximum((maps * slopes).sum(2, keepdims=True), 0),
    }[source]
    totals = np.abs(scores).max(1).sum(0)
    np.testing.assert_allclose(
        found_contributions(graph, x, source)["conv"], totals / totals.sum(), 1e-4
    )


def test_fisher_is_the_power_of_a_channels_noise_at_the_output():
    net = Net(3)
    hidden, weights = net.dense(net.x, 4, "hidden"), np.array([[1, 2, 3, 0.5]])
    graph = net.done(net.op(ops.Dense(), net.relu(hidden), weights))
    x = samples(graph, 20)
    power = (qir.build(graph.cut(["hidden"]))(x) > 0).sum(0) * weights[0] ** 2
    found = found_contributions(graph, x, "fisher")["hidden"]
    np.testing.assert_allclose(found, power / power.sum(), 1e-5)


@pytest.mark.parametrize(
    ("pipeline", "is_idle"),
    [
        ("stepsearch(steps=weights, contribution=activation)", True),
        ("calibrate(activations=4),stepsearch(contribution=activation)", False),
        ("calibrate(calibrator=minmax, balance=false, contribution=activation)", True),
        ("calibrate(weights=4, contribution=activation)", False),
        ("calibrate,errorfeedback(contribution=activation)", False),
    ],
)
def test_a_contribution_has_an_effect_or_says_that_it_has_none(pipeline, is_idle, caplog):
    x = samples(graph := residual_net(), 16)
    plain = pipeline.replace("=activation", "=uniform")
    texts = {qir.to_text(qir.compile(graph, each, calib=x)) for each in (pipeline, plain)}
    assert (len(texts) == 1) == ("has no effect" in caplog.text) == is_idle


@pytest.mark.parametrize(
    ("refinement", "gain"), [("stepsearch", 1), ("biascorrect", 1), ("errorfeedback", 8)]
)
def test_each_refinement_beats_rounding_to_nearest(refinement, gain):
    plain = "calibrate(weights=3, edges=2, correct_bias=false)"
    graphs = [residual_net(seed) for seed in range(3)]
    gains = [
        quality(g, f"{plain},{refinement},lower") - quality(g, f"{plain},lower") for g in graphs
    ]
    assert np.mean(gains) > gain


@pytest.mark.parametrize(
    "pipeline", ["quantize(weights=2,edges=2)", "calibrate(weights=2,edges=2),biascorrect,lower"]
)
def test_corrected_biases_leave_no_mean_error(pipeline):
    net = Net(4, 4, 4)
    graph = net.done(net.conv(net.x, 6, groups=2))
    x = samples(graph)[:15] + 3  # so few that none is held out
    errors = qir.build(qir.compile(graph, pipeline, calib=x))(x) - qir.build(graph)(x)
    assert np.abs(errors.mean((0, 1, 2))).max() < errors.std() / 50


def test_feedback_on_few_samples_is_no_worse_than_rounding_to_nearest():
    net = Net(200)
    graph = net.done(net.dense(net.x, 40))
    pipelines = (
        "calibrate(weights=4,edges=2),errorfeedback(candidates=1)",
        "calibrate(weights=4,edges=2)",
    )
    fed_back, nearest = (quality(graph, f"{p},lower") for p in pipelines)
    assert fed_back > nearest - 0.3


@pytest.mark.parametrize("pipeline", ["calibrate,lower", "errorfeedback,lower", "stepsearch,lower"])
def test_weights_keep_to_the_limit_of_the_target(pipeline):
    @dataclass(frozen=True)
    class Narrow(Target):
        name = "narrow"

        def weight_limit(self, layer):
            return WeightLimit(4, 128)

    plugin = SimpleNamespace(__name__="narrow", qir_targets=qir.hookimpl(lambda: [Narrow]))
    graph, settings = residual_net(), {"target": "narrow", "plugins": [plugin]}
    for layer in layers(qir.compile(graph, pipeline, calib=samples(graph), **settings)).values():
        filters = constant_values(layer.inputs[1]).reshape(layer.type.channels, -1).astype(int)
        for start in range(0, filters.shape[1], 4):
            run = filters[:, start : start + 4]
            assert max(run.clip(0).sum(1).max(), (-run).clip(0).sum(1).max()) <= 128
    assert quality(graph, pipeline, **settings) > 33


def lopsided(function):
    """A depthwise block whose channels differ a thousandfold, which the next weights undo."""
    net, gains = Net(6, 6, 3), np.geomspace(1e-2, 10, 8)[[3, 0, 7, 5, 1, 6, 2, 4]]
    x = net.op(function, net.conv(net.x, 8, gains=gains))
    x = net.relu(net.conv(x, 8, groups=8, gains=1 / gains))
    return net.done(net.conv(x, 4, size=1))


@pytest.mark.parametrize("function", [ops.Relu(), ops.LeakyRelu(), ops.HardSwish()])
def test_equalizing_keeps_the_function_and_lets_one_step_serve(function):
    graph, plain = lopsided(function), "quantize(activation_steps=tensor)"
    assert_same_results(graph, qir.compile(graph, "equalize", calib=samples(graph)), tolerance=1e-4)
    assert quality(graph, f"equalize,{plain}") > quality(graph, plain) + 12


def test_equalizing_keeps_the_function_through_residuals_gates_and_relu6():
    net = Net(6, 6, 3)
    x = net.op(ops.Clip(0, 6), net.conv(net.x, 6, gains=np.geomspace(0.05, 8, 6)))
    gate = net.op(ops.Sigmoid(), net.conv(net.op(ops.Mean((0, 1)), x), 6, size=1))
    for graph in (residual_net(), net.done(net.conv(net.op(ops.Mul(), x, gate), 2))):
        x = samples(graph)
        equalized = qir.compile(graph, "equalize", calib=x)
        assert_same_results(graph, equalized, {"x": x}, tolerance=1e-4)
        assert qir.to_text(equalized) != qir.to_text(qir.compile(graph, "foldbn"))
